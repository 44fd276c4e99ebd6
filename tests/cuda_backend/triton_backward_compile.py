"""Compiles the Triton backward kernel as its launcher would, for GPUs that need not exist, and prints findings as JSON.

Run as `python triton_backward_compile.py 80 90` without TRITON_INTERPRET.
"""

import json
import re
import subprocess
import sys
import tempfile
from types import SimpleNamespace
from unittest import mock

import torch
import triton
from cuda_cases import CHANNEL, ELEMENT, Case, activation_of
from triton.backends.compiler import GPUTarget

from structdrop_fast._backends.triton import backward

VARIANTS = {
    "channels-last": Case(ELEMENT, (64, 72, 14, 14), True, samples=30),
    "contiguous": Case(CHANNEL, (64, 64, 28, 28), False, torch.float16),
    "odd": Case(None, (64, 3, 7, 7), False, torch.float64, affine=False),
}


def compiled(case):
    kernels, run = [], backward.backward_kernel.run

    def only_compile(*arguments, warmup, **options):
        kernels.append(run(*arguments, warmup=True, **options))

    with torch.device("meta"):
        x, gradient = (torch.empty(case.rows(i), *case.shape[1:], dtype=case.dtype) for i in (True, False))
        words = torch.empty(case.samples, case.shape[0], 196, 3, dtype=torch.int32)
        activation = activation_of(case, torch.empty(2, case.shape[1]))
    with (
        mock.patch.object(backward.backward_kernel, "run", only_compile),
        mock.patch.object(backward, "dropped_words", return_value=words),
    ):
        backward.drop_backward(gradient, x, x, case.channels_last, case.mask("meta"), activation, None)
    return kernels[0]


def findings(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    return {
        "registers": int(re.search(r"\bREG:(\d+)", usage)[1]),
        "spilled": sum(map(int, re.findall(r"\b(?:STACK|LOCAL):(\d+)", usage))),
        "shared": kernel.metadata.shared,
        "wide_loads": len(re.findall(r"ld\.global\S*\.v4\.b32", kernel.asm["ptx"])),
        "wide_stores": len(re.findall(r"st\.global\S*\.v4\.b32", kernel.asm["ptx"])),
        "short_accesses": len(re.findall(r"(?:ld|st)\.global\S*\.b16", kernel.asm["ptx"])),
    }


if __name__ == "__main__":
    report = {}
    for capability in map(int, sys.argv[1:]):
        driver = SimpleNamespace(
            get_current_target=lambda capability=capability: GPUTarget("cuda", capability, 32),
            get_current_device=lambda capability=capability: capability,  # Triton keeps its kernels by device
            get_current_stream=lambda device: 0,
        )
        triton.runtime.driver.set_active(driver)
        report |= {f"{name} on sm_{capability}": findings(compiled(case)) for name, case in VARIANTS.items()}
    print(json.dumps(report))
