"""Convolutions in one to three dimensions that read their input as it is stored, and end in an epilogue.

So the loop of a product is only copies to shared memory and the tensor cores' instructions on those.
"""

import triton
import triton.language as tl

from ..pointwise.instructions import line_of, run_code
from ..pointwise.norm_kernels import sum_tile
from ..values import INTERPRETED, narrow, widen
from .gemm import accumulate, load_operand, place_of, quotient, trips

STRIP = tl.constexpr(32)


@triton.jit(do_not_specialize=["pixels", "examples", "steps"])
def gathered_conv_kernel(
    x: tl.tensor, weight: tl.tensor, arguments: tl.tuple, parts: tl.tensor, skipped: tl.tensor, volumes: tl.tuple,
    pixels: tl.int32, examples: tl.int32, steps: tl.int32,
    CODE: tl.constexpr, SKIP: tl.constexpr, STENCIL: tl.constexpr, TILES: tl.constexpr,
) -> None:  # fmt: skip
    """Each thread computes the addresses of its own copies. The weight is (outputs, taps, inputs).

    If the compiler knew the `steps` of the sum, it would unroll them, and spill.
    """
    C: tl.constexpr = STENCIL.in_channels
    down, pixel, place, first = _tile(volumes, pixels, examples, parts, STENCIL, TILES)
    corner, reachable = _corner(pixel, volumes, STENCIL)
    channel = first + tl.arange(0, TILES.n)
    x += corner[:, None].to(tl.int64) * C + tl.arange(0, TILES.k)[None, :]
    weight += channel[None, :] * (STENCIL.taps * C) + tl.arange(0, TILES.k)[:, None]

    total = tl.full((TILES.m, TILES.n), 0, tl.float32)
    if skipped is not None:
        steps = _unless_dropped(steps, skipped, place, SKIP)
    for step in range(trips(steps)):  # taps read the same cache lines
        part = quotient(step + tl.zeros((), tl.int32), STENCIL.taps)
        tap = step - part * STENCIL.taps
        moved, inside = _tap(tap, reachable, volumes, STENCIL)
        summed = tl.arange(0, TILES.k) < (TILES.k if C % TILES.k == 0 else C - part * TILES.k)
        a = load_operand(x + (moved.to(tl.int64) * C + part * TILES.k), inside[:, None] & summed[None, :])
        b = load_operand(weight + (tap * C + part * TILES.k), summed[:, None] & _exists(channel, STENCIL)[None, :])
        total = accumulate(total, a, b, weight.dtype.element_ty, STENCIL.tf32, AS_LOADED=True)
    strips = _strips(total)
    for at in tl.static_range(len(strips)):
        _finish(strips[at], arguments, parts, down, place, first + at * STRIP, CODE, STENCIL.out_channels)


@triton.jit(do_not_specialize=["rows", "examples", "tiles"])
def boxed_conv_kernel(
    x: tl.tensor_descriptor, weight: tl.tensor_descriptor, arguments: tl.tuple, skipped: tl.tensor, volumes: tl.tuple,
    rows: tl.int32, cells: tl.int32, examples: tl.int32, tiles: tl.int32,
    CODE: tl.constexpr, SKIP: tl.constexpr, STENCIL: tl.constexpr, TILES: tl.constexpr, BOX: tl.constexpr,
    PERSISTENT: tl.constexpr,
) -> None:  # fmt: skip
    """TMA copies a box of pixels for each tap, and its zeros are the padding. The stride is 1.

    A PERSISTENT program takes every so many tiles, and copies for the next while it finishes one.
    """
    sizes = (rows, tl.cast(cells, tl.int32), examples)
    if PERSISTENT:
        turns = (tiles - tl.program_id(0) + tl.num_programs(0) - 1) // tl.num_programs(0)
        for turn in tl.range(trips(turns), flatten=True):
            tile = tl.program_id(0) + turn * tl.num_programs(0)
            _box(x, weight, arguments, skipped, volumes, sizes, tile, CODE, SKIP, STENCIL, TILES, BOX)
    else:
        _box(x, weight, arguments, skipped, volumes, sizes, tl.program_id(0), CODE, SKIP, STENCIL, TILES, BOX)


@triton.jit
def _box(
    x: tl.tensor_descriptor, weight: tl.tensor_descriptor, arguments: tl.tuple, skipped: tl.tensor, volumes: tl.tuple,
    sizes: tl.tuple, tile: tl.tensor,
    CODE: tl.constexpr, SKIP: tl.constexpr, STENCIL: tl.constexpr, TILES: tl.constexpr, BOX: tl.constexpr,
) -> None:  # fmt: skip
    tile, first = _next_axis(tile, STENCIL.out_channels, TILES.n)
    tile, left = _next_axis(tile, volumes.out_width, BOX.width)
    tile, top = _next_axis(tile, volumes.out_height, BOX.height)
    tile, front = _next_axis(tile, volumes.out_depth, BOX.depth)
    corner = (tile * BOX.rows, front, top, left)
    steps = tl.full((), STENCIL.taps * ((STENCIL.in_channels + TILES.k - 1) // TILES.k), tl.int32)
    if skipped is not None:
        steps = _unless_dropped(steps, skipped, _box_place(corner, tl.arange(0, TILES.m), volumes, sizes, BOX), SKIP)

    # The product is transposed. Triton reads a first operand that was reshaped through registers, and a second never.
    total = tl.full((TILES.n, TILES.m), 0, tl.float32)
    for step in range(trips(steps)):
        part = quotient(step + tl.zeros((), tl.int32), STENCIL.taps)
        tap = step - part * STENCIL.taps
        dz, dy, dx = _offsets(tap, STENCIL)
        z = front + dz * STENCIL.z.dilation - STENCIL.z.padding
        y = top + dy * STENCIL.y.dilation - STENCIL.y.padding
        a = x.load([corner[0], z, y, left + dx * STENCIL.x.dilation - STENCIL.x.padding, part * TILES.k])
        b = weight.load([first, tap * STENCIL.in_channels + part * TILES.k])  # past the channels, it meets zeros
        if INTERPRETED:
            a, b = widen(a), widen(b)
        total = tl.dot(b, tl.reshape(a, (TILES.m, TILES.k)).T, total)
    strips = _strips(total)
    for at in tl.static_range(len(strips)):
        place = _box_place(corner, at * STRIP + tl.arange(0, STRIP), volumes, sizes, BOX)
        run_code(strips[at].T, arguments, place, first, None, CODE, STENCIL.out_channels)


@triton.jit
def _strips(total: tl.tensor) -> tl.tuple:
    """The columns, STRIP at a time. They lie in each thread's own registers, and an epilogue on one needs few."""
    tl.static_assert(total.shape[1] <= 4 * STRIP)
    if total.shape[1] <= STRIP:
        strips = (total,)
    elif total.shape[1] == 2 * STRIP:
        strips = _halves(total)
    else:
        left, right = _halves(total)
        first, second = _halves(left)
        third, fourth = _halves(right)
        strips = (first, second, third, fourth)  # type: ignore[assignment]
    return strips


@triton.jit
def _halves(total: tl.tensor) -> tl.tuple:
    return tl.split(tl.reshape(total, (total.shape[0], 2, total.shape[1] // 2)).permute(0, 2, 1))


@triton.jit(do_not_specialize=["pixels", "examples"])
def depthwise_conv_kernel(
    x: tl.tensor, weight: tl.tensor, arguments: tl.tuple, parts: tl.tensor, volumes: tl.tuple, pixels: tl.int32,
    examples: tl.int32, CODE: tl.constexpr, STENCIL: tl.constexpr, TILES: tl.constexpr,
) -> None:  # fmt: skip
    """Bound by memory: the cache serves all but the first read of a value. The weight is (taps, channels)."""
    C: tl.constexpr = STENCIL.in_channels
    down, pixel, place, first = _tile(volumes, pixels, examples, parts, STENCIL, TILES)
    corner, reachable = _corner(pixel, volumes, STENCIL)
    channel = first + tl.arange(0, TILES.n)
    x += corner[:, None].to(tl.int64) * C + channel[None, :]
    total = tl.full((TILES.m, TILES.n), 0, tl.float32)
    for tap in range(STENCIL.taps):
        moved, inside = _tap(tap + tl.zeros((), tl.int32), reachable, volumes, STENCIL)
        values = tl.load(x + moved.to(tl.int64) * C, inside[:, None] & _exists(channel, STENCIL)[None, :], 0.0)
        total += widen(values) * widen(tl.load(weight + tap * C + channel, _exists(channel, STENCIL), 0.0))[None, :]
    _finish(total, arguments, parts, down, place, first, CODE, C)


@triton.jit
def _finish(
    total: tl.tensor, arguments: tl.tuple, parts: tl.tensor, part: tl.tensor, place: tl.tuple, first: tl.tensor,
    CODE: tl.constexpr, CHANNELS: tl.constexpr,
) -> None:  # fmt: skip
    """The epilogue. With `parts`, it stores the product, and sums for a norm what the next steps make of that."""
    if parts is None:
        run_code(total, arguments, place, first, None, CODE, CHANNELS)
    else:
        stored = widen(narrow(total, arguments[0].dtype.element_ty))
        sum_tile(
            run_code(stored, arguments, place, first, None, CODE, CHANNELS), place[4], parts, part, first, CHANNELS
        )


@triton.jit
def weights_kernel(weights: tl.tuple, out: tl.tensor, TABLE: tl.constexpr, BLOCK: tl.constexpr) -> None:
    """From (outputs, inputs, taps) to (outputs, taps, inputs). TABLE has each one's first block, size, inputs, taps."""
    block, source = tl.program_id(0), weights[0]
    first, size, inputs, taps = 0, 0, 1, 1
    for n in tl.static_range(len(weights)):
        if block >= TABLE[4 * n]:
            source = weights[n]
            first, size, inputs, taps = TABLE[4 * n], TABLE[4 * n + 1], TABLE[4 * n + 2], TABLE[4 * n + 3]
    at = (block - first) * BLOCK + tl.arange(0, BLOCK)
    line = quotient(at, inputs)
    output = quotient(line, taps)
    values = tl.load(source + (output * inputs + at - line * inputs) * taps + line - output * taps, at < size, 0.0)
    tl.store(out + block.to(tl.int64) * BLOCK + tl.arange(0, BLOCK), narrow(widen(values), out.dtype.element_ty))


@triton.jit
def _next_axis(tile: tl.tensor, length: tl.tensor, SIDE: tl.constexpr) -> tl.tuple:
    """Takes the fastest axis off a tile's number. Returns the rest, and where the tile starts on that axis."""
    across = (length + SIDE - 1) // SIDE
    rest = quotient(tile, across)
    return rest, (tile - rest * across) * SIDE


@triton.jit
def _tile(
    volumes: tl.tuple, pixels: tl.tensor, examples: tl.tensor, parts: tl.tensor, STENCIL: tl.constexpr,
    TILES: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """The number of this program's tile of pixels, those, their place and its first channel.

    Programs with the same input run together. With the `parts` of a norm's sums, no tile spans two rows.
    """
    down, first = _next_axis(tl.program_id(0), STENCIL.out_channels, TILES.n)
    cells = volumes.out_depth * volumes.out_height * volumes.out_width
    start, end = down * TILES.m, pixels
    if parts is not None:
        row, cell = _next_axis(down, cells, TILES.m)
        start, end = row * cells + cell, (row + 1) * cells
    wanted = start + tl.arange(0, TILES.m)
    pixel = tl.minimum(wanted, end - 1)
    return down, pixel, place_of(pixel, wanted < end, examples, cells), first


@triton.jit
def _box_place(corner: tl.tuple, index: tl.tensor, volumes: tl.tuple, sizes: tl.tuple, BOX: tl.constexpr) -> tl.tuple:
    rows, cells, examples = sizes
    row = corner[0] + index // (BOX.depth * BOX.height * BOX.width)
    z = corner[1] + index // (BOX.height * BOX.width) % BOX.depth
    y = corner[2] + index // BOX.width % BOX.height
    x = corner[3] + index % BOX.width
    exists = (row < rows) & (z < volumes.out_depth) & (y < volumes.out_height) & (x < volumes.out_width)
    row, z = tl.minimum(row, rows - 1), tl.minimum(z, volumes.out_depth - 1)
    y, x = tl.minimum(y, volumes.out_height - 1), tl.minimum(x, volumes.out_width - 1)
    pixel = ((row * volumes.out_depth + z) * volumes.out_height + y) * volumes.out_width + x
    return place_of(pixel, exists, examples, cells)


@triton.jit
def _unless_dropped(steps: tl.tensor, skipped: tl.tensor, place: tl.tuple, SKIP: tl.constexpr) -> tl.tensor:
    """No steps if a layer mask, whose words are `skipped`, drops all the tile's rows."""
    return tl.where(tl.min(tl.load(skipped + line_of(place, SKIP))) == 0, steps, 0)


@triton.jit
def _corner(pixel: tl.tensor, volumes: tl.tuple, STENCIL: tl.constexpr) -> tl.tuple:
    """The input pixel of the first tap, and a bit for each tap of each axis that is set if it lies in the map."""
    Z: tl.constexpr = STENCIL.z
    Y: tl.constexpr = STENCIL.y
    X: tl.constexpr = STENCIL.x
    rest, x, along_x = _reach(pixel, volumes.out_width, volumes.width, X)
    rest, y, along_y = _reach(rest, volumes.out_height, volumes.height, Y)
    rest, z, along_z = _reach(rest, volumes.out_depth, volumes.depth, Z)
    corner = ((rest * volumes.depth + z) * volumes.height + y) * volumes.width + x
    return corner, ((along_z << Y.taps | along_y) << X.taps) | along_x


@triton.jit
def _reach(pixel: tl.tensor, out_length: tl.tensor, length: tl.tensor, AXIS: tl.constexpr) -> tl.tuple:
    rest = quotient(pixel, out_length)
    start = (pixel - rest * out_length) * AXIS.stride - AXIS.padding
    bits = tl.zeros_like(start)
    TAPS: tl.constexpr = AXIS.taps
    for tap in tl.static_range(TAPS):
        at = start + tap * AXIS.dilation
        bits |= ((at >= 0) & (at < length)).to(tl.int32) << tap
    return rest, start, bits


@triton.jit
def _offsets(tap: tl.tensor, STENCIL: tl.constexpr) -> tl.tuple:
    line = quotient(tap, STENCIL.x.taps)
    dz = quotient(line, STENCIL.y.taps) if STENCIL.z.taps > 1 else tl.zeros_like(line)
    return dz, line - dz * STENCIL.y.taps, tap - line * STENCIL.x.taps


@triton.jit
def _tap(tap: tl.tensor, reachable: tl.tensor, volumes: tl.tuple, STENCIL: tl.constexpr) -> tl.tuple:
    """How many pixels a tap lies from the first one, and for which pixels that is in the map."""
    dz, dy, dx = _offsets(tap, STENCIL)
    moved = (dz * STENCIL.z.dilation * volumes.height + dy * STENCIL.y.dilation) * volumes.width
    needed = (1 << (dz + STENCIL.y.taps + STENCIL.x.taps)) | (1 << (dy + STENCIL.x.taps)) | (1 << dx)
    return moved + dx * STENCIL.x.dilation, reachable & needed == needed


@triton.jit
def _exists(channel: tl.tensor, STENCIL: tl.constexpr) -> tl.tensor:
    return channel < STENCIL.out_channels
