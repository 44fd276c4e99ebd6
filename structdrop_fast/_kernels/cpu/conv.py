"""The launcher of the fused CPU convolution and its gradients. Maps are float32 and channels-last."""

import ctypes
from ctypes import POINTER, c_int64, c_void_p

from torch import Tensor

from ..._keys.fusion import Operands
from ..descriptions import INPUT_GRADIENT, OUTPUT, WEIGHT_GRADIENT, Conv, Kernel
from ..structs import PROLOGUE_FIELDS, MaskStruct, address, fields
from . import library

_KERNELS = {OUTPUT: "sd_conv", INPUT_GRADIENT: "sd_conv_input_gradient", WEIGHT_GRADIENT: "sd_conv_weight_gradient"}


class _ConvStruct(ctypes.Structure):
    """Each map is its address and (rows, height, width, channels); the weight is its address and strides."""

    _fields_ = (
        *(field for name in ("x", "y", "weight") for field in ((name, c_void_p), (f"{name}_axes", c_int64 * 4))),
        *fields(c_int64, "taps stride pad_y pad_x"),
        ("mask", POINTER(MaskStruct)),
        *PROLOGUE_FIELDS,
        *fields(c_void_p, "scale shift row_gains residual"),
        ("residual_axes", c_int64 * 4),
        ("activation", c_int64),
    )


def prepare(conv: Conv, mask_rows: Kernel | None) -> Kernel:
    """`mask_rows` is the mask kernel of the epilogue's row mask, for one value in each row."""
    name, mask = _KERNELS[conv.job], conv.prologue.mask and MaskStruct.of(conv.prologue.mask)
    filled = _ConvStruct(taps=conv.weight.shape[2], stride=conv.geometry.stride[0])
    filled.pad_y, filled.pad_x = conv.geometry.padding
    filled.in_activation, filled.activation = conv.prologue.activation, conv.epilogue.activation
    shapes = (conv.x.shape, conv.shape, (conv.epilogue.residual or conv).shape)
    filled.x_axes, filled.y_axes, filled.residual_axes = ((n, h, w, c) for n, c, h, w in shapes)

    def kernel(x: Tensor, weight: Tensor, y: Tensor, operands: Operands) -> None:
        job = _ConvStruct.from_buffer_copy(filled)
        job.x, job.y, job.weight, job.weight_axes = x.data_ptr(), y.data_ptr(), weight.data_ptr(), weight.stride()
        job.in_scale, job.in_shift, job.scale, job.shift, job.residual = map(address, operands[1:6])
        if mask is not None:
            job.mask = mask.bound(operands.state, operands.mask_scales)
        if mask_rows is not None:
            gains = y.new_ones(conv.shape[0], 1)
            mask_rows(gains, gains, False, Operands(operands.state))
            job.row_gains = gains.data_ptr()
        library.launch(name, ctypes.byref(job))

    return kernel
