"""Builds csrc/ into plain shared libraries. They include neither torch nor Python, so one wheel serves all versions."""

import platform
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


def files(*patterns: str) -> list[str]:
    return sorted(path.as_posix() for pattern in patterns for path in Path("csrc").glob(pattern))


def cpu_library(name: str, flags: list[str]) -> Extension:
    return Extension(
        f"structdrop_fast._backends.cpu.libstructdrop_{name}",
        sources=files("cpu/*.cpp"),
        depends=[*files("cpu/*.h", "common/*.h"), "setup.py"],
        extra_compile_args=FLAGS + flags,
        language="c++",
        optional=True,
    )


class BuildLibraries(build_ext):
    def get_ext_filename(self, fullname: str) -> str:
        return str(Path(*fullname.split("."))) + ".so"

    def get_export_symbols(self, ext: Extension) -> list[str]:
        return []

    def build_extensions(self) -> None:
        self.parallel = None  # the libraries share object file names
        super().build_extensions()

    def build_extension(self, ext: Extension) -> None:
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
    ext_modules=[cpu_library(name, flags) for name, flags in INSTRUCTION_SETS.items()],
    cmdclass={"build_ext": BuildLibraries, "bdist_wheel": AnyPythonWheel},
)
