"""Ramps dropout rates up during training."""

from typing import TypedDict

from torch import nn

from .._keys import check_int, check_probability
from ._checks import check_model
from ._masks import MaskLayer


class State(TypedDict):
    version: int
    steps: int
    done: int
    rates: list[float]


class DropoutScheduler:
    """Raises the rate of each of our layers evenly from 0 to the one it has now, over `steps` calls of `step`.

    A compiled model follows without recompiling. Other libraries' layers are left alone; `convert` them first.

    Making it sets the rates to 0, and `state_dict` and `load_state_dict` resume a ramp. A copy made during the ramp,
    such as an `AveragedModel` or a pickle, keeps the rates of that moment. `MonteCarlo` and `sampling` warn of such a
    copy, and of a ramp that has not started: set each layer's `p`, or call `add_dropout` again.
    """

    def __init__(self, model: nn.Module, steps: int) -> None:
        check_model(model)
        self._steps = check_int("steps", steps, 1)
        self._layers = [module for module in model.modules() if isinstance(module, MaskLayer)]
        self._rates = [layer.p for layer in self._layers]
        if not any(self._rates):
            raise ValueError("the model has no structdrop_fast layer with p > 0; call add_dropout or convert first")
        self._done = 0
        self._apply()

    def step(self) -> None:
        """Call this once after each optimiser step, or each epoch."""
        if self._done < self._steps:
            self._done += 1
            self._apply()

    def state_dict(self) -> State:
        rates = [min(1.0, rate * layer._gain) for layer, rate in zip(self._layers, self._rates, strict=True)]
        return {"version": 1, "steps": self._steps, "done": self._done, "rates": rates}

    def load_state_dict(self, state: State) -> None:
        if state.get("version") != 1:
            raise ValueError(f"the scheduler's state must have version 1, got {state.get('version')!r}")
        if len(state["rates"]) != len(self._layers):
            raise ValueError(
                f"the state is for {len(state['rates'])} dropout layers, the model has {len(self._layers)}"
            )
        steps, rates = check_int("steps", state["steps"], 1), [check_probability(p) for p in state["rates"]]
        rates = [min(1.0, rate / (layer._gain or 1)) for layer, rate in zip(self._layers, rates, strict=True)]
        self._steps, self._rates, self._done = steps, rates, check_int("done", state["done"], 0, steps)
        self._apply()

    def _apply(self) -> None:
        for layer, rate in zip(self._layers, self._rates, strict=True):
            layer.p = rate * (self._done / self._steps)
            layer._drops = rate > 0  # on from the start: compiled code would be rebuilt when it came on
            layer._ramping = layer.p < rate
