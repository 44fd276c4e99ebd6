"""`MonteCarlo` against PyTorch, eager and compiled, and against itself by each algorithm."""

import functools

import torch
from torch import Tensor, nn

import structdrop_fast as sd
from structdrop_fast._kernels.target import ALGORITHMS

from .. import checks, peers
from ..race import Call, Race
from ..report import OURS
from .common import BACKENDS, DEVICE, DRY, SAMPLES, Timed


def race_network(
    job: str, model: nn.Module, plain: nn.Module, x: Tensor, timed: Timed, libraries: bool = False
) -> None:
    """`plain` is the model in torch's layers, with its dropout on."""
    layout = torch.channels_last if x.dim() == 4 else torch.channels_last_3d
    model, plain = (one.to(DEVICE, torch.bfloat16, memory_format=layout) for one in (model, plain))

    def forced(algorithm: str) -> Call:
        own = sd.MonteCarlo(model, SAMPLES)
        return sd.use_route(algorithm)(lambda: own(x).mean)

    mc, ours = sd.MonteCarlo(model, SAMPLES), {f"ours, {algorithm}": forced(algorithm) for algorithm in ALGORITHMS}
    contenders = {OURS: lambda: mc(x), **ours, **peers.eager(plain, x, SAMPLES, (1, SAMPLES))}
    for name, library in (
        {"baal": peers.baal, "torch-uncertainty": peers.torch_uncertainty}.items() if libraries else ()
    ):
        make = functools.cache(functools.partial(library, plain, x, SAMPLES, True))
        contenders[f"{name}, batched"] = lambda make=make: make()()
    torch.compiler.reset()
    torch._dynamo.utils.counters.clear()
    options = {"backend": "eager"} if DRY else {"mode": "reduce-overhead"}
    contenders["torch.compile, frozen, batched, CUDA graphs"] = peers.compiled(plain, x, SAMPLES, SAMPLES, **options)
    race = Race(
        f"{job}, {SAMPLES} samples of {'x'.join(map(str, x.shape))}",
        contenders,
        device=DEVICE.type,
        yardsticks=(*ours,),
    )
    timed(race)
    race.row.notes += ["torch.compile did without CUDA graphs"] * bool(
        torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
    )
    race.row.notes.append(checks.planned(mc, x, BACKENDS[0]))
    checks.same_distribution(race, SAMPLES)


class UNet3d(nn.Module):
    """As in medical imaging: strided and transposed convolutions, InstanceNorm, dropout and PReLU."""

    def __init__(self, widths: tuple[int, ...] = (16, 32, 64, 128), classes: int = 3) -> None:
        super().__init__()

        def unit(conv: nn.Module, width: int) -> nn.Module:
            second = nn.Conv3d(width, width, 3, padding=1)
            tails = [[nn.InstanceNorm3d(width), nn.Dropout(0.1), nn.PReLU()] for _ in range(2)]
            return nn.Sequential(conv, *tails[0], second, *tails[1])

        self.down = nn.ModuleList(unit(nn.Conv3d(a, b, 3, 2, 1), b) for a, b in zip((1, *widths), widths, strict=False))
        pairs = zip(widths[:0:-1], widths[-2::-1], strict=True)
        self.up = nn.ModuleList(unit(nn.ConvTranspose3d(a, b, 3, 2, 1, 1), b) for a, b in pairs)
        self.head = nn.ConvTranspose3d(widths[0], classes, 3, 2, 1, 1)

    def forward(self, x: Tensor) -> Tensor:
        skips = []
        for block in self.down:
            skips.append(x := block(x))
        for block, skip in zip(self.up, skips[-2::-1], strict=True):
            x = block(x) + skip
        return self.head(x)
