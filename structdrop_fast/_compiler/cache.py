"""Finds the plan for a call, or records one. A plan is dropped as soon as anything that it rests on has changed."""

from collections.abc import Hashable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch._C._dynamo.guards import TensorGuards

from .. import _kernels, _tree
from .._kernels import Workspace
from .._keys import Key
from .._tree import Tree
from .._warn import describe, warn
from ..nn._checks import check_dropout, check_gathered
from ..nn._sites import ExtraLayers, is_named, unknown_layers
from .graph import Call
from .loan import Subject, autocast_state, lock
from .metadata import Metadata
from .plan import Plan
from .program import Run
from .record.memory import is_plain
from .record.trace import record
from .watch import CONSTANTS

_MOST_SIGNATURES = 16
_MOST_BRANCHES = 4  # plans for one signature, which guards choose between


class Recorded(NamedTuple):
    """What the call that is recorded knows of its sample 0."""

    signature: Hashable | None  # None if its plan cannot serve another call
    output: Tree
    first_pass: dict[Call, Tree]


class _Entry(NamedTuple):
    plans: list[Plan]
    weights: list[Tensor]
    types: TensorGuards  # of the weights, whose `.data` can be replaced


class Cache:
    def __init__(self) -> None:
        self._subject: Subject | None = None
        self._entries: dict[Hashable, _Entry] = {}

    def find(
        self,
        model: nn.Module,
        extra_layers: ExtraLayers,
        functional: bool,
        inputs: Tree,
        key: Key,
        workspace: Workspace,
    ) -> tuple[Plan, Run | None, Recorded | None]:
        """The plan; its start, if its guards had to be tried; and the recording, if it is new."""
        if (subject := self._current(model, extra_layers, functional)) is None:
            with lock:  # another thread may only have had the model on loan
                if (subject := self._current(model, extra_layers, functional)) is None:
                    _check_model(model, extra_layers)
                    self._entries, self._subject = {}, (subject := Subject(model, extra_layers, functional))
        signature = _signature(inputs, key, subject)
        entry = self._entries.get(signature)
        for plan in entry.plans if entry is not None and entry.types.check(*entry.weights) else ():
            if any(value.metadata for part in plan.opaque for value in part.inputs):
                continue  # it would hand the model the metadata of the scan that it was recorded with
            try:
                return plan, plan.start(inputs, key, workspace) if plan.guards else None, None
            except (torch.OutOfMemoryError, MemoryError):
                raise
            except Exception:  # a guard has failed, or an op on a path that this input does not take
                continue
        plan, output = _new_plan(subject, inputs, key)
        first_pass, plan.trace.first_pass = plan.trace.first_pass, {}
        return plan, None, Recorded(signature, output, first_pass)

    def add(self, signature: Hashable | None, plan: Plan) -> None:
        with lock:
            if signature is not None and plan.subject is self._subject:
                old = self._entries.pop(signature, None)
                others = old.plans if old is not None and old.types.check(*old.weights) else []
                others = [other for other in others if other.guards and not any(g.continuous for g in other.guards)]
                weights = list(filter(is_plain, plan.subject.watch.tensors))
                types = TensorGuards(*weights, dynamic_dims_sizes=None, dynamic_dims_strides=None)
                entry = _Entry([plan, *others][:_MOST_BRANCHES], weights, types)
                self._entries = dict([*self._entries.items(), (signature, entry)][-_MOST_SIGNATURES:])

    def replace(self, old: Plan, new: Plan) -> None:
        for entry in self._entries.values():
            entry.plans[:] = [new if plan is old else plan for plan in entry.plans]

    def _current(self, model: nn.Module, extra_layers: ExtraLayers, functional: bool) -> Subject | None:
        subject = self._subject
        if subject is None or (subject.extra_layers, subject.functional) != (extra_layers, functional):
            return None
        return subject if subject.model is model and subject.watch.holds() else None


def _new_plan(subject: Subject, inputs: Tree, key: Key) -> tuple[Plan, Tree]:
    if any(hasattr(type(module), "unshard") or "_fsdp_wrapped_module" in module._modules for module in subject.names):
        return Plan.unrecorded(subject, key, "FSDP gathers its weights as it runs"), None
    try:
        trace, output = record(subject, inputs, key)
        return Plan(subject, trace, key), output
    except (torch.OutOfMemoryError, MemoryError):
        raise
    except Exception as error:  # if the input is at fault, a plain pass raises it again, and the plan is not kept
        return Plan.unrecorded(subject, key, f"it cannot be recorded ({describe(error)})"), None


def _check_model(model: nn.Module, extra_layers: ExtraLayers) -> None:
    check_dropout(model)
    check_gathered(model)
    if any(nn.parameter.is_lazy(tensor) for tensor in (*model.parameters(), *model.buffers())):
        raise ValueError("the model has lazy parameters that are not initialised yet; run it once first")
    for extra in extra_layers:
        if not any(is_named(module, (extra,)) for module in model.modules()):
            raise ValueError(f"extra_layers names {extra!r}, which is not in the model")
    if unknown := unknown_layers(model, extra_layers):
        warn(f"these layers look stochastic but are not sampled: {unknown}. Name them in extra_layers to sample them.")


def _signature(inputs: Tree, key: Key, subject: Subject) -> Hashable | None:
    """All that a plan depends on but the model, or None if the inputs hold an object that could hide a change."""
    leaves: list[Tree] = []
    marks: list[object] = [_tree.flatten(inputs, leaves), key.masks, key.stratified and key.samples, autocast_state()]
    marks += [torch.get_default_dtype(), torch.is_inference_mode_enabled()]
    places: dict[int, int] = {}  # a tensor may be given twice
    for x in leaves:
        if isinstance(x, Tensor) and is_plain(x) and not _has_state(x, subject):
            place = places.setdefault(id(x), len(marks))
            marks.append((place, type(x), x.shape, x.stride(), x.dtype, x.device, _kernels.modes(x.device)))
        elif isinstance(x, (*CONSTANTS, torch.Size)):
            marks.append((type(x), repr(x)))
        else:
            return None
    return tuple(marks)


def _has_state(x: Tensor, subject: Subject) -> bool:
    """Whether a tensor has attributes that may count. Those of MONAI's MetaTensor do only if the model reads them."""
    metadata = Metadata.of(x)
    return bool(vars(x)) if metadata is None else metadata.is_read_by(subject.watch.names)
