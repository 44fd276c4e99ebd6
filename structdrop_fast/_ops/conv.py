"""The registered masked convolution. Backward keeps the input and the key, and draws the mask again."""

import contextlib
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from .._kernels import backends, dispatch, pins
from .._kernels.descriptions import INPUT_GRADIENT, OUTPUT, WEIGHT_GRADIENT, Conv, geometry_of
from .._kernels.workspace import Workspace
from .._keys import Draw, Key, MaskSpec
from .._keys.fusion import ConvGeometry, Epilogue, Operands, TensorType
from .._keys.state import is_exporting
from .masks import MASK_SCHEMA, Context, describe, drop, is_unobserved, parse, rate_tensor, transforms_active

# What follows the tensors in each op here. The pin is from `_capture_pin`.
_OPTIONS = f"int[] stride, int[] padding, int[] dilation, int groups, {MASK_SCHEMA}, Tensor? pin=None"
_SCHEMA = f"(Tensor x, Tensor weight, Tensor? bias, {_OPTIONS}) -> Tensor"
_PIN = 4 + len(MASK_SCHEMA.split(","))
_PIN_CODES = (None, *pins.ROUTES)

CONVOLUTIONS: dict[int, Callable[..., Tensor]] = {1: F.conv1d, 2: F.conv2d, 3: F.conv3d}


def drop_conv(
    dims: int, x: Tensor, weight: Tensor, bias: Tensor | None, options: tuple, spec: MaskSpec, p: Tensor, draw: Draw
) -> Tensor:
    """A convolution of mask(x) over `dims` axes, differentiably."""
    if dims == 2:
        return drop_conv2d(x, weight, bias, options, spec, p, draw)
    # Only a weight's gradient would keep the masked input. Compilers, transforms and autocast get the two ops.
    eager = not (torch.compiler.is_compiling() or transforms_active()) and is_unobserved(x) and is_unobserved(weight)
    if eager and torch.is_grad_enabled() and weight.requires_grad and not torch.is_autocast_enabled(x.device.type):
        stride, padding, dilation, groups = options
        if x.dim() == dims + 2 and not isinstance(padding, str):
            sizes = [[n] if isinstance(n, int) else list(n) for n in (stride, padding, dilation)]
            return _MaskThenConv.apply(x, weight, bias, *sizes, groups, p, *draw, *spec, None)
    return CONVOLUTIONS[dims](drop(x, spec, p, draw), weight, bias, *options)


def drop_conv2d(
    x: Tensor, weight: Tensor, bias: Tensor | None, options: tuple, spec: MaskSpec, p: Tensor, draw: Draw
) -> Tensor:
    """conv2d(mask(x), weight, bias, *options), differentiably."""
    if _casts_first(x):
        x, weight, bias = _autocast(x), _autocast(weight), None if bias is None else _autocast(bias)
    if _suits_op(x, weight, bias, spec) and (geometry := geometry_of(x.shape, weight.shape, *options)) is not None:
        direct = not torch.compiler.is_compiling() and all(is_unobserved(t) for t in (x, weight, bias) if t is not None)
        run = _ConvDirectly.apply if direct else _drop_conv2d
        return run(x, weight, bias, *geometry, p, *draw, *spec, _capture_pin(draw.state))
    return F.conv2d(drop(x, spec, p, draw), weight, bias, *options)


def unmasked_conv2d(x: Tensor, weight: Tensor, bias: Tensor | None, options: tuple) -> Tensor:
    """conv2d(x, weight, bias, *options) for CPU tensors, as the op if the kernels would gain on it.

    No pin or forced backend has a say in that, since checkpointing may run the call again outside their context.
    """
    spec, geometry = MaskSpec("channel", 2), geometry_of(x.shape, weight.shape, *options)
    if geometry and _suits_op(x, weight, bias, spec) and dispatch.cpu_gains(*map(TensorType.of, (x, weight)), geometry):
        return drop_conv2d(x, weight, bias, options, spec, rate_tensor(0.0), Draw.of(Key(0), 0, x.device))
    return F.conv2d(x, weight, bias, *options)


def _capture_pin(state: Tensor) -> Tensor | None:
    """The pinned route as a tensor for autograd to keep, since backward may run after the context or in another thread.

    A compiled graph reads the pin each time it runs. `state` only keeps that from being folded into a constant.
    """
    if torch.compiler.is_compiling():
        return None if is_exporting() else _current_pin(state)
    return None if pins.pinned() is None else _encode_pin(state)


def _encode_pin(state: Tensor) -> Tensor:
    return torch.tensor(_PIN_CODES.index(pins.pinned()), device="cpu")


_current_pin = torch.library.custom_op("structdrop::current_pin", _encode_pin, mutates_args=())
_current_pin.register_fake(lambda state: torch.empty((), dtype=torch.int64, device="cpu"))


def _casts_first(x: Tensor) -> bool:
    """Whether autocast's casts come before the mask, which lets a GPU's kernels take the call."""
    if x.is_meta or not torch.is_autocast_enabled(x.device.type):
        return False
    return x.is_cuda or (not torch.compiler.is_compiling() and dispatch.on_gpu_backend(x.device))


def _autocast(operand: Tensor) -> Tensor:
    eligible = operand.is_floating_point() and operand.dtype != torch.float64
    return operand.to(torch.get_autocast_dtype(operand.device.type)) if eligible else operand


def _suits_op(x: Tensor, weight: Tensor, bias: Tensor | None, spec: MaskSpec) -> bool:
    """Everything else is composed of two ops, so that casts, transforms and errors are PyTorch's own."""
    if not torch.compiler.is_compiling() and transforms_active():
        return False
    if x.is_meta or (x.dtype, x.device) != (weight.dtype, weight.device) or spec.dims not in (0, 2) or spec.centred:
        return False
    if torch.is_autocast_enabled(x.device.type) and not _casts_first(x):
        return False
    return bias is None or (bias.shape == weight.shape[:1] and bias.dtype == x.dtype and bias.device == x.device)


def _geometry(x: Sequence[int], weight: Sequence[int], options: tuple) -> ConvGeometry:
    if (geometry := geometry_of(x, weight, *options)) is None:
        raise ValueError(f"cannot convolve input {tuple(x)} with weight {tuple(weight)} and {options}")
    return geometry


def _describe(x: TensorType, weight: TensorType, job: str, bias: bool, options: tuple, mask: tuple) -> Conv:
    geometry = _geometry(x.shape, weight.shape, options)
    return Conv(x, weight, geometry, describe(x, *mask).prologue, Epilogue(shift=bias), job=job, any_layout=True)


def _memory_format(x: Tensor, weight: Tensor) -> torch.memory_format:
    """As for conv2d, the output is channels-last if either operand is."""
    last = TensorType.of(x).channels_last or TensorType.of(weight).channels_last
    return torch.channels_last if last else torch.contiguous_format


def _laid_out(y: Tensor, layout: torch.memory_format) -> Tensor:
    """`y` with exactly the strides that a fake kernel promises."""
    _, c, h, w = y.shape
    strides = (h * w * c, 1, w * c, c) if layout == torch.channels_last else (c * h * w, h * w, w, 1)
    if not y.is_contiguous(memory_format=layout):
        return torch.empty_like(y, memory_format=layout).copy_(y)
    if y.stride() == strides and not y._is_view():
        return y
    # Not a view of `y`, which autograd would not let the caller change in place.
    return y.new_empty(0).set_(y.untyped_storage(), y.storage_offset(), y.shape, strides)


def _compute(job: str, x: Tensor, weight: Tensor, other: Tensor | None, arguments: tuple) -> Tensor:
    """The output, for the bias `other`, or a gradient, for the output's. The dispatcher leaves out a pin of None."""
    spec, p, draw = parse(arguments[4:_PIN])
    spec.check_input(x)
    options = (*map(tuple, arguments[:3]), arguments[3])
    call = (TensorType.of(x), TensorType.of(weight), job, job == OUTPUT and other is not None, options)
    route = _PIN_CODES[int(arguments[_PIN])] if len(arguments) > _PIN and arguments[_PIN] is not None else None
    with contextlib.nullcontext() if route is None else pins.use_route(route):
        launch = dispatch.cached(_describe, *call, (spec, p.item(), draw[1:]))
    result = launch(x, weight, Operands(draw.state, shift=other, gradient=other), Workspace())
    if job != WEIGHT_GRADIENT:
        return _laid_out(result, _memory_format(x, weight))
    # The weight's own strides, even on axes of length 1: DistributedDataParallel compares them.
    return result if result.stride() == weight.stride() else torch.empty_like(weight).copy_(result)


@torch.library.custom_op("structdrop::drop_conv2d", mutates_args=(), schema=_SCHEMA)
def _drop_conv2d(x: Tensor, weight: Tensor, bias: Tensor | None, *arguments: object) -> Tensor:
    return _compute(OUTPUT, x, weight, bias, arguments)


@_drop_conv2d.register_fake
def _(x: Tensor, weight: Tensor, bias: Tensor | None, *arguments: object) -> Tensor:
    shape = _geometry(x.shape, weight.shape, arguments[:4]).output_shape(x.shape, weight.shape)
    return torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=_memory_format(x, weight))


def _gradient_op(job: str) -> Callable[..., Tensor]:
    """An op for one gradient, so that a compiled backward pass too finds its route as it runs."""
    schema = f"(Tensor gradient, Tensor x, Tensor weight, {_OPTIONS}) -> Tensor"

    @torch.library.custom_op(f"structdrop::drop_conv2d_{job.replace(' ', '_')}", mutates_args=(), schema=schema)
    def op(gradient: Tensor, x: Tensor, weight: Tensor, *arguments: object) -> Tensor:
        return _compute(job, x, weight, gradient, arguments)

    @op.register_fake
    def _(gradient: Tensor, x: Tensor, weight: Tensor, *arguments: object) -> Tensor:
        if job == WEIGHT_GRADIENT:
            return torch.empty_like(weight)
        return torch.empty(x.shape, dtype=x.dtype, device=x.device, memory_format=_memory_format(x, weight))

    return op


_GRADIENT_OPS = {job: _gradient_op(job) for job in (INPUT_GRADIENT, WEIGHT_GRADIENT)}


class _Context(Context):
    options: tuple
    pin: Tensor | None  # not among the saved tensors, which checkpointing would make again without the pin
    direct: bool
    onednn: bool


def _setup_context(ctx: _Context, inputs: tuple, output: Tensor) -> None:
    ctx.options, ctx.fields, ctx.pin, ctx.direct = inputs[3:7], inputs[9:-1], inputs[-1], False
    ctx.backend = backends.forced()  # not `choose`: a compiler calls this with tensors that hold no data
    ctx.save_for_backward(*inputs[:2], *inputs[7:9])  # x, the weight, the rate and the state


def _backward(ctx: _Context, gradient: Tensor) -> tuple:
    needs = list(ctx.needs_input_grad[:3])
    # The gradient ops have no derivatives or batching rules of their own.
    batched = transforms_active() or torch._C._functorch.is_legacy_batchedtensor(gradient)
    composed = batched or torch.is_grad_enabled() or ctx.backend == "reference"
    with backends.as_in_forward(ctx.backend):
        gradients = (_composed if composed else _routed)(ctx, gradient, needs)
    return *gradients, *[None] * (len(ctx.needs_input_grad) - 3)


def _routed(ctx: _Context, gradient: Tensor, needs: list[bool]) -> tuple:
    x, weight, p, state = ctx.saved_tensors
    gradient = gradient.contiguous(memory_format=_memory_format(x, weight))  # once, for both ops
    direct = ctx.direct and not torch.compiler.is_compiling() and is_unobserved(gradient)
    arguments = (*ctx.options, p, state, *ctx.fields, ctx.pin)

    def compute(job: str) -> Tensor:
        if direct:
            return _compute(job, x, weight, gradient, arguments)
        return _GRADIENT_OPS[job](gradient, x, weight, *arguments)

    to_x, to_weight = compute(INPUT_GRADIENT) if needs[0] else None, compute(WEIGHT_GRADIENT) if needs[1] else None
    return to_x, to_weight, gradient.sum((0, 2, 3)) if needs[2] else None


def _composed(ctx: _Context, gradient: Tensor, needs: list[bool], onednn: bool = False) -> tuple:
    x, weight, p, state = ctx.saved_tensors
    stride, padding, dilation, groups = ctx.options
    mask = parse((p, state, *ctx.fields))
    masked = drop(x, *mask) if needs[1] else x  # the other gradients read only its shape
    if onednn:
        gradient, masked = gradient.contiguous().to_mkldnn(), masked.to_mkldnn()
    gradients = torch.ops.aten.convolution_backward(
        gradient, masked, weight, [len(weight)], stride, padding, dilation, False, [0], groups, needs
    )
    to_masked, to_weight, to_bias = (g.to_dense() if onednn and g is not None else g for g in gradients)
    return drop(to_masked, *mask) if needs[0] else None, to_weight, to_bias if needs[2] else None


_drop_conv2d.register_autograd(_backward, setup_context=_setup_context)


class _ConvDirectly(torch.autograd.Function):
    """The op without the dispatcher. For narrow layers that is a tenth of a training step."""

    @staticmethod
    def forward(ctx: _Context, x: Tensor, weight: Tensor, bias: Tensor | None, *arguments: object) -> Tensor:
        _setup_context(ctx, (x, weight, bias, *arguments), x)
        ctx.direct = True
        return _compute(OUTPUT, x, weight, bias, arguments)

    backward = staticmethod(_backward)


def _misses_onednn(x: Tensor, weight: Tensor) -> bool:
    """PyTorch sizes a single volume up without its last axis, and so picks a convolution several times slower."""
    plain = all(t.is_cpu and t.dtype == torch.float32 and t.dim() == 5 and t.is_contiguous() for t in (x, weight))
    single = plain and len(x) == 1 and x.shape[1] == weight.shape[1] and x[0, 0].numel() >= 16**3
    return single and torch.backends.mkldnn.is_available() and torch._C._get_mkldnn_enabled()


class _MaskThenConv(torch.autograd.Function):
    """The mask op and then PyTorch's convolution, with the op's arguments. Backward keeps no masked copy."""

    @staticmethod
    def forward(ctx: _Context, x: Tensor, weight: Tensor, bias: Tensor | None, *arguments: object) -> Tensor:
        _setup_context(ctx, (x, weight, bias, *arguments), x)
        masked, ctx.onednn = drop(x, *parse(arguments[4:_PIN])), _misses_onednn(x, weight)
        y = CONVOLUTIONS[x.dim() - 2](masked.to_mkldnn() if ctx.onednn else masked, weight, bias, *arguments[:4])
        return y.to_dense().detach()  # conv1d returns a view, which autograd would not let the caller change in place

    @staticmethod
    def backward(ctx: _Context, *gradients: Tensor) -> tuple:
        plain = not (torch.is_grad_enabled() or transforms_active()) and is_unobserved(gradients[0])
        with backends.as_in_forward(ctx.backend):
            found = _composed(ctx, gradients[0], list(ctx.needs_input_grad[:3]), ctx.onednn and plain)
        return *found, *[None] * (len(ctx.needs_input_grad) - 3)
