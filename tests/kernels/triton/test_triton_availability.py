"""When the Triton backend can run, and what it says when it cannot."""

import runpy
import sys

import pytest
import torch

from structdrop_fast._kernels.gpu.triton.target import TARGET as TRITON

CPU = torch.device("cpu")


@pytest.mark.filterwarnings("ignore:.*found in sys.modules")
def test_it_imports_without_triton_and_says_why(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    monkeypatch.setitem(sys.modules, "triton.language", None)
    runpy.run_module(type(TRITON).__module__)
    assert "Triton cannot be imported" in TRITON.missing()
    assert not TRITON.runs_on(CPU)


@pytest.mark.parametrize("gpu", [False, True])
@pytest.mark.parametrize("interpreter", [False, True])
def test_it_needs_a_gpu_or_the_interpreter(monkeypatch, gpu, interpreter):
    pytest.importorskip("triton.language")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: gpu)
    monkeypatch.setenv("TRITON_INTERPRET", str(int(interpreter)))
    if gpu or interpreter:
        assert TRITON.missing() is None
        assert ("interpreter" in TRITON.describe()) == interpreter
    else:
        assert "TRITON_INTERPRET=1" in TRITON.missing()
    assert TRITON.runs_on(CPU) == interpreter
    assert TRITON.runs_on(torch.device("cuda", 1))
    assert not TRITON.runs_on(torch.device("meta"))
