"""The registered mask ops. A mask is linear in its input, so each derivative is the same op with the same key."""

import torch
from torch import Tensor
from torch._functorch.autograd_function import VmapInfo
from torch.autograd import forward_ad
from torch.autograd.function import FunctionCtx
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from .._ir.cores import TensorType
from .._kernels import select
from .._kernels.checks import MaskLaunch
from .._keys import Draw, Mask, MaskSpec, check_choice, check_int
from .._keys.spec import KINDS

# A mask as op arguments: the rate, then the fields of Draw and of MaskSpec.
MASK_SCHEMA = (
    "Tensor p, Tensor state, int site, bool shared, int strata, str kind, int dims, int block_size, bool exact_rate, "
    "bool count_kept, float eps, bool couple_channels, bool whole_batch, bool centred, bool rescale"
)


class Saved(FunctionCtx):
    """What autograd keeps of an op's call."""

    saved_tensors: tuple[Tensor, ...]
    needs_input_grad: tuple[bool, ...]
    fields: tuple  # of the mask, after its two tensors
    backend: str | None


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


def drop_attention(weights: Tensor, p: Tensor, draw: Draw) -> Tensor:
    """Mask attention weights of (N, *heads, queries, keys), whose draws do not depend on how many there are of either.

    The op sees (N, keys, queries, *heads): a word holds 32 keys, and a later query has later origins.
    """
    if weights.dim() == 2:
        return drop_attention(weights[None], p, draw)[0]
    return drop(weights.movedim((-1, -2), (1, 2)), MaskSpec("attention"), p, draw).movedim((1, 2), (-1, -2))


def transforms_active() -> bool:
    """Whether torch.func or forward-mode differentiation is at work."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def is_eager(x: object) -> bool:
    """Whether `x` holds values that Python may branch on: nothing is compiling, watching or transforming the call."""
    if torch.compiler.is_compiling() or type(x) is not Tensor or transforms_active():
        return False
    observed = torch.jit.is_tracing() or torch._C._len_torch_dispatch_stack() or get_proxy_mode() is not None
    return x.layout == torch.strided and not (x.is_meta or x.is_nested or observed)


def is_unobserved(x: Tensor) -> bool:
    """Whether nothing needs to see the call as an op. Going round the dispatcher then halves its fixed cost."""
    observed = torch._C._len_torch_dispatch_stack() or torch._C._len_torch_function_stack() or torch.jit.is_tracing()
    # Tensors that autograd has wrapped, or whose values it only implies, have no memory to read.
    plain = type(x) in (Tensor, torch.nn.Parameter) and (x.is_cpu or x.is_cuda)
    plain = plain and torch._C._has_storage(x) and not x._is_zerotensor()
    return plain and not observed and x.layout == torch.strided and not torch._is_functional_tensor(x) and x.numel() > 0


def parse(arguments: tuple) -> tuple[MaskSpec, Tensor, Draw]:
    """From an op's arguments, in the order of MASK_SCHEMA, back to those of `drop`."""
    return MaskSpec(*arguments[5:]), arguments[0], Draw(*arguments[1:5])


def mask_of(x: TensorType, spec: MaskSpec, p: float, fields: tuple[int, bool, int]) -> Mask:
    """`fields` are the draw's, after its state. Anyone can call an op, so its spec is checked."""
    check_choice("kind", spec.kind, (*KINDS, "attention"))
    check_int("block_size", spec.block_size, 1)
    return Mask.of(spec, p, x.shape, 1, *fields)


def _prepare(x: TensorType, spec: MaskSpec, p: float, fields: tuple[int, bool, int]) -> MaskLaunch:
    return select.bind_mask(x, mask_of(x, spec, p, fields))


def _write(x: Tensor, out: Tensor, spec: MaskSpec, p: Tensor, draw: Draw) -> Tensor:
    if x.numel():
        spec.check_input(x)
        batch = spec.as_batch(x)
        select.cached(_prepare, TensorType.of(batch), spec, p.item(), draw[1:])(batch, spec.as_batch(out), draw.state)
    return out


@torch.library.custom_op("structdrop::drop", mutates_args=(), schema=f"(Tensor x, {MASK_SCHEMA}) -> Tensor")
def _drop(x: Tensor, *arguments: object) -> Tensor:
    return _write(x, torch.empty_like(x), *parse(arguments))


@torch.library.custom_op("structdrop::drop_", mutates_args=("x",), schema=f"(Tensor(a!) x, {MASK_SCHEMA}) -> ()")
def _drop_(x: Tensor, *arguments: object) -> None:
    _write(x, x, *parse(arguments))


_drop.register_fake(lambda x, *arguments: torch.empty_like(x))


@_drop.register_vmap
def _(info: VmapInfo, dims: tuple[int | None, ...], *inputs: Tensor) -> tuple[Tensor, int]:
    """Runs the op on each slice. With randomness="different" the key is sliced too."""
    pairs = list(zip(inputs, dims, strict=True))
    slices = ([a.select(d, index) if isinstance(d, int) else a for a, d in pairs] for index in range(info.batch_size))
    return torch.stack([_drop(*each) for each in slices]), 0


class _Drop(torch.autograd.Function):
    """The op's derivatives. An op alone gets no forward mode and no torch.func, so those go through this class."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor, *arguments: object) -> Tensor:
        return _drop(x, *arguments)

    @staticmethod
    def setup_context(ctx: Saved, inputs: tuple, output: Tensor) -> None:
        ctx.fields, ctx.backend = inputs[3:], select.forced_backend()
        ctx.save_for_backward(*inputs[1:3])
        ctx.save_for_forward(*inputs[1:3])

    @staticmethod
    def backward(ctx: Saved, *gradients: Tensor) -> tuple:
        return _Drop.jvp(ctx, *gradients), None, None, *[None] * len(ctx.fields)

    @staticmethod
    def jvp(ctx: Saved, *tangents: Tensor) -> Tensor:
        with select.as_in_forward(ctx.backend):
            return drop(tangents[0], *parse(ctx.saved_tensors + ctx.fields))


class _DropInPlace(_Drop):
    @staticmethod
    def forward(x: Tensor, *arguments: object) -> Tensor:
        _drop_(x, *arguments)
        return x

    @staticmethod
    def setup_context(ctx: Saved, inputs: tuple, output: Tensor) -> None:
        _Drop.setup_context(ctx, inputs, output)
        ctx.mark_dirty(inputs[0])


class _DropDirectly(torch.autograd.Function):
    """`_Drop` without the op. With no `setup_context`, torch skips inspecting the signature at each call."""

    @staticmethod
    def forward(ctx: Saved, x: Tensor, *arguments: object) -> Tensor:
        _Drop.setup_context(ctx, (x, *arguments), x)
        return _write(x, torch.empty_like(x), *parse(arguments))

    backward = staticmethod(_Drop.backward)


_drop.register_autograd(_Drop.backward, setup_context=_Drop.setup_context)
