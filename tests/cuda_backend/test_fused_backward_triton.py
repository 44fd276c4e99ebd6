"""The Triton backward kernel without a GPU: its logic in the interpreter, and the code that it compiles to."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from cuda_cases import CASES, check_backward

from structdrop_fast._backends import self_check
from structdrop_fast._backends import triton as backend

pytest.importorskip("triton.language")

CPU = torch.device("cpu")
interpreted = pytest.mark.skipif(not backend.runs_on(CPU), reason="needs TRITON_INTERPRET=1")

# The kernel reads stored words, so the cases that differ only in how those are drawn add nothing.
DRAWING = ("element-many", "element-never", "element-always", "block-last", "block-even", "block-1d", "block-3d")
DRAWING += ("block-clipped", "long", "stored", "by-four")
DRAWING += tuple(name for name, case in CASES.items() if case.strata)


@interpreted
@pytest.mark.parametrize("name", [name for name in CASES if not name.startswith(DRAWING)])
def test_gradients_match_the_reference(name):
    check_backward(CASES[name], "triton", CPU)


@interpreted
def test_the_backend_passes_its_self_check():
    assert self_check.failure(backend, CPU) is None


def test_it_compiles_without_spills_and_moves_128_bits_at_a_time(tmp_path):
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, Path(__file__).with_name("triton_backward_compile.py"), "80", "90", "100"]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    report = json.loads(result.stdout)
    assert len(report) == 9
    for name, kernel in report.items():
        assert (kernel["spilled"], kernel["short_accesses"]) == (0, 0), name
        assert kernel["shared"] <= 48 * 1024, name
        if not name.startswith("odd"):
            assert kernel["wide_stores"] >= 4, name
            assert kernel["wide_loads"] >= 8, name
