"""What files of earlier releases need in order to open. `tests/released` holds such files.

Each function turns what a release stored into what today's code expects. A class calls it from `__setstate__` or from
its loader, so this module imports nothing from the package.
"""

import sys
from collections.abc import Callable, Mapping

import torch
from torch import nn


class Functions:
    """The first release's functions were bound methods of this class and the next two, which its pickles name."""

    _module = "structdrop_fast.reference"

    def __getattr__(self, name: str) -> Callable[..., torch.Tensor]:
        return getattr(sys.modules[self._module], name)


class Kernels(Functions):
    _module = "structdrop_fast.functional"


class SpatialFunctions:
    drop_channel = property(lambda self: getattr(self._functions, f"drop_channel{self._dims}d"))
    drop_block = property(lambda self: getattr(self._functions, f"drop_block{self._dims}d"))


sys.modules["structdrop_fast.reference._functions"] = sys.modules[__name__]


def mask_output_in_training(module: nn.Module, args: object, output: torch.Tensor) -> torch.Tensor:
    """One of the three hooks by which the first release attached dropout."""
    return module.get_submodule("output_dropout")(output) if module.training else output


def take_dropout_hooks(module: nn.Module, others: tuple[object, object]) -> list[tuple[nn.Module | None, bool, bool]]:
    """Remove that hook and the two `others`. For each, give `attach`'s arguments: layer, on_output, sample_at_test."""
    found = []
    for name, hooks in (("input_dropout", module._forward_pre_hooks), ("output_dropout", module._forward_hooks)):
        for key in [key for key in hooks if hooks[key] in (*others, mask_output_in_training)]:
            if not (on_output := name == "output_dropout"):
                del module._forward_pre_hooks_with_kwargs[key]
            found.append((module._modules[name], on_output, hooks.pop(key) is not mask_output_in_training))
    return found


def mark_fused_dropout(conv: nn.Module) -> None:
    """The first release did not record whether a `DropConv2d` came from `add_dropout`, so it is taken to have."""
    if (layer := conv._modules.get("dropout")) is not None and getattr(layer, "_added", False) is None:
        vars(layer)["_added"] = True
        vars(conv)["_slots"] = vars(conv).get("_slots", {}) | {"dropout": True}


def predictor_state(state: dict[str, object]) -> dict[str, object]:
    """The attributes of a pickled `MonteCarlo`. Options that it lacks get the values that they had in effect then."""
    options = {"class_axis": 1, "outputs": "logits", "temperature": 1.0, "functional": False, "augment": None}
    return options | {"precision": "exact", "_functional_version": 1} | state


def ensemble_state(state: dict[str, object]) -> dict[str, object]:
    """The same for a `DeepEnsemble`."""
    return {"class_axis": 1, "outputs": "logits", "temperature": 1.0} | state


def conformal_state(state: dict[str, object]) -> dict[str, object]:
    """A `Conformal`'s state or pickled attributes. Version 1, which pickles do not name, had one threshold."""
    return {"by": "all", "class_axis": 1} | state | ({"version": 2} if state.get("version") == 1 else {})


def score_rows(rows: torch.Tensor, bins: int) -> torch.Tensor:
    """Rows that a `Scores` kept. Those of version 1 have five columns and no image, so each is an image of its own."""
    if rows.shape[1] != 5:
        return rows
    index = torch.bucketize(rows[:, 0].contiguous(), torch.arange(1, bins, dtype=rows.dtype, device="cpu") / bins)
    return torch.column_stack([torch.ones_like(index), index, torch.ones_like(index), rows])


def is_functional(tuned: Mapping[str, object]) -> bool:
    """Whether a tuned file's temperature was fitted with functional dropout on. Files without the key had it off."""
    return bool(tuned.get("functional", False))


DEFAULT_PRESET = "quick"  # of the commands, for the runs that `is_split_by_row` finds


def is_split_by_row(settings: Mapping[str, object] | None) -> bool:
    """Whether a command's run, with these stored settings, began before splits kept groups and copies together."""
    return settings is not None and "split" not in settings
