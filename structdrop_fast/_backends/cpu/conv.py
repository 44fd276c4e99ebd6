"""The launcher of the fused CPU convolution, and the choice of the shapes that it takes."""

import ctypes
from ctypes import POINTER, c_int64, c_void_p

import torch
from torch import Tensor

from ..._keys import Activation, ConvGeometry, Epilogue, Mask
from ..structs import ActivationStruct, MaskStruct, activation_struct, address, fields, mask_pointer
from . import library


class _WeightsStruct(ctypes.Structure):
    _fields_ = (("data", c_void_p), *fields(c_int64, "out_channels in_channels taps stride"), ("steps", c_int64 * 4))


class _ConvStruct(ctypes.Structure):
    _fields_ = (
        *fields(c_void_p, "x packed out"),
        *fields(c_int64, "taps stride pad_y pad_x in_rows height width in_channels"),
        *fields(c_int64, "rows out_height out_width out_channels"),
        ("activation", ActivationStruct),
        ("mask", POINTER(MaskStruct)),
        *fields(c_void_p, "scale shift row_gains residual"),
        *fields(c_int64, "residual_rows relu"),
    )


def unsupported(weight: Tensor, geometry: ConvGeometry) -> str | None:
    """Why the kernel cannot compute this convolution, or None if it can."""
    if weight.dtype != torch.float32:
        return f"it is {weight.dtype}"
    return geometry.unfusable(weight)


def unprofitable(weight: Tensor, geometry: ConvGeometry, shape: tuple[int, ...], weights_kept: bool) -> str | None:
    """Why PyTorch computes an output of this shape faster than the kernel would, or None if it does not."""
    if weight.shape[1] < 8:
        return "it has few input channels"
    rows, _, height, width = shape
    pixels = rows * height * width
    # Costs are in multiplications for each pair of channels. Handling a weight counts as several: about 10 to check
    # and read a packed one, 100 to pack it, and 25 for PyTorch to reorder its own.
    if weight.shape[2] == 1:
        faster = weights_kept or pixels >= 256
    else:
        tiles = rows * -(-height // 4) * -(-width // 4)
        points = 36 if geometry.stride == (1, 1) else 81
        faster = points * (1.15 * tiles + (10 if weights_kept else 100)) < 9 * (pixels + 25)
    return None if faster else "its output is too small for Winograd's tiles and weights to pay"


class PackedWeights:
    """A weight in the kernel's layout, which belongs to one build of the library."""

    def __init__(self, weight: Tensor, stride: int) -> None:
        self.library = library.current()
        job = ctypes.byref(_WeightsStruct(weight.data_ptr(), *weight.shape[:3], stride, weight.stride()))
        self.data = weight.new_empty(self.library.sd_packed_size(job))
        library.check(self.library.sd_pack(job, self.data.data_ptr(), torch.get_num_threads()))


def same_bytes(a: Tensor, b: Tensor) -> bool:
    """Compare two dense tensors of the same shape and strides."""
    return bool(library.current().sd_same_bytes(a.data_ptr(), b.data_ptr(), a.nbytes, torch.get_num_threads()))


def conv2d(
    x: Tensor,
    packed: PackedWeights,
    out: Tensor,
    taps: int,
    geometry: ConvGeometry,
    mask: Mask | None,
    activation: Activation,
    epilogue: Epilogue,
    scales: Tensor | None,
    row_gains: Tensor | None,
) -> None:
    """Write `reference._conv.drop_conv2d` to `out`. Maps are channels-last; `row_gains` is the row mask of ones."""
    residual = epilogue.residual
    job = _ConvStruct(
        *(x.data_ptr(), packed.data.data_ptr(), out.data_ptr()),
        *(taps, geometry.stride[0], *geometry.padding),
        *(t.shape[axis] for t in (x, out) for axis in (0, 2, 3, 1)),
        activation_struct(activation),
        mask_pointer(mask, scales),
        *(address(t) for t in (epilogue.scale, epilogue.shift, row_gains, residual)),
        1 if residual is None else residual.shape[0],
        epilogue.relu,
    )
    library.check(packed.library.sd_conv(ctypes.byref(job), torch.get_num_threads()))
