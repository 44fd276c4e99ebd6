"""Random networks of every layer that the CPU's kernels fuse, in odd sizes, against plain passes in float64."""

import copy
import random
import warnings
from unittest import mock

import torch
import torch.nn.functional as F
from support import plain_pass, randomise_norms
from torch import nn

import structdrop_fast as sd
from structdrop_fast._kernels.cpu import algorithms, pipeline
from structdrop_fast._kernels.cpu.layer import Kind

WIDTHS = [1, 3, 4, 8, 13, 16, 24, 33, 40, 70]
ACTIVATIONS = [
    *[lambda c, make=make: make() for make in (nn.ReLU, nn.ReLU6, nn.SiLU, nn.GELU, nn.Hardswish, nn.Sigmoid)],
    *[
        lambda c: nn.LeakyReLU(0.2),
        lambda c: nn.GELU("tanh"),
        lambda c: nn.Hardsigmoid(),
        lambda c: nn.PReLU(),
        nn.PReLU,
    ],
]


class Lambda(nn.Module):
    def __init__(self, function, *parts):
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(parts)

    def forward(self, x):
        return self.function(x, *self.parts)


class Maker:
    """Each method takes an example, and gives a module for it."""

    def __init__(self, rng, dims):
        self.rng, self.dims = rng, dims

    def of(self, name, namespace=nn):
        return getattr(namespace, f"{name}{self.dims}d")

    def mask(self, x):
        masks = [
            sd.Dropout(0.2),
            self.of("DropChannel", sd)(0.3),
            self.of("DropChannel", sd)(0.1),
            sd.StochasticDepth(0.3),
        ]
        options = [{}, {"couple_channels": True}, {"normalize": "batch"}]
        return self.rng.choice([*masks, self.of("DropBlock", sd)(0.2, 2, **self.rng.choice(options))])

    def activation(self, x):
        layer = self.rng.choice(ACTIVATIONS)(x.shape[1])
        for slope in layer.parameters():
            slope.data.normal_()
        return layer

    def norm(self, x):
        c, last = x.shape[1], lambda x, norm: norm(x.movedim(1, -1)).movedim(-1, 1)
        groups = self.rng.choice([n for n in (1, 2, 3, 4) if c % n == 0])
        norms = [self.of("BatchNorm")(c), Lambda(last, nn.LayerNorm(c, eps=0.1))]
        norms += [nn.GroupNorm(groups, c, eps=0.1), self.of("InstanceNorm")(c, eps=0.1, affine=True)]
        return self.rng.choice(norms if x[0, 0].numel() > 1 else norms[:2])

    def convolution(self, x):
        rng, c = self.rng, x.shape[1]
        taps = [rng.choice([1, 3, 3, 3, 2, 4, 5, 7][: 8 if self.dims < 3 else 6])] * self.dims
        taps = taps if rng.random() < 0.8 else [rng.choice([1, 2, 3, 5]) for _ in taps]
        stride = rng.choice([1, 1, 1, 2, 2, 3, [rng.choice([1, 2]) for _ in taps]])
        dilation, groups = (
            rng.choice([1, 1, 1, 1, 2, 5]),
            rng.choice([1, 1, 1, c, rng.choice([n for n in (1, 2, 4) if c % n == 0])]),
        )
        out = c if groups == c > 1 else groups * rng.choice(WIDTHS[2 * (groups > 1) :])
        padding = [
            max(rng.choice([0, k // 2 * dilation, k // 2 * dilation, k]), (dilation * (k - 1) + 2 - n) // 2)
            for k, n in zip(taps, x.shape[2:], strict=True)
        ]
        options = {"stride": stride, "dilation": dilation, "groups": groups, "bias": rng.random() < 0.5}
        if rng.random() < 0.2 and x[0, 0].numel() < 200 and min(x.shape[2:]) > 1:
            extra = rng.choice([0, 1]) if stride in (2, 3) else 0
            return self.of("ConvTranspose")(
                c, out, taps, padding=[(k - 1) // 2 for k in taps], output_padding=extra, **options
            )
        return self.of("Conv")(c, out, taps, padding=padding, **options)

    def linear(self, x):
        return Lambda(
            lambda x, layer: layer(x.movedim(1, -1)).movedim(-1, 1), nn.Linear(x.shape[1], self.rng.choice(WIDTHS))
        )

    def pooling(self, x):
        return self.rng.choice(
            [
                self.of("MaxPool")(3, 2, 1, ceil_mode=self.rng.random() < 0.5),
                nn.Identity() if min(x.shape[2:]) < 3 else self.of("AvgPool")(3, 2, 1),
            ]
        )

    def gate(self, x):
        c, axes = x.shape[1], tuple(range(2, x.dim()))
        gate = nn.Sequential(self.of("Conv")(c, 5, 1), nn.SiLU(), self.of("Conv")(5, c, 1), nn.Sigmoid())
        return Lambda(lambda x, gate: x * gate(x.mean(axes, keepdim=True)), gate)

    def inverted(self, x):
        c, wide, conv, stride = x.shape[1], self.rng.choice([24, 72, 100]), self.of("Conv"), self.rng.choice([1, 2])
        depthwise = conv(wide, wide, 3, stride, 1, groups=wide)
        ends = [self.of("BatchNorm")(wide), self.activation(x.new_empty(1, wide)), self.mask(x)]
        return nn.Sequential(
            self.of("DropChannel", sd)(0.2), conv(c, wide, 1), *ends, depthwise, nn.ReLU6(), conv(wide, c, 1)
        )

    def residual(self, x):
        c, conv = x.shape[1], self.of("Conv")
        ends = self.rng.choice(
            [
                [],
                [sd.StochasticDepth(0.4)],
                [self.of("BatchNorm")(c), sd.StochasticDepth(0.4)],
                [self.norm(x), self.activation(x)],
            ]
        )
        branch = nn.Sequential(conv(c, 20, 3, padding=1), self.activation(x.new_empty(1, 20)), conv(20, c, 1), *ends)
        return Lambda(lambda x, branch, activation: activation(x + branch(x)), branch, self.activation(x))

    def skip(self, x):
        mode = ["nearest", "linear", "bilinear", "trilinear"][self.dims * (x.numel() % 3 > 0)]

        def join(x, down):
            wide = F.interpolate(down(x), scale_factor=2, mode=mode)
            return torch.cat([wide, x, x] if wide.shape[2:] == x.shape[2:] else [x, x.relu()], 1)

        return Lambda(join, self.of("Conv")(x.shape[1], self.rng.choice(WIDTHS), 1, 2))

    def padded(self, x):
        return Lambda(lambda x, conv: conv(F.pad(x, [1, 2] * self.dims)), self.of("Conv")(x.shape[1], 9, 3, 2))


def network(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    dims = rng.choice([1, 2, 2, 3])
    sides = {1: [1, 9, 64, 901], 2: [1, 4, 7, 12, 22, 37], 3: [1, 3, 6, 10]}[dims]
    x = y = torch.randn(rng.choice([1, 2, 3]), rng.choice(WIDTHS), *[rng.choice(sides) for _ in range(dims)])
    make, model = Maker(rng, dims), nn.Sequential()
    others = [make.linear, make.pooling, make.gate, make.inverted, make.residual, make.skip, make.padded]
    steps = [make.mask]
    for _ in range(rng.randint(1, 3)):
        steps += [step for step in (make.norm, make.activation, make.mask) if rng.random() < 0.4]
        steps += [make.convolution, *[rng.choice(others)] * (rng.random() < 0.7)]
        steps += [step for step in (make.norm, make.mask, make.activation) if rng.random() < 0.25]
    with torch.no_grad():
        for step in steps:
            y = model.append(randomise_norms(step(y)).eval())[-1](y)
        for name, bias in model.named_parameters():
            if name.endswith("bias"):
                bias.normal_(0, 0.3)
    return model.to(memory_format=torch.channels_last) if dims == 2 and rng.random() < 0.3 else model, x


def any_algorithm(seed):
    """In place of the count of cycles, which would never pick Winograd for such small layers."""
    return mock.patch.object(
        algorithms, "_cycles", lambda layer: hash((seed, layer.kind, layer.size)) % 7 + (layer.kind is Kind.DIRECT) * 2
    )


def check_network(seed):
    """Returns the samples, and the layers that ran."""
    model, x = network(seed)
    mc, exact = sd.MonteCarlo(model, 3, seed=0, stratified=seed % 5 == 0), copy.deepcopy(model).double()
    token = pipeline.profile.set(ran := [])
    with any_algorithm(seed), warnings.catch_warnings():
        warnings.filterwarnings("error", "most of the work")
        samples = mc.sample(x)
    pipeline.profile.reset(token)
    expected = torch.stack(
        [plain_pass(exact, x.double(), sample=t, strata=3 if mc.stratified else None) for t in range(3)]
    )
    assert (samples - expected).abs().max() <= 3e-5 * expected.abs().max()
    return samples, [layer for layer, _, _ in ran]
