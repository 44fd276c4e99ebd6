"""Finds the plan for a call, or records one. A plan is dropped as soon as anything that it rests on has changed."""

from collections.abc import Hashable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch._C._dynamo.guards import TensorGuards

from ... import _tree
from ..._cache import LRUCache
from ..._kernels import select
from ..._kernels.workspace import Workspace
from ..._keys import Key
from ..._tree import Inputs, Tree
from ..._warn import is_out_of_memory
from ...nn._checks import check_dropout, check_gathered
from ...nn._sites import ExtraLayers, is_named
from ..graph import Call, Unplannable
from ..plan import Plan
from ..program import Run
from .guards import CONSTANTS, is_plain
from .metadata import Metadata
from .sandbox import ModelInfo, autocast_state, lock
from .trace import record

_MOST_SIGNATURES = 128  # batches of text have about so many lengths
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


class PlanCache:
    def __init__(self) -> None:
        self._info: ModelInfo | None = None
        self._entries: LRUCache[Hashable, _Entry] = LRUCache(_MOST_SIGNATURES)

    def find(
        self,
        model: nn.Module,
        extra_layers: ExtraLayers,
        functional: int,
        inputs: Inputs,
        key: Key,
        workspace: Workspace,
    ) -> tuple[Plan, Run | None, Recorded | None]:
        """The plan; its start, if its guards had to be tried; and the recording, if it is new."""
        if (info := self._current(model, extra_layers, functional)) is None:
            with lock:  # another thread may only have had the model in a sandbox
                if (info := self._current(model, extra_layers, functional)) is None:
                    _check_model(model, extra_layers)
                    self._entries.clear()
                    self._info = info = ModelInfo(model, extra_layers, functional)
        signature = _signature(inputs, key, info)
        entry = self._entries.get(signature)
        plans = entry.plans if entry is not None and entry.types.check(*entry.weights) else []
        for plan in list(plans):
            if any(value.metadata for part in plan.opaque for value in part.inputs):
                continue  # it would hand the model the metadata of the scan that it was recorded with
            try:
                start = plan.start(inputs, key, workspace) if plan.guards else None
            except Exception as error:  # a guard has failed, or an op on a path that this input does not take
                if is_out_of_memory(error):
                    raise
            else:
                if plan is not plans[0]:  # the branch that was taken longest ago is the first to go
                    plans[:] = [plan, *[other for other in plans if other is not plan]]
                return plan, start, None
        plan, output = _new_plan(info, inputs, key)
        first_pass, plan.trace.first_pass = plan.trace.first_pass, {}
        return plan, None, Recorded(signature, output, first_pass)

    def add(self, signature: Hashable | None, plan: Plan) -> None:
        with lock:
            if signature is not None and plan.info is self._info:
                old = self._entries.get(signature)
                others = old.plans if old is not None and old.types.check(*old.weights) else []
                others = [other for other in others if other.guards and not any(g.continuous for g in other.guards)]
                weights = list(filter(is_plain, plan.info.guards.tensors))
                types = TensorGuards(*weights, dynamic_dims_sizes=None, dynamic_dims_strides=None)
                self._entries[signature] = _Entry([plan, *others][:_MOST_BRANCHES], weights, types)

    def replace(self, old: Plan, new: Plan) -> None:
        for entry in self._entries.values():
            entry.plans[:] = [new if plan is old else plan for plan in entry.plans]

    def _current(self, model: nn.Module, extra_layers: ExtraLayers, functional: int) -> ModelInfo | None:
        info = self._info
        if info is None or (info.extra_layers, info.functional) != (extra_layers, functional):
            return None
        return info if info.model is model and info.guards.holds() else None


def _new_plan(info: ModelInfo, inputs: Inputs, key: Key) -> tuple[Plan, Tree]:
    if any(hasattr(type(module), "unshard") or "_fsdp_wrapped_module" in module._modules for module in info.names):
        return Plan.unrecorded(info, key, Unplannable("FSDP gathers its weights as it runs")), None
    try:
        trace, output = record(info, inputs, key)
        return Plan(info, trace, key), output
    except Exception as error:  # if the input is at fault, a plain pass raises it again, and the plan is not kept
        if is_out_of_memory(error):
            raise
        return Plan.unrecorded(info, key, error), None


def _check_model(model: nn.Module, extra_layers: ExtraLayers) -> None:
    check_dropout(model)
    check_gathered(model)
    if any(nn.parameter.is_lazy(tensor) for tensor in (*model.parameters(), *model.buffers())):
        raise ValueError("the model has lazy parameters that are not initialised yet; run it once first")
    for extra in extra_layers:
        if not any(is_named(module, (extra,)) for module in model.modules()):
            raise ValueError(f"extra_layers names {extra!r}, which is not in the model")


def _signature(inputs: Inputs, key: Key, info: ModelInfo) -> Hashable | None:
    """All that a plan depends on but the model, or None if the inputs hold an object that could hide a change."""
    leaves: list[Tree] = []
    marks: list[object] = [_tree.flatten(inputs, leaves), key.masks, key.stratified and key.samples, autocast_state()]
    marks += [torch.get_default_dtype(), torch.is_inference_mode_enabled()]
    places: dict[int, int] = {}  # a tensor may be given twice
    for x in leaves:
        if isinstance(x, Tensor) and is_plain(x) and not _has_state(x, info):
            place = places.setdefault(id(x), len(marks))
            marks.append((place, type(x), x.shape, x.stride(), x.dtype, x.device, select.modes(x.device)))
        elif isinstance(x, (*CONSTANTS, torch.Size)):
            marks.append((type(x), repr(x)))
        else:
            return None
    return tuple(marks)


def _has_state(x: Tensor, info: ModelInfo) -> bool:
    """Whether a tensor has attributes that may count. Those of MONAI's MetaTensor do only if the model reads them."""
    metadata = Metadata.of(x)
    return bool(vars(x)) if metadata is None else metadata.is_read_by(info.guards.names)
