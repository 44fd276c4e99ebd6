"""Every narrow format on every build: in the processor's instructions where it has them, and else in portable ones."""

import pytest
import torch
from format_cases import NARROW, check_format, exact_result, narrow_call, rms, run_by
from support import assert_same

from structdrop_fast._kernels.cpu import TARGET, algorithms, library
from structdrop_fast._kernels.cpu.layer import Kind

formats = pytest.mark.parametrize("name", NARROW)


@formats
def test_random_convolutions(instruction_set, name):
    for seed in range(40):
        check_format(name, seed)


@formats
def test_every_build_gives_the_same_integers(name):
    """With the largest values everywhere, pairs of products would saturate 16 bits, and long sums overflow 32."""
    x = torch.tensor([1.0, -1.0]).view(2, 1, 1).repeat(1, 5, 8192)
    call, results = narrow_call(name, x, torch.tensor([1.0, -1.0]).repeat(8).view(16, 1, 1).repeat(1, 8192, 1)), []
    for build in library.usable():
        with library.using(library.path_of(build)):
            results.append(run_by(Kind.DIRECT, call))
        assert_same(results[-1], results[0])
    torch.testing.assert_close(results[0].double(), exact_result(call), rtol=1e-3, atol=0)


def test_the_native_dots_pass_their_check(instruction_set):
    """One that disagreed with its portable form would have no cost."""
    if instruction_set != "baseline":
        assert 0 < algorithms.format_cost("int7") < algorithms.format_cost("int16") < 1


@pytest.mark.parametrize(("name", "kind"), [*[(name, Kind.DIRECT) for name in NARROW], ("int16", Kind.WINOGRAD)])
@pytest.mark.parametrize("value", [torch.nan, torch.inf, 1e30])
@pytest.mark.parametrize("where", ["input", "weight"])
def test_what_a_format_cannot_hold_takes_float32(name, kind, value, where):
    x, weight = torch.randn(2, 9, 9, 16), torch.randn(16, 16, 3, 3) / 12
    (x[0, 4, 4] if where == "input" else weight[3, :, 1, 1])[5] = value
    call = narrow_call(name, x, weight)
    actual, exact = run_by(kind, call), exact_result(call)
    tame = exact.abs() < 1e3
    assert_same(actual[0].isnan(), exact[0].isnan())
    assert_same(actual[0].isinf(), exact[0].isinf())
    assert rms((actual - exact)[0][tame[0]]) < 0.03


@formats
def test_an_outlier_does_not_flatten_its_neighbours(name):
    x, weight = torch.randn(2, 12, 12, 16), torch.randn(16, 16, 3, 3) / 12
    x[0, 0, 0] = 1e5
    call = narrow_call(name, x, weight)
    assert rms((run_by(Kind.DIRECT, call) - exact_result(call))[:, 1:, 1:]) < 0.03


@formats
def test_channels_that_fill_no_word_are_refused(name):
    call = narrow_call(name, torch.randn(2, 5, 6), torch.randn(8, 6, 1))
    assert "channels in fours" in TARGET.rejects(call.op)


def test_costs_favour_a_narrow_format_only_where_products_take_the_time(instruction_set, monkeypatch):
    monkeypatch.setattr(algorithms, "format_cost", lambda name: {"exact": 1, "int8": 0.3}.get(name, 0))
    wide, thin = (narrow_call("exact", torch.randn(2, 200, n), torch.randn(n, n, 1)).op for n in (512, 4))
    assert TARGET.costs(wide)["int8"] < 0.7 * TARGET.costs(wide)["exact"]
    assert TARGET.costs(thin)["int8"] > TARGET.costs(thin)["exact"]
