"""Each kernel of a plan alone."""

import functools
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from structdrop_fast._compiler.functions import fold_norms
from structdrop_fast._ir.cores import Conv, TensorType, Window
from structdrop_fast._ir.ops import FusedOp, Input, Pipeline
from structdrop_fast._ir.steps import Activate, Add, Drop, Multiply, Normalise, Operand, Step, Store
from structdrop_fast._kernels import select, unfused
from structdrop_fast._keys import Draw, Mask, MaskSpec
from structdrop_fast.mc._reduce import moments

from ..report import OURS
from .common import BACKENDS, DEVICE, DRY, SAMPLES, Timed, launches, maps, needs_device, on_device

pytestmark = needs_device

HALF, VECTOR = torch.bfloat16, Operand(torch.float32)
SPECS = {"channel": MaskSpec("channel", 2), "element": MaskSpec("element"), "block": MaskSpec("block", 2, 3)}
CONVS = {  # one sample's input, output channels, taps, stride and groups
    "3x3": ((64, 128, 16, 16), 128, 3, 1, 1),
    "3x3, narrow": ((64, 64, 32, 32), 64, 3, 1, 1),
    "3x3, one image": ((1, 256, 8, 8), 256, 3, 1, 1),
    "3x3, stride 2": ((64, 128, 16, 16), 256, 3, 2, 1),
    "3x3, InstanceNorm": ((2, 32, 128, 128), 32, 3, 1, 1),
    "1x1": ((8, 64, 56, 56), 256, 1, 1, 1),
    "depthwise 3x3": ((8, 144, 56, 56), 144, 3, 1, 144),
    "depthwise 7x7": ((8, 96, 56, 56), 96, 7, 1, 96),
}


def pointwise(shape: tuple[int, ...], *steps: Step) -> FusedOp:
    return FusedOp((Input(shape[1], HALF),), shape[2:], shape[0], DEVICE, (), None, (*steps, Store(HALF)), SAMPLES)


def block_end(shape: tuple[int, ...], kind: str) -> FusedOp:
    """The end of a pre-activation block: the sum, and the next block's norm, ReLU and mask."""
    steps = Add(Operand(HALF, True, True, True)), Store(HALF), Multiply(VECTOR), Add(VECTOR), Activate("relu")
    return pointwise(shape, *steps, Drop(Mask.of(SPECS[kind], 0.1, shape, SAMPLES)))


@pytest.mark.parametrize("name", ["1x1"] if DRY else CONVS)
def test_convolution(timed: Timed, name: str) -> None:
    (rows, inputs, side, _), outputs, taps, stride, groups = ((1, 8, 3, 3), 8, 1, 1, 1) if DRY else CONVS[name]
    shape, target = (rows, outputs, *[-(-side // stride)] * 2), select.load("triton")
    window = Window.of([taps], [stride], [1], [taps // 2], shape[2:])
    conv = Conv(TensorType.of(maps(outputs, inputs // groups, taps, taps)), window, groups)
    after = pointwise(shape, Normalise(outputs, 1e-5)) if "Norm" in name else block_end(shape, "channel")
    pipeline = Pipeline.of(replace(after, inputs=(Input(inputs, HALF),), size=(side, side), core=conv))
    both = {OURS: target.plan(pipeline), "cuDNN and our steps": unfused.plan(target, pipeline, "")}
    runs, (x, weight, *_) = launches(pipeline, both)
    x = x.view(-1, side, side, inputs).movedim(-1, 1)
    alone = {"cuDNN alone": lambda: F.conv2d(x, weight, None, stride, taps // 2, 1, groups)}
    timed(on_device(f"convolution and steps, {name}", runs | alone, (*alone,)))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("kind", SPECS)
def test_pointwise(timed: Timed, kind: str, backend: str) -> None:
    """Two copies move as many bytes, so their time over ours is our share of the bandwidth."""
    pipeline = Pipeline.of(block_end((1, 8, 4, 4) if DRY else (64, 64, 32, 32), kind))
    runs, (x, residual, *_) = launches(pipeline, {OURS: select.load(backend).plan(pipeline)})
    copies = {"two copies": lambda: (x.clone(), residual.clone())}
    timed(on_device(f"steps, {kind} mask, {backend}", runs | copies, (*copies,)))


@pytest.mark.parametrize("groups", [8, None], ids=["GroupNorm", "LayerNorm"])
def test_norm(timed: Timed, groups: int | None) -> None:
    shape = (1, 8, 4, 4) if DRY else (8, 128, 56, 56)
    pipeline = Pipeline.of(pointwise(shape, Normalise(groups, 1e-5), Activate("silu")))
    runs, (x,) = launches(pipeline, {OURS: select.load("triton").plan(pipeline)})
    norm = (lambda: F.group_norm(x.mT, groups)) if groups else (lambda: F.layer_norm(x, shape[1:2]))
    runs |= {"PyTorch": lambda: F.silu(norm()), "copy": x.clone}
    timed(on_device(f"{'GroupNorm' if groups else 'LayerNorm'} and SiLU", runs, ("copy",)))


def test_fold(timed: Timed) -> None:
    from structdrop_fast._kernels.gpu.triton.pointwise.norms import fold

    sizes = [256] * (2 if DRY else 53)
    arguments = [torch.rand(n, device=DEVICE) for n in sizes * 4], torch.rand(sum(sizes), device=DEVICE), sizes
    timed(
        on_device(
            f"folding {len(sizes)} norms", {OURS: lambda: fold(*arguments), "PyTorch": lambda: fold_norms(*arguments)}
        )
    )


def test_words(timed: Timed) -> None:
    from structdrop_fast._kernels.gpu.triton.mask.words import dropped_words, prepare_maps

    masks = [
        Mask.of(SPECS["channel"], 0.1, (2 if DRY else 256, 256, 8, 8), SAMPLES, n) for n in range(2 if DRY else 16)
    ]
    state, draw = Draw.of(None, 0, DEVICE).state, prepare_maps(masks, DEVICE)
    contenders = {
        OURS: lambda: draw(state),
        "a launch for each": lambda: [dropped_words(mask, state) for mask in masks],
    }
    timed(on_device(f"drawing {len(masks)} channel masks", contenders))


def test_measures(timed: Timed) -> None:
    sums = moments.Sums.zeros((2, 10, 1) if DRY else (256, 1000, 1), "softmax", DEVICE)
    out = [sums.mean.float(), sums.mean.float(), *[sums.mean[:, :1].float() for _ in range(3)]]
    both = {OURS: moments.write_fused, "PyTorch": moments.write_in_blocks}
    runs = {who: functools.partial(write, out, sums, SAMPLES, "softmax", len(sums.mean)) for who, write in both.items()}
    timed(on_device("measures from sums", runs))
