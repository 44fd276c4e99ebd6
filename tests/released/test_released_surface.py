"""A later release may add names, flags and optional arguments. It may not remove, reorder or change any."""

import pytest
import released_surface
import torch
from released_support import RELEASES, read_json

# Defaults that were changed on purpose, with the repr of each new one. CHANGELOG.md has the upgrade steps.
READ_FROM_THE_MODEL = {"class_axis": "None", "outputs": "None"}
NEW_DEFAULTS = {
    "MonteCarlo": READ_FROM_THE_MODEL | {"functional": "True"},
    "DeepEnsemble": READ_FROM_THE_MODEL,
    "tune": READ_FROM_THE_MODEL,
    "sampling": {"functional": "True"},
}


@pytest.fixture(params=RELEASES, ids=lambda release: release.name)
def stored(request):
    return read_json(request.param / "surface.json")


def accepts_every_call(new, old):
    """Whether a function with the parameters `new` reads each call as one with `old` did."""
    if old is None or new is None:
        return old is None
    new_places, old_places = ([p for p in each if p[1] in released_surface.POSITIONAL] for each in (new, old))
    if [p[0] for p in new_places[: len(old_places)]] != [p[0] for p in old_places]:
        return False
    if len(new_places) > len(old_places) and any(p[1] == "VAR_POSITIONAL" for p in old):
        return False
    left = {name if not kind.startswith("VAR") else kind: (kind, default) for name, kind, *default in new}
    for name, kind, *default in old:
        new_kind, new_default = left.pop(name if not kind.startswith("VAR") else kind, (None, None))
        if new_kind not in (kind, "POSITIONAL_OR_KEYWORD") or (default and new_default != default):
            return False
    return all(default or kind.startswith("VAR") for kind, default in left.values())


@pytest.mark.parametrize(
    ("function", "accepted"),
    [
        (lambda x, p=1, *, key=None: 0, True),
        (lambda x, p=1, more=0, *, other=0, key=None: 0, True),
        (lambda x=0, p=1, key=None, **more: 0, True),
        (lambda x, more=0, p=1, *, key=None: 0, False),
        (lambda y, p=1, *, key=None: 0, False),
        (lambda x, /, p=1, *, key=None: 0, False),
        (lambda x, *, p=1, key=None: 0, False),
        (lambda x, p=2, *, key=None: 0, False),
        (lambda x, p=1, *, key: 0, False),
        (lambda x, p=1, *, more, key=None: 0, False),
        (lambda x, p=1: 0, False),
        (None, False),
    ],
)
def test_the_rule_for_signatures(function, accepted):
    old = released_surface.parameters(lambda x, p=1, *, key=None: 0)
    assert accepts_every_call(released_surface.parameters(function), old) == accepted


def test_names_and_signatures(stored):
    today = released_surface.names()
    options = {f"{name}.{parameter[0]}": None for name, parameters in today.items() for parameter in parameters or ()}
    today = options | today  # an option that was also a class attribute is still an attribute of each instance
    assert not stored["names"].keys() - today.keys()
    for name, parameters in stored["names"].items():
        for parameter in parameters or ():
            if default := NEW_DEFAULTS.get(name.rpartition(".")[2], {}).get(parameter[0]):
                parameter[2] = default
    assert not {name: today[name] for name, old in stored["names"].items() if not accepts_every_call(today[name], old)}


def test_flags(stored):
    today = released_surface.flags()
    assert not stored["flags"].keys() - today.keys()
    for flag, old in stored["flags"].items():
        new = today[flag]
        default = None if flag.endswith(" --preset") else old["default"]  # it now depends on what --out holds
        assert (new["nargs"], new["default"]) == (old["nargs"], default), flag
        assert new["required"] <= old["required"], flag
        assert new["choices"] is None or set(old["choices"] or ["anything"]) <= set(new["choices"]), flag
    for flag in today.keys() - stored["flags"].keys():
        assert not today[flag]["required"] or f"{flag.rpartition(' ')[0]} --help" not in stored["flags"], flag


def test_op_schemas(stored):
    today = released_surface.ops()
    never_exported = {"structdrop::fused_drop", "structdrop::fused_drop_backward"}  # no layer or function called them
    for name in stored["ops"].keys() - never_exported:
        new, old = (torch._C.parse_schema(schemas[name]) for schemas in (today, stored["ops"]))
        assert new.is_backward_compatible_with(old), name
