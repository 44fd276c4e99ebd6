"""The launchers of the fused CPU convolution and its gradients. Maps are float32 and channels-last."""

import ctypes
from ctypes import POINTER, c_int64, c_void_p
from typing import Any

import torch
from torch import Tensor

from ..._keys import Activation, ConvGeometry, Epilogue, Mask
from ..structs import ActivationStruct, MaskStruct, activation_struct, address, fields, mask_pointer
from . import library


class _MapsStruct(ctypes.Structure):
    _fields_ = (("data", c_void_p), *fields(c_int64, "rows height width channels"))


class _WeightsStruct(ctypes.Structure):
    _fields_ = (("data", c_void_p), ("steps", c_int64 * 4))


class _ConvStruct(ctypes.Structure):
    _fields_ = (
        *fields(_MapsStruct, "x y"),
        ("weights", _WeightsStruct),
        *fields(c_int64, "taps stride pad_y pad_x"),
        ("mask", POINTER(MaskStruct)),
        ("activation", ActivationStruct),
        *fields(c_void_p, "scale shift row_gains"),
        ("residual", _MapsStruct),
        ("relu", c_int64),
    )


def conv2d(
    x: Tensor,
    weight: Tensor,
    out: Tensor,
    geometry: ConvGeometry,
    mask: Mask | None,
    activation: Activation,
    epilogue: Epilogue,
    scales: Tensor | None,
    row_gains: Tensor | None,
) -> None:
    """Write `reference._conv.drop_conv2d` to `out`. `row_gains` is the row mask of ones."""
    vectors = map(address, (epilogue.scale, epilogue.shift, row_gains))
    around = (activation_struct(activation), *vectors, _maps(epilogue.residual), epilogue.relu)
    _run("sd_conv", x, weight, out, geometry, mask_pointer(mask, scales), *around)


def input_gradient(
    upstream: Tensor, weight: Tensor, out: Tensor, geometry: ConvGeometry, mask: Mask, scales: Tensor | None
) -> None:
    _run("sd_conv_input_gradient", out, weight, upstream, geometry, mask_pointer(mask, scales))


def weight_gradient(
    upstream: Tensor, x: Tensor, out: Tensor, geometry: ConvGeometry, mask: Mask, scales: Tensor | None
) -> None:
    _run("sd_conv_weight_gradient", x, out, upstream, geometry, mask_pointer(mask, scales))


def _run(kernel: str, x: Tensor, weight: Tensor, y: Tensor, geometry: ConvGeometry, *fused: Any) -> None:
    weights = _WeightsStruct(weight.data_ptr(), weight.stride())
    job = _ConvStruct(_maps(x), _maps(y), weights, weight.shape[2], geometry.stride[0], *geometry.padding, *fused)
    library.check(getattr(library.current(), kernel)(ctypes.byref(job), torch.get_num_threads()))


def _maps(x: Tensor | None) -> _MapsStruct:
    if x is None:
        return _MapsStruct()
    rows, channels, height, width = x.shape
    return _MapsStruct(x.data_ptr(), rows, height, width, channels)
