"""Inputs and comparisons that several test modules share."""

import torch
from calls import ConvCall, DropCall, Geometry
from torch import nn

import structdrop_fast as sd
from structdrop_fast._keys import Draw, Mask, MaskSpec
from structdrop_fast.mc._reduce import moments as _moments

DTYPES = [torch.float32, torch.float64, torch.float16, torch.bfloat16]
CPU = torch.device("cpu")

# The stated bound of the fused convolution: the largest error over the largest output, against float64.
CONV_BOUND = 1e-5

BLOCK = MaskSpec.block(0, 3, 0.0, False, "expected", False)
SPECS = [MaskSpec("element"), MaskSpec("channel"), MaskSpec.layer("row"), BLOCK, BLOCK._replace(count_kept=True)]

LAYERS = {
    "element": lambda p, **options: sd.Dropout(p, **options),
    "channel": lambda p, **options: sd.DropChannel2d(p, **options),
    "block": lambda p, **options: sd.DropBlock2d(p, 3, **options),
    "layer": lambda p: sd.StochasticDepth(p),
}


def channels_last(x):
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def assert_mean(per_row, expected):
    """`per_row` holds independent observations along axis 0. The bound is five standard errors."""
    per_row = per_row.double()
    assert ((per_row.mean(0) - expected).abs() <= 5 * per_row.std(0) / len(per_row) ** 0.5 + 1e-6).all()


def relative_error(actual, expected):
    assert actual.shape == expected.shape
    return float((actual.double() - expected.double()).abs().max() / expected.abs().max().clamp_min(1e-30))


def randomise_norms(model):
    """Gives BatchNorm statistics that matter."""
    for module in model.modules():
        if isinstance(module, nn.modules.batchnorm._BatchNorm) and module.track_running_stats:
            module.running_mean.normal_(0, 0.2)
            module.running_var.uniform_(0.7, 1.4)
            if module.affine:
                module.weight.data.uniform_(0.6, 1.3)
                module.bias.data.normal_(0, 0.2)
    return model


def calibrated(model, *args, **kwargs):
    """Takes BatchNorm's statistics from an input. Otherwise an untrained network's signal dies, and hides any fault."""
    for module in randomise_norms(model).modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = 1.0
    with torch.no_grad():
        model.train()(*args, **kwargs)
    return model.eval()


def plain_pass(
    model, *args, sample, seed=0, first_example=0, masks="independent", strata=None, functional=True, **kwargs
):
    key = {"seed": seed, "sample": sample, "first_example": first_example, "masks": masks}
    key |= {"stratified": strata is not None, "samples": strata, "functional": functional}
    with torch.no_grad(), sd.use_backend("reference"), sd.sampling(model, **key):
        return model(*[a.clone() if isinstance(a, torch.Tensor) else a for a in args], **kwargs)


def assert_matches_plain_passes(model, x, samples=3, planned=True, **options):
    """Checks the engine's contract, and that a whole plan met it or, if not `planned`, one with opaque parts."""
    mc = sd.MonteCarlo(model, samples, seed=0, **options)
    before = x.clone()
    result = mc.sample(x)
    assert_same(x, before)
    for t in range(samples):
        strata = samples if mc.stratified else None
        expected = plain_pass(model, x, sample=t, masks=mc.masks, strata=strata, functional=mc.functional)
        assert relative_error(result[t], expected) < 1e-4
    explanation = mc.explain(x)
    assert ("opaque:" not in explanation) == planned, explanation
    return explanation


def make_mask(spec, p, key, shape, samples=1):
    state, *fields = Draw.of(key, shape[0], CPU)
    return DropCall(Mask.of(spec, p, shape, samples, *fields), state)


def check_drop(shape, spec, p, key, dtype=torch.float32, last=False, samples=1):
    """The mask kernel against the reference, bit for bit."""
    x, call = torch.randn(shape).to(dtype), make_mask(spec, p, key, shape, samples)
    out = torch.full((samples * shape[0], *shape[1:]), torch.nan, dtype=dtype)
    x, out = (channels_last(x), channels_last(out)) if last else (x, out)
    assert_same(call.run(x, out), call.expected(x))


def make_conv(shape, out_channels, taps, stride, padding, spec, key, extras=()):
    samples = 1 if spec is None else 2
    rows = shape[0] * samples
    x = channels_last(torch.randn(shape[0] if "shared" in extras else rows, *shape[1:]))
    weight = torch.randn(out_channels, shape[1], taps, taps) / (taps * shape[1] ** 0.5)
    geometry = Geometry((stride, stride), padding)
    norm = (torch.randn(shape[1]), torch.randn(shape[1])) if "norm" in extras else (None, None)
    out_shape = (rows, out_channels, *geometry.core(x, weight).window.out_size)
    row_mask, state, *_ = make_mask(MaskSpec.layer("row"), 0.4, key, (shape[0], *out_shape[1:]), samples)
    mask = None if spec is None else make_mask(spec, 0.2, key, shape, samples).mask
    return ConvCall(
        x,
        weight,
        geometry,
        DropCall(mask, state, *norm, "relu" if "relu" in extras else "identity"),
        torch.randn(out_channels) if "scale" in extras else None,
        torch.randn(out_channels) if "shift" in extras else None,
        row_mask if "rows" in extras else None,
        torch.randn(out_shape) if "residual" in extras else None,
        "relu" if "final relu" in extras else "identity",
    )


def check_conv(conv, route="fused"):
    # A final ReLU can leave only tiny outputs, whose error is that of the sums before it.
    sums = conv._replace(activation="identity").expected()
    actual, expected = conv.run(route), conv.expected()
    assert actual.shape == expected.shape
    assert actual.is_contiguous(memory_format=torch.channels_last)
    assert (actual - expected).abs().max() <= CONV_BOUND * sums.abs().max()


def weight_layouts(weight):
    """The same values channels-last, with the output channels innermost, and as a slice of a larger tensor."""
    sliced = weight.new_zeros([2 * n + 1 for n in weight.shape])[1::2, 1::2, 1::2, 1::2].copy_(weight)
    return channels_last(weight), weight.movedim(0, -1).contiguous().movedim(-1, 0), sliced


def check_gradients(shape, out_channels, taps, stride, padding, spec, key, extras=()):
    """Both CPU gradient kernels against autograd on the reference in float64. Returns their results."""
    padding = padding if stride == 1 else (taps // 2,) * 2
    x, weight = channels_last(torch.randn(shape)), torch.randn(out_channels, shape[1], taps, taps)
    weight = channels_last(weight) if "shared" in extras else weight
    mask = make_mask(spec or MaskSpec("channel", 2), 0.2 if spec else 0.0, key, shape)
    conv = ConvCall(x, weight, Geometry((stride, stride), padding), mask)
    upstream = torch.randn(conv.shape)
    expected = conv.expected_gradients(upstream)
    actual = conv.gradients(upstream, "fused")
    for ours, exact in zip(actual, expected, strict=True):
        assert ours.shape == exact.shape
        assert (ours - exact).abs().max() <= CONV_BOUND * exact.abs().max()
    return actual


def check_reduction(shape, last=False, spread=3.0):
    """The C++ reduction of (samples, rows, classes, cells), in two chunks, against torch's in float64."""
    logits = torch.randn(shape) * spread
    logits[:, :, 0, ::3] = -torch.inf
    logits = logits.transpose(2, 3).contiguous().transpose(2, 3) if last else logits
    actual, expected = (_moments.Sums.zeros(shape[1:], "softmax", CPU) for _ in range(2))
    _moments.add_native(actual, 0, logits[:1], "softmax")
    _moments.add_native(actual, 1, logits[1:], "softmax")
    _moments.add_samples(expected, 0, logits.double(), "softmax")
    # A few float32 roundings in each sample's probabilities and entropy.
    torch.testing.assert_close(actual, expected, rtol=1e-6, atol=shape[0] * 2**-22)
