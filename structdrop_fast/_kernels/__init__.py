"""Kernels behind one interface: describe a call, `prepare` it once, and launch it often.

    launch = prepare(Drop(TensorType.of(x), Prologue(Norm.BATCH, Activation.RELU, mask)))
    launch(x, out, state, scale, shift)

    launch = prepare(Conv(TensorType.of(x), TensorType.of(weight), geometry, prologue, epilogue))
    y = launch(x, weight, Operands(state, in_scale, in_shift, scale, shift, residual), workspace)

descriptions says what a call is, dispatch picks its backend and route, and launches checks its operands.
chain has the same for the GPU kernels of a plan.
"""

# ruff: noqa: F401
from .._keys import Mask
from .._keys.fusion import Activation, ConvGeometry, Epilogue, Norm, Operands, Prologue, TensorType
from .descriptions import Conv, Drop, geometry_of
from .dispatch import cached, modes, prepare, takes_chains
from .launches import ConvLaunch, DropLaunch
from .workspace import Workspace
