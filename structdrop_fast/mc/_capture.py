"""Captures a model's forward pass as a torch.fx graph in which each mask is one node."""

import operator
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.overrides import TorchFunctionMode

from .._keys import MaskSpec, check_probability
from .._keys.key import site_word
from ..nn import DropConv2d, _attach
from ..nn._masks import DropFeatures, MaskLayer
from ..nn._sites import masking_of, stochastic_layers
from ..nn._structure import structural_copy
from ..nn._tracing import Tracer
from . import _tree

_READS = ("item", "tolist", "numpy", "__bool__", "__float__", "__int__", "__index__", "equal", "allclose")


class Unplannable(Exception):
    """The model has to run one plain pass for each sample. The message says why."""


class Site(NamedTuple):
    """One call of a stochastic layer. It is the "site" entry of a `mask` node's meta."""

    spec: MaskSpec
    p: float
    word: int


def mask(x: Tensor, inplace: bool = False) -> Tensor:
    """The target of mask nodes. It marks a place in the graph, and is never called."""
    raise AssertionError("mask nodes are run by the plan")


class Capture(NamedTuple):
    root: nn.Module  # holds what get_attr and call_module nodes name
    graph: fx.Graph  # takes the input's tensors, and returns the list of the output's
    output: Any  # the output's structure, with a Slot for each of those


class Slot:
    """A place in a captured tree."""


def capture(model: nn.Module, inputs: Any) -> Capture:
    """Trace a copy of `model`. `inputs` is (args, kwargs): its tensors become placeholders, the rest constants."""
    model = structural_copy(model)
    attached = _take_hooks(model)
    for module in model.modules():  # as buffers, plain tensors are read at each call and not folded into the trace
        for name in [name for name, value in vars(module).items() if isinstance(value, Tensor)]:
            if not isinstance(module, MaskLayer):
                module._buffers[name] = vars(module).pop(name)

    root, tracer = _Root(model, inputs), _Tracer(model, attached)
    try:
        with _NothingFolded():
            graph = tracer.trace(root)
    except Unplannable:
        raise
    except Exception as error:
        raise Unplannable(f"torch.fx cannot trace it ({describe(error)})") from error
    return Capture(root, graph, root.output)


def describe(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"


def _take_hooks(model: nn.Module) -> dict[nn.Module, dict[str, bool]]:
    """Take `add_dropout`'s layers out of the modules' passes, for the tracer to apply. A hook rules a plan out."""
    attached = {}
    if nn.modules.module._global_forward_hooks or nn.modules.module._global_forward_pre_hooks:
        raise Unplannable("a global forward hook has to see every pass")
    for name, module in model.named_modules():
        attached[module] = _attach.unmask(module)
        if module._forward_pre_hooks or module._forward_hooks:
            raise Unplannable(f"a forward hook on {name or 'the model'} has to see every pass")
        if isinstance(module, torch.jit.ScriptModule):
            raise Unplannable(f"{name} is a TorchScript module")
    return attached


class _NothingFolded(TorchFunctionMode):
    """Stops a trace from computing with a tensor that outlives it, whose present values would be frozen in."""

    def __init__(self) -> None:
        super().__init__()
        self._made: dict[int, Tensor] = {}

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        operands = _tree.leaves((args, kwargs))
        result = func(*args, **kwargs or {})
        if any(isinstance(x, fx.Proxy) for x in operands):
            return result
        made = _tree.leaves(result, Tensor)
        reads_values = made or getattr(func, "__name__", "") in _READS
        if reads_values and any(isinstance(x, Tensor) and id(x) not in self._made for x in operands):
            raise Unplannable("it computes with a tensor that is neither an input nor a module's attribute")
        self._made.update({id(x): x for x in made})
        return result


class _Root(nn.Module):
    def __init__(self, model: nn.Module, inputs: Any) -> None:
        super().__init__()
        self.model = model
        self._inputs = _tree.tree_map(lambda leaf: Slot() if isinstance(leaf, Tensor) else leaf, inputs)
        self.output: Any = None

    def forward(self, first: Any) -> list[Any]:
        count = len(_tree.leaves(self._inputs, Slot))
        others = [first.tracer.create_proxy("placeholder", f"input_{i}", (), {}) for i in range(1, count)]
        args, kwargs = _tree.replace(self._inputs, Slot, [first, *others])
        output = self.model(*args, **kwargs)
        self.output = _tree.tree_map(lambda leaf: Slot() if isinstance(leaf, (fx.Proxy, Tensor)) else leaf, output)
        return [leaf for leaf in _tree.leaves(output) if isinstance(leaf, (fx.Proxy, Tensor))]


class _Proxy(fx.Proxy):
    """Records `x += y` as in-place. torch.fx records `x + y`, which differs if x has another name."""


def _record(operation: Callable[[Any, Any], Any]) -> Callable[[fx.Proxy, Any], fx.Proxy]:
    return lambda self, other: self.tracer.create_proxy("call_function", operation, (self, other), {})


for _name in ("iadd", "isub", "imul", "itruediv"):
    setattr(_Proxy, f"__{_name}__", _record(getattr(operator, _name)))


class _Tracer(Tracer):
    """Puts convolutions, BatchNorm and ReLU into the graph as functions, however the model spells them."""

    proxy_buffer_attributes = True

    def __init__(self, model: nn.Module, attached: dict[nn.Module, dict[str, bool]]) -> None:
        super().__init__()
        self._attached = attached
        self._sites = {id(layer): site for site, layer in enumerate(stochastic_layers(model))}
        self._calls: Counter[int] = Counter()
        self._path = ""

    def proxy(self, node: fx.Node) -> fx.Proxy:
        node.meta["module"] = self._path
        return _Proxy(node, self)

    def record(self, m: nn.Module, forward: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any:
        outer, self._path = self._path, self.path_of_module(m).removeprefix("model").removeprefix(".")
        try:
            slots = self._attached.get(m, {})
            if _attach.INPUT in slots:
                args, kwargs = _attach.mask_input(m, args, kwargs)
            output = self._call(m, forward, args, kwargs)
            return _attach.mask_output(m, args, output) if slots.get(_attach.OUTPUT) else output
        finally:
            self._path = outer

    def _call(self, m: Any, forward: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any:
        method = None if "forward" in vars(m) else type(m).forward
        if len(args) + len(kwargs) == 1:
            (x,) = (*args, *kwargs.values())
            if id(m) in self._sites and (method is MaskLayer.forward or not isinstance(m, MaskLayer)):
                return self._mask(m, x, getattr(m, "inplace", False))
            if method is DropFeatures.forward:
                return self._mask(m, x.movedim(-1, 1), False).movedim(1, -1)
            if method is DropConv2d.forward:
                return nn.Conv2d.forward(m, x if m.dropout is None else self._mask(m.dropout, x, False))
            if method in (_BatchNorm.forward, nn.SyncBatchNorm.forward) and m._buffers["running_mean"] is not None:
                return F.batch_norm(x, m.running_mean, m.running_var, m.weight, m.bias, False, 0.0, m.eps)
        return super().record(m, forward, args, kwargs)

    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        if isinstance(m, (nn.Conv2d, nn.Identity)) or hasattr(m, "inplace"):
            return False
        inner = [child for name, child in m.named_children() if name not in (_attach.INPUT, _attach.OUTPUT)]
        holds_masks = any(id(module) in self._sites for child in inner for module in child.modules())
        return not holds_masks and super().is_leaf_module(m, module_qualified_name)

    def _mask(self, layer: Any, x: Any, inplace: bool) -> Any:
        masking, site = masking_of(layer), self._sites[id(layer)]
        if masking is None or masking.p == 0:
            return x
        masked = self.create_proxy("call_function", mask, (x,), {"inplace": inplace})
        masked.node.meta["site"] = Site(masking.spec, check_probability(masking.p), site_word(site, self._calls[site]))
        self._calls[site] += 1
        return masked
