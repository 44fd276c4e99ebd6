"""Builds csrc/ into plain shared libraries. They include neither torch nor Python, so one wheel serves all versions."""

import hashlib
import os
import platform
import re
import shutil
import subprocess
import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext
from setuptools.errors import BaseError, CCompilerError

FLAGS = ["-std=c++17", "-O3", "-g0", "-ffp-contract=fast", "-fno-wrapv", "-fvisibility=hidden", "-Wno-psabi"]

# A library for each instruction set: in a single one, the linker could give baseline code an AVX copy of a template.
INSTRUCTION_SETS: dict[str, list[str]] = {"baseline": []}
if platform.machine().lower() in ("x86_64", "amd64"):
    INSTRUCTION_SETS["avx2"] = ["-mavx2", "-mfma", "-mf16c"]
    INSTRUCTION_SETS["avx512"] = [*INSTRUCTION_SETS["avx2"], "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]
    INSTRUCTION_SETS["avx512"].append("-Wno-uninitialized")  # GCC 12 warns about its own AVX-512 headers

CUDA_LIBRARY = "structdrop_fast._kernels.gpu.cuda.libstructdrop_cuda"
CUDA_FLAGS = ["-std=c++17", "-O3", "-shared", "--cudart=static", "-Xcompiler=-fPIC,-fvisibility=hidden", "--threads=4"]
OLDEST_ARCHITECTURE = 80
DEFAULT_ARCHITECTURES = "8.0 9.0 10.0 12.0"  # each also serves the later devices of its major version
ARCHITECTURE_NAMES = {
    "Ampere": "8.0 8.6",
    "Ampere+Tegra": "8.7",
    "Ada": "8.9",
    "Hopper": "9.0",
    "Blackwell": "10.0 12.0",
    "Blackwell+Tegra": "11.0",
}


def files(*patterns: str) -> list[str]:
    return sorted(path.as_posix() for pattern in patterns for path in Path("csrc").glob(pattern))


def cpu_library(name: str, flags: list[str]) -> Extension:
    return Extension(
        f"structdrop_fast._kernels.cpu.libstructdrop_{name}",
        sources=files("cpu/*.cpp"),
        depends=[*files("cpu/*.h", "common/*.h"), "setup.py"],
        extra_compile_args=FLAGS + flags,
        language="c++",
        optional=True,
    )


def cpu_libraries() -> list[Extension]:
    wanted = {} if os.environ.get("STRUCTDROP_BUILD_CPU") == "0" else INSTRUCTION_SETS
    return [cpu_library(name, flags) for name, flags in wanted.items()]


def find_nvcc() -> str | None:
    """The compiler in CUDA_HOME, on PATH or in the usual place, unless STRUCTDROP_BUILD_CUDA=0."""
    if os.environ.get("STRUCTDROP_BUILD_CUDA") == "0":
        return None
    home = os.environ.get("CUDA_HOME")
    candidates = [*([f"{home}/bin/nvcc"] if home else []), "nvcc", "/usr/local/cuda/bin/nvcc"]
    return next(filter(None, map(shutil.which, candidates)), None)


def cuda_architectures(nvcc: str) -> list[int]:
    """Those of TORCH_CUDA_ARCH_LIST, or else the default ones, that the kernels and this nvcc support."""
    names = re.split(r"[;,\s]+", os.environ.get("TORCH_CUDA_ARCH_LIST", "").strip() or DEFAULT_ARCHITECTURES)
    versions = " ".join(ARCHITECTURE_NAMES.get(name.removesuffix("+PTX"), name) for name in names)
    wanted = {int(major + minor) for major, minor in re.findall(r"(\d+)\.(\d)", versions)}
    known = map(int, re.findall(r"sm_(\d+)", subprocess.check_output([nvcc, "--list-gpu-code"], text=True)))
    return sorted(number for number in wanted.intersection(known) if number >= OLDEST_ARCHITECTURE)


def cuda_command(nvcc: str) -> list[str]:
    """One PTX serves all architectures, so the slow front end runs once. It is kept too, for any other device."""
    architectures = cuda_architectures(nvcc)
    ptx = f"compute_{OLDEST_ARCHITECTURE}"
    code = ",".join([*(f"sm_{number}" for number in architectures), ptx])
    listed = "_".join(map(str, architectures))
    return [nvcc, *CUDA_FLAGS, f"-gencode=arch={ptx},code=[{code}]", f"-DSD_ARCHITECTURES={listed}"]


def cuda_libraries() -> list[Extension]:
    depends = files("cuda/*.cuh", "common/*.h")
    return [Extension(CUDA_LIBRARY, files("cuda/*.cu"), depends=depends, optional=True)] if find_nvcc() else []


class BuildLibraries(build_ext):
    def get_ext_filename(self, fullname: str) -> str:
        return str(Path(*fullname.split("."))) + ".so"

    def get_export_symbols(self, ext: object) -> list[str]:
        return []

    def run(self) -> None:
        self.copies_to_tree = self.inplace  # setuptools clears `inplace` while it builds
        super().run()

    def build_extensions(self) -> None:
        self.parallel = None  # the libraries share object file names
        super().build_extensions()

    def build_extension(self, ext: Extension) -> None:
        if ext.name != CUDA_LIBRARY:
            self.build_cpu(ext)
            return
        try:
            self.build_cuda(ext)
        except (subprocess.SubprocessError, OSError, ValueError) as error:
            print(f"warning: could not build {ext.name}, so GPUs will run on Triton: {error}", file=sys.stderr)

    def build_cuda(self, ext: Extension) -> None:
        """Build unless the library was made from the same sources by the same command. It carries their digest."""
        nvcc = find_nvcc() or "nvcc"
        target = Path(self.get_ext_fullpath(ext.name))
        in_tree = Path(self.get_ext_filename(ext.name))  # an editable install builds elsewhere, then copies it here
        command = [*cuda_command(nvcc), *map(str, ext.sources)]
        inputs = [subprocess.check_output([nvcc, "--version"]), " ".join(command).encode()]
        inputs += [Path(name).read_bytes() for name in [*ext.sources, *ext.depends]]
        digest = "build_" + hashlib.sha256(b"\0".join(inputs)).hexdigest()

        fresh = [path for path in (target, in_tree) if path.exists() and digest.encode() in path.read_bytes()]
        for path in {target, in_tree} if self.copies_to_tree else {target}:
            if self.force or path not in fresh:
                path.unlink(missing_ok=True)  # if the build fails, a stale library must not be taken for its result
        target.parent.mkdir(parents=True, exist_ok=True)
        if self.force or not fresh:
            print(" ".join(command))
            subprocess.run([*command, f"-DSD_DIGEST={digest}", "-o", str(target)], check=True)
        elif target not in fresh:
            shutil.copy(in_tree, target)

    def build_cpu(self, ext: Extension) -> None:
        """Build with OpenMP, or else without. If both fail the package installs anyway, and runs on its reference."""
        flags = ext.extra_compile_args
        for threads in (["-fopenmp"], []):
            ext.extra_compile_args, ext.extra_link_args = flags + threads, threads
            try:
                super().build_extension(ext)
                return
            except (BaseError, CCompilerError, OSError) as error:
                print(f"warning: could not build {ext.name} {' '.join(threads)}: {error}", file=sys.stderr)


class AnyPythonWheel(bdist_wheel):
    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


setup(
    ext_modules=cpu_libraries() + cuda_libraries(),
    cmdclass={"build_ext": BuildLibraries, "bdist_wheel": AnyPythonWheel},
)
