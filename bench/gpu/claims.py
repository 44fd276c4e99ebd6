"""A pytest plugin by which processes share tests: each takes the next one that no other has claimed.

An outcome is on disk as soon as it is known, and a process that is started again goes on where the last one ended.
"""

import gc
import hashlib
import os
import signal
import sys
from pathlib import Path

import pytest

from .results import write_json

_DETAIL = 3000  # characters


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--claims", type=Path, help="the folder that the processes share")


def pytest_configure(config: pytest.Config) -> None:
    config.pluginmanager.register(_Claims(config.getoption("claims")))


class _Claims:
    def __init__(self, scratch: Path) -> None:
        self._scratch = scratch
        self._reports: list[pytest.TestReport] = []

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._reports.append(report)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        write_json(self._scratch / "collected" / f"{os.getpid()}.json", [item.nodeid for item in session.items])
        (self._scratch / "tests").mkdir(exist_ok=True)
        for item in session.items:
            claim = self._scratch / "tests" / hashlib.sha256(item.nodeid.encode()).hexdigest()
            try:
                claim.touch(exist_ok=False)
            except FileExistsError:
                continue
            self._run(item, claim.with_suffix(".json"))
            _release_gpu()
        return True

    def _run(self, item: pytest.Item, path: Path) -> None:
        write_json(path, {"name": item.nodeid, "outcome": "crashed or timed out"})
        self._reports.clear()
        item.ihook.pytest_runtest_protocol(item=item, nextitem=None)
        worst = max(self._reports, key=lambda report: (report.failed, report.skipped))
        write_json(path, {"name": item.nodeid, "outcome": worst.outcome, "detail": worst.longreprtext[-_DETAIL:]})


def _release_gpu() -> None:
    """Give memory back to the other processes. After a fault in a kernel CUDA is unusable, so make it a crash."""
    torch = sys.modules.get("torch")
    if torch is None or not torch.cuda.is_initialized():
        return
    try:
        torch.cuda.synchronize()
        if torch.cuda.memory_reserved() > 1 << 30:
            gc.collect()
            torch.cuda.empty_cache()
        torch.rand(1, device="cuda")  # raises if a failed graph capture has left the generator in capture mode
    except RuntimeError:
        os.kill(os.getpid(), signal.SIGKILL)
