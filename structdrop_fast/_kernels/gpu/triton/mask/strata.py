"""Device code for stratified masks, which `reference._strata` defines."""

import triton
import triton.language as tl

from .philox import philox


@triton.jit
def stratified_words(
    counter: tl.tuple, seed: tl.tensor, strata: tl.tensor, threshold: tl.tensor, wanted: tl.tensor
) -> tl.tensor:
    """The bits of `wanted` whose numbers are under the threshold. `strata` is their count + (its least prime << 16)."""
    position, example, sample, site = counter
    count, prime = (strata & 0xFFFF).to(tl.uint32), (strata >> 16).to(tl.uint32)
    first_key, first_step, turn_key, turn_step = philox(position, example, count + (2 << 27), site, seed)
    sample %= count
    lap, limit = count.to(tl.uint64) << 32, threshold.to(tl.uint64) * count

    fired = tl.zeros_like(wanted)
    first = tl.full((), 0, tl.uint32)  # of the eight channels that two calls serve
    left = tl.max(wanted)
    while left != 0:
        field = count + (1 << 27) + (first // 8 << 24)
        high = philox(position, example, field, site, seed)
        low = philox(position, example, field + (4 << 24), site, seed)
        for j in tl.static_range(8):
            start = (high[j // 2] >> j % 2 * 16 << 16) | (low[j // 2] >> j % 2 * 16 & 0xFFFF)
            rank = _rank(sample, first_key, turn_key & 0xFFFF, count, prime)
            # (start + rank * 2^32 / count) mod 2^32 < threshold, with both sides multiplied by count.
            scaled = start.to(tl.uint64) * count + (rank.to(tl.uint64) << 32)
            fired |= (tl.where(scaled < lap, scaled, scaled - lap) < limit).to(tl.uint32) << (first + j)
            first_key = tl.add(first_key, first_step, sanitize_overflow=False)
            turn_key = tl.add(turn_key, turn_step, sanitize_overflow=False)
        first += 8
        left >>= 8
    return fired & wanted


@triton.jit
def _rank(
    sample: tl.tensor, first_key: tl.tensor, turn_key: tl.tensor, count: tl.tensor, prime: tl.tensor
) -> tl.tensor:
    """`reference._strata.rank_of`, for a sample under `count`."""
    factor_key = (first_key ^ turn_key * turn_key) & 0xFFFF
    factor = 1 + (factor_key * (prime - 1) >> 16)
    image = factor * (prime - count + _reduced(sample + (turn_key * count >> 16), count)) % prime
    rank = image
    gap = tl.zeros_like(image)
    unused = prime - count
    while unused != 0:
        rank -= (gap < image).to(tl.uint32)
        gap = _reduced(gap + factor, prime)
        unused -= 1
    return rank


@triton.jit
def _reduced(value: tl.tensor, modulus: tl.tensor) -> tl.tensor:
    """`value % modulus`, for a value under twice the modulus."""
    return tl.minimum(value, tl.sub(value, modulus, sanitize_overflow=False))
