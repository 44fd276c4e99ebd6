"""Signs that a model's output is not what its options say: classes last, probabilities, or a detector's boxes."""

import inspect
import itertools
import weakref
from collections.abc import Hashable

import torch
from torch import Tensor, nn

from ... import _tree
from ..._kernels import backends
from ..._tree import Tree
from ..._warn import warn
from .moments import JOINT
from .tasks import Head, Task, check_head, children, heads

_done: "weakref.WeakKeyDictionary[object, set[Hashable]]" = weakref.WeakKeyDictionary()


def diagnose(predictor: object, model: nn.Module, task: Task, inputs: Tree, chunk: Tree) -> None:
    """Warns or raises. Reading values waits for the device, so a predictor does it once for each kind of output."""
    tensors = _tree.leaves(chunk, Tensor)
    done, kind = _done.setdefault(predictor, set()), (id(model), repr(task), *[y.dim() for y in tensors])
    if kind in done or any(y.is_meta or (y.is_cuda and backends.capturing(y.device)) for y in tensors):
        return
    found = heads(task, chunk)
    examples = next((x.shape[:1] for x in _tree.leaves(inputs, Tensor)), None)
    _refuse_detections(chunk, {id(y) for y, head in zip(tensors, found, strict=True) if head}, examples)
    filled = [head for head in found if head and head.chunk.numel()]
    for head in filled:
        if head.link != "identity":
            _check_values(model, head, check_head(head))
    if filled:
        done.add(kind)


def _check_values(model: nn.Module, head: Head, axis: int) -> None:
    y = head.chunk[0].to(torch.promote_types(head.chunk.dtype, torch.float32))
    joint, axes = head.link in JOINT, [a for a in range(1, y.dim()) if y.shape[a] > 1]
    low, high = float(y.nan_to_num(0.5).amin()), float(y.nan_to_num(0.5).amax())
    coarse = y.nan_to_num(0.5).eq(y.nan_to_num(0.5).bfloat16()).all()  # it may have been cast up since
    slack = max(1e-3, 2 * torch.finfo(torch.bfloat16 if coarse else head.chunk.dtype).eps)
    bounded = low >= 0 and high <= 1 + slack
    # The axes along which it is the result of a softmax, or of a log_softmax.
    p = y if bounded else y.exp() if high <= slack else None
    normalised = [] if p is None else [a for a in axes if _are_ones(p.sum(a), slack)]
    elsewhere = f"class_axis={normalised[-1] - y.dim()}" if normalised and joint and axis not in normalised else ""

    if head.outputs == "probabilities":
        if not bounded:
            raise ValueError(
                f"outputs='probabilities', but {head.path} runs from {low:.3g} to {high:.3g}; "
                "logits and log-probabilities take outputs='logits'"
            )
        if joint and ((y.sum(axis) - 1).abs() > 0.02).any():  # bfloat16's rounding stays under this
            raise ValueError(
                f"outputs='probabilities', but {head.path} does not sum to 1 over class_axis={head.class_axis}; "
                f"pass {elsewhere or 'task=' + repr('multilabel') + ' for the result of a sigmoid'}"
            )
    elif bounded and (normalised or _ends_in_sigmoid(model) or (y.numel() >= 100 and high - low > 0.9)):
        # Lying between 0 and 1 proves little by itself: so do the logits of many an untrained network.
        also = elsewhere or ("task='multilabel'" if joint and not normalised else "")
        warn(
            f"{head.path} seems to hold probabilities, and gets a second {head.link}, which flattens them; "
            f"pass outputs='probabilities'{also and ' and ' + also}"
        )
    elif normalised and not joint:
        warn(f"{head.path} seems to come from a log_softmax, and gets a sigmoid; pass task='classification'")
    elif joint and head.class_axis == 1 and (elsewhere or (not normalised and _classes_are_last(model, y))):
        warn(
            f"the classes seem to be {'last' if y.dim() - 1 in normalised or not elsewhere else 'elsewhere'} in "
            f"{head.path}, of shape {tuple(y.shape)}, but the softmax runs over axis 1; "
            f"pass {elsewhere or 'class_axis=-1'}, or class_axis={1 - y.dim()} if axis 1 is right"
        )


def _are_ones(sums: Tensor, slack: float) -> bool:
    """But for padding that the model has zeroed, and for examples that are NaN."""
    counted = sums[sums > 0]
    return len(counted) > 0 and bool(((counted - 1).abs() <= slack).all())


def _classes_are_last(model: nn.Module, y: Tensor) -> bool:
    """Whether a final layer has the width of the last axis, and none explains axis 1."""
    last, read = False, set[int]()  # the widths that later layers take
    for layer in reversed(list(model.modules()) if y.dim() > 2 else []):
        last |= isinstance(layer, nn.Embedding) and layer.num_embeddings == y.shape[-1]  # it may serve as the head
        linear = hasattr(layer, "out_features")
        names = ("in_features", "out_features") if linear else ("in_channels", "out_channels")
        before, width = (getattr(layer, name, None) for name in names)
        if not isinstance(before, int) or not hasattr(layer, "weight"):
            continue
        if width not in read:
            if width == y.shape[1] and not (linear and width == y.shape[-1] and y.stride(-1) == 1):
                return False
            last |= width == y.shape[-1] and (linear or not read)
        read.add(before)
    return last


def _ends_in_sigmoid(module: nn.Module) -> bool:
    """Whether a sigmoid is called around or after the last layer with weights. A gate deeper inside does not count."""
    names = list(getattr(getattr(inspect.unwrap(module.forward), "__code__", None), "co_names", ()))
    names += [getattr(vars(module).get(name), "__name__", "") for name in names]  # as in `self.act = torch.sigmoid`
    if any("sigmoid" in name or name == "expit" for name in names):
        return True
    parts = list(module.children())
    weighted = [part for part in parts if next(part.parameters(), None) is not None]
    if isinstance(module, nn.Sequential) and weighted:
        parts = parts[parts.index(weighted[-1]) :]
    return any(_ends_in_sigmoid(part) for part in parts if part not in weighted[:-1])


def _refuse_detections(node: object, reduced: set[int], examples: torch.Size | None, listed: bool = False) -> None:
    """Boxes that are ranked by score have no fixed places, even where a cap fixes their number."""
    parts = children(node)
    named = {"boxes", "scores"} <= parts.keys()
    floats = [part for part in parts.values() if isinstance(part, Tensor) and part.is_floating_point()]
    for boxes, scores in itertools.permutations(floats, 2):
        if id(boxes) not in reduced or scores.dim() < 2 or boxes.shape != (*scores.shape, 4):
            continue
        ranked = scores.shape[1:] != examples and scores.shape[-1] >= (2 if named else 8)
        if (named and listed) or (ranked and (scores.diff() <= 0).all() and scores.diff().any()):
            raise ValueError(
                "the model returns detections, whose number and order vary between samples, so they cannot be "
                "averaged; MonteCarlo.iter_samples() yields each sample's"
            )
    for part in parts.values():
        _refuse_detections(part, reduced, examples, isinstance(node, list))
