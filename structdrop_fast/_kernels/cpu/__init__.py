"""The C++ kernels as a target. A pipeline of fused ops in float32 is one native call."""

import ctypes
import dataclasses
import math
from collections.abc import Mapping

import torch
from torch import Tensor

from ..._ir.cores import Conv, MatMul, WeightGradient
from ..._ir.formats import EXACT, FORMATS
from ..._ir.ops import FusedOp, Pipeline
from ..._ir.steps import Drop
from ..._keys import Mask
from .. import unbuilt
from ..structs import MaskStruct, drop_struct
from ..target import Kernel, MaskKernel, Placement, Schedule, Target
from . import algorithms, library, weight_gradient
from .layer import Unsupported, layers_of
from .pipeline import PipelineLaunch
from .schedule import Layers, schedule


class Cpu(Target):
    name, joins_ops = "cpu", True

    def missing(self) -> str | None:
        if not library.path_of("baseline").exists():
            return unbuilt.advice("C++", "install GCC or Clang")
        try:
            library.current()
        except (OSError, AttributeError) as error:
            return f"the C++ kernels do not load ({error}); reinstall the package"
        return None

    def describe(self) -> str:
        threads = torch.get_num_threads() if library.current().sd_is_threaded() else "1 (built without OpenMP)"
        return f"C++ kernels, {library.instruction_set()}, threads: {threads}"

    def runs_on(self, device: torch.device) -> bool:
        return device.type == "cpu"

    def rejects(self, op: FusedOp) -> str | None:
        if other := {*op.results, *[argument.dtype for argument in op.arguments]} - {torch.float32}:
            return f"it is {other.pop()}"
        if isinstance(op.core, WeightGradient):
            return weight_gradient.unsupported(op)
        few = op.examples * math.prod(op.size) < 16 and not op.inputs[0].sampled and not op.masks
        if isinstance(op.core, MatMul) and few and math.prod(op.core.weight.shape) > 1 << 16:
            return "packing its weight would cost more than the product"
        try:
            return next(filter(None, map(algorithms.unsupported, layers_of(op, range(len(op.arguments)), 0))), None)
        except Unsupported as reason:
            return str(reason)

    def placement(self, op: FusedOp, as_prologue: FusedOp | None) -> Placement:
        """An epilogue is cheapest, in registers. A mask goes to its reader, which can then skip dropped channels."""
        masks = any(isinstance(step, Drop) and not (step.by_row or step.transposed) for step in op.epilogue)
        return Placement.PROLOGUE if masks else Placement.PROLOGUE | Placement.EPILOGUE

    def is_slower(self, pipeline: Pipeline) -> str | None:
        return algorithms.slower_than_pytorch(pipeline.ops[0])

    def costs(self, op: FusedOp) -> Mapping[str, float]:
        names = filter(algorithms.format_cost, FORMATS) if isinstance(op.core, (Conv, MatMul)) else [EXACT]
        layers, costs = layers_of(op, range(len(op.arguments)), 0), {}
        for name in names:
            own = [layer if layer.weight is None else dataclasses.replace(layer, compute=name) for layer in layers]
            if not any(map(algorithms.unsupported, own)):
                costs[name] = sum(map(algorithms.cost, own))
        return costs

    def plan(self, pipeline: Pipeline) -> Schedule:
        if isinstance(pipeline.ops[0].core, WeightGradient):
            return Schedule(self.name, pipeline, ("fused convolution",))
        layers = schedule(pipeline)
        return Schedule(self.name, pipeline, layers.notes(), layers)

    def bind(self, schedule: Schedule) -> Kernel:
        if isinstance(schedule.details, Layers):
            return PipelineLaunch(schedule.pipeline, schedule.details)
        return weight_gradient.bind(schedule.pipeline.ops[0])

    def bind_mask(self, op: FusedOp) -> MaskKernel:
        struct = drop_struct(op)
        return lambda *arguments: library.launch("sd_drop", ctypes.byref(struct(*arguments)))

    def count_dropped(self, mask: Mask, state: Tensor) -> Tensor:
        counts = state.new_empty(mask.samples)
        library.launch("sd_count_dropped", MaskStruct.of(mask).bound(state), counts.data_ptr())
        return counts


TARGET = Cpu()
