"""The checked way into the kernels. Nothing reaches native code without passing through here."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

from .._ir.cores import TensorType
from .._ir.ops import FusedOp, Input, Pipeline
from .._ir.steps import Drop, Store
from .._keys import Mask
from .._keys.spec import DTYPES
from ..reference import _masks
from .target import Context, Kernel, Target
from .workspace import is_channels_last

# Takes x as (rows, channels, *space), `out`, which may be x, and the state. Any strides will do. Returns `out`.
MaskLaunch = Callable[[Tensor, Tensor, Tensor | None], Tensor]


def checked(pipeline: Pipeline, kernel: Kernel) -> Kernel:
    masks, device = [mask for op in pipeline.ops for mask in (*op.masks, op.live) if mask], pipeline.ops[0].device
    sizes = _state_sizes(masks)

    def launch(tensors: Sequence[Tensor], context: Context) -> list[Tensor]:
        for x, (shape, _, dtype, _) in zip(tensors, pipeline.inputs, strict=True):
            check("an operand", x, shape, dtype, device)
        if masks and (state := _check_state(context.state, sizes, device)) is not context.state:
            context = dataclasses.replace(context, state=state)
        return kernel(tensors, context)

    return launch


def mask_op(x: TensorType, mask: Mask) -> FusedOp:
    """The op that masks (rows, channels, *space). If x has one sample's rows, every sample starts from those."""
    if x.dtype not in DTYPES or len(x.shape) < 2 or x.shape[0] not in (mask.rows, mask.examples):
        raise ValueError(f"input must be a floating-point batch with the mask's rows, got {x}")
    source, steps = Input(x.shape[1], x.dtype, x.shape[0] == mask.rows), (Drop(mask), Store(x.dtype))
    op = FusedOp((source,), x.shape[2:], mask.examples, x.device, epilogue=steps, samples=mask.samples)
    op.check()
    return op


def mask_launch(target: Target, op: FusedOp) -> MaskLaunch:
    """The mask kernel reads contiguous and channels-last tensors with 64-bit indices; other strides cost a copy.

    On a GPU it makes 16-byte accesses where a tensor is aligned and its innermost run is a multiple of 16 bytes, which
    contiguous 7x7 maps are not. Stratified masks, blocks that reach very far, and in Triton masks that many tiles
    share, are first stored as bits in scratch memory.
    """
    (mask,), dtype, device = op.masks, op.dtype, op.device
    shape, sizes = (op.rows, op.channels, *op.size), _state_sizes([mask])
    in_shape = (op.rows if op.inputs[0].sampled else op.examples, *shape[1:])
    kernel = _centred(target, op) if mask.centred else target.bind_mask(op)

    def launch(x: Tensor, out: Tensor, state: Tensor | None) -> Tensor:
        check("input", x, in_shape, dtype, device)
        check("out", out, shape, dtype, device)
        state = _check_state(state, sizes, device)
        contiguous = out.is_contiguous()
        channels_last = not contiguous and is_channels_last(out)
        dense = out if contiguous or channels_last else out.new_empty(shape)
        if x.is_neg() or not (is_channels_last(x) if channels_last else x.is_contiguous()):
            dense.unflatten(0, (-1, len(x))).copy_(x)
            x = dense
        counted = mask.eps is not None and not mask.centred
        scales = mask.counted_scales(target.count_dropped(mask, state)) if counted else None
        kernel(x, dense, channels_last, state, scales)
        return out if dense is out else out.copy_(dense)

    return launch


def _centred(target: Target, op: FusedOp) -> Callable[..., object]:
    """Kernels draw the widened mask on ones, and the reference applies its middle."""
    (mask,), wide = op.masks, op.masks[0].widened()
    shape = (wide.rows, wide.channels, *wide.size)
    draw = mask_launch(target, mask_op(TensorType(shape, (), op.dtype, op.device), wide))

    def kernel(x: Tensor, out: Tensor, channels_last: bool, state: Tensor, scales: None) -> None:
        kept = x.new_ones(shape)
        out.copy_(_masks.drop(x, mask, state, mask.middle(draw(kept, kept, state)) == 0))

    return kernel


def _state_sizes(masks: Iterable[Mask]) -> set[int]:
    """A state has three values, and may have an offset for each example."""
    listed = {3 + mask.examples for mask in masks}
    return {3, *listed} if len(listed) == 1 else {3}


def _check_state(state: Tensor | None, sizes: set[int], device: torch.device) -> Tensor:
    size = state.numel() if state is not None and state.numel() in sizes else max(sizes)
    return check("state", state, (size,), torch.int64, device).contiguous()


def check(name: str, x: Tensor | None, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    if x is None or x.shape != shape or x.device != device or x.dtype != dtype:
        got = "None" if x is None else f"{x.dtype} of shape {tuple(x.shape)} on {x.device}"
        raise ValueError(f"{name} must be {dtype} of shape {shape} on {device}, got {got}")
    check_storage(name, x)
    return x


def check_storage(name: str, x: Tensor) -> None:
    """Refuse a tensor without memory, or whose memory was freed under it, as sharded training does to parameters."""
    end = (x.storage_offset() + _span(x.shape, x.stride())) * x.itemsize
    if x.untyped_storage().nbytes() < end or ((x.is_cpu or x.is_cuda) and not x.data_ptr()):
        raise ValueError(f"{name} of shape {tuple(x.shape)} reaches past the end of its storage")


@functools.lru_cache(maxsize=4096)
def _span(shape: tuple[int, ...], strides: tuple[int, ...]) -> int:
    return 1 + sum((length - 1) * stride for length, stride in zip(shape, strides, strict=True))
