"""Runs the real launchers on a host build of csrc/cuda, and prints each check's failure or null as JSON.

Run as `python cuda_host_workload.py LIBRARY` with ASan preloaded and tests/ in PYTHONPATH.
CPU tensors stand in for the device's.
"""

import functools
import json
import mmap
import os
import sys
import traceback
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import cuda_cases
import pointwise_cases
import torch

from structdrop_fast import use_backend
from structdrop_fast._kernels import self_check
from structdrop_fast._kernels.gpu.cuda import library, target
from structdrop_fast._kernels.gpu.cuda.target import TARGET as CUDA

CPU = torch.device("cpu")
STREAM = 0x5EED  # the only one that host/cuda_runtime.h accepts


def untouched(count, dtype):
    """A tensor whose pages take no memory until they are written."""
    flags = mmap.MAP_PRIVATE | getattr(mmap, "MAP_NORESERVE", 0)
    return torch.frombuffer(mmap.mmap(-1, count * dtype.itemsize, flags=flags), dtype=dtype)


def check_large(case):
    with mock.patch.dict(os.environ, HOST_CUDA_LAST_BLOCKS="10"):
        cuda_cases.check_large(case, "cuda", CPU, untouched)


def check_long_map():
    """One map of more than 2**32 cells."""
    cells = (1 << 32) + 8
    case = cuda_cases.Case(cuda_cases.CHANNEL, (1, 1, cells), False, p=0.0)
    x = untouched(cells, torch.bfloat16).view(case.shape)
    x[..., -4096:] = 3
    with mock.patch.dict(os.environ, HOST_CUDA_LAST_BLOCKS="4"), use_backend("cuda"):
        case.call().with_mask(scale=2.0).run(x, x)
    assert (x[..., -4096:] == 6).all()


def check_self():
    failure = self_check.failure(CUDA, CPU)
    assert failure is None, failure


def error_of(function):
    try:
        function()
    except RuntimeError as error:
        return str(error)
    return None


def check_launch_errors():
    case = cuda_cases.CASES["stored-once"]
    with mock.patch("torch.cuda.current_stream", return_value=SimpleNamespace(cuda_stream=0)):
        for name, check in CHECKS.items():
            message = error_of(functools.partial(check, case, "cuda", CPU))
            assert message.endswith("could not launch on cpu: invalid resource handle"), name
    too_many_tiles = case.call().with_mask(examples=1 << 32, block=(1, 1, 1))
    assert error_of(lambda: CUDA.count_dropped(*too_many_tiles[:2])).endswith("invalid configuration argument")


def check_versions():
    assert library.versions() == ((12, 4), (12, 6), ((8, 0), (10, 0)))
    assert CUDA.describe() == "CUDA 12.4 kernels (sm_80, sm_100, PTX), for sm_80 and newer"


CHECKS = {"forward": cuda_cases.check_forward, "count": cuda_cases.check_count}
JOBS = {
    f"{kind}-{name}": functools.partial(check, case, "cuda", CPU)
    for kind, check in CHECKS.items()
    for name, case in cuda_cases.CASES.items()
    if kind != "count" or ((case.dtype, case.offset) == (torch.bfloat16, 0) and "last=True" not in name)
}
JOBS |= {f"large-{name}": functools.partial(check_large, case) for name, case in cuda_cases.LARGE.items()}
JOBS |= {
    f"pointwise-{name}": functools.partial(pointwise_cases.check, case, "cuda", CPU, stored_words=True)
    for name, case in pointwise_cases.CASES.items()
}
JOBS |= {check.__name__: check for check in (check_long_map, check_self, check_launch_errors, check_versions)}


def failure_of(name):
    print(name, file=sys.stderr, flush=True)  # a sanitizer's report follows the name of its case
    try:
        JOBS[name]()
    except Exception:
        return traceback.format_exc()
    return None


if __name__ == "__main__":
    with (
        mock.patch.object(library, "PATH", Path(sys.argv[1])),
        mock.patch.multiple(CUDA, missing=lambda: None, runs_on=lambda device: True),
        mock.patch.object(target, "_lacks_triton", return_value="the sanitizers make it slow"),
        mock.patch("torch.cuda.current_stream", return_value=SimpleNamespace(cuda_stream=STREAM)),
    ):
        print(json.dumps({name: failure_of(name) for name in JOBS}))
