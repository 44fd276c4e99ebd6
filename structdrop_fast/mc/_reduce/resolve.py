"""Fills in the options that were left to the model, and checks them against one sample of its output."""

import itertools
import weakref
from collections.abc import Hashable

import torch
from torch import Tensor, nn

from ... import _tree
from ..._cache import LRUCache
from ..._compiler.capture.sandbox import ModelInfo
from ..._compiler.capture.trace import record
from ..._compiler.graph import Trace
from ..._kernels.target import capturing
from ..._keys import Key
from ..._tree import Inputs, Tree
from .endings import LOGIT_KINDS, Ending, Kind, endings
from .gaussian import NOISES
from .tasks import Head, Heads, Task, check_head, children, given_heads

_DETECTIONS = (
    "the model returns detections or another ranked list, whose number and order vary between samples, so they cannot "
    "be averaged; MonteCarlo.iter_samples() yields each sample's"
)


class Resolver:
    """Serves one model. Reading values waits for the device, so each kind of output is looked at once."""

    def __init__(self) -> None:
        self.latest: dict[str, Heads] = {}  # by the repr of the task
        self.positions: dict[Hashable, list[list[int]]] = {}  # for `Padding`
        self._heads: dict[Hashable, Heads] = {}
        self._traced: weakref.WeakKeyDictionary[Trace, tuple[Ending, ...]] = weakref.WeakKeyDictionary()
        self._info: ModelInfo | None = None  # of a model without plans, whose passes are recorded here
        self._recorded = LRUCache[Hashable, tuple[Ending, ...]](16)

    def heads(self, task: Task, source: Trace | nn.Module, inputs: Inputs, chunk: Tree) -> Heads:
        """For each tensor of `chunk`, a chunk of the output for `inputs`, its options with none left open.

        `source` is the recorded pass, or else the model, of which one more pass is then recorded if need be.
        """
        leaves: list[object] = []
        structure, name = _tree.flatten(chunk, leaves), repr(task)
        tensors = [y for y in leaves if isinstance(y, Tensor)]
        ends = self._endings(source, inputs) if isinstance(source, Trace) or task.is_open else ()
        kind = name, ends, structure, *[(y.dim(), y.is_floating_point()) for y in tensors]
        if (found := self._heads.get(kind)) is None:
            ends = ends if len(ends) == len(tensors) else (Ending(),) * len(tensors)
            given = given_heads(task, chunk)
            readable = not any(y.is_meta or (y.is_cuda and capturing(y.device)) for y in tensors)
            if readable:
                examples = next((x.shape[:1] for x in _tree.leaves(inputs, Tensor)), None)
                _refuse_detections(chunk, {id(y) for y, head in zip(tensors, given, strict=True) if head}, examples)
            parts = list(zip(given, ends, tensors, strict=True))
            if any(head and end.ranked for head, end, _ in parts):
                raise ValueError(_DETECTIONS)
            found = [head and _resolved(head, end, y, readable) for head, end, y in parts]
            if readable and all(y.numel() and not y.isnan().all() for head, _, y in parts if head):
                self._heads[kind] = found
        self.latest[name] = found
        return found

    def _endings(self, source: Trace | nn.Module, inputs: Inputs) -> tuple[Ending, ...]:
        if isinstance(source, Trace):
            if source not in self._traced:
                self._traced[source] = endings(source)
            return self._traced[source]
        info, leaves = self._info, list[object]()
        if info is None or info.model is not source or not info.guards.holds():
            self._info = info = ModelInfo(source, (), False)
            self._recorded.clear()
        kind = _tree.flatten(inputs, leaves), *[x.dim() if isinstance(x, Tensor) else repr(x) for x in leaves]
        return self._recorded.get_or_make(kind, lambda: _record_endings(info, inputs))


def _record_endings(info: ModelInfo, inputs: Inputs) -> tuple[Ending, ...]:
    try:
        trace, _ = record(info, inputs, Key(0))
    except (torch.OutOfMemoryError, MemoryError):
        raise
    except Exception:  # the model has just run on this input, so only recording it has failed
        return ()
    return endings(trace)


def _resolved(head: Head, ending: Ending, chunk: Tensor, readable: bool) -> Head:
    """The ops propose a reading. The values can rule one out, but prove none: small logits lie in [0, 1] too."""
    if (head.task in ("regression", "gaussian") and not head.is_noise) or not chunk.is_floating_point():
        return head._replace(class_axis=head.class_axis or 1, outputs="logits")
    kind, task, axis, outputs = ending.kind, head.task, head.class_axis, head.outputs
    y = chunk[0].to(torch.promote_types(chunk.dtype, torch.float32)) if readable else torch.empty(0)
    numbers = y[~y.isnan()]
    low, high = map(float, numbers.aminmax()) if numbers.numel() else (torch.nan, torch.nan)
    if head.is_noise:
        if outputs not in (*NOISES, "logits"):
            raw = kind in (Kind.LOGITS, Kind.INPUT) or (kind is not Kind.POSITIVE and not low >= 0)
            outputs = "log_variance" if raw else "variance" if kind is Kind.POSITIVE and not low < 0 else ""
        if not outputs or (outputs in ("variance", "std") and low < 0):
            raise ValueError(
                f"{head.path} runs from {low:.3g} to {high:.3g}, and may be a variance, its root or its logarithm; "
                "pass outputs='variance', 'std' or 'log_variance', whichever it is"
            )
        return head._replace(class_axis=1, outputs="log_variance" if outputs == "logits" else outputs)

    bounded = not (low < -0.02 or high > 1.02)  # bfloat16's rounding stays within this
    if outputs not in ("logits", "probabilities"):
        outputs = "probabilities" if kind in (Kind.SOFTMAX, Kind.SIGMOID) else "logits"
        if kind is Kind.SIGMOID or (kind is Kind.SOFTMAX and not axis and len(ending.axes) != 1):
            task = "multilabel"  # each value is a probability of its own
        elif task == "multilabel" and kind in (Kind.LOG_SOFTMAX, Kind.LOG_SIGMOID):
            raise ValueError(
                f"{head.path} holds log-probabilities, which task='multilabel' does not take; return their exp(), or "
                "pass task='classification' for a log_softmax, or outputs='logits' to apply a sigmoid to them"
            )
        elif outputs == "logits" and kind not in LOGIT_KINDS and (not readable or (bounded and numbers.numel())):
            raise ValueError(
                f"the model's last ops do not show whether {head.path} holds logits or probabilities; "
                "pass outputs='logits' or outputs='probabilities'"
            )
    head = head._replace(task=task, class_axis=axis or _class_axis(head, task, ending.axes, chunk), outputs=outputs)
    axis = check_head(head, chunk)
    if outputs == "probabilities" and (low < 0 or not bounded):
        raise ValueError(
            f"{head.path} should hold probabilities, but runs from {low:.3g} to {high:.3g}; "
            "logits and log-probabilities take outputs='logits'"
        )
    sums = y.sum(axis) if head.link == "categorical" and readable else torch.empty(0)
    if ((sums[sums > 0] - 1).abs() > 0.02).any():  # padding may have been zeroed
        raise ValueError(
            f"{head.path} should hold probabilities, but does not sum to 1 over class_axis={head.class_axis}; pass "
            "another class_axis, or task='multilabel' if each value is a probability of its own, or outputs='logits'"
        )
    return head


def _class_axis(head: Head, task: str, axes: tuple[int, ...], chunk: Tensor) -> int:
    shape = tuple(chunk.shape[1:])
    axes = tuple(axis for axis in axes if axis < len(shape) and shape[axis] > 1) or axes[:1]
    if len(axes) == 1:
        return -1 if 1 < axes[0] == len(shape) - 1 else axes[0]
    if len(shape) < 3 or task == "multilabel" or (task == "segmentation" and axes[:1] in ((), (1,))):
        return 1
    raise ValueError(
        f"the model's last ops do not show which axis of {head.path}, of shape {shape}, holds the classes; "
        "pass class_axis=1, or class_axis=-1 if they come last, or leave this output out with task="
    )


def _refuse_detections(node: object, reduced: set[int], examples: torch.Size | None, listed: bool = False) -> None:
    """Boxes beside descending scores, where no recorded op shows the ranking, as in an ensemble or through NumPy."""
    parts = children(node)
    named = {"boxes", "scores"} <= parts.keys()
    floats = [part for part in parts.values() if isinstance(part, Tensor) and part.is_floating_point()]
    for boxes, scores in itertools.permutations(floats, 2):
        if id(boxes) not in reduced or scores.dim() < 2 or boxes.shape != (*scores.shape, 4):
            continue
        ranked = scores.shape[1:] != examples and scores.shape[-1] >= (2 if named else 8)
        if (named and listed) or (ranked and (scores.diff() <= 0).all() and scores.diff().any()):
            raise ValueError(_DETECTIONS)
    for part in parts.values():
        _refuse_detections(part, reduced, examples, isinstance(node, list))
