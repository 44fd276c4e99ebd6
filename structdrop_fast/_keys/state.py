"""The context-local state behind `sampling`: which layers sample, and with which keys."""

import contextvars
import dataclasses
from collections import Counter
from collections.abc import Callable

import torch
from torch import Tensor

from .._undo import Undo
from .key import Draw, Key, site_word
from .spec import MaskSpec


@dataclasses.dataclass(eq=False)
class Sampling:
    sites: dict[int, int]  # from a layer's id() to its site
    modules: dict[int, int]  # from every module's id() to its index in the model
    key: Key | None  # None draws every mask from torch's generator
    shared: bool
    outer: "Sampling | None"
    bookmark: Callable[["Sampling"], Callable[[Undo], object]]  # gives a function that opens the context as it is now
    functional: object = None  # its `FunctionalDropout`, unless that is off
    backward_pass: int = dataclasses.field(default_factory=torch._C._current_graph_task_id)  # that it was opened in
    calls: Counter[int] = dataclasses.field(default_factory=Counter)  # by site, in this pass
    stateless: bool = False  # for `MonteCarlo.export`, which puts other ops in the place of masks with an empty state

    def is_recomputing(self) -> bool:
        """Whether a backward pass runs the model again, without having opened the context anew."""
        return torch._C._current_graph_task_id() not in (-1, self.backward_pass)

    def draw(self, module: object, spec: MaskSpec, x: Tensor) -> Draw:
        """The draw for the next mask of a stochastic layer, or for another module's next functional dropout."""
        site = self.sites[id(module)] if id(module) in self.sites else len(self.sites) + self.modules[id(module)]
        key = None if self.key is None else dataclasses.replace(self.key, site=site, call=self.calls[site])
        if key is not None and self.stateless:
            self.calls[site] += 1
            return Draw.at(torch.empty(0, dtype=torch.int64, device=x.device), site_word(site, key.call), key)
        if key is not None and is_exporting():
            raise RuntimeError("a model cannot be exported under sampling(seed=...): one mask would be frozen into it")
        if key is not None and self.is_recomputing():
            raise RuntimeError("only the activation checkpointing of torch.utils.checkpoint can replay a seed's masks")
        self.calls[site] += 1
        return Draw.of(key, spec.rows(x), x.device)._replace(shared=self.shared)


current: contextvars.ContextVar[Sampling | None] = contextvars.ContextVar("structdrop_sampling", default=None)
open_contexts: list[Sampling] = []  # of all threads; unlike `current`, a compiler can read it


def sampling_of(layer: object) -> Sampling | None:
    """The innermost `sampling` context whose model holds `layer`."""
    if torch.compiler.is_dynamo_compiling():  # compiled code runs eagerly while a context is open
        if is_exporting() and open_contexts:
            raise RuntimeError("a model cannot be exported with strict=True under sampling(): it would not sample")
        return None
    state = current.get()
    if state is None and open_contexts and torch._C._current_graph_task_id() != -1:
        # Another library's checkpointing runs the layer again; on a GPU, in autograd's own thread.
        return next((state for state in open_contexts[::-1] if id(layer) in state.sites), None)
    while state is not None and id(layer) not in state.sites:
        state = state.outer
    return state


def holder_of(module: object) -> Sampling | None:
    """This thread's innermost `sampling` context whose model holds `module`, stochastic or not."""
    state = current.get()
    while state is not None and id(module) not in state.modules:
        state = state.outer
    return state


def is_exporting() -> bool:
    """Under torch 2.11, `torch.compiler.is_exporting()` is true in any compiled function."""
    return getattr(torch.compiler, "_is_exporting_flag", False)
