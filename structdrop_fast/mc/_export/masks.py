"""The masks of all the samples, in ATen ops: the mask stream for any number of examples, or else plain random numbers.

Philox takes about 150 ops whatever it is given, so small masks are drawn together, and all its calls lie on one axis.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple, cast

import torch
from torch import Tensor, fx

from ..._keys import Key, Mask, MaskSpec
from ..._keys.key import SAMPLES, SEEDS
from ..._keys.rates import CERTAIN
from ..._ops.masks import parse
from ...reference._philox import WORD, philox
from ...reference._strata import stratified_numbers
from .batch import shape_of

_MOST_POSITIONS = 4096  # that masks drawn together have in one row


class Site(NamedTuple):
    """A mask op. Sizes that the mask does not depend on may be symbolic, and are 1 in `mask`."""

    spec: MaskSpec
    mask: Mask
    rows: str  # their expression, or "1" if all have the same mask
    dynamic: str  # the expression of the other sizes, if any that counts is symbolic

    @staticmethod
    def of(node: fx.Node, stored: Mapping[fx.Node, Tensor]) -> "Site":
        spec, rate, draw = parse(node.args[1:])
        source = cast(fx.Node, rate)
        while source.op != "placeholder":  # a copy of a constant
            source = source.all_input_nodes[0]
        rows, *sizes = spec.as_batch(node.meta["val"]).shape
        counted = [*sizes[: not spec.couple_channels], *(sizes[1:] if spec.kind not in ("channel", "layer") else ())]
        if spec.kind == "block" and not all(isinstance(size, int) for size in sizes[1:]):
            raise ValueError(
                f"cannot export DropBlock for the dynamic shape {tuple(shape_of(node))}: its rate depends on it"
            )
        mask = Mask.of(spec, stored[source].item(), [1, *[n if isinstance(n, int) else 1 for n in sizes]], 1, *draw[1:])
        dynamic = "" if all(isinstance(size, int) for size in counted) else str(counted)
        return Site(spec, mask, "1" if mask.shared else str(rows), dynamic)

    @property
    def origins(self) -> int:
        return math.prod(self.mask.size if self.mask.centred else self.mask.origins)

    @property
    def positions(self) -> int:
        return self.mask.groups * self.origins


class Masks:
    """Applies the masks of one traced call. Without a seed, each run of the graph draws its own."""

    def __init__(self, sites: Mapping[fx.Node, Site], key: Key, seeded: bool, samples: int) -> None:
        self._waiting, self._key, self._seeded, self._samples = dict(sites), key, seeded, samples
        self._drawn: dict[fx.Node, tuple[Site, Tensor]] = {}
        self._seed: Tensor | None = None

    def apply(self, node: fx.Node, x: Tensor, shape: Sequence[int]) -> Tensor:
        """`x` is a sampled value. In one sample it has this shape."""
        site = self._waiting.get(node) or self._drawn[node][0]
        spec, mask, samples = site.spec, site.mask, self._samples
        rows, channels, *space = spec.as_batch(x.new_empty(()).expand(shape)).shape
        examples, drawn = 1 if mask.shared else rows, 1 if mask.coupled else channels
        origins = [1] * len(space) if spec.kind in ("channel", "layer") else space
        if spec.kind == "block":
            origins = list(mask.size if mask.centred else mask.origins)
        if self._seeded or mask.strata:
            fired = self._from_stream(node, examples, drawn, math.prod(origins), x.device)
        else:
            fired = torch.rand(samples * examples, drawn, *origins, dtype=torch.float32, device=x.device)
            fired = fired < mask.threshold / CERTAIN
        wide = torch.promote_types(x.dtype, torch.float32)
        dropped = fired.reshape(samples * examples, drawn, *origins).to(torch.float32)
        if spec.kind == "block":
            dropped = _covered(dropped, mask).reshape(samples * examples, drawn, *space)
        factors = (1 - dropped).to(wide)
        if mask.eps is None:
            factors = factors * mask.scale
        else:
            factors = _normalised(factors, samples, channels // drawn, mask.eps)
        if mask.shared:
            factors = factors.unsqueeze(1).expand(-1, rows, *factors.shape[1:]).reshape(-1, *factors.shape[1:])
        batch = x if len(shape) == factors.dim() else x.reshape(samples * rows, channels, *space)
        y = torch.where(factors == 0, 0, batch * factors).to(x.dtype)  # a dropped infinity gives 0, not NaN
        return y if batch is x else y.reshape(x.shape)

    def _from_stream(self, node: fx.Node, examples: int, channels: int, origins: int, device: torch.device) -> Tensor:
        """Which origins fire, as (samples, examples, channels * origins)."""
        # A spare group keeps a symbolic count from being 1 in the example, which torch would then take it to be always.
        groups = (channels + 31) // 32 + (not isinstance(channels, int))
        if node not in self._drawn:
            self._draw(node, examples, groups, origins, device)
        fired = self._drawn.pop(node)[1]
        lanes = fired.shape[-1]
        channel, origin = torch.arange(channels, device=device)[:, None], torch.arange(origins, device=device)
        places = (channel // 32 * origins + origin) * lanes + channel % 32
        return fired.flatten(2).index_select(2, places.flatten())

    def _draw(self, first: fx.Node, examples: int, groups: int, origins: int, device: torch.device) -> None:
        """For this mask and later ones with the same rows, booleans of (samples, examples, positions, 32 channels)."""
        site = self._waiting.pop(first)
        sites, total = {first: site}, site.positions
        for node, other in list(self._waiting.items()):
            alike = (other.rows, other.dynamic, node.meta["val"].device) == (site.rows, site.dynamic, device)
            if alike and total + other.positions <= _MOST_POSITIONS:
                sites[node], total = self._waiting.pop(node), total + other.positions
        grids = [(groups, origins) if site.dynamic else (other.mask.groups, other.origins) for other in sites.values()]
        sizes = [math.prod(grid) for grid in grids]
        lanes = 32 if site.dynamic else min(32, max(other.mask.drawn_channels for other in sites.values()))

        def count(n: int) -> Tensor:
            return torch.arange(n, device=device)

        def by_position(values: list[int]) -> Tensor:
            pairs = zip(sizes, values, strict=True)
            return torch.cat([torch.full((size,), value, dtype=torch.int64, device=device) for size, value in pairs])

        words = by_position([other.mask.site_word for other in sites.values()])
        thresholds = by_position([other.mask.threshold for other in sites.values()])
        position = torch.cat([s.mask.positions(*grid, device) for s, grid in zip(sites.values(), grids, strict=True)])
        example, sample, seed = count(examples)[:, None], count(self._samples)[:, None, None], self._seed_on(device)
        if site.mask.strata:
            numbers = stratified_numbers((position, example, sample, words), seed, site.mask.strata, lanes)
            fired = numbers < thresholds[:, None]
        else:
            calls = count(8)[:, None, None, None] * SAMPLES
            under = _under(torch.stack(philox((position, example, sample + calls, words), seed), 1), thresholds)
            fired = (under[..., None] & torch.tensor([1 << bit for bit in range(lanes)], device=device)) != 0
        self._drawn |= dict(zip(sites, zip(sites.values(), fired.split(sizes, 2), strict=True), strict=True))

    def _seed_on(self, device: torch.device) -> Tensor:
        if self._seed is None and self._seeded:
            self._seed = torch.tensor(self._key.seed - SEEDS * (self._key.seed >= SEEDS // 2), device=device)
        elif self._seed is None:  # ONNX draws only floats, of 24 bits
            parts = (torch.rand(3, dtype=torch.float32, device=device) * (1 << 20)).long()
            self._seed = (parts * torch.tensor([1, 1 << 20, 1 << 40], device=device)).sum()
        return self._seed.to(device)


def _under(words: Tensor, thresholds: Tensor) -> Tensor:
    """Bit j says whether the number that bit j of the (8, 4, ...) words spells is under the threshold."""
    powers = torch.tensor([1 << bit for bit in range(31, -1, -1)], device=words.device)
    bits = ((thresholds & powers[:, None, None, None]) != 0) * WORD
    words = words.flatten(0, 1)
    under, tied = bits & (words ^ WORD), bits ^ words ^ WORD
    while under.shape[0] > 1:  # neighbouring runs of digits join into runs twice as long
        under, tied = under[::2] | (tied[::2] & under[1::2]), tied[::2] & tied[1::2]
    return under[0] | (thresholds == CERTAIN) * WORD


def _covered(fired: Tensor, mask: Mask) -> Tensor:
    """From ones at the fired origins, in three spatial axes, to ones in their blocks."""
    cells = fired
    for axis, extent in enumerate(mask.block):
        if extent > 1:
            padded = torch.nn.functional.pad(cells, [0, 0] * (2 - axis) + [extent - 1] * 2)
            cells = torch.nn.functional.max_pool3d(padded, [extent if a == axis else 1 for a in range(3)], 1)
    return mask.middle(cells) if mask.centred else cells


def _normalised(kept: Tensor, samples: int, repeats: int, eps: float) -> Tensor:
    """Each sample's ones, divided by their share of its cells."""
    cells = kept.reshape(samples, -1)
    count = cells.long().sum(1, keepdim=True) * repeats
    total = torch.ones_like(cells[:1], dtype=torch.int64).sum() * repeats
    return (cells * (total.to(kept.dtype) / (count.clamp_min(1).to(kept.dtype) + eps))).reshape(kept.shape)
