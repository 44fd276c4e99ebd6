"""Sums over examples. Being sums, they do not depend on how the data is split among batches or ranks."""

from collections.abc import Iterable, Mapping
from typing import TypeAlias, TypedDict, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor

from .. import _compat
from ._inputs import no_examples

Sums: TypeAlias = dict[str, Tensor]
Sizes: TypeAlias = dict[str, int]
Part: TypeAlias = tuple[Sizes, Sums, list[Tensor]]  # what some examples add; the list holds rows to keep
_Self = TypeVar("_Self", bound="Accumulator")


class Options(TypedDict, total=False):
    task: str
    bins: int
    orders: int
    positive_class: int | None
    ignore_index: int | None
    keep_examples: bool


class State(TypedDict):
    format: str
    version: int
    options: Options
    sizes: Sizes
    sums: Sums
    rows: list[Tensor]


class Accumulator:
    """Named float64 sums, and optionally rows that are kept. A call that raises leaves them as they were."""

    _FORMAT: str
    _VERSION = 1

    def __init__(self, options: Options) -> None:
        self._options = options
        self._sizes: Sizes = {}  # the numbers of classes and members, once there are examples
        self._sums: Sums = {}
        self._rows: list[Tensor] = []

    @property
    def examples(self) -> int:
        """How many examples have been added, without those that were ignored."""
        return int(self._sums.get("examples", 0))

    def merge(self: _Self, other: _Self) -> _Self:
        """Add the examples of another accumulator with the same options. Returns this one."""
        if not isinstance(other, Accumulator) or other._FORMAT != self._FORMAT:
            raise TypeError(f"other must be a {type(self).__name__}, got {type(other).__name__}")
        self._check_options(other._options)
        self._add([(other._sizes, other._sums, other._rows)])
        return self

    def all_reduce(self: _Self, *, group: "dist.ProcessGroup | None" = None) -> _Self:
        """Merge the accumulators of all ranks, in place. Returns this one.

        Every rank calls it once, even one with no examples. Without a process group it changes nothing. The examples
        that a `DistributedSampler` repeats to even out the ranks count twice; `predict` repeats none.
        """
        if dist.is_available() and dist.is_initialized():
            states: list[object] = [None] * dist.get_world_size(group)
            dist.all_gather_object(states, self.state_dict(), group)
            self._replace(states)
        return self

    def state_dict(self) -> State:
        """A copy of the state, as tensors and plain values that `torch.load(weights_only=True)` reads."""
        return {
            "format": self._FORMAT,
            "version": self._VERSION,
            "options": self._options.copy(),
            "sizes": dict(self._sizes),
            "sums": {name: value.clone() for name, value in self._sums.items()},
            "rows": [torch.cat(self._rows)] if self._rows else [],
        }

    def load_state_dict(self: _Self, state: Mapping[str, object]) -> _Self:
        """Replace the state with one saved under the same options. Returns this accumulator."""
        self._replace([state])
        return self

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        self._rows = [_compat.score_rows(part, self._options["bins"]) for part in self._rows]

    def __repr__(self) -> str:
        options = ", ".join(f"{name}={value!r}" for name, value in self._options.items())
        return f"<{type(self).__name__}({options}) of {self.examples} examples>"

    def _replace(self, states: list[object]) -> None:
        parts = []
        for state in cast(list[State], states):
            if not isinstance(state, Mapping) or State.__required_keys__ - {*state} or state["format"] != self._FORMAT:
                raise ValueError(f"state must come from {type(self).__name__}.state_dict()")
            if state["version"] not in range(1, self._VERSION + 1):
                raise ValueError(f"the state has version {state['version']}; this release reads up to {self._VERSION}")
            self._check_options(state["options"])
            sums = {name: value.to("cpu", copy=True) for name, value in state["sums"].items()}
            rows = [_compat.score_rows(part.to("cpu", copy=True), self._options["bins"]) for part in state["rows"]]
            parts.append((dict(state["sizes"]), sums, rows))
        new = Accumulator({})
        new._add(parts)
        self._sizes, self._sums, self._rows = new._sizes, new._sums, new._rows

    def _check_options(self, theirs: Options) -> None:
        for name, value in self._options.items():
            if theirs.get(name) != value:
                raise ValueError(f"accumulators must agree on {name}, got {value!r} and {theirs.get(name)!r}")

    def _add(self, parts: Iterable[Part]) -> None:
        sizes, sums, rows = self._sizes, dict(self._sums), []
        for part_sizes, part_sums, part_rows in parts:
            sizes = sizes or part_sizes
            for name, size in part_sizes.items():
                if size != sizes[name]:
                    raise ValueError(f"predictions must have {sizes[name]} {name} as before, got {size}")
            for name, value in part_sums.items():
                sums[name] = sums.get(name, 0) + value  # never in place, so accumulators may share tensors
            rows += part_rows
        self._sizes, self._sums = sizes, sums
        self._rows += rows

    def _mean(self, name: str) -> Tensor:
        return self._sum(name) / self.examples

    def _sum(self, name: str) -> Tensor:
        if not self.examples:
            raise no_examples(self._options["ignore_index"])
        return self._sums[name]
