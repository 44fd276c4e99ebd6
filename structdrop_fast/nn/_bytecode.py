"""Tells from a function's bytecode whether one use of a training flag decides nothing but dropout.

Models write `dropout_p=self.p if self.training else 0.0`, so in eval mode the rate never reaches PyTorch. That flag may
read True. The flag in `if self.training: x = x + noise`, in the same function, may not.

The rest of the function is executed symbolically twice, with the flag true and with it false, taking `dropout(x, p)`
for `x`. The flag decides only dropout if both runs have the same effects: calls, stores and results.
"""

import bisect
import dataclasses
import dis
import functools
import itertools
import re
from collections.abc import Hashable, Iterator, Sequence
from types import CodeType
from typing import NamedTuple

# A term is a dotted name, a `_Constant`, the flag as a bool, or the hash of an operation and its operands.
Terms = frozenset[Hashable]  # a value has one term for each path that leads to it

_DROPOUT = re.compile(r"(feature_)?(alpha_)?dropout([123]d|_)?|native_dropout")
_ATTENTION = ("scaled_dot_product_attention", "multi_head_attention_forward")
_RATE = re.compile(r"(.*[._])?(dropout(_p|_prob|_rate)?|attn_p?drop)(\.p)?")
_PURE_CALLS = ("bool", "int", "float", "min", "max", "getattr")
_PURE = re.compile(r"LOAD_\w+|PUSH_NULL|BINARY_\w+|UNARY_\w+|BUILD_\w+|COMPARE_OP|IS_OP|CONTAINS_OP")
_IGNORED = re.compile("NOP|RESUME|EXTENDED_ARG|PRECALL|NOT_TAKEN|TO_BOOL|POP_BLOCK|MAKE_CELL|COPY_FREE_VARS")
_TEST = re.compile(r"\w*JUMP\w*_IF_(TRUE|FALSE|NONE|NOT_NONE)(_OR_POP)?")
_ROTATIONS = {"ROT_TWO": 2, "ROT_THREE": 3, "ROT_FOUR": 4}
_BLANK: Terms = frozenset()


class _Constant(NamedTuple):
    value: Hashable


_ZERO = _Constant(0)


class FlagUse(NamedTuple):
    only_dropout: bool
    hides_dropout: bool = False  # as in `if self.training: x = F.dropout(x + noise)`, where eval mode goes on with x
    handed_on: bool = False  # to a call or a variable, and never compared by `is`
    callees: frozenset[str] = frozenset()  # the names of the functions that get it


@functools.lru_cache(maxsize=4096)
def flag_use(code: CodeType, offset: int, layers: frozenset[str] = frozenset()) -> FlagUse:
    """For the instruction at `offset`, which reads or tests a flag. `layers` names the dropout layers of `self`."""
    program = _instructions(code)
    at = bisect.bisect_right([instruction.offset for instruction in program], offset) - 1
    while program[at].opname == "EXTENDED_ARG":
        at += 1
    stack = _Run(code, layers, 0, []).stacks.get(at, [])
    if program[at].opname.startswith(("CALL", "PRECALL")):
        at += program[at].opname == "PRECALL"
        if _callee(stack[-(program[at].arg or 0) - 2 :]) not in ("bool", "getattr"):  # native code tests the flag
            return FlagUse(False)
    on, off = (_Run(code, layers, at, stack, flag) for flag in (True, False))
    # `if self.training and self.p > 0:` leads to a second test, which has to decide only dropout too.
    later_tests = {later for later, _ in on.tests ^ off.tests}
    same = on.effects == off.effects and all(flag_use(code, later, layers).only_dropout for later in later_tests)
    handed_on = any(re.match("CALL|BUILD|STORE_FAST", name) for name in on.readers & off.readers)
    stores = [
        program[call + 1] for call in on.dropouts.keys() - off.dropouts if "STORE_FAST" in program[call + 1].opname
    ]
    hides = not same and any(_names(store)[0] in off.loaded for store in stores)
    return FlagUse(same, hides, handed_on and "IS_OP" not in off.readers, frozenset(off.callees))


@functools.lru_cache(maxsize=4096)
def drops_unannounced(code: CodeType) -> bool:
    """Whether `code` may call a dropout function, or attention's softmax, before it has read a training flag."""
    if any("softmax" in name or name in _ATTENTION for name in code.co_names):
        return True
    if any(map(_DROPOUT.fullmatch, code.co_names)):
        unpacks = any(instruction.opname == "CALL_FUNCTION_EX" for instruction in _instructions(code))
        if unpacks or not all(_Run(code, frozenset(), 0, []).dropouts.values()):
            return True
    return any(drops_unannounced(constant) for constant in code.co_consts if isinstance(constant, CodeType))


def tests_of_false(code: CodeType) -> Iterator[int]:
    """The offsets of `is False` and `is not False`."""
    return (b.offset for a, b in itertools.pairwise(_instructions(code)) if a.argval is False and b.opname == "IS_OP")


@functools.lru_cache(maxsize=256)
def _instructions(code: CodeType) -> list[dis.Instruction]:
    return list(dis.get_instructions(code))


@dataclasses.dataclass
class _State:
    stack: list[Terms]
    variables: dict[str, Terms]  # those that the run has set

    def load(self, name: str) -> Terms:
        return self.variables.get(name, frozenset([name]))

    def pop(self, count: int) -> list[Terms]:
        return [self.stack.pop() if self.stack else _BLANK for _ in range(count)][::-1]

    def joined(self, other: "_State") -> "_State":
        variables = {name: self.load(name) | other.load(name) for name in self.variables | other.variables}
        return _State([a | b for a, b in zip(self.stack, other.stack, strict=False)], variables)


class _Run:
    """Executes all paths from instruction `start`, which gives or tests `flag`. A path ends where it would loop."""

    def __init__(
        self, code: CodeType, layers: frozenset[str], start: int, stack: list[Terms], flag: bool | None = None
    ) -> None:
        self.effects: set[Hashable] = set()
        self.tests: set[tuple[int, Terms]] = set()  # the offset and condition of each jump that may go either way
        self.dropouts: dict[int, bool] = {}  # from the index of each call to whether it is given `self.training`
        self.loaded: set[str] = set()  # variables
        self.readers: set[str] = set()  # the instructions that take the flag itself
        self.callees: set[str] = set()
        self.stacks: dict[int, list[Terms]] = {}  # before each instruction
        self._program, self._layers, self._start = _instructions(code), layers, start
        self._code, self._keywords = code, tuple[str, ...]()
        self._pending = {self._program[start].offset: _State(list(stack), {})}  # by offset
        for at, instruction in enumerate(self._program[start:], start):
            if (state := self._pending.pop(instruction.offset, None)) is not None:
                self.stacks[at] = list(state.stack)
                self._step(at, state, flag if at == start else None)

    def _step(self, at: int, state: _State, flag: bool | None) -> None:
        instruction = self._program[at]
        name, jumps = instruction.opname, instruction.opcode in (*dis.hasjrel, *dis.hasjabs)
        if test := _TEST.fullmatch(name):
            (condition,) = state.pop(1)
            truth = _truth(condition) if flag is None and "NONE" not in name else flag
            if truth is None:
                self.tests.add((instruction.offset, condition))
            if truth is not (test[1] != "TRUE"):
                self._go(at, instruction.argval, _State(state.stack + [condition] * bool(test[2]), state.variables))
            if truth is (test[1] == "TRUE"):
                return
        elif jumps and name.startswith("JUMP"):
            return self._go(at, instruction.argval, state)
        else:
            if name == "FOR_ITER":
                stack = [*state.stack, _BLANK][: len(state.stack) + _effect(instruction, jump=True)]
                self._go(at, instruction.argval, _State(stack, state.variables))
            self._execute(instruction, state)
            if flag is not None:
                state.stack[-1:] = [frozenset([flag])]
        if not re.fullmatch("RETURN_(VALUE|CONST)|RAISE_VARARGS|RERAISE", name):
            self._go(at, self._program[at + 1].offset, state)

    def _go(self, at: int, target: int, state: _State) -> None:
        if target > self._program[at].offset:
            own = _State(list(state.stack), dict(state.variables))
            self._pending[target] = own.joined(self._pending[target]) if target in self._pending else own
            return
        # The end of a loop's body hands on the variables that are read outside the part that this run has seen.
        outside = [
            x for x in self._program[: self._start] + self._program[at:] if re.search("LOAD_(FAST|DEREF)", x.opname)
        ]
        live = {name for x in outside for name in _names(x)} & state.variables.keys()
        self.effects |= {(name, term) for name in live for term in state.variables[name] - {name}}

    def _execute(self, instruction: dis.Instruction, state: _State) -> None:
        name, argument, stack = instruction.opname, instruction.argval, state.stack
        if accesses := re.findall("(LOAD|STORE)_(?:FAST|DEREF)", name):
            for access, variable in zip(accesses, _names(instruction), strict=True):
                if access == "LOAD":
                    stack.append(state.load(variable))
                    self.loaded.add(variable)
                else:
                    (value,) = self._operands(instruction, state, 1)
                    is_rate = _RATE.fullmatch(variable) and all(isinstance(term, str | _Constant) for term in value)
                    state.variables[variable] = _BLANK if is_rate else value
                    if name == "STORE_DEREF":  # an inner function may read it
                        self.effects |= {(variable, term) for term in state.variables[variable]}
        elif name in ("LOAD_CONST", "LOAD_SMALL_INT"):
            stack.append(frozenset([_Constant(argument if isinstance(argument, Hashable) else repr(argument))]))
        elif name == "LOAD_GLOBAL":
            stack += [_BLANK, frozenset([argument])][-_effect(instruction) :]
        elif name in ("LOAD_ATTR", "LOAD_METHOD"):
            terms = [f"{x}.{argument}" if isinstance(x, str) else hash((x, argument)) for x in state.pop(1)[0]]
            stack += [frozenset(terms)] * (1 + _effect(instruction))
        elif name == "UNARY_NOT" and stack and (truth := _truth(stack[-1])) is not None:
            stack[-1] = frozenset([not truth])
        elif name in ("COPY", "DUP_TOP", "SWAP", *_ROTATIONS):
            items = state.pop(_ROTATIONS.get(name, argument or 1))
            moved = [items[-1], *items[1:-1], items[0]] if name == "SWAP" else [items[-1], *items[:-1]]
            stack += [*items, items[0]] if name in ("COPY", "DUP_TOP") else moved
        elif name == "KW_NAMES":
            self._keywords = self._code.co_consts[instruction.arg or 0]
        elif name == "POP_TOP":
            state.pop(1)
        elif re.fullmatch("CALL(_KW|_METHOD|_FUNCTION|_FUNCTION_KW)?", name):
            stack.append(self._call(instruction, state))
        elif not _IGNORED.fullmatch(name):
            change = _effect(instruction)
            operands = self._operands(
                instruction, state, 0 if change > 0 and _PURE.fullmatch(name) else max(1, 1 - change)
            )
            if name in ("BUILD_MAP", "BUILD_CONST_KEY_MAP"):  # also the keywords of a call with **kwargs
                keys = [_constant(key) for key in operands[::2]] if name == "BUILD_MAP" else _constant(operands[-1])
                place = slice(1, None, 2) if name == "BUILD_MAP" else slice(-1)
                operands[place] = map(_unless_rate, operands[place], keys)  # type: ignore[arg-type]
            pure = _PURE.fullmatch(name) and not (name == "BINARY_OP" and instruction.argrepr.endswith("="))
            result = self._result((name, repr(argument)), operands, bool(pure))
            stack += [frozenset([hash((result, n))]) for n in range(len(operands) + change)]

    def _call(self, instruction: dis.Instruction, state: _State) -> Terms:
        keywords, self._keywords, count = self._keywords, (), instruction.arg or 0
        if instruction.opname.endswith("_KW"):
            keywords = _constant(state.pop(1)[0]) or ()  # type: ignore[assignment]
        operands = self._operands(instruction, state, count + (1 if "FUNCTION" in instruction.opname else 2))
        path = _callee(operands)
        owner, _, callee = path.rpartition(".")
        given = dict(zip([*range(count - len(keywords)), *keywords], operands[len(operands) - count :], strict=True))
        self.callees |= {callee} if any(_truth(value) is not None for value in given.values()) else set()
        is_function = owner.partition(".")[0] not in self._code.co_varnames  # `self.dropout` may be anything
        if _DROPOUT.fullmatch(callee) if is_function else callee in self._layers:
            flagged = any(str(term).endswith(".training") for value in given.values() for term in value)
            self.dropouts[self._program.index(instruction)] = flagged
            return given.get(0, given.get("input", _BLANK))
        if callee == _ATTENTION[0]:
            given.pop(4, None)
        arguments = [frozenset([(key, x)]) for key, value in given.items() if (x := _unless_rate(value, key))]
        return frozenset([self._result(path, [*operands[: len(operands) - count], *arguments], path in _PURE_CALLS)])

    def _operands(self, instruction: dis.Instruction, state: _State, count: int) -> list[Terms]:
        operands = state.pop(count)
        if any(isinstance(term, bool) for value in operands for term in value):
            self.readers.add(instruction.opname)
        return operands

    def _result(self, operation: Hashable, operands: Sequence[Terms], pure: bool) -> int:
        term = hash(repr((operation, [sorted(map(repr, value)) for value in operands])))  # repr tells 1 from True
        self.effects |= set() if pure else {term}
        return term


def _effect(instruction: dis.Instruction, jump: bool = False) -> int:
    return dis.stack_effect(instruction.opcode, instruction.arg, jump=jump)


def _names(instruction: dis.Instruction) -> tuple[str, ...]:
    """From Python 3.13, one instruction may load or store two variables."""
    return instruction.argval if isinstance(instruction.argval, tuple) else (instruction.argval,)


def _truth(value: Terms) -> bool | None:
    return term if len(value) == 1 and isinstance(term := next(iter(value)), bool) else None


def _constant(value: Terms) -> Hashable:
    return next((term.value for term in value if isinstance(term, _Constant)), None)


def _callee(operands: Sequence[Terms]) -> str:
    """A call's first operand is the function, or a blank that stands for `self`, as the version of Python has it."""
    return next((term for value in operands[:2] if len(value) == 1 for term in value if isinstance(term, str)), "")


def _unless_rate(value: Terms, key: object) -> Terms:
    """Blanks a dropout rate, known by its keyword or as in `attend(q, k, v, self.dropout_p if training else 0.0)`."""
    named = all(term == _ZERO or (isinstance(term, str) and _RATE.fullmatch(term)) for term in value)
    return _BLANK if named or _RATE.fullmatch(str(key)) else value
