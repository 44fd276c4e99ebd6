"""The public surface as plain values: names, signatures, flags and op schemas."""

import argparse
import dataclasses
import importlib
import inspect
import json
from unittest import mock

import torch
from released_support import structdrop

PACKAGE = "structdrop_fast"
MODULES = ("", ".functional", ".mc", ".metrics", ".models", ".nn", ".reference")
POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")


def surface():
    return {"names": names(), "flags": flags(), "ops": ops()}


def names():
    """Each public name and class member, with its parameters; None for what is not called."""
    found = {}
    for suffix in MODULES:
        module = importlib.import_module(PACKAGE + suffix)
        for name in module.__all__:
            value = getattr(module, name)
            found[f"sd{suffix}.{name}"] = parameters(value)
            if inspect.isclass(value) and suffix not in (".mc", ".nn"):  # their classes are the package's own
                found |= {f"sd{suffix}.{name}.{member}": signature for member, signature in members(value)}
    return found


def members(cls):
    ours = {name for base in cls.__mro__ if base.__module__.startswith(PACKAGE) for name in vars(base)}
    fields = {field.name for field in dataclasses.fields(cls)} if dataclasses.is_dataclass(cls) else set()
    for name in sorted((ours | fields) - {"extra_repr"}):
        if not name.startswith("_") or name == "__call__":
            yield name, parameters(getattr(cls, name, None))


def parameters(value):
    """Each as [name, kind], and then its default if it has one."""
    if not callable(value):
        return None
    return [
        [p.name, p.kind.name, *([] if p.default is p.empty else [repr(p.default)])]
        for p in inspect.signature(value).parameters.values()
    ]


def flags():
    """The arguments of each command. Positional ones are under their place, counted from 0."""
    with mock.patch.object(argparse.ArgumentParser, "parse_args", autospec=True, side_effect=SystemExit) as parse:
        structdrop()
    parser = parse.call_args.args[0]
    (commands,) = (action for action in parser._actions if action.nargs == argparse.PARSER)
    parsers = {"structdrop": parser} | {f"structdrop {name}": sub for name, sub in commands.choices.items()}
    found = {}
    for command, sub in parsers.items():
        positional = [action for action in sub._actions if not action.option_strings]
        for action in sub._actions:
            for flag in action.option_strings or [positional.index(action)]:
                choices = action.choices and list(action.choices)
                facts = {"nargs": action.nargs, "required": action.required, "default": action.default}
                found[f"{command} {flag}"] = facts | {"choices": choices}
    return json.loads(json.dumps(found, default=str))


def ops():
    importlib.import_module(PACKAGE)
    schemas = (schema for schema in torch._C._jit_get_all_schemas() if schema.name.startswith("structdrop::"))
    return dict(sorted((schema.name, str(schema)) for schema in schemas))
