"""The checked way into the mask kernels. Nothing reaches native code without passing through here."""

import math
import operator

import torch
from torch import Tensor

from .. import _backends
from .._keys import NO_ACTIVATION, Activation, Mask
from .._keys.spec import DTYPES
from ..reference import _masks


def drop(x: Tensor, out: Tensor, mask: Mask | None, activation: Activation = NO_ACTIVATION) -> Tensor:
    """Write `reference._masks.drop(x, mask, activation)` to `out`, which may be `x`. Any strides will do."""
    if mask is not None and mask.centred:
        wide = mask.widened()
        kept = x.new_ones(wide.rows, wide.channels, *wide.size)
        return out.copy_(_masks.drop(x, mask, activation, mask.middle(drop(kept, kept, wide)) == 0))
    check_operands(x, mask, activation)
    shape = (x.shape[0] if mask is None else mask.rows, *x.shape[1:])
    if (out.shape, out.dtype, out.device) != (shape, x.dtype, x.device):
        raise ValueError(f"out must be {x.dtype} of shape {shape} on {x.device}, got {_describe(out)}")
    backend = _backends.choose(x.device)

    # Kernels know two layouts. Any other input is first copied to where the result will be.
    channels_last = not out.is_contiguous() and is_channels_last(out)
    target = out if channels_last or out.is_contiguous() else out.new_empty(shape)
    if x.is_neg() or not (is_channels_last(x) if channels_last else x.is_contiguous()):
        target.unflatten(0, (-1, len(x))).copy_(x)
        x = target
    backend.drop(x, target, channels_last, mask, activation, counted_scales(mask))
    return out if target is out else out.copy_(target)


def counted_scales(mask: Mask | None) -> Tensor | None:
    if mask is None or mask.eps is None:
        return None
    return mask.counted_scales(_backends.choose(mask.draw.state.device).count_dropped(mask))


def is_channels_last(x: Tensor) -> bool:
    return x.is_contiguous(memory_format=torch.channels_last) if x.dim() == 4 else x.movedim(1, -1).is_contiguous()


def check_operands(x: Tensor, mask: Mask | None, activation: Activation) -> None:
    if x.dtype not in DTYPES or x.dim() < 2 or not x.numel():
        raise ValueError(f"input must be a non-empty floating-point batch, got {_describe(x)}")
    check_storage("input", x)
    if mask is not None:
        fits = x.shape[0] in (mask.rows, mask.examples) and x.shape[1] == mask.channels
        if not fits or math.prod(x.shape[2:]) != math.prod(mask.size):
            raise ValueError(f"the mask was not made for input of shape {tuple(x.shape)}")
        if mask.centred:
            raise ValueError("timm's DropBlock cannot be fused into another kernel; call it as a layer of its own")
        check_state(mask, x.device)
    if activation.scale is not None or activation.shift is not None:
        dtype = torch.promote_types(x.dtype, torch.float32)
        check_vector("BatchNorm's scale", activation.scale, x.shape[1], dtype, x.device)
        check_vector("BatchNorm's shift", activation.shift, x.shape[1], dtype, x.device)


def check_state(mask: Mask, device: torch.device) -> None:
    with_offsets = 3 + mask.examples
    check_vector("state", mask.draw.state, with_offsets if mask.draw.state.numel() > 3 else 3, torch.int64, device)


def check_vector(name: str, vector: Tensor | None, length: int, dtype: torch.dtype, device: torch.device) -> None:
    wanted = ((length,), dtype, device)
    if vector is None or (vector.shape, vector.dtype, vector.device) != wanted or not vector.is_contiguous():
        raise ValueError(f"{name} must be {length} contiguous values of {dtype} on {device}, got {_describe(vector)}")
    check_storage(name, vector)


def check_storage(name: str, x: Tensor) -> None:
    """Refuse a tensor whose memory was freed under it, as sharded training does to parameters."""
    span = x.numel() if x.is_contiguous() else 1 + sum(map(operator.mul, x.shape, x.stride())) - sum(x.stride())
    if x.untyped_storage().nbytes() < (x.storage_offset() + span) * x.element_size():
        raise ValueError(f"{name} of shape {tuple(x.shape)} reaches past the end of its storage")


def _describe(x: Tensor | None) -> str:
    return "None" if x is None else f"{x.dtype} of shape {tuple(x.shape)} on {x.device}"
