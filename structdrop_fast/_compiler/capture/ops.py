"""Turns what a pass does to tensors into nodes: ATen's ops, our masks, and the values that Python reads."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C import DisableTorchFunction, _DisableTorchDispatch
from torch._ops import OpOverload
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from ..._ir.cores import TensorType
from ..._keys import MaskSpec
from ..._keys.key import CALLS
from ..._tree import Args, Kwargs, Tree, leaves
from ..._undo import Undo
from .. import traits
from ..functions import OnCopies, recurrent, tensors_in
from ..graph import Guard, Lifetime, Site, Value
from ..traits import aten
from .calls import Calls
from .guards import is_plain
from .memory import Untrackable
from .sandbox import autocast_state

# Where the mask's arguments start.
_MASKS = {"structdrop::drop": 1, "structdrop::drop_": 1, **{f"structdrop::drop_conv{n}d": 7 for n in "123"}}
_CONVERSIONS = ["array", "bool", "int", "index", "float", "complex", "repr", "format"]
_READS = frozenset(["item", "tolist", "numpy", *[f"__{name}__" for name in _CONVERSIONS]])
_RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")
# These read sizes out of the memory of the tensors in these places, with no op.
_READ_SIZES = {"tensor_split": (1,), "_pad_packed_sequence": (1,), "ctc_loss": (2, 3)} | dict.fromkeys(_RECURRENT, (1,))
_ADDRESSES = ["data_ptr", "untyped_storage", "storage", "__dlpack__", "__reduce_ex__", "__deepcopy__", "apply_", "map_"]


def digest(x: Tensor) -> int:
    flat = torch.empty(x.numel(), dtype=x.dtype, device="cpu")
    flat.view(x.shape).copy_(x)
    return hash(flat.view(torch.uint8).numpy().tobytes())


def count_true(x: Tensor) -> int:
    return int(x.count_nonzero())


def _all_plain(items: Sequence[object]) -> bool:
    with DisableTorchFunction():
        return all(map(is_plain, tensors_in(items)))


class Ops(TorchDispatchMode):
    def __init__(self, calls: Calls) -> None:
        super().__init__()
        self._calls, self._memory = calls, calls.memory
        self._words: set[int] = set()
        self.guards = self.constants = 0
        self.uninitialised: list[tuple[Value, str]] = []

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # `sampling` holds torch.compile off already

    def __torch_dispatch__(self, func: Any, types: object, args: Args = (), kwargs: Kwargs | None = None) -> Tree:
        kwargs = kwargs or {}
        if func.namespace == "profiler":
            return func(*args, **kwargs)
        schema = traits.schema_of(func)
        # A composite op comes here under inference mode, which a model may enter itself, or with a nested tensor.
        if schema.composite and func.namespace == "aten" and _all_plain([*args, *kwargs.values()]):
            with Undo() as undo:
                undo.push_mode(self)
                return func.decompose(*args, **kwargs)
        args = (*args, *schema.defaults[len(args) :])
        with DisableTorchFunction():
            if torch._C._current_graph_task_id() != -1:
                self._calls.break_whole_graph("it computes gradients")
            if func.namespace not in traits.PURE_LIBRARIES:
                reason = f"the op {func.name()} is unknown"
            elif traits.draws_numbers(func, args, kwargs):
                reason, self._calls.trace.random = f"{func.overloadpacket.__name__} draws random numbers", True
            else:
                return self._record(func, args, kwargs)
            return self._calls.run("op", func, args, kwargs, lambda *a, **k: self._record(func, a, k), reason=reason)

    def _record(self, op: OpOverload, args: tuple[Tree, ...], kwargs: Kwargs) -> Tree:
        if op is aten.lift_fresh.default:
            self.constants += 1
            constant = Value.of(args[0].clone())
            self._calls.emit(op, (constant,), {}, [self._memory.define(args[0], self._calls.time)])
            return args[0]
        places = traits.written_by(op, args, kwargs)
        written = tensors_in([kwargs[at] if isinstance(at, str) else args[at] for at in places])
        *operands, keywords = self._values(args, kwargs)
        if not traits.trait_of(op).reads and type(operands[0]) is Value:
            like = operands[0].type
            unread = torch.empty((), dtype=like.dtype, device=like.device).expand(like.shape)
            operands[0] = Value(like, Lifetime(-1), unread)
        for x in written:
            self._calls.before_write(x)
        try:
            result = op(*args, **kwargs)
        except Exception:
            self._calls.break_graph("an op raises an error in it")  # which the model may catch
            raise
        if not _all_plain([*args, *kwargs.values(), result]):
            self._calls.break_graph(f"{op.overloadpacket.__name__} has a sparse, nested, quantised or wrapped tensor")
        try:
            self._add(op, tuple(operands), keywords, args, places, written, result)
        except Untrackable:
            self._calls.break_whole_graph("it rearranges or reinterprets memory that tensors share")
        return result

    def _add(self, op: OpOverload, operands: tuple[Tree, ...], keywords: Kwargs, args: tuple[Tree, ...],
             places: Sequence[int | str], written: list[Tensor], result: Tree) -> None:  # fmt: skip
        calls, memory, trait = self._calls, self._memory, traits.trait_of(op)
        results, written = ([x for x in tensors if is_plain(x)] for tensors in (tensors_in([result]), written))
        functional: Tree = traits.schema_of(op).functional
        if op.overloadpacket in (aten.as_strided, aten.as_strided_) and results:
            memory.reread(results[0])
            return
        if torch.Tag.inplace_view in op.tags:
            if functional is None:
                raise Untrackable
            op, written = functional, []
        fresh = [at for at, x in enumerate(results) if not any(x is other for other in written)]
        outputs = [Value(TensorType.of(x), memory.define(x, calls.time).life) for x in written]
        outputs += [memory.define(results[at], calls.time) for at in fresh]
        lives = tuple(value.life for value in outputs[: len(written)])

        if op._schema.name in _MASKS and self._is_ours(args[_MASKS[op._schema.name] + 2]):
            self._mask(op, operands, args, outputs[0], lives)
        elif written:
            alike = len({x.dtype for x in tensors_in(args) if x.dim()} | {written[0].dtype}) == 1
            direct = functional is not None and alike and written[0].is_floating_point() and written[0].dim() > 0
            calls.emit(functional if direct else OnCopies(op, places, fresh), operands, keywords, outputs, lives)
        elif outputs or result is None:
            calls.emit(op, operands, keywords, outputs)
        else:
            self.guard(op, operands, result, isinstance(result, (float, complex)))
        for x, value in zip(written, outputs, strict=False):
            memory.write(x, value, calls.time)

        if trait.uninitialised:
            self.uninitialised.append((outputs[0], calls.current.name))
        if trait.sized_by_values:
            for value in outputs:
                self.guard(Tensor.size, (value,), torch.Size(value.shape), False)
        if op.overloadpacket is aten.index:
            for value, index in zip(operands[1], args[1], strict=True):
                if index is not None and index.dtype in (torch.bool, torch.uint8):
                    self.guard(count_true, (value,), count_true(index), False)

    def _is_ours(self, word: int) -> bool:
        """Whether `sampling` has just drawn this mask. A function with a key of its own is an op like any other."""
        site, call = divmod(word, CALLS)
        ours = word not in self._words and self._calls.drawn(site) == call + 1
        self._words |= {word} if ours else set()
        return ours

    def _mask(self, op: OpOverload, operands: Tree, args: Tree, output: Value, lives: tuple[Lifetime, ...]) -> None:
        calls, at = self._calls, _MASKS[op._schema.name]
        p, _, word, _, _, *spec = args[at : at + 5 + len(MaskSpec._fields)]
        masked = output if at == 1 else Value(TensorType.of(args[0]), Lifetime(calls.time, dead=calls.time))
        calls.emit(Site(MaskSpec(*spec), p.item(), word), operands[:1], {}, [masked], lives)
        calls.trace.draws.append((calls.time, word // CALLS))
        if masked is not output:
            calls.emit(aten.convolution.default, (masked, *operands[1:6], False, [0, 0], operands[6]), {}, [output])

    def guard(self, read: Callable[..., object], operands: tuple[Tree, ...], found: object, continuous: bool) -> None:
        self.guards += 1
        self._calls.note_event()
        self._calls.emit(Guard(read, repr(found), continuous), operands, {}, [])

    def read(self, x: Tensor) -> None:
        """Python has taken the values of `x` without an op."""
        with DisableTorchFunction(), _DisableTorchDispatch():
            if is_plain(x):
                self.guard(digest, (self._calls.value_of(x),), digest(x), x.is_floating_point())
            else:
                self._calls.break_graph("Python reads a sparse, nested, quantised or wrapped tensor")

    def recurrent(
        self, function: Callable[..., Any], x: Tensor, states: Tree, weights: list[Tensor], *flags: Tree
    ) -> Tree:
        """One node for all the steps and layers. cuDNN's way to its weights could not be followed either."""
        *options, batch_first = flags
        states = [state.transpose(0, 1) for state in tensors_in([states])]
        args: Tree = (x if batch_first else x.transpose(0, 1), states, list(weights), function, *options)
        with DisableTorchFunction(), _DisableTorchDispatch():
            y, *last = results = recurrent(*args)
            operands = tuple(self._values(args, {})[:-1])
            self._calls.emit(recurrent, operands, {}, [self._memory.define(r, self._calls.time) for r in results])
        return y if batch_first else y.transpose(0, 1), *[state.transpose(0, 1) for state in last]

    def _values(self, args: Args, kwargs: Kwargs) -> list[Tree]:
        def convert(a: Tree) -> Tree:
            if isinstance(a, (list, tuple)):
                return [convert(item) for item in a]
            return self._calls.value_of(a) if isinstance(a, Tensor) else a

        return [*map(convert, args), {name: convert(a) for name, a in kwargs.items()}]


class Reads(TorchFunctionMode):
    """Sees what never becomes an op."""

    def __init__(self, calls: Calls, ops: Ops) -> None:
        super().__init__()
        self._calls, self._ops = calls, ops

    def __torch_function__(self, func: Any, types: object, args: Args = (), kwargs: Kwargs | None = None) -> Tree:
        calls, ops, name, kwargs = self._calls, self._ops, getattr(func, "__name__", ""), kwargs or {}
        if name == "__set__" and getattr(func.__self__, "__name__", "") == "data":
            with DisableTorchFunction(), _DisableTorchDispatch():
                calls.before_write(args[0])
        if name in _RECURRENT and _is_one_node(func, args):
            return ops.recurrent(func, *args)
        for x in tensors_in([[*args, *kwargs.values()][at] for at in _READ_SIZES.get(name, ())]):
            ops.read(x) if not x.is_floating_point() else None
        guards, constants = ops.guards, ops.constants
        result = func(*args, **kwargs)
        if name in _READS and ops.guards == guards:
            ops.read(args[0])
        elif name == "__get__" and func.__self__ is Tensor.grad:
            calls.break_graph("it reads a gradient")
        elif name in _ADDRESSES:
            calls.break_graph(f"it calls {name}, and so may reach memory without PyTorch")
        elif ops.constants != constants:  # a list became a tensor, as in torch.tensor([x.sum()]) or x[:, [i, j]]
            parts = [*args[1], *args[2:]] if "item__" in name and type(args[1]) is tuple else [*args, *kwargs.values()]
            for x in leaves([part for part in parts if isinstance(part, (list, tuple))], Tensor):
                ops.read(x)
        return result


def _is_one_node(func: Callable[..., Any], args: Tree) -> bool:
    """Whether this call of a recurrent function has a padded batch of plain tensors, no dropout and no casts."""
    padded = func is getattr(torch, func.__name__) and len(args) == 9 and isinstance(args[3], bool)
    plain = all(type(x) in (Tensor, torch.nn.Parameter) and is_plain(x) for x in tensors_in(args))
    return padded and plain and not (args[5] and args[6]) and not autocast_state()
