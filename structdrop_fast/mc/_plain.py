"""Samples as plain passes: the definition that a plan is checked against, and the path for a model that has none."""

import random
from typing import Any

import numpy
import torch
from torch import Tensor, nn

from .._keys import Key
from .._keys.state import current
from ..nn import sampling
from ..nn._structure import structural_copy
from . import _tree


class PlainPasses:
    def __init__(self, model: nn.Module, inputs: Any, key: Key, extra_layers: tuple[Any, ...] = ()) -> None:
        copies: dict[int, nn.Module] = {}
        self._model = structural_copy(model, copies)
        self._extra_layers = [copies.get(id(layer), layer) for layer in extra_layers]
        self._inputs = inputs
        self._key = key
        self.masked = False  # whether a stochastic layer has run

    def chunk(self, sample: int) -> Any:
        """The model's output for one sample, each tensor as (1, *shape)."""
        key = self._key
        # The model may overwrite its input.
        args, kwargs = _tree.tree_map(lambda x: x.clone() if isinstance(x, Tensor) else x, self._inputs)
        with sampling(
            self._model,
            seed=key.seed,
            sample=sample,
            first_example=key.first_example,
            masks=key.masks,
            extra_layers=self._extra_layers,
        ):
            output = self._model(*args, **kwargs)
            state = current.get()
            self.masked |= state is not None and bool(state.calls)
        return _tree.tree_map(lambda y: y.unsqueeze(0) if isinstance(y, Tensor) else y, output)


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
