"""Device code that the convolution and its gradients share: pixels, mask bits and the product of two tiles."""

import triton
import triton.language as tl

from ..values import INTERPRETED, narrow, widen


@triton.jit
def split_pixels(pixel: tl.tensor, height: tl.tensor, width: tl.tensor) -> tl.tuple:
    """The row, y and x of pixels that are numbered straight through a batch."""
    line = quotient(pixel, width)
    row = quotient(line, height)
    return row, line - row * height, pixel - line * width


@triton.jit
def quotient(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """a // b for int32 that are not negative. Unsigned division is the cheaper one."""
    return (a.to(tl.uint32) // tl.cast(b, tl.uint32)).to(tl.int32)


@triton.jit
def place_of(pixel: tl.tensor, exists: tl.tensor, examples: tl.tensor, cells: tl.tensor) -> tl.tuple:
    """The place that `run_code` takes, for pixels that are numbered straight through a batch."""
    cells = tl.cast(cells, tl.int32)
    sample = quotient(pixel, examples * cells)
    own = pixel - sample * (examples * cells)
    example = quotient(own, cells)
    return sample, example, own - example * cells, own.to(tl.int64), exists, examples, cells


@triton.jit
def within(y: tl.tensor, x: tl.tensor, height: tl.tensor, width: tl.tensor) -> tl.tensor:
    return (y >= 0) & (y < height) & (x >= 0) & (x < width)


@triton.jit
def trips(count: tl.tensor) -> tl.tensor:
    """A bound for `range`. Only `for` loops are pipelined, and not every interpreter takes a tensor as their bound."""
    if INTERPRETED:
        return count.handle.data.item()
    else:
        return count


@triton.jit
def word_places(stored: tl.tuple, examples: tl.tensor, row: tl.tensor, cell: tl.tensor) -> tl.tensor:
    """Where the first word of each pixel lies in an `apply.Stored`."""
    row = tl.where(stored.shared != 0, quotient(row, examples), row)
    return row.to(tl.int64) * stored.row_stride + cell.to(tl.int64) * stored.cell_stride


@triton.jit
def dropped_bits(
    stored: tl.tuple, place: tl.tensor, wanted: tl.tensor, first: tl.tensor,
    CHANNELS: tl.constexpr, LANES: tl.constexpr, AXIS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Booleans for the pixels at `place`, with LANES channels from `first` along AXIS: true if dropped or not wanted.

    `first` is a multiple of LANES, so the channels fill whole words or lie inside one.
    """
    lane = tl.expand_dims(tl.arange(0, LANES), 1 - AXIS)
    coupled = stored.coupled != 0
    for index in tl.static_range((LANES + 31) // 32):
        group = first // 32 + index
        word = tl.load(stored.words + place + tl.where(coupled, 0, group), wanted & (32 * group < CHANNELS))
        word = tl.where(wanted, tl.where(coupled, -word, word), -1)  # a coupled word is 0 or 1
        if LANES < 32:
            word >>= first % 32
        if index == 0:
            words = tl.expand_dims(word, AXIS)
        else:
            words = tl.where(lane >= 32 * index, tl.expand_dims(word, AXIS), words)
    return words & (1 << (lane % 32)) != 0


@triton.jit
def by_channel(vector: tl.tensor, channel: tl.tensor, CHANNELS: tl.constexpr) -> tl.tensor:
    """A vector's values as a row. The pixel axis is added after the load, so no thread repeats it."""
    return tl.load(vector + channel, channel < CHANNELS, 0.0)[None, :]


@triton.jit
def mask_scale(gain: tl.tuple, sample: tl.tensor) -> tl.tensor:
    """The factor for kept values. It multiplies the finished sum, which saves a product and a rounding in each term."""
    return gain.scale if gain.scales is None else tl.load(gain.scales + sample).to(tl.float32)


@triton.jit
def load_operand(pointer: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    """A tile with zeros where it is not wanted. The interpreter cannot compute in bfloat16, so there it is widened."""
    values = tl.load(pointer, wanted, 0.0)
    if INTERPRETED:
        values = widen(values)
    return values


@triton.jit
def accumulate(
    total: tl.tensor, a: tl.tensor, b: tl.tensor, DTYPE: tl.constexpr, TF32: tl.constexpr, AS_LOADED: tl.constexpr
) -> tl.tensor:
    """total + a @ b in float32, with `a` rounded to DTYPE, the type that `b` was stored in.

    An `a` that is AS_LOADED and needs no rounding stays in shared memory. Any other is read from registers.
    """
    IN_REGISTERS: tl.constexpr = not AS_LOADED or TF32 or a.dtype != DTYPE
    a = narrow(a, DTYPE)
    if INTERPRETED:
        a = widen(a)
    if TF32:
        total = tl.dot(_round_to_tf32(a), _round_to_tf32(b), total, input_precision="tf32")
    else:
        total = tl.dot(a, b, total, input_precision="ieee")
    if IN_REGISTERS and not INTERPRETED:
        total = await_wgmma(total)
    return total


@triton.jit
def await_wgmma(total: tl.tensor) -> tl.tensor:
    """On sm_90, end the product within its step: ptxas before 13.3 lets the next step overwrite its registers.

    Triton waits for a product whose result the loop uses, and this use has no instruction. Loads still run ahead.
    """
    if tl.target_info.cuda_capability_geq(9) and not tl.target_info.cuda_capability_geq(10):
        total = tl.inline_asm_elementwise("", "=f,0", [total], tl.float32, is_pure=True, pack=1)
    return total


@triton.jit
def _round_to_tf32(x: tl.tensor) -> tl.tensor:
    """Tensor cores cut the low bits off, which would bias every sum toward zero."""
    rounded = (x.to(tl.int32, bitcast=True) + 0x1000) & -0x2000
    return tl.where(x != x, x, rounded.to(tl.float32, bitcast=True))
