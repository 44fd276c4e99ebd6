"""Ctrl-C, a fork and a lack of memory leave the model, torch and the plan as they were."""

import itertools
import os
import signal
import sys
import threading

import numpy
import pytest
import torch
import torch.nn.functional as F
from support import assert_same
from torch import nn
from torch._dynamo import eval_frame
from torch.utils import _python_dispatch, checkpoint

import structdrop_fast as sd
from structdrop_fast import _undo
from structdrop_fast._compiler.capture import sandbox
from structdrop_fast._compiler.plan import Plan
from structdrop_fast._keys import state
from structdrop_fast.mc._reduce.moments import Moments

pytestmark = pytest.mark.filterwarnings("ignore:most of the work")

X = torch.linspace(-1, 1, 8).view(2, 4)


class Model(nn.Module):
    """With all that a call changes for a while: flags, buffers, an attribute, a weight, and a hook's table."""

    def __init__(self):
        super().__init__()
        self.norm, self.drop, self.last = nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 3)
        self.last.register_forward_hook(lambda *_: None)
        self.table, self.pause = numpy.zeros(1 << 14), None

    def train(self, mode=True):
        return super().train(mode)

    def forward(self, x):
        self.norm.weight.data.mul_(2)
        if self.pause:
            self.pause()
        return self.last(F.dropout(self.drop(self.norm(x)), 0.1, self.training))


def everything(model):
    tables = [table for m in model.modules() for table in (vars(m), m._forward_hooks, m._forward_pre_hooks, m._buffers)]
    classes = (nn.Module, Model, checkpoint.CheckpointFunction, checkpoint._CheckpointFrame)
    return {
        "model": [{key: id(value) for key, value in table.items()} for table in tables],
        "values": [x.tolist() for x in model.state_dict().values()],
        "classes": [dict(vars(kind)) for kind in classes],
        "grad": (torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch.is_autocast_cache_enabled()),
        "modes": (torch._C._len_torch_function_stack(), torch._C._len_torch_dispatch_stack()),
        "enabled": (torch._C._is_torch_function_enabled(), _python_dispatch.is_in_torch_dispatch_mode()),
        "keys": str((torch._C._dispatch_tls_local_include_set(), torch._C._dispatch_tls_local_exclude_set())),
        "stance": eval_frame._stance.stance,
        "ours": (state.current.get(), len(state.open_contexts), len(_undo._open), sandbox.lock._is_owned()),
    }


def interrupted(function, at):
    """Raises KeyboardInterrupt at a place where Python handles signals. Returns that error, and the places passed."""
    places = itertools.count()

    def profile(frame, event, _):
        if event in ("call", "c_return") and next(places) == at:
            raise KeyboardInterrupt

    try:
        sys.setprofile(profile)
        function()
        sys.setprofile(None)
    except KeyboardInterrupt as error:
        return error, at
    return None, next(places)


def first_call(mc):
    mc._engine = type(mc._engine)()
    mc(X)


CALLS = {
    "first call": first_call,
    "later call": lambda mc: mc(X),
    "iter_samples": lambda mc: list(mc.iter_samples(X)),
    "explain": lambda mc: mc.explain(X),
    "ensemble": lambda mc: sd.DeepEnsemble([mc.model.last]).sample(X),
}


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # as in a finaliser
@pytest.mark.parametrize("name", CALLS)
def test_ctrl_c_at_any_moment_does_no_damage(name):
    model = Model()
    mc = sd.MonteCarlo(model, 2, seed=0)
    expected, before = mc.sample(X), everything(model)
    CALLS[name](mc)
    _, places = interrupted(lambda: CALLS[name](mc), -1)
    for at in range(0, places, max(1, places // 100)):
        error, _ = interrupted(lambda: CALLS[name](mc), at)
        assert everything(model) == before, at  # while the traceback is kept, as a notebook keeps it
        del error
        assert everything(model) == before, at
        assert_same(mc.sample(X), expected)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_ctrl_c_in_a_sampling_context_does_no_damage():
    model = Model()
    model.forward = lambda x: F.dropout(model.drop(x), 0.1, model.training)

    def call():
        with sd.sampling(model, seed=0):
            model(X)

    call()
    before = everything(model)
    for at in range(0, interrupted(call, -1)[1], 3):
        interrupted(call, at)
        assert everything(model) == before, at


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_child_forked_while_another_thread_traces_has_a_whole_model(threads):
    threads(1)
    model, inside, go = Model(), threading.Event(), threading.Event()
    expected, parent = sd.MonteCarlo(model, 2, seed=0).sample(X), os.getpid()
    model.pause = lambda: os.getpid() == parent and (inside.set(), go.wait())
    before, thread = everything(model), threading.Thread(target=sd.MonteCarlo(model, 2), args=(X,))
    thread.start()
    inside.wait()
    if (child := os.fork()) == 0:
        try:
            signal.alarm(60)
            whole = everything(model) == before
            os._exit(0 if whole and torch.equal(sd.MonteCarlo(model, 2, seed=0).sample(X), expected) else 1)
        finally:
            os._exit(2)
    go.set()
    thread.join()
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.parametrize("place", ["chunk", "statistics"])
def test_a_lack_of_memory_halves_the_chunks_of_that_call_only(place, monkeypatch):
    mc = sd.MonteCarlo(nn.Sequential(nn.Linear(4, 8), sd.Dropout(), nn.Linear(8, 3)), 16, seed=0)
    expected, sizes, most = mc(X), [], [4]
    owner, name = (Plan, "chunks") if place == "chunk" else (Moments, "add")
    original = getattr(owner, name)

    def limited(self, *args):
        sizes.append(args[-1] if place == "chunk" else len(args[0]))
        if sizes[-1] > most[0]:
            torch.empty(1 << 60, dtype=torch.uint8)  # torch's own error
        return original(self, *args)

    monkeypatch.setattr(owner, name, limited)
    torch.testing.assert_close(mc(X).mean, expected.mean)
    most[0] = 0
    with pytest.raises(RuntimeError, match="memory"):
        mc(X)
    most[0] = 16
    assert_same(mc(X).mean, expected.mean)
    assert sizes == [16, 8, 4, 4, 4, 4, 16, 8, 4, 2, 1, 16]
    assert "plain passes" not in mc.explain(X)
