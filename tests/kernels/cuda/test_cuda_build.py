"""setup.py's build of the CUDA library, in a copy of the sources, and the machine code that it makes."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from structdrop_fast._kernels.gpu.cuda import library

ROOT = Path(__file__).parents[3]
LIBRARY = Path("structdrop_fast/_kernels/gpu/cuda/libstructdrop_cuda.so")
FAKE_NVCC = """#!/bin/sh
case "$1" in
  --version) echo fake ;;
  --list-gpu-code) echo sm_75 sm_80 sm_86 sm_89 sm_90 ;;
  *) echo "$@" >> calls; [ -z "$FAIL" ] || exit 1; for last; do :; done; echo "$@" > "$last" ;;
esac
"""


def copy_sources(tree):
    """Without csrc/cpu, so that only the CUDA library takes time."""
    shutil.copy(ROOT / "setup.py", tree)
    for name in ("common", "cuda"):
        shutil.copytree(ROOT / "csrc" / name, tree / "csrc" / name)
    for name in ("cpu", "gpu/cuda"):
        (tree / "structdrop_fast/_kernels" / name).mkdir(parents=True)


def build(tree, **variables):
    environment = os.environ | {"STRUCTDROP_BUILD_CUDA": "", "TORCH_CUDA_ARCH_LIST": ""} | variables
    command = [sys.executable, "setup.py", "build_ext", "--inplace"]
    result = subprocess.run(command, cwd=tree, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout + result.stderr


@pytest.fixture
def fake_build(tmp_path):
    """Builds with a script in nvcc's place. Returns the output and the commands that have compiled so far."""
    copy_sources(tmp_path)
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/nvcc").write_text(FAKE_NVCC)
    (tmp_path / "bin/nvcc").chmod(0o755)
    (tmp_path / "calls").touch()

    def run(**variables):
        return build(tmp_path, CUDA_HOME=str(tmp_path), **variables), (tmp_path / "calls").read_text().splitlines()

    return run


def test_it_rebuilds_only_for_new_sources_or_architectures(fake_build, tmp_path):
    _, (command,) = fake_build()
    assert "code=[sm_80,sm_90,compute_80]" in command
    assert "--cudart=static" in command
    shutil.rmtree(tmp_path / "build")  # each editable install starts with a new build directory
    assert len(fake_build()[1]) == 1
    with (tmp_path / "csrc/common/mask.h").open("a") as header:
        header.write("\n")
    assert len(fake_build()[1]) == 2
    _, commands = fake_build(TORCH_CUDA_ARCH_LIST="7.5;Ada 9.0a+PTX;13.0")
    assert "code=[sm_89,sm_90,compute_80] -DSD_ARCHITECTURES=89_90 " in commands[2]
    assert (tmp_path / LIBRARY).read_text().strip() == commands[2]


def test_a_failed_build_warns_and_leaves_no_stale_library(fake_build, tmp_path):
    fake_build()
    assert (tmp_path / LIBRARY).exists()
    output, _ = fake_build(FAIL="1", TORCH_CUDA_ARCH_LIST="8.6")
    assert "could not build structdrop_fast._kernels.gpu.cuda" in output
    assert not (tmp_path / LIBRARY).exists()


def test_the_build_can_be_switched_off(fake_build, tmp_path):
    assert fake_build(STRUCTDROP_BUILD_CUDA="0")[1] == []
    assert not (tmp_path / LIBRARY).exists()


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    if not shutil.which("nvcc"):
        pytest.skip("needs nvcc")
    tree = tmp_path_factory.mktemp("cuda_build")
    copy_sources(tree)
    output = build(tree, TORCH_CUDA_ARCH_LIST="8.0 9.0", NVCC_APPEND_FLAGS="-Xptxas=-v")
    assert (tree / LIBRARY).exists(), output
    return tree / LIBRARY, output


def test_no_kernel_spills_or_draws_a_warning(built):
    output = built[1]
    kernels = re.findall(r"(\d+) bytes stack frame, (\d+) bytes spill stores, (\d+) bytes spill loads", output)
    assert len(kernels) == 2 * (18 + 6)  # for each architecture: 18 layouts, two pointwise, two stores, spread, count
    assert set(kernels) == {("0", "0", "0")}
    assert not re.findall(r".*(?:csrc/|ptxas|nvcc).*warning.*", output)


def test_the_library_needs_no_cuda_library_and_says_how_it_was_built(built, monkeypatch):
    monkeypatch.setattr(library, "PATH", built[0])
    assert library.versions().toolkit >= (12, 0)
    assert library.versions().architectures == ((8, 0), (9, 0))
    assert library.current().sd_error_text(9) == b"invalid configuration argument"
    assert "libcuda" not in subprocess.check_output(["readelf", "--dynamic", built[0]], text=True)
    exported = subprocess.check_output(["nm", "--dynamic", "--defined-only", built[0]], text=True)
    assert not re.findall(r" _*cuda\w+", exported)  # torch's own runtime must not be mixed with ours


@pytest.fixture(scope="module")
def machine_code(built):
    """The sm_90 instructions of each mask kernel, by (bytes in a vector, dtype, channels-last)."""
    tool = Path(shutil.which("cuobjdump") or pytest.importorskip("triton").knobs.nvidia.cuobjdump.path)
    environment = os.environ | {"PATH": f"{tool.parent}{os.pathsep}{os.environ['PATH']}"}  # for nvdisasm
    listing = subprocess.check_output([tool, "-sass", "-arch=sm_90", built[0]], text=True, env=environment)
    itemsizes = {"f": 4, "d": 8, "6__half": 2, "13__nv_bfloat16": 2}
    code = {}
    for function in listing.split("Function : ")[1:]:
        if match := re.match(r"\w+drop_kernelI\w+?LayoutI(\w+?)Li(\d)ELb(\d)EEE", function):
            dtype, width, last = match.groups()
            instructions = re.findall(r"/\*[0-9a-f]{4,}\*/\s+(?:@\S+\s+)?([\w.]+)", function)
            code[itemsizes[dtype] * int(width), dtype, last] = instructions
    return code


def test_values_move_128_bits_at_a_time(machine_code):
    wide = {key: code for key, code in machine_code.items() if key[0] == 16}
    assert len(wide) == 4 * 2
    for key, code in wide.items():
        stores = [name for name in code if name.startswith("STG")]
        assert (stores.count("STG.E.128"), len(stores)) == (4, 4), key
        assert code.count("LDG.E.128") >= 4, key
        assert not [name for name in code if name.startswith("LDG.E.U16")], key
