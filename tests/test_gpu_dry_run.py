"""`make gpu` without a GPU: the same tests and benchmarks, on fake CUDA tensors and on tiny CPU tensors."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.skipif(not (shutil.which("make") and shutil.which("timeout")), reason="needs make and timeout")
def test_the_dry_run(tmp_path):
    pytest.importorskip("triton")
    command = ["make", "gpu-dry-run", f"OUT={tmp_path}", f"PYTHON={sys.executable}"]
    # pytest-benchmark times nothing in a process that looks like a worker of xdist.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_XDIST")}
    run = subprocess.run(command, cwd=Path(__file__).parents[1], env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout[-6000:] + run.stderr
    results = list(map(json.loads, (tmp_path / "gpu-results.jsonl").read_text().splitlines()))
    passed = [result["test"] for result in results if result.get("outcome") == "passed"]
    assert len(passed) > 100
    assert any("test_a_convolution_gives_the_same_bits_100_times" in test for test in passed)  # on the fake GPU alone

    preact, unet, *kernels = [result for result in results if "time_over_ours" in result]
    assert len(kernels) == 19
    assert all(len(row["time_over_ours"]) > 1 and "failed" not in str(row["notes"]) for row in kernels)
    for network in (preact, unet):
        assert {"ours, fused", "ours, unfused", "torch.compile, frozen, batched, CUDA graphs"} < set(network["seconds"])
    assert "baal, batched" in preact["seconds"] or "baal, batched is missing" in str(preact["notes"])
