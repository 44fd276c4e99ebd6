"""The CUDA kernels, compiled for the host with ASan and UBSan, against the reference."""

import json
import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from cuda_host_workload import JOBS

HERE = Path(__file__).parent
ROOT = HERE.parents[2]
FLAGS = ["-std=c++17", "-O0", "-g1", "-shared", "-fPIC", "-ffp-contract=off", "-DSD_ARCHITECTURES=80_100"]
FLAGS += ["-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-Wall", "-Wextra", f"-I{HERE / 'host'}"]

pytestmark = pytest.mark.skipif(platform.system() != "Linux" or not shutil.which("g++"), reason="needs GCC on Linux")


def gcc(*arguments):
    return subprocess.check_output(["g++", *arguments], text=True).strip()


@pytest.fixture(scope="module")
def failures(tmp_path_factory):
    if int(gcc("-dumpversion").split(".")[0]) < (12 if platform.machine() == "x86_64" else 13):
        pytest.skip("this GCC has no _Float16 in C++")
    path = tmp_path_factory.mktemp("cuda_on_host") / "library.so"
    gcc(*FLAGS, "-x", "c++", *sorted(ROOT.glob("csrc/cuda/*.cu")), "-o", path)
    environment = os.environ | {
        "LD_PRELOAD": " ".join(gcc(f"-print-file-name={name}") for name in ("libasan.so", "libstdc++.so")),
        # Python frees little at exit. New memory is filled, so a word that no kernel wrote is not 0 by luck.
        "ASAN_OPTIONS": "detect_leaks=0:protect_shadow_gap=0:malloc_context_size=0:max_malloc_fill_size=1000000:"
        "detect_stack_use_after_return=0",
        "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT / "tests"), os.environ.get("PYTHONPATH")])),
        "CUDA_VISIBLE_DEVICES": "",
    }
    command = [sys.executable, HERE / "cuda_host_workload.py", path]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-6000:]
    return json.loads(result.stdout)


@pytest.mark.parametrize("job", JOBS)
def test_kernels_match_the_reference_without_a_sanitizer_report(failures, job):
    assert failures[job] is None, failures[job]
