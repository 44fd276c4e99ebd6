"""Compares a new plan's sample 0 with the pass that it was recorded from: a net under what recording cannot see."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from ... import _tree
from ..._kernels.target import capturing
from ..._keys import Key
from ..._tree import Args, Inputs, Kwargs, Tree
from ..._undo import Undo
from ..._warn import is_out_of_memory
from ..plan import Plan
from .sandbox import Sandbox, copied, stop_caching_casts

_BOUND = 1e-4  # of the largest value
_HALVES = (torch.float16, torch.bfloat16)


def disagreement(chunk: Tree, plain: Tree, plan: Plan, inputs: Inputs, key: Key) -> str | None:
    """How the chunk's first sample differs from the plain pass by more than rounding, or None if it does not."""
    ours, theirs = [y[0] for y in _tree.leaves(chunk, Tensor)], _tree.leaves(plain, Tensor)
    if [(y.shape, y.dtype) for y in ours] != [(y.shape, y.dtype) for y in theirs]:
        return "its plan gives other shapes or dtypes than a plain pass"
    if any(y.is_meta or (y.is_cuda and capturing(y.device)) for y in ours):
        return None
    errors = list(map(_error, ours, theirs))
    if max(errors, default=0) <= _BOUND:
        return None
    types = [value.type for node in plan.trace.nodes for value in node.outputs]
    halves = {of.dtype for of in types}.intersection(_HALVES)
    if halves or any(of.device.type == "cuda" for of in types):  # where convolutions default to TF32
        # A plain pass rounds as coarsely, and fused kernels less often. So compare both with a more precise pass.
        eps = max(torch.finfo(dtype).eps for dtype in halves or [torch.float16])
        if max(errors) <= 2 * eps:
            return None
        exact = _precise_pass(plan, inputs, key, torch.float32 if halves else torch.float64)
        own = zip(map(_error, ours, exact or ()), map(_error, theirs, exact or ()), strict=True)
        if all(planned <= 4 * max(plain, eps) for planned, plain in own) and (exact or max(errors) <= eps**0.5):
            return None
    return (
        f"its plan gives another result than a plain pass, by {max(errors):.0e} of the largest value: "
        "it amplifies rounding, or computes out of PyTorch's sight"
    )


def _error(actual: Tensor, expected: Tensor) -> float:
    if not (expected.is_floating_point() or expected.is_complex()) or not expected.numel():
        return 0.0  # rounding can move an index by any amount
    expected = expected.as_subclass(Tensor)
    same = (actual == expected) | (actual.isnan() & expected.isnan())
    difference = (actual - expected).abs().masked_fill(same, 0).nan_to_num(torch.inf).max()
    return float(difference) / (float(expected.abs().nan_to_num(0, 0, 0).max()) or 1e-30)


def _precise_pass(plan: Plan, inputs: Inputs, key: Key, dtype: torch.dtype) -> list[Tensor] | None:
    """None if a hook would see it, if it would draw other numbers, or if it does not fit."""
    if any(part.call.has_effects for part in plan.opaque):
        return None
    sandbox, upcast = Sandbox(plan.info, key), _Upcast(dtype)
    try:
        with sandbox.entered(list(plan.trace.overwritten)), sandbox.sampling(), Undo() as undo:
            stop_caching_casts(undo)
            args, kwargs = _tree.tree_map(upcast.raised, copied(inputs))
            undo.push_mode(upcast)
            return _tree.leaves(plan.info.model(*args, **kwargs), Tensor)
    except Exception as error:
        if is_out_of_memory(error):
            return None
        raise


class _Upcast(TorchDispatchMode):
    """Computes every op in at least this floating-point type, whatever the model or autocast casts to."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self._dtype = dtype

    def raised(self, x: Tree) -> Tree:
        dtype = x.dtype if isinstance(x, Tensor) else x
        if isinstance(dtype, torch.dtype) and dtype.is_floating_point and dtype.itemsize < self._dtype.itemsize:
            return x.to(self._dtype) if isinstance(x, Tensor) else self._dtype
        return x

    def __torch_dispatch__(self, func: Any, types: object, args: Args = (), kwargs: Kwargs | None = None) -> Tree:
        args, kwargs = _tree.tree_map(self.raised, (args, kwargs or {}))
        return _tree.tree_map(self.raised, func(*args, **kwargs))
