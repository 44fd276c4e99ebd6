"""Keeps `add_dropout`'s layers when a tool swaps their module for another, and notices when that was not possible."""

from torch import fx, jit, nn

from .._warn import warn
from ._attach import OUTPUT, attach, slots, upgrade
from ._masks import MaskLayer

_PLACES = "_added_dropout"  # on the model that `add_dropout` was given: the layers, by their names in it
_TRACED = (jit.ScriptModule, fx.GraphModule)
_NO_HOSTS = (nn.Sequential, nn.ModuleList, nn.ModuleDict, *_TRACED)


def record_places(model: nn.Module) -> None:
    for module in model.modules():
        vars(module).pop(_PLACES, None)
    if places := _places(model):
        vars(model)[_PLACES] = places


def lost_places(module: nn.Module) -> list[str]:
    """The names of the recorded layers that are gone. One that was moved, or copied in its place, is not."""
    if _PLACES not in vars(module):
        return []
    recorded, places = vars(module)[_PLACES], _places(module)
    present = set(places.values())
    gone = [name for name, layer in recorded.items() if layer._added and layer not in present]
    return [name for name in gone if not any(other.startswith(name[: name.rfind(".") + 1]) for other in places)]


def _places(model: nn.Module) -> dict[str, MaskLayer]:
    hosts = model.named_modules()
    layers = {f"{name}.{slot}".lstrip("."): host._modules.get(slot) for name, host in hosts for slot in slots(host)}
    return {name: layer for name, layer in layers.items() if isinstance(layer, MaskLayer)}


def _carry_over(parent: nn.Module, name: str, new: nn.Module | None) -> None:
    """torch calls this before `new` becomes a child of any module."""
    if name == "_orig_mod" and new is not None:  # torch.compile, which may overlook the hooks of an old pickle
        for module in new.modules():
            upgrade(module)
    children = vars(parent).get("_modules", {})
    old = children.get(name)
    if old is None or old is new:
        return
    if isinstance(old, MaskLayer) and name in slots(parent):  # the layer itself is replaced, so not by accident
        old._added = False
    upgrade(old)
    if new is None or new in children.values() or list(children.values()).count(old) > 1:
        return  # the module is removed, or the children are changing places
    if slots(old):
        _move(old, new)
    # Now, since a training pass checks nothing. A whole model may go, and TorchScript and torch.fx hide their layers.
    if _PLACES not in vars(old) and not isinstance(new, _TRACED) and _places(old) and not _places(new):
        warn(
            f"the dropout that add_dropout put in {name!r} is lost, since the {type(new).__name__} that replaces that "
            "module has none. Call add_dropout again, or remove_dropout to do without."
        )


def _move(old: nn.Module, new: nn.Module) -> None:
    # A wrapper or a copy of the old module brings the dropout with it.
    sides = {slot == OUTPUT for module in new.modules() for slot in slots(module)}
    for slot, sample_at_test in slots(old).items():
        host, on_output = new, slot == OUTPUT
        while isinstance(host, nn.Sequential) and len(host):  # it would call a new child as one of its layers
            host = host[-1 if on_output else 0]
        layer = old._modules.get(slot)
        if layer is not None and on_output not in sides and not isinstance(host, _NO_HOSTS):
            attach(host, layer, on_output, sample_at_test)


nn.modules.module.register_module_module_registration_hook(_carry_over)
