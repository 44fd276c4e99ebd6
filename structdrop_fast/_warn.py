"""Warnings that point at the user's line, however deep in the package they arise."""

import inspect
import warnings


def warn(message: str) -> None:
    frame, level = inspect.currentframe(), 1
    passed = ("structdrop_fast", "torch", "contextlib")
    while frame is not None and frame.f_globals.get("__name__", "").partition(".")[0] in passed:
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
