"""PyTorch's two attention functions, with the dropout of their weights left to the caller."""

import math
import types
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from .._keys import MaskSpec
from .._tree import Tree

Drop = Callable[[Tensor, float], Tensor]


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
    real = torch.promote_types(query.dtype, torch.float32)
    scores = (query.to(real) * (query.shape[-1] ** -0.5 if scale is None else scale)) @ key.to(real).mT
    if is_causal:
        later = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).triu(1)
        scores = scores.masked_fill(later, -math.inf)
    if attn_mask is not None:
        scores = scores + (torch.where(attn_mask, 0.0, -math.inf) if attn_mask.dtype == torch.bool else attn_mask)
    return drop(torch._safe_softmax(scores, -1).to(value.dtype), dropout_p) @ value


def multi_head_attention_forward(drop: Drop, *args: Tree, **kwargs: Tree) -> tuple[Tensor, Tensor | None]:
    """PyTorch's own code, around other dropout. With `need_weights` too, it masks (N, heads, queries, keys)."""
    original, heads = F.multi_head_attention_forward, args[4]
    names = vars(F) | {
        "has_torch_function": lambda _: False,
        "dropout": lambda weights, p: drop(weights.unflatten(0, (-1, heads)), p).flatten(0, 1),
        "scaled_dot_product_attention": lambda *given, **more: scaled_dot_product_attention(drop, *given, **more),
    }
    return types.FunctionType(original.__code__, names, argdefs=original.__defaults__)(*args, **kwargs)
