"""Fused ops together with their tensors, as tests build and vary them."""

import contextlib
import dataclasses
from typing import NamedTuple

import torch
from torch import Tensor

import structdrop_fast as sd
from structdrop_fast._ir.cores import Conv, TensorType, WeightGradient, Window
from structdrop_fast._ir.ops import FusedOp, Input, Pipeline
from structdrop_fast._ir.steps import Activate, Add, Drop, Multiply, Operand, Store
from structdrop_fast._kernels import select
from structdrop_fast._kernels.target import Context
from structdrop_fast._kernels.workspace import Workspace
from structdrop_fast._keys import Mask
from structdrop_fast.reference import _masks
from structdrop_fast.reference.fused import evaluate


class OpCall(NamedTuple):
    op: FusedOp
    tensors: list[Tensor]
    state: Tensor | None = None

    def expected(self, dtype=torch.float64):
        """In this dtype, without the rounding of the stores."""
        stores = tuple(Store(dtype) if isinstance(step, Store) else step for step in self.op.epilogue)
        return evaluate(dataclasses.replace(self.op, epilogue=stores), self.tensors, self.state, dtype)

    def schedule(self, route=None, alone=False):
        pipeline = Pipeline.of(self.op, tuple(map(TensorType.of, self.tensors)))
        with sd.use_route(route) if route else contextlib.nullcontext():
            schedule = select.plan(pipeline, alone)
        assert route in (None, schedule.algorithm), schedule.notes
        return schedule

    def run(self, route=None, alone=False):
        return self.launch(select.bind(self.schedule(route, alone)))

    def launch(self, kernel):
        return kernel(self.tensors, Context(Workspace(), self.state))


def _steps(scale, shift):
    given = [(kind, x) for kind, x in ((Multiply, scale), (Add, shift)) if x is not None]
    return [kind(Operand(x.dtype)) for kind, x in given], [x for _, x in given]


def _activation(name):
    return [] if name == "identity" else [Activate(name, 0.25 if name == "prelu" else 0.0)]


class DropCall(NamedTuple):
    """mask(activation(x * scale + shift)), for any x of (rows, channels, *space)."""

    mask: Mask | None = None
    state: Tensor | None = None
    scale: Tensor | None = None
    shift: Tensor | None = None
    activation: str = "identity"

    def steps(self):
        steps, vectors = _steps(self.scale, self.shift)
        return (*steps, *_activation(self.activation), *[Drop(self.mask)] * bool(self.mask)), vectors

    def on(self, x, mask=None):
        """As an op without a core, with the samples of its own mask or of that one."""
        (steps, vectors), mask = self.steps(), self.mask or mask
        samples, examples = (mask.samples, mask.examples) if mask else (1, len(x))
        source = Input(x.shape[1], x.dtype, len(x) == samples * examples)
        op = FusedOp((source,), tuple(x.shape[2:]), examples, x.device, (), None, (*steps, Store(x.dtype)), samples)
        return OpCall(op, [x.movedim(1, -1), *vectors], self.state)

    def with_mask(self, **fields):
        return self._replace(mask=self.mask._replace(**fields))

    def to(self, device):
        return DropCall(*[field.to(device) if isinstance(field, Tensor) else field for field in self])

    def cells(self):
        return _masks.dropped_cells(self.mask, self.state)

    @property
    def only_masks(self):
        return self.mask is not None and len(self.steps()[0]) == 1

    def expected(self, x):
        return _masks.drop(x, self.mask, self.state) if self.only_masks else evaluate(*self.on(x))[0].movedim(-1, 1)

    def run(self, x, out):
        """On the mask kernel if it only masks, and else as a fused op."""
        if self.only_masks:
            return select.bind_mask(TensorType.of(x), self.mask)(x, out, self.state)
        call = self.on(x)
        assert select.target_of(x.device).rejects(call.op) is None
        return out.copy_(call.run()[0].movedim(-1, 1))


class Geometry(NamedTuple):
    stride: tuple[int, ...] = (1, 1)
    padding: tuple[int, ...] = (0, 0)
    dilation: tuple[int, ...] = (1, 1)
    groups: int = 1

    def core(self, x, weight):
        axes = zip(x.shape[2:], weight.shape[2:], *self[:3], strict=True)
        size = tuple((n + 2 * p - d * (k - 1) - 1) // s + 1 for n, k, s, p, d in axes)
        window = Window(tuple(weight.shape[2:]), self.stride, self.dilation, self.padding, size)
        return Conv(TensorType.of(weight), window, self.groups)


class ConvCall(NamedTuple):
    """activation(row_mask(conv(before(x)) * scale + shift) + residual), on maps of (rows, channels, *space)."""

    x: Tensor
    weight: Tensor
    geometry: Geometry = Geometry()
    before: DropCall = DropCall()  # its state serves the row mask too
    scale: Tensor | None = None
    shift: Tensor | None = None
    row_mask: Mask | None = None
    residual: Tensor | None = None
    activation: str = "identity"

    def call(self, **fields):
        (head, tensors, state), (steps, vectors) = self.before.on(self.x, self.row_mask), _steps(self.scale, self.shift)
        steps += [Drop(self.row_mask)] * bool(self.row_mask)
        if (residual := self.residual) is not None:
            steps.append(Add(Operand(residual.dtype, len(residual) == head.rows, True, True)))
            vectors.append(residual.movedim(1, -1))
        core, epilogue = self.geometry.core(self.x, self.weight), (*steps, *_activation(self.activation))
        parts = {"prologue": head.epilogue[:-1], "core": core, "epilogue": (*epilogue, Store(self.x.dtype))}
        return OpCall(dataclasses.replace(head, **parts | fields), [*tensors, self.weight, *vectors], state)

    def gradient_calls(self, gradient):
        """Of the input, as a map, and of the weight, for a convolution with only a mask before it."""
        op, (x, weight), state = self.call()
        upstream, window = gradient.movedim(1, -1), op.core.window._replace(out_size=op.size)
        back = dataclasses.replace(op.core, window=window, transposed=True)
        source, epilogue = Input(op.out_channels, op.dtype), (*op.prologue, *op.epilogue)
        to_x = FusedOp((source,), op.out_size, op.examples, op.device, (), back, epilogue)
        to_weight = dataclasses.replace(op, core=WeightGradient(op.core))
        return OpCall(to_x, [upstream, weight], state), OpCall(to_weight, [x, upstream], state)

    @property
    def shape(self):
        rows, *size, channels = self.call().op.result_shape
        return rows, channels, *size

    def dropped_rows(self):
        return _masks.dropped_cells(self.row_mask, self.before.state)[:, 0, 0, 0, 0]

    def expected(self, dtype=torch.float64):
        return self.call().expected(dtype)[0].movedim(-1, 1)

    def expected_gradients(self, gradient):
        """By autograd, in float64, for a convolution with only a mask before it."""
        x, weight = (t.detach().double().clone(memory_format=torch.contiguous_format) for t in (self.x, self.weight))
        masked = (
            _masks.drop(x.requires_grad_(), self.before.mask, self.before.state)
            if self.before.mask
            else x.requires_grad_()
        )
        y = torch.convolution(
            masked, weight.requires_grad_(), None, *self.geometry[:3], False, [0], self.geometry.groups
        )
        return torch.autograd.grad(y, (x, weight), gradient.double())

    def run(self, route=None, **fields):
        return self.call(**fields).run(route)[0].movedim(-1, 1)

    def gradients(self, gradient, route=None):
        to_x, to_weight = (call.run(route)[0] for call in self.gradient_calls(gradient))
        return to_x.movedim(-1, 1), to_weight
