"""Device code for the mask stream: from a key and a place to a word of 32 mask bits. Any kernel may call these."""

import triton
import triton.language as tl

from .philox import philox
from .strata import stratified_words


@triton.jit
def fired_words(
    draw: tl.tuple, strata: tl.tensor, sample: tl.tensor, example: tl.tensor, position: tl.tensor, wanted: tl.tensor
) -> tl.tensor:
    """The bits of `wanted` (uint32) whose origins fire in `reference._masks.fired_origins`.

    `draw` is (state, site_word, shared, threshold), and `strata` is None for independent masks. `sample` and `example`
    count from the state's first ones.
    """
    state, site_word, shared, threshold = draw
    seed = tl.load(state)
    c0 = position.to(tl.uint32)
    c1 = tl.where(shared != 0, 0, tl.load(state + 2) + example).to(tl.uint32)
    c2 = ((tl.load(state + 1) + sample) & 0xFFFFFF).to(tl.uint32)
    counter = (c0, c1, c2, site_word.to(tl.uint32))
    if strata is None:
        words = _independent_words(counter, seed, threshold, wanted)
    else:
        words = stratified_words(counter, seed, strata, threshold, wanted)
    return words


@triton.jit
def _independent_words(counter: tl.tuple, seed: tl.tensor, threshold: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    c0, c1, c2, c3 = counter
    under = tl.where(threshold.to(tl.uint64) >> 32 != 0, wanted, 0)
    tied = wanted
    # A tied number cannot fall under the threshold once only zeros remain of it, as is so after eight calls.
    remaining = threshold.to(tl.uint32)
    while remaining != 0:
        randoms = philox(c0, c1, c2, c3, seed)
        for index in tl.static_range(4):
            bit = (remaining.to(tl.int32, bitcast=True) >> 31).to(tl.uint32, bitcast=True)  # in all 32 places
            decided = tied & (randoms[index] ^ bit)
            under |= decided & bit
            tied ^= decided
            remaining <<= 1
        c2 += 1 << 24
        remaining = tl.where(tl.max(tied) != 0, remaining, 0)
    return under


@triton.jit
def locate(first: tl.tensor, offset: tl.tensor, cells: tl.tensor, WIDE: tl.constexpr) -> tl.tuple:
    """The example (int64) and the cell of the pixels first + offset, with only one division in 64 bits."""
    INDEX: tl.constexpr = tl.uint64 if WIDE else tl.uint32
    example = first // cells
    cell = (first - example * cells).to(INDEX) + offset.to(INDEX)
    further = cell // tl.cast(cells, INDEX)
    return example + further.to(tl.int64), cell - further * tl.cast(cells, INDEX)


@triton.jit
def halo_of(shape: tl.tuple, WINDOW: tl.constexpr) -> tl.tensor:
    """The pixels of a window that come before its span."""
    halo = 0
    if WINDOW.spreads:
        planes = (shape.block_depth - 1) * shape.height
        halo = tl.cast((planes + shape.block_height - 1) * shape.width + shape.block_width - 1, tl.int32)
    return halo


@triton.jit
def window_words(
    draw: tl.tuple, strata: tl.tensor, offsets: tl.tensor, examples: tl.tensor, shape: tl.tuple, sample: tl.tensor,
    first: tl.tensor, first_group: tl.tensor,
    WINDOW: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Flat words of (WINDOW.pixels, WINDOW.groups), in which pixel `first` comes after the halo.

    If the window spreads, the bits past the halo are the dropped cells. If not, they are the fired origins.
    """
    index = tl.arange(0, WINDOW.pixels * WINDOW.groups)
    group = first_group + index % WINDOW.groups
    # Counting from one example earlier keeps the halo's pixels positive.
    start = first + shape.cells - halo_of(shape, WINDOW)
    example, cell = locate(start, index // WINDOW.groups, shape.cells, WINDOW.wide)

    height = tl.cast(shape.height, cell.dtype)
    width = tl.cast(shape.width, cell.dtype)
    origins_z = tl.cast(shape.cells, cell.dtype) // (height * width) - tl.cast(shape.block_depth - 1, cell.dtype)
    origins_y = height - tl.cast(shape.block_height - 1, cell.dtype)
    origins_x = width - tl.cast(shape.block_width - 1, cell.dtype)
    line = cell // width
    z = line // height
    y = line - z * height
    x = cell - line * width
    position = ((group.to(tl.int64) * origins_z + z) * origins_y + y) * origins_x + x
    position = tl.where(shape.pitch != 0, group.to(tl.int64) * shape.pitch + cell.to(tl.int64), position)

    absent = 32 - tl.minimum(shape.channels - 32 * group.to(tl.int64), 32)
    channels = tl.full((), 0xFFFFFFFF, tl.uint32) >> absent.to(tl.uint32)
    wanted = tl.where((z < origins_z) & (y < origins_y) & (x < origins_x), channels, 0)
    example -= 1
    if offsets is not None:
        example = tl.load(offsets + example, mask=(example >= 0) & (example < examples), other=0)
    words = fired_words(draw, strata, sample, example, position, wanted)

    if WINDOW.spreads:
        # Origins lie only where their box fits, so no shift carries a bit over the edge of a line, plane or example.
        words = _spread(words, shape.block_width, WINDOW.groups)
        words = _spread(words, shape.block_height, WINDOW.groups * shape.width)
        words = _spread(words, shape.block_depth, WINDOW.groups * shape.width * tl.cast(shape.height, tl.int64))
    return words


@triton.jit
def _spread(words: tl.tensor, extent: tl.tensor, stride: tl.tensor) -> tl.tensor:
    """OR each word with the extent - 1 that lie `stride` apart before it, doubling the reach at each step."""
    index = tl.arange(0, words.shape[0])
    reach = 1
    while reach < extent:
        step = tl.minimum(reach, extent - reach)
        words |= tl.gather(words, tl.maximum(index - tl.cast(step * stride, tl.int32), 0), 0)
        reach += step
    return words


@triton.jit
def program_place(channels: tl.tensor, samples: tl.tensor, span: tl.tensor, WINDOW: tl.constexpr) -> tl.tuple:
    """This program's sample, first pixel and first group, in a launch over `Window.grid`.

    Groups vary fastest and samples next, so programs that share a cache line or an input run at about the same time.
    """
    program = tl.program_id(0)
    group_tiles = tl.cast((tl.cast(channels, tl.int64) + 31) // (32 * WINDOW.groups), tl.int32)
    rest = program // group_tiles
    return (rest % samples).to(tl.int64), (rest // samples).to(tl.int64) * span, program % group_tiles * WINDOW.groups
