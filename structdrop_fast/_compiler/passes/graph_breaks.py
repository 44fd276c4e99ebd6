"""Cuts the opaque parts out of a trace: the smallest calls that hold its breaks, and that nothing leaks in or out of.

The model's own Python runs such a call for each sample. Modules that it calls before its first graph break are not run
again, but take their results from the plan.
"""

import bisect
from collections import Counter
from collections.abc import Callable, Iterator, Sequence

from torch import nn

from ... import _tree
from .. import functions
from ..graph import Call, Graph, GraphBreak, Guard, Lifetime, Node, Opaque, Trace, Value, needed, reached

Span = Callable[[Call], list[Node]]


def graph_breaks(trace: Trace, breaks: Sequence[GraphBreak], continuous_reads: bool) -> Graph:
    """The trace as a graph. With `continuous_reads`, those are breaks and not guards."""
    breaks, times = list(breaks), [node.time for node in trace.nodes]

    def span(call: Call) -> list[Node]:
        return trace.nodes[bisect.bisect_left(times, call.start) : bisect.bisect_right(times, call.stop)]

    while True:
        parts = _outermost(breaks)
        nodes, outputs = _assemble(trace, parts, span) if parts else (trace.nodes, _results(trace.root))
        nodes = needed(nodes, outputs)
        more = [parts[call]._replace(call=call.parent) for call in _leaky(nodes, outputs, parts, span) if call.parent]
        more = more or list(_unguardable(nodes, trace.inputs if continuous_reads else []))
        if not more:
            return Graph(tuple(trace.inputs), tuple(nodes), tuple(outputs))
        breaks += more


def _unguardable(nodes: list[Node], inputs: Sequence[Value]) -> Iterator[GraphBreak]:
    guards = [node for node in nodes if isinstance(node.op, Guard)]
    sampled, varying = (reached(nodes), reached(nodes, inputs)) if guards else (set(), set())
    for node in guards:
        if not (varying if node.op.continuous else sampled).isdisjoint(node.inputs):
            which = "the input" if sampled.isdisjoint(node.inputs) else "the sample"
            yield GraphBreak(node.call, node.time, f"its Python reads a value that depends on {which}")


def _outermost(breaks: Sequence[GraphBreak]) -> dict[Call, GraphBreak]:
    """The opaque calls, in order, each with its first graph break."""
    calls = {cause.call for cause in breaks}
    parts: dict[Call, GraphBreak] = {}
    for cause in sorted(breaks, key=lambda cause: cause.time):
        parts.setdefault([call for call in cause.call.ancestry() if call in calls][-1], cause)
    return dict(sorted(parts.items(), key=lambda part: part[0].start))


def _results(call: Call) -> list[Value]:
    return [*_tree.leaves(call.result, Value), *call.overwritten.values()]


def _assemble(trace: Trace, parts: dict[Call, GraphBreak], span: Span) -> tuple[list[Node], list[Value]]:
    inside = {node for call in parts for node in span(call)}
    nodes = [node for node in trace.nodes if node not in inside]
    for call, cause in parts.items():
        planned, opaque = _opaque(trace, call, cause, span)
        nodes += [*planned, opaque]
    # Later nodes read what the part gives in each sample, and not what the plan computes in it.
    renamed: dict[Value, Value] = {}
    ordered = []
    for node in sorted(nodes, key=lambda node: node.time):
        ordered.append(node.reading(renamed))
        renamed.update(zip(node.op.outputs, node.outputs, strict=True) if isinstance(node.op, Opaque) else ())
    outputs = [] if trace.root in parts else [renamed.get(value, value) for value in _results(trace.root)]
    return ordered, outputs


def _opaque(trace: Trace, call: Call, cause: GraphBreak, span: Span) -> tuple[list[Node], Node]:
    """The nodes of the call that stay in the plan, and its own node."""

    def drawn(start: int, stop: float) -> Counter[int]:
        return Counter(site for time, site in trace.draws if start <= time <= stop)

    made, planned_calls, wanted = _precomputable(trace, call, cause.time, span)
    precomputed: dict[nn.Module, list[tuple[Call, Counter[int]] | None]] = {}
    for child in made:
        if child.kind == "module" and any(other.target is child.target for other in planned_calls):
            result = (child, drawn(child.start, child.stop)) if child in planned_calls else None
            precomputed.setdefault(child.target, []).append(result)  # type: ignore[arg-type]
    inputs = list(dict.fromkeys([*_tree.leaves(call.arguments, Value), *wanted]))
    outputs = [] if call is trace.root else _results(call)
    until = drawn(0, call.stop)
    after = {site: until[site] for site in drawn(call.stop, float("inf"))}
    op = Opaque(call, cause, precomputed, inputs, outputs, drawn(0, call.start), after)
    work = sum(node.work for node in span(call)) - sum(node.work for child in planned_calls for node in span(child))
    node = Node(op, tuple(inputs), {}, tuple(Value(value.type) for value in outputs), call, call.stop, work)
    return [node for node in span(call) if planned_calls and node.time < cause.time], node


def _precomputable(trace: Trace, call: Call, until: int, span: Span) -> tuple[list[Call], list[Call], list[Value]]:
    """The calls that are made before the time `until`, those of them that can be precomputed, and the values wanted.

    A result that only precomputed calls read, and that is dead by then, need not be computed.
    """
    refused: set[Call] = set()

    def calls_in(parent: Call) -> Iterator[tuple[Call, bool]]:
        for child in parent.children:
            if child.start < until:
                fits = child.kind == "module" and child.stop <= until and child.separable and child not in refused
                fits = fits and trace.changed.isdisjoint(child.target.modules() if trace.changed else ())  # type: ignore[attr-defined]
                yield child, fits
                yield from () if fits else calls_in(child)

    while True:
        made = dict(calls_in(call))
        planned_calls = [child for child, fits in made.items() if fits]
        skipped = {node for child in planned_calls for node in span(child)}
        read = {value.life for node in span(call) if node not in skipped for value in node.inputs}

        def matters(life: Lifetime, read: set[Lifetime] = read) -> bool:
            return life in read or life.dead > until

        before = len(refused)
        for child in planned_calls:
            results = {value.life for value in _tree.leaves(child.result, Value)}
            written = {life for node in span(child) for life in node.writes}
            born = {value.life for node in span(child) for value in node.outputs if value.life.born >= child.start}
            # Its result is a copy: it can neither alias nor overwrite what is older, nor leave anything else behind.
            if any(map(matters, (results | written) - born)) or any(map(matters, born - results)):
                refused.add(child)
        if len(refused) == before:
            values = [value for child in planned_calls for value in _tree.leaves(child.result, Value)]
            return list(made), planned_calls, [value for value in values if matters(value.life)]


def _leaky(nodes: list[Node], outputs: list[Value], parts: dict[Call, GraphBreak], span: Span) -> Iterator[Call]:
    """The parts that a tensor enters or leaves other than as an argument or a result."""
    last_read = {value: node for node in nodes for value in node.inputs} if parts else {}
    for call in parts:
        own = {value for node in span(call) for value in node.outputs}
        known = own.union(_tree.leaves(call.arguments, Value))
        reads = [node for node in span(call) if node.op not in (functions.window, functions.scatter)]
        enters = any(value not in known and value.stored is None for node in reads for value in node.inputs)
        leaves = any(value in last_read and last_read[value].time > call.stop for value in own)
        if enters or leaves or not own.isdisjoint(outputs) or not call.separable:
            yield call
