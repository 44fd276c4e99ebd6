"""When the Triton backend can run, and what it says when it cannot."""

import importlib
import sys

import pytest
import torch

from structdrop_fast._kernels import triton as backend

CPU = torch.device("cpu")


def test_it_imports_without_triton_and_says_why(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    monkeypatch.setitem(sys.modules, "triton.language", None)
    importlib.reload(backend)
    assert "Triton cannot be imported" in backend.missing()
    assert not backend.runs_on(CPU)


@pytest.mark.parametrize("gpu", [False, True])
@pytest.mark.parametrize("interpreter", [False, True])
def test_it_needs_a_gpu_or_the_interpreter(monkeypatch, gpu, interpreter):
    pytest.importorskip("triton.language")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: gpu)
    monkeypatch.setenv("TRITON_INTERPRET", str(int(interpreter)))
    if gpu or interpreter:
        assert backend.missing() is None
        assert ("interpreter" in backend.describe()) == interpreter
    else:
        assert "TRITON_INTERPRET=1" in backend.missing()
    assert backend.runs_on(CPU) == interpreter
    assert backend.runs_on(torch.device("cuda", 1))
    assert not backend.runs_on(torch.device("meta"))
