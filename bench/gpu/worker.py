"""Prepares jobs, writes a file to say so, and times them when it reads a line."""

import argparse
import contextlib
import os
import sys
import traceback
from pathlib import Path

import torch

import structdrop_fast as sd
from structdrop_fast._kernels import dispatch

from . import jobs
from .results import write_json


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scratch", type=Path)
    parser.add_argument("ready", type=Path)
    parser.add_argument("jobs", nargs="+")
    parser.add_argument("--dry-run", action="store_true")
    arguments = parser.parse_args()
    setup = jobs.DRY_RUN if arguments.dry_run else jobs.GPU
    torch.manual_seed(0)

    with sd.use_backend("triton") if setup.dry else contextlib.nullcontext():
        timings = {name: timing for name in arguments.jobs if (timing := jobs.named(name)(setup))}
        if not timings:
            return 0
        # Routes that were measured beside other processes are forgotten.
        os.environ["STRUCTDROP_CACHE_DIR"] = str(arguments.scratch)
        dispatch.timing._choices.clear()
        dispatch._launches.clear()
        if not setup.dry:
            torch.cuda.synchronize()

        arguments.ready.touch()
        if not sys.stdin.readline():
            return 1
        return max([_time(name, timing, arguments.scratch) for name, timing in timings.items()])


def _time(name: str, timing: jobs.Timing, scratch: Path) -> int:
    """Save each row as it comes; a job may give one again, with more notes."""
    paths: dict[str, Path] = {}
    try:
        for row in timing():
            write_json(paths.setdefault(row.job, scratch / "rows" / f"{name}-{len(paths):02}.json"), vars(row))
    except Exception:
        traceback.print_exc()
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
