"""Records sample 0, as a plain pass of the model itself."""

import contextlib
import random
import threading
from collections.abc import Iterator

import numpy
import torch
from torch import Tensor

from ... import _tree
from ..._keys import Key
from ..._tree import Tree
from ...nn._sites import is_named, masking_of
from ..graph import GraphBreak, Trace, Value, needed
from .calls import Calls
from .guards import CONSTANTS, state_of
from .memory import is_plain
from .ops import Ops, Reads
from .sandbox import ModelInfo, Sandbox, Snapshot, copied


def record(info: ModelInfo, inputs: Tree, key: Key) -> tuple[Trace, Tree]:
    """The trace, and the pass's output."""
    sandbox, generators = Sandbox(info, key), _global_generators()
    with without_cached_casts(), sandbox.entered():
        calls, (args, kwargs) = Calls(sandbox), copied(inputs)
        trace, ops = calls.trace, Ops(calls)
        with torch._C.DisableTorchFunction():
            for x in _tree.leaves((args, kwargs), Tensor):
                trace.inputs.append(calls.memory.define(x, 0) if is_plain(x) else Value.of(torch.empty(0)))
        # The model's own `eval()` is recorded too, since it may merge weights.
        with calls.following(), ops, Reads(calls, ops), sandbox.sampling(trace.left_off):
            before, attributes = info.guards.renewed(), Snapshot(info)
            output = info.model(*args, **kwargs)
            with calls.unobserved():
                output = calls.copy_of(_finish(calls, output))
                trace.changed = attributes.restore()
                trace.writes |= bool(trace.changed)
                clean = before.holds()
            trace.root.stop, end = calls.time + 1, len(trace.nodes)
        del trace.nodes[end:], args, kwargs

    for value, reference in calls.memory.external:
        value.stored = reference()
    _add_late_breaks(calls, ops, info)
    if threading.active_count() == 1 and not trace.random and generators != _global_generators():
        trace.random = True
        calls.break_whole_graph("it draws random numbers of its own")
    if trace.breaks and (trace.changed or not clean):  # an opaque part may pass something on that way
        trace.breaks.append(GraphBreak(trace.root, *min(cause[1:] for cause in trace.breaks)))
    del calls.memory  # a cycle, which would keep the copies of the buffers
    return trace, output


def _finish(calls: Calls, output: Tree) -> Tree:
    calls.finish(calls.trace.root, [], output)
    for leaf in _tree.leaves(calls.trace.root.result):
        if not isinstance(leaf, (Value, torch.Size, *CONSTANTS)):
            calls.break_graph(f"its output holds a {type(leaf).__name__}, which only its own code can make")
    return output


def _add_late_breaks(calls: Calls, ops: Ops, info: ModelInfo) -> None:
    trace, model = calls.trace, info.model
    outputs = _tree.leaves(trace.root.result, Value)
    read = {*outputs, *[value for node in needed(trace.nodes, outputs) for value in node.inputs]}
    if any(value in read and value.stored is None for value, _ in calls.memory.external):
        calls.break_whole_graph("it computes with a tensor that was made out of PyTorch's sight, as in another thread")
    for value, name in ops.uninitialised:
        if value in read and value.numel and value.life.written < 0:
            calls.break_whole_graph(f"{name} fills a tensor out of PyTorch's sight")
    if info.guards.unseeded or (is_named(model, info.extra_layers) and masking_of(model) is None):
        trace.random = True
        calls.break_whole_graph("it draws random numbers of its own")


def _global_generators() -> list[object]:
    return [random.getstate(), state_of(numpy.random.mtrand._rand)]


@contextlib.contextmanager
def without_cached_casts() -> Iterator[None]:
    """A weight that autocast has cast before would look like a constant."""
    cached = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(cached)
