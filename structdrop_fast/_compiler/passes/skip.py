"""Tells the convolutions that feed only a layer mask which rows that mask keeps."""

import dataclasses
import itertools
from collections import Counter
from collections.abc import Sequence

from ..._keys.chain import Store
from ..graph import Node, Site, Value
from .chain import Chained
from .fuse import Fused


def skip(nodes: Sequence[Node], outputs: Sequence[Value], sampled: set[Value]) -> list[Node]:
    readers = Counter([*outputs, *[value for node in nodes for value in node.inputs]])
    wanted: dict[Value, Site | None] = {}
    result = []
    for node in reversed(nodes):
        if isinstance(node.op, Fused) and node.op.geometry is not None and node.outputs[0] in sampled:
            if node.op.row_mask is None and (site := wanted.get(node.outputs[0])) is not None:
                node = dataclasses.replace(node, op=dataclasses.replace(node.op, needed_rows=site))
            if readers[node.args[0]] == 1:
                wanted[node.args[0]] = node.op.row_mask or node.op.needed_rows
        elif isinstance(node.op, Chained) and node.op.geometry is not None and node.outputs[0] in sampled:
            site = _row_mask(node.op) or (wanted.get(node.outputs[0]) if len(node.outputs) == 1 else None)
            node = dataclasses.replace(node, op=dataclasses.replace(node.op, needed_rows=site))
            if readers[node.args[0]] == 1:
                wanted[node.args[0]] = site
        result.append(node)
    return result[::-1]


def _row_mask(op: Chained) -> Site | None:
    """The layer mask that comes before all that the chain stores."""
    unstored = itertools.takewhile(lambda link: not isinstance(link, Store), op.links)
    return next((link for link in unstored if isinstance(link, Site) and link.spec.kind == "layer"), None)
