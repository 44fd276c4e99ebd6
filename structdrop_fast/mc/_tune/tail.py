"""Candidates share the modules before their first mask: stubs return what those gave in one plain pass."""

import contextlib
from collections import Counter
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor, nn

from ..._keys.state import current
from ..._tree import Inputs, Tree
from ...nn import sampling
from ...nn._structure import structural_copy
from .data import scores_of
from .places import ModuleCall, run


class Tail(nn.Module):
    """Returns the scores of `model`, given the outputs of the modules in `known`. It takes the model over."""

    def __init__(self, model: nn.Module, known: Iterable[str]) -> None:
        super().__init__()
        self.model = model
        self.stubs = {name: _Stub() for name in known}
        for name, stub in self.stubs.items():
            module = model.get_submodule(name)
            module.forward = stub.give  # type: ignore[method-assign]
            module._forward_hooks.clear()  # the outputs are past them

    def named_modules(self, *args: Tree, **kwargs: Tree) -> Iterator[tuple[str, nn.Module]]:  # type: ignore[override]
        """With this module last, the model's functional dropout has the sites that it has without it."""
        first, *others = super().named_modules(*args, **kwargs)
        return iter([*others, first])

    def forward(self, inputs: Inputs, outputs: dict[str, Tensor]) -> Tensor:
        for name, stub in self.stubs.items():
            stub.value = outputs[name]
        try:
            return scores_of(run(self.model, inputs))
        finally:
            for stub in self.stubs.values():
                stub.value = None


class _Stub:
    value: Tensor | None = None

    def give(self, *_: object, **__: object) -> Tensor:
        assert self.value is not None
        return self.value.clone()


def plain_pass(model: nn.Module, inputs: Inputs, names: Iterable[str]) -> tuple[Tree, dict[str, Tensor]]:
    """The model's output, and the outputs of those of the named modules that return a tensor."""
    outputs: dict[str, Tensor] = {}
    modules = {model.get_submodule(name): name for name in names}

    def keep(module: nn.Module, _: object, output: object) -> None:
        if isinstance(output, Tensor):
            outputs[modules[module]] = output.clone()

    with contextlib.ExitStack() as stack:
        for module in modules:
            stack.enter_context(module.register_forward_hook(keep))
        return run(model, inputs), outputs


def first_mask(model: nn.Module, calls: list[ModuleCall], inputs: Inputs, functional: bool) -> int | None:
    """The index of the first of `calls` that returns after a mask has been drawn; None if none is."""
    drawn: list[bool] = []
    with sampling(model, seed=0, functional=functional), contextlib.ExitStack() as stack:
        state = current.get()
        assert state is not None
        for name in {call.name for call in calls}:
            hook = model.get_submodule(name).register_forward_hook(lambda *_: drawn.append(bool(state.calls)))
            stack.enter_context(hook)
        run(model, inputs)
    return min(drawn.index(True), len(calls) - 1) if any(drawn) else None


def has_functional_dropout(model: nn.Module, inputs: Inputs) -> bool:
    with sampling(model, seed=0):
        state = current.get()
        assert state is not None
        run(model, inputs)
    return any(site >= len(state.sites) for site in state.calls)


def known_before(model: nn.Module, calls: list[ModuleCall], first: int, inputs: Inputs) -> list[str]:
    """The outermost modules that have returned before call `first`, if the model can do without running them.

    `inputs` is another example than `model` last saw, so that a module which leaves results in attributes shows.
    """
    counts = Counter(call.name for call in calls)
    later, host = {call.name for call in calls[first:]}, calls[first].name
    early = [call.name for call in calls[:first] if counts[call.name] == 1 and not _inside(call.name, [host])]
    early = [name for name in early if not any(_inside(other, [name]) for other in later)]
    stale = structural_copy(model)
    output, outputs = plain_pass(structural_copy(model), inputs, early)
    known = [name for name in outputs if not _inside(name, outputs)]
    with contextlib.suppress(Exception):  # whatever the model raises for want of a module's side effects
        if torch.equal(Tail(stale, known)(inputs, outputs), scores_of(output)):
            return known
    return []


def _inside(name: str, others: Iterable[str]) -> bool:
    return any(name.startswith(f"{other}.") or not other for other in others)
