"""What a plan launches on a GPU, counted on fake CUDA tensors, and the machine code of its kernels."""

import json
import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
from torch import nn

pytest.importorskip("triton.language")

from fake_gpu import preact18, replay_of, resnet50

import structdrop_fast as sd
from structdrop_fast._kernels.pins import ROUTES

COPIES = ["copy_", "fill_", "_foreach_copy_", "_foreach_copy_"]  # the input, the seed, the measures and their counts
REDUCTION = {"zeros", "moments_kernel", "measures_kernel"}


def names(launches):
    return [launch.name for launch in launches]


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("kind", ["channel", "block", "layer"])
def test_a_replay_of_preact_resnet18(kind, route):
    inside, outside = replay_of(lambda: preact18(kind), (256, 3, 32, 32), route)
    assert len(inside) <= 45
    assert (names(inside).count("fold_kernel"), set(names(inside[-3:])), names(outside)) == (1, REDUCTION, COPIES)


@pytest.mark.parametrize("route", ROUTES)
def test_a_replay_of_resnet50(route):
    pytest.importorskip("torchvision")
    inside, outside = replay_of(resnet50, (8, 3, 224, 224), route)
    assert len(inside) <= 125
    assert names(outside) == COPIES


@pytest.mark.parametrize(("make", "first", "convs"), [(preact18, 3, 2), (resnet50, 5, 3)])
def test_a_block_on_cudnn_passes_over_memory_twice_for_each_convolution_and_twice_for_its_sum(make, first, convs):
    """That is six times for two convolutions. Each network's second block starts at its convolution `first`."""
    inside = replay_of(make, (8, 3, 64, 64), "unfused").inside
    start = [at for at, launch in enumerate(inside) if launch.name == "convolution"][first]
    block = inside[start : start + 2 * convs]
    assert names(block) == ["convolution", "chain_kernel"] * convs
    passes = sum(x.dim() == 4 and x.is_floating_point() and len(x) > 1 for one in block[1::2] for x in one.tensors)
    assert passes == 2 * convs + 2


@pytest.mark.parametrize(
    ("dims", "norm", "activation"),
    [(2, lambda: nn.GroupNorm(8, 32), nn.SiLU), (3, lambda: nn.InstanceNorm3d(32), nn.PReLU)],
)
@pytest.mark.parametrize("examples", [1, 2])
def test_pytorch_launches_no_norm_and_no_activation(dims, norm, activation, examples):
    def make():
        units = [
            [getattr(nn, f"Conv{dims}d")(32, 32, 3, padding=1), norm(), activation(), sd.Dropout(0.1)] for _ in range(3)
        ]
        return nn.Sequential(*[layer for unit in units for layer in unit])

    inside = names(replay_of(make, (examples, 32, *[32] * dims), "unfused").inside)
    sampled = inside[inside.index("convolution", 1) : inside.index("moments_kernel")]
    # One launch clears the counters of all the norms' sums, and one the reduction's sums.
    assert Counter(sampled) == {"convolution": 2, "group_norm_kernel": 2, "chain_kernel": 2, "zeros": 2}, inside


# By capability: a program's shared memory on the smallest device of that family, and its tensor-core instruction.
SHARED_BYTES = {"80": 99 * 1024, "90": 227 * 1024, "100": 99 * 1024}
TENSOR_CORES = {"80": "mma.sync", "90": "wgmma.mma_async", "100": "tcgen05.mma"}
PRODUCTS = ("3x3", "3x3-strided", "1x1-persistent")


@pytest.fixture(scope="module")
def kernels(tmp_path_factory):
    paths = [str(Path(sd.__file__).parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])]
    cache = str(tmp_path_factory.mktemp("triton_cache"))
    environment = os.environ | {
        "TRITON_INTERPRET": "0",
        "TRITON_CACHE_DIR": cache,
        "PYTHONPATH": os.pathsep.join(paths),
    }
    command = [sys.executable, str(Path(__file__).with_name("triton_plan_compile.py")), *SHARED_BYTES]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return {(found["capability"], found["variant"]): found for found in map(json.loads, result.stdout.splitlines())}


def test_compiled_kernels_fit_without_spilling(kernels):
    assert len({kernel["name"] for kernel in kernels.values()}) == 10
    for (capability, name), kernel in kernels.items():
        assert kernel["spilled"] == 0, (capability, name)
        assert kernel["shared"] <= SHARED_BYTES[capability], (capability, name)
        if "conv" in kernel["name"] or "chain" in kernel["name"]:
            assert kernel["stores"] == [128], (capability, name)


@pytest.mark.parametrize("capability", SHARED_BYTES)
def test_compiled_products_use_tensor_cores_and_tma(kernels, capability):
    for name in PRODUCTS:
        assert kernels[capability, name]["tensor_cores"] == [TENSOR_CORES[capability]], name
        assert kernels[capability, name]["tma"] == (capability != "80" and name != "3x3-strided"), name


def test_compiled_loops_of_3x3_convolutions_are_short(kernels):
    for name in ("3x3", "3x3-strided"):
        instructions, wgmmas = kernels["90", name]["loop"]
        assert wgmmas >= 4
        assert instructions * 4 / wgmmas <= 160, name


def test_no_compiled_wgmma_in_flight_reads_registers(kernels):
    for name in PRODUCTS:
        assert {source for source, _ in kernels["90", name]["wgmmas"]} == {"shared"}, name
    assert kernels["90", "first"]["wgmmas"] == [["registers", "awaited"]]
