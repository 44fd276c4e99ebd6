"""A trace, rewritten into nodes that run once for a call and nodes that run for each chunk of samples."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from .. import _tree
from .._cache import LRUCache
from .._ir.cores import TensorType
from .._ir.ops import FusedOp
from .._kernels import select
from .._kernels.workspace import Workspace
from .._keys import Key
from .._keys.key import SAMPLES, check_examples
from .._tree import Tree
from .._undo import Undo
from .._warn import describe, is_strict
from .capture.opaque import Mismatch, as_chunks
from .capture.sandbox import ModelInfo, Sandbox, Snapshot, autocast_state, leave_inference_mode
from .executable import Executable
from .graph import Call, Graph, GraphBreak, Guard, Opaque, Site, Trace, Unplannable, Value, masks_in
from .lower import lower
from .passes.canonicalize import canonicalize
from .passes.early_exit import EarlyExit, Wanted, Whole
from .passes.fuse import fuse
from .passes.graph_breaks import graph_breaks
from .passes.hoist import hoist
from .passes.layout import layout
from .passes.liveness import liveness
from .passes.merge_products import merge_products
from .passes.reorder import reorder
from .passes.token_liveness import token_liveness
from .program import Run, last_uses
from .resized import Resized, small_outputs
from .traits import trait_of
from .verify import verify

_MOST_PROGRAMS = 32
_MOST_BLOCKS = 65535  # along the second or third axis of a CUDA grid


def rewrite(trace: Trace, breaks: Sequence[GraphBreak], key: Key) -> Iterator[tuple[str, Graph]]:
    """The graph after each pass, with the pass's name."""
    graph = _cheapest_breaks(trace, breaks)
    yield "graph_breaks", verify(graph, "graph_breaks")
    passes: dict[str, Callable[[Graph], Graph]] = {
        "canonicalize": canonicalize,
        "reorder": reorder,
        "layout": lambda graph: layout(graph, select.target_of, key),
        "merge_products": lambda graph: merge_products(graph, select.target_of),
        "fuse": lambda graph: fuse(graph, select.target_of),
        "liveness": liveness,
        "hoist": hoist,
        "token_liveness": lambda graph: token_liveness(graph, select.target_of),
    }
    for name, run in passes.items():
        before, graph = graph, run(graph)
        yield name, graph if graph is before else verify(graph, name)


class Plan:
    """It serves one kind of input: one structure, and one type of each tensor."""

    fault: Exception | None = None  # in strict mode, the error of ours for which it runs plain passes
    narrow: "tuple[object, Plan] | None" = None  # its form for precision="fast", with what that rests on

    def __init__(self, info: ModelInfo, trace: Trace, key: Key, breaks: Sequence[GraphBreak] = ()) -> None:
        self.info, self.trace, self._key, self._breaks = info, trace, key, [*breaks, *trace.breaks]
        *_, (_, self.graph) = rewrite(trace, self._breaks, key)
        nodes = self.graph.nodes
        self.sampled = list(filter(self.graph.runs_for_each_sample, nodes))
        self.shared = nodes[: len(nodes) - len(self.sampled)]

        self.opaque: list[Opaque] = [node.op for node in nodes if isinstance(node.op, Opaque)]
        self.guards: list[Guard] = [node.op for node in nodes if isinstance(node.op, Guard)]
        self.is_plain = any(part.call is trace.root and not part.precomputed for part in self.opaque)
        self.devices = {value.type.device for value in trace.inputs}
        read = [*self.graph.outputs, *[value for node in nodes for value in node.inputs]]
        self.stored = {value: value.stored for value in read if value.stored is not None}
        masked = [node.outputs[0] for node in nodes if masks_in(node)]
        self.masked_rows = max((value.shape[0] for value in masked), default=0)
        self.sample_bytes = self._count_bytes()
        self.most_samples = self._most_samples() if trace.complete else 1

        self._early_exits: dict[Wanted, EarlyExit | str] = {}
        self._subsets = LRUCache[tuple[Wanted, int], tuple[Value, Executable, Graph]](_MOST_PROGRAMS)
        self._programs = LRUCache[tuple[int, Graph | None], Executable](_MOST_PROGRAMS)

    @staticmethod
    def unrecorded(info: ModelInfo, key: Key, error: Exception) -> "Plan":
        root = Call(info.model, "model", "the model", None, 0, autocast_state())
        return Plan._plain(info, Trace(root, writes=True, complete=False), key, error)

    def as_plain_passes(self, error: Exception) -> "Plan":
        return Plan._plain(self.info, self.trace, self._key, error)

    @staticmethod
    def _plain(info: ModelInfo, trace: Trace, key: Key, error: Exception) -> "Plan":
        """If plain passes get by where planning raised `error`, and the model is not to blame, the fault is ours."""
        ours = not isinstance(error, (Unplannable, torch.linalg.LinAlgError))  # a model may catch the second
        reason = f"structdrop_fast failed to plan it ({describe(error)}); please report that" if ours else str(error)
        plan = Plan(info, trace, key, [GraphBreak(trace.root, 0, reason)])
        plan.fault = error if ours and is_strict() else None
        return plan

    def widened(self, mismatch: Mismatch) -> "Plan":
        call, (_, time, reason) = mismatch.part.call, mismatch.part.cause
        reason = f"{reason}, and what {call.name} returns or changes varies with the sample"
        return Plan(self.info, self.trace, self._key, [GraphBreak(call.parent or call, time, reason), *self._breaks])

    def start(self, inputs: Tree, key: Key, workspace: Workspace, first_pass: dict[Call, Tree] | None = None) -> Run:
        """Compute what is the same in every sample. Raises `GuardFailed`."""
        check_examples(key.first_example, self.masked_rows)
        run = Run(dict(self.stored), key, workspace, inputs, first_pass=first_pass)
        with torch._C._DisableAutocast():  # the graph has its casts
            for value, x in zip(self.trace.inputs, () if self.is_plain else _tree.leaves(inputs, Tensor), strict=False):
                run.values[value] = x if type(x) is Tensor else x.as_subclass(Tensor)
            self.shared_program(run)
        return run

    def chunks(self, start: Run, first: int, count: int) -> list[tuple[Tree, int]]:
        """The model's output for `count` samples from `first` on, each tensor as (samples, *shape), and how many.

        That is one chunk, unless the samples differ in more than the values in their tensors.
        """
        with torch._C._DisableAutocast(), self._in_sandbox(start) if self.opaque else contextlib.nullcontext():
            # In what order two parts with effects run can show, so those keep the order of plain passes.
            if count == 1 or sum(part.call.has_effects for part in self.opaque) < 2:
                return self._chunks(start, first, count)
            singles = [self._chunks(start, sample, 1)[0][0] for sample in range(first, first + count)]
        return as_chunks([_tree.tree_map(lambda y: y[0] if isinstance(y, Tensor) else y, y) for y in singles])

    @functools.cached_property
    def small_outputs(self) -> tuple[Graph, list[FusedOp | None]] | None:
        return None if self.opaque else small_outputs(self.graph)

    def leave_resizing(self, start: Run) -> None:
        """From now on, the chunks of this start hold a `Resized` for each output that ends in a linear resize."""
        start.graph, start.resizes = self.small_outputs or (None, ())

    def why_whole(self, wanted: Wanted) -> str | None:
        """Why examples cannot leave the batch, or None if they can."""
        if self.opaque:
            return f"{'plain passes' if self.is_plain else 'opaque parts'} take the whole batch"
        if wanted not in self._early_exits:
            try:
                self._early_exits[wanted] = EarlyExit(self.graph, wanted)
            except Whole as reason:
                self._early_exits[wanted] = str(reason)
        return found if isinstance(found := self._early_exits[wanted], str) else None

    def with_rows(self, start: Run, rows: Tensor, wanted: Wanted) -> Run:
        """A start for these examples alone, from the shared values of all."""

        def make() -> tuple[Value, Executable, Graph]:
            numbers, early_exit = Value(TensorType.of(rows)), self._early_exits[wanted]
            assert isinstance(early_exit, EarlyExit)
            takes, graph = early_exit.rewrite(numbers)
            return numbers, Executable(lower(takes, {node.outputs[0] for node in takes}, (), self._key, 1)), graph

        run = start.chunk(0, 1)
        numbers, take, run.graph = self._subsets.get_or_make((wanted, len(rows)), make)
        run.values[numbers] = run.rows = rows
        take(run)
        return run

    @functools.cached_property
    def shared_program(self) -> Executable:
        kept = {*self.graph.outputs, *[value for node in self.sampled for value in node.inputs]}
        return Executable(lower(self.shared, kept, (), self._key, 1))

    def program(self, count: int, graph: Graph | None = None) -> Executable:
        """The sampled nodes, or those of a `graph` for fewer examples, for chunks of this size."""

        def make() -> Executable:
            nodes, outputs = graph.nodes if graph else self.sampled, (graph or self.graph).outputs
            return Executable(lower(nodes, set(outputs), {y for node in nodes for y in node.outputs}, self._key, count))

        return self._programs.get_or_make((count, graph), make)

    def programs(self) -> list[Executable]:
        """Those for chunks that it has now."""
        return self._programs.values()

    def forget_programs(self) -> None:
        """Autotuning has made new choices."""
        self._programs.clear()
        vars(self).pop("shared_program", None)

    def _chunks(self, start: Run, first: int, count: int) -> list[tuple[Tree, int]]:
        run = start.chunk(first, count)
        if run.before_sample is not None and self.opaque[0].call is not self.trace.root:
            run.before_sample()
        self.program(count, run.graph)(run)
        if run.outputs:
            return as_chunks(run.outputs)
        values = (run.graph or self.graph).outputs
        tensors = [(value, run.values[value] if value.stored is None else value.stored) for value in values]
        stacks = [y.expand(count, *value.shape) if y.dim() == len(value.shape) else y for value, y in tensors]
        for at, op in enumerate(run.resizes):
            stacks[at] = stacks[at] if op is None else Resized(stacks[at], op)
        return [(_tree.replace(self.trace.root.result, Value, stacks), count)]

    @contextlib.contextmanager
    def _in_sandbox(self, start: Run) -> Iterator[None]:
        """The model, for opaque parts that are more than an op."""
        trace, sandbox = self.trace, Sandbox(self.info, start.key)
        if all(part.call.kind == "op" for part in self.opaque):
            with Undo() as undo:
                leave_inference_mode(undo)
                yield
            return
        generator = None if trace.complete else torch.get_rng_state()
        with sandbox.entered(list(trace.overwritten)), sandbox.sampling():
            written = Snapshot(self.info, [*trace.overwritten, *sandbox.buffers]) if trace.writes else None
            start.sandbox, start.before_sample = sandbox, written.restore if written else None
            yield
            start.sandbox = start.before_sample = None
        if generator is not None:
            trace.draws = [(0, site) for site in sandbox.state.calls]
            trace.random |= not torch.equal(generator, torch.get_rng_state())

    def _most_samples(self) -> int:
        """Some of PyTorch's CUDA kernels, such as attention's, give the batch of a 4d tensor an axis of their grid."""
        left = [n for n in self.sampled if not (isinstance(n.op, (FusedOp, Site, Opaque)) or trait_of(n.op).free)]
        rows = [y.shape[0] for n in left for y in n.outputs if len(y.shape) > 3 and y.type.device.type == "cuda"]
        return max(1, _MOST_BLOCKS // max(1, *rows)) if rows else SAMPLES

    def _count_bytes(self) -> int:
        """The most that one more sample in a chunk takes."""
        # Reducing an output takes a few copies of it, in up to float64.
        most = max(1, 24 * sum(value.numel for value in _tree.leaves(self.trace.root.result, Value)))
        alive, dead = 0, last_uses(self.sampled, self.graph.outputs)
        for node in self.sampled:
            alive += sum(value.bytes for value in node.outputs)
            # A node that is not fused holds one more tensor, of about its input's or its result's size.
            spare = max((x.bytes for x in (*node.inputs, *node.outputs) if x in self.graph.sampled), default=0)
            most, alive = max(most, alive + spare), alive - sum(value.bytes for value in dead[node])
        return most


def _cheapest_breaks(trace: Trace, breaks: Sequence[GraphBreak]) -> Graph:
    """A guard on a float from the input means recording every call. If it costs next to nothing, its part is opaque."""

    def sampled_work(graph: Graph) -> int:
        return sum(node.work for node in graph.nodes if graph.runs_for_each_sample(node))

    guarded = graph_breaks(trace, breaks, continuous_reads=False)
    if not any(isinstance(node.op, Guard) and node.op.continuous for node in guarded.nodes):
        return guarded
    opaque = graph_breaks(trace, breaks, continuous_reads=True)
    cheap = 30 * (sampled_work(opaque) - sampled_work(guarded)) < sum(node.work for node in trace.nodes)
    return opaque if cheap else guarded
