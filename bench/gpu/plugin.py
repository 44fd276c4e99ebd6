"""A pytest plugin for processes that share one GPU. It writes each result down at once, as a run may be cut off."""

import gc
import json
import os
import signal
from collections.abc import Iterator
from pathlib import Path

import pytest
import torch

LARGE = ("past_31_bits", "past_two_to_the_31", "test_triton_large")  # many gigabytes each


def write_result(result: dict[str, object]) -> None:
    with Path(os.environ.get("OUT", "build"), "gpu-results.jsonl").open("a") as file:
        print(json.dumps(result), file=file)


def pytest_runtest_logreport(report: pytest.TestReport) -> None:
    """With xdist, the controlling process gets all the reports, also of a worker that has died."""
    if "PYTEST_XDIST_WORKER" not in os.environ and (report.when == "call" or not report.passed):
        result = {"test": report.nodeid, "outcome": report.outcome, "seconds": round(report.duration, 2)}
        write_result(result | ({"error": report.longreprtext[-2000:]} if report.failed else {}))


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
