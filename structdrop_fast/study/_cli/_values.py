"""Types for argparse. A refusal quotes the value."""

import argparse
import contextlib
import math
import re
from collections.abc import Callable
from pathlib import Path


def integer(low: int, high: int) -> Callable[[str], int]:
    def integer(text: str) -> int:  # argparse reports a ValueError by this function's name
        if not low <= int(text) <= high:
            raise argparse.ArgumentTypeError(f"must be from {low} to {high}, got {text}")
        return int(text)

    return integer


def _number(allowed: Callable[[float], bool], wanted: str) -> Callable[[str], float]:
    def number(text: str) -> float:
        with contextlib.suppress(ValueError):
            if allowed(float(text)):
                return float(text)
        raise argparse.ArgumentTypeError(f"must be {wanted}, got {text}")

    return number


rate = _number(lambda value: 0 <= value < 1, "at least 0 and below 1")
positive_rate = _number(lambda value: 0 < value < 1, "above 0 and below 1")
positive = _number(lambda value: 0 < value < math.inf, "a number above 0")
fraction = _number(lambda value: 0.25 <= value <= 1, "from 0.25 to 1")
finite = _number(math.isfinite, "a number")


def several(number: Callable[[str], float]) -> Callable[[str], tuple[float, ...]]:
    return lambda text: tuple(map(number, text.split(",")))


def augmentations(text: str) -> tuple[str, ...]:
    kinds = set() if text == "none" else set(text.split(","))
    if not kinds <= {"crop", "flip"}:
        raise argparse.ArgumentTypeError(f"must be crop, flip, crop,flip or none, got {text}")
    return tuple(sorted(kinds))


def image_size(text: str) -> tuple[int, int]:
    if match := re.fullmatch(r"([0-9]{1,4})(?:x([0-9]{1,4}))?", text):
        height, width = int(match[1]), int(match[2] or match[1])
        if 8 <= height <= 1024 and 8 <= width <= 1024:
            return height, width
    raise argparse.ArgumentTypeError(f"must be a side or HEIGHTxWIDTH, from 8 to 1024 pixels, got {text}")


def picture(text: str) -> Path:
    if Path(text).suffix.lower() not in (".png", ".svg"):
        raise argparse.ArgumentTypeError(f"must end in .png or .svg, got {text}")
    return Path(text)


def device(text: str) -> str:
    if not re.fullmatch(r"cpu|cuda(:(0|[1-9][0-9]?))?", text):
        raise argparse.ArgumentTypeError(f"must be cpu, cuda or cuda:NUMBER, got {text}")
    return text
