"""A pytest plugin for processes that share one GPU."""

import gc
import os
import signal
from collections.abc import Iterator

import pytest
import torch

LARGE = ("past_31_bits", "past_two_to_the_31", "test_triton_large")  # many gigabytes each


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    for item in items:
        if any(word in item.nodeid for word in LARGE):
            item.add_marker(pytest.mark.xdist_group("large"))  # so they run one at a time


@pytest.fixture(autouse=True)
def _release_gpu() -> Iterator[None]:
    """Gives memory back. After a fault in a kernel CUDA is unusable, so the process ends and xdist starts another."""
    yield
    if not torch.cuda.is_initialized():
        return
    try:
        torch.cuda.synchronize()
        if torch.cuda.memory_reserved() > 1 << 30:
            gc.collect()
            torch.cuda.empty_cache()
        torch.rand(1, device="cuda")  # raises if a failed graph capture has left the generator in capture mode
    except RuntimeError:
        os.kill(os.getpid(), signal.SIGKILL)
