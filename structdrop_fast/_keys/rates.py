"""From a rate p to the integer threshold and the scale.

This is part of the mask stream's format, so it uses only +, -, * and /, which IEEE 754 fixes to the last bit.
"""

import functools
import math
from collections import Counter

CERTAIN = 1 << 32  # the threshold that every 32-bit number is under

Extent = tuple[int, int, int]


@functools.lru_cache(maxsize=4096)
def threshold_and_scale(
    p: float, size: Extent, block: Extent, exact_rate: bool, centred: bool = False
) -> tuple[int, float]:
    """An origin fires if its number is under the threshold; kept values are multiplied by the scale."""
    if block == (1, 1, 1) or (block == size and not centred):  # blocks cannot overlap
        threshold, kept = _threshold(p), 1.0 - p
    else:
        cover = _cover(size, block, centred)
        if exact_rate:
            threshold = _solve(p, cover)
        else:
            origins = math.prod(n - b + 1 for n, b in zip(size, block, strict=True))
            threshold = _threshold(min(1.0, p * math.prod(size) / (math.prod(block) * origins)))
        kept = _kept_fraction(threshold, cover)
    return threshold, 1.0 / kept if threshold < CERTAIN and kept > 0 else 0.0


def _threshold(probability: float) -> int:
    return int(probability * CERTAIN + 0.5)


def _cover(size: Extent, block: Extent, centred: bool) -> list[tuple[int, int]]:
    """Pairs (k, the number of cells that k origins cover), by rising k."""
    cover = Counter({1: 1})
    for n, b in zip(size, block, strict=True):
        most = min(b, n - b + 1)
        axis = dict.fromkeys(range(1, most), 2) | {most: n - 2 * (most - 1)}
        if centred:
            axis = Counter(min(last, n - 1) - max(last - b + 1, 0) + 1 for last in range(b // 2, b // 2 + n))
        product: Counter[int] = Counter()
        for k, cells in cover.items():
            for axis_k, axis_cells in axis.items():
                product[k * axis_k] += cells * axis_cells
        cover = product
    return sorted(cover.items())


def _kept_fraction(threshold: int, cover: list[tuple[int, int]]) -> float:
    # A cell under k origins is kept with probability (1 - gamma)^k.
    survives = 1.0 - threshold / CERTAIN
    kept = 0.0
    for k, cells in cover:  # not sum(), whose rounding depends on the Python version
        kept += cells * _power(survives, k)
    return kept / sum(cells for _, cells in cover)


def _power(base: float, exponent: int) -> float:
    result = 1.0
    while exponent:
        if exponent & 1:
            result *= base
        base *= base
        exponent >>= 1
    return result


def _solve(p: float, cover: list[tuple[int, int]]) -> int:
    """The smallest threshold that keeps at most 1 - p, by bisection."""
    low, high = 0, CERTAIN
    while low < high:
        middle = (low + high) // 2
        if _kept_fraction(middle, cover) <= 1.0 - p:
            high = middle
        else:
            low = middle + 1
    return low
