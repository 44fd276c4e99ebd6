"""Puts a mask layer on a module's input or output without wrapping the module, so its names and keys stay.

The layer becomes a child of the module, whose class becomes a subclass that calls it. torch.compile guards on a
module's class, and not on its hooks. Hooks serve only an instance with a `forward` of its own, which hides the class's.
"""

import functools
import sys
from collections.abc import Callable
from typing import NoReturn

from torch import Tensor, nn
from torch.nn.utils import parametrize

from .. import _compat
from .._compat import mask_output_in_training  # noqa: F401  pickles name it here
from .._tree import Kwargs, Tree
from ._composite import DropConv, DropConv1d, DropConv2d, DropConv3d
from ._masks import MaskLayer, fx_leaf, is_fx_leaf

INPUT, OUTPUT, FUSED = "input_dropout", "output_dropout", "dropout"  # the last is a DropConv's own

Args = tuple[Tree, ...]


def slots(module: nn.Module) -> dict[str, bool]:
    """From the name of each child that `attach` gave `module` to whether it samples at test time too."""
    found = vars(module).get("_slots")  # a tool may have copied it to a module of a class that calls no layer
    return found if found and (is_masked(type(module)) or isinstance(module, DropConv)) else {}


def is_masked(cls: type) -> bool:
    return hasattr(cls, "_unmasked")


def attach(module: nn.Module, layer: nn.Module | None, on_output: bool, sample_at_test: bool = True) -> None:
    """Mask the module's input or output, in place of any layer attached there before."""
    base, name, state = base_class(module), OUTPUT if on_output else INPUT, vars(module)
    attributes = {*state, *module._modules}
    plain = base is nn.Conv2d and attributes.isdisjoint(("forward", "parametrizations", INPUT))
    if not on_output and isinstance(layer, MaskLayer | None) and (plain or isinstance(module, DropConv)):
        name, base = FUSED, DropConv2d if plain else base
        if not plain and FUSED not in slots(module):
            state["_own_dropout"] = module.dropout
    if isinstance(layer, MaskLayer):
        layer._added = True
    state.pop(name, None)
    module._modules[name] = layer
    state["_slots"] = slots(module) | {name: sample_at_test}
    _set_class(module, base, masked=name != FUSED or is_masked(type(module)))


def detach(module: nn.Module) -> None:
    """Undo every `attach` to `module`."""
    base, state = base_class(module), vars(module)
    for name in slots(module):
        if isinstance(layer := module._modules.get(name), MaskLayer):
            layer._added = False
        if name == FUSED and "_own_dropout" in state:
            own = state.pop("_own_dropout")
            module._modules[name] = None if own is None else own.train(module.training)
        else:
            module._modules.pop(name, None)
            base = nn.Conv2d if name == FUSED else base
    if slots(module):
        del state["_slots"]
        _set_class(module, base, masked=False)


def unmask(module: nn.Module) -> dict[str, bool]:
    """Stop `module` from calling the layers on its input and output, which stay its children. Returns its `slots`."""
    found = slots(module)
    _set_class(module, base_class(module), masked=False)
    return found


def base_class(module: nn.Module) -> type[nn.Module]:
    """The module's class, apart from what `attach` and parametrizations derive from it."""
    cls = parametrize.type_before_parametrizations(module)
    return vars(cls).get("_unmasked", cls)


def _set_class(module: nn.Module, base: type[nn.Module], masked: bool) -> None:
    old = parametrize.type_before_parametrizations(module)
    new = _masked_class(base) if masked and not is_masked(base) else base  # type: ignore[arg-type]
    _set_hooks(module, masked and "forward" in vars(module))
    if new is old:
        return
    if old is not type(module):  # the parametrized class has to stay outermost, and copies of the module share it
        new = type(f"Parametrized{new.__name__}", (new,), dict(vars(type(module))))
    module.__class__ = new


def _set_hooks(module: nn.Module, hooked: bool) -> None:
    """Whether hooks call the layers, in place of the class. An instance's `forward` may call the class's, or not."""
    if vars(module).pop("_hooked", False):
        for hooks in (module._forward_pre_hooks, module._forward_hooks):
            for key in [key for key in hooks if hooks[key] in (_before, _after)]:
                del hooks[key]
                module._forward_pre_hooks_with_kwargs.pop(key, None)
    if hooked:
        vars(module)["_hooked"] = True
        module.register_forward_pre_hook(_before, with_kwargs=True)
        module.register_forward_hook(_after, prepend=True)


def _before(module: nn.Module, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
    """Pickles name this function and the next."""
    return mask_input(module, args, kwargs) if INPUT in getattr(module, "_slots", ()) else (args, kwargs)


def _after(module: nn.Module, args: Args, output: Tree) -> Tree:
    found = getattr(module, "_slots", {})
    return mask_output(module, args, output) if OUTPUT in found and (module.training or found[OUTPUT]) else output


@functools.cache
def _masked_class(base: type[nn.Module]) -> type[nn.Module]:
    """It keeps the name of `base`, by which torch.fx and weight initialisers know a layer."""
    is_ours = base.forward in (MaskLayer.forward, DropConv.forward)

    @functools.wraps(base.forward)
    def forward(self: nn.Module, *args: Tree, **kwargs: Tree) -> Tree:
        if getattr(self, "_hooked", False):
            return base.forward(self, *args, **kwargs)
        if is_ours and args and is_fx_leaf(self, args[0], forward):
            return fx_leaf(self, args[0])
        args, kwargs = _before(self, args, kwargs)
        return _after(self, args, base.forward(self, *args, **kwargs))

    def set_attribute(self: nn.Module, name: str, value: Tensor | nn.Module) -> None:
        base.__setattr__(self, name, value)
        if name == "forward":
            _set_hooks(self, True)

    def reduce(self: nn.Module, protocol: int) -> tuple[object, ...]:
        return _new_masked, (base,), self.__getstate__()

    members: dict[str, object] = {"__module__": base.__module__, "__qualname__": base.__qualname__}
    members |= {"_unmasked": base, "_slots": {}, "_hooked": False}
    members |= {"forward": forward, "__setattr__": set_attribute, "__reduce_ex__": reduce}
    if initialised := getattr(base, "cls_to_become", None):  # a lazy module
        members["cls_to_become"] = _masked_class(initialised)
    masked = type(base.__name__, (base,), members)
    _refuse_fusing(base, masked)
    return masked


def _new_masked(base: type[nn.Module]) -> nn.Module:
    """Pickles name this function."""
    return object.__new__(_masked_class(base))  # type: ignore[arg-type]


def _refuse_fusing(base: type[nn.Module], derived: type[nn.Module]) -> None:
    """`fuse_modules` looks exact classes up in a table of the deprecated torch.ao, and would only find no entry."""

    def refuse(*_: object) -> NoReturn:
        raise TypeError(
            "fuse_modules cannot fuse a module that holds dropout. Call structdrop_fast.remove_dropout(model) first, "
            "and replace any DropConv1d, 2d or 3d of the model's own with torch's convolution"
        )

    mappings = sys.modules.get("torch.ao.quantization.fuser_method_mappings")
    table: dict[tuple[type, ...], Callable[..., object]] = getattr(mappings, "_DEFAULT_OP_LIST_TO_FUSER_METHOD", {})
    table |= {tuple(derived if cls is base else cls for cls in row): refuse for row in table if base in row}


_refuse_fusing(nn.Conv1d, DropConv1d)
_refuse_fusing(nn.Conv2d, DropConv2d)
_refuse_fusing(nn.Conv3d, DropConv3d)


def mask_input(module: nn.Module, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
    """Pickles name this function and the next."""
    layer = getattr(module, INPUT)
    if args:
        return (layer(args[0]), *args[1:]), kwargs
    name = "input" if "input" in kwargs else next(iter(kwargs))
    return args, {**kwargs, name: layer(kwargs[name])}


def mask_output(module: nn.Module, args: Args, output: Tensor) -> Tensor:
    return getattr(module, OUTPUT)(output)


def upgrade(module: nn.Module) -> None:
    """Attach in today's way what a pickle of an earlier release holds."""
    if not module._modules.keys().isdisjoint((INPUT, OUTPUT, FUSED)):
        if base_class(module) is DropConv2d:
            _compat.mark_fused_dropout(module)
        for layer, on_output, sample_at_test in _compat.take_dropout_hooks(module, (mask_input, mask_output)):
            attach(module, layer, on_output, sample_at_test)
