"""Binds a program to its kernels, and runs it."""

import contextvars
import dataclasses
import time
from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from .._kernels import select
from .._kernels.fallback import with_fallback
from .._kernels.target import Context, Schedule
from .._keys import Mask
from . import functions
from .batch import batched, bind
from .capture.opaque import launch_opaque
from .graph import Guard, Node, Opaque
from .program import Instruction, Launch, Program, Run

# If set, each instruction that runs adds its seconds, for which a GPU is made to wait.
timings: contextvars.ContextVar[dict[Node, float] | None] = contextvars.ContextVar("timings", default=None)


class GuardFailed(Exception):
    """Python would have read another value than when the graph was recorded."""


class Executable:
    def __init__(self, program: Program) -> None:
        self.program = program
        masks: dict[torch.device, list[Mask]] = defaultdict(list)
        for schedule in [step.op for step in program.instructions if isinstance(step.op, Schedule)]:
            for op in schedule.pipeline.ops:
                masks[op.device] += filter(None, (*op.masks, op.live))
        self.draws = {device: select.target_of(device).bind_words(own, device) for device, own in masks.items() if own}
        values = {
            slot: x
            for step in program.instructions
            for slot, x in zip((*step.reads, *step.writes), (*step.node.inputs, *step.node.outputs), strict=True)
        }
        self._steps = [
            (self._bind(step), step.node, [values[slot] for slot in step.frees]) for step in program.instructions
        ]

    def __call__(self, run: Run) -> None:
        values, seconds, run.contexts = run.values, timings.get(), {}
        for launch, node, dead in self._steps:
            start = 0.0 if seconds is None else _now(node)
            result = launch(run, *map(values.__getitem__, node.inputs))
            if isinstance(result, Tensor):
                values[node.outputs[0]] = result
            elif result is not None:
                values.update(zip(node.outputs, functions.tensors_in(result), strict=False))
            del result
            for value in dead:
                del values[value]
            if seconds is not None:
                seconds[node] = _now(node) - start

    def _bind(self, step: Instruction) -> Launch:
        node, count = step.node, self.program.samples
        sampled = [self.program.slots[slot][1] for slot in step.reads]
        if isinstance(step.op, Schedule):
            written = [self.program.slots[slot] for slot in step.writes]
            return self._bind_schedule(step.op, [(count,) * stacked + like.shape for like, stacked in written])
        if isinstance(step.op, Mask):
            return _bind_mask(node, step.op, sampled[0])
        if isinstance(node.op, Opaque):
            return launch_opaque(node, sampled)
        if isinstance(node.op, Guard):
            return _bind_guard(node)
        if node.op is functions.fold_norms and (fold := select.target_of(node.outputs[0].type.device).fold_norms()):
            call = bind(dataclasses.replace(node, op=with_fallback(fold, lambda: functions.fold_norms)))
            return lambda run, *tensors: call(*tensors)
        return batched(node, sampled, count)

    def _bind_schedule(self, schedule: Schedule, shapes: Sequence[tuple[int, ...]]) -> Launch:
        kernel, device = select.bind(schedule), schedule.pipeline.ops[0].device
        draw = self.draws.get(device)  # not `self`, whose cycle would keep a forgotten program's tables alive

        def launch(run: Run, *tensors: Tensor) -> list[Tensor]:
            if device not in run.contexts:
                state = None if draw is None else run.state(device)
                words = {} if draw is None or state is None else draw(state)
                run.contexts[device] = Context(run.workspace, state, words, packed=run.packed)
            return [y.view(shape) for y, shape in zip(kernel(tensors, run.contexts[device]), shapes, strict=True)]

        return launch


def _bind_mask(node: Node, mask: Mask, sampled: bool) -> Launch:
    """The mask kernel keeps the layout of its input."""
    like, shape = node.inputs[0].type, (mask.rows, *node.inputs[0].shape[1:])
    kernel = select.bind_mask(like._replace(shape=shape) if sampled else like, mask)

    def launch(run: Run, x: Tensor) -> Tensor:
        x = x.flatten(0, 1) if sampled else x
        out = run.workspace.empty(shape, x, not x.is_contiguous() and x.stride(1) == 1)
        return kernel(x, out, run.state(x.device)).unflatten(0, (mask.samples, mask.examples))

    return launch


def _bind_guard(node: Node) -> Launch:
    read = bind(dataclasses.replace(node, op=node.op.read))

    def launch(run: Run, *tensors: Tensor) -> None:
        if run.first_pass is None and repr(read(*tensors)) != node.op.expected:
            raise GuardFailed

    return launch


def _now(node: Node) -> float:
    for device in {x.type.device for x in node.outputs if x.type.device.type == "cuda"}:
        torch.cuda.synchronize(device)
    return time.perf_counter()
