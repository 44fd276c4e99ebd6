"""Why the CUDA backend says that it is missing, and which backend CUDA tensors get."""

import functools
from types import SimpleNamespace

import pytest
import torch

from structdrop_fast import use_backend
from structdrop_fast._kernels import select, self_check
from structdrop_fast._kernels.gpu.cuda import library, target
from structdrop_fast._kernels.gpu.cuda.library import Versions
from structdrop_fast._kernels.gpu.cuda.target import TARGET as CUDA
from structdrop_fast._kernels.target import Reference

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
    monkeypatch.setattr(library, "PATH", tmp_path)
    monkeypatch.setattr(library, "versions", lambda: Versions((13, 1), driver, ((8, 0), (9, 0))))
    monkeypatch.setattr(torch.version, "cuda", "12.8")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: bool(devices))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(devices))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: devices[index])
    if reason is None:
        assert CUDA.missing() is None
        runs = [target._runs_on.__wrapped__(torch.device("cuda", index)) for index in range(len(devices))]
        assert runs == [device >= (8, 0) for device in devices]
    else:
        assert reason in CUDA.missing()
    assert not CUDA.runs_on(CPU)


def test_an_absent_or_broken_library_is_named(monkeypatch, tmp_path):
    monkeypatch.setattr(library, "PATH", tmp_path / "library.so")
    with pytest.raises(RuntimeError, match=r"cuda backend is not available: .* not built"), use_backend("cuda"):
        pass
    library.PATH.write_text("not a library")
    assert "do not load" in CUDA.missing()


def backend_with(name="stand-in", **changes):
    backend = Reference()
    vars(backend).update(name=name, rejects=lambda op: None, **changes)
    return backend


def raising(error):
    def launcher(*arguments):
        raise error

    return launcher


@pytest.mark.parametrize(
    ("changes", "failure"),
    [
        ({"bind_mask": lambda op: lambda x, out, *_: out.zero_()}, "block dropout in torch.bfloat16 differs"),
        ({"bind_mask": raising(RuntimeError("no\nkernel image"))}, "RuntimeError: no kernel image"),
        (
            {"bind": lambda schedule: lambda *given: [y + 1 for y in Reference().bind(schedule)(*given)]},
            "Mismatch|Greatest",
        ),
    ],
)
def test_the_self_check_finds_a_wrong_backend(monkeypatch, changes, failure):
    with pytest.raises((ValueError, RuntimeError, AssertionError)):
        self_check.failure(backend_with(**changes), CPU)
    monkeypatch.delenv("STRUCTDROP_STRICT")
    with pytest.warns(UserWarning, match=f"stand-in backend failed its self-check on cpu: .*({failure})"):
        assert "failed" in self_check.failure(backend_with(**changes), CPU)


def test_running_out_of_memory_is_not_held_against_a_backend(monkeypatch):
    monkeypatch.delenv("STRUCTDROP_STRICT")
    with pytest.raises(torch.OutOfMemoryError):
        self_check.failure(backend_with(bind_mask=raising(torch.OutOfMemoryError())), CPU)


def test_the_self_check_passes_in_any_mode_and_leaves_the_generator_alone():
    before = torch.get_rng_state()
    with torch.inference_mode(), torch.autocast("cpu"), torch.device("meta"):
        assert self_check.failure.__wrapped__(select.load("cpu"), CPU) is None
    assert torch.equal(torch.get_rng_state(), before)


@pytest.fixture
def machine(monkeypatch):
    """Two GPU backends whose self-checks are recorded, and fail as `failures` says."""
    modules = {"cuda": backend_with("cuda"), "triton": backend_with("triton"), "reference": Reference()}
    state = SimpleNamespace(backends=modules, checked=[], failures={}, capturing=False)

    @functools.cache
    def failure(backend, device):
        state.checked.append((backend.name, device.index))
        return state.failures.get(backend.name)

    monkeypatch.setattr(select, "load", modules.get)
    monkeypatch.setattr(select, "_fastest", {})
    monkeypatch.setattr(select, "capturing", lambda device: state.capturing)
    monkeypatch.setattr(self_check, "failure", failure)
    return state


def test_cuda_comes_first_and_is_checked_once_for_each_device(machine):
    assert [select.target_of(torch.device("cuda", index)).name for index in (0, 0, 1)] == ["cuda"] * 3
    assert machine.checked == [("cuda", 0), ("cuda", 1)]


def test_triton_serves_where_cuda_is_missing(machine):
    machine.backends["cuda"].missing = lambda: "not built"
    assert select.target_of(GPU).name == "triton"
    assert machine.checked == [("triton", 0)]


def test_a_capture_postpones_the_check(machine):
    machine.capturing, machine.failures["cuda"] = True, "it is wrong"
    assert (select.target_of(GPU).name, machine.checked) == ("cuda", [])
    machine.capturing = False
    assert select.target_of(GPU).name == "triton"
    machine.capturing = True
    assert select.target_of(GPU).name == "triton"


def test_the_reference_serves_if_both_fail(machine):
    machine.failures = {"cuda": "wrong", "triton": "wrong"}
    with pytest.warns(UserWarning, match="slow reference for cuda tensors: wrong; wrong"):
        assert select.target_of(GPU).name == "reference"
