"""The checked way into the kernels. Nothing reaches native code without passing through here.

The mask kernel reads contiguous and channels-last tensors with 64-bit indices; other strides cost a copy. On a GPU it
makes 16-byte accesses where a tensor is aligned and its innermost run is a multiple of 16 bytes, which contiguous 7x7
maps are not. Stratified masks, blocks that reach very far, and in Triton masks that many tiles share, are first stored
as bits in scratch memory. Its ReLU agrees with PyTorch to the bit, and its SiLU to rounding. Below -87, the CPU's
float32 SiLU gives 0 for results under 1.5e-36.
"""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from .._keys import Mask
from .._keys.fusion import Operands
from .descriptions import OUTPUT, Conv, Drop, Kernel
from .workspace import Workspace, is_channels_last

Route = Callable[[Tensor, Tensor, Operands, Workspace], Tensor]  # from x and the weight to a `Conv`'s result


class DropLaunch:
    """A prepared `Drop`. `note` says how it runs, and `fused` whether that is in a kernel of this package."""

    def __init__(self, drop: Drop, kernel: Kernel, fused: bool, note: str) -> None:
        self.description, self.fused, self.note = drop, fused, note
        self._kernel, self._shape = kernel, drop.shape
        self._state_sizes = _state_sizes(drop.prologue.mask)

    def __call__(
        self, x: Tensor, out: Tensor, state: Tensor | None, scale: Tensor | None = None, shift: Tensor | None = None
    ) -> Tensor:
        """Write the result to `out`, which may be `x`. Any strides will do. `scale` and `shift` are the norm's."""
        shape, _, dtype, device = self.description.x
        check("input", x, shape, dtype, device)
        check("out", out, self._shape, dtype, device)
        operands = Operands(*_prologue(self.description, self._state_sizes, state, scale, shift))
        # Kernels know two layouts. Any other input is first copied to where the result will be.
        contiguous = out.is_contiguous()
        channels_last = not contiguous and is_channels_last(out)
        target = out if contiguous or channels_last else out.new_empty(self._shape)
        if x.is_neg() or not (is_channels_last(x) if channels_last else x.is_contiguous()):
            target.unflatten(0, (-1, len(x))).copy_(x)
            x = target
        self._kernel(x, target, channels_last, operands)
        return out if target is out else out.copy_(target)


class ConvLaunch:
    """A prepared `Conv`. `note` says how it runs, and `fused` whether that is on the fused route."""

    def __init__(self, conv: Conv, route: Route, fused: bool, note: str) -> None:
        self.description, self.fused, self.note = conv, fused, note
        self._route = route
        self._state_sizes = _state_sizes(conv.prologue.mask, conv.epilogue.row_mask)

    def __call__(self, x: Tensor, weight: Tensor, operands: Operands, workspace: Workspace) -> Tensor:
        """The result, channels-last. Any strides will do, and operands that were not described are ignored."""
        conv, epilogue = self.description, self.description.epilogue
        shape, _, dtype, device = conv.x
        check("input", x, shape, dtype, device)
        check("weight", weight, conv.weight.shape, conv.weight.dtype, device)
        channels, residual = conv.shape[1:2], epilogue.residual
        checked = Operands(
            *_prologue(conv, self._state_sizes, *operands[:3]),
            check("scale", operands.scale, channels, None, device) if epilogue.scale else None,
            check("bias", operands.shift, channels, None, device) if epilogue.shift else None,
            check("residual", operands.residual, residual.shape, residual.dtype, device) if residual else None,
            check("gradient", operands.gradient, conv.shape, dtype, device) if conv.job != OUTPUT else None,
        )
        return self._route(x, weight, checked, workspace)


def _state_sizes(*masks: Mask | None) -> set[int]:
    """A state has three values, and may have an offset for each example. Without a mask there is none."""
    listed = {3 + mask.examples for mask in masks if mask is not None}
    return listed and ({3, *listed} if len(listed) == 1 else {3})


def _prologue(
    call: Drop | Conv, state_sizes: set[int], state: Tensor | None, scale: Tensor | None, shift: Tensor | None
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    shape, _, dtype, device = call.x
    if state_sizes:
        size = state.numel() if state is not None and state.numel() in state_sizes else max(state_sizes)
        state = check("state", state, (size,), torch.int64, device).contiguous()
    if not call.prologue.norm:
        return state, None, None
    scale = as_vector(check("the norm's scale", scale, shape[1:2], None, device), dtype)
    return state, scale, as_vector(check("the norm's shift", shift, shape[1:2], None, device), dtype)


def as_vector(vector: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    """A vector as kernels read it beside an input of `dtype`."""
    real = torch.float64 if dtype == torch.float64 else torch.float32
    return None if vector is None else (vector if vector.dtype == real else vector.to(real)).resolve_neg().contiguous()


def check(
    name: str, x: Tensor | None, shape: tuple[int, ...], dtype: torch.dtype | None, device: torch.device
) -> Tensor:
    if x is None or x.shape != shape or x.device != device or (dtype is not None and x.dtype != dtype):
        got = "None" if x is None else f"{x.dtype} of shape {tuple(x.shape)} on {x.device}"
        raise ValueError(f"{name} must be {dtype or 'values'} of shape {shape} on {device}, got {got}")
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
