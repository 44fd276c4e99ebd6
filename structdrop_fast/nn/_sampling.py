"""One Monte Carlo sample as one plain pass."""

import contextlib
import threading
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from .. import _ops
from .._keys import Key, check_probability
from .._keys.state import Sampling, current, sampling_of
from ._masks import MaskLayer
from ._sites import spec_of, stochastic_layers


@contextlib.contextmanager
def sampling(
    model: nn.Module, *, seed: int | None = None, sample: int = 0, first_example: int = 0, masks: str = "independent"
) -> Iterator[None]:
    """Within this context, `model` is in eval mode and its stochastic layers sample.

    With a seed, every call of `model` gives sample number `sample`, as `MonteCarlo(model, seed=seed).sample` does.
    Without one, every call draws new masks from torch's generator. The training flags are restored on exit.

    Args:
        model: the module that will be called.
        seed: from 0 to 2**64 - 1, or None.
        sample: the number of the sample.
        first_example: the number of the batch's first row.
        masks: "independent" gives each example its own masks, "shared" gives all the same ones.
    """
    check_model(model)
    key = Key(0 if seed is None else seed, sample=sample, first_example=first_example, masks=masks)
    layers = stochastic_layers(model)
    sites = {id(layer): site for site, layer in enumerate(layers)}
    state = Sampling(sites, None if seed is None else key, masks == "shared", current.get())

    def start_pass(*_: Any) -> None:
        if layers and sampling_of(layers[0]) is state:
            state.calls.clear()

    def mask_output(layer: Any, _: Any, output: Tensor) -> Tensor:
        """In eval mode another library's layer returns its input, so mask that."""
        spec = spec_of(layer)
        if spec is None or sampling_of(layer) is not state or layer.training or layer.p == 0:
            return output
        spec.check_input(output)
        rate = _ops.rate_tensor(check_probability(layer.p))
        return _ops.drop(output, spec, rate, state.draw(layer, spec, output), getattr(layer, "inplace", False))

    with contextlib.ExitStack() as stack:
        stack.enter_context(_eager)
        stack.callback(current.reset, current.set(state))
        stack.enter_context(model.register_forward_pre_hook(start_pass, prepend=True))
        for layer in layers:
            if not isinstance(layer, MaskLayer):
                stack.enter_context(layer.register_forward_hook(mask_output, prepend=True))
        for module in model.modules():
            if module.training:
                stack.callback(setattr, module, "training", True)
                module.training = False
        yield


def check_model(model: nn.Module) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, got {type(model).__name__}")
    if isinstance(model, torch.jit.ScriptModule):
        raise TypeError("model is a TorchScript module, whose layers cannot be sampled; pass the Python module")


def check_extra_layers(layers: Any) -> tuple[Any, ...]:
    found = (layers,) if isinstance(layers, nn.Module) or not isinstance(layers, Iterable) else tuple(layers)
    for layer in found:
        if not (isinstance(layer, nn.Module) or (isinstance(layer, type) and issubclass(layer, nn.Module))):
            raise TypeError(f"extra_layers must hold modules or module classes, got {layers!r}")
    return found


class _Eager:
    """Holds torch.compile off while any thread samples: compiled code would see neither the keys nor the hooks."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._users = 0
        self._stance = contextlib.ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._stance.enter_context(torch.compiler.set_stance("force_eager"))
            self._users += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._stance.close()


_eager = _Eager()
