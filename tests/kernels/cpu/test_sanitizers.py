"""Reruns the kernels' property tests on builds with ASan and UBSan."""

import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from structdrop_fast._kernels.cpu import library

ROOT = Path(__file__).parents[3]


def runtime(name):
    return subprocess.run(
        ["g++", f"-print-file-name={name}"], check=True, capture_output=True, text=True
    ).stdout.strip()


@pytest.mark.skipif(platform.system() != "Linux" or not shutil.which("g++"), reason="needs GCC on Linux")
def test_kernels_are_clean_under_asan_and_ubsan(tmp_path):
    # The wide build has the vector width and register blocking of AVX-512, and runs on any CPU.
    builds = {
        "native": ["-mavx2", "-mfma", "-mf16c"] if "avx2" in library.usable() else [],
        "wide": ["-DSD_VECTOR_BYTES=64"],
    }
    flags = ["-std=c++17", "-Og", "-g1", "-fPIC", "-shared", "-fopenmp", "-Wno-psabi", "-DSD_QUICK_BUILD"]
    flags += ["-fsanitize=address,undefined", "-fno-sanitize-recover=all", *map(str, ROOT.glob("csrc/cpu/*.cpp"))]
    paths = [str(tmp_path / f"{name}.so") for name in builds]
    compilers = [
        subprocess.Popen(["g++", *flags, *extra, "-o", path])
        for path, extra in zip(paths, builds.values(), strict=True)
    ]
    assert [compiler.wait() for compiler in compilers] == [0, 0]

    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT / "tests"), os.environ.get("PYTHONPATH")])),
        "LD_PRELOAD": f"{runtime('libasan.so')} {runtime('libstdc++.so')}",
        "ASAN_OPTIONS": "detect_leaks=0:protect_shadow_gap=0:malloc_context_size=0",  # Python frees little at exit
    }
    result = subprocess.run(
        [sys.executable, Path(__file__).with_name("workload.py"), *paths],
        env=environment,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr[-4000:]
    assert result.stdout.count("checked") == len(builds)
