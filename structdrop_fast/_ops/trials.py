"""Which convolutions count as one kind, and the made-up call on which a kind's routes are tried.

The caller's own values would not do: zeros, as in a warm-up, or a mask that drops everything let any kernel pass.
"""

import math
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from .. import _backends
from .._backends.triton import conv_plan
from .._keys import Activation, Draw, Epilogue, Mask
from .._keys.rates import CERTAIN
from . import launch

if TYPE_CHECKING:
    from .launch_conv import Conv

SATURATING_VALUES = 1 << 25  # a batch with more in one map is tried with fewer rows: time grows in step from here
SEED = 42  # under which the first row outlives layer dropout at every rate up to a half


class Kind(NamedTuple):
    """All that may decide which route is faster. Sizes and rates are in coarse steps, and seldom make a new kind."""

    job: str
    backend: str
    dtypes: tuple[torch.dtype | None, ...]  # of the input, the weight, the product and the residual
    weight: tuple[int, ...]
    stride: int
    padding: tuple[int, int]
    log4_cells: int
    log4_pixels: int
    channels_last: tuple[bool, bool]  # the input and the weight
    mask: str | None
    fans_out: bool
    parts: tuple[bool, ...]  # of the activation and the epilogue
    dropped_quarters: int | None  # of the rows
    packing: tuple[int, int] | None  # if channels are skipped: eighths dropped, and log4 of the pixels with one mask
    flags: tuple[bool, ...]  # TF32, cuDNN and its benchmark mode


def kind_of(job: str, conv: "Conv", dtype: torch.dtype, packs: bool = False) -> Kind:
    """The kind of a call whose product is computed in `dtype`, and whose fused route `packs` the kept channels."""
    x, weight, geometry, mask, activation, (scale, shift, row_mask, residual, relu) = conv
    shape = conv.shape
    cells = shape[2] * shape[3]
    cudnn, packing = torch.backends.cudnn, None
    if packs and mask is not None:
        rows = _examples_to_pack(x, shape, mask) if mask.draw.shared else 1
        packing = min(7, 8 * mask.threshold // CERTAIN), _log4(rows * cells)
    return Kind(
        job,
        _backends.choose(x.device).NAME,
        (x.dtype, weight.dtype, dtype, None if residual is None else residual.dtype),
        tuple(weight.shape),
        geometry.stride[0],
        geometry.padding,
        _log4(cells),
        _log4(min(shape[0], _most_rows(x, shape)) * cells),
        (launch.is_channels_last(x), launch.is_channels_last(weight)),
        None if mask is None else "map" if mask.block == mask.size else "cell" if max(mask.block) == 1 else "block",
        len(x) < shape[0],
        (activation.scale is not None, activation.relu, scale is not None, shift is not None, relu),
        None if row_mask is None else min(2, 4 * row_mask.threshold // CERTAIN),
        packing,
        (_uses_tf32(dtype, x.device), bool(cudnn.enabled), bool(cudnn.benchmark)),
    )


def tolerance(dtype: torch.dtype, device: torch.device) -> float:
    """Four roundings of the product's type, as a share of the largest value; for float32, what cuDNN's FFTs need."""
    if dtype == torch.float32 and not _uses_tf32(dtype, device):
        return 2.0**-12
    return 4 * torch.finfo(torch.float16 if dtype == torch.float32 else dtype).eps  # TF32 has float16's precision


class Maker:
    """Makes operands from a generator of its own."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._generator = torch.Generator(device).manual_seed(SEED)

    def conv(self, conv: "Conv", packs: bool = False) -> "Conv":
        """A call of the same kind with random values, and no more rows than a measurement needs."""
        x, weight, _, mask, activation, (scale, shift, row_mask, residual, relu) = conv
        shape = conv.shape
        samples = next((m.samples for m in (mask, row_mask) if m is not None), 1)
        most = _most_rows(x, shape)
        examples = min(shape[0] // samples, conv_plan.count(most, samples))
        if packs and mask is not None:
            examples = _examples_to_pack(x, shape, mask)
        samples = min(samples, max(2, conv_plan.count(most, examples)))

        def batch(like: Tensor) -> Tensor:
            rows = examples if len(like) < shape[0] else samples * examples
            return self.normal((rows, *like.shape[1:]), like.dtype, launch.is_channels_last(like))

        # The weight keeps the output near 1, so that no part of the epilogue hides behind another.
        weight = self.normal(weight.shape, weight.dtype, launch.is_channels_last(weight)) / weight[0].numel() ** 0.5
        return conv._replace(
            x=batch(x),
            weight=weight,
            mask=self._mask(mask, samples, examples, eighths=7 if packs else 4),
            activation=Activation(self._vector(activation.scale), self._vector(activation.shift), activation.relu),
            epilogue=Epilogue(
                self._vector(scale),
                self._vector(shift),
                self._mask(row_mask, samples, examples),
                None if residual is None else batch(residual),
                relu,
            ),
        )

    def normal(self, shape: tuple[int, ...], dtype: torch.dtype, channels_last: bool) -> Tensor:
        layout = torch.channels_last if channels_last else torch.contiguous_format
        values = torch.empty(shape, dtype=dtype, device=self._device, memory_format=layout)
        return values.normal_(generator=self._generator)

    def _vector(self, like: Tensor | None) -> Tensor | None:
        return None if like is None else torch.empty_like(like).uniform_(0.5, 1.5, generator=self._generator)

    def _mask(self, like: Mask | None, samples: int, examples: int, eighths: int = 4) -> Mask | None:
        """A mask that drops from a sixteenth to so many `eighths`, as near as can be to what `like` drops."""
        if like is None:
            return None
        cover = 1 if like.block == like.size else math.prod(like.block)
        threshold = min(max(like.threshold, CERTAIN // (16 * cover)), CERTAIN * eighths // (8 * cover))
        draw = Draw(torch.tensor([SEED, 0, 0], device=self._device), 0, like.draw.shared)
        return like._replace(samples=samples, examples=examples, threshold=threshold, scale=1.25, draw=draw)


def _most_rows(x: Tensor, shape: tuple[int, ...]) -> int:
    values = max(x.numel() // len(x), math.prod(shape[1:]))
    return max(conv_plan.count(SATURATING_VALUES, values), conv_plan.count(conv_plan.MANY_PIXELS, shape[2] * shape[3]))


def _examples_to_pack(x: Tensor, shape: tuple[int, ...], mask: Mask) -> int:
    """A sample's examples share the cost of packing its weights, so a trial gives up samples before it does them."""
    return min(mask.examples, _most_rows(x, shape))


def _uses_tf32(dtype: torch.dtype, device: torch.device) -> bool:
    return dtype == torch.float32 and conv_plan.allows_tf32(device)


def _log4(count: int) -> int:
    return (count.bit_length() - 1) // 2
