"""Why the CUDA backend says that it is missing, and which backend CUDA tensors get."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from structdrop_fast import use_backend
from structdrop_fast._kernels import backends, cuda, reference, self_check
from structdrop_fast._kernels.cuda.library import Versions

CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)


@pytest.mark.parametrize(
    ("driver", "devices", "reason"),
    [
        ((0, 0), [], "no NVIDIA driver"),
        ((12, 8), [(9, 0)], "driver is too old: it supports CUDA 12.8, and kernels built with CUDA 13.1 need 13.0"),
        ((13, 1), [], "sees no CUDA device"),
        ((13, 1), [(7, 5)], "sm_75 is not supported"),
        ((13, 0), [(12, 0)], "need 13.1 to compile them for sm_120"),
        ((13, 1), [(12, 0)], None),
        ((13, 0), [(8, 9)], None),
        ((13, 0), [(7, 0), (9, 0)], None),
    ],
)
def test_missing_gives_the_reason(monkeypatch, tmp_path, driver, devices, reason):
    monkeypatch.setattr(cuda.library, "PATH", tmp_path)
    monkeypatch.setattr(cuda.library, "versions", lambda: Versions((13, 1), driver, ((8, 0), (9, 0))))
    monkeypatch.setattr(torch.version, "cuda", "12.8")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: bool(devices))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(devices))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: devices[index])
    if reason is None:
        assert cuda.missing() is None
        runs = [cuda.runs_on.__wrapped__(torch.device("cuda", index)) for index in range(len(devices))]
        assert runs == [device >= (8, 0) for device in devices]
    else:
        assert reason in cuda.missing()
    assert not cuda.runs_on(CPU)


def test_an_absent_or_broken_library_is_named(monkeypatch, tmp_path):
    monkeypatch.setattr(cuda.library, "PATH", tmp_path / "library.so")
    with pytest.raises(RuntimeError, match=r"cuda backend is not available: .* not built"), use_backend("cuda"):
        pass
    cuda.library.PATH.write_text("not a library")
    assert "do not load" in cuda.missing()


def backend_with(name="stand-in", **changes):
    members = {"missing": lambda: None, "runs_on": lambda device: True}
    members |= {"prepare": reference.prepare, "count_dropped": reference.count_dropped}
    return SimpleNamespace(NAME=name, **members | changes)


def raising(error):
    def launcher(*arguments):
        raise error

    return launcher


def other_site(drop):
    return reference.prepare(
        replace(drop, prologue=replace(drop.prologue, mask=drop.prologue.mask._replace(site_word=0)))
    )


@pytest.mark.parametrize(
    ("changes", "failure"),
    [
        ({"prepare": other_site}, "its output for block dropout"),
        ({"prepare": lambda drop: lambda *arguments: None}, "its output for block dropout"),
        ({"count_dropped": lambda *arguments: reference.count_dropped(*arguments) + 1}, "its count"),
        ({"prepare": lambda drop: raising(RuntimeError("no kernel image"))}, "it raised RuntimeError: no kernel image"),
    ],
)
def test_the_self_check_finds_a_wrong_backend(changes, failure):
    assert failure in self_check.failure(backend_with(**changes), CPU)


def test_running_out_of_memory_is_not_held_against_a_backend():
    with pytest.raises(torch.OutOfMemoryError):
        self_check.failure(backend_with(prepare=raising(torch.OutOfMemoryError())), CPU)


def test_the_self_check_passes_in_any_mode_and_leaves_the_generator_alone():
    before = torch.get_rng_state()
    with torch.inference_mode(), torch.autocast("cpu"), torch.device("meta"):
        assert self_check.failure(backends.load("cpu"), CPU) is None
    assert torch.equal(torch.get_rng_state(), before)


@pytest.fixture
def machine(monkeypatch):
    """Two GPU backends whose self-checks are recorded, and fail as `failures` says."""
    modules = {"cuda": backend_with("cuda"), "triton": backend_with("triton"), "reference": reference}
    state = SimpleNamespace(backends=modules, checked=[], failures={}, capturing=False)

    def failure(backend, device):
        state.checked.append((backend.NAME, device.index))
        return state.failures.get(backend.NAME)

    monkeypatch.setattr(backends, "load", modules.get)
    monkeypatch.setattr(backends, "_fastest", {})
    monkeypatch.setattr(backends, "capturing", lambda device: state.capturing)
    monkeypatch.setattr(self_check, "failure", failure)
    backends.failed_self_check.cache_clear()
    yield state
    backends.failed_self_check.cache_clear()


def test_cuda_comes_first_and_is_checked_once_for_each_device(machine):
    assert [backends.choose(torch.device("cuda", index)).NAME for index in (0, 0, 1)] == ["cuda"] * 3
    assert machine.checked == [("cuda", 0), ("cuda", 1)]


def test_triton_serves_where_cuda_is_missing(machine):
    machine.backends["cuda"].missing = lambda: "not built"
    assert backends.choose(GPU).NAME == "triton"
    assert machine.checked == [("triton", 0)]


def test_a_capture_postpones_the_check_and_a_failure_is_named(machine):
    machine.capturing, machine.failures["cuda"] = True, "it is wrong"
    assert (backends.choose(GPU).NAME, machine.checked) == ("cuda", [])
    machine.capturing = False
    with pytest.warns(UserWarning, match="the cuda backend failed its self-check on cuda:0: it is wrong"):
        assert backends.choose(GPU).NAME == "triton"
    machine.capturing = True
    assert backends.choose(GPU).NAME == "triton"


def test_the_reference_serves_if_both_fail(machine):
    machine.failures = {"cuda": "wrong", "triton": "wrong"}
    with pytest.warns(UserWarning, match="self-check") as caught:
        assert backends.choose(GPU).NAME == "reference"
    assert [str(warning.message).split()[1] for warning in caught] == ["cuda", "triton", "runs"]
