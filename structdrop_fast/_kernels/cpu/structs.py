"""The structs of csrc/cpu, for ctypes."""

from ctypes import POINTER, c_double, c_int64, c_void_p

from ..structs import MaskStruct, Struct, fields


class PlaceStruct(Struct):
    _fields_ = fields(c_int64, "kind at rows")


class InputStruct(Struct):
    _fields_ = (("place", PlaceStruct), ("channels", c_int64), ("size", c_int64 * 3), ("mode", c_int64))


class HeadsStruct(Struct):
    _fields_ = (("place", PlaceStruct), *fields(c_int64, "floats offset count head_step token_step width"))


class AttentionStruct(Struct):
    _fields_ = (
        *fields(HeadsStruct, "queries keys values bias"),
        *fields(c_int64, "key_count causal safe fills"),
        *(("scale", c_double), ("key_span", PlaceStruct)),
    )


class TermStruct(Struct):
    _fields_ = (*fields(c_int64, "adds tensor"), ("number", c_double))


class StepsStruct(Struct):
    _fields_ = (("terms", POINTER(TermStruct)), *fields(c_int64, "term_count activation"), ("slope", TermStruct))


class LayerStruct(Struct):
    _fields_ = (
        *fields(c_int64, "kind rows in_channels out_channels groups transposed"),
        *fields(c_int64 * 3, "in out taps stride dilation padding"),
        *fields(c_int64, "weight out_step in_step tap_step compute"),
        *fields(PlaceStruct, "centre centre_product"),
        *(("attention", POINTER(AttentionStruct)), ("span", PlaceStruct)),
        *(("inputs", POINTER(InputStruct)), ("input_count", c_int64), ("moments", PlaceStruct)),
        *(("layer_norm", c_int64), ("eps", c_double), ("prologue", StepsStruct), ("gate", PlaceStruct)),
        *(("mask", POINTER(MaskStruct)), ("masks_first", c_int64), ("counted_eps", c_double)),
        *(("token_mask", POINTER(MaskStruct)), ("epilogue", StepsStruct)),
        *fields(POINTER(MaskStruct), "out_token_mask row_mask live"),
        *fields(PlaceStruct, "residual result"),
        ("feeds_next", c_int64),
    )


class SegmentStruct(Struct):
    _fields_ = fields(c_int64, "layers group_rows arena_floats")


class PipelineStruct(Struct):
    _fields_ = (
        *(("layers", POINTER(LayerStruct)), ("segments", POINTER(SegmentStruct))),
        *fields(c_int64, "segment_count most_threads"),
        *fields(c_void_p, "tensors state offsets arena group_arenas packed is_packed seconds pieces"),
    )


class MapsStruct(Struct):
    _fields_ = (("data", c_void_p), *fields(c_int64, "rows depth height width channels"))


class ConvStruct(Struct):
    _fields_ = (
        *fields(MapsStruct, "x y"),
        ("weights", c_void_p),
        *fields(c_int64, "out_step in_step"),
        *fields(c_int64 * 3, "tap_steps taps stride padding"),
        ("mask", POINTER(MaskStruct)),
    )


class MomentsStruct(Struct):
    _fields_ = (
        *fields(c_void_p, "logits mean squares entropies"),
        *fields(c_int64, "samples rows classes cells"),
        ("steps", c_int64 * 4),
        *fields(c_int64, "earlier mode"),
        *fields(c_int64 * 3, "small size"),
    )
