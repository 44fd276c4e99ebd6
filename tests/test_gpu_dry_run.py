"""`make gpu` without a GPU: its dry run, and what it does when a stage goes wrong."""

import importlib
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.fixture
def runner(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    return importlib.import_module("bench.gpu.stages"), importlib.import_module("bench.gpu.results")


def test_the_dry_run(tmp_path):
    pytest.importorskip("triton")
    command = [sys.executable, "-m", "bench.gpu", "--dry-run"]
    run = subprocess.run(command, cwd=ROOT, env=os.environ | {"OUT": str(tmp_path)}, capture_output=True, text=True)
    (path,) = tmp_path.iterdir()
    results = json.loads(path.read_text())
    assert run.returncode == 0, json.dumps([run.stderr, results["stages"], results["tests"]["problems"]], indent=1)
    assert results["finished"]
    assert results["machine"]["versions"]["torch"] != "missing"
    assert results["tests"]["counts"]["passed"] > 10
    assert results["routes"]

    *masks, network = results["benchmarks"]
    assert len(masks) == 9
    assert all(len(row["time_over_ours"]) > 1 and not row["notes"] for row in masks)
    assert any(name.startswith("torch.compile") for name in network["seconds"])
    for peer in ("baal, batched", "torch-uncertainty, looped"):
        assert peer in network["seconds"] or any(note.startswith(f"{peer} is missing") for note in network["notes"])


def test_a_stage_that_fails_crashes_or_hangs_is_recorded(runner, tmp_path):
    stages, results = runner
    scripts = {
        "failed with exit status 3": "raise SystemExit(3)",
        "crashed with signal 9": "import os; print('last words', flush=True); os.kill(os.getpid(), 9)",
        "timed out": "input()",
        "passed": "",
    }
    file = results.Results(tmp_path / "results.json", tmp_path, {})
    started = [
        stages.Stage(name, stages.Process(["-c", script], os.environ, tmp_path / name), 0 if "timed" in name else 600)
        for name, script in scripts.items()
    ]
    for stage in stages.as_they_end(started):
        file.add(stage)
        written = json.loads((tmp_path / "results.json").read_text())["stages"]
        assert written[stage.name]["status"] == stage.name
    assert set(written) == set(scripts)
    assert "last words" in written["crashed with signal 9"]["log"]
    assert not file.finish()


def test_the_tests_go_on_after_one_crashes(runner, tmp_path):
    stages, results = runner
    (tmp_path / "test_three.py").write_text(
        "import os\ndef test_a(): os.kill(os.getpid(), 9)\ndef test_b(): assert 1 == 2\ndef test_c(): assert 1 == 1\n"
    )
    arguments = ["-m", "pytest", "-p", "bench.gpu.claims", f"--claims={tmp_path}", f"--rootdir={tmp_path}", tmp_path]
    process = stages.Process(arguments, os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}, tmp_path / "log")
    (stage,) = stages.as_they_end([stages.Stage("tests", process, 600, restarts=1)])
    results.Results(tmp_path / "results.json", tmp_path, {}).add(stage)
    tests = json.loads((tmp_path / "results.json").read_text())["tests"]
    assert tests["counts"] == {"crashed or timed out": 1, "failed": 1, "passed": 1}
    assert "assert 1 == 2" in tests["problems"]["test_three.py::test_b"]["detail"]
