"""Build the package, test it on a GPU and time it. Needs no network. Writes gpu-results.json to $OUT, or to build/."""

import argparse
import contextlib
import datetime
import importlib.util
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from .results import Results
from .stages import PASSED, ROOT, Process, Stage, as_they_end

# Seconds. No stage runs past the total.
TOTAL_LIMIT, BUILD_LIMIT, COMPILE_LIMIT, TIMING_LIMIT = 460, 120, 220, 60

NETWORKS = ("18-1", "18-256", "50-1", "50-256")  # depth and images
JOBS = ("masks", "drop_block", "shared", *(f"{job}-{size}" for job in ("kernels", "network") for size in NETWORKS))
DRY_RUN_JOBS = ("masks", "drop_block", "kernels-18-2", "network-18-2")

GPU_TESTS = ("tests/gpu", "tests/kernels/cuda/test_cuda_on_gpu.py", "tests/kernels/triton")
CPU_TESTS = ("tests/kernels/cpu/test_cpu_masks.py", "tests/kernels/cpu/test_cpu_conv.py")  # they need hypothesis
LARGE_TESTS = "past_31_bits or past_two_to_the_31 or test_triton_large"  # many gigabytes each, so one at a time


class Session:
    def __init__(self, scratch: Path, cleanup: contextlib.ExitStack, dry_run: bool) -> None:
        self._scratch, self._cleanup, self._dry_run = scratch, cleanup, dry_run
        self._deadline = time.monotonic() + TOTAL_LIMIT
        self._environment = _environment(scratch, dry_run)
        header = {
            "dry_run": dry_run,
            "started": datetime.datetime.now(datetime.timezone.utc).isoformat(timespec="seconds"),
            "card": None if dry_run else _ask_driver("name,driver_version,memory.total"),
        }
        name = "gpu-dry-run.json" if dry_run else "gpu-results.json"
        self._results = Results(Path(os.environ.get("OUT") or ROOT / "build") / name, scratch, header)

    def run(self) -> bool:
        if not self._dry_run:
            install = ["install", "--verbose", "--no-build-isolation", "--no-deps", "--no-index", "--editable", "."]
            self._finish([self._start("build", ["-m", "pip", *install], BUILD_LIMIT)])

        machine = self._start(
            "machine", ["-m", "bench.gpu.machine", str(self._scratch / "machine.json")], COMPILE_LIMIT
        )
        groups = {"all": DRY_RUN_JOBS} if self._dry_run else {job: (job,) for job in JOBS}
        workers = {name: self._prepare(name, jobs) for name, jobs in groups.items()}
        self._finish([machine, *workers.values(), *self._tests()])

        # From here on, every process but one sleeps.
        for name, worker in workers.items():
            if worker.status == PASSED and worker.ready.exists():
                worker.process.proceed()
                self._finish([Stage(f"time {name}", worker.process, self._within_total(TIMING_LIMIT))])
        return self._results.finish()

    def _prepare(self, name: str, jobs: Sequence[str]) -> Stage:
        ready = self._scratch / f"{name}.ready"
        arguments = ["-m", "bench.gpu.worker", str(self._scratch), str(ready), *jobs, *["--dry-run"] * self._dry_run]
        return self._start(f"prepare {name}", arguments, COMPILE_LIMIT, ready=ready)

    def _tests(self) -> list[Stage]:
        pytest = ["-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", "-p", "bench.gpu.claims"]
        pytest += [f"--claims={self._scratch}", "--ignore-glob=*_compiled.py"]
        if self._dry_run:
            selections = {"tests": ["tests/gpu"]}
        else:
            paths = [*GPU_TESTS, *(CPU_TESTS if importlib.util.find_spec("hypothesis") else ())]
            count = min(8, max(1, len(os.sched_getaffinity(0)) // 2))
            selections = {f"tests {n + 1}": [*paths, "-k", f"not ({LARGE_TESTS})"] for n in range(count)}
            selections["large tests"] = [*GPU_TESTS, "-k", LARGE_TESTS]
        return [self._start(name, pytest + chosen, COMPILE_LIMIT, restarts=20) for name, chosen in selections.items()]

    def _start(
        self, name: str, arguments: list[str], limit: float, ready: Path | None = None, restarts: int = 0
    ) -> Stage:
        process = Process(arguments, self._environment, self._scratch / f"{name}.log")
        self._cleanup.callback(process.stop)
        return Stage(name, process, self._within_total(limit), ready, restarts)

    def _within_total(self, limit: float) -> float:
        return min(limit, self._deadline - time.monotonic())

    def _finish(self, stages: list[Stage]) -> None:
        for stage in as_they_end(stages):
            self._results.add(stage)


def _environment(scratch: Path, dry_run: bool) -> dict[str, str]:
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    environment |= {
        "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])),
        "PYTHONUNBUFFERED": "1",
        "PYTHONFAULTHANDLER": "1",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "OMP_NUM_THREADS": "1",
        "TORCHINDUCTOR_COMPILE_THREADS": "4",
        "TRITON_INTERPRET": str(int(dry_run)),
        "STRUCTDROP_CACHE_DIR": str(scratch / "cache"),
    }
    if dry_run:
        return environment | {"CUDA_VISIBLE_DEVICES": "", "STRUCTDROP_GPU_DRY_RUN": "1"}
    if architectures := _ask_driver("compute_cap"):  # building for these alone is quicker
        environment.setdefault("TORCH_CUDA_ARCH_LIST", " ".join(architectures))
    return environment


def _ask_driver(fields: str) -> list[str]:
    """A line for each card, or none."""
    try:
        command = ["nvidia-smi", f"--query-gpu={fields}", "--format=csv,noheader"]
        return subprocess.check_output(command, text=True, timeout=10).splitlines()
    except (OSError, subprocess.SubprocessError):
        return []


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.gpu", description=__doc__)
    parser.add_argument("--dry-run", action="store_true", help="tiny shapes on the CPU, in Triton's interpreter")
    dry_run = parser.parse_args().dry_run
    if not dry_run and not _ask_driver("name") and not Path("/dev/nvidiactl").exists():
        parser.error("there is no NVIDIA GPU here; `make gpu-dry-run` needs none")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # so that the stages are stopped too
    with contextlib.ExitStack() as cleanup:
        scratch = Path(cleanup.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)))
        return 0 if Session(scratch, cleanup, dry_run).run() else 1


if __name__ == "__main__":
    sys.exit(main())
