"""The definition of every mask, and of applying one."""

import math

import torch
from torch import Tensor

from .._keys import Mask
from .._keys.key import EXAMPLES, SAMPLES
from .._keys.rates import CERTAIN
from ._philox import WORD, Words, philox
from ._strata import stratified_numbers


def drop(x: Tensor, mask: Mask, state: Tensor, cells: Tensor | None = None) -> Tensor:
    """Zero what the mask drops from (rows, channels, *space), and scale the rest. Half types are computed in float32.

    If `x` has the rows of one sample only, every sample starts from those. `cells` is the result of `dropped_cells`,
    where the caller has it already.
    """
    y = x.to(torch.promote_types(x.dtype, torch.float32))
    cells = dropped_cells(mask, state) if cells is None else cells
    dropped = cells.reshape(mask.samples, mask.examples, mask.drawn_channels, -1)
    scale: Tensor | float = mask.scale
    if mask.eps is not None:
        scale = mask.counted_scales(dropped.flatten(1).sum(1)).to(y.dtype).view(-1, 1, 1, 1)
    y = torch.where(dropped, 0.0, y.reshape(len(x) // mask.examples, mask.examples, x.shape[1], -1)) * scale
    return y.reshape(mask.rows, *x.shape[1:]).to(x.dtype)


def dropped_cells(mask: Mask, state: Tensor) -> Tensor:
    """Booleans of (rows, drawn channels, *size): a cell is dropped if the box of any fired origin covers it."""
    if mask.centred:
        return mask.middle(dropped_cells(mask.widened(), state))
    cells = fired_origins(mask, state)
    for axis, extent in enumerate(mask.block, start=2):
        cells = _spread(cells, axis, extent)
    return cells


def _spread(origins: Tensor, axis: int, extent: int) -> Tensor:
    """Along one axis, let origin i cover the cells i to i + extent - 1."""
    count = origins.shape[axis]
    shape = (*origins.shape[:axis], count + extent - 1, *origins.shape[axis + 1 :])
    if count == 1:
        return origins.expand(shape)
    cells = origins.new_zeros(shape)
    for offset in range(extent):
        cells.narrow(axis, offset, count).logical_or_(origins)
    return cells


def fired_origins(mask: Mask, state: Tensor) -> Tensor:
    """Booleans of (rows, drawn channels, *origins), each true with probability threshold / 2**32."""
    if mask.strata:
        channels = min(32, mask.drawn_channels)
        fired = stratified_numbers(_counter(mask, state), state[0], mask.strata, channels) < mask.threshold
        by_group = fired.view(mask.rows, mask.groups, *mask.origins, channels).movedim(-1, 2)
        return by_group.flatten(1, 2)[:, : mask.drawn_channels].contiguous()
    words = _fired_words(mask, state).view(mask.rows, mask.groups, 1, *mask.origins)
    bits = [(words >> bit) & 1 == 1 for bit in range(min(32, mask.drawn_channels))]
    return torch.cat(bits, dim=2).flatten(1, 2)[:, : mask.drawn_channels]


def _fired_words(mask: Mask, state: Tensor) -> Tensor:
    """Words of (samples, examples, positions). Bit j is set where channel 32 * group + j fires.

    A position has 32 random words, from 8 Philox calls. Bit j of each, first word first, spells the 32-bit number of
    channel j, which fires if that number is under the threshold. All 32 comparisons run at once, a bit at a time.
    """
    seed = state[0]
    position, example, sample, site_word = _counter(mask, state)
    tied = torch.full((mask.samples, mask.examples, len(position)), WORD, device=seed.device)
    if mask.threshold == CERTAIN:
        return tied
    under = torch.zeros_like(tied)
    for call in range(8):
        for index, random in enumerate(philox((position, example, sample + call * SAMPLES, site_word), seed)):
            if (mask.threshold >> (31 - 4 * call - index)) & 1:
                under = under | (tied & ~random)
                tied = tied & random
            else:
                tied = tied & ~random
    return under


def _counter(mask: Mask, state: Tensor) -> Words:
    """The position, example, sample and site word of each word. They broadcast to (samples, examples, positions)."""
    _, first_sample, first_example = state[:3].unbind()
    device = first_sample.device
    position = mask.positions(mask.groups, math.prod(mask.origins), device)
    offsets = torch.arange(mask.examples, device=device) if len(state) == 3 else state[3:]
    example = (first_example + offsets.view(-1, 1)) % EXAMPLES
    sample = (first_sample + torch.arange(mask.samples, device=device).view(-1, 1, 1)) % SAMPLES
    if mask.shared:
        example = torch.zeros_like(example)
    return position, example, sample, torch.full((), mask.site_word, device=device)
