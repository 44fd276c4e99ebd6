"""The machine code that the convolution's kernels compile to."""

import pytest

pytest.importorskip("triton.language")

# By capability: a program's shared memory on the smallest device of that family, and its tensor-core instruction.
SHARED_BYTES = {"80": 99 * 1024, "90": 227 * 1024, "100": 99 * 1024}
TENSOR_CORES = {"80": "mma.sync", "90": "wgmma.mma_async", "100": "tcgen05.mma"}


@pytest.fixture(scope="module")
def reports(compile_with):
    return compile_with("triton_conv_compile.py", SHARED_BYTES)[0]


@pytest.fixture(params=SHARED_BYTES, ids="sm_{}".format)
def capability(request):
    return request.param


def test_every_kernel_fits_without_spilling(reports, capability):
    names = {kernel["name"] for kernel in reports[capability].values()}
    assert names == {f"{job}_kernel" for job in ("conv", "input_gradient", "weight_gradient", "pack")}
    for name, kernel in reports[capability].items():
        assert kernel["spilled"] == 0, name
        assert kernel["shared"] <= SHARED_BYTES[capability], name
        assert kernel["threads"] * kernel["registers"] <= 65536, name


def test_maps_move_128_bits_at_a_time_and_ahead_of_the_product(reports, capability):
    for name, kernel in reports[capability].items():
        if name == "pack":  # which gathers single values, so that the convolution need not
            assert set(kernel["stores"]) == {128}
        elif "odd" not in name:
            assert set(kernel["stores"]) == {128}, name
            assert 128 in kernel["loads"], name
            assert min(kernel["loads"]) >= 32, name  # mask words and vectors; no half-precision value alone
            assert kernel["pipelined"], name


def test_products_run_on_tensor_cores_unless_they_must_be_exact(reports, capability):
    for name, kernel in reports[capability].items():
        without = name in ("ieee", "pack")
        assert kernel["tensor_cores"] == ([] if without else [TENSOR_CORES[capability]]), name
        assert kernel["tf32"] == ("tf32" in name), name


def test_a_wgmma_stays_in_flight_only_if_it_reads_no_registers(reports):
    """The next step would overwrite them. Whether it does is up to ptxas, so the PTX must not leave it the choice."""
    found = {name: kernel["wgmmas"] for name, kernel in reports["90"].items() if kernel["tensor_cores"]}
    as_loaded = ("kept-bf16", "input-bf16")
    assert found == {
        name: [["shared", "in flight"] if name in as_loaded else ["registers", "awaited"]] for name in found
    }


def test_a_new_rate_or_batch_compiles_nothing(reports, capability):
    assert [name for name, kernel in reports[capability].items() if not kernel["reused"]] == []
