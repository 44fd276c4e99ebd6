"""The registered masked convolutions. Backward keeps the input and the key, and draws the mask again."""

import contextlib
import functools
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from .._ir.cores import Conv, Size, TensorType, WeightGradient, Window
from .._ir.ops import FusedOp, Input, Pipeline
from .._ir.steps import Add, Drop, Operand, Store
from .._kernels import select
from .._kernels.target import ALGORITHMS, Context, Kernel
from .._kernels.workspace import Workspace
from .._keys import Draw, Key, MaskSpec
from .._keys.state import is_exporting
from .masks import MASK_SCHEMA, Saved, drop, is_unobserved, mask_of, parse, rate_tensor, transforms_active

OUTPUT, INPUT_GRADIENT, WEIGHT_GRADIENT = "", "_input_gradient", "_weight_gradient"  # how the ops' names end
# What follows the tensors in each op here. The last one is from `_forced_algorithm`.
_OPTIONS = f"int[] stride, int[] padding, int[] dilation, int groups, {MASK_SCHEMA}, Tensor? pin=None"
_ALGORITHM = 4 + len(MASK_SCHEMA.split(","))
_CODES = (None, *ALGORITHMS)
CONVOLUTIONS: dict[int, Callable[..., Tensor]] = {1: F.conv1d, 2: F.conv2d, 3: F.conv3d}

Options = tuple[Size, Size, Size, int]  # the stride, the padding, the dilation and the groups


def drop_conv(
    dims: int, x: Tensor, weight: Tensor, bias: Tensor | None, options: tuple, spec: MaskSpec, p: Tensor, draw: Draw
) -> Tensor:
    """A convolution of mask(x) over `dims` axes, differentiably. `options` are those of `F.conv2d` after the bias."""
    if _casts_first(x):
        x, weight, bias = _autocast(x), _autocast(weight), None if bias is None else _autocast(bias)
    if _suits_op(dims, x, weight, bias, spec) and (checked := _options_of(x.shape, weight.shape, *options)) is not None:
        direct = not torch.compiler.is_compiling() and all(is_unobserved(t) for t in (x, weight, bias) if t is not None)
        run = _ConvDirectly.apply if direct else _OPS[dims, OUTPUT]
        return run(x, weight, bias, *checked, p, *draw, *spec, _forced_algorithm(draw.state))
    return CONVOLUTIONS[dims](drop(x, spec, p, draw), weight, bias, *options)


def unmasked_conv(dims: int, x: Tensor, weight: Tensor, bias: Tensor | None, options: tuple) -> Tensor:
    """A plain convolution of CPU tensors, as the op if the kernels would gain on it.

    No forced algorithm or backend has a say in that, since checkpointing may run the call again outside their context.
    """
    spec, checked = MaskSpec("channel", dims), _options_of(x.shape, weight.shape, *options)
    if checked and _suits_op(dims, x, weight, bias, spec) and _cpu_gains(*map(TensorType.of, (x, weight)), checked):
        return drop_conv(dims, x, weight, bias, options, spec, rate_tensor(0.0), Draw.of(Key(0), 0, x.device))
    return CONVOLUTIONS[dims](x, weight, bias, *options)


@functools.lru_cache(maxsize=4096)
def _cpu_gains(x: TensorType, weight: TensorType, options: Options) -> bool:
    cpu = select.load("cpu")
    op = _fused_op(x, weight, OUTPUT, False, options, (MaskSpec("channel"), 0.0, (0, False, 0)))
    return not (cpu.missing() or cpu.rejects(op) or cpu.is_slower(Pipeline.of(op)))


def _forced_algorithm(state: Tensor) -> Tensor | None:
    """`use_route`'s choice as a tensor for autograd to keep: backward may run after the context, or in another thread.

    A compiled graph reads the choice each time it runs. `state` only keeps that from being folded into a constant.
    """
    if torch.compiler.is_compiling():
        return None if is_exporting() else _current_algorithm(state)
    return None if select.forced_algorithm() is None else _encode_algorithm(state)


def _encode_algorithm(state: Tensor) -> Tensor:
    return torch.tensor(_CODES.index(select.forced_algorithm()), device="cpu")


_current_algorithm = torch.library.custom_op("structdrop::current_pin", _encode_algorithm, mutates_args=())
_current_algorithm.register_fake(lambda state: torch.empty((), dtype=torch.int64, device="cpu"))


def _casts_first(x: Tensor) -> bool:
    """Whether autocast's casts come before the mask, which lets a GPU's kernels take the call."""
    if x.is_meta or not torch.is_autocast_enabled(x.device.type):
        return False
    return x.is_cuda or (not torch.compiler.is_compiling() and select.forced_backend() == "triton")


def _autocast(operand: Tensor) -> Tensor:
    eligible = operand.is_floating_point() and operand.dtype != torch.float64
    return operand.to(torch.get_autocast_dtype(operand.device.type)) if eligible else operand


def _suits_op(dims: int, x: Tensor, weight: Tensor, bias: Tensor | None, spec: MaskSpec) -> bool:
    """Everything else is composed of two ops, so that casts, transforms and errors are PyTorch's own."""
    if x.dim() != dims + 2 or (not torch.compiler.is_compiling() and transforms_active()):
        return False
    if x.is_meta or (x.dtype, x.device) != (weight.dtype, weight.device) or spec.dims not in (0, dims) or spec.centred:
        return False
    if torch.is_autocast_enabled(x.device.type) and not _casts_first(x):
        return False
    return bias is None or (bias.shape == weight.shape[:1] and bias.dtype == x.dtype and bias.device == x.device)


def _options_of(
    x: Sequence[int], weight: Sequence[int], stride: object, padding: object, dilation: object, groups: object
) -> Options | None:
    """The options with an entry for each axis, or None for a call to leave to PyTorch: odd, empty or wrong."""
    if len(x) != len(weight) or len(x) < 3 or 0 in x or 0 in weight:
        return None
    dims, taps = len(x) - 2, weight[2:]
    stride, dilation = _for_each_axis(stride, dims, 1), _for_each_axis(dilation, dims, 1)
    if padding == "same" and stride == (1,) * dims and dilation and all(n % 2 for n in taps):
        padding = tuple(d * (n // 2) for d, n in zip(dilation, taps, strict=True))
    padding = _for_each_axis(0 if padding == "valid" else padding, dims, 0)
    if not (stride and padding and dilation and isinstance(groups, int)):
        return None
    if x[1] != weight[1] * groups or weight[0] % groups:
        return None
    options = stride, padding, dilation, groups
    return options if all(n > 0 for n in _out_size(x, weight, options)) else None


def _for_each_axis(value: object, dims: int, least: int) -> Size | None:
    values = tuple(value) if isinstance(value, (tuple, list)) else (value,)
    if len(values) in (1, dims) and all(isinstance(v, int) and least <= v < 2**31 for v in values):
        return values * (dims // len(values))
    return None


def _out_size(x: Sequence[int], weight: Sequence[int], options: Options) -> Size:
    axes = zip(x[2:], weight[2:], *options[:3], strict=True)
    return tuple((n + 2 * pad - dilation * (taps - 1) - 1) // stride + 1 for n, taps, stride, pad, dilation in axes)


def _checked(x: Sequence[int], weight: Sequence[int], options: tuple) -> Options:
    if (checked := _options_of(x, weight, *options)) is None:
        raise ValueError(f"cannot convolve input {tuple(x)} with weight {tuple(weight)} and {options}")
    return checked


def _fused_op(x: TensorType, weight: TensorType, job: str, bias: bool, options: tuple, mask: tuple) -> FusedOp:
    """conv(mask(x)) + bias. Its input's gradient is the transposed convolution, and then the mask."""
    stride, padding, dilation, groups = checked = _checked(x.shape, weight.shape, options)
    (rows, channels, *size), out_size = x.shape, _out_size(x.shape, weight.shape, checked)
    window = Window(weight.shape[2:], stride, dilation, padding, out_size)
    masking, store = Drop(mask_of(x, *mask)), Store(x.dtype)
    if job == INPUT_GRADIENT:
        back = Conv(weight, window._replace(out_size=tuple(size)), groups, transposed=True)
        return FusedOp((Input(weight.shape[0], x.dtype),), out_size, rows, x.device, (), back, (masking, store))
    conv, epilogue = Conv(weight, window, groups), (Add(Operand(x.dtype)), store)[not bias :]
    core = conv if job == OUTPUT else WeightGradient(conv)
    return FusedOp((Input(channels, x.dtype),), tuple(size), rows, x.device, (masking,), core, epilogue)


def _prepare(
    x: TensorType, weight: TensorType, job: str, given: tuple[TensorType, ...], options: tuple, mask: tuple
) -> Kernel:
    op = _fused_op(x, weight, job, len(given) > 2, options, mask)
    return select.bind_layer(Pipeline.of(op, given))


def _memory_format(x: Tensor, weight: Tensor) -> torch.memory_format:
    """As in PyTorch, the output is channels-last if either operand is."""
    if x.dim() == 3 or not (TensorType.of(x).channels_last or TensorType.of(weight).channels_last):
        return torch.contiguous_format
    return torch.channels_last if x.dim() == 4 else torch.channels_last_3d


def _laid_out(y: Tensor, layout: torch.memory_format) -> Tensor:
    """`y` with exactly the strides that a fake kernel promises."""
    if not y.is_contiguous(memory_format=layout):
        return torch.empty_like(y, memory_format=layout).copy_(y)
    # Not a view of `y`, which autograd would not let the caller change in place.
    return y.new_empty(0).set_(y.untyped_storage(), y.storage_offset(), y.shape, _strides(y.shape, layout))


@functools.lru_cache(maxsize=4096)
def _strides(shape: torch.Size, layout: torch.memory_format) -> Size:
    return torch.empty(shape, device="meta", memory_format=layout).stride()


def _compute(job: str, x: Tensor, weight: Tensor, other: Tensor | None, arguments: tuple) -> Tensor:
    """The output, for the bias `other`, or a gradient, for the output's. The dispatcher leaves out a last None."""
    spec, p, draw = parse(arguments[4:_ALGORITHM])
    spec.check_input(x)
    options = (*map(tuple, arguments[:3]), arguments[3])
    if job == OUTPUT:
        tensors = [x.movedim(1, -1), weight, *([] if other is None else [other])]
    else:
        assert other is not None
        tensors = [other.movedim(1, -1), weight] if job == INPUT_GRADIENT else [x.movedim(1, -1), other.movedim(1, -1)]
    forced = arguments[_ALGORITHM] if len(arguments) > _ALGORITHM else None
    algorithm, given = None if forced is None else _CODES[int(forced)], tuple(map(TensorType.of, tensors))
    with contextlib.nullcontext() if algorithm is None else select.use_route(algorithm):
        mask = spec, p.item(), draw[1:]
        launch = select.cached(_prepare, TensorType.of(x), TensorType.of(weight), job, given, options, mask)
    (result,) = launch(tensors, Context(Workspace(), draw.state))
    if job != WEIGHT_GRADIENT:
        return _laid_out(result.movedim(-1, 1), _memory_format(x, weight))
    # The weight's own strides, even on axes of length 1: DistributedDataParallel compares them.
    return result if result.stride() == weight.stride() else torch.empty_like(weight).copy_(result)


class _Saved(Saved):
    options: tuple
    algorithm: Tensor | None  # not among the saved tensors, which checkpointing would make again outside `use_route`
    direct: bool


def _setup_context(ctx: _Saved, inputs: tuple, output: Tensor) -> None:
    ctx.options, ctx.fields, ctx.algorithm, ctx.direct = inputs[3:7], inputs[9:-1], inputs[-1], False
    ctx.backend = select.forced_backend()  # not `target_of`: a compiler calls this with tensors that hold no data
    ctx.save_for_backward(*inputs[:2], *inputs[7:9])  # x, the weight, the rate and the state


def _backward(ctx: _Saved, gradient: Tensor) -> tuple:
    needs = list(ctx.needs_input_grad[:3])
    # The gradient ops have no derivatives or batching rules of their own.
    batched = transforms_active() or torch._C._functorch.is_legacy_batchedtensor(gradient)
    composed = batched or torch.is_grad_enabled() or ctx.backend == "reference"
    with select.as_in_forward(ctx.backend):
        gradients = (_composed if composed else _by_ops)(ctx, gradient, needs)
    return *gradients, *[None] * (len(ctx.needs_input_grad) - 3)


def _by_ops(ctx: _Saved, gradient: Tensor, needs: list[bool]) -> tuple:
    x, weight, p, state = ctx.saved_tensors
    gradient = gradient.contiguous(memory_format=_memory_format(x, weight))  # once, for both ops
    direct = ctx.direct and not torch.compiler.is_compiling() and is_unobserved(gradient)
    arguments = (*ctx.options, p, state, *ctx.fields, ctx.algorithm)

    def compute(job: str) -> Tensor:
        if direct:
            return _compute(job, x, weight, gradient, arguments)
        return _OPS[x.dim() - 2, job](gradient, x, weight, *arguments)

    to_x, to_weight = compute(INPUT_GRADIENT) if needs[0] else None, compute(WEIGHT_GRADIENT) if needs[1] else None
    return to_x, to_weight, gradient.sum((0, *range(2, x.dim()))) if needs[2] else None


def _composed(ctx: _Saved, gradient: Tensor, needs: list[bool]) -> tuple:
    x, weight, p, state = ctx.saved_tensors
    stride, padding, dilation, groups = ctx.options
    mask = parse((p, state, *ctx.fields))
    masked = drop(x, *mask) if needs[1] else x  # the other gradients read only its shape
    to_masked, to_weight, to_bias = torch.ops.aten.convolution_backward(
        gradient, masked, weight, [len(weight)], stride, padding, dilation, False, [0], groups, needs
    )
    return drop(to_masked, *mask) if needs[0] else None, to_weight, to_bias if needs[2] else None


def _register(dims: int, job: str) -> Callable[..., Tensor]:
    """Each gradient is an op too, so that a compiled backward pass finds its algorithm as it runs."""
    tensors = "Tensor x, Tensor weight, Tensor? bias" if job == OUTPUT else "Tensor gradient, Tensor x, Tensor weight"

    def ordered(given: tuple) -> tuple[Tensor, Tensor, Tensor | None, tuple]:
        return (given[0], given[1], given[2], given[3:]) if job == OUTPUT else (given[1], given[2], given[0], given[3:])

    def fake(*given: object) -> Tensor:
        x, weight, _, arguments = ordered(given)
        if job == WEIGHT_GRADIENT:
            return torch.empty_like(weight)
        out_size = _out_size(x.shape, weight.shape, _checked(x.shape, weight.shape, arguments[:4]))
        shape = x.shape if job == INPUT_GRADIENT else (x.shape[0], weight.shape[0], *out_size)
        return torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=_memory_format(x, weight))

    name, schema = f"structdrop::drop_conv{dims}d{job}", f"({tensors}, {_OPTIONS}) -> Tensor"
    op = torch.library.custom_op(name, lambda *given: _compute(job, *ordered(given)), mutates_args=(), schema=schema)
    op.register_fake(fake)
    if job == OUTPUT:
        op.register_autograd(_backward, setup_context=_setup_context)
    return op


_OPS = {(dims, job): _register(dims, job) for dims in CONVOLUTIONS for job in (OUTPUT, INPUT_GRADIENT, WEIGHT_GRADIENT)}


class _ConvDirectly(torch.autograd.Function):
    """The op without the dispatcher. For narrow layers that is a tenth of a training step."""

    @staticmethod
    def forward(ctx: _Saved, x: Tensor, weight: Tensor, bias: Tensor | None, *arguments: object) -> Tensor:
        _setup_context(ctx, (x, weight, bias, *arguments), x)
        ctx.direct = True
        return _compute(OUTPUT, x, weight, bias, arguments)

    backward = staticmethod(_backward)
