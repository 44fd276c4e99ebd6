"""Stratified masks: their distribution, their place in the stream, and the CPU kernels against the reference."""

import itertools

import pytest
import torch
from support import BLOCK, LAYERS, SPECS, assert_mean, assert_same, check_conv, check_drop, make_conv, make_mask
from test_stream import digest, philox_words
from torch import nn

import structdrop_fast as sd
from structdrop_fast._keys import MaskSpec
from structdrop_fast._keys.strata import MOST_STRATA, least_prime
from structdrop_fast.reference import _masks
from structdrop_fast.reference._strata import rank_of, stratified_numbers

ELEMENT = MaskSpec("element")


def stratified(samples, seed=0, **fields):
    return sd.Key(seed, stratified=True, samples=samples, **fields)


def dropped(call):
    """Booleans of (samples, examples, channels, cells), from the CPU kernel."""
    mask = call.mask
    x = torch.ones(mask.examples, mask.channels, *mask.size)
    with sd.use_backend("cpu"):
        y = call.run(x, x.new_empty(mask.rows, *x.shape[1:]))
    return (y == 0).view(mask.samples, mask.examples, mask.channels, -1)


def assert_floor_or_ceiling(counts, call):
    mask = call.mask
    expected = mask.threshold * mask.samples
    assert set(counts.unique().tolist()) <= {expected >> 32, -(-expected >> 32)}


@pytest.mark.parametrize("samples", [1, 2, 3, 4, 8, 30, 32, 114, 1000, MOST_STRATA])
def test_a_unit_fires_the_floor_or_the_ceiling_of_its_expected_count(samples):
    for p in (0.0, 0.1, 0.25, 0.5, 0.93, 1.0):
        mask = make_mask(ELEMENT, p, stratified(samples), (1 + 2000 // samples, 40), samples)
        assert_floor_or_ceiling(dropped(mask).sum(0), mask)


@pytest.mark.parametrize("spec", [*SPECS, MaskSpec.layer("batch"), BLOCK._replace(couple_channels=True)])
@pytest.mark.parametrize("masks", ["independent", "shared"])
def test_every_kind_stratifies_its_origins(spec, masks):
    mask = make_mask(spec, 0.45, stratified(10, masks=masks), (3, 35, 4, 5), 10)
    fired = _masks.fired_origins(mask.mask, mask.state).unflatten(0, (10, 3))
    assert_floor_or_ceiling(fired.sum(0), mask)
    assert fired[:, 0].equal(fired[:, 1]) == (masks == "shared" or spec.whole_batch)


@pytest.mark.parametrize("samples", [4, 30])
def test_within_a_sample_units_fire_independently_at_their_rate(samples):
    fired = dropped(make_mask(ELEMENT, 0.3, stratified(samples), (8000, 34, 2), samples)).flatten(2)
    for units in (fired[0].double(), fired[-1].double()):
        assert_mean(units, 0.3)
        correlation = torch.corrcoef(torch.cat([units, units.roll(1, 0)], 1).T)  # with the next example too
        assert correlation.fill_diagonal_(0).abs().max() < 5 / len(units) ** 0.5
        count = units.sum(1) - 68 * 0.3  # binomial
        assert_mean(torch.stack([count**2, count**3], 1), torch.tensor([68 * 0.21, 68 * 0.21 * 0.4]))


@pytest.mark.parametrize("samples", [*range(2, 11), 16, 30, 32, 100])
def test_orders_are_permutations_and_nearly_pairwise_uniform(samples):
    """Over all orders, the variance of a product of two units' mean is near that under uniform permutations."""

    def keys(choices):
        return ((torch.arange(choices) + 0.5) * 2**16 / choices).long()

    t = torch.arange(samples)
    ranks = rank_of(t, keys(least_prime(samples) - 1).view(-1, 1, 1), keys(samples).view(-1, 1), samples).flatten(0, 1)
    assert ranks.sort().values.eq(t).all()
    distances = (ranks - ranks[:, :1]) % samples  # the turn makes sample 0 stand for any
    for p in (0.05, 0.15, 0.3, 0.5):
        overlap = (p - t / samples).clamp_min(0) + (p - 1 + t / samples).clamp_min(0)
        correlation = (overlap - p * p) / (p * (1 - p))
        uniform = 1 + (samples - 1) * correlation[1:].mean() ** 2
        assert correlation[distances].mean(0).square().sum() / uniform < (1.05 if samples <= 8 else 1.01)


@pytest.mark.parametrize("samples", [8, 30])
def test_channels_of_one_word_have_orders_of_their_own(samples):
    """A shared order, or a mere shift, would multiply the variance of their products."""
    signs = 2.0 * dropped(make_mask(ELEMENT, 0.5, stratified(samples), (4000, 32), samples))[..., 0] - 1
    uniform = 1 / (samples - 1)
    for channels in [(0, 1), (3, 5), (2, 10), (15, 31), (0, 1, 2), (4, 5, 6, 7), (0, 8, 16, 24)]:
        assert signs[..., channels].prod(-1).mean(0).square().mean() < 1.2 * uniform, channels


@pytest.mark.parametrize("kind", LAYERS)
def test_the_mean_is_unbiased_and_varies_less(kind):
    x, weight = torch.rand(1, 6, 4, 4).expand(1500, -1, -1, -1), torch.rand(6, 4, 4) / 24

    def mean(**options):
        layer, total = LAYERS[kind](0.4), 0
        for t in range(10):
            with sd.sampling(layer, seed=1, sample=t, **options):
                total = total + (layer(x) * weight).sum((1, 2, 3)).tanh()
        return total / 10

    independent, spread = mean(), mean(stratified=True, samples=10)
    assert_mean(spread - independent, 0)
    assert spread.var() < 0.5 * independent.var()


def test_masks_follow_the_documented_format():
    key = stratified(8, 2**63 + 12345, site=3, call=2, sample=5, first_example=70)
    kept = sd.reference.dropout(torch.ones(2, 35, 2), 0.3, key=key) != 0
    for row, group, cell in itertools.product(range(2), repeat=3):

        def words(tag, call, position=group * 2 + cell, example=70 + row):
            return philox_words((position, example, 8 + (call << 24) + (tag << 27), (3 << 16) + 2), key.seed)

        halves = [word >> shift & 0xFFFF for call in range(8) for word in words(1, call) for shift in (0, 16)]
        k = words(2, 0)
        for j in range(min(32, 35 - 32 * group)):
            y = (k[2] + j * k[3]) % 2**16
            x = ((k[0] + j * k[1]) ^ y**2) % 2**16
            a, b = 1 + x * (11 - 1) // 2**16, y * 8 // 2**16
            images = [a * (11 - 8 + (t + b) % 8) % 11 for t in range(8)]
            number = (halves[j] * 2**16 + halves[32 + j] + sorted(images).index(images[5]) * 2**32 // 8) % 2**32
            assert kept[row, 32 * group + j, cell] == (number >= round(0.3 * 2**32))


PINNED = [
    ("dropout", (3, 40, 5, 7), (0.1,), 30, "360d6057aae5fb79"),
    ("dropout", (50, 33), (0.5,), MOST_STRATA, "a917bbb7b27e8d9a"),
    ("drop_channel2d", (9, 40, 2, 2), (0.15,), 32, "a0a9751e5f1b2f1a"),
    ("drop_block2d", (3, 40, 9, 11), (0.1, 3), 31, "2bd3cd0f400e97ea"),
    ("stochastic_depth", (200, 2), (0.25,), 114, "1d66d69e1bc772df"),
]


@pytest.mark.parametrize("functions", [sd.reference, sd.functional])
@pytest.mark.parametrize(("name", "shape", "args", "samples", "expected"), PINNED)
def test_pinned_masks(functions, name, shape, args, samples, expected):
    """These values must never change."""
    key = stratified(samples, 0x0123456789ABCDEF, site=5, call=1, sample=29, first_example=1000)
    assert digest(getattr(functions, name)(torch.ones(shape), *args, key=key)) == expected


@pytest.mark.parametrize("samples", [1, 2, 8, 30, 31, 1328, 15684, MOST_STRATA])  # 1328 and 15684 are far from a prime
def test_kernels_match_the_reference(instruction_set, samples):
    key = stratified(samples, 2**64 - 3, sample=max(0, samples - 2))
    check_drop((2, 70, 300), ELEMENT, 0.3, key, samples=2)  # with enough words for several to be in doubt
    for spec, channels in zip(SPECS, (1, 3, 40, 9, 33), strict=True):
        check_drop((3, channels, 5, 6), spec, 0.3, key, last=True, samples=2)


def test_the_last_bit_of_the_threshold_decides(instruction_set):
    mask = make_mask(ELEMENT, 0.5, stratified(30, sample=7), (1, 32))
    numbers = stratified_numbers(_masks._counter(mask.mask, mask.state), mask.state[0], 30, 32).flatten()
    for threshold in (numbers[:, None] + torch.tensor([-(2**17), -(2**16), 0, 1, 2**16])).flatten().tolist():
        assert dropped(mask.with_mask(threshold=threshold)).flatten().equal(numbers < threshold)


@pytest.mark.parametrize("spec", SPECS)
def test_the_fused_convolution_matches_the_reference(instruction_set, spec):
    check_conv(make_conv((2, 40, 9, 13), 17, 3, 1, (1, 1), spec, stratified(8, sample=5), {"norm", "rows", "shared"}))


def test_timms_variant_matches_the_reference():
    with sd.use_backend("cpu"):
        check_drop((2, 5, 6, 7), BLOCK._replace(centred=True), 0.3, stratified(8), samples=8)


@pytest.mark.parametrize("create_graph", [False, True])
def test_gradients_see_the_same_mask(create_graph):
    key, x = stratified(8, sample=3), torch.ones(4, 8, 5, 5, requires_grad=True)
    weight = torch.eye(8).view(8, 8, 1, 1)
    expected = sd.reference.dropout(x.detach(), key=key)
    for y in (sd.functional.dropout(x, key=key), sd.functional.drop_conv2d(x, weight, kind="element", p=0.5, key=key)):
        assert_same([y, *torch.autograd.grad(y.sum(), x, create_graph=create_graph)], [expected] * 2)


def test_other_libraries_layers_are_stratified_too():
    model, total = nn.Sequential(nn.Dropout(0.25)), 0
    for t in range(8):
        with sd.sampling(model, seed=0, sample=t, stratified=True, samples=8):
            total = total + (model(torch.ones(5, 50)) == 0)
    assert total.eq(2).all()


def test_samples_alone_leaves_masks_independent():
    x = torch.ones(3, 50)
    assert_same(sd.functional.dropout(x, key=sd.Key(1, samples=8)), sd.functional.dropout(x, key=sd.Key(1)))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"samples": None}, ValueError, "stratified=True needs samples"),
        ({"sample": 8}, ValueError, "sample must be less than samples=8, got 8"),
        ({"samples": 0}, ValueError, "samples must be at least 1, got 0"),
        ({"samples": 8.0}, TypeError, "samples must be an integer"),
        ({"samples": MOST_STRATA + 1}, ValueError, "at most 16384 with stratified=True, got 16385"),
        ({"stratified": 8}, TypeError, "stratified must be True or False, got 8"),
    ],
)
def test_bad_keys_are_refused(options, error, message):
    options = {"seed": 0, "stratified": True, "samples": 8} | options
    with pytest.raises(error, match=message):
        sd.Key(**options)
    with pytest.raises(error, match=message), sd.sampling(sd.Dropout(), **options):
        pass


def test_what_draws_from_torchs_generator_is_refused():
    model, options = nn.Sequential(sd.Dropout(), nn.RReLU()), {"stratified": True, "samples": 8}
    with pytest.raises(ValueError, match="needs a seed"), sd.sampling(model, **options):
        pass
    with pytest.raises(ValueError, match=r"RReLU \(1\)"), sd.sampling(model, seed=0, extra_layers=nn.RReLU, **options):
        pass
