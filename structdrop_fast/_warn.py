"""Warnings that point at the user's line, however deep in the package they arise, and what an error means."""

import inspect
import os
import re
import warnings

import torch

_NO_MEMORY = re.compile("can't allocate memory|not enough memory|std::bad_alloc|out of memory")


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


def is_strict() -> bool:
    """Whether an error in our own code is raised, where otherwise a slower path would take over. Tests always are."""
    return os.environ.get("STRUCTDROP_STRICT") == "1"


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
