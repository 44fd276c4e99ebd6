"""The parts of the study import one another in one direction."""

import ast
import importlib.util
from pathlib import Path

from structdrop_fast import study

ORDER = ["_errors", "_presets", "storage", "data", "training", "report", "commands", "_cli"]


def test_a_part_imports_only_from_those_before_it():
    root, uses = Path(study.__file__).parent, set()
    for path in root.rglob("*.py"):
        place = path.relative_to(root).with_suffix("").parts
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom):
                package = ".".join([study.__name__, *place[:-1]])
                module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                names = (f"{module}.{alias.name}" for alias in node.names)
                uses |= {(place[0], name.split(".")[2]) for name in names if name.startswith(f"{study.__name__}.")}
    assert {part for use in uses for part in use} == set(ORDER)
    assert [(user, used) for user, used in uses if ORDER.index(used) > ORDER.index(user)] == []
