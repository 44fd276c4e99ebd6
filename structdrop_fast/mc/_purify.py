"""Rewrites a captured graph so that no node changes a tensor. Then nodes can be shared, reordered and fused."""

import operator
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

from ._capture import Capture, Unplannable, mask

_AUGMENTED = {
    operator.iadd: operator.add,
    operator.isub: operator.sub,
    operator.imul: operator.mul,
    operator.itruediv: operator.truediv,
}
_SPELLINGS = {"relu": torch.relu, F.relu: torch.relu, "add": operator.add, torch.add: operator.add}
_DROPOUTS = (F.dropout, F.dropout1d, F.dropout2d, F.dropout3d, F.alpha_dropout, F.feature_alpha_dropout)

# Nodes, by name, whose result is a new tensor or no tensor. Any other may be a view of its arguments.
_FRESH_NAMES = """
    add sub mul truediv floordiv div neg pow matmul cat concat stack clone mean sum conv1d conv2d conv3d linear
    batch_norm layer_norm group_norm relu relu6 leaky_relu hardtanh hardswish hardsigmoid silu gelu elu sigmoid tanh
    softmax interpolate pad avg_pool2d max_pool2d adaptive_avg_pool2d mask
"""
_FRESH = frozenset(_FRESH_NAMES.split())
_METADATA = ("shape", "ndim", "dtype", "device")


def name_of(node: fx.Node) -> str:
    """A function's or a method's name."""
    return node.target if isinstance(node.target, str) else getattr(node.target, "__name__", "")


def reads_metadata(node: fx.Node) -> bool:
    if node.op == "call_method":
        return node.target in ("size", "dim", "numel", "is_floating_point")
    return node.target is len or (node.target is getattr and node.args[1] in _METADATA)


def purify(captured: Capture) -> list[str]:
    """Rewrite the graph. Returns where it calls functional dropout that is off in eval mode."""
    order = {node: index for index, node in enumerate(captured.graph.nodes)}
    aliases: dict[fx.Node, set[fx.Node]] = {}  # the nodes that may share memory with each
    switched_off = []
    for node in list(captured.graph.nodes):
        if node.target in _DROPOUTS and node.kwargs.get("training") is False:
            if node.kwargs.get("p"):
                switched_off.append(node.meta["module"] or "the model")
            _bypass(node)
            continue
        aliases[node] = {node}
        if _make_pure(node):
            _redirect(node, aliases, order)
        elif not _is_fresh(node, captured.root):
            merged = aliases[node].union(*(aliases[source] for source in node.all_input_nodes))
            aliases.update(dict.fromkeys(merged, merged))
        _respell(node)
    return switched_off


def _bypass(node: fx.Node) -> None:
    node.replace_all_uses_with(node.all_input_nodes[0])
    node.graph.erase_node(node)


def _is_fresh(node: fx.Node, root: nn.Module) -> bool:
    if node.op == "call_module":  # of torch's own modules, only these return views
        return not isinstance(root.get_submodule(str(node.target)), (nn.Flatten, nn.Unflatten))
    is_size = node.target is operator.getitem and isinstance(node.args[0], fx.Node) and reads_metadata(node.args[0])
    return name_of(node) in _FRESH or reads_metadata(node) or is_size


def _make_pure(node: fx.Node) -> bool:
    """If `node` overwrites its first argument, make it return a new tensor instead, and say so."""
    if node.op not in ("call_function", "call_method"):
        return False
    name = name_of(node)
    if node.kwargs.get("out") is not None:
        raise Unplannable(f"it calls {name} with out=")
    if node.kwargs.get("inplace"):
        node.update_kwarg("inplace", False)
    elif node.target in _AUGMENTED:
        node.target = _AUGMENTED[node.target]
    elif name in ("add_", "relu_"):
        node.op, node.target = "call_method", name[:-1]
    elif name.endswith("_") and not name.endswith("__") and node.target not in (operator.and_, operator.or_):
        node.op, node.target = "call_function", _on_a_copy(node.target, name)
    else:
        return False
    return True


def _on_a_copy(target: Any, name: str) -> Callable[..., Tensor]:
    def call(x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return (getattr(Tensor, target) if isinstance(target, str) else target)(x.clone(), *args, **kwargs)

    call.__name__ = name
    return call


def _redirect(node: fx.Node, aliases: dict[fx.Node, set[fx.Node]], order: dict[fx.Node, int]) -> None:
    """Let later readers of the tensor that `node` overwrote read `node`."""
    target = node.args[0] if node.args else None
    if not isinstance(target, fx.Node):
        return
    if reads_metadata(target) or (target.target is operator.getitem and len(aliases[target]) == 1):
        return  # `n += 1` on a size makes a new number
    for alias in aliases[target]:
        read_later = any(order[user] > order[node] and not reads_metadata(user) for user in alias.users)
        if alias.op == "get_attr" or (alias is not target and read_later):
            raise Unplannable(
                f"{node.name} in {node.meta['module'] or 'the model'} writes to a view or a stored tensor"
            )
    target.replace_all_uses_with(node, lambda user: order[user] > order[node])


def _respell(node: fx.Node) -> None:
    """Give ReLU and addition one spelling each, and let `view` take the layout that the kernels produce."""
    if node.op not in ("call_function", "call_method"):
        return
    if node.target is mask:
        node.kwargs = {}
    elif node.target in _SPELLINGS and node.args and set(node.kwargs) <= {"inplace"}:
        node.op, node.target, node.kwargs = "call_function", _SPELLINGS[node.target], {}  # type: ignore[assignment]
    elif node.target == "view_as" or (node.target == "view" and not node.kwargs and not _has_dtype(node)):
        node.target = str(node.target).replace("view", "reshape")


def _has_dtype(node: fx.Node) -> bool:
    return any(isinstance(argument, torch.dtype) for argument in node.args)
