"""Random small models against plain passes: branches, in-place ops, views, keyword operands, reads of data, hooks."""

import copy
import random

import pytest
import torch
import torch.nn.functional as F
from support import CONV_BOUND, LAYERS, assert_same, plain_pass, randomise_norms, relative_error
from torch import nn

import structdrop_fast as sd

pytestmark = [pytest.mark.filterwarnings(f"ignore:{text}") for text in ("most of the work", "no stochastic layer")]

WIDTH = 8


def assign(a, b):
    a[:, :3] = b[:, 3:6].clone()
    return a


def add_to(a, b):
    a += b.clone()
    return a


def sign(x):
    """Far from where rounding could flip it, but for a chance that the seeds here do not meet."""
    return x.flatten()[0] + 0.01 * x.flatten()[-1] > 0.003


# Each takes two tensors of (batch, WIDTH, height, width), and gives one.
OPS = [
    lambda a, b: a + b,
    lambda a, b: torch.add(a, other=b, alpha=0.5),
    lambda a, b: torch.mul(input=a.tanh(), other=b.mean(0)),
    lambda a, b: a * b.mean((2, 3), keepdim=True).sigmoid(),
    lambda a, b: a - b.amax(dim=-1, keepdim=True),
    lambda a, b: a.relu(),
    lambda a, b: F.silu(a),
    lambda a, b: a.tanh().softmax(1) + b.tanh().softmax(0),
    lambda a, b: torch.cat([a[:, :5], b[:, 5:]], 1),
    lambda a, b: torch.stack([a, b]).sum(0),
    lambda a, b: torch.maximum(a, b.flip(-1)),
    lambda a, b: a.roll(1, 0),
    lambda a, b: (a.tanh() @ a.tanh().mT) @ b / 4,
    lambda a, b: F.interpolate(F.avg_pool2d(a, 2), size=a.shape[2:], mode="bilinear"),
    lambda a, b: F.pad(a[..., 1:], (0, 1)),
    lambda a, b: torch.einsum("nchw,ndhw->nchw", a, b.tanh()) / 4,
    lambda a, b: a.cumsum(0) / 2 + b.topk(1, 0)[0],
    lambda a, b: a.transpose(0, 1).reshape(a.shape),
    lambda a, b: F.layer_norm(a, a.shape[2:], b[0, 0], eps=0.1),
    lambda a, b: F.scaled_dot_product_attention(a.tanh(), b.tanh(), b, is_causal=True),
    lambda a, b: a.flatten(2).view_as(a),  # views
    lambda a, b: a.mT.contiguous().mT,
    lambda a, b: a.detach()[:],
    lambda a, b: a.unbind(0)[0].expand_as(a).clone(),
    lambda a, b: a.mul_(0.5),  # writes
    lambda a, b: F.relu(a, inplace=True),
    lambda a, b: (a[:, ::2].neg_(), b)[1],
    lambda a, b: (a.mT[0].add_(1), a.data)[1],
    lambda a, b: torch.neg(b.clone(), out=a),
    lambda a, b: (a.diagonal(0, 2, 3).zero_(), a)[1],
    lambda a, b: a.index_add_(1, torch.tensor([1, 1]), b[:, :2].clone()),
    add_to,
    assign,
]
READS = [
    lambda a, b: a if sign(b) else -a,
    lambda a, b: a.add_(1) if sign(b) else b,
    lambda a, b: a / (1 + b.abs().max().item()),
    lambda a, b: a + torch.tensor(b[0, 0, 0].tolist()),
    lambda a, b: a * len(sign(b).view(1).nonzero()),
]
HOOKS = [
    lambda module, args, y: None,
    lambda module, args, y: y,
    lambda module, args, y: y + args[0],
    lambda module, args, y: (y.mul_(0.9), None)[1],
    lambda module, args, y: y * 2 if sign(y) else None,
]
MODULES = [
    lambda: nn.Conv2d(WIDTH, WIDTH, 3, padding=1),
    lambda: nn.Conv2d(WIDTH, WIDTH, 1, bias=False),
    lambda: nn.BatchNorm2d(WIDTH),
    lambda: nn.ReLU(inplace=True),
    lambda: nn.Identity(),
    lambda: nn.GroupNorm(2, WIDTH, eps=0.1),
    lambda: nn.InstanceNorm2d(WIDTH, eps=0.1, affine=True),
    lambda: nn.Dropout(0.2, inplace=True),
    lambda: sd.DropConv2d(WIDTH, WIDTH, 3, padding=1, dropout=sd.DropChannel2d(0.2)),
    *[lambda make=make: make(0.2) for make in LAYERS.values()],
]


class Random(nn.Module):
    def __init__(self, rng, breaks, depth=0):
        super().__init__()
        self.layers, self.steps = nn.ModuleList(), []
        for made in range(1, rng.randint(4, 9)):
            operands = rng.choice([made - 1, made - 1, rng.randrange(made)]), rng.randrange(made)
            if rng.random() < 0.5:
                self.steps.append((rng.choice(READS if breaks and rng.random() < 0.15 else OPS), *operands))
                continue
            if not self.layers or rng.random() < 0.9:  # or else one runs twice
                self.layers.append(
                    Random(rng, breaks, depth + 1) if depth < 2 and rng.random() < 0.3 else rng.choice(MODULES)()
                )
                if breaks and rng.random() < 0.08:
                    self.layers[-1].register_forward_hook(rng.choice(HOOKS))
            self.steps.append((len(self.layers) - 1, *operands))
        self.extra = rng.randrange(len(self.steps)) if depth == 0 or rng.random() < 0.3 else None

    def forward(self, x):
        values = [x]
        for step, a, b in self.steps:
            values.append(self.layers[step](values[a]) if isinstance(step, int) else step(values[a], values[b]))
        return values[-1] if self.extra is None else values[-1] + values[self.extra]


def check(seed, breaks):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    model = randomise_norms(Random(rng, breaks))
    mc = sd.MonteCarlo(model, 4, seed=0, chunk_size=rng.choice([1, 3, 4]))
    shape, double = (rng.choice([1, 3]), WIDTH, 6, 5), copy.deepcopy(model).double()
    for x in (torch.randn(shape), 20 * torch.randn(shape), torch.randn(2, WIDTH, 4, 7) / 3):
        before, samples = x.clone(), mc.sample(x)
        assert_same(x, before)
        expected = torch.stack([plain_pass(model, x, sample=t) for t in range(4)])
        assert (samples - expected).abs().max() <= 1e-4 * expected.abs().max()
        exact = plain_pass(double, x.double(), sample=3)
        assert relative_error(samples[3], exact) <= max(2 * relative_error(expected[3], exact), CONV_BOUND)
    explanation = mc.explain(x)
    assert "its plan" not in explanation
    assert "cannot be recorded" not in explanation
    assert breaks or "opaque:" not in explanation


@pytest.mark.parametrize("breaks", [False, True])
@pytest.mark.parametrize("seed", range(100))
def test_a_random_model(seed, breaks):
    check(seed, breaks)
