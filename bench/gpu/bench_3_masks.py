"""The kernels of single layers."""

import functools
from collections.abc import Callable
from typing import Any

import pytest
import torch

import structdrop_fast as sd
from structdrop_fast._ir.cores import Conv, TensorType, Window
from structdrop_fast._ir.ops import FusedOp, Input, Pipeline
from structdrop_fast._ir.steps import Activate, Drop, Store
from structdrop_fast._kernels import select, unfused
from structdrop_fast._kernels.gpu.triton.conv import kept_plan
from structdrop_fast._keys import Draw, Mask, MaskSpec

from ..layers import OUR_LAYERS, PEER_LAYERS
from ..race import Call, Race
from ..report import OURS
from .common import BACKENDS, CALLS, DEVICE, DRY, SAMPLES, Timed, launches, maps, needs_device, on_device

pytestmark = needs_device

TINY = [(2, 8, 4, 4)]
SHAPES = TINY if DRY else [(8192, 64, 32, 32), (256, 64, 32, 32)]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("kind", OUR_LAYERS)
def test_mask(timed: Timed, kind: str, backend: str) -> None:
    """A copy's time over ours is our share of its bandwidth."""
    x, layer = maps(*SHAPES[0]), OUR_LAYERS[kind]()
    with sd.use_backend(backend):
        launch = select.bind_mask(TensorType.of(x), Mask.of(layer._spec(), layer.p, x.shape))
    ours = functools.partial(launch, x, torch.empty_like(x), Draw.of(None, 0, DEVICE).state)
    timed(on_device(f"{kind} mask, {backend}, {x.nbytes / 2**20:.4g} MiB", {OURS: ours, "copy": x.clone}, ("copy",)))


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_drop_block_forward_and_backward(timed: Timed, shape: tuple[int, ...]) -> None:
    x, gradient, (library, theirs) = maps(*shape).requires_grad_(), maps(*shape), PEER_LAYERS["block"]

    def step(make: Callable[[], Any]) -> Call:
        layer = functools.cache(make)
        return lambda: len(torch.autograd.grad(layer()(x), x, gradient))  # a race keeps results, and these are large

    def compiled() -> Any:
        return torch.compile(theirs(), backend="eager" if DRY else "inductor", fullgraph=True, dynamic=False)

    makers = {OURS: OUR_LAYERS["block"], library: theirs, f"{library}, compiled": compiled}
    job = f"DropBlock forward and backward, {x.nbytes / 2**20:.4g} MiB"
    timed(Race(job, {name: step(make) for name, make in makers.items()}, device=DEVICE.type, calls=CALLS))


@pytest.mark.parametrize("p", [0.5] if DRY else [0.1, 0.25, 0.5])
@pytest.mark.parametrize("shape", TINY if DRY else [(256, 128, 16, 16), (256, 512, 4, 4)], ids=str)
def test_skipping_channels(timed: Timed, shape: tuple[int, ...], p: float) -> None:
    """A 3x3 convolution under shared channel masks that skips dropped channels, whether or not the count says to."""
    (examples, channels, *size), half, target = shape, torch.bfloat16, select.load("triton")
    prologue = Activate("relu"), Drop(Mask.of(MaskSpec("channel", 2), p, shape, SAMPLES, shared=True))
    conv = Conv(TensorType.of(maps(channels, channels, 3, 3)), Window.of([3], [1], [1], [1], (*size,)))
    op = FusedOp((Input(channels, half),), (*size,), examples, DEVICE, prologue, conv, (Store(half),), SAMPLES)
    fused = target.plan(pipeline := Pipeline.of(op))
    schedules = {OURS: fused._replace(details=True), "fused, all channels": fused._replace(details=False)}
    runs, _ = launches(pipeline, schedules | {"unfused": unfused.plan(target, pipeline, "")})
    race = on_device(f"skipping channels at p={p}, {SAMPLES} samples of {'x'.join(map(str, shape))}", runs)
    race.row.notes.append(f"the count says to {'skip' if kept_plan.pays(op) else 'compute'} them")
    timed(race)
