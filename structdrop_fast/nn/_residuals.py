"""Finds a model's stem, its residual branches and their shortcuts, by tracing a copy of it."""

import dataclasses
import inspect
import operator
import re
from collections import Counter
from collections.abc import Callable

import torch
from torch import fx, nn

from .._tree import Kwargs, Tree
from ._attach import unmask
from ._sites import masking_of
from ._structure import structural_copy
from ._tracing import Tracer

CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)

SHORTCUT_NAME = re.compile(r"(^|\.)(shortcut|skip|downsample)(\.|$)")

_ADDITIONS = (operator.add, torch.add, "add", "add_")
# Operations that a row's factor passes through unchanged, so a mask before them is a mask after them.
_COMMUTING = ("relu", "relu_", "leaky_relu", "contiguous", "mul", "mul_", "truediv")


@dataclasses.dataclass
class Residuals:
    """Modules by name."""

    first_convolution: str | None = None  # known if the whole model could be traced
    shortcuts: set[str] = dataclasses.field(default_factory=set)
    branch_ends: dict[str, bool] = dataclasses.field(default_factory=dict)  # to whether the branch downsamples
    unreachable: list[str] = dataclasses.field(default_factory=list)  # blocks whose branch ends in no module of its own


def find_residuals(model: nn.Module) -> Residuals:
    found, copy = Residuals(), structural_copy(model)
    for module in copy.modules():
        unmask(module)
    _examine(copy, "", found)
    found.branch_ends |= dict.fromkeys(transformer_ends(model), False)
    return found


def transformer_ends(model: nn.Module) -> dict[str, bool]:
    """For the end of each branch in torch's transformer layers, which cannot be traced: whether the batch is first."""
    return {
        f"{name}.{end}".lstrip("."): layer.self_attn.batch_first
        for name, layer in model.named_modules()
        if isinstance(layer, nn.TransformerEncoderLayer | nn.TransformerDecoderLayer)
        for end in ("dropout1", "dropout2", "dropout3")
        if end in layer._modules
    }


def _examine(module: nn.Module, prefix: str, found: Residuals) -> None:
    tracer = _Tracer()
    try:
        graph = tracer.trace(_Caller(module))
    except Exception:  # its blocks may be traceable all the same
        for name, child in module.named_children():
            if not tracer.is_leaf_module(child, name):
                _examine(child, f"{prefix}{name}.", found)
        return
    _Reader(graph, tracer, prefix).read(found)


class _Caller(nn.Module):
    """Passes a module the same tensor for each required argument, and leaves the others at their defaults."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, x: fx.Proxy) -> None:
        parameters = inspect.signature(self.module.forward).parameters.values()
        required = [p for p in parameters if p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD]
        self.module(*[x] * max(1, len(required)))


class _Tracer(Tracer):
    def __init__(self) -> None:
        super().__init__()
        self.calls: Counter[nn.Module] = Counter()
        self.blocks: dict[fx.Node, nn.Module] = {}  # from a result to the innermost module that returns it

    def record(self, m: nn.Module, forward: Callable[..., Tree], args: tuple, kwargs: Kwargs) -> Tree:
        result = super().record(m, m.forward, args, kwargs)  # not through its hooks
        self.calls[m] += 1
        if isinstance(result, fx.Proxy) and not isinstance(m, nn.Sequential):  # which would call a new child
            self.blocks.setdefault(result.node, m)
        return result

    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        if isinstance(m, (*CONVOLUTIONS, nn.modules.batchnorm._BatchNorm)) or masking_of(m) is not None:
            return True
        return super().is_leaf_module(m, module_qualified_name)


class _Reader:
    def __init__(self, graph: fx.Graph, tracer: _Tracer, prefix: str) -> None:
        self._nodes = list(graph.nodes)
        self._tracer, self._prefix, root = tracer, prefix, tracer.root
        self._modules = {n: root.get_submodule(n.target) for n in self._nodes if n.op == "call_module"}
        self._calls = tracer.calls
        # For each node that is computed from the input, the nodes that its values come from.
        self._sources: dict[fx.Node, set[fx.Node]] = {}
        for node in self._nodes:
            inputs = [self._sources[source] for source in node.all_input_nodes if source in self._sources]
            if (inputs or node.op == "placeholder") and node.target not in (getattr, "size", "dim"):
                self._sources[node] = {node}.union(*inputs)

    def read(self, found: Residuals) -> None:
        if not self._prefix:
            convolutions = (node for node, module in self._modules.items() if isinstance(module, CONVOLUTIONS))
            found.first_convolution = next(map(self._name, convolutions), None)
        additions: set[fx.Node] = set()
        for node in self._nodes:
            operands = [source for source in node.all_input_nodes if source in self._sources]
            if node.target not in _ADDITIONS or len(operands) != 2:
                continue
            a, b = (self._sources[operand] for operand in operands)
            paths = zip((a - b, b - a), operands, strict=True)
            (shortcut, _), (branch, end) = sorted(paths, key=lambda path: len(self._weighted(path[0])))
            weights = len(self._weighted(shortcut))
            # A path that holds whole blocks is the network's trunk, as beside a long skip connection.
            named = all(SHORTCUT_NAME.search(self._name(n)) for n in self._weighted(shortcut))
            if (weights > 1 and not named) or len(self._weighted(branch)) <= weights or branch & additions:
                continue
            additions.add(node)
            found.shortcuts.update(map(self._name, self._weighted(shortcut)))
            last = self._last_module(end, branch) or self._last_block(end)
            if last is None:
                found.unreachable.append(self._name(max(self._weighted(branch), key=self._nodes.index)))
            else:
                found.branch_ends[self._name(last)] = any(_is_strided(self._modules.get(part)) for part in branch)

    def _name(self, node: fx.Node) -> str:
        path = node.target if node in self._modules else self._tracer.path_of_module(self._tracer.blocks[node])
        return (self._prefix + str(path).removeprefix("module").removeprefix(".")).rstrip(".")

    def _weighted(self, nodes: set[fx.Node]) -> list[fx.Node]:
        return [
            node
            for node in nodes
            if isinstance(self._modules.get(node), (*CONVOLUTIONS, nn.Linear, nn.MultiheadAttention))
        ]

    def _last_module(self, node: fx.Node, branch: set[fx.Node]) -> fx.Node | None:
        """The module whose masked output is the masked branch. Only a stochastic-depth layer may serve others too."""
        while node in branch and sum(user in self._sources for user in node.users) == 1:
            module = self._modules.get(node)
            masking = None if module is None else masking_of(module)
            if module is not None and (self._calls[module] == 1 or (masking and masking.spec.kind == "layer")):
                return node
            name = node.target if isinstance(node.target, str) else getattr(node.target, "__name__", "")
            inputs = [source for source in node.all_input_nodes if source in self._sources]
            commutes = isinstance(module, (nn.ReLU, nn.LeakyReLU)) or (module is None and name in _COMMUTING)
            if not commutes or len(inputs) != 1 or (name == "truediv" and node.args[0] is not inputs[0]):
                return None
            node = inputs[0]
        return None

    def _last_block(self, node: fx.Node) -> fx.Node | None:
        """The node, if a module that is called once returns it for the addition alone."""
        block = self._tracer.blocks.get(node)
        alone = sum(user in self._sources for user in node.users) == 1
        return node if block is not None and self._calls[block] == 1 and alone else None


def _is_strided(module: nn.Module | None) -> bool:
    stride = getattr(module, "stride", None) or 1
    return (max(stride) if isinstance(stride, (tuple, list)) else stride) > 1
