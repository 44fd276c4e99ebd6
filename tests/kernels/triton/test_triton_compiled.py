"""The machine code that the Triton kernels compile to. The interpreter accepts code that the compiler does not."""

import pytest

pytest.importorskip("triton.language")

CAPABILITIES = ["80", "90", "100"]
SHARED_BYTES = 48 * 1024  # what every device gives a program without being asked for more


@pytest.fixture(scope="module")
def reports(compile_with):
    return compile_with("triton_compile.py", CAPABILITIES)[0]


@pytest.fixture(params=CAPABILITIES, ids="sm_{}".format)
def variants(request, reports):
    return reports[request.param]


def kernels_of(variants):
    return [(name, kernel) for name, variant in variants.items() for kernel in variant["kernels"]]


def test_every_kernel_fits_without_spilling(variants):
    kernels = kernels_of(variants)
    assert {kernel["name"] for _, kernel in kernels} == {"drop_kernel", "draw_kernel", "spread_kernel", "count_kernel"}
    for name, kernel in kernels:
        assert kernel["spilled"] == 0, name
        assert kernel["shared"] <= SHARED_BYTES, name
        assert 2 * kernel["threads"] * kernel["registers"] <= 65536, name


def test_values_move_128_bits_at_a_time(variants):
    for name, variant in variants.items():
        kernel = variant["kernels"][-1]
        assert set(kernel["stores"]) == ({64} if name == "element-odd" else {128}), name
        if name != "element-odd":
            assert kernel["loads"].count(128) >= len(kernel["stores"]), name
            assert min(kernel["loads"]) >= 32, name


def test_no_two_threads_draw_the_same_word(variants):
    for name, variant in variants.items():
        first = variant["kernels"][0]
        drawn = first["words_per_thread"] * first["threads"]
        if name == "stratified":  # its code has three calls for a word, which share some products
            assert 2 * first["window"] < drawn <= 3 * first["window"]
        else:
            assert drawn == first["window"], name


def test_a_new_rate_site_or_batch_compiles_nothing(variants):
    assert [name for name, variant in variants.items() if not variant["reused"]] == []
