"""Which convolutions count as one kind, and the made-up call on which a kind's routes are tried.

The caller's own values would not do: zeros, as in a warm-up, or a mask that drops everything let any kernel pass.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from .._keys import Mask
from .._keys.fusion import Operands, TensorType
from .._keys.rates import CERTAIN
from .descriptions import OUTPUT, Conv
from .triton.conv.conv_plan import MANY_PIXELS, allows_tf32, count

SATURATING_VALUES = 1 << 25  # a batch with more in one map is tried with fewer rows: time grows in step from here
SEED = 42  # under which the first row outlives layer dropout at every rate up to a half


def flags(device: torch.device) -> tuple[bool, ...]:
    return allows_tf32(device), bool(torch.backends.cudnn.enabled), bool(torch.backends.cudnn.benchmark)


def kind_of(conv: Conv, backend: str) -> str:
    """All that may decide which route is faster. Sizes and rates are in coarse steps, and seldom make a new kind."""
    x, weight, prologue, epilogue = conv.x, conv.weight, conv.prologue, conv.epilogue
    mask, rows, cells = prologue.mask, conv.shape[0], conv.shape[2] * conv.shape[3]
    kind = {
        "dtypes": (x.dtype, weight.dtype, conv.product_dtype, epilogue.residual and epilogue.residual.dtype),
        "weight, stride and padding": (weight.shape, conv.geometry.stride[0], conv.geometry.padding),
        "log4 of cells and pixels": (log4(cells), log4(min(rows, most_rows(x.shape, conv.shape)) * cells)),
        "channels-last": (x.channels_last, weight.channels_last),
        "mask": mask and ("map" if mask.block == mask.size else "cell" if max(mask.block) == 1 else "block"),
        "fans out": x.shape[0] < rows,
        "parts": (prologue.norm, prologue.activation, epilogue.scale, epilogue.shift, epilogue.activation),
        "dropped quarters of rows": epilogue.row_mask and min(2, 4 * epilogue.row_mask.threshold // CERTAIN),
        "TF32, cuDNN and its benchmark mode": flags(x.device),
    }
    if conv.skips_channels and mask is not None:
        pixels = cells * (min(mask.examples, most_rows(x.shape, conv.shape)) if mask.shared else 1)
        kind["skipped eighths, log4 of a mask's pixels"] = min(7, 8 * mask.threshold // CERTAIN), log4(pixels)
    return f"{conv.job} on {backend}, {kind}"


def tolerance(dtype: torch.dtype, device: torch.device) -> float:
    """Four roundings of the product's type, as a share of the largest value; for float32, what cuDNN's FFTs need."""
    if dtype == torch.float32:
        return 2.0**-8 if allows_tf32(device) else 2.0**-12  # TF32 has float16's precision
    return 4 * torch.finfo(dtype).eps


def made_up(like: Conv) -> tuple[Conv, Tensor, Tensor, Operands]:
    """A call of the same kind with no more rows than a measurement needs, and operands from a generator of its own."""
    mask, epilogue, rows, device = like.prologue.mask, like.epilogue, like.shape[0], like.x.device
    generator, most = torch.Generator(device).manual_seed(SEED), most_rows(like.x.shape, like.shape)
    samples = next((m.samples for m in (mask, epilogue.row_mask) if m is not None), 1)
    # A sample's examples share the cost of packing its weights, so such a trial gives up samples before it does them.
    examples = min(rows // samples, most if like.skips_channels else count(most, samples))
    samples = min(samples, max(2, count(most, examples)))

    def normal(shape: tuple[int, ...], dtype: torch.dtype, channels_last: bool) -> Tensor:
        layout = torch.channels_last if channels_last else torch.contiguous_format
        return torch.empty(shape, dtype=dtype, device=device, memory_format=layout).normal_(generator=generator)

    def batch(of: TensorType) -> Tensor:
        return normal((examples * (1 if of.shape[0] < rows else samples), *of.shape[1:]), of.dtype, of.channels_last)

    x, residual = batch(like.x), None if epilogue.residual is None else batch(epilogue.residual)
    # The weight keeps the output near 1, so that no part of the epilogue hides behind another.
    weight = normal(like.weight.shape, like.weight.dtype, like.weight.channels_last)
    weight /= weight[0].numel() ** 0.5
    prologue = replace(like.prologue, mask=mask and resized(mask, samples, examples, 7 if like.skips_channels else 4))
    epilogue = replace(epilogue, row_mask=epilogue.row_mask and resized(epilogue.row_mask, samples, examples, 4))
    epilogue = replace(epilogue, residual=None if residual is None else TensorType.of(residual))
    conv = replace(like, x=TensorType.of(x), prologue=prologue, epilogue=epilogue, needed_rows=None)
    lengths = [x.shape[1] * bool(prologue.norm)] * 2 + [len(weight) * epilogue.scale, len(weight) * epilogue.shift]
    vectors = [normal((n,), torch.float32, False).sigmoid() + 0.5 if n else None for n in lengths]
    gradient = None if conv.job == OUTPUT else normal(conv.shape, x.dtype, True)
    state = torch.tensor([SEED, 0, 0], device=device)
    return conv, x, weight, Operands._make([state, *vectors, residual, gradient, None, {}])


def resized(mask: Mask, samples: int, examples: int, eighths: int, site_word: int = 0) -> Mask:
    """A mask that drops from a sixteenth to so many `eighths`, as near as can be to what it dropped."""
    cover = 1 if mask.block == mask.size else math.prod(mask.block)
    threshold = min(max(mask.threshold, CERTAIN // (16 * cover)), CERTAIN * eighths // (8 * cover))
    return mask._replace(
        samples=samples, examples=examples, threshold=threshold, scale=1.25, site_word=site_word, strata=0
    )


def most_rows(x: Sequence[int], y: Sequence[int]) -> int:
    """The rows that a measurement needs, for an input and a result of these shapes."""
    values = max(math.prod(x[1:]), math.prod(y[1:]))
    return max(count(SATURATING_VALUES, values), count(MANY_PIXELS, math.prod(y[2:])))


def log4(count: int) -> int:
    return (count.bit_length() - 1) // 2
