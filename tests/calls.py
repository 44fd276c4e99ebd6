"""Kernel calls together with their tensors, as tests build and vary them."""

from typing import NamedTuple

import torch
from torch import Tensor

import structdrop_fast as sd
from structdrop_fast._kernels import (
    Activation,
    Conv,
    ConvGeometry,
    Drop,
    Epilogue,
    Mask,
    Norm,
    Operands,
    Prologue,
    TensorType,
    Workspace,
    prepare,
)
from structdrop_fast.reference import _conv, _masks


class DropCall(NamedTuple):
    """mask(activation(x * scale + shift)), for any x."""

    mask: Mask | None = None
    state: Tensor | None = None
    scale: Tensor | None = None
    shift: Tensor | None = None
    activation: Activation = Activation.NONE

    @property
    def prologue(self):
        return Prologue(Norm.NONE if self.scale is None else Norm.BATCH, self.activation, self.mask)

    @property
    def operands(self):
        return Operands(self.state, self.scale, self.shift)

    def with_mask(self, **fields):
        return self._replace(mask=self.mask._replace(**fields))

    def to(self, device):
        return DropCall(*[field.to(device) if isinstance(field, Tensor) else field for field in self])

    def cells(self):
        return _masks.dropped_cells(self.mask, self.state)

    def expected(self, x):
        return _masks.drop(x, self.prologue, self.operands)

    def run(self, x, out):
        return prepare(Drop(TensorType.of(x), self.prologue))(x, out, self.state, self.scale, self.shift)

    def run_kernel(self, backend, x, out, channels_last):
        backend.prepare(Drop(TensorType.of(x), self.prologue))(x, out, channels_last, self.operands)


class ConvCall(NamedTuple):
    x: Tensor
    weight: Tensor
    geometry: ConvGeometry = ConvGeometry()
    before: DropCall = DropCall()  # its state serves the row mask too
    scale: Tensor | None = None
    shift: Tensor | None = None
    row_mask: Mask | None = None
    residual: Tensor | None = None
    activation: Activation = Activation.NONE

    @property
    def epilogue(self):
        residual = None if self.residual is None else TensorType.of(self.residual)
        return Epilogue(self.scale is not None, self.shift is not None, self.row_mask, residual, self.activation)

    @property
    def operands(self):
        return self.before.operands._replace(scale=self.scale, shift=self.shift, residual=self.residual)

    @property
    def shape(self):
        return self.description().shape

    def description(self, **options):
        types = TensorType.of(self.x), TensorType.of(self.weight)
        return Conv(*types, self.geometry, self.before.prologue, self.epilogue, **options)

    def double(self):
        return self._replace(x=self.x.double(), weight=self.weight.double())

    def dropped_rows(self):
        return _masks.dropped_cells(self.row_mask, self.before.state)[:, 0, 0, 0, 0]

    def expected(self):
        return _conv.drop_conv2d(self.x, self.weight, self.geometry, self.before.prologue, self.epilogue, self.operands)

    def expected_gradients(self, gradient):
        x, weight = self.x.detach().requires_grad_(), self.weight.detach().requires_grad_()
        y = self._replace(x=x, weight=weight).expected()
        return torch.autograd.grad(y, (x, weight), gradient.to(y.dtype))

    def prepare(self, route=None, **options):
        if route is None:
            return prepare(self.description(**options))
        with sd.use_route(route):
            launch = prepare(self.description(**options))
        assert launch.fused == (route == "fused"), launch.note
        return launch

    def run(self, route=None, gradient=None, **options):
        operands = self.operands._replace(gradient=gradient)
        return self.prepare(route, **options)(self.x, self.weight, operands, Workspace())
