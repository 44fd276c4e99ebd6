"""The parts of the package import one another in one direction, and no modules import each other."""

import ast
import graphlib
import importlib.util
from pathlib import Path

import pytest

import structdrop_fast

ROOT = Path(structdrop_fast.__file__).parent
ORDERS = {
    "": "_version _warn _files _cache _undo _tree _compat _keys _ir reference _kernels _ops functional nn _compiler "
    "metrics mc models study",
    "study.": "_errors _presets storage data training report commands _cli",
}


def imports():
    """From each module to those that it imports, in functions too. Names leave out the package's own."""
    paths = {
        ".".join(p.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): p for p in ROOT.rglob("*.py")
    }
    found = {name: set() for name in paths if name not in ("__init__", "__main__")}
    for name in found:
        package = ".".join([ROOT.name, *paths[name].relative_to(ROOT).parts[:-1]])
        for node in ast.walk(ast.parse(paths[name].read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom):
                module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                for alias in node.names if module.startswith(ROOT.name) else ():
                    whole = f"{module}.{alias.name}".removeprefix(f"{ROOT.name}.")
                    found[name].add(whole if whole in paths else whole.rpartition(".")[0])
    return found


@pytest.mark.parametrize("prefix", ORDERS)
def test_a_part_imports_only_from_those_before_it(prefix):
    pairs = [(user, used) for user, names in imports().items() for used in names]
    pairs = [pair for pair in pairs if all(name.startswith(prefix) for name in pair)]
    uses = {tuple(name.removeprefix(prefix).partition(".")[0] for name in pair) for pair in pairs}
    order = ORDERS[prefix].split()
    assert {part for use in uses for part in use} <= set(order)
    assert [(user, used) for user, used in uses if order.index(used) > order.index(user)] == []


def test_there_is_no_cycle():
    assert len(list(graphlib.TopologicalSorter(imports()).static_order())) > 100
