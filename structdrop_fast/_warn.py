"""Warnings that point at the user's line, however deep in the package they arise, and what an error means."""

import inspect
import os
import re
import warnings

import torch

_NO_MEMORY = re.compile("can't allocate memory|not enough memory|std::bad_alloc|out of memory")
_TOO_LARGE = re.compile("invalid configuration argument|CUDA error: invalid argument|65535|32.?bit.?index", re.I)


def warn(message: str) -> None:
    frame, level = inspect.currentframe(), 1
    passed = ("structdrop_fast", "torch", "contextlib")
    while frame is not None and frame.f_globals.get("__name__", "").partition(".")[0] in passed:
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)


def is_out_of_memory(error: BaseException) -> bool:
    """On the CPU and on Apple's GPUs, torch raises a plain RuntimeError."""
    plain = isinstance(error, RuntimeError) and _NO_MEMORY.search(str(error)) is not None
    return plain or isinstance(error, (torch.OutOfMemoryError, MemoryError))


def is_too_large(error: BaseException) -> bool:
    """Whether a launch was refused for the size of its grid or its indices. That leaves CUDA usable."""
    return isinstance(error, RuntimeError) and _TOO_LARGE.search(str(error)) is not None


def is_strict() -> bool:
    """Whether an error in our own code is raised, where otherwise a slower path would take over. Tests always are."""
    return os.environ.get("STRUCTDROP_STRICT") == "1"


def last_words(error: BaseException) -> str:
    """As `describe`, for a compiler's error, whose cause comes after a listing."""
    return f"{type(error).__name__}: {' '.join(str(error).split())[-300:]}"


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
