"""A kernel that does not compile gives way to a slower one, and the rest of its program stays as it is."""

from collections.abc import Callable
from typing import ParamSpec, TypeVar

from .._warn import is_strict, warn

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


class KernelError(RuntimeError):
    """Triton could not compile or load a kernel, so that kernel has written nothing."""


def with_fallback(
    kernel: Callable[Arguments, Result], make_slower: Callable[[], Callable[Arguments, Result]]
) -> Callable[Arguments, Result]:
    """`kernel` until it raises `KernelError`, and from then on the slower one. Strict mode lets the error pass."""
    current = kernel

    def launch(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        nonlocal current
        try:
            return current(*args, **kwargs)
        except KernelError as error:
            if is_strict():
                raise
            warn(f"structdrop_fast takes a slower path for one op, since {error}")
        current = make_slower()
        return current(*args, **kwargs)

    return launch
