"""One sample as a functional graph of ATen ops and masks. Unlike a recorded pass, its shapes can be symbolic."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, fx, nn
from torch.export.graph_signature import InputKind, OutputKind

from ... import _tree
from ..._compiler.capture.sandbox import ModelInfo, Sandbox
from ..._compiler.graph import name_of
from ..._compiler.traits import WHOLE
from ..._keys import Key
from ..._ops import CONVOLUTIONS
from ..._ops.masks import MASK_SCHEMA
from ..._tree import Inputs, Tree


class Function(nn.Module):
    """A function as a module with the model's signature, to which `dynamic_shapes` and the inputs' names refer."""

    def __init__(self, function: Callable[..., Tree], model: nn.Module) -> None:
        super().__init__()
        self.forward = functools.wraps(model.forward, (), ())(function)  # type: ignore[method-assign]


class Captured(NamedTuple):
    graph: fx.Graph
    inputs: list[fx.Node]  # one for each leaf of the model's arguments
    stored: dict[fx.Node, Tensor]  # copies of the weights and constants
    outputs: list[fx.Node]


def capture(info: ModelInfo, key: Key, inputs: Inputs, dynamic_shapes: Tree, wanted: Sequence[int]) -> Captured:
    """`wanted` indexes the tensors of the model's output."""

    def one_sample(*args: object, **kwargs: object) -> list[Tensor]:
        tensors = _tree.leaves(info.model(*args, **kwargs), Tensor)
        return [tensors[at] for at in wanted]

    module, sandbox = Function(one_sample, info.model), Sandbox(info, key)
    module.model = info.model  # so that its tensors count as the module's
    table = torch.export.default_decompositions()
    for op in [op for op, _ in table.items() if op in WHOLE]:
        del table[op]
    for dims in CONVOLUTIONS:
        table[getattr(torch.ops.structdrop, f"drop_conv{dims}d").default] = _mask_then_convolve
    with sandbox.entered(), sandbox.sampling():
        sandbox.state.stateless = True
        program = torch.export.export(module, *inputs, dynamic_shapes=dynamic_shapes, strict=False)
        program = program.run_decompositions(table)
        nodes = dict(zip(program.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs, strict=True))
        tensors: dict[object, Tensor] = {
            name: x for name, x in (program.state_dict | program.constants).items() if isinstance(x, Tensor)
        }
        own = [node for node, spec in nodes.items() if spec.kind is InputKind.USER_INPUT]
        # Copied here, since leaving eval mode may change a weight.
        stored = {
            node: tensors[nodes[node].target].detach().clone() for node in nodes if node.users and node not in own
        }
    for node in program.graph.nodes:
        if node.op == "get_attr":
            raise ValueError(f"cannot export {name_of(next(iter(node.users)).target)}, an op that holds a graph")
    results: Tree = zip(program.graph.output_node().args[0], program.graph_signature.output_specs, strict=True)  # type: ignore[arg-type]
    return Captured(program.graph, own, stored, [y for y, spec in results if spec.kind is OutputKind.USER_OUTPUT])


def _mask_then_convolve(x: Tensor, weight: Tensor, bias: Tensor | None, *rest: Tree) -> Tensor:
    stride, padding, dilation, groups, *mask = rest[: 4 + len(MASK_SCHEMA.split(","))]
    masked = torch.ops.structdrop.drop(x, *mask)
    return torch.ops.aten.convolution(masked, weight, bias, stride, padding, dilation, False, [0] * len(stride), groups)
