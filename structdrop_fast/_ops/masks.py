"""The registered mask ops. A mask is linear in its input, so each derivative is the same op with the same key."""

from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from .._kernels import Drop, Prologue, TensorType, backends, cached
from .._keys import Draw, Mask, MaskSpec, check_choice, check_int
from .._keys.spec import KINDS
from .transforms import loop_vmap, transforms_active

# A mask as op arguments: the rate, then the fields of Draw and of MaskSpec.
MASK_SCHEMA = (
    "Tensor p, Tensor state, int site, bool shared, int strata, str kind, int dims, int block_size, bool exact_rate, "
    "bool count_kept, float eps, bool couple_channels, bool whole_batch, bool centred, bool rescale"
)


def rate_tensor(p: float) -> Tensor:
    """The rate as an op takes it: a tensor, so that a new value does not recompile, and on the host."""
    if not torch.compiler.is_compiling() and torch.is_inference_mode_enabled():
        with torch.inference_mode(False):  # a layer keeps the tensor, and autograd cannot save one made in that mode
            return rate_tensor(p)
    return torch.tensor(p, dtype=torch.float64, device="cpu")


def drop(x: Tensor, spec: MaskSpec, p: Tensor, draw: Draw, inplace: bool = False) -> Tensor:
    """Mask `x`, differentiably."""
    arguments = (p, *draw, *spec)
    if torch.compiler.is_compiling():
        y = _drop(x, *arguments)
    elif transforms_active():
        y = _Drop.apply(x, *arguments)
    elif not inplace:
        if not is_unobserved(x):
            return _drop(x, *arguments)
        if torch.is_grad_enabled() and x.requires_grad:
            return _DropDirectly.apply(x, *arguments)
        return _write(x, torch.empty_like(x), spec, p, draw)
    elif not (torch.is_grad_enabled() and x.requires_grad):
        _drop_(x, *arguments)
        return x
    elif x.is_leaf or x._is_view():  # autograd may refuse these, and copy_ does so before anything is overwritten
        y = _drop(x, *arguments)
    else:
        return _DropInPlace.apply(x, *arguments)
    return x.copy_(y) if inplace else y


def is_eager(x: Any) -> bool:
    """Whether `x` holds values that Python may branch on: nothing is compiling, watching or transforming the call."""
    if torch.compiler.is_compiling() or type(x) is not Tensor or transforms_active():
        return False
    watched = torch.jit.is_tracing() or torch._C._len_torch_dispatch_stack() or get_proxy_mode() is not None
    return x.layout == torch.strided and not (x.is_meta or x.is_nested or watched)


def is_unobserved(x: Tensor) -> bool:
    """Whether nothing needs to see the call as an op. Going round the dispatcher then halves its fixed cost."""
    watched = torch._C._len_torch_dispatch_stack() or torch._C._len_torch_function_stack() or torch.jit.is_tracing()
    # Tensors that autograd has wrapped, or whose values it only implies, have no memory to read.
    plain = type(x) in (Tensor, torch.nn.Parameter) and (x.is_cpu or x.is_cuda)
    plain = plain and torch._C._has_storage(x) and not x._is_zerotensor()
    return plain and not watched and x.layout == torch.strided and not torch._is_functional_tensor(x) and x.numel() > 0


def parse(
    p: Tensor, state: Tensor, site_word: int, shared: bool, strata: int, *spec: Any
) -> tuple[MaskSpec, Tensor, Draw]:
    """From an op's arguments back to those of `drop`."""
    return MaskSpec(*spec), p, Draw(state, site_word, shared, strata)


def describe(x: TensorType, spec: MaskSpec, p: float, site_word: int, shared: bool, strata: int) -> Drop:
    """Anyone can call an op, so its spec is checked."""
    check_choice("kind", spec.kind, KINDS)
    check_int("block_size", spec.block_size, 1)
    return Drop(x, Prologue(mask=Mask.of(spec, p, x.shape, 1, site_word, shared, strata)))


def _write(x: Tensor, out: Tensor, spec: MaskSpec, p: Tensor, draw: Draw) -> Tensor:
    if x.numel():
        spec.check_input(x)
        batch = spec.as_batch(x)
        cached(describe, TensorType.of(batch), spec, p.item(), *draw[1:])(batch, spec.as_batch(out), draw.state)
    return out


@torch.library.custom_op("structdrop::drop", mutates_args=(), schema=f"(Tensor x, {MASK_SCHEMA}) -> Tensor")
def _drop(x: Tensor, *arguments: Any) -> Tensor:
    return _write(x, torch.empty_like(x), *parse(*arguments))


@torch.library.custom_op("structdrop::drop_", mutates_args=("x",), schema=f"(Tensor(a!) x, {MASK_SCHEMA}) -> ()")
def _drop_(x: Tensor, *arguments: Any) -> None:
    _write(x, x, *parse(*arguments))


@_drop.register_fake
def _(x: Tensor, *arguments: Any) -> Tensor:
    return torch.empty_like(x)


class _Drop(torch.autograd.Function):
    """The op's derivatives. An op alone gets no forward mode and no torch.func, so those go through this class."""

    generate_vmap_rule = True

    @staticmethod
    def forward(*inputs: Any) -> Tensor:
        return _drop(*inputs)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple, output: Tensor) -> None:
        _, p, state, *ctx.fields = inputs
        ctx.backend = backends.forced()
        ctx.save_for_backward(p, state)
        ctx.save_for_forward(p, state)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple:
        return _Drop.jvp(ctx, *gradients), None, None, *[None] * len(ctx.fields)

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor) -> Tensor:
        with backends.as_in_forward(ctx.backend):
            return drop(tangents[0], *parse(*ctx.saved_tensors, *ctx.fields))


class _DropInPlace(_Drop):
    @staticmethod
    def forward(*inputs: Any) -> Tensor:
        _drop_(*inputs)
        return inputs[0]

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple, output: Tensor) -> None:
        _Drop.setup_context(ctx, inputs, output)
        ctx.mark_dirty(inputs[0])


class _DropDirectly(torch.autograd.Function):
    """`_Drop` without the op. With no `setup_context`, torch skips inspecting the signature at each call."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, *arguments: Any) -> Tensor:
        _Drop.setup_context(ctx, (x, *arguments), x)
        return _write(x, torch.empty_like(x), *parse(*arguments))

    backward = staticmethod(_Drop.backward)


_drop.register_autograd(_Drop.backward, setup_context=_Drop.setup_context)
_drop.register_vmap(loop_vmap(_drop))
