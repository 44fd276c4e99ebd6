"""Every Triton kernel is launched here, or only compiled."""

import contextlib
import contextvars
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed

import torch
import triton
from torch import Tensor

from ...._warn import is_out_of_memory, last_words
from ...fallback import KernelError

_compiles_only = contextvars.ContextVar("structdrop_compiles_only", default=False)


def launch(kernel: triton.JITFunction, grid: tuple[int, ...], like: Tensor, *args: object, **options: object) -> None:
    """On the device of `like`, and torch's current stream there."""
    try:
        with torch.cuda.device_of(like):
            kernel.run(*args, grid=grid, warmup=_compiles_only.get(), **options)
    except Exception as error:
        if is_out_of_memory(error):
            raise
        raise KernelError(f"Triton's {kernel.fn.__name__} failed ({last_words(error)})") from error


@contextlib.contextmanager
def compiling(device: torch.device) -> Iterator[None]:
    """Launches in this context run nothing. Their kernels compile in threads, and an error waits for a real launch."""
    from tqdm.auto import tqdm  # it looks for a notebook on import

    index = device.index if device.type == "cuda" else -1  # device code asks for the current device's architecture
    with (
        ThreadPoolExecutor(min(16, os.cpu_count() or 1), "structdrop", torch.cuda.set_device, (index,)) as pool,
        triton.AsyncCompileMode(pool, ignore_errors=True) as mode,
    ):
        token = _compiles_only.set(True)
        try:
            yield
        finally:
            _compiles_only.reset(token)
        done, title = as_completed(mode.raw_futures), "structdrop_fast: compiling"
        list(tqdm(done, title, len(mode.raw_futures), leave=False, unit="kernel", delay=1))
