"""Argument checks. Each error names the argument and its value."""

import numbers
from collections.abc import Sequence

from torch import Tensor


def check_probability(p: object) -> float:
    if isinstance(p, Tensor) and p.dim() == 0:  # such as an item of torch.linspace
        p = p.item()
    if isinstance(p, bool) or not isinstance(p, (float, int, numbers.Real)):
        raise TypeError(f"p must be a number from 0 to 1, got {p!r}")
    if not 0 <= float(p) <= 1:
        raise ValueError(f"p must be from 0 to 1, got {p}")
    return float(p)


def check_int(name: str, value: object, low: int, high: int | None = None) -> int:
    """Return `value` as an int, if it lies from `low` to `high` inclusive."""
    if isinstance(value, bool) or not isinstance(value, (int, numbers.Integral)):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    number = int(value)
    if number < low or (high is not None and number > high):
        wanted = f"at least {low}" if high is None else f"from {low} to {high}"
        raise ValueError(f"{name} must be {wanted}, got {number}")
    return number


def check_choice(name: str, value: object, choices: Sequence[str]) -> str:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join([repr(c) for c in choices])}, got {value!r}")
    return str(value)
