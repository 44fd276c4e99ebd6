"""One mask for one shape, described in the same terms for all four kinds."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .checks import check_int, check_probability
from .key import CALLS, EXAMPLES, POSITIONS, SAMPLES, SITES
from .rates import Extent, threshold_and_scale
from .spec import MaskSpec
from .strata import MOST_STRATA

ATTENTION_PITCH = 1 << 21


class Mask(NamedTuple):
    """Boxes of `block` cells, dropped from a tensor of (samples * examples, channels, *size).

    A box can start wherever it fits, and each such origin fires independently. Element dropout has boxes of one cell.
    Channel dropout has one box, the whole map. Layer dropout is channel dropout with the channels coupled.
    Rows are sample-major: row r is example r % examples of sample r // examples.
    """

    samples: int
    examples: int
    channels: int
    size: Extent
    block: Extent
    coupled: bool  # all channels take channel 0's boxes
    threshold: int
    scale: float
    eps: float | None  # if set, each sample is scaled by cells / (eps + kept cells) in place of `scale`
    site_word: int  # this and the next two are a `Draw`'s; its state is an operand
    shared: bool
    strata: int
    centred: bool = False  # the middle of `widened()`; kernels never see such a mask
    pitch: int = 0  # the positions from one group of 32 channels to the next; 0 stands for a group's origins

    @staticmethod
    def of(
        spec: MaskSpec, p: float, shape: Sequence[int], samples: int = 1,
        site: int = 0, shared: bool = False, strata: int = 0,
    ) -> "Mask":  # fmt: skip
        """The mask at a `site_word` for consecutive samples, each of the non-empty (examples, channels, *space)."""
        examples, channels, *space = shape
        d, h, w = (1, 1, math.prod(space)) if len(space) > 3 else (1, 1, 1, *space)[-3:]
        if spec.kind in ("channel", "layer"):
            block = (d, h, w)
        else:
            block = (min(spec.block_size, d), min(spec.block_size, h), min(spec.block_size, w))
        threshold, scale = threshold_and_scale(check_probability(p), (d, h, w), block, spec.exact_rate, spec.centred)
        scale, eps = (scale, spec.eps if spec.count_kept else None) if spec.rescale else (1.0, None)
        site, strata = check_int("site", site, 0, SITES * CALLS - 1), check_int("strata", strata, 0, MOST_STRATA)
        rest = (spec.couple_channels, threshold, scale, eps, site, shared or spec.whole_batch, strata, spec.centred)
        mask = Mask(check_int("samples", samples, 1, SAMPLES), examples, channels, (d, h, w), block, *rest)
        if spec.kind == "attention":
            if d * h * w > ATTENTION_PITCH or mask.groups * ATTENTION_PITCH > POSITIONS:
                raise ValueError(
                    f"attention over {channels} keys with {d * h * w} queries in all its heads is too large for the "
                    "mask stream, which numbers 2**16 keys and 2**21 queries; pass functional=False"
                )
            mask = mask._replace(pitch=ATTENTION_PITCH)
        if examples > EXAMPLES or mask.groups * math.prod(mask.size if mask.centred else mask.origins) > POSITIONS:
            raise ValueError(
                f"input of shape {tuple(shape)} is too large for the mask stream, "
                "which numbers 2**32 rows and 2**32 words of 32 channels in a row"
            )
        return mask

    @property
    def rows(self) -> int:
        return self.samples * self.examples

    @property
    def origins(self) -> Extent:
        (d, h, w), (bd, bh, bw) = self.size, self.block
        return d - bd + 1, h - bh + 1, w - bw + 1

    @property
    def drawn_channels(self) -> int:
        return 1 if self.coupled else self.channels

    @property
    def groups(self) -> int:
        """Words at each origin: a word holds 32 channels."""
        return (self.drawn_channels + 31) // 32

    def positions(self, groups: int, origins: int, device: torch.device) -> Tensor:
        """The counter's first word, flat, for so many groups of so many origins each."""
        firsts = torch.arange(groups, device=device)[:, None] * (self.pitch or origins)
        return (firsts + torch.arange(origins, device=device)).flatten()

    @property
    def covers_map(self) -> bool:
        """Whether one box is the whole map, as for channel and layer dropout."""
        return self.block == self.size

    def resized(self, samples: int, examples: int) -> "Mask":
        return self._replace(samples=samples, examples=examples)

    def over(self, size: Sequence[int]) -> "Mask | None":
        """The same draws for as many cells in another shape, on three axes. None if it has blocks that would change."""
        d, h, w = size
        if self.size == (d, h, w) or self.covers_map or self.block == (1, 1, 1):
            return self._replace(size=(d, h, w), block=(d, h, w) if self.covers_map else self.block)
        return None

    def widened(self) -> "Mask":
        """A centred mask's drawn channels, unscaled, on a map so large that each of its cells is an origin."""
        (d, h, w), (bd, bh, bw) = self.size, self.block
        size = (d + bd - 1, h + bh - 1, w + bw - 1)
        return self._replace(channels=self.drawn_channels, size=size, scale=1.0, eps=None, centred=False)

    def middle(self, widened: Tensor) -> Tensor:
        """The cells of this mask's own map, from a tensor that ends in the axes of the widened one."""
        z, y, x = (slice(b // 2, b // 2 + n) for n, b in zip(self.size, self.block, strict=True))
        return widened[..., z, y, x]

    def counted_scales(self, dropped: Tensor) -> Tensor:
        """Each sample's scale in float64, from how many of its examples * drawn_channels * size cells are dropped."""
        assert self.eps is not None
        cells = self.examples * self.channels * math.prod(self.size)
        kept = (cells - dropped * (self.channels // self.drawn_channels)).double()
        return torch.where(kept > 0, torch.full_like(kept, cells) / (kept + self.eps), 0.0)
