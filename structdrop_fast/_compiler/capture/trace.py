"""Records sample 0, as a plain pass of the model itself."""

import random
import threading

import numpy
import torch
from torch import Tensor
from torch._C import DisableTorchFunction, _DisableTorchDispatch

from ... import _tree
from ..._keys import Key
from ..._tree import Inputs, Tree
from ..._undo import Undo
from ...nn._sites import is_named, masking_of
from ..graph import GraphBreak, Trace, Value, needed
from .calls import Calls
from .guards import CONSTANTS, is_plain, state_of
from .ops import Ops, Reads
from .sandbox import ModelInfo, Sandbox, Snapshot, copied, stop_caching_casts


def record(info: ModelInfo, inputs: Inputs, key: Key) -> tuple[Trace, Tree]:
    """The trace, and the pass's output."""
    sandbox, generators = Sandbox(info, key), _global_generators()
    with Undo() as cleanup:
        with sandbox.entered(), Undo() as undo:
            calls, (args, kwargs) = Calls(sandbox), copied(inputs)
            cleanup.callback(calls.memory.clear)
            trace, ops = calls.trace, Ops(calls)
            with DisableTorchFunction():
                for x in _tree.leaves((args, kwargs), Tensor):
                    trace.inputs.append(calls.memory.define(x, 0) if is_plain(x) else Value.of(torch.empty(0)))
            stop_caching_casts(undo)
            calls.follow(undo)
            info.guards.note_array_reads(undo)
            undo.push_mode(ops)
            undo.push_mode(Reads(calls, ops))
            with sandbox.sampling():  # the model's own `eval()` is recorded too, since it may merge weights
                before, attributes = info.guards.renewed(), Snapshot(info)
                output = info.model(*args, **kwargs)
                with DisableTorchFunction(), _DisableTorchDispatch():
                    output = calls.copy_of(_finish(calls, output))
                    trace.changed = attributes.restore()
                    trace.writes |= bool(trace.changed)
                    clean = before.holds()
                trace.root.stop, end = calls.time + 1, len(trace.nodes)
            del trace.nodes[end:], args, kwargs
        external = calls.memory.resolve_external()

    _add_late_breaks(calls, ops, info, external)
    if threading.active_count() == 1 and not trace.random and generators != _global_generators():
        trace.random = True
        calls.break_whole_graph("it draws random numbers of its own")
    if trace.breaks and (trace.changed or not clean):  # an opaque part may pass something on that way
        trace.breaks.append(GraphBreak(trace.root, *min(cause[1:] for cause in trace.breaks)))
    return trace, output


def _finish(calls: Calls, output: Tree) -> Tree:
    calls.finish(calls.trace.root, [], output)
    for leaf in _tree.leaves(calls.trace.root.result):
        if not isinstance(leaf, (Value, torch.Size, *CONSTANTS)):
            calls.break_graph(f"its output holds a {type(leaf).__name__}, which only its own code can make")
    return output


def _add_late_breaks(calls: Calls, ops: Ops, info: ModelInfo, external: list[Value]) -> None:
    trace, model = calls.trace, info.model
    outputs = _tree.leaves(trace.root.result, Value)
    read = {*outputs, *[value for node in needed(trace.nodes, outputs) for value in node.inputs]}
    if any(value in read and value.stored is None for value in external):
        calls.break_whole_graph("it computes with a tensor that was made out of PyTorch's sight, as in another thread")
    for value, name in ops.uninitialised:
        if value in read and value.numel and value.life.written < 0:
            calls.break_whole_graph(f"{name} fills a tensor out of PyTorch's sight")
    if info.guards.unseeded or (is_named(model, info.extra_layers) and masking_of(model) is None):
        trace.random = True
        calls.break_whole_graph("it draws random numbers of its own")


def _global_generators() -> list[object]:
    return [random.getstate(), state_of(numpy.random.mtrand._rand)]
