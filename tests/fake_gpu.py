"""A GPU that computes nothing: CUDA tensors are fake, CPU tensors are real, and launches are only listed."""

import contextlib
import functools
import warnings
from collections.abc import Callable
from typing import NamedTuple
from unittest import mock

import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, unset_fake_temporarily
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import structdrop_fast as sd
from structdrop_fast._compiler.capture.sandbox import ModelInfo
from structdrop_fast._compiler.capture.trace import record
from structdrop_fast._compiler.narrow_plan import narrowed
from structdrop_fast._compiler.passes import fold_norms
from structdrop_fast._compiler.plan import Plan
from structdrop_fast._kernels import checks, select, self_check
from structdrop_fast._kernels.gpu import hardware
from structdrop_fast._kernels.gpu.cuda import library
from structdrop_fast._kernels.gpu.cuda import target as cuda_target
from structdrop_fast._kernels.workspace import Workspace, is_channels_last
from structdrop_fast.mc._reduce import moments
from structdrop_fast.mc._runtime import graphs
from structdrop_fast.mc._runtime.read import predictions

aten, GPU = torch.ops.aten, torch.device("cuda", 0)
_FREE = ("_unsafe_view", "promote_types")


class Launch(NamedTuple):
    name: str  # of a Triton kernel, of a launcher of the CUDA library, or of an ATen op
    tensors: list[torch.Tensor]  # that it reads or writes
    compile: Callable[[], object] | None = None
    variant: Callable[[], str] | None = None  # all that Triton compiles in


class Replay(NamedTuple):
    inside: list[Launch]  # the graph
    outside: list[Launch]


class Launches(TorchDispatchMode):
    """Takes every ATen op on the GPU for one launch, but for those that only make views or allocate.

    Whatever is read back from the GPU is zero or true, and booleans there select one element.
    """

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, func.overloadpacket.__name__
        if not any(isinstance(x, FakeTensor) or _is_gpu(x) for x in tree_leaves((args, kwargs))):
            with unset_fake_temporarily():
                return func(*args, **kwargs)
        if func is aten._local_scalar_dense.default:
            return args[0].dtype == torch.bool or (0.0 if args[0].is_floating_point() else 0)
        if func is aten.equal.default:
            return torch.eq(*args) is not None
        if func is aten.nonzero.default:
            return args[0].new_zeros((1, args[0].dim()), dtype=torch.int64)
        if func is aten.index.Tensor and any(x is not None and x.dtype == torch.bool for x in args[1]):
            picks = [[x] if x is None or x.dtype != torch.bool else [x.flatten()[:1].long()] * x.dim() for x in args[1]]
            args = args[0], [x for pick in picks for x in pick]
        result = func(*args, **kwargs)
        if name == "convolution" and all(map(is_channels_last, args[:2])):  # cuDNN's rule, which needs a real device
            result = result.new_empty(result.movedim(1, -1).shape).movedim(-1, 1)
        if func.namespace == "aten" and not func.is_view and "empty" not in name and name not in _FREE:
            self.seen.append(Launch(name, _tensors((args, result))))
        return args[0] if func is aten.copy_.default else tree_map_only(FakeTensor, _real_on_cpu, result)

    def triton(self, kernel, run, *args, **options):
        def compile():
            return run(kernel, *map(_on_meta, args), **options | {"warmup": True})

        def variant():
            given = {name: value for name, value in options.items() if name not in ("grid", "warmup")}
            return f"{kernel.fn.__name__}{_binder(kernel)(*map(_on_meta, args), **given)[1:]}"

        for hook in kernel.pre_run_hooks:
            hook(*args, **options)
        self.seen.append(Launch(kernel.fn.__name__, _tensors([getattr(a, "base", a) for a in args]), compile, variant))

    def taken(self):
        seen, self.seen = self.seen, []
        return seen


def _is_gpu(x):
    return isinstance(x, torch.device) and x.type == "cuda"


def _real_on_cpu(x):
    if x.fake_device.type != "cpu":
        return x
    with unset_fake_temporarily():
        return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype).zero_()


def _tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _on_meta(argument):
    """Triton specialises on addresses, which on the meta device are the offsets."""
    if isinstance(argument, torch.Tensor):
        return torch.empty(argument.storage_offset() + 1, dtype=argument.dtype, device="meta")[-1:]
    if isinstance(argument, tuple):
        return getattr(type(argument), "_make", tuple)(map(_on_meta, argument))
    return argument


@functools.cache
def _binder(kernel):
    """Triton's own function from a launch's arguments to the key of its compiled kernel."""
    from triton.backends.compiler import GPUTarget
    from triton.compiler import make_backend
    from triton.runtime.jit import JITFunction, create_function_from_signature

    kernel = kernel if isinstance(kernel, JITFunction) else JITFunction(kernel.fn, **kernel.kwargs)
    return create_function_from_signature(kernel.signature, kernel.params, make_backend(GPUTarget("cuda", 90, 32)))


def _close_but_for_values(*args, compare=torch.testing.assert_close, **options):
    try:
        compare(*args, **options)
    except AssertionError as error:
        if "are not close" not in str(error) and "are not equal" not in str(error):
            raise


@contextlib.contextmanager
def pretending(major=9, backends=("triton",)):
    """A GPU with an H100's multiprocessors, on which the self-checks are yet to run, and pass. Yields `Launches`."""
    from triton.runtime.interpreter import InterpretedFunction
    from triton.runtime.jit import JITFunction

    log, equal = Launches(), torch.equal
    patches = [
        mock.patch.object(select.load("triton"), "missing", return_value=None),
        mock.patch.object(select.load("cuda"), "missing", return_value=None if "cuda" in backends else "not built"),
        mock.patch.object(cuda_target, "_runs_on", _is_gpu),
        mock.patch.object(library, "launch", lambda name, *_: log.seen.append(Launch(name, []))),
        mock.patch.object(library, "current", return_value=mock.Mock(sd_scratch_words=lambda mask: 0)),
        mock.patch.object(library, "versions", return_value=library.Versions((13, 0), (13, 0), ((9, 0),))),
        mock.patch.dict(select._fastest),
        mock.patch.dict(cuda_target._triton_failures),
        mock.patch.object(self_check, "failure", functools.cache(self_check.failure.__wrapped__)),
        mock.patch.object(moments, "_kernel_works", functools.cache(moments._kernel_works.__wrapped__)),
        mock.patch.object(fold_norms, "_constant", fold_norms._constant.__wrapped__),
        mock.patch.object(hardware, "of", return_value=hardware.Hardware(major, 132)),
        mock.patch.object(checks, "check_storage"),
        mock.patch("torch.cuda.device_of", contextlib.nullcontext),
        mock.patch("torch.equal", lambda a, b: equal(a, b) or True),
        mock.patch("torch.testing.assert_close", _close_but_for_values),
    ]
    for kind in (JITFunction, InterpretedFunction):
        run = kind.run
        patches.append(mock.patch.object(kind, "run", lambda k, *a, _run=run, **o: log.triton(k, _run, *a, **o)))
    with contextlib.ExitStack() as stack:
        for context in (*patches, warnings.catch_warnings(), FakeTensorMode(allow_non_fake_inputs=True), log):
            stack.enter_context(context)
        warnings.filterwarnings("ignore", "Accessing the data pointer of FakeTensor")
        yield log


def on_gpu(of):
    return torch.empty_strided(of.shape, of.strides, dtype=of.dtype, device=GPU)


class Recorded:
    """A pass of a model on the meta device, whose values can then be moved to the fake GPU."""

    def __init__(self, make_model, shape, dtype=torch.bfloat16, samples=30, last=True):
        layout = {4: torch.channels_last, 5: torch.channels_last_3d}[len(shape)] if last else torch.contiguous_format
        with torch.device("meta"):
            model, x = make_model().eval().to(dtype, memory_format=layout), torch.empty(shape, dtype=dtype)
        _, self.key, self.settings, _ = sd.MonteCarlo(model, samples, seed=0)._options()
        self.info = ModelInfo(model, (), self.settings.functional)
        with torch.no_grad():
            self.trace, _ = record(self.info, ((x.contiguous(memory_format=layout),), {}), self.key)

    def plan(self):
        trace = self.trace
        for value in {*trace.inputs, *[value for node in trace.nodes for value in (*node.inputs, *node.outputs)]}:
            value.type = value.type._replace(device=GPU)
            value.stored = None if value.stored is None else on_gpu(value.type)
        return Plan(self.info, trace, self.key)

    @torch.no_grad()
    def replay(self, log, warm=True, fast=False):
        """With all the samples in one chunk. Unless `warm`, all that came before counts as inside."""
        inside = []

        def capture(work):
            if warm:
                work()  # which lowers the plan
                log.taken()
            result = work()
            inside.extend(log.taken())
            return lambda: None, result

        def reduce(chunks):
            return predictions(chunks, self.settings, lambda chunk: [moments.Moments(chunk, "softmax")])

        plan, inputs = self.plan(), [on_gpu(value.type) for value in self.trace.inputs]
        plan = narrowed(plan, {}, self.settings.samples, 1 << 40) if fast else plan
        sizes, recorder = [self.settings.samples], mock.Mock(record=capture)
        call = graphs.WholeCall(plan, inputs, self.key, Workspace(), reduce, sizes, recorder)
        call(inputs, self.key)
        return Replay(inside, log.taken())


def replay_of(make_model, shape, algorithm, dtype=torch.bfloat16, major=9, last=True):
    """What a replay launches on the Triton backend."""
    recorded = Recorded(make_model, shape, dtype, last=last)
    with pretending(major) as log, sd.use_route(algorithm), sd.use_backend("triton"):
        return recorded.replay(log)


def masked_throughout(model, dropout=torch.nn.Dropout2d):
    """Channel dropout before every convolution but the first and the shortcuts."""
    for name in [name for name, module in model.named_modules() if isinstance(module, torch.nn.Conv2d)][1:]:
        if "downsample" not in name:
            model.set_submodule(name, torch.nn.Sequential(dropout(0.05), model.get_submodule(name)))
    return model


def efficientnet():
    from torchvision.models import efficientnet_b0

    return masked_throughout(efficientnet_b0())


def resnet50():
    from torchvision.models import resnet50

    return masked_throughout(resnet50())


def preact18(dropout="channel"):
    return sd.models.preact_resnet(18, 10, dropout=dropout, p=0.1)
