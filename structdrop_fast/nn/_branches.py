"""Tells from a function's source which of its tests of a training flag decide nothing but dropout.

Models write `dropout_p=self.p if self.training else 0.0`, so in eval mode the rate never reaches PyTorch. That test may
be answered as in training. `if self.training: x = x + noise`, in the same function, may not.
"""

import ast
import functools
import linecache
import re
from collections.abc import Iterable
from types import CodeType, FrameType
from typing import NamedTuple

# From a function's name to the places and keywords of its rate, then of its flag.
_ARGUMENTS: dict[str, tuple[int | str, ...]] = {
    **dict.fromkeys(["dropout", "dropout1d", "dropout2d", "dropout3d"], (1, "p", 2, "training")),
    "scaled_dot_product_attention": (4, "dropout_p"),
}
_RATE_NAME = re.compile(r"(attn_|attention_)?dropout(_p|_prob|_rate)?|attn_p?drop")
_PLAIN = (ast.Name, ast.Attribute, ast.Constant, ast.Load)

Rates = list[ast.expr]


class Line(NamedTuple):
    """What one line does with training flags."""

    passes: bool  # it hands one on as it is
    rates: Rates | None  # if it tests some, and only for dropout: the rates that they choose between


def line_of(frame: FrameType) -> Line | None:
    """None if there is no source."""
    linecache.lazycache(frame.f_code.co_filename, frame.f_globals)
    lines = _lines_around(frame.f_code, frame.f_code.co_filename)
    return None if lines is None else lines.get(frame.f_lineno, Line(True, None))


def has_rate(rates: Rates, frame: FrameType) -> bool:
    """Whether any may be above 0. No call is made to find that out."""

    def value(node: ast.expr) -> object:
        if isinstance(node, ast.Attribute):
            return getattr(value(node.value), node.attr, True)
        if isinstance(node, ast.Name):
            return frame.f_locals.get(node.id, frame.f_globals.get(node.id, True))
        return node.value if isinstance(node, ast.Constant) else True

    return any(not isinstance(rate, int | float | None) or rate for rate in map(value, rates))


@functools.lru_cache(maxsize=4096)
def _lines_around(code: CodeType, filename: str) -> dict[int, Line] | None:
    source = "".join(linecache.getlines(filename))
    return _lines_of(source) if source else None


@functools.lru_cache(maxsize=64)
def _lines_of(source: str) -> dict[int, Line] | None:
    try:
        return _Source(ast.parse(source)).lines()
    except SyntaxError:  # the file has been edited since it was imported
        return None


class _Source:
    def __init__(self, tree: ast.AST) -> None:
        self._parents = {child: node for node in ast.walk(tree) for child in ast.iter_child_nodes(node)}

    def lines(self) -> dict[int, Line]:
        reads: dict[int, list[ast.expr]] = {}
        for node in self._parents:
            if isinstance(node, ast.Attribute | ast.Name) and re.fullmatch("(is_)?train(ing)?", _name(node)):
                reads.setdefault(node.end_lineno or node.lineno, []).append(node)
        lines = {}
        for number, flags in reads.items():
            tests = [self._whole(flag) for flag in flags if self._whole(flag) is not flag or self._is_test(flag)]
            lines[number] = Line(len(tests) < len(flags), _joined(map(self._decided, tests)) if tests else None)
        return lines

    def _whole(self, node: ast.expr) -> ast.expr:
        """The expression that is worked out from this one."""
        parent = self._parents[node]
        casts = isinstance(parent, ast.Call) and _name(parent.func) in ("bool", "int", "float")
        works = isinstance(parent, ast.UnaryOp | ast.BoolOp | ast.BinOp | ast.Compare)
        return self._whole(parent) if isinstance(parent, ast.expr) and (casts or works) else node

    def _is_test(self, node: ast.expr) -> bool:
        return getattr(self._parents[node], "test", None) is node

    def _decided(self, test: ast.expr) -> Rates | None:
        """The rates, if `test` decides nothing else."""
        parent = self._parents[test]
        if not self._is_test(test):
            factors = (
                [x for x in (test.left, test.right) if "train" not in ast.unparse(x)]
                if isinstance(test, ast.BinOp)
                else []
            )
            return factors if self._feeds_dropout(test) else None
        if isinstance(parent, ast.IfExp):
            arms = [parent.body, parent.orelse]
            return arms if self._feeds_dropout(parent) else _joined(map(_dropped, arms)) or None
        if not isinstance(parent, ast.If):
            return None
        block = [*parent.body, *parent.orelse]
        if any(isinstance(statement, ast.Return) for statement in block):  # it also decides whether the rest runs
            outer = self._parents[parent]
            if not isinstance(outer, ast.FunctionDef):
                return None
            block += outer.body[outer.body.index(parent) + 1 :]
        return _joined(map(self._statement, block)) or None

    def _statement(self, node: ast.stmt) -> Rates | None:
        if isinstance(node, ast.Assign) and all(isinstance(target, ast.Name) for target in node.targets):
            return [node.value] if self._feeds_dropout(node.value) else _dropped(node.value)
        return _dropped(node.value) if isinstance(node, ast.Return | ast.Expr) and node.value else None

    def _feeds_dropout(self, node: ast.expr, followed: frozenset[str] = frozenset()) -> bool:
        """Whether this value serves only as dropout's rate or flag."""
        parent = self._parents[node]
        if isinstance(parent, ast.keyword):
            call = self._parents[parent]
            return bool(_RATE_NAME.fullmatch(parent.arg or "")) or parent.arg in _places(call)
        if isinstance(parent, ast.Call):
            return node in parent.args and parent.args.index(node) in _places(parent)
        if isinstance(parent, ast.Dict) and node in parent.values:
            return bool(_RATE_NAME.fullmatch(str(getattr(parent.keys[parent.values.index(node)], "value", ""))))
        if isinstance(parent, ast.IfExp) and node is not parent.test:
            return self._feeds_dropout(parent, followed)
        if not isinstance(parent, ast.Assign | ast.AnnAssign):
            return False
        target, *others = parent.targets if isinstance(parent, ast.Assign) else [parent.target]
        if others or not isinstance(target, ast.Name) or target.id in followed:
            return False
        scope: ast.AST = parent
        while not isinstance(scope, ast.FunctionDef | ast.Module):
            scope = self._parents[scope]
        uses = [x for x in ast.walk(scope) if isinstance(x, ast.Name) and x.id == target.id and type(x.ctx) is ast.Load]
        feeds = [self._feeds_dropout(use, followed | {target.id}) for use in uses]
        return bool(_RATE_NAME.fullmatch(target.id)) or (any(feeds) and all(feeds))


def _name(node: ast.expr) -> str:
    return node.attr if isinstance(node, ast.Attribute) else node.id if isinstance(node, ast.Name) else ""


def _places(call: ast.AST) -> tuple[int | str, ...]:
    """Where a call of one of PyTorch's functions has the rate and the flag. `self.dropout(x)` is a module's."""
    if not isinstance(call, ast.Call) or ast.unparse(call.func).startswith("self."):
        return ()
    return _ARGUMENTS.get(_name(call.func), ())


def _dropped(node: ast.expr) -> Rates | None:
    """The rate of a dropout that computes nothing else; no rates for a mere name; None for all other expressions."""
    if not isinstance(node, ast.Call) or not (places := _places(node)):
        return [] if isinstance(node, ast.Name) else None
    given: dict[object, ast.expr] = {**dict(enumerate(node.args)), **{word.arg: word.value for word in node.keywords}}
    if not all(isinstance(part, _PLAIN) for argument in given.values() for part in ast.walk(argument)):
        return None
    return [given.get(places[0]) or given.get(places[1]) or ast.Constant(0.5 if places[1] == "p" else 0.0)]


def _joined(parts: Iterable[Rates | None]) -> Rates | None:
    found = list(parts)
    return None if None in found else [rate for part in found for rate in part or ()]
