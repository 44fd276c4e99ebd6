"""The fused reduction against torch's, and the machine code that it compiles to."""

import contextlib
import math
from unittest import mock

import pytest
import torch
from support import DTYPES
from triton_cases import DEVICE, SENTINEL, guarded, needs_backend

import structdrop_fast as sd
from structdrop_fast._kernels.gpu.triton.moments.moment_kernels import moments_kernel
from structdrop_fast.mc._reduce import moments as _moments

LINKS = ["softmax", "sigmoid", "identity"]
CAPABILITIES = ["80", "90", "100"]

# The interpreter computes with NumPy, which warns of infinities and NaN.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@contextlib.contextmanager
def launches():
    calls = []
    with mock.patch.object(moments_kernel, "pre_run_hooks", [lambda *args, **options: calls.append(1)]):
        yield calls


def check(logits, link, view=lambda x: x):
    """Reduce `view(logits)` in two chunks, between guard bands."""
    source, logits = view(logits.to(DEVICE, copy=True)), view(logits)
    expected = _moments.Sums.zeros(logits.shape[1:], link, logits.device)
    _moments.add_samples(expected, 0, logits.double(), link)
    parts = [None if x is None else guarded(x.shape, x.dtype, False) for x in expected]
    actual = _moments.Sums(*[part and part[0].zero_() for part in parts])
    with launches() as calls:
        _moments.add_fused(actual, 0, source[:2], link)
        _moments.add_fused(actual, 2, source[2:], link)
    assert len(calls) == 2
    # Sums of up to five probabilities or entropies, each a few roundings off in the type that the link computes in.
    real = torch.float64 if link == "identity" else torch.promote_types(logits.dtype, torch.float32)
    error = 16 * torch.finfo(real).eps
    torch.testing.assert_close(actual, expected, rtol=error, atol=error, equal_nan=True, check_device=False)
    assert all((band == SENTINEL).all() for part in parts if part for band in part[1])
    torch.testing.assert_close(source.cpu(), logits, rtol=0, atol=0, equal_nan=True)


@needs_backend
@pytest.mark.parametrize("link", [*LINKS, "categorical"])
@pytest.mark.parametrize(("shape", "count"), [((3, 131, 1), 4), ((2, 3, 70), 4), ((3, 2, 1), 1)])
def test_the_measures(link, shape, count):
    logits = 30 * torch.randn(count, *shape, dtype=torch.float64)
    logits[0, 1, 1] = math.nan
    reduction = _moments.Moments(logits.float().to(DEVICE), link)
    with sd.use_backend("reference"):
        reduction.add((logits.softmax(2) if link == "categorical" else logits).to(DEVICE))
        expected = reduction.result()
    with sd.use_backend("triton"), mock.patch.object(_moments, "write_in_blocks", None):
        torch.testing.assert_close(vars(reduction.result()), vars(expected), rtol=2e-7, atol=1e-12, equal_nan=True)


@needs_backend
@pytest.mark.parametrize("link", LINKS)
@pytest.mark.parametrize("dtype", DTYPES)
def test_dtypes(link, dtype):
    check((3 * torch.randn(5, 2, 5, 37)).to(dtype), link)


@needs_backend
@pytest.mark.parametrize("link", LINKS)
@pytest.mark.parametrize("shape", [(1, 2, 1), (151, 3, 1), (3, 129, 1), (1, 1024, 2), (2, 1025, 1), (1, 2100, 2)])
def test_any_number_of_classes(link, shape):
    check(3 * torch.randn(3, *shape), link)


@needs_backend
@pytest.mark.parametrize("link", LINKS)
@pytest.mark.parametrize(
    "view",
    [lambda x: x.mT, lambda x: x[:, 1:, 1:, ::2], lambda x: x[:1].expand_as(x), lambda x: x.transpose(0, 1)],
    ids=["channels-last", "sliced", "expanded", "samples-inside"],
)
def test_strides(link, view):
    check(torch.randn(4, 3, 9, 7), link, view)


@needs_backend
@pytest.mark.parametrize("link", ["softmax", "sigmoid"])
@pytest.mark.parametrize("classes", [5, 1030])
def test_extreme_logits(link, classes):
    logits = torch.randn(3, 5, classes, 1)
    logits[:, 0, :-2] = -math.inf
    logits[:, 1] *= 1e4
    logits[1, 2, 1] = math.nan
    logits[2, 3, 1] = math.inf
    check(logits, link)


@needs_backend
def test_regression_far_from_zero_loses_no_precision():
    check(1e6 + torch.randint(8, (4, 3, 2, 5)).float() / 8, "identity")


@needs_backend
@pytest.mark.parametrize("task", ["classification", "segmentation", "multilabel", "regression"])
def test_monte_carlo_runs_the_kernel(task):
    mc = sd.MonteCarlo(sd.Dropout(), 5, seed=0, task=task, chunk_size=2, cuda_graphs=False)
    x = torch.randn((2, 3) if task == "classification" else (2, 3, 2, 4, 3), device=DEVICE)
    with sd.use_backend("reference"), launches() as calls:
        expected = mc(x)
    assert not calls
    with sd.use_backend("triton"), launches() as calls:
        torch.testing.assert_close(vars(mc(x)), vars(expected))
        assert mc(x[:0]).mean.shape == x[:0].shape
    assert len(calls) == 3


@needs_backend
def test_the_self_check_tells_a_right_kernel_from_a_wrong_one(monkeypatch):
    assert _moments._kernel_works.__wrapped__(DEVICE)
    monkeypatch.setattr(_moments, "add_fused", lambda sums, *_: sums.mean.add_(1))
    monkeypatch.delenv("STRUCTDROP_STRICT")
    with pytest.warns(UserWarning, match="reduction failed its self-check"):
        assert not _moments._kernel_works.__wrapped__(DEVICE)


def test_a_gpu_takes_the_kernel_unless_told_otherwise(monkeypatch):
    gpu, works = torch.device("cuda", 0), [False, True]
    monkeypatch.setattr("structdrop_fast._kernels.gpu.triton.target.TARGET.missing", lambda: None)
    monkeypatch.setattr(_moments, "_kernel_works", lambda device: works.pop())
    assert [_moments._fuses(gpu), _moments._fuses(gpu), _moments._fuses(torch.device("cpu"))] == [True, False, False]
    with sd.use_backend("reference"):
        assert not _moments._fuses(gpu)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")
def test_the_reduction_never_waits_for_the_device():
    chunk = torch.randn(3, 2, 5, 37, device="cuda")
    moments = _moments.Moments(chunk, "softmax")
    moments.add(chunk)
    torch.cuda.set_sync_debug_mode("error")
    try:
        with launches() as calls:
            moments.add(chunk)
        moments.result()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert len(calls) == 1


@pytest.fixture(scope="module")
def reports(compile_with):
    return compile_with("triton_moments_compile.py", CAPABILITIES)[0]


@pytest.mark.parametrize("capability", CAPABILITIES, ids="sm_{}".format)
def test_it_compiles_once_and_without_spills(reports, capability):
    assert len(reports[capability]) == 5
    for name, kernel in reports[capability].items():
        assert kernel["spilled"] == 0, name
        assert kernel["shared"] <= 48 * 1024, name
        assert 2 * kernel["threads"] * kernel["registers"] <= 65536, name
        assert kernel["reused"], name
