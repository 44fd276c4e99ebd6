"""Whatever a model does, the engine's samples are those of plain passes."""

import gc

import pytest
import torch
import torch.nn.functional as F
from support import LAYERS, assert_matches_plain_passes, channels_last, randomise_norms
from torch import nn

import structdrop_fast as sd
from structdrop_fast._kernels.workspace import BufferPool, Workspace


@pytest.mark.parametrize("masks", ["independent", "shared"])
@pytest.mark.parametrize("depth", [18, 50])
@pytest.mark.parametrize("kind", LAYERS)
def test_preact_resnets(kind, depth, masks):
    model = randomise_norms(sd.models.preact_resnet(depth, 10, dropout=kind, p=0.25, width=8))
    explanation = assert_matches_plain_passes(model, torch.randn(3, 3, 19, 16), masks=masks)
    assert "[fused convolution" in explanation
    assert ("skips dropped rows" in explanation) == (kind == "layer")


class Model(nn.Module):
    """Some layers, and a forward pass given as a function."""

    def __init__(self, forward):
        super().__init__()
        self.run = forward
        self.conv, self.other = nn.Conv2d(16, 16, 3, padding=1), nn.Conv2d(16, 16, 3, padding=1, bias=False)
        self.bn, self.relu = nn.BatchNorm2d(16), nn.ReLU(inplace=True)
        self.batch_statistics = nn.BatchNorm2d(16, track_running_stats=False)
        self.drop, self.rows = sd.DropBlock2d(0.3, 3), sd.StochasticDepth(0.4)
        self.overwrite, self.torch_drop = sd.Dropout(0.3, inplace=True), nn.Dropout2d(0.3)
        self.counted = sd.DropBlock2d(0.3, 3, normalize="batch")
        self.offset = nn.Parameter(torch.randn(16, 1, 1))
        randomise_norms(self)

    def forward(self, x):
        return self.run(self, x)


def image():
    return torch.randn(4, 16, 12, 12)


def post_activation(m, x):
    x = m.drop(x)
    y = m.bn(m.conv(x))
    y += x
    return m.relu(y)


MASKED = "block mask (p=0.3) + conv2d"


@pytest.mark.parametrize(
    ("forward", "step"),
    [
        (lambda m, x: m.conv(m.drop(m.relu(m.bn(x)))) + x, f"batch_norm + relu + {MASKED} + add"),
        (lambda m, x: m.conv(m.drop(F.relu(m.bn(x)))), f"batch_norm + relu + {MASKED}"),
        (lambda m, x: torch.add(x, m.conv(m.drop(x.relu()))).relu_(), f"relu + {MASKED} + add + relu"),
        (lambda m, x: F.relu(m.bn(m.conv(m.drop(x))), inplace=True), f"{MASKED} + batch_norm + relu"),
        (lambda m, x: F.conv2d(m.drop(x), m.conv.weight * 2, padding="same"), MASKED),
        (lambda m, x: m.conv(m.torch_drop(x)), "channel mask (p=0.3) + conv2d"),
        (lambda m, x: m.conv(m.counted(x)), MASKED),
        (lambda m, x: x + m.rows(m.bn(m.conv(m.drop(x)))), f"{MASKED} + batch_norm + layer mask (p=0.4) + add"),
        (post_activation, "conv2d + batch_norm + add + relu"),
    ],
)
def test_fusion_is_found_in_a_users_model(forward, step):
    model = Model(lambda m, x: forward(m, m.rows(x).tanh()))  # so that no step is shared
    assert f"  {step}  [fused convolution" in assert_matches_plain_passes(model, image())


def test_what_no_mask_reaches_is_shared():
    explanation = assert_matches_plain_passes(Model(lambda m, x: m.drop(m.conv(x)) + m.other(x)), image())
    shared, sampled = explanation.split("computed for each sample")
    assert (shared.count("conv2d"), sampled.count("conv2d")) == (2, 0)


def statement_in_place(m, x):
    y = m.conv(m.drop(x))
    y.mul_(2)
    F.silu(y, inplace=True)
    return y


def two_names(m, x):
    y = alias = m.conv(x)
    y += m.drop(x)
    return y * alias


def activated_skip(m, x):
    y = m.conv(x)
    return m.other(m.drop(m.relu(y))) + y  # the in-place ReLU has changed y


def reshaped_by_sizes(m, x):
    batch, channels, _, _ = x.shape
    y = m.conv(m.drop(x))
    return y.view(batch, channels, -1).view(y.size(0), -1)


def reused_branch(m, x):
    y = m.conv(m.drop(x))
    return m.rows(m.other(y)) + y.mean()


def through_a_view(m, x):
    y = m.drop(x)
    y[:, :3].mul_(5)
    return y


def to_a_slice(m, x):
    y = torch.zeros_like(x)
    rows = y.view(4, -1)
    y[1:, ::2] = m.conv(m.drop(x))[1:, :8]
    return rows


def augmented_mask(m, x):
    mask = alias = x > 0
    mask |= m.drop(x) < -1
    return x * alias


PLANNED = {
    "statement in place": statement_in_place,
    "two names": two_names,
    "activated skip": activated_skip,
    "sizes": reshaped_by_sizes,
    "a dropped branch that is also read": reused_branch,
    "in-place mask on the input": lambda m, x: m.conv(m.overwrite(x)),
    "in-place mask after the shared part": lambda m, x: m.overwrite(m.conv(x)),
    "one layer twice": lambda m, x: m.drop(x) - m.drop(x),
    "one weight twice": lambda m, x: m.conv(m.drop(m.conv(m.drop(x)))),
    "batch statistics": lambda m, x: m.batch_statistics(m.drop(x)),
    "mixing rows": lambda m, x: m.drop(x).softmax(0) - m.drop(x).mean(0),
    "rows that are not examples": lambda m, x: m.overwrite(x.flatten(2).permute(2, 0, 1) * 1),
    "unbatched": lambda m, x: m.conv(m.drop(x[0].relu())),
    "a broadcast residual": lambda m, x: m.conv(m.drop(x)) + m.offset,
    "a residual that the prologue makes": lambda m, x: m.conv(y := m.drop(x)) + y,
    "two convolutions added": lambda m, x: m.conv(m.drop(x)) + m.other(m.drop(x)),
    "a shared convolution added": lambda m, x: m.drop(x) + m.conv(x),
    "concatenation": lambda m, x: torch.cat([x, m.drop(x)], 1).chunk(2, -1)[1],
    "concatenation of rows": lambda m, x: m.conv(torch.cat([m.drop(x), x])),
    "masked weights": lambda m, x: F.conv2d(x, m.drop(m.conv.weight)),
    "a scalar": lambda m, x: m.drop(x).sum() * 2,
    "a write through a view": through_a_view,
    "a write to a slice": to_a_slice,
    "a branch on the input": lambda m, x: m.drop(x) if x.sum() > -1e9 else x,
    "a branch on a type": lambda m, x: m.drop(x) * (2 if isinstance(x, torch.Tensor) else 3),
    "a keyword operand": lambda m, x: torch.mul(m.drop(x[:1]), other=m.drop(x[:1]).mean(0)),
    "an augmented mask": augmented_mask,
    "out=": lambda m, x: torch.add(m.drop(x), x, out=torch.empty(0)) + torch.mul(x, 2, out=torch.empty_like(x)),
    "a view made in place": lambda m, x: m.drop(x).unsqueeze_(1).transpose_(0, 2),
    "an explicit key": lambda m, x: sd.functional.dropout(m.drop(x), key=sd.Key(3, site=0)),
    "a mask from the input": lambda m, x: m.drop(x)[x > 0],
    "attention": lambda m, x: F.scaled_dot_product_attention(m.drop(x), x, m.drop(x).mT, x[0, 0] > 0 * x[0, 0] - 9),
    "instance norm": lambda m, x: F.instance_norm(m.drop(x), weight=m.bn.weight, bias=m.bn.bias),
    "group norm": lambda m, x: F.group_norm(m.conv(m.drop(x)), 4, m.bn.weight),
    "inference mode inside": torch.inference_mode()(lambda m, x: m.bn(m.conv(m.drop(x))).flatten(1).softmax(1)),
    "a half type": lambda m, x: (m.drop(x).sum() * x.half()).float(),
    "a spectrum": lambda m, x: torch.fft.irfft2(torch.fft.rfft2(m.drop(x)).conj() * 2),
    "functional dropout that is off": lambda m, x: F.dropout(m.drop(x), 0.5, m.training),
}


@pytest.mark.parametrize("name", PLANNED)
def test_unusual_models_are_planned(name):
    assert_matches_plain_passes(Model(PLANNED[name]), image(), samples=5, chunk_size=3)


class Large(nn.Module):
    def __init__(self, forward):
        super().__init__()
        self.run, self.drop, self.linear, self.gelu = forward, sd.Dropout(0.2), nn.Linear(64, 40), nn.GELU("tanh")

    def forward(self, x):
        return self.run(self, self.drop(x), x)


@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize(
    "forward",
    [
        lambda m, y, x: m.linear(y.contiguous()).tanh().sigmoid(),
        lambda m, y, x: torch.cat([x[:, :3], y, y[:, :1]], dim=1),
        lambda m, y, x: m.gelu(y),
        lambda m, y, x: F.gelu(y) + F.silu(y) * F.hardswish(y),
        lambda m, y, x: F.leaky_relu(y, 0.3) + F.hardtanh(y, 0.0, 6.0) + torch.sigmoid(y) + (y * 2).relu(),
        lambda m, y, x: x * y.mean((2, 3), keepdim=True) + y * x[0, 0],
    ],
)
def test_large_tensors_are_written_to_the_workspace(forward, last, monkeypatch):
    x, model, sizes, empty = torch.randn(2, 17, 65, 64), Large(forward), [], BufferPool.empty
    assert_matches_plain_passes(model, x := channels_last(x) if last else x)
    monkeypatch.setattr(BufferPool, "empty", lambda *args: sizes.append(args[1]) or empty(*args))
    sd.MonteCarlo(model, 3).sample(x)
    assert len(sizes) > 1  # the mask's, and more


@pytest.mark.parametrize("dims", [1, 3])
def test_other_ranks(dims):
    conv, norm, block = (
        getattr(*pair) for pair in ((nn, f"Conv{dims}d"), (nn, f"BatchNorm{dims}d"), (sd, f"DropBlock{dims}d"))
    )
    model = randomise_norms(nn.Sequential(conv(2, 5, 3), norm(5), nn.ReLU(), block(0.3, 2), conv(5, 3, 1)))
    assert f"block mask (p=0.3) + conv{dims}d  [fused" in assert_matches_plain_passes(
        model, torch.randn(2, 2, *[7] * dims)
    )


@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_float64(backend):
    with sd.use_backend(backend):
        assert_matches_plain_passes(Model(post_activation).double(), image().double())


class Recurrent(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.drop, self.layer = sd.Dropout(0.2), layer

    def forward(self, x):
        x = self.drop(x)
        x = x if self.layer.batch_first else x.transpose(0, 1)
        y, last = self.layer(x, self.layer(x)[1])
        last = last[-1] if isinstance(last, tuple) else last
        return y[:, -1] * last[0, :, :1] if self.layer.batch_first else y[-1] * last[0, :, :1]


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.LSTM(4, 6, 2, batch_first=True, bidirectional=True),
        lambda: nn.LSTM(4, 6, proj_size=3),
        lambda: nn.GRU(4, 6, 2, bias=False),
        lambda: nn.RNN(4, 6, nonlinearity="relu", batch_first=True),
    ],
)
@pytest.mark.usefixtures("stops_from_eight")
def test_a_recurrent_layer_is_one_step_that_keeps_examples_apart(make):
    explanation = assert_matches_plain_passes(Recurrent(make()), torch.randn(3, 7, 4), samples=9, tolerance=0.1)
    assert explanation.count("  recurrent\n") == 2
    assert "stopped examples leave the batch" in explanation


@pytest.mark.parametrize("hooked", [False, True])
def test_a_call_leaves_no_activation_or_buffer_to_the_garbage_collector(hooked):
    model = Model(lambda m, x: m.conv(torch.cat([m.drop(x), x.tanh()])) * (1 + bool(x.max() > 0)))
    if hooked:
        model.conv.register_forward_hook(lambda module, args, y: None)
    mc, x = sd.MonteCarlo(model, 3, seed=0), image()
    mc(x)
    gc.collect()
    gc.set_debug(gc.DEBUG_SAVEALL)
    try:
        mc(x)
        del mc
        gc.collect()
        left = [type(y) for y in gc.garbage if type(y) is Workspace or (type(y) is torch.Tensor and y.dim() > 1)]
    finally:
        gc.set_debug(0)
        gc.garbage.clear()
    assert not left
