"""Moves what no mask reaches to the front. That is the same in every sample, and so is computed once."""

from ..graph import Graph


def hoist(graph: Graph) -> Graph:
    return Graph(graph.inputs, tuple(sorted(graph.nodes, key=graph.runs_for_each_sample)), graph.outputs)
