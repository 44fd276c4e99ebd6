"""The kernel that turns the running sums into the measures of a prediction. A position is one cell of one row."""

import triton
import triton.language as tl


@triton.jit
def _at_least_zero(x: tl.tensor) -> tl.tensor:
    return tl.where(x < 0, 0, x)


@triton.jit
def _largest(top: tl.tensor, x: tl.tensor) -> tl.tensor:
    """Of `top` and the classes of `x`. As in torch, one NaN makes it NaN."""
    own = tl.max(tl.where(x != x, 0, x), 0, keep_dims=True) + tl.sum(tl.where(x != x, x, 0), 0, keep_dims=True)
    return tl.where((own > top) | (own != own), own, top)


@triton.jit
def _terms(p: tl.tensor) -> tl.tensor:
    return p * tl.log(tl.where(p == 0, 1, p))


@triton.jit
def _store_uncertainty(
    out: tl.tuple, entropies: tl.tensor, place: tl.tensor, valid: tl.tensor, count: tl.tensor, terms: tl.tensor,
    ratio: tl.tensor,
) -> None:  # fmt: skip
    entropy = tl.abs(terms)
    tl.store(out[2] + place, entropy, valid)
    tl.store(out[3] + place, _at_least_zero(entropy - tl.load(entropies + place, valid, 0) / count), valid)
    tl.store(out[4] + place, ratio, valid)


@triton.jit(do_not_specialize=["samples", "positions", "cells"])
def measures_kernel(
    means: tl.tensor, squares: tl.tensor, entropies: tl.tensor, out: tl.tuple, errors: tl.tensor, counts: tl.tensor,
    samples: tl.int32, positions: tl.int64, classes: tl.int64, cells: tl.int64,
    JOINT: tl.constexpr, CLASSES: tl.constexpr, POSITIONS: tl.constexpr,
) -> None:  # fmt: skip
    """`out` has the mean and the variance and, given `entropies`, the entropy, information and variation ratio.

    `errors` and `counts`, if given, get the standard error and the number of samples of each position.
    """
    position = tl.program_id(0).to(tl.int64) * POSITIONS + tl.arange(0, POSITIONS)[None, :]
    count, exists = samples.to(tl.float64), position < positions
    terms = tl.zeros((1, POSITIONS), tl.float64)
    likeliest, widest = terms, terms
    first = tl.zeros((), tl.int64)
    while first < classes:
        index = first + tl.arange(0, CLASSES)[:, None]
        valid = (index < classes) & exists
        place = (position // cells * classes + index) * cells + position % cells
        p, variance = tl.load(means + place, valid, 0), _at_least_zero(tl.load(squares + place, valid, 0) / count)
        if entropies is not None:
            p = tl.where(p > 1, 1, _at_least_zero(p))
            if JOINT:
                terms += tl.sum(_terms(p), 0, keep_dims=True)
                likeliest = _largest(likeliest, p)
            else:
                rarer = tl.where(p < 0.5, p, 1 - p)
                _store_uncertainty(out, entropies, place, valid, count, _terms(p) + _terms(1 - p), rarer)
        tl.store(out[0] + place, p, valid)
        tl.store(out[1] + place, variance, valid)
        widest = _largest(widest, variance)
        first += CLASSES
    if JOINT:
        _store_uncertainty(out, entropies, position, exists, count, terms, 1 - likeliest)
    if errors is not None:
        error = tl.sqrt(widest / tl.where(samples < 2, 1, count - 1))
        tl.store(errors + position, tl.where(samples < 2, float("inf"), error), exists)
        tl.store(counts + position, samples.to(tl.int64) + tl.zeros_like(position), exists)
