"""The one table of what each op does to rows, layout and aliasing.

An op that is not in it still runs in a plan: in the layout of the plain pass, and under `torch.vmap` or in a loop.
"""

import dataclasses
import enum
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from .._ir.activations import SPELLINGS
from .._tree import Args, Kwargs
from . import functions
from .graph import Node, Value, name_of

aten = torch.ops.aten


class Axes(enum.Enum):
    """Which axes an op carries from its operands to its results, each position on its own."""

    ALL = enum.auto()  # with broadcasting
    FIRST = enum.auto()  # of the `operands`
    BUT_GIVEN = enum.auto()  # all but those that the argument `at` names
    BUT_LAST = enum.auto()  # all but as many last ones as `last` says
    RESHAPED = enum.auto()
    PERMUTED = enum.auto()
    UNKNOWN = enum.auto()


@dataclasses.dataclass(frozen=True)
class Trait:
    axes: Axes = Axes.UNKNOWN
    operands: tuple[int, ...] = (0,)
    at: int = 1
    inner: int = 0  # for `FIRST`: with no more axes than these, the input has no batch
    last: Callable[[Node], int] = lambda node: len(node.outputs[0].shape)
    identity: bool = False  # the same values, whatever it does to memory
    free: bool = False  # it makes a view
    reads: bool = True  # False if it takes only the shape and the type of its first argument
    uninitialised: bool = False
    sized_by_values: bool = False
    with_out: Callable[..., Tensor] | None = None  # the same op, writing to `out=`
    depth: Callable[[Args], int] = lambda args: 1  # multiply-adds for each value of the result
    canonical: Callable[[Node], Node | None] | None = None  # the same op in a form that takes any layout


def _transposed(node: Node) -> Node:
    order = list(range(len(node.args[0].shape)))
    if len(order) > 1:
        a, b = node.args[1:] or (0, 1)
        order[a], order[b] = order[b], order[a]
    return node.doing(aten.permute.default, node.args[0], order)


def _batch_norm(node: Node) -> Node | None:
    x, weight, bias, mean, variance, *options = node.args
    training = len(options) == 3 and options[0]
    if training and mean is None and x.shape[0] == 1 and len(x.shape) > 2:
        return node.doing(functions.instance_norm, x, weight, bias, options[-1])
    return None if training else node.doing(functions.batch_norm, x, mean, variance, weight, bias, options[-1])


def _group_norm(node: Node) -> Node:
    x, weight, bias, *_, groups, eps = node.args
    return node.doing(functions.group_norm, x, groups, weight, bias, eps)


def _attention(node: Node) -> Node:
    a = named_arguments(node.op, node.args, node.kwargs)
    mask = a.get("attn_mask", a.get("attn_bias"))
    return node.doing(functions.attention, *node.args[:3], mask, a["is_causal"], a["scale"])


def _convolution_depth(args: Args) -> int:
    weight, stride, transposed, groups = args[1].shape, args[3], args[6], args[8]
    return weight[0] // groups * math.prod(weight[2:]) // math.prod(stride) if transposed else math.prod(weight[1:])


def _rows(names: str, **trait: Any) -> dict[object, Trait]:
    """`names` are ATen's, with the overload unless it is the default. Those that this torch lacks are left out."""
    parts = [name.partition(".") for name in names.split()]
    ops = [getattr(getattr(aten, name, None), overload or "default", None) for name, _, overload in parts]
    return dict.fromkeys(filter(None, ops), Trait(**trait))


def _pointwise(op: OpOverload, with_out: Callable[..., Tensor], **trait: Any) -> dict[object, Trait]:
    return {op: Trait(Axes.ALL, with_out=with_out, **trait)}


_POOLS = "max_pool{0}d_with_indices avg_pool{0}d _adaptive_avg_pool{0}d adaptive_max_pool{0}d "
_RESIZERS = "upsample_nearest{0}d _upsample_nearest_exact{0}d reflection_pad{0}d replication_pad{0}d "
_INTERPOLATIONS = "upsample_linear1d upsample_bilinear2d upsample_bicubic2d upsample_trilinear3d "
_FLASH = "_scaled_dot_product_flash_attention"

_BY_ROWS = _INTERPOLATIONS + "".join(f"{_RESIZERS}adaptive_avg_pool{d}d max_pool{d}d ".format(d) for d in (1, 2, 3))

LINEAR = tuple(_rows("upsample_linear1d upsample_bilinear2d upsample_trilinear3d"))
NEAREST = tuple(_rows("".join(f"upsample_nearest{d}d _upsample_nearest_exact{d}d " for d in (1, 2, 3))))

# Composite ops that an exported graph keeps whole, since runtimes have kernels for them. A plan sees their parts.
WHOLE = {
    **_rows(_BY_ROWS + _BY_ROWS.replace(" ", ".vec ") + "instance_norm group_norm prelu", axes=Axes.FIRST),
    **_rows("linear layer_norm", axes=Axes.BUT_LAST),
    **_rows("scaled_dot_product_attention", axes=Axes.FIRST, operands=(0, 1, 2, 3), inner=2),
    **_rows("_native_batch_norm_legit_no_training", axes=Axes.FIRST),
}

_TABLE: dict[object, Trait] = {
    **WHOLE,
    # Ops with ATen's tag `pointwise` need a row only for what else is known of them.
    **_rows(" ".join(str(spelling[0]) for spelling in SPELLINGS), axes=Axes.ALL),
    **_pointwise(aten.relu.default, lambda x, out: torch.clamp_min(x, 0, out=out)),
    **_pointwise(aten.silu.default, aten.silu.out),
    **_pointwise(aten.gelu.default, aten.gelu.out),
    **_pointwise(aten.sigmoid.default, torch.sigmoid),
    **_pointwise(aten.hardswish.default, aten.hardswish.out),
    **_pointwise(aten.hardtanh.default, aten.hardtanh.out),
    **_pointwise(aten.leaky_relu.default, aten.leaky_relu.out),
    **_pointwise(aten.add.Tensor, torch.add),
    **_pointwise(aten.mul.Tensor, torch.mul),
    **_rows("_to_copy _prelu_kernel elu mish softplus masked_fill.Tensor", axes=Axes.ALL),
    **_rows("alias detach clone lift_fresh lift_fresh_copy", axes=Axes.ALL, identity=True, free=True),
    **_rows("view _unsafe_view _reshape_alias", axes=Axes.RESHAPED, free=True),
    **_rows("unsqueeze squeeze squeeze.dim squeeze.dims", axes=Axes.RESHAPED, free=True),
    **_rows("expand", axes=Axes.ALL, free=True),
    **_rows("permute", axes=Axes.PERMUTED, free=True),
    **_rows("t transpose.int", canonical=_transposed, free=True),
    **_rows("slice.Tensor select.int unbind.int", axes=Axes.BUT_GIVEN, free=True),
    **_rows("split.Tensor split_with_sizes", axes=Axes.BUT_GIVEN, at=2, free=True),
    **_rows("cat _softmax _safe_softmax _log_softmax cumsum flip glu index_select", axes=Axes.BUT_GIVEN),
    **_rows("mean.dim sum.dim_IntList amax amin max.dim min.dim argmax argmin", axes=Axes.BUT_GIVEN),
    **_rows("var.correction std.correction var_mean.correction", axes=Axes.BUT_GIVEN),
    **_rows("roll linalg_vector_norm topk", axes=Axes.BUT_GIVEN, at=2),
    **_rows("native_layer_norm", axes=Axes.BUT_LAST, last=lambda node: len(node.args[1])),
    **_rows("constant_pad_nd", axes=Axes.BUT_LAST, last=lambda node: len(node.args[1]) // 2),
    **_rows("pixel_shuffle pixel_unshuffle", axes=Axes.BUT_LAST, last=lambda node: 3),
    **_rows("".join((_POOLS + _RESIZERS).format(dims) for dims in (1, 2, 3)), axes=Axes.FIRST),
    **_rows(_INTERPOLATIONS, axes=Axes.FIRST),
    **_rows("convolution", axes=Axes.FIRST, depth=_convolution_depth),
    **_rows("mm", axes=Axes.FIRST, depth=lambda args: args[0].shape[-1]),
    **_rows("addmm", axes=Axes.FIRST, operands=(0, 1), depth=lambda args: args[1].shape[-1]),
    **_rows("bmm", axes=Axes.FIRST, operands=(0, 1), depth=lambda args: args[0].shape[-1]),
    **_rows("baddbmm", axes=Axes.FIRST, operands=(0, 1, 2), depth=lambda args: args[1].shape[-1]),
    **_rows("native_batch_norm cudnn_batch_norm miopen_batch_norm", canonical=_batch_norm),
    **_rows("_native_batch_norm_legit_no_training", axes=Axes.FIRST, canonical=_batch_norm),
    **_rows("native_group_norm", canonical=_group_norm),
    **_rows(
        f"{_FLASH} {_FLASH}_for_cpu _scaled_dot_product_efficient_attention _scaled_dot_product_cudnn_attention",
        canonical=_attention,
        depth=lambda args: 2 * args[1].shape[-2],
    ),
    **_rows("full_like", axes=Axes.ALL, reads=False),
    **_rows("zeros_like ones_like rand_like randn_like new_zeros new_ones new_full", reads=False),
    **_rows("empty_like new_empty new_empty_strided", reads=False, uninitialised=True),
    **_rows("empty.memory_format empty_strided", uninitialised=True),
    **_rows("_pack_padded_sequence", sized_by_values=True),
    **dict.fromkeys([functions.batch_norm, functions.instance_norm, functions.group_norm], Trait(Axes.FIRST)),
    functions.attention: Trait(Axes.FIRST, operands=(0, 1, 2, 3)),
    functions.recurrent: Trait(
        Axes.FIRST, operands=(0, 1), depth=lambda args: sum(w.numel for w in args[2]) // args[1][0].shape[-1]
    ),
    functions.window: Trait(Axes.BUT_LAST, free=True),
    functions.scatter: Trait(Axes.BUT_LAST, operands=(0, 1)),
    **dict.fromkeys([functions.fold_norms, functions.take_rows, functions.merged], Trait(Axes.BUT_LAST)),
    **dict.fromkeys([functions.as_bias, functions.visible_keys, functions.hull], Trait(Axes.BUT_LAST)),
}
_POINTWISE, _UNKNOWN = Trait(Axes.ALL), Trait()
_SIZED_BY_VALUES = Trait(sized_by_values=True)

# Libraries whose ops are functions of their arguments, unless ATen's tags say otherwise.
PURE_LIBRARIES = frozenset(["aten", "prims", "mkldnn", "quantized", "torchvision", "structdrop"])


def trait_of(op: object) -> Trait:
    if isinstance(op, OpOverload):
        return _trait_of_overload(op)
    return _TABLE.get(op, _UNKNOWN) if callable(op) else _UNKNOWN


@functools.cache
def _trait_of_overload(op: OpOverload) -> Trait:
    if op in _TABLE:
        return _TABLE[op]
    if (torch.Tag.dynamic_output_shape in op.tags and op is not aten.index.Tensor) or op.name() == "torchvision::nms":
        return _SIZED_BY_VALUES
    return _POINTWISE if torch.Tag.pointwise in op.tags and not op._schema.is_mutable else _UNKNOWN


@dataclasses.dataclass(frozen=True)
class Schema:
    """What recording reads off an op's schema."""

    names: tuple[str, ...]
    defaults: tuple[object, ...]  # of the positional arguments
    written: tuple[int | str, ...]  # positions, or keywords
    functional: OpOverload | None  # the same op, returning a new tensor, if that one is pointwise or makes a view
    random: bool
    composite: bool


@functools.cache
def schema_of(op: OpOverload) -> Schema:
    arguments, name = op._schema.arguments, op.overloadpacket.__name__
    written = [
        a.name if a.kwarg_only else at for at, a in enumerate(arguments) if a.alias_info and a.alias_info.is_write
    ]
    twin = getattr(getattr(aten, name[:-1], None), op._overloadname, None) if name.endswith("_") else None
    if twin is None and name in ("transpose_", "t_"):
        twin = aten.transpose.int
    suits = twin is not None and op.namespace == "aten" and (trait_of(twin).axes is Axes.ALL or trait_of(twin).free)
    return Schema(
        tuple(a.name for a in arguments),
        tuple(a.default_value for a in arguments if not a.kwarg_only),
        tuple(written),
        twin if suits else None,
        torch.Tag.nondeterministic_seeded in op.tags,
        torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), "CompositeImplicitAutograd"),
    )


def named_arguments(op: OpOverload, args: Args, kwargs: Kwargs) -> Kwargs:
    names = schema_of(op).names
    return dict.fromkeys(names) | dict(zip(names, args, strict=False)) | kwargs


def written_by(op: OpOverload, args: Args, kwargs: Kwargs) -> list[int | str]:
    """The arguments that this call overwrites. BatchNorm's schemas do not own up to its statistics."""
    written = schema_of(op).written
    if trait_of(op).canonical is _batch_norm and len(args) == 8 and args[5]:
        written = (3, 4)
    return [at for at in written if (kwargs.get(at) if isinstance(at, str) else args[at]) is not None]


def draws_numbers(op: OpOverload, args: Args, kwargs: Kwargs) -> bool:
    if not schema_of(op).random:
        return False
    a = named_arguments(op, args, kwargs)
    return all(a.get(name, True) for name in ("dropout_p", "dropout", "train", "training"))


def activation_of(node: Node) -> tuple[str, float | Value] | None:
    """The row of `ACTIVATIONS` that this node applies to its first argument, and the slope of "prelu"."""
    if not (isinstance(node.op, OpOverload) and len(node.outputs) == 1 and node.args and type(node.args[0]) is Value):
        return None
    x, *rest = node.args
    if (x.shape, x.type.dtype) != (node.outputs[0].shape, node.outputs[0].type.dtype):
        return None
    if node.op in (aten.leaky_relu.default, aten._prelu_kernel.default):
        return "prelu", rest[0]
    spelling = (name_of(node.op), *rest, *node.kwargs.values())
    name = SPELLINGS.get(spelling) if all(type(part) is not list for part in spelling) else None
    return None if name is None else (name, 0.0)


def work_of(op: object, args: Args, outputs: Sequence[Value]) -> int:
    trait = trait_of(op)
    return 0 if trait.free or not outputs else outputs[0].numel * trait.depth(args)


def given_axes(node: Node) -> list[int]:
    """For `Axes.BUT_GIVEN`, the axes that the op works along. None and [] stand for all."""
    rank, given = len(node.inputs[0].shape), node.args[trait_of(node.op).at]
    return [axis % rank for axis in ([given] if isinstance(given, int) else given or range(rank))] if rank else []
