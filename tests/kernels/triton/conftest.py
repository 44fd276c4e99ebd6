import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import structdrop_fast as sd
from structdrop_fast._kernels import autotune


@pytest.fixture
def untuned(monkeypatch, tmp_path):
    """The Triton backend in full precision, with no algorithm forced or remembered."""
    monkeypatch.setenv("STRUCTDROP_CACHE_DIR", str(tmp_path))
    monkeypatch.delenv("STRUCTDROP_ROUTE", raising=False)
    monkeypatch.setattr(autotune, "_choices", {})
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    with sd.use_backend("triton"):
        yield


@pytest.fixture(scope="session")
def compile_with(tmp_path_factory):
    """Runs a script of this folder without the interpreter, and returns the lines of JSON that it prints."""

    def run(script, capabilities):
        root = Path(__file__).parents[2]
        paths = [str(Path(sd.__file__).parents[1]), str(root), *filter(None, [os.environ.get("PYTHONPATH")])]
        cache = str(tmp_path_factory.mktemp("triton_cache"))
        variables = {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": cache, "PYTHONPATH": os.pathsep.join(paths)}
        command = [sys.executable, str(Path(__file__).with_name(script)), *capabilities]
        result = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        return list(map(json.loads, result.stdout.splitlines()))

    return run
