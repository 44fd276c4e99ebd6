"""A plan is never stale, and never writes to the model."""

import contextvars
import copy
import gc
import random
import threading
import tracemalloc
import types
import weakref

import numpy
import pytest
import torch
import torch.nn.functional as F
from support import assert_matches_plain_passes, assert_same, plain_pass, randomise_norms, relative_error
from torch import nn

import structdrop_fast as sd
from structdrop_fast._compiler import functions
from structdrop_fast._compiler.capture import cache


class Base(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.bn, self.drop = nn.Linear(8, 8), nn.BatchNorm1d(8), sd.Dropout()

    def forward(self, x):
        return self.drop(self.bn(self.linear(x)))


def with_closure():
    model = Base()
    model.forward = lambda x: model.drop(model.bn(x))
    return model


def with_wrapped_forward():
    model = Base()
    model.forward = torch.autocast("cpu", enabled=False)(model.forward)
    return model


class Collects(Base):
    def __init__(self):
        super().__init__()
        self.features = {}
        self.drop.register_forward_hook(lambda module, args, output: self.features.update(last=output))

    def forward(self, x):
        super().forward(x)
        return self.features["last"]


class Counts(Base):
    def forward(self, x):
        self.bn.num_batches_tracked.add_(1)
        return super().forward(x)


@pytest.mark.parametrize("make", [with_closure, with_wrapped_forward, Collects])
def test_closures_and_hooks_sample_and_leave_the_model_alone(make):
    model = make()
    before = copy.deepcopy(model.state_dict())
    for _ in range(2):
        assert_matches_plain_passes(model, torch.randn(4, 8), planned=make is not Collects)
    assert_same(model.state_dict(), before)
    assert all(module.training for module in model.modules())


def test_buffers_that_a_pass_writes_to_are_left_alone():
    model = Counts()
    sd.MonteCarlo(model, 3).sample(torch.randn(4, 8))
    assert model.bn.num_batches_tracked == 0


class Iterates(Base):
    def forward(self, x):
        return self.drop(x) * next(self.linear.parameters()).sum()


class Unpacks(Base):
    def forward(self, batch):
        return self.drop(batch.x * 2) + self.linear.bias


def test_no_tensor_is_frozen_into_a_plan():
    x = torch.randn(4, 8)
    for model, given in ((Iterates(), x), (Unpacks(), types.SimpleNamespace(x=x))):
        mc = sd.MonteCarlo(model, 2, seed=0)
        mc.sample(given)
        x.normal_()
        model.load_state_dict(Base().state_dict())
        assert_same(mc.sample(given)[1], plain_pass(model, given, sample=1))


def test_constants_made_in_forward_are_planned():
    class Constants(Base):
        def forward(self, x):
            return torch.arange(8.0).sqrt() * self.drop(x) + torch.ones(8)

    assert_matches_plain_passes(Constants(), torch.randn(4, 8))


def test_a_warm_up_on_zeros_does_not_pass_a_wrong_plan():
    class Scales(Base):
        def forward(self, x):
            return self.drop(x / 255 if isinstance(x, torch.Tensor) else x)

    mc, x = sd.MonteCarlo(Scales(), 2, seed=0), torch.randn(4, 8)
    mc.sample(torch.zeros(4, 8))
    assert_same(mc.sample(x)[1], plain_pass(mc.model, x, sample=1))


def test_a_mask_that_the_trace_misses_is_noticed_even_on_a_zero_branch():
    class Mine(sd.StochasticDepth):
        def forward(self, x):
            return super().forward(x)

    model, x = nn.Sequential(nn.Linear(8, 8, bias=False), Mine(0.5)), torch.randn(9, 8)
    nn.init.zeros_(model[0].weight)
    mc = sd.MonteCarlo(model, 2, seed=0)
    mc.sample(x)
    nn.init.eye_(model[0].weight)
    assert_same(mc.sample(x)[1], plain_pass(model, x, sample=1))


@pytest.mark.parametrize("make", [Base, Collects])
def test_explain_names_layers_that_never_run(make):
    model = make()
    model.spare = nn.Dropout()
    assert sd.MonteCarlo(model).explain(torch.randn(4, 8)).endswith("does not call them in eval mode: spare")


class Lambda(Base):
    def __init__(self, function, **attributes):
        super().__init__()
        self.function = function
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, x):
        return self.function(self, x)


def assert_fresh(mc, x):
    assert relative_error(mc.sample(x)[1], plain_pass(mc.model, x, sample=1)) < 1e-5


class Slotted:
    __slots__ = ("gain",)


class Plain:
    pass


class Tuned:
    gain = 1.0

    @property
    def doubled(self):
        return 2 * self.gain


GAIN = 1.0


def global_gain():
    return GAIN


def gain_of(owner, first):
    owner.gain = first
    return lambda value: setattr(owner, "gain", value)


def imported_gain():
    import test_staleness

    return test_staleness.GAIN


class Sized:
    def __len__(self):
        return int(GAIN)


def settings():
    """Each is a model, and a function that sets the number which it reads."""
    slotted, deep, box, own = Slotted(), Plain(), [1.0], type("Own", (Lambda,), {"gain": 1.0})
    deep.a = types.SimpleNamespace(b=Plain())
    slotted.gain = deep.a.b.gain = closed = 1.0
    array, table, tuned = numpy.ones(1), {"a": ([{"gain": 1.0}],)}, type("Sub", (Tuned,), {})

    variable, flat, empty, tensor = contextvars.ContextVar("gain", default=1.0), {"gain": 1.0}, Plain(), torch.ones(1)

    def set_global(value):
        globals()["GAIN"] = value

    def enclose(value):
        nonlocal closed
        closed = value

    def model(read, cls=Lambda, **attributes):
        return cls(lambda m, x: m.drop(x) * read(m), **attributes)

    return {
        "class attribute": (model(lambda m: m.gain, own), lambda v: setattr(own, "gain", v)),
        "inherited, by a property": (model(lambda m: m.o.doubled, o=tuned()), lambda v: setattr(tuned, "gain", v)),
        "slot": (model(lambda m: m.o.gain, o=slotted), lambda v: setattr(slotted, "gain", v)),
        "deep field": (model(lambda m: m.o.a.b.gain, o=deep), lambda v: setattr(deep.a.b, "gain", v)),
        "container": (model(lambda m: m.o["a"][0][0]["gain"], o=table), lambda v: table["a"][0][0].update(gain=v)),
        "array": (model(lambda m: float(m.o[0]), o=array), array.fill),
        "closed list": (model(lambda m: box[-1]), box.append),
        "closure": (model(lambda m: closed), enclose),
        "global": (model(lambda m: global_gain()), set_global),
        "imported in the function": (model(lambda m: imported_gain()), set_global),
        "read by an operator": (model(lambda m: len(m.o), o=Sized()), set_global),
        "context variable": (model(lambda m: variable.get()), variable.set),
        "read-only view": (model(lambda m: m.o["gain"], o=types.MappingProxyType(flat)), lambda v: flat.update(gain=v)),
        "weak reference": (model(lambda m: m.o().gain, o=weakref.ref(slotless := Plain())), gain_of(slotless, 1.0)),
        "new attribute": (model(lambda m: getattr(empty, "gain", 1.0)), lambda v: setattr(empty, "gain", v)),
        "on a tensor": (model(lambda m: m.o.gain, o=tensor), gain_of(tensor, 1.0)),
        "on a function": (model(lambda m: enclose.gain), gain_of(enclose, 1.0)),
        "gradient": (
            model(lambda m: 1 if m.o.grad is None else m.o.grad, o=(weight := torch.ones(1))),
            lambda v: setattr(weight, "grad", torch.tensor([v])),
        ),
    }


@pytest.mark.parametrize("name", settings())
def test_a_changed_setting_counts(name):
    globals()["GAIN"] = 1.0
    model, change = settings()[name]
    mc, x = sd.MonteCarlo(model, 2, seed=0), torch.randn(4, 8)
    for value in (2.0, 3.0):
        before = mc.sample(x)
        change(value)
        assert relative_error(mc.sample(x), before) > 0.1
        assert_fresh(mc, 100 * x)
    assert ("opaque:" in mc.explain(x)) == (name == "gradient")


@pytest.fixture
def recordings(monkeypatch):
    seen, record = [], cache.record
    monkeypatch.setattr(cache, "record", lambda *args: seen.append(1) or record(*args))
    return seen


def test_an_unchanged_model_is_recorded_once_for_each_shape(recordings):
    model = Base()
    model.mc = sd.MonteCarlo(model, 2, seed=0)
    for _ in range(3):
        model.load_state_dict(Base().state_dict())
        model.linear.weight.data = torch.randn(8, 8)
        for rows in (3, 4):
            assert_fresh(model.mc, torch.randn(rows, 8))
    assert len(recordings) == 2


data = []


def test_a_global_that_is_named_like_an_attribute_is_not_watched(recordings):
    mc = sd.MonteCarlo(Lambda(lambda m, x: m.drop(x.data)), 2, seed=0)
    for _ in range(3):
        data.append(mc.sample(torch.randn(4, 8)))
    assert len(recordings) == 1


def test_a_lazy_mapping_is_not_loaded():
    lazy = type("Lazy", (dict,), {"values": None, "items": None, "keys": None, "__iter__": None})(a=1)
    assert_matches_plain_passes(Lambda(lambda m, x: m.drop(x) * m.table["a"], table=lazy), torch.randn(4, 8))


def test_a_lightning_step_is_not_followed_into_its_trainer(recordings):
    class Steps(Base):
        def predict_step(self, x):
            return data

    model = Steps()
    model._current_fx_name = "predict_step"
    mc = sd.MonteCarlo(model, 2, seed=0)
    for _ in range(3):
        data.append(mc.sample(torch.randn(4, 8)))
    assert len(recordings) == 1


def test_a_tensor_that_is_given_twice_is_one_tensor():
    class Pair(Base):
        def forward(self, a, b):
            return self.drop(a) * (2 if a is b else 3) + b

    mc, (x, y) = sd.MonteCarlo(Pair(), 2, seed=0), torch.randn(2, 4, 8)
    for pair in ((x, x), (x, y), (y, y)):
        with sd.sampling(mc.model, seed=0, sample=1):
            expected = mc.model(*pair)
        torch.testing.assert_close(mc.sample(*pair)[1], expected)
        torch.testing.assert_close(list(mc.iter_samples(*pair))[1], expected)


@pytest.mark.filterwarnings("ignore:most of the work")
@pytest.mark.parametrize("masked_first", [False, True])
def test_packed_sequences_of_other_lengths(masked_first):
    class Packs(Base):
        def forward(self, x, lengths):
            packed = nn.utils.rnn.pack_padded_sequence(self.drop(x) if masked_first else x, lengths)
            return self.drop(nn.utils.rnn.pad_packed_sequence(self.gru(packed)[0])[0])

    model, x = Packs(), torch.randn(5, 3, 8)
    model.gru = nn.GRU(8, 8)
    mc = sd.MonteCarlo(model, 2, seed=0)
    for lengths in torch.tensor([[5, 3, 2], [5, 4, 1]]):  # of the same sum and maximum
        assert relative_error(mc.sample(x, lengths)[1], plain_pass(model, x, lengths, sample=1)) < 1e-5
    assert ("opaque:" in mc.explain(x, lengths)) == masked_first


def test_the_cache_is_bounded_and_keeps_what_is_in_use(recordings, monkeypatch):
    monkeypatch.setattr(cache, "_MOST_SIGNATURES", 16)
    mc = sd.MonteCarlo(Base(), 2, seed=0)
    for rows in range(2, 40):
        mc(torch.randn(1, 8)), mc(torch.randn(rows, 8))
    assert (len(mc._engine._cache._entries), len(recordings)) == (16, 39)


LARGE = 1 << 18
ARRAY_PLACES = {
    "attribute": (lambda a: {"table": a}, lambda m: m.table),
    "list": (lambda a: {"table": [None, {"a": a}]}, lambda m: m.table[1]["a"]),
    "namespace": (lambda a: {"table": types.SimpleNamespace(a=a)}, lambda m: m.table.a),
    "object": (lambda a: {"table": (o := Plain(), setattr(o, "a", a))[0]}, lambda m: m.table.a),
    "computed name": (lambda a: {"table7": a}, lambda m: getattr(m, f"table{len('seventh')}")),
}


@pytest.mark.parametrize("place", ARRAY_PLACES)
def test_a_large_array_is_compared_only_once_a_pass_reads_it(place, recordings):
    (attributes, read), array = ARRAY_PLACES[place], numpy.ones(LARGE, numpy.float32)
    model = Lambda(lambda m, x: m.drop(x) * float(read(m)[-1] if x.sum() > 0 else 1), **attributes(array))
    mc, x = sd.MonteCarlo(model, 2, seed=0), torch.rand(4, 8)
    mc.sample(-x)
    tracemalloc.start()
    array[-1] = 2
    mc.sample(-x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (peak < LARGE, len(recordings)) == (True, 1)
    for array[-1] in (3, 4):
        assert_fresh(mc, x)
    assert not {"table", "table7", "a"} & {*vars(Lambda), *vars(Plain)}


@pytest.mark.parametrize("read", [lambda m: m.other[0], lambda m: m.table[0], lambda m: vars(m)["table"][0]])
def test_a_large_array_that_is_read_by_another_way_counts(read):
    arrays = [numpy.ones(LARGE)]
    mc = sd.MonteCarlo(Lambda(lambda m, x: m.drop(x) * read(m).max(), table=arrays, other=arrays), 2, seed=0)
    for arrays[0][5] in (2, 3):
        assert_fresh(mc, torch.randn(4, 8))


@pytest.mark.parametrize("hooked", [False, True])
def test_tensors_can_be_swapped_after_a_call(hooked):
    model = Lambda(
        lambda m, x: m.drop(m.bn(m.linear(m.conv(m.drop(x[..., None, None])).flatten(1))) @ m.linear.weight.T)
    )
    model.conv, x = nn.Conv2d(8, 8, 1), torch.randn(4, 8)
    model.bn.register_forward_hook(lambda *_: None) if hooked else None
    mc = sd.MonteCarlo(model, 2, seed=0)
    gc.disable()
    try:
        for _ in range(2):
            assert_fresh(mc, x)
            for tensor in (x, *model.state_dict(keep_vars=True).values()):
                other = tensor.detach() + 1
                torch.utils.swap_tensors(tensor, nn.Parameter(other) if isinstance(tensor, nn.Parameter) else other)
    finally:
        gc.enable()


def doubling(m, x):
    x.contiguous().mul_(2)
    x.reshape(-1).add_(1)
    x.flatten(0, 1).add_(3)
    return m.drop(x * 1)


@pytest.mark.filterwarnings("ignore:most of the work")
@pytest.mark.parametrize("how", ["planned", "opaque part", "plain passes"])
@pytest.mark.parametrize(
    "view",
    [
        lambda x: x[:, :, :3],
        lambda x: x[::2],
        lambda x: x[..., ::2],
        lambda x: x[1:],
        lambda x: x[:, 1:].mT,
        lambda x: x[:, :1],
    ],
)
def test_a_slice_is_copied_where_a_plain_pass_copies_it(view, how):
    def reading(m, x):
        return (y := doubling(m, x)) * bool(y.sum() > -1e9)

    model = Lambda(doubling if how == "planned" else reading)
    if how == "opaque part":
        model = Lambda(lambda m, x: m.inner(x), inner=model)
    whole, mc = torch.randn(4, 5, 6), sd.MonteCarlo(model, 2, seed=0)
    before = whole.clone()
    with sd.sampling(model, seed=0, sample=1):
        expected = model(view(whole.clone()))
    for _ in range(2):
        torch.testing.assert_close(mc.sample(view(whole))[1], expected)
    torch.testing.assert_close(list(mc.iter_samples(view(whole)))[1], expected)
    assert_same(whole, before)


def test_a_weight_of_another_type_is_seen():
    mc = sd.MonteCarlo(Lambda(lambda m, x: m.drop(x).to(m.linear.weight.dtype)), 2, seed=0)
    mc.sample(torch.randn(4, 8))
    mc.model.linear.double()
    assert mc.sample(torch.randn(4, 8)).dtype == torch.float64


@pytest.mark.parametrize(
    "function",
    [
        lambda m, x: m.drop(x) * (2 if x.abs().max() > 50 else 3),
        lambda m, x: m.drop(m.linear(x / x.abs().max().item())),
        lambda m, x: m.drop(x) * x[0].tolist()[0],
        lambda m, x: m.drop(x) * torch.from_numpy(numpy.sqrt(x.abs().numpy())),
        lambda m, x: m.drop(x) * torch.tensor([x.max()]),
        lambda m, x: m.drop(x) * torch.Tensor([x.max()]),
        lambda m, x: m.drop(x)[:, [x[0].argmax(), x[1].argmax()]],
        lambda m, x: m.drop(x) * len(x[x.abs() > 1]),
        lambda m, x: m.drop(x) * len(x.tensor_split(1 + (x.abs().max() > 50).long()[None])[0]),
        lambda m, x: m.drop(x) * len((x > 1).nonzero()),
        lambda m, x: m.drop(x) * len(f"{x.abs().max():.0f}"),
        lambda m, x: m.drop(x) * (1 + torch.equal(x, x.clamp(-20, 20))),
    ],
)
def test_what_python_reads_of_the_input_is_read_again(function):
    mc = sd.MonteCarlo(Lambda(function), 2, seed=0)
    for scale in (1, 100, 1, 100):
        assert_fresh(mc, scale * torch.randn(4, 8))


def test_each_branch_keeps_its_plan(recordings):
    mc = sd.MonteCarlo(Lambda(lambda m, x: m.drop(x if x.sum() > 0 else m.linear(x))), 2, seed=0)
    for sign in (1, -1) * 3:
        assert_fresh(mc, sign * torch.rand(4, 8))
    assert len(recordings) == 2


@pytest.mark.parametrize(
    "check", [lambda x: torch._assert((x < 50).all(), "large"), lambda x: torch._assert_async((x < 50).all(), "large")]
)
@pytest.mark.parametrize("masked", [False, True])
def test_assertions_still_raise(check, masked):
    mc = sd.MonteCarlo(Lambda(lambda m, x: (check(m.drop(x) if masked else x), m.drop(x))[1]), 2, seed=0)
    assert_fresh(mc, torch.randn(4, 8))
    with pytest.raises((AssertionError, RuntimeError), match="large"):
        mc(torch.full((4, 8), 100.0))
    assert "plain passes" not in mc.explain(torch.randn(4, 8))


def counting(m, x):
    m.count += 1
    m.history.append(x)
    m.bn.running_mean = m.bn.running_mean + 1
    return m.bn(m.drop(x)) * m.count


def clipping(m, x):
    m.linear.weight.data.mul_(0.5)
    m.linear.bias.data = m.linear.bias + 1
    return m.linear(m.drop(x))


def observed(m, x):
    return m.observer(m.drop(m.observer(x)))


@pytest.mark.parametrize("reads", [False, True])
@pytest.mark.parametrize(
    "function",
    [
        lambda m, x: m.bn(F.batch_norm(m.drop(x), m.bn.running_mean, m.bn.running_var, training=True)),
        lambda m, x: m.drop(F.batch_norm(x, m.bn.running_mean, m.bn.running_var, training=True)),
        lambda m, x: m.drop(F.embedding((x > 0).long(), m.linear.weight, max_norm=0.1)),
        counting,
        clipping,
        observed,
    ],
)
def test_a_pass_that_writes_leaves_the_model_alone(function, reads):
    def forward(m, x):
        return (y := function(m, x)) * (bool(y.sum() > -1e9) if reads else 1)

    model = Lambda(forward, count=1, history=[], observer=torch.ao.quantization.FakeQuantize())
    before, mc = copy.deepcopy(model), sd.MonteCarlo(model, 3, seed=0)
    for scale in (1, 100):
        x = scale * torch.randn(4, 8)
        assert relative_error(mc.sample(x)[2], plain_pass(copy.deepcopy(before), x, sample=2)) < 1e-5
        assert_same(model.state_dict(), before.state_dict())
        assert (model.count, model.history) == (1, [])


def test_a_part_outside_autocast_stays_float32():
    def forward(m, x):
        with torch.autocast("cpu", enabled=False):
            y = m.conv(m.drop(x).float())
        return y, m.conv(y)

    mc, x = sd.MonteCarlo(Lambda(forward, conv=nn.Conv2d(8, 8, 3)), 2, seed=0), torch.randn(2, 8, 9, 9)
    with torch.autocast("cpu"):
        mc.model(x)  # which leaves a cast weight in autocast's cache
        mc.sample(x)
    mc.model.conv.weight.data.neg_()
    with torch.autocast("cpu"):
        (exact, half), plain = mc.sample(x), plain_pass(mc.model, x, sample=1)
        assert "opaque:" not in mc.explain(x)
    assert (exact.dtype, half.dtype) == (torch.float32, torch.bfloat16)
    assert relative_error(exact[1], plain[0]) < 1e-5
    assert relative_error(half[1], plain[1]) < 2**-6


def test_another_threads_random_numbers_do_not_matter():
    started, stop = threading.Event(), threading.Event()

    def draw():
        while not stop.is_set():
            torch.rand(3), random.random(), numpy.random.rand()
            started.set()

    thread = threading.Thread(target=draw)
    thread.start()
    try:
        started.wait()
        assert_matches_plain_passes(sd.models.preact_resnet(18, 4, width=4), torch.randn(1, 3, 8, 8))
    finally:
        stop.set()
        thread.join()


@pytest.mark.parametrize("autocast", [False, True])
def test_a_deep_plan_in_bfloat16_is_kept(autocast):
    model = randomise_norms(sd.models.preact_resnet(50, 10, dropout="channel", width=8)).eval()
    model = model if autocast else model.bfloat16()
    for _ in range(6):
        x = torch.randn(1, 3, 16, 16).to(torch.float32 if autocast else torch.bfloat16)
        with torch.autocast("cpu", enabled=autocast):
            assert "opaque:" not in sd.MonteCarlo(model, 1).explain(x)


@pytest.mark.parametrize(("dtype", "fault"), [(torch.float32, 1.001), (torch.bfloat16, 1.3)])
def test_a_wrong_plan_is_not_used_and_says_so(dtype, fault, monkeypatch):
    model, x = nn.Sequential(sd.Dropout(), nn.GroupNorm(2, 8)).to(dtype), torch.randn(4, 8, 5).to(dtype)
    wrong = types.SimpleNamespace(group_norm=lambda *args: fault * torch.group_norm(*args))
    monkeypatch.setattr(functions, "torch", type("Torch", (), {**vars(torch), **vars(wrong)}))
    mc = sd.MonteCarlo(model, 2, seed=0)
    with pytest.warns(UserWarning, match="another result than a plain pass"):
        assert_fresh(mc, x)
    assert "2 plain passes" in mc.explain(x)
