"""Which convolutions with chains count as one kind, and the made-up call on which a kind's routes are tried."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ..._keys import Mask
from ..._keys.chain import Add, Link, Multiply, operands_of
from ..._keys.rates import CERTAIN
from ...reference._chain import run_chain
from .. import timing
from ..pins import FUSED, UNFUSED
from ..trials import SEED, flags, log4, most_rows, resized, tolerance
from ..triton.conv.conv_plan import count
from ..workspace import Workspace
from . import routes
from .code import assemble, covers_map
from .descriptions import Chain, ChainedConv
from .launches import Context, Launch


def kind_of(conv: ChainedConv, backend: str, skips_channels: bool) -> str:
    after, rows, mask = conv.after, conv.needed_rows, conv.before and conv.before.masks[0]
    pixels = min(after.result_shape[0], most_rows(conv.x.shape, after.shape)) * after.cells
    chains = [(assemble(chain), chain.results) for chain in (conv.before, after) if chain is not None]
    kind = {
        "weight": (conv.weight.shape, conv.weight.dtype, conv.weight.strides[1] == 1),
        "geometry": tuple(conv.geometry),
        "log4 of cells and pixels": (log4(after.cells), log4(pixels)),
        "chains": [([tuple(map(int, vars(part).values())) for part in code], dtypes) for code, dtypes in chains],
        "dropped quarters of rows": rows and min(2, 4 * rows.threshold // CERTAIN),
        "skipped eighths of channels": mask and skips_channels and min(7, 8 * mask.threshold // CERTAIN),
        "TF32, cuDNN and its benchmark mode": flags(conv.x.device),
    }
    return f"convolution and chain on {backend}, {kind}"


def trial(like: ChainedConv, prepare: Callable[[Chain], Launch], skips_channels: bool) -> timing.Trial:
    """The right result is PyTorch's convolution in float32, between the reference's chains."""
    conv, device = _smaller(like, skips_channels), like.x.device
    tensors, state = made_up(conv), torch.tensor([SEED, 0, 0], device=device)
    context = Context(Workspace(), state)
    context = context._replace(words={mask: context.words_of(mask) for mask in conv.masks if covers_map(mask)})
    both = {UNFUSED: routes.unfused(conv, prepare), FUSED: routes.fused(conv, prepare, skips_channels)}
    # The rows that a later chain drops may hold anything.
    later = None if any(mask.coupled and covers_map(mask) for mask in conv.after.masks) else conv.needed_rows
    rows = later and context.words[later] != 0

    def joined(results: Sequence[Tensor]) -> Tensor:
        values = torch.stack([y.float() for y in results], 1).reshape(conv.after.samples, conv.after.shape[0], 1, -1)
        return values if rows is None else values.masked_fill_(rows, 0)

    runs = {name: functools.partial(route, tensors, context) for name, route in both.items()}
    coarsest = max(tolerance(dtype, device) for dtype in (conv.after.dtype, *conv.after.results))
    return timing.Trial(runs, joined(expected(conv, tensors, state)), torch.float32, coarsest, joined)


def expected(conv: ChainedConv, tensors: Sequence[Tensor], state: Tensor | None) -> list[Tensor]:
    x, weight, *operands = tensors
    before, after = conv.before, conv.after
    first = len(operands_of(before.links)) if before else 0
    if before is not None:
        (x,) = run_chain(x, before.samples, before.shape[0], before.links, operands[:first], state)
    y = routes.convolve(x.float(), weight.float(), conv.geometry)
    return run_chain(y, after.samples, after.shape[0], after.links, operands[first:], state)


def made_up(conv: ChainedConv) -> list[Tensor]:
    """Values from a generator of their own, scaled so that no link hides behind another."""
    generator = torch.Generator(conv.x.device).manual_seed(SEED)

    def normal(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        dense = torch.empty(shape[0], *shape[2:], shape[1], dtype=dtype, device=conv.x.device)
        return dense.normal_(generator=generator).movedim(-1, 1)

    weight = normal(conv.weight.shape, conv.weight.dtype) / math.sqrt(conv.geometry.terms(conv.weight.shape))
    tensors = [normal(conv.x.shape, conv.x.dtype), weight if conv.weight.strides[1] == 1 else weight.contiguous()]
    for chain in filter(None, (conv.before, conv.after)):
        for link in chain.links:
            for operand in operands_of([link]):
                values = normal(operand.shape(chain.samples, chain.shape), operand.dtype)
                tensors.append(values if isinstance(link, Add) else values.sigmoid_().add_(0.5))
    return tensors


def _smaller(like: ChainedConv, skips_channels: bool) -> ChainedConv:
    """A call of the same kind with no more rows than a measurement needs, whose masks drop some and keep some."""
    most, samples = most_rows(like.x.shape, like.after.shape), like.after.samples
    examples = min(like.after.shape[0], most if skips_channels else count(most, samples))
    samples = min(samples, max(2, count(most, examples)))

    def link(of: Link, eighths: int) -> Link:
        if isinstance(of, Mask):
            return resized(of, samples, examples, eighths, 0 if of.coupled else of.site_word)
        return type(of)(0.75) if isinstance(of, (Add, Multiply)) and isinstance(of.operand, float) else of

    def smaller(chain: Chain, eighths: int) -> Chain:
        links = tuple(link(of, eighths) for of in chain.links)
        return replace(chain, shape=(examples, *chain.shape[1:]), samples=samples, links=links)

    before = like.before and smaller(like.before, 7 if skips_channels else 4)
    x = like.x._replace(shape=(examples * (1 if before and before.fans_out else samples), *like.x.shape[1:]))
    rows = like.needed_rows and resized(like.needed_rows, samples, examples, 4)
    return replace(like, x=x, before=before, after=smaller(like.after, 4), needed_rows=rows)
