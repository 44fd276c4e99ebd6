"""Times contenders in turns, so that a machine whose speed drifts favours none of them."""

import time
from collections.abc import Callable
from typing import Any

import torch

from .report import OURS, Row

Call = Callable[[], Any]


class Race:
    """Ours against its peers at one job.

    Args:
        contenders: by name, with ours under `OURS`.
        yardsticks: see `Row`.
        finalists: only so many peers, the fastest, go on after the first round. None keeps them all.
        calls: calls in one measurement.
    """

    def __init__(
        self,
        job: str,
        contenders: dict[str, Call],
        *,
        device: str = "cpu",
        yardsticks: tuple[str, ...] = (),
        finalists: int | None = None,
        calls: int = 1,
    ) -> None:
        self.row = Row(job, {}, yardsticks)
        self.first: dict[str, Any] = {}  # what each contender returned in its first call, and in its latest
        self.latest: dict[str, Any] = {}
        self._contenders = dict(contenders)
        self._clock = _cuda_seconds if device == "cuda" else _cpu_seconds
        self._finalists = finalists
        self._calls = calls

    def warm_up(self, name: str, calls: int = 1) -> None:
        self.first[name] = self._contenders[name]()
        for _ in range(calls - 1):
            self._contenders[name]()

    def names(self) -> list[str]:
        return list(self._contenders)

    def withdraw(self, name: str) -> None:
        del self._contenders[name]

    def time_others(self) -> None:
        if self._finalists is not None:
            for name in self.row.peers()[self._finalists :]:
                self.withdraw(name)
            self._finalists = None if self.row.seconds else self._finalists
        for name in self._contenders:
            if name != OURS:
                self._time(name)

    def time_ours(self) -> None:
        self._time(OURS)

    def _time(self, name: str) -> None:
        def run() -> None:
            for _ in range(self._calls):
                self.latest[name] = None  # so that the call can reuse its memory
                self.latest[name] = self._contenders[name]()

        self.row.seconds.setdefault(name, []).append(self._clock(run) / self._calls)


def _cpu_seconds(run: Call) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def _cuda_seconds(run: Call) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda.synchronize()
    start.record()
    run()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3
