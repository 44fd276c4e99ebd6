"""Each kernel of a plan alone."""

import functools

import pytest
import torch
import torch.nn.functional as F

from structdrop_fast._compiler.functions import fold_norms
from structdrop_fast._kernels import Activation, TensorType, Workspace
from structdrop_fast._kernels.chain import dispatch, routes, trials
from structdrop_fast._kernels.chain.descriptions import Chain, ChainedConv
from structdrop_fast._kernels.chain.launches import Context
from structdrop_fast._keys import Draw, Mask, MaskSpec
from structdrop_fast._keys.chain import Activate, Add, Geometry, Multiply, Normalise, Operand, Store
from structdrop_fast.mc._reduce import moments

from ..report import OURS
from .common import BACKENDS, DEVICE, DRY, SAMPLES, Timed, maps, needs_device, on_device

pytestmark = needs_device

HALF, VECTOR = torch.bfloat16, Operand(torch.float32)
SPECS = {"channel": MaskSpec("channel", 2), "element": MaskSpec("element"), "block": MaskSpec("block", 2, 3)}
CONVS = {  # one sample's input, output channels, taps, stride and groups
    "3x3": ((64, 128, 16, 16), 128, 3, 1, 1),
    "3x3, narrow": ((64, 64, 32, 32), 64, 3, 1, 1),
    "3x3, one image": ((1, 256, 8, 8), 256, 3, 1, 1),
    "3x3, stride 2": ((64, 128, 16, 16), 256, 3, 2, 1),
    "1x1": ((8, 64, 56, 56), 256, 1, 1, 1),
    "depthwise 3x3": ((8, 144, 56, 56), 144, 3, 1, 144),
    "depthwise 7x7": ((8, 96, 56, 56), 96, 7, 1, 96),
}


def block_end(shape: tuple[int, ...], kind: str) -> tuple[Chain, Context]:
    """The end of a pre-activation block: the sum, and the next block's norm, ReLU and mask."""
    mask, state = Mask.of(SPECS[kind], 0.1, shape, SAMPLES), Draw.of(None, 0, DEVICE).state
    links = Add(Operand(HALF, True, True, True)), Store(HALF), Multiply(VECTOR), Add(VECTOR), Activate(Activation.RELU)
    chain = Chain(shape, SAMPLES, HALF, DEVICE, (*links, mask, Store(HALF)))
    return chain, Context(Workspace(), state, dispatch.prepare_words([mask], DEVICE)(state))


@pytest.mark.parametrize("name", ["1x1"] if DRY else CONVS)
def test_convolution(timed: Timed, name: str) -> None:
    shape, outputs, taps, stride, groups = ((1, 8, 3, 3), 8, 1, 1, 1) if DRY else CONVS[name]
    weight = TensorType.of(maps(outputs, shape[1] // groups, taps, taps))
    geometry = Geometry.of(2, [stride], [taps // 2], [1], False, [0], groups)
    chain, context = block_end(geometry.output_shape(shape, weight.shape), "channel")
    conv = ChainedConv(weight._replace(shape=(SAMPLES * shape[0], *shape[1:])), weight, geometry, chain)
    tensors, both = trials.made_up(conv), {OURS: routes.fused, "cuDNN and a chain": routes.unfused}
    runs = {
        who: functools.partial(route(conv, dispatch.prepare_chain), tensors, context) for who, route in both.items()
    }
    alone = {"cuDNN alone": lambda: routes.convolve(*tensors[:2], geometry)}
    timed(on_device(f"convolution and chain, {name}", runs | alone, (*alone,)))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("kind", SPECS)
def test_chain(timed: Timed, kind: str, backend: str) -> None:
    """Two copies move as many bytes, so their time over ours is our share of the bandwidth."""
    chain, context = block_end((1, 8, 4, 4) if DRY else (64, 64, 32, 32), kind)
    x, residual = (maps(*chain.result_shape) for _ in range(2))
    tensors = [x, residual, *[maps(1, x.shape[1], 1, 1, dtype=torch.float32)] * 2]
    ours = functools.partial(dispatch.on_backend(backend, chain).run, tensors, context)
    copies = {"two copies": lambda: (x.clone(), residual.clone())}
    timed(on_device(f"chain, {kind} mask, {backend}", {OURS: ours, **copies}, (*copies,)))


@pytest.mark.parametrize("groups", [8, None], ids=["GroupNorm", "LayerNorm"])
def test_norm(timed: Timed, groups: int | None) -> None:
    shape = (1, 8, 4, 4) if DRY else (8, 128, 56, 56)
    chain = Chain(shape, SAMPLES, HALF, DEVICE, (Normalise(groups, 1e-5), Activate(Activation.SILU), Store(HALF)))
    x, launch = maps(*chain.result_shape), dispatch.prepare_chain(chain)
    norm = (lambda: F.group_norm(x, groups)) if groups else (lambda: F.layer_norm(x.movedim(1, -1), shape[1:2]))
    contenders = {
        OURS: lambda: launch.run([x], Context(Workspace())),
        "PyTorch": lambda: F.silu(norm()),
        "copy": x.clone,
    }
    timed(on_device(f"{'GroupNorm' if groups else 'LayerNorm'} and SiLU", contenders, ("copy",)))


def test_fold(timed: Timed) -> None:
    from structdrop_fast._kernels.triton.chain.norms import fold

    sizes = [256] * (2 if DRY else 53)
    arguments = [torch.rand(n, device=DEVICE) for n in sizes * 5], torch.rand(sum(sizes), device=DEVICE), sizes
    timed(
        on_device(
            f"folding {len(sizes)} norms", {OURS: lambda: fold(*arguments), "PyTorch": lambda: fold_norms(*arguments)}
        )
    )


def test_words(timed: Timed) -> None:
    masks = [
        Mask.of(SPECS["channel"], 0.1, (2 if DRY else 256, 256, 8, 8), SAMPLES, n) for n in range(2 if DRY else 16)
    ]
    context, draw = Context(Workspace(), Draw.of(None, 0, DEVICE).state), dispatch.prepare_words(masks, DEVICE)
    contenders = {OURS: lambda: draw(context.state), "a launch for each": lambda: list(map(context.words_of, masks))}
    timed(on_device(f"drawing {len(masks)} channel masks", contenders))


def test_measures(timed: Timed) -> None:
    sums = moments.Sums.zeros((2, 10, 1) if DRY else (256, 1000, 1), "softmax", DEVICE)
    out = [sums.mean.float(), sums.mean.float(), *[sums.mean[:, :1].float() for _ in range(3)]]
    both = {OURS: moments.write_fused, "PyTorch": moments.write_in_blocks}
    runs = {who: functools.partial(write, out, sums, SAMPLES, "softmax", len(sums.mean)) for who, write in both.items()}
    timed(on_device("measures from sums", runs))
