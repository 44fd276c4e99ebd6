"""The launchers of a single layer's convolution and its gradients. Maps are float32 and channels-last."""

import ctypes
from ctypes import POINTER, c_int64, c_void_p

from torch import Tensor

from ..._keys.fusion import Operands, TensorType
from ..descriptions import INPUT_GRADIENT, OUTPUT, Conv, Kernel
from ..structs import MaskStruct, fields
from ..workspace import Workspace
from . import library
from .layer import Affine, End, Kind, Layer, Pipeline, Source
from .pipeline import PipelineLaunch


class _ConvStruct(ctypes.Structure):
    """Each map is its address and (rows, depth, height, width, channels); the weight is its address and strides."""

    _fields_ = (
        *(field for name in ("x", "y", "weight") for field in ((name, c_void_p), (f"{name}_axes", c_int64 * 5))),
        *fields(c_int64 * 3, "taps stride padding"),
        ("mask", POINTER(MaskStruct)),
    )


def prepare(conv: Conv) -> Kernel:
    return {OUTPUT: _output, INPUT_GRADIENT: _input_gradient}.get(conv.job, _weight_gradient)(conv)


def layer_of(conv: Conv, transposed: bool = False, **ends: object) -> Layer:
    """Its operands start with the map and the weight."""
    (_, channels, *size), (rows, out_channels, *out_size) = (conv.x.shape, conv.shape)[:: -1 if transposed else 1]
    geometry = (1, *conv.weight.shape[2:]), (1, *conv.geometry.stride), (1, 1, 1), (0, *conv.geometry.padding)
    shapes = (Source(0, channels),), (1, *size), (1, *out_size), out_channels, rows
    return Layer(Kind.DIRECT, *shapes, *geometry, 1, transposed, 1, int(not transposed), **ends)  # type: ignore[arg-type]


def _last(of: TensorType, shape: tuple[int, ...]) -> TensorType:
    return of._replace(shape=(shape[0], *shape[2:], shape[1]))


def _output(conv: Conv) -> Kernel:
    prologue, epilogue = conv.prologue, conv.epilogue
    vectors = [conv.x._replace(shape=shape[1:2]) for shape in (conv.x.shape, conv.x.shape, conv.shape, conv.shape)]
    residual = _last(conv.x, (epilogue.residual or conv).shape)
    present = [bool(x) for x in (prologue.norm, prologue.norm, epilogue.scale, epilogue.shift, epilogue.residual)]
    at = [2 + sum(present[:n]) if here else None for n, here in enumerate(present)]
    before = End((Affine(None, None, at[0], at[1]),) * present[0], prologue.activation)
    after = End((Affine(None, None, at[2], at[3]),), epilogue.activation)
    layer = layer_of(conv, before=before, mask=prologue.mask, after=after, row_mask=epilogue.row_mask, residual=at[4])
    inputs = (
        _last(conv.x, conv.x.shape),
        conv.weight,
        *[t for t, here in zip((*vectors, residual), present, strict=True) if here],
    )
    launch = PipelineLaunch(Pipeline(inputs, (layer,), (tuple(range(len(inputs))),), (len(inputs),)))

    def kernel(x: Tensor, weight: Tensor, y: Tensor, operands: Operands) -> None:
        others = [t if t.dim() == 1 else t.movedim(1, 3) for t in operands[1:6] if t is not None]
        launch.into([x.movedim(1, 3), weight, *others], operands.state, Workspace(), [y])

    return kernel


def _input_gradient(conv: Conv) -> Kernel:
    """The transposed convolution, and then the mask, while each row is in the cache."""
    layer = layer_of(conv, transposed=True)
    masking = Layer(
        Kind.MAP,
        (Source(0, layer.out_channels),),
        layer.out_size,
        layer.out_size,
        layer.out_channels,
        layer.rows,
        mask=conv.prologue.mask,
    )
    launch = PipelineLaunch(Pipeline((_last(conv.x, conv.shape), conv.weight), (layer, masking), ((0, 1), (2,)), (3,)))
    return lambda x, weight, y, operands: launch.into([y.movedim(1, 3), weight], operands.state, Workspace(), [x])


def _weight_gradient(conv: Conv) -> Kernel:
    mask = conv.prologue.mask and MaskStruct.of(conv.prologue.mask)
    geometry = conv.geometry
    filled = _ConvStruct(taps=(1, *conv.weight.shape[2:]), stride=(1, *geometry.stride), padding=(0, *geometry.padding))
    filled.x_axes, filled.y_axes = ((n, 1, h, w, c) for n, c, h, w in (conv.x.shape, conv.shape))

    def kernel(x: Tensor, weight: Tensor, y: Tensor, operands: Operands) -> None:
        job = _ConvStruct.from_buffer_copy(filled)
        job.x, job.y, job.weight = x.data_ptr(), y.data_ptr(), weight.data_ptr()
        job.weight_axes = (*weight.stride()[:2], 0, *weight.stride()[2:])
        if mask is not None:
            job.mask = mask.bound(operands.state, operands.mask_scales)
        library.launch("sd_conv_weight_gradient", ctypes.byref(job))

    return kernel
