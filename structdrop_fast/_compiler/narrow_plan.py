"""A plan whose sampled products run in narrow number formats, and the choice of those by speed."""

import functools
from collections import defaultdict
from collections.abc import Mapping

import torch
from torch import Tensor

from .. import _tree
from .._cache import LRUCache
from .._ir.formats import EXACT, FORMATS
from .._ir.ops import FusedOp
from .._kernels import select
from .._kernels.workspace import PackedWeights, Workspace
from .._keys import Key
from .._tree import Tree
from .executable import Executable
from .graph import Call, Graph, Node, Value
from .lower import lower
from .passes.early_exit import Wanted
from .passes.narrow import Layer, layer_of, narrow
from .plan import Plan
from .program import Run
from .verify import verify

_LEAST_GAIN = 0.9  # a layer is narrowed only if it then takes under this share of its time
_PLAIN_PASS = 1.5  # its cost in samples. With few rows it waits for its weights, and it stores each centre.


def narrowed(plan: Plan, least_bits: Mapping[Layer, int], samples: int, budget: int) -> Plan:
    """The fastest form of a plan in which each layer keeps so many bits, for calls of `samples` in `budget` bytes."""
    costs: dict[Layer, dict[str, float]] = defaultdict(dict)
    total, chunk = 0.0, min(samples, max(1, budget // plan.sample_bytes))
    for node in [node for node in plan.sampled if isinstance(node.op, FusedOp)]:
        own = select.costs(node.op.resized(chunk, node.op.examples))
        total += own.get(EXACT, 0)
        if (layer := layer_of(node)) and own:
            known = costs[layer] or dict.fromkeys(own, 0.0)
            costs[layer] = {name: cost + known[name] for name, cost in own.items() if name in known}

    def choose(centred: bool) -> tuple[float, dict[Layer, str]]:
        formats, saved, forms = {}, 0.0, [form for form in FORMATS.values() if centred or not form.centred]
        for layer, own in costs.items():
            names = [form.name for form in forms if form.name in own and form.bits >= least_bits.get(layer, 0)]
            if own[best := min(names, key=own.__getitem__)] < _LEAST_GAIN * own[EXACT]:
                formats[layer], saved = best, saved + own[EXACT] - own[best]
        return saved, formats

    (plain_saved, formats), (saved, centred) = choose(False), choose(True)
    if centred != formats and (result := NarrowPlan(plan, centred, budget)).fits:
        served = min(samples, max(1, budget // result.sample_bytes)) if result.group else samples
        if saved - _PLAIN_PASS * total / served > max(plain_saved, 0.03 * total):
            return result
    return NarrowPlan(plan, formats, budget) if plain_saved > 0.03 * total else plan


class NarrowPlan(Plan):
    """It has the exact plan's trace and shared nodes, and after those runs the pass without dropout.

    That pass keeps two maps for each centred layer. If they outgrow the budget, a chunk takes a `group` of examples at
    a time through that pass and then through all its samples.
    """

    def __init__(self, exact: Plan, formats: Mapping[Layer, str], budget: int) -> None:
        vars(self).update(vars(exact), narrow=None)
        vars(self).pop("small_outputs", None)
        self.exact, self.formats, self._budget, outputs = exact, formats, budget, exact.graph.outputs
        self._groups = LRUCache[Graph | None, tuple[Executable, Graph]](8)
        self._programs, self._early_exits, self._subsets = LRUCache(8), {}, LRUCache(8)
        self._plain_nodes, self.sampled = _split(Graph((), tuple(exact.sampled), outputs), formats)
        nodes = *exact.shared, *self._plain_nodes, *self.sampled
        self.graph = verify(Graph(exact.graph.inputs, nodes, outputs), "narrow")
        kept = sum(y.bytes for y in _read_by(self.sampled, self._plain_nodes))
        self.fits, self.group = kept <= budget, 0
        rows = {y.shape[:1] for y in outputs if y in exact.graph.sampled}
        if not self.fits and len(rows) == 1 and (examples := sum(*rows)) > 1:
            self._wanted = Wanted(examples, (True,) * len(outputs))
            self.fits = kept <= budget * examples and not exact.why_whole(self._wanted)
            self.group = max(1, budget // 2 * examples // kept) * self.fits
        if self.group:
            self.sample_bytes = max(1, 8 * sum(y.bytes for y in outputs))

    @functools.cached_property
    def shared_program(self) -> Executable:
        return self.exact.shared_program

    def forget_programs(self) -> None:
        self.exact.forget_programs()
        super().forget_programs()

    @functools.cached_property
    def _plain_program(self) -> Executable:
        return Executable(lower(self._plain_nodes, _read_by(self.sampled, self._plain_nodes), (), self._key, 1))

    def start(self, inputs: Tree, key: Key, workspace: Workspace, first_pass: dict[Call, Tree] | None = None) -> Run:
        return self.continued(self.exact.start(inputs, key, workspace, first_pass))

    def continued(self, start: Run) -> Run:
        """A start of this plan, from one of the exact plan."""
        run = start.chunk(0, 1)
        if not self.group:
            with torch._C._DisableAutocast():
                self._plain_program(run)
        return run

    def leave_resizing(self, start: Run) -> None:
        if not self.group:
            super().leave_resizing(start)

    def why_whole(self, wanted: Wanted) -> str | None:
        return self.exact.why_whole(wanted) if self.group else super().why_whole(wanted)

    def with_rows(self, start: Run, rows: Tensor, wanted: Wanted) -> Run:
        if not self.group:
            return super().with_rows(start, rows, wanted)
        run = start.chunk(0, 1)
        run.rows = rows
        return run

    def _chunks(self, start: Run, first: int, count: int) -> list[tuple[Tree, int]]:
        if not self.group:
            return super()._chunks(start, first, count)
        start.packed = start.packed or PackedWeights(self._budget)
        examples, parts = torch.arange(self._wanted.examples, device="cpu") if start.rows is None else start.rows, []
        for rows in examples.tensor_split(-(-len(examples) // self.group)):
            run = self.exact.with_rows(start, rows, self._wanted)
            plain, run.graph = self._groups.get_or_make(run.graph, functools.partial(self._for_group, run.graph))
            plain(run)
            most = max(1, self._budget * self._wanted.examples // (len(rows) * self.exact.sample_bytes))
            step = -(-count // -(-count // most))
            own = [Plan._chunks(self, run, first + at, min(step, count - at))[0][0] for at in range(0, count, step)]
            parts.append([torch.cat(stacks) for stacks in zip(*[_tree.leaves(y, Tensor) for y in own], strict=True)])
        outputs = zip(self.exact.graph.outputs, zip(*parts, strict=True), strict=True)
        stacks = [torch.cat(groups, 1) if y in self.exact.graph.sampled else groups[0] for y, groups in outputs]
        return [(_tree.replace(self.trace.root.result, Value, stacks), count)]

    def _for_group(self, graph: Graph | None) -> tuple[Executable, Graph]:
        assert graph is not None
        plain, sampled = _split(graph, self.formats)
        program = lower(plain, _read_by(sampled, plain), (), self._key, 1)
        return Executable(program), Graph((), tuple(sampled), graph.outputs)


def _split(graph: Graph, formats: Mapping[Layer, str]) -> tuple[list[Node], list[Node]]:
    """The pass without dropout, and the sampled nodes."""
    graph = narrow(graph, formats)
    sampled = list(filter(graph.runs_for_each_sample, graph.nodes))
    return list(graph.nodes[: len(graph.nodes) - len(sampled)]), sampled


def _read_by(readers: list[Node], makers: list[Node]) -> set[Value]:
    return {x for node in readers for x in node.inputs} & {y for node in makers for y in node.outputs}
