"""Groups a pure graph's nodes into steps: what surrounds a convolution or a mask goes into its kernel."""

import operator
from collections import Counter
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import fx

from ._capture import mask
from ._steps import ConvStep, MaskStep, Prologue, Step, Tail, arguments_of

Test = Callable[[fx.Node], bool]


def fuse(graph: fx.Graph, sampled: set[fx.Node]) -> list[Step]:
    """The steps that the output needs, in order. `sampled` holds the nodes that a mask reaches."""
    taken: set[fx.Node] = set()
    tails = {}
    for node in reversed(graph.nodes):  # of two convolutions that are added, the later one takes the sum
        if node.target is torch.conv2d and node.args and isinstance(arguments_of(node)["weight"], fx.Node):
            tails[node] = _tail(node, sampled, taken)
            taken.update(part for part in tails[node] if part is not None)
    convs = [ConvStep(_prologue(conv.args[0], taken), conv, tail) for conv, tail in tails.items()]
    fused = {step.result: step for step in convs}

    # A prologue's nodes get steps of their own only if something else reads them too.
    needed = set(graph.output_node().all_input_nodes)
    steps: list[Step] = []
    for node in reversed(graph.nodes):
        if node in needed and node.op != "placeholder":
            prologue = _prologue(node, taken)
            if node in fused:
                steps.append(fused[node])
            else:
                steps.append(MaskStep(prologue) if prologue.mask or prologue.norm else Step([node]))
            needed.update(steps[-1].inputs)
    _skip_dropped_branches(steps, graph)
    return steps[::-1]


def _is_mask(node: fx.Node) -> bool:
    return node.target is mask and not node.meta["site"].spec.centred


def _is_relu(node: fx.Node) -> bool:
    return node.target is torch.relu and len(node.args) == 1


def _is_norm(node: fx.Node) -> bool:
    return node.target is F.batch_norm and bool(node.args) and arguments_of(node)["training"] is False


def _prologue(node: object, taken: set[fx.Node]) -> Prologue:
    """The longest mask(relu(batch_norm(source))) that ends in `node`."""
    assert isinstance(node, fx.Node)
    parts: list[fx.Node | None] = []
    for test in (_is_mask, _is_relu, _is_norm):
        if node not in taken and test(node) and isinstance(node.args[0], fx.Node):
            parts.append(node)
            node = node.args[0]
        else:
            parts.append(None)
    return Prologue(node, *reversed(parts))


def _tail(conv: fx.Node, sampled: set[fx.Node], taken: set[fx.Node]) -> Tail:
    end = conv

    def is_row_mask(node: fx.Node) -> bool:
        return _is_mask(node) and node.meta["site"].spec.kind == "layer"

    def is_add(node: fx.Node) -> bool:
        return node.target is operator.add and len(node.args) == len(node.all_input_nodes) == 2

    def take(test: Test) -> fx.Node | None:
        nonlocal end
        user = next(iter(end.users), None)
        if user is None or len(end.users) > 1 or user in taken or not test(user):
            return None
        # Taking in a sampled node would make a shared convolution run for every sample.
        if (user.args[0] is not end and test is not is_add) or (user in sampled and conv not in sampled):
            return None
        end = user
        return user

    return Tail(take(_is_norm), take(is_row_mask), take(is_add), take(_is_relu))


def _skip_dropped_branches(steps: list[Step], graph: fx.Graph) -> None:
    """Tell the convolutions that feed only a layer mask which rows it keeps. `steps` runs from last to first."""
    readers = Counter(node for step in steps for node in step.inputs)
    readers.update(graph.output_node().all_input_nodes)
    convs = {step.result: step for step in steps if isinstance(step, ConvStep)}
    for step in convs.values():
        site = step.needed_rows if step.tail.row_mask is None else step.tail.row_mask.meta["site"]
        earlier = convs.get(step.prologue.source)
        if earlier is not None and readers[earlier.result] == 1 and earlier.tail.row_mask is None:
            earlier.needed_rows = site
