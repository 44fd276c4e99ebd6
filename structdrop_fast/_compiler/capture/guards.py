"""All the Python state that a pass may read, flattened once, so that a later call compares it at C speed."""

import argparse
import collections
import contextvars
import copy
import dis
import enum
import functools
import gc
import random
import re
import sys
import types
import weakref
from collections.abc import Iterable
from itertools import chain, starmap
from operator import is_

import numpy
import numpy.random
import torch
from torch import Tensor, nn
from torch._C._dynamo.guards import dict_version

from ..._tree import Tree
from ..._undo import Undo

CONSTANTS = (int, float, complex, str, bytes, type(None), enum.Enum, torch.dtype, torch.device, torch.memory_format)
_LARGE = 1 << 16  # bytes
_HEAP_TYPE = 1 << 9  # the flag of a class that was written in Python
_END = (object(),)  # after the items of each container, so that one more or fewer shows
_CONTAINERS = (dict, list, set, collections.deque)
_GENERATORS = (random.Random, numpy.random.RandomState, numpy.random.Generator)
_MAKES_GENERATORS = frozenset(["default_rng", "RandomState", "Random", "SystemRandom", "urandom"])
_LIBRARIES = frozenset([*sys.stdlib_module_names, "torch", "numpy", "structdrop_fast"]) - {"test"}
_HOOKS = ("_forward_hooks", "_forward_pre_hooks")
# Lightning's `_current_fx_name` names the step that is running, which would lead to all of the trainer.
_BOOKKEEPING = frozenset([*vars(nn.Module()), "_current_fx_name"]) - {"_parameters", "_buffers", "_modules"}
_PLUMBING = ("structdrop_fast.", "torch.nn.utils.", "transformers.", "timm.models._features")
# What Python calls without naming it.
_SPECIAL = (
    "call getattr getattribute getitem missing get iter next len contains enter bool int index float lt le gt ge neg "
    "add radd sub rsub mul rmul truediv rtruediv matmul rmatmul pow rpow"
)
_IMPLIED = ["forward", "train", "eval", *[f"__{name}__" for name in _SPECIAL.split()]]

Attribute = tuple[type, int, str]  # the class and id() of an object, and a name


class ModelGuards:
    """Starts at the model, and follows attributes, containers, classes, closures and the globals that its code names.

    Classes, globals, trainers and data sets reach far, so there it follows only the names that occur in that code.
    """

    def __init__(self, model: nn.Module) -> None:
        self.names: set[str] = set()  # that the model's code may read
        self.tensors: list[Tensor] = []
        self.generators: list[object] = []  # Python's and NumPy's
        self.unseeded = False  # the code makes generators of its own
        self.held: list[tuple[Tree, nn.Module]] = []  # the modules' attributes, and containers among them
        self._seen: dict[object, object] = {}
        self._waiting: dict[str, list[tuple[Tree, str]]] = collections.defaultdict(list)
        self._dicts: list[dict[str, object]] = []
        self._views: list[tuple[Iterable[object], ...]] = []  # of the dicts that are guarded whole
        self._named_in: list[dict[str, object]] = []  # and of the others, each entry's dict and name
        self._named: list[str] = []
        self._sequences: list[Iterable[object]] = []
        self._modules: list[nn.Module] = []
        self._fields: tuple[list[object], list[str], list[None]] = [], [], []  # slots and cells, as getattr takes them
        self._variables: list[contextvars.ContextVar[object]] = []
        self._guard_items(nn.modules.module._global_forward_hooks)
        self._guard_items(nn.modules.module._global_forward_pre_hooks)
        self._arrays: dict[int, tuple[numpy.ndarray, bytes]] = {}  # by id(), with a copy of the values
        self._unread: dict[Attribute | None, list[numpy.ndarray]] = collections.defaultdict(list)
        self._first_reached: dict[int, Attribute | None] = {}  # by id(), the attribute that led to an object
        self._aliased: set[Attribute | None] = {None}  # what lies behind these can be reached without reading them
        self._pending: list[tuple[object, nn.Module | None, bool, Attribute | None]] = [(model, None, False, None)]
        self._name(_IMPLIED)
        while self._pending:
            self._visit(*self._pending.pop())
        reads_dicts = not self.names.isdisjoint(("__dict__", "vars"))
        for place, arrays in list(self._unread.items()):
            hidden = place is None or place in self._aliased or (reads_dicts and place[2] in self.names)
            if hidden or sum(array.nbytes for array in arrays) < _LARGE:
                self._guard_arrays(place)
        self._waiting.clear()
        self._dicts = list({id(entries): entries for entries in self._dicts}.values())
        self._mark()

    def _mark(self) -> None:
        self._versions = list(map(dict_version, self._dicts))
        self._entry_marks, self._other_marks = list(self._entries_now()), list(self._others_now())

    def holds(self) -> bool:
        """Whether every reference still leads to the same object."""
        try:
            # A dict's version is far cheaper to read than its entries, but also moves if a change is undone.
            versions = list(map(dict_version, self._dicts))
            if versions != self._versions and not _same(self._entries_now(), self._entry_marks):
                return False
            self._versions = versions
            return _same(self._others_now(), self._other_marks) and all(starmap(_has_bytes, self._arrays.values()))
        except (RuntimeError, ValueError):  # a container changes under us, or a cell has been emptied
            return False

    def renewed(self) -> "ModelGuards":
        """Guards on the same places, as they are now."""
        other = copy.copy(self)
        other._mark()
        return other

    def note_array_reads(self, undo: Undo) -> None:
        """Comparing a large NumPy array is slow, so it is guarded only once a recorded pass has read its attribute."""

        def get(name: str, holder: object) -> object:
            if name not in vars(holder):
                raise AttributeError(name)
            self._guard_arrays((type(holder), id(holder), name))
            return vars(holder)[name]

        def put(name: str, holder: object, value: object) -> None:
            holder.__dict__[name] = value

        for kind, name in {(place[0], place[2]) for place in self._unread if place}:
            undo.set_attribute(kind, name, property(functools.partial(get, name), functools.partial(put, name)))

    def _guard_arrays(self, place: Attribute | None) -> None:
        self._arrays |= {id(x): (x, x.tobytes()) for x in self._unread.get(place, ()) if id(x) not in self._arrays}
        self._unread.pop(place, None)

    def _entries_now(self) -> Iterable[object]:
        named = map(dict.get, self._named_in, self._named)
        return chain(chain.from_iterable(chain.from_iterable(self._views)), named, _END)

    def _others_now(self) -> Iterable[object]:
        fields, variables = map(getattr, *self._fields), [variable.get(None) for variable in self._variables]
        return chain(chain.from_iterable(self._sequences), map(type, self._modules), fields, variables, _END)

    def _visit(self, value: Tree, owner: nn.Module | None, by_name: bool, place: Attribute | None) -> None:
        self._seen[id(value)] = value
        if isinstance(value, Tensor):
            self.tensors.append(value)
            self._attributes(vars(value))
        elif isinstance(value, nn.Module):
            self._module(value)
        elif isinstance(value, _GENERATORS):
            self.generators.append(value)
        elif isinstance(value, types.FunctionType):
            self._function(value)
            self._attributes(vars(value))
        elif isinstance(value, contextvars.ContextVar):
            self._variables.append(value)
            self._follow([value.get(None)])
        elif isinstance(value, (weakref.ref, types.MappingProxyType)):
            self._follow([value()] if isinstance(value, weakref.ref) else gc.get_referents(value))
        elif isinstance(value, type):
            self._class(value)
        elif isinstance(value, types.ModuleType):
            if not _is_library(value.__name__):
                self._entries(vars(value))
        else:
            self._object(value, owner, by_name, place)

    def _follow(
        self,
        values: Iterable[object],
        owner: nn.Module | None = None,
        by_name: bool = True,
        place: Attribute | None = None,
    ) -> None:
        """Visit `values` later. They lie in containers of `owner`, and behind the attribute `place`."""
        for value in list(values):
            if isinstance(value, str):  # it may be a name for getattr
                self._name(value.split(".") if len(value) < 200 else ())
            elif isinstance(value, numpy.ndarray):
                self._unread[place] += [value] * (not isinstance(value, numpy.memmap))
            elif isinstance(value, CONSTANTS):
                continue
            elif id(value) not in self._seen:
                self._seen[id(value)], self._first_reached[id(value)] = value, place
                self._pending.append((value, owner, by_name, place))
            elif self._first_reached.get(id(value)) != place:
                self._aliased.add(self._first_reached.get(id(value)))

    def _follow_attributes(
        self, holder: object, names: Iterable[str], owner: nn.Module | None, place: Attribute | None
    ) -> None:
        kind, attributes = type(holder), vars(holder)
        for name in names:
            if not isinstance(value := attributes[name], (int, float, type(None))):
                # `note_array_reads` cannot add a property to a builtin class, or in the place of a class attribute.
                own = kind.__flags__ & _HEAP_TYPE and isinstance(name, str) and not hasattr(kind, name)
                self._follow([value], owner, False, (kind, id(holder), name) if own else place)

    def _module(self, module: nn.Module) -> None:
        attributes = vars(module)
        self._guard_items(attributes)
        self.held.append((attributes, module))
        for name in _HOOKS:  # a user's hook runs for each sample, so what it refers to does not matter
            self._follow(hook for hook in attributes[name].values() if not is_users(hook))
            self._guard_items(attributes[name])
            self.held.append((attributes[name], module))
        self._modules.append(module)
        self._follow([type(module)])
        self._follow_attributes(module, [name for name in attributes if name not in _BOOKKEEPING], module, None)
        self._slots(module)

    def _object(self, value: Tree, owner: nn.Module | None, by_name: bool, place: Attribute | None) -> None:
        kind = type(value)
        if isinstance(value, (*_CONTAINERS, tuple, frozenset)):
            if isinstance(value, _CONTAINERS):
                self._guard_items(value)
                self.held += [(value, owner)] if owner is not None else []
            self._follow(items_in(value), owner, by_name, place)
        for name in _PARTS.get(kind, ()):
            self._follow([getattr(value, name)], None, by_name)
        if kind.__module__.startswith("structdrop_fast") or kind in _PARTS:  # such as a predictor kept on its model
            return
        attributes = getattr(value, "__dict__", None)
        if isinstance(attributes, dict) and (by_name or _reaches_far(value)):
            self._attributes(attributes)
        elif isinstance(attributes, dict):
            self._guard_items(attributes)
            owner_of_attributes = owner if kind.__module__.startswith(_PLUMBING) else None
            self._follow_attributes(value, list(attributes), owner_of_attributes, place)
        self._follow([kind])
        self._slots(value)

    def _slots(self, value: Tree) -> None:
        for slot in _slots_of(type(value)):  # type: ignore[arg-type]
            self._field(value, slot)

    def _class(self, kind: type) -> None:
        self._follow(kind.__bases__)
        if not _is_library(kind.__module__) or (issubclass(kind, nn.Module) and kind is not nn.Module):
            self._guard_items(*gc.get_referents(vars(kind)))  # the dict behind the proxy
            self._entries(vars(kind))
        if not _is_library(kind.__module__) and not issubclass(kind, nn.Module) and "__init__" in self.names:
            self._follow([vars(kind).get("__init__")])

    def _function(self, function: types.FunctionType) -> None:
        cells = [cell for cell in function.__closure__ or () if cell != types.CellType()]  # those that are not empty
        for cell in cells:
            self._field(cell, "cell_contents")
        if _is_library(function.__globals__.get("__name__", "")):
            return
        self._follow([function.__defaults__, function.__kwdefaults__])
        names, scope = _names_in(function.__code__), function.__globals__
        self.unseeded |= not names.isdisjoint(_MAKES_GENERATORS)
        self._name(names)
        found = [self._entry(scope, name) for name in _globals_in(function.__code__) & scope.keys()]
        found += [cell.cell_contents for cell in cells]
        # Of a module that the function may import itself, only the settings: its code would reach too far.
        for imported in [name for name in names if name in sys.modules and not _is_library(name)]:
            entries = getattr(sys.modules[imported], "__dict__", {})
            for name in [name for name in names if isinstance(entries.get(name, entries), CONSTANTS)]:
                self._entry(entries, name)
        if any(value is random for value in found) or ("random" in names and any(value is numpy for value in found)):
            self._follow([random.random, numpy.random.rand])
        elif any(value is numpy.random for value in found):
            self._follow([numpy.random.rand])

    def _attributes(self, attributes: dict[str, object]) -> None:
        """Those that the code names, and whether the object gains one."""
        self._dicts.append(attributes)
        self._views.append((attributes, _END))
        self._entries(attributes)

    def _entries(self, attributes: Tree) -> None:
        """Guard those of the attributes that the code names, now or later."""
        for name in list(attributes):
            if name in self.names:
                self._entry(attributes, name)
            else:
                self._waiting[name].append((attributes, name))

    def _entry(self, attributes: Tree, name: str) -> object:
        value = attributes.get(name)
        if type(attributes) is dict and (id(attributes), name) not in self._seen:
            self._seen[id(attributes), name] = value
            self._dicts.append(attributes)
            self._named_in.append(attributes)
            self._named.append(name)
        self._follow([value])
        return value

    def _name(self, names: Iterable[str]) -> None:
        for name in names:
            if name not in self.names:
                self.names.add(name)
                for place in self._waiting.pop(name, ()):
                    self._entry(*place)

    def _guard_items(self, container: Iterable[object]) -> None:
        if isinstance(container, dict):
            self._dicts.append(container)
            self._views.append((dict.keys(container), items_in(container), _END))
        else:
            self._sequences += container, _END

    def _field(self, owner: object, name: str) -> None:
        for column, item in zip(self._fields, (owner, name, None), strict=True):
            column.append(item)  # type: ignore[attr-defined]
        self._follow([getattr(owner, name, None)], None, False)


def is_plain(x: Tensor) -> bool:
    """Whether `x` is values in memory of its own, which sparse, nested, quantised and wrapper tensors are not."""
    wrapper = type(x).__torch_dispatch__ is not Tensor.__torch_dispatch__
    return not (wrapper or x.layout != torch.strided or x.is_nested or x.is_quantized) and torch._C._has_storage(x)


def items_in(container: Tree) -> Iterable[object]:
    """A dict's own `values` is not asked, since that of a lazy mapping imports whatever it names."""
    if isinstance(container, collections.OrderedDict):
        return collections.OrderedDict.values(container)
    return dict.values(container) if isinstance(container, dict) else container


def _has_bytes(array: numpy.ndarray, values: bytes) -> bool:
    if array.flags.c_contiguous and array.dtype.kind in "biufc":
        return array.nbytes == len(values) and values.startswith(array.data)  # which compares without a copy
    return array.tobytes() == values


def _same(now: Iterable[object], marks: list[object]) -> bool:
    return all(map(is_, now, marks))


_PARTS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__func__", "__self__"),
    types.BuiltinMethodType: ("__self__",),
    functools.partial: ("func", "args", "keywords"),
    functools.cached_property: ("func",),
    type(functools.cache(id)): ("__wrapped__",),
    property: ("fget",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
}


def is_users(hook: object) -> bool:
    """Ours, and those by which libraries prune weights or collect features, are part of the model."""
    function = hook.func if isinstance(hook, functools.partial) else hook
    return not str(getattr(function, "__module__", "")).startswith(_PLUMBING)


def _is_library(module: object) -> bool:
    return str(module).partition(".")[0] in _LIBRARIES


def _reaches_far(value: object) -> bool:
    """Whether `value` belongs to the program around the model, and changes all the time."""
    if isinstance(value, (types.SimpleNamespace, argparse.Namespace, collections.UserDict)):
        return False
    around = (torch.utils.data.Dataset, torch.utils.data.DataLoader, torch.optim.Optimizer)
    return isinstance(value, around) or type(value).__name__.endswith("Trainer") or _is_library(type(value).__module__)


@functools.lru_cache(maxsize=1024)
def _slots_of(kind: type) -> list[str]:
    own = [vars(base) for base in kind.__mro__ if "__slots__" in vars(base) and not _is_library(base.__module__)]
    return [name for members in own for name, v in members.items() if isinstance(v, types.MemberDescriptorType)]


@functools.lru_cache(maxsize=4096)
def _names_in(code: types.CodeType) -> frozenset[str]:
    texts = [text for text in code.co_consts if isinstance(text, str) and re.fullmatch(r"[\w.]+", text)]
    inner = [_names_in(constant) for constant in code.co_consts if isinstance(constant, types.CodeType)]
    return frozenset(code.co_names).union(*[text.split(".") for text in texts], *inner)


@functools.lru_cache(maxsize=4096)
def _globals_in(code: types.CodeType) -> frozenset[str]:
    """Not the names of attributes: a script may have a large or growing `data` while its model reads `x.data`."""
    if len(code.co_names) > 127 or "globals" in code.co_names:  # or else each index is one byte
        return _names_in(code)
    steps = zip(code.co_code[::2], code.co_code[1::2], strict=True)  # far quicker than dis.get_instructions
    load, shift = dis.opmap["LOAD_GLOBAL"], sys.version_info >= (3, 11)
    inner = [_globals_in(constant) for constant in code.co_consts if isinstance(constant, types.CodeType)]
    return frozenset(code.co_names[index >> shift] for op, index in steps if op == load).union(*inner)


def state_of(generator: Tree) -> object:
    if isinstance(generator, random.Random):
        return generator.getstate()
    is_new = isinstance(generator, numpy.random.Generator)
    state = generator.bit_generator.state if is_new else generator.get_state(False)
    inner = [part.tobytes() if isinstance(part, numpy.ndarray) else part for part in state["state"].values()]
    return inner, state.get("has_gauss"), state.get("has_uint32")
