"""Samples as plain passes: the definition that a plan is checked against, and the path for a model that has none."""

import contextlib
import random
import threading
from typing import Any

import numpy
import torch
from torch import Tensor, nn

from .._keys import Key
from .._keys.key import site_word
from .._keys.state import current
from ..nn import sampling
from ..nn._modes import has_own_switch
from ..nn._structure import is_self_contained, structural_copy
from . import _tree

_original = threading.RLock()  # `sampling` sets a model's flags for a while


class PlainPasses:
    """Runs a copy of the model, with buffers of its own.

    Hooks and closures refer to the model's own modules, where a copy would miss them. A model that has any runs itself,
    unless it has been `traced`, which shows that they do not. So does one that overrides `train`.
    """

    def __init__(
        self, model: nn.Module, inputs: Any, key: Key, extra_layers: tuple[Any, ...] = (), traced: bool = False
    ) -> None:
        copies: dict[int, nn.Module] = {}
        self._copied = not any(map(has_own_switch, model.modules())) if traced else is_self_contained(model)
        self._model = structural_copy(model, copies, own_buffers=True) if self._copied else model
        self._extra_layers = [copies.get(id(layer), layer) for layer in extra_layers]
        self._inputs = inputs
        self._key = key
        self.site_words: set[int] = set()  # of the masks drawn so far

    def chunk(self, sample: int) -> Any:
        """The model's output for one sample, each tensor as (1, *shape)."""
        key = self._key
        # The model may overwrite its input.
        args, kwargs = _tree.tree_map(lambda x: x.clone() if isinstance(x, Tensor) else x, self._inputs)
        options: dict[str, Any] = {"first_example": key.first_example, "masks": key.masks}
        options |= {"stratified": key.stratified, "samples": key.samples}
        with (
            contextlib.nullcontext() if self._copied else _original,
            sampling(self._model, seed=key.seed, sample=sample, extra_layers=self._extra_layers, **options),
        ):
            output = self._model(*args, **kwargs)
            state = current.get()
            assert state is not None
            self.site_words.update(
                site_word(site, call) for site, calls in state.calls.items() for call in range(calls)
            )
        return _tree.tree_map(lambda y: y.unsqueeze(0) if isinstance(y, Tensor) else y, output)


def with_variety(inputs: Any) -> Any:
    """`inputs`, or a copy with noise on its constant tensors: on a warm-up of zeros, a wrong plan can look right."""
    tensors = _tree.leaves(inputs, Tensor)
    constant = [x.is_floating_point() and x.numel() > 1 and bool(x.amin() == x.amax()) for x in tensors]
    if not any(constant):
        return inputs
    generator = torch.Generator().manual_seed(0)
    noise = [
        torch.rand(x.shape, generator=generator, device="cpu").to(x) if c else None
        for x, c in zip(tensors, constant, strict=True)
    ]
    return _tree.replace(inputs, Tensor, [x if n is None else x + n for x, n in zip(tensors, noise, strict=True)])


def generator_states(inputs: Any) -> list[Any]:
    """The states of the generators that a model may draw from, for comparing."""
    states = [torch.get_rng_state()]
    states += [torch.cuda.get_rng_state(x.device) for x in _tree.leaves(inputs, Tensor) if x.is_cuda]
    return [random.getstate(), [numpy.asarray(part).tobytes() for part in (*numpy.random.get_state(), *states)]]


def disagreement(planned: Any, plain: Any) -> str | None:
    """How a planned output differs from the plain one by more than rounding, or None if it does not."""
    ours, theirs = _tree.leaves(planned, Tensor), _tree.leaves(plain, Tensor)
    if [(y.shape, y.dtype) for y in ours] != [(y.shape, y.dtype) for y in theirs]:
        return "its traced graph gives other shapes or dtypes than a plain pass"
    for a, b in zip(ours, theirs, strict=True):
        if not b.is_floating_point() or not b.numel():
            continue  # rounding can move an index by any amount
        coarse = b.element_size() == 2 or torch.is_autocast_enabled(b.device.type)
        tolerance = 1e-1 if coarse else 1e-2 if b.is_cuda else 1e-4  # CUDA convolutions default to TF32
        size = b.nan_to_num(0, 0, 0).abs().max().item()
        if not torch.allclose(a, b, rtol=0, atol=tolerance * size, equal_nan=True):
            error = (a - b).abs().nan_to_num(0).max().item() / (size or 1)
            return (
                f"its plan gives another result than a plain pass, by {error:.0e} of the largest value: "
                "the trace is wrong, or the model amplifies rounding"
            )
    return None
