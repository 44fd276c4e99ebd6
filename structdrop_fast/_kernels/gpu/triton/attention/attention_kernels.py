"""Flash attention whose dropout reads the mask's bits. A program takes a tile of one head's queries past all keys."""

import triton
import triton.language as tl

from ..conv.gemm import accumulate, await_wgmma, load_operand, trips
from ..values import INTERPRETED, narrow, widen


@triton.jit(do_not_specialize=["shared", "examples", "queries", "keys"])
def attention_kernel(
    q: tl.tuple, k: tl.tuple, v: tl.tuple, bias: tl.tuple, out: tl.tensor, words: tl.tensor, shared: tl.int32,
    scale: tl.float32, gain: tl.float32, examples: tl.int32, queries: tl.int32, keys: tl.int32,
    FORM: tl.constexpr, TILES: tl.constexpr,
) -> None:  # fmt: skip
    """gain * (kept * softmax(scale * q k^T + bias)) v. The operands are `launch.Vectors`, and `words` the mask's."""
    DTYPE: tl.constexpr = out.dtype.element_ty
    down = tl.cdiv(queries, TILES.m)
    start, rest = tl.program_id(0) % down * TILES.m, tl.program_id(0) // down
    head, row = rest % FORM.heads, (rest // FORM.heads).to(tl.int64)
    place = (row // examples, row % examples, head)
    query = tl.minimum(start + tl.arange(0, TILES.m), queries - 1)  # past the end, the last query is repeated
    depth, width = tl.arange(0, FORM.padded_depth)[None, :], tl.arange(0, FORM.padded_width)[None, :]
    q_tile = load_operand(_head(q, place) + (query[:, None] * q.token + depth), depth < FORM.depth)
    k_head, v_head = _head(k, place), _head(v, place)

    largest = tl.full((TILES.m,), -float("inf"), tl.float32)
    denominator = tl.full((TILES.m,), 0, tl.float32)
    total = tl.full((TILES.m, FORM.padded_width), 0, tl.float32)
    end = tl.minimum(keys, start + TILES.m) if FORM.causal else keys
    for step in range(trips(tl.cdiv(end, TILES.n))):
        key = step * TILES.n + tl.arange(0, TILES.n)
        exists = key < keys
        k_tile = load_operand(k_head + (key[:, None] * k.token + depth), exists[:, None] & (depth < FORM.depth))
        scores = scale * _product(tl.full((TILES.m, TILES.n), 0, tl.float32), q_tile, tl.trans(k_tile), DTYPE, FORM)
        if bias is not None:
            own = _head(bias, place) + (query[:, None] * bias.token + key[None, :])
            term = widen(tl.load(own, exists[None, :], 0.0))
            scores = tl.where(term != 0, term, scores) if FORM.fills else scores + term
        seen = key[None, :] <= tl.minimum(query, keys - 1)[:, None] if FORM.causal else exists[None, :]
        scores = tl.where(seen, scores, -float("inf"))

        # The online softmax: both sums are relative to the largest score so far, or to 0 while no key is seen.
        before, largest = largest, tl.maximum(largest, tl.max(scores, 1))
        base = tl.where(largest == -float("inf"), 0.0, largest)
        weights, decay = tl.exp(scores - base[:, None]), tl.exp(before - base)
        denominator = denominator * decay + tl.sum(weights, 1)
        if words is not None:
            line = tl.where(shared != 0, place[0], row)
            weights = tl.where(_dropped(words, line, head, query, step, queries, keys, FORM, TILES), 0.0, weights)
        v_tile = load_operand(v_head + (key[:, None] * v.token + width), exists[:, None] & (width < FORM.width))
        total = _product(total * decay[:, None], weights, v_tile, DTYPE, FORM)

    if FORM.safe:
        denominator = tl.where(denominator == 0, 1.0, denominator)
    target = out + ((row * queries + query[:, None]) * FORM.heads + head) * FORM.width + width
    wanted = (start + tl.arange(0, TILES.m) < queries)[:, None] & (width < FORM.width)
    tl.store(target, narrow(total * (gain / denominator)[:, None], DTYPE), wanted)


@triton.jit
def _head(of: tl.tuple, place: tl.tuple) -> tl.tensor:
    sample, example, head = place
    return of.first + sample * of.sample + example * of.example + head // of.serves * of.head


@triton.jit
def _product(total: tl.tensor, a: tl.tensor, b: tl.tensor, DTYPE: tl.constexpr, FORM: tl.constexpr) -> tl.tensor:
    """Three TF32 products of high and low halves have float32's precision, and still run on tensor cores."""
    if tl.float32 == DTYPE and not (FORM.tf32 or INTERPRETED):
        total = await_wgmma(tl.dot(a, b, total, input_precision="tf32x3"))
    else:
        total = accumulate(total, a, b, DTYPE, FORM.tf32, False)
    return total


@triton.jit
def _dropped(
    words: tl.tensor, line: tl.tensor, head: tl.tensor, query: tl.tensor, step: tl.tensor, queries: tl.tensor,
    keys: tl.tensor, FORM: tl.constexpr, TILES: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Booleans of (queries, keys). A word has 32 keys in attention's own stream, and 32 heads in an element mask."""
    lane = tl.arange(0, TILES.n)[None, :]
    if FORM.words_of_keys:
        groups = tl.cdiv(keys, 32)
        own = words + ((line * queries + query) * FORM.heads + head) * groups
        found = tl.load(own + step * (TILES.n // 32))[:, None]
        if TILES.n == 64:
            found = tl.where(lane < 32, found, tl.load(own + tl.minimum(2 * step + 1, groups - 1))[:, None])
        dropped = found & (1 << (lane % 32)) != 0
    else:
        GROUPS: tl.constexpr = (FORM.heads + 31) // 32
        own = words + (line * queries + query[:, None]) * keys * GROUPS + head // 32
        key = step * TILES.n + lane
        dropped = tl.load(own + key * GROUPS, key < keys, 0) & (1 << (head % 32)) != 0
    return dropped
