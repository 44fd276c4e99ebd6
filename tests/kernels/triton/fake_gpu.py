"""Lowers and runs a plan on fake CUDA tensors, and lists what it would launch. Nothing is computed."""

import contextlib
import functools
import warnings
from collections.abc import Callable
from typing import NamedTuple
from unittest import mock

import torch
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import structdrop_fast as sd
from structdrop_fast._compiler.capture.sandbox import ModelInfo
from structdrop_fast._compiler.capture.trace import record
from structdrop_fast._compiler.passes import fuse
from structdrop_fast._compiler.plan import Plan
from structdrop_fast._kernels import Workspace, backends, launches, triton
from structdrop_fast._kernels.chain import dispatch
from structdrop_fast._kernels.triton.conv import chained_plan
from structdrop_fast._kernels.workspace import is_channels_last
from structdrop_fast.mc._reduce import moments
from structdrop_fast.mc._runtime import graphs
from structdrop_fast.mc._runtime.read import predictions

_FREE = ("_unsafe_view", "promote_types")
GPU = torch.device("cuda", 0)


class Launch(NamedTuple):
    name: str  # of a Triton kernel, or of an ATen op
    tensors: list[torch.Tensor]  # that it reads or writes
    compile: Callable[[], object] | None = None


class Replay(NamedTuple):
    inside: list[Launch]  # the graph
    outside: list[Launch]


class Launches(TorchDispatchMode):
    """Takes every ATen op for one launch, but for those that only make views or allocate."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        name = func.overloadpacket.__name__
        if name == "convolution" and all(map(is_channels_last, args[:2])):  # cuDNN's rule, which needs a real device
            result = result.new_empty(result.movedim(1, -1).shape).movedim(-1, 1)
        if func.namespace == "aten" and not func.is_view and "empty" not in name and name not in _FREE:
            self.seen.append(Launch(name, _tensors((args, result))))
        return result

    def triton(self, kernel, run, *args, **options):
        def compile():
            return run(kernel, *[_on_meta(a) for a in args], **options | {"warmup": True})

        name = kernel.fn.__name__
        self.seen.append(Launch(name, _tensors([getattr(a, "base", a) for a in args]), compile))

    def taken(self):
        seen, self.seen = self.seen, []
        return seen


def _tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _on_meta(argument):
    """Triton specialises on addresses, which on the meta device are the offsets."""
    if isinstance(argument, torch.Tensor):
        return torch.empty(argument.storage_offset() + 1, dtype=argument.dtype, device="meta")[-1:]
    if isinstance(argument, tuple):
        return getattr(type(argument), "_make", tuple)(map(_on_meta, argument))
    return argument


@contextlib.contextmanager
def pretending(major=9):
    """A GPU with an H100's multiprocessors, on which all self-checks pass. Yields its `Launches`."""
    from triton.runtime.interpreter import InterpretedFunction
    from triton.runtime.jit import JITFunction

    log = Launches()
    patches = [
        mock.patch.object(triton, "missing", return_value=None),
        mock.patch.dict(backends._fastest, {GPU: triton}),
        mock.patch.dict(backends._triton_works, {GPU: True}),
        mock.patch.dict(dispatch._works, {("triton", GPU): True}),
        mock.patch.object(moments, "_kernel_works", return_value=True),
        mock.patch.object(chained_plan, "device_of", return_value=chained_plan.Device(major, 132)),
        mock.patch.object(launches, "check_storage"),
        mock.patch("torch.cuda.device_of", contextlib.nullcontext),
    ]
    for kind in (JITFunction, InterpretedFunction):
        run = kind.run
        patches.append(mock.patch.object(kind, "run", lambda k, *a, _run=run, **o: log.triton(k, _run, *a, **o)))
    with contextlib.ExitStack() as stack:
        for context in (*patches, warnings.catch_warnings(), FakeTensorMode(allow_non_fake_inputs=True), log):
            stack.enter_context(context)
        stack.enter_context(mock.patch.object(fuse, "_constant", fuse._constant.__wrapped__))  # its cache outlives this
        warnings.filterwarnings("ignore", "Accessing the data pointer of FakeTensor")
        yield log


def on_gpu(of):
    return torch.empty_strided(of.shape, of.strides, dtype=of.dtype, device=GPU)


def replay_of(make_model, shape, route, dtype=torch.bfloat16, major=9, samples=30):
    """What the second replay of a channels-last model launches, with all its samples in one chunk."""
    layout = {4: torch.channels_last, 5: torch.channels_last_3d}[len(shape)]
    with torch.device("meta"):
        model, x = make_model().eval().to(dtype, memory_format=layout), torch.empty(shape, dtype=dtype)
    _, key, settings, task = sd.MonteCarlo(model, samples, seed=0)._options()
    info = ModelInfo(model, (), False)
    with torch.no_grad():
        trace, _ = record(info, ((x.contiguous(memory_format=layout),), {}), key)
    inside = []

    class Recorder:
        def __init__(self, device):
            pass

        def record(self, work):
            work()  # which lowers the plan
            log.taken()
            result = work()
            inside.extend(log.taken())
            return lambda: None, result

    with (
        pretending(major) as log,
        sd.use_route(route),
        torch.no_grad(),
        mock.patch.object(graphs, "Recorder", Recorder),
    ):
        for value in {*trace.inputs, *[value for node in trace.nodes for value in (*node.inputs, *node.outputs)]}:
            value.type = value.type._replace(device=GPU)
            value.stored = None if value.stored is None else on_gpu(value.type)
        inputs = [on_gpu(value.type) for value in trace.inputs]
        reduce = functools.partial(predictions, settings=settings, task=task, inspect=lambda chunk: None)
        call = graphs.WholeCall(Plan(info, trace, key), inputs, key, Workspace(), reduce, [samples])
        log.taken()
        call(inputs, key)
        return Replay(inside, log.taken())


def masked_throughout(model, dropout=torch.nn.Dropout2d):
    """Channel dropout before every convolution but the first and the shortcuts."""
    for name in [name for name, module in model.named_modules() if isinstance(module, torch.nn.Conv2d)][1:]:
        if "downsample" not in name:
            model.set_submodule(name, torch.nn.Sequential(dropout(0.05), model.get_submodule(name)))
    return model


def resnet50():
    from torchvision.models import resnet50

    return masked_throughout(resnet50())


def preact18(dropout="channel"):
    return sd.models.preact_resnet(18, 10, dropout=dropout, p=0.1)
