"""Steps on tokens, attention with dropout, and precision="fast"."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import structdrop_fast as sd
from structdrop_fast._ir.cores import Attention, Heads
from structdrop_fast._ir.ops import FusedOp, Input, Pipeline
from structdrop_fast._ir.steps import Add, Drop, Normalise, Operand, Store
from structdrop_fast._kernels import select
from structdrop_fast._kernels.target import Context
from structdrop_fast._kernels.workspace import Workspace
from structdrop_fast._keys import Draw, Mask, MaskSpec

from .. import checks, peers
from ..networks import settled, with_dropout_on
from ..race import Race
from ..report import OURS
from .common import BACKENDS, DEVICE, DRY, SAMPLES, Timed, launches, maps, needs_device, on_device

pytestmark = needs_device

HALF = torch.bfloat16
EXAMPLES, TOKENS, HEADS, WIDTH = (1, 5, 2, 8) if DRY else (8, 197, 6, 64)  # as in ViT-S
CHANNELS = HEADS * WIDTH


def test_end_of_a_branch(timed: Timed) -> None:
    drop = Drop(Mask.of(MaskSpec("element"), 0.1, (EXAMPLES, TOKENS, CHANNELS), SAMPLES), transposed=True)
    steps = drop, Add(Operand(HALF, True, True, True)), Store(HALF), Normalise(None, 1e-5), Store(HALF)
    pipeline = Pipeline.of(FusedOp((Input(CHANNELS, HALF),), (TOKENS,), EXAMPLES, DEVICE, (), None, steps, SAMPLES))
    runs, (x, residual) = launches(pipeline, {OURS: select.load("triton").plan(pipeline)})
    runs["PyTorch"] = lambda: F.layer_norm(F.dropout(x, 0.1) + residual, (CHANNELS,))
    runs["two copies"] = lambda: (x.clone(), residual.clone())
    timed(on_device("token mask, sum and LayerNorm", runs, ("two copies",)))


@pytest.mark.parametrize("dtype", [HALF, torch.float32], ids=str)
def test_attention(timed: Timed, dtype: torch.dtype) -> None:
    heads = Heads(TOKENS * CHANNELS, 0, HEADS, WIDTH, CHANNELS, WIDTH, sampled=True)
    mask = Mask.of(MaskSpec("attention"), 0.1, (EXAMPLES, TOKENS, TOKENS, HEADS), SAMPLES)
    core = Attention(heads, heads, heads, TOKENS, WIDTH**-0.5, safe=True, mask=mask)
    op = FusedOp((Input(CHANNELS, dtype),), (TOKENS,), EXAMPLES, DEVICE, (), core, (Store(dtype),), SAMPLES)
    tensors = [torch.randn(argument.shape, dtype=dtype, device=DEVICE) for argument in op.arguments]
    kernel = select.bind(select.load("triton").plan(Pipeline.of(op)))
    q, k, v = (x.view(op.rows, TOKENS, HEADS, WIDTH).transpose(1, 2) for x in tensors)
    runs = {
        OURS: functools.partial(kernel, tensors, Context(Workspace(), Draw.of(None, 0, DEVICE).state)),
        "PyTorch": lambda: F.scaled_dot_product_attention(q, k, v, dropout_p=0.1),
        "PyTorch, no dropout": lambda: F.scaled_dot_product_attention(q, k, v),
    }
    timed(on_device(f"attention with dropout in {dtype}", runs, ("PyTorch, no dropout",)))


@pytest.mark.parametrize("name", ["encoder", "PreAct-ResNet-18"][: 1 if DRY else 2])
def test_fast(timed: Timed, name: str) -> None:
    """A float32 model in both precisions."""
    if name == "encoder":
        layers = [
            nn.TransformerEncoderLayer(CHANNELS, HEADS, 4 * CHANNELS, activation="gelu", batch_first=True)
            for _ in range(0 if DRY else 6)  # the interpreter has time only for the head
        ]
        model = (
            nn.Sequential(*layers, nn.Flatten(), nn.Dropout(0.1), nn.Linear(TOKENS * CHANNELS, 10)).eval().to(DEVICE)
        )
        x = torch.randn(EXAMPLES, TOKENS, CHANNELS, device=DEVICE)
        plain = peers.eager(with_dropout_on(model).train(), x, SAMPLES, (SAMPLES,))
    else:
        model = settled(sd.models.preact_resnet(18, 10, dropout="channel", p=0.1), 32).to(DEVICE)
        x, plain = maps(64, 3, 32, 32, dtype=torch.float32), {}
    fast, exact = (sd.MonteCarlo(model, SAMPLES, precision=precision) for precision in ("fast", "exact"))
    contenders = {OURS: lambda: fast(x), "ours, exact": lambda: exact(x).mean, **plain}
    race = Race(f"{name}, fast, {SAMPLES} samples", contenders, device=DEVICE.type, yardsticks=("ours, exact",))
    timed(race)
    race.row.notes.append(checks.planned(fast, x, BACKENDS[0]))
