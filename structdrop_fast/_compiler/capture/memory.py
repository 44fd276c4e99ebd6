"""Which value each tensor holds now. A write makes a new value, for every alias of what it overwrote."""

import dataclasses
import weakref
from collections.abc import Callable

from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from ..._ir.cores import TensorType
from ..._tree import Tree
from .. import functions
from ..graph import Lifetime, Value


class Untrackable(Exception):
    """Memory is shared in a way that a graph cannot follow."""


def _place(x: Tensor, of: TensorType) -> tuple[object, ...]:
    steps = [step if n > 1 else 0 for n, step in zip(of.shape, of.strides, strict=True)]
    return x.storage_offset(), of.shape, steps, of.dtype, x.is_conj(), x.is_neg()


@dataclasses.dataclass(eq=False)
class _Storage:
    reference: StorageWeakRef  # which also keeps its address from being used again
    life: Lifetime
    whole: Value  # the first tensor in it
    place: tuple[Tree, ...]  # of that tensor
    tensor: "weakref.ref[Tensor] | None" = None  # that tensor, if it is older than the pass
    several: bool = False  # other old tensors lie in it too
    unsure: bool = False  # whether its aliases are aliases in every sample
    views: dict[int, tuple[Tree, Value]] = dataclasses.field(default_factory=dict)


class Memory:
    """It keeps no tensor of the pass alive. `emit(op, args, result)` adds a node."""

    def __init__(self, known: dict[Tensor, Tensor], emit: Callable[[Tree, tuple[Tree, ...], Value], None]) -> None:
        self._known, self._emit = known, emit
        self._storages: dict[int, _Storage] = {}
        self._alive: list[_Storage] = []
        self._external: list[tuple[Value, weakref.ref[Tensor]]] = []  # old tensors that are not the model's

    def read(self, x: Tensor) -> Value:
        storage = self._storages.get(x.untyped_storage()._cdata)
        if storage is not None and x._cdata in storage.views:
            place, value = storage.views[x._cdata]
            if place == _place(x, TensorType.of(x)):
                return value
        if storage is None or (storage.tensor is not None and storage.life.written < 0 and x in self._known):
            return self._stored(x, storage)
        return self.reread(x)

    def reread(self, x: Tensor) -> Value:
        """The value of `x`, from that of all its memory."""
        storage, of = self._storages[x.untyped_storage()._cdata], TensorType.of(x)
        place, value = _place(x, of), storage.whole
        if place != storage.place or storage.unsure:
            value = Value(of, storage.life)
            self._emit(functions.window, (storage.whole, *self._within(storage, place, of)), value)
        storage.views[x._cdata] = place, value
        return value

    def define(self, x: Tensor, time: int) -> Value:
        """A new value for an op's result, be that new memory or a view."""
        of, memory = TensorType.of(x), x.untyped_storage()
        storage, place = self._storages.get(memory._cdata), _place(x, of)
        value = Value(of, Lifetime(time) if storage is None else storage.life)
        if storage is None:
            storage = self._storages[memory._cdata] = _Storage(StorageWeakRef(memory), value.life, value, place)
            self._alive.append(storage)
        storage.views[x._cdata] = place, value
        return value

    def write(self, x: Tensor, value: Value, time: int) -> None:
        """`x` now holds `value`."""
        storage = self._storages[x.untyped_storage()._cdata]
        place, whole = _place(x, value.type), value
        if storage.several:
            raise Untrackable
        if not storage.whole.numel:  # an empty `out=`, which the op has resized
            storage.place = place
        if place != storage.place or storage.unsure:
            whole = Value(storage.whole.type, storage.life)
            self._emit(functions.scatter, (storage.whole, value, *self._within(storage, place, value.type)), whole)
        storage.whole, storage.views, storage.life.written = whole, {x._cdata: (place, value)}, time

    def old_tensor(self, x: Tensor) -> Tensor | None:
        """The tensor from before the pass that `x` is a view of."""
        storage = self._storages[x.untyped_storage()._cdata]
        return None if storage.tensor is None else storage.tensor()

    def distrust_aliases(self, x: Tensor) -> None:
        """A call that may become opaque returns `x`. What rests on its being an alias then leaks out of that call."""
        storage = self._storages[x.untyped_storage()._cdata]
        whole, of = storage.whole, storage.whole.type
        storage.whole, storage.unsure = Value(of, storage.life), True
        self._emit(functions.window, (whole, of, of, 0), storage.whole)

    def note_deaths(self, time: int) -> None:
        for storage in self._alive:
            if storage.reference.expired():
                storage.life.dead = time
        self._alive = [storage for storage in self._alive if storage.life.dead > time]

    def resolve_external(self) -> list[Value]:
        """The values of old tensors that are not the model's. Those that have outlived the pass become constants."""
        for value, reference in self._external:
            value.stored = reference()
        return [value for value, _ in self._external]

    def clear(self) -> None:
        """`torch.utils.swap_tensors` refuses a tensor with a weak reference, so none may wait for the collector."""
        for table in (self._known, self._storages, self._alive, self._external):
            table.clear()

    def _stored(self, x: Tensor, storage: _Storage | None) -> Value:
        value = self.define(x, -1)
        value.stored = self._known.get(x)
        if value.stored is None:
            self._external.append((value, weakref.ref(x)))
        if storage is None:
            self._alive.pop().tensor = weakref.ref(x)
        else:
            storage.several = True
        return value

    @staticmethod
    def _within(storage: _Storage, place: tuple[Tree, ...], view: TensorType) -> tuple[TensorType, TensorType, int]:
        layout, offset = storage.whole.type, place[0] - storage.place[0]
        reach, size = (sum((n - 1) * step for n, step in zip(t.shape, t.strides, strict=True)) for t in (view, layout))
        if place[3:] != storage.place[3:] or (0 not in view.shape and not 0 <= offset <= size - reach):
            raise Untrackable
        return layout, view, offset
