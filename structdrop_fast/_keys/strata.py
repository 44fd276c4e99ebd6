"""The numbers of samples that masks can be stratified over. docs/mask-stream.md gives the scheme."""

import functools
import itertools
import math

from .checks import check_int

MOST_STRATA = 1 << 14  # so that kernels can order the samples in 16-bit arithmetic


def check_strata(stratified: object, samples: object) -> int:
    """How many samples the masks are stratified over, or 0 if they are independent."""
    if not isinstance(stratified, bool):
        raise TypeError(f"stratified must be True or False, got {stratified!r}")
    if not stratified:
        return 0
    if samples is None:
        raise ValueError("stratified=True needs samples=, the number of samples to spread the drops over")
    if (strata := check_int("samples", samples, 1)) > MOST_STRATA:
        raise ValueError(f"samples must be at most {MOST_STRATA} with stratified=True, got {samples}")
    return strata


@functools.cache
def least_prime(strata: int) -> int:
    """The least prime that is at least `strata`."""
    return next(n for n in itertools.count(max(strata, 2)) if all(n % d for d in range(2, math.isqrt(n) + 1)))
