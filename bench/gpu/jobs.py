"""What is timed on a GPU, in bfloat16 and channels-last.

Calling a job compiles all that it needs, beside other processes. It returns its timing, which needs the GPU to itself.
"""

import contextlib
import dataclasses
import functools
import gc
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import structdrop_fast as sd
from structdrop_fast._kernels import (
    Activation,
    Conv,
    ConvGeometry,
    Drop,
    Norm,
    Operands,
    Prologue,
    TensorType,
    Workspace,
    backends,
    dispatch,
    pins,
)
from structdrop_fast._kernels.triton.conv import kept_plan
from structdrop_fast._keys import Draw, Mask, MaskSpec
from structdrop_fast.study.training._baseline import plain_copy

from .. import checks, peers
from ..layers import OUR_LAYERS, PEER_LAYERS
from ..networks import settled
from ..race import Call, Race
from ..report import OURS, Row

Timing = Callable[[], Iterator[Row]]


class Setup(NamedTuple):
    device: str
    backends: tuple[str, ...]  # the preferred one first
    maps: tuple[tuple[int, ...], ...]  # the shapes that masks are timed on, the largest first
    samples: int
    warm_ups: int
    rounds: int
    calls: int  # in one measurement of a short job, so that the first launch's latency does not count
    compiler: str

    @property
    def dry(self) -> bool:
        return self.device == "cpu"


GPU = Setup("cuda", ("cuda", "triton"), ((8192, 64, 32, 32), (256, 64, 32, 32)), 30, 3, 11, 10, "inductor")
DRY_RUN = Setup("cpu", ("triton",), ((2, 8, 4, 4),), 4, 1, 1, 1, "eager")


def masks(setup: Setup) -> Timing:
    """Each mask kernel, alone and after BatchNorm and ReLU. A copy's time over ours is our share of its bandwidth."""
    x = _maps(setup.maps[0], setup)
    norm = [torch.rand(x.shape[1], device=x.device) for _ in range(2)]

    def describe(x: TensorType, layer: Any) -> Drop:
        return Drop(x, Prologue(Norm.BATCH, Activation.RELU, Mask.of(layer._spec(), layer.p, x.shape)))

    def masked(backend: str, layer: Any, fused: bool) -> None:
        with sd.use_backend(backend):
            if fused:
                launch = dispatch.cached(describe, TensorType.of(x), layer)
                launch(x, torch.empty_like(x), Draw.of(None, 0, x.device).state, *norm)
            else:
                layer(x)

    races = []
    for backend in filter(_available, setup.backends):
        for kind, make in OUR_LAYERS.items():
            for fused in (False, True):
                job = f"{'BatchNorm, ReLU and ' * fused}{kind} mask, {backend}, {_size(x)}"
                contenders = {
                    OURS: functools.partial(masked, backend, make(), fused),
                    "copy": lambda: _discard(x.clone()),
                }
                races.append(Race(job, contenders, device=setup.device, yardsticks=("copy",), calls=setup.calls))
    return _prepared(races, setup)


def drop_block(setup: Setup) -> Timing:
    """DropBlock, forward and backward."""

    def step(make: Callable[[], Any], x: Tensor, gradient: Tensor) -> Call:
        layer = functools.cache(make)
        return lambda: _discard(torch.autograd.grad(layer()(x), x, gradient))

    def compiled() -> Any:
        return torch.compile(theirs(), backend=setup.compiler, fullgraph=True, dynamic=False)

    library, theirs = PEER_LAYERS["block"]
    makers = {OURS: OUR_LAYERS["block"], library: theirs, f"{library}, compiled": compiled}
    races = []
    for shape in setup.maps:
        x, gradient = _maps(shape, setup).requires_grad_(), _maps(shape, setup)
        contenders = {name: step(make, x, gradient) for name, make in makers.items()}
        job = f"DropBlock forward and backward, {_size(x)}"
        races.append(Race(job, contenders, device=setup.device, calls=setup.calls))
    return _prepared(races, setup)


def shared(setup: Setup) -> Timing:
    """A 3x3 convolution under shared channel masks that skips dropped channels, whether or not the count says to."""

    def race(shape: tuple[int, ...], p: float) -> Race:
        x, channels = _maps((setup.samples * shape[0], *shape[1:]), setup), shape[1]
        weight = _maps((channels, channels, 3, 3), setup)
        mask = Mask.of(MaskSpec("channel", 2), p, shape, setup.samples, shared=True)
        prologue = Prologue(Norm.BATCH, Activation.RELU, mask)
        conv = Conv(TensorType.of(x), TensorType.of(weight), ConvGeometry(padding=(1, 1)), prologue)
        operands = Operands(Draw.of(None, 0, x.device).state, *torch.rand(2, channels, device=x.device))
        backend = backends.load(next(filter(_available, setup.backends)))
        routes = {
            OURS: dispatch._fused(backend, dataclasses.replace(conv, skips_channels=True)),
            "fused, all channels": dispatch._fused(backend, conv),
            "unfused": dispatch._unfused(backend, conv),
        }
        contenders = {
            name: lambda route=route: _discard(route(x, weight, operands, Workspace()))
            for name, route in routes.items()
        }
        job = f"skipping channels at p={p}, {setup.samples} samples of {'x'.join(map(str, shape))}"
        result = Race(job, contenders, device=setup.device, calls=setup.calls)
        result.row.notes.append(f"the count says to {'skip' if kept_plan.pays(conv) else 'compute'} them")
        _compile(result, result.names())
        return result

    shapes = setup.maps if setup.dry else ((256, 128, 16, 16), (256, 256, 8, 8), (256, 512, 4, 4))
    races = [race(shape, p) for shape in shapes for p in ((0.5,) if setup.dry else (0.1, 0.25, 0.5))]
    return lambda: (_run(race, setup) for race in races)


def kernels(depth: int, images: int, setup: Setup) -> None:
    """Fill Triton's cache for `network`, whichever routes it will choose. There is nothing to time."""
    model, x = _model_and_images(depth, images, setup)
    for route in pins.ROUTES[:1] if setup.dry else (None, *pins.ROUTES):
        with pins.use_route(route) if route else contextlib.nullcontext():
            sd.MonteCarlo(model, setup.samples, cuda_graphs=False)(x)


def network(depth: int, images: int, setup: Setup) -> Timing:
    """`MonteCarlo` against PyTorch and two libraries. It first runs, and so chooses its routes, on a quiet GPU."""
    model, x = _model_and_images(depth, images, setup)
    plain, samples = plain_copy(model), setup.samples
    mc = sd.MonteCarlo(model, samples)
    contenders = {OURS: lambda: mc(x), **peers.eager(plain, x, samples, (1, samples))}
    for name, library in (("baal", peers.baal), ("torch-uncertainty", peers.torch_uncertainty)):
        for batched in (False, True):
            make = functools.cache(functools.partial(library, plain, x, samples, batched))
            contenders[f"{name}, {'batched' if batched else 'looped'}"] = lambda make=make: make()()
    mode = None if setup.dry else "reduce-overhead"
    compiled = peers.compiled(plain, x, samples, samples, backend=setup.compiler, mode=mode)
    contenders["torch.compile, frozen, batched, CUDA graphs"] = compiled
    job = f"PreAct-ResNet-{depth}, {samples} samples, batch of {images}"
    race = Race(job, contenders, device=setup.device)
    _compile(race, [name for name in race.names() if "looped" in name or "compile" in name])  # a loop does the imports
    if torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]:
        race.row.notes.append("torch.compile did without CUDA graphs")

    def timing() -> Iterator[Row]:
        yield _run(race, setup)  # kept even if a check fails
        race.row.notes.append(checks.planned(mc, x, next(filter(_available, setup.backends))))
        checks.same_distribution(race, samples)
        yield race.row

    return timing


def named(name: str) -> Callable[[Setup], Timing | None]:
    """The job "masks", "drop_block", "shared", "kernels-DEPTH-IMAGES" or "network-DEPTH-IMAGES"."""
    kind, *numbers = name.split("-")
    job = {job.__name__: job for job in (masks, drop_block, shared, kernels, network)}[kind]
    return functools.partial(job, *map(int, numbers))


def _model_and_images(depth: int, images: int, setup: Setup) -> tuple[nn.Module, Tensor]:
    """A PreAct-ResNet with channel dropout: the one structured kind that baal and torch-uncertainty both sample."""
    make = functools.partial(sd.models.preact_resnet, depth, 10, dropout="channel", p=0.1)
    if setup.dry:  # as much of it as the interpreter has time for
        wide = make(width=8)
        model, size = nn.Sequential(wide.stem, wide.stage1.block1, make(width=1).head), 4
    else:
        model, size = make(), 32
    return settled(model, size).to(setup.device, torch.bfloat16), _maps((images, 3, size, size), setup)


def _available(backend: str) -> bool:
    return backends.load(backend).missing() is None


def _maps(shape: tuple[int, ...], setup: Setup) -> Tensor:
    options: dict[str, Any] = {"dtype": torch.bfloat16, "device": setup.device, "memory_format": torch.channels_last}
    return torch.empty(shape, **options).normal_()


def _size(x: Tensor) -> str:
    return f"{x.nbytes / 2**20:.4g} MiB"


def _discard(_: Any) -> None:
    """A race keeps what its contenders return, and these results are large."""


def _prepared(races: list[Race], setup: Setup) -> Timing:
    for race in races:
        _compile(race, [name for name in race.names() if name == OURS or "compile" in name])
    return lambda: (_run(race, setup) for race in races)


def _compile(race: Race, names: list[str]) -> None:
    """Other processes share the GPU's memory, so a contender that runs out of it gets another try when it is timed."""
    for name in names:
        _warm_up(race, name, 1, excused=(torch.OutOfMemoryError,))
        if torch.cuda.is_initialized():
            gc.collect()
            torch.cuda.empty_cache()


def _warm_up(race: Race, name: str, calls: int, excused: tuple[type[Exception], ...] = ()) -> None:
    """A peer that is missing or that fails leaves the race, with a note."""
    try:
        race.warm_up(name, calls)
    except excused:
        pass
    except Exception as error:
        if name == OURS:
            raise
        race.withdraw(name)
        what = "is missing" if isinstance(error, ImportError) else "failed"
        race.row.notes.append(f"{name} {what} ({type(error).__name__}: {' '.join(str(error).split())[:300]})")


def _run(race: Race, setup: Setup) -> Row:
    for name in race.names():
        _warm_up(race, name, setup.warm_ups)
    for _ in range(setup.rounds):
        race.time_others()
        race.time_ours()
    return race.row
