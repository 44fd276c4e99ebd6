"""PyTorch's functions that draw random numbers, written around a function `drop(x, p)` that applies our mask."""

import math
import types
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from .._keys import MaskSpec
from .._tree import Tree

Drop = Callable[..., Tensor]  # of a tensor, a rate and, unless it drops elements, a MaskSpec

RANDOM = (
    *(torch.rand, torch.rand_like, Tensor.uniform_, torch.randn, torch.randn_like, Tensor.normal_),
    *(torch.bernoulli, Tensor.bernoulli, Tensor.bernoulli_),
)
_BITS = 24  # of a uniform number, as in torch's float32
_UNSCALED = MaskSpec("element", rescale=False)
_SELU_LIMIT = -1.7580993408473766


def scaled_dot_product_attention(
    drop: Drop, query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None, dropout_p: float = 0.0,
    is_causal: bool = False, scale: float | None = None, enable_gqa: bool = False,
) -> Tensor:  # fmt: skip
    """drop(softmax(query @ key.mT * scale + mask)) @ value. A query that may see no key gives 0."""
    MaskSpec("element").check_input(query)
    if enable_gqa:
        key, value = (x.repeat_interleave(query.shape[-3] // x.shape[-3], -3) for x in (key, value))
    if hasattr(attn_mask, "_materialize"):  # a CausalBias, which holds no values
        attn_mask = attn_mask._materialize(query.device)  # type: ignore[union-attr]
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.where(attn_mask, 0.0, -math.inf)
    if is_causal:
        causal = torch.full((query.shape[-2], key.shape[-2]), -math.inf, device=query.device).triu(1)
        attn_mask = causal if attn_mask is None else attn_mask + causal
    real = torch.promote_types(query.dtype, torch.float32)
    scores = (query.to(real) * (query.shape[-1] ** -0.5 if scale is None else scale)) @ key.to(real).mT
    weights = torch._safe_softmax(scores if attn_mask is None else scores + attn_mask, -1)
    return drop(weights.to(value.dtype), dropout_p) @ value


def multi_head_attention_forward(drop: Drop, *args: Tree, **kwargs: Tree) -> tuple[Tensor, Tensor | None]:
    """PyTorch's own code, around other dropout. With `need_weights` too, it masks (N, heads, queries, keys)."""
    original, heads = F.multi_head_attention_forward, args[4]
    names = vars(F) | {
        "has_torch_function": lambda _: False,
        "dropout": lambda weights, p: drop(weights.unflatten(0, (-1, heads)), p).flatten(0, 1),
        "scaled_dot_product_attention": lambda *given, **more: scaled_dot_product_attention(drop, *given, **more),
    }
    return types.FunctionType(original.__code__, names, argdefs=original.__defaults__)(*args, **kwargs)


def alpha_dropout(drop: Drop, x: Tensor, p: float, spec: MaskSpec, inplace: bool) -> Tensor:
    """Dropped values become SELU's lower limit. Then the mean and the variance of a standard normal are restored."""
    scale = 0.0 if p == 1 else ((1 - p) * (1 + p * _SELU_LIMIT**2)) ** -0.5
    y = (drop(x - _SELU_LIMIT, p, spec._replace(rescale=False)) + (1 - p) * _SELU_LIMIT) * scale
    return x.copy_(y) if inplace else y


def recurrent(drop: Drop, function: Callable[..., Sequence[Tensor]], x: Tensor, *args: Tree) -> tuple[Tensor, ...]:
    """`torch.lstm` or one of its kin, a layer at a time. Each later layer's input is masked as (N, steps, features)."""
    padded = isinstance(args[2], bool)  # a packed sequence comes with its batch sizes first, and has no `batch_first`
    sizes, (states, weights, bias, layers, p, _, both_ways, *batch_first) = (
        ((), args) if padded else (args[:1], args[1:])
    )
    count, last = len(weights) // layers, []
    for layer in range(layers):
        if layer:
            x = drop(x.transpose(0, 1), p).transpose(0, 1) if batch_first == [False] else drop(x, p)
        state = states.chunk(layers)[layer] if isinstance(states, Tensor) else [s.chunk(layers)[layer] for s in states]
        own = weights[layer * count : (layer + 1) * count]
        x, *state = function(x, *sizes, state, own, bias, 1, 0.0, torch.is_grad_enabled(), both_ways, *batch_first)
        last.append(state)
    return x, *map(torch.cat, zip(*last, strict=True))


def random(drop: Drop, function: Callable[..., Tensor], *args: Tree, **kwargs: Tree) -> Tensor:
    """One of `RANDOM`. Axis 0 of the result counts as the examples."""
    name = function.__name__
    kwargs.pop("generator", None)
    if "rand" in name:
        like = (torch.zeros_like if name.endswith("_like") else torch.zeros)(*args, **kwargs)
        return _normal(drop, like) if "randn" in name else _uniform(drop, like)
    like = args[0] if args else kwargs["input"]
    first = args[1] if args[1:] else next((kwargs[key] for key in ("from", "mean", "p") if key in kwargs), None)
    second: Tree = args[2] if args[2:] else kwargs.get("to", kwargs.get("std", 1.0))
    if name == "uniform_":
        return like.copy_((first or 0) + (second - (first or 0)) * _uniform(drop, like))
    if name == "normal_":
        return like.copy_((first or 0) + second * _normal(drop, like))
    keep = first if first is not None else 0.5 if name == "bernoulli_" else like
    ones = torch.ones(like.shape, dtype=torch.float32, device=like.device)
    kept = _uniform(drop, ones) < keep if isinstance(keep, Tensor) else drop(ones, 1 - keep, _UNSCALED)
    return like.copy_(kept) if name == "bernoulli_" else kept.to(like.dtype)


def _uniform(drop: Drop, like: Tensor) -> Tensor:
    """Numbers in [0, 1). Their binary digits are an element mask of (N, 24, ...) at p = 0.5."""
    rows, *rest = like.shape or (1,)
    digits = drop(torch.ones(rows, _BITS, *rest, dtype=torch.float32, device=like.device), 0.5, _UNSCALED)
    places = 0.5 ** torch.arange(1, _BITS + 1, dtype=torch.float32, device=like.device)
    numbers = (digits * places.view(-1, *[1] * len(rest))).sum(1).view(like.shape)
    return numbers.clamp(max=1 - torch.finfo(like.dtype).eps / 2).to(like.dtype)


def _normal(drop: Drop, like: Tensor) -> Tensor:
    uniform = _uniform(drop, torch.ones(like.shape, dtype=torch.float32, device=like.device))
    return (torch.erfinv(2 * uniform - (1 - 0.5**_BITS)) * math.sqrt(2)).to(like.dtype)
