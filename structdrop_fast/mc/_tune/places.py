"""Where dropout can go in a model, from its head back through its stages, and what sampling there costs."""

import contextlib
import fnmatch
import glob
from typing import NamedTuple

import numpy
import torch
from torch import nn

from ..._compiler.capture.sandbox import copied
from ..._tree import Inputs, Tree
from ...nn._residuals import CONVOLUTIONS, find_residuals
from .data import scores_of

_DEPTHS = 4  # places besides the head
_BLOCK_CELLS = 9  # on a smaller map a block is a channel


class ModuleCall(NamedTuple):
    name: str
    start: int  # the multiply-adds of the pass before this call
    end: int
    positions: int = 0  # in the input of a convolution or a linear layer; 0 for other modules


Place = dict[str, tuple[str, ...]]  # for each kind of dropout that differs from the others there, its `where`


def run(model: nn.Module, inputs: Inputs) -> Tree:
    """On copies of the inputs, which the model may overwrite."""
    args, kwargs = copied(inputs)
    return model(*args, **kwargs)


def calls_of(model: nn.Module, inputs: Inputs) -> list[ModuleCall]:
    """The module calls of one pass, in the order in which they return."""
    calls: list[ModuleCall] = []
    names, starts, work = {module: name for name, module in model.named_modules()}, list[int](), 0

    def leave(module: nn.Module, args: tuple, output: Tree) -> None:
        nonlocal work
        positions = 0
        if isinstance(module, (*CONVOLUTIONS, nn.Linear)) and args:
            ins, outs = (
                (module.in_features, module.out_features)
                if isinstance(module, nn.Linear)
                else (module.in_channels, module.out_channels)
            )
            positions = max(1, args[0].numel() // ins)
            work += module.weight.numel() * (positions if getattr(module, "transposed", 0) else output.numel() // outs)
        calls.append(ModuleCall(names[module], starts.pop(), work, positions))

    with contextlib.ExitStack() as stack:
        for module in names:
            if not isinstance(module, torch.jit.ScriptModule):
                stack.enter_context(module.register_forward_pre_hook(lambda *_: starts.append(work)))
                stack.enter_context(module.register_forward_hook(leave))
        run(model, inputs)
    return calls


def places_of(model: nn.Module, inputs: Inputs, calls: list[ModuleCall]) -> list[Place]:
    """The layer that makes the scores; then the last stage, and ever more of those before it. Never the stem."""
    layers = {call.name: call.positions for call in calls if call.positions and call.name}
    names = list(layers)
    while names and not _reaches_scores(model, names[-1], inputs):  # such as an auxiliary head
        names.pop()
    if not names:
        raise ValueError("tune finds no convolution or linear layer inside the model to put dropout before")
    *body, head = names
    stages = _stages(body)[1:]
    depths = sorted(set(numpy.geomspace(1, len(stages), _DEPTHS).round().astype(int).tolist())) if stages else []
    ends = [name for name, downsamples in find_residuals(model).branch_ends.items() if not downsamples]

    def place(groups: list[str]) -> Place:
        where = tuple(glob.escape(group) + ("" if group in layers else ".*") for group in groups)
        cells = max(layers[name] for pattern in where for name in _matches(list(layers), pattern))
        kinds = dict.fromkeys(["element", "channel", "block"][: 1 + (cells > 1) + (cells > _BLOCK_CELLS)], where)
        if residual := tuple(pattern for pattern in where if _matches(ends, pattern)):
            kinds["layer"] = residual
        return kinds

    return [place([head]), *(place(stages[-depth:]) for depth in depths)]


def _matches(names: list[str], pattern: str) -> list[str]:
    return [name for name in names if fnmatch.fnmatchcase(name, pattern)]


def _stages(layers: list[str], depth: int = 1, total: int = 0) -> list[str]:
    """The outermost modules that hold at most half of these layers each, in the order of their calls."""
    groups: dict[str, list[str]] = {}
    for name in layers:
        groups.setdefault(".".join(name.split(".")[:depth]), []).append(name)
    stages, total = [], total or len(layers)
    for stage, inside in groups.items():
        stages += [stage] if stage in inside or 2 * len(inside) <= total else _stages(inside, depth + 1, total)
    return stages


def _reaches_scores(model: nn.Module, name: str, inputs: Inputs) -> bool:
    with model.get_submodule(name).register_forward_hook(lambda _, __, output: output * torch.nan):
        return bool(scores_of(run(model, inputs)).isnan().any())
