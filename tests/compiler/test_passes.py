"""Each pass on its own, from graph to graph, and the verifier between them."""

import ast
import dataclasses
import pickle
import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from support import assert_matches_plain_passes
from torch import nn
from transformers.activations import NewGELUActivation

import structdrop_fast as sd
from structdrop_fast._compiler import passes, plan
from structdrop_fast._compiler.capture.sandbox import ModelInfo
from structdrop_fast._compiler.capture.trace import record
from structdrop_fast._compiler.graph import Graph, Value, name_of
from structdrop_fast._compiler.passes.fuse import fuse
from structdrop_fast._compiler.passes.layout import layout
from structdrop_fast._compiler.passes.narrow import layer_of, narrow
from structdrop_fast._compiler.passes.strided import Strided, follow
from structdrop_fast._compiler.traits import trait_of
from structdrop_fast._compiler.verify import InvalidGraph, verify
from structdrop_fast._ir.cores import TensorType
from structdrop_fast._kernels.target import Placement, Reference

KEY = sd.Key(0)


class Model(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.drop, self.rows = function, nn.Dropout2d(0.1), sd.StochasticDepth(0.5)
        self.a, self.b, self.c = (nn.Conv2d(8, 8, 1, bias=False) for _ in range(3))

    def forward(self, x):
        return self.function(self, x)


def traced(model, shape=(2, 8, 4, 4)):
    info = ModelInfo(model if isinstance(model, nn.Module) else Model(model), (), 0)
    with torch.no_grad():
        return info, record(info, ((torch.randn(shape),), {}), KEY)[0]


def after(name, model, **options):
    _, trace = traced(model, **options)
    return dict(plan.rewrite(trace, trace.breaks, KEY))[name]


def ops(graph):
    return [re.sub(r"\(site \d\)", "", name_of(node.op)) for node in graph.nodes if not trait_of(node.op).free]


def test_graph_breaks_cuts_out_the_smallest_call():
    model = Model(lambda m, x: m.b(m.a(m.drop(x))))
    model.a.register_forward_hook(lambda *_: None)
    assert ops(after("graph_breaks", model)) == ["mask", "convolution", "opaque", "convolution"]


def test_canonicalize_drops_copies_and_repeats():
    graph = after("canonicalize", lambda m, x: x.clone().tanh() + torch.cat([x.new_empty(0), x]).tanh())
    assert ops(graph) == ["tanh", "add"]


def test_canonicalize_tells_constants_apart():
    assert ops(after("canonicalize", lambda m, x: 1 / (x * 0.0) + 1 / (x * -0.0))).count("reciprocal") == 2


def test_reorder_convolves_before_it_upsamples():
    graph = after("reorder", lambda m, x: m.a(m.drop(F.interpolate(x, scale_factor=2, mode="bilinear"))))
    assert ops(graph) == ["mask", "convolution", "upsample_bilinear2d"]


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x: x * x.sigmoid(), ["silu"]),
        (lambda x: x * x.cos().sigmoid(), ["cos", "sigmoid", "mul"]),
        (NewGELUActivation().forward, ["gelu"]),
    ],
)
def test_reorder_finds_activations_that_are_written_out(function, expected):
    assert ops(after("reorder", lambda m, x: function(x))) == expected
    assert_matches_plain_passes(Model(lambda m, x: function(m.a(m.drop(x)))), 3 * torch.randn(2, 8, 4, 4))


def test_layout_leaves_no_view_between_fused_ops():
    graph = after("layout", lambda m, x: m.b(m.a(x).permute(0, 2, 3, 1).relu().permute(0, 3, 1, 2)))
    assert [name_of(node.op) for node in graph.nodes[2:5]] == ["[Conv > store]", "[relu > store]", "[Conv > store]"]


def test_layout_leaves_to_pytorch_what_the_target_rejects():
    graph = layout(after("reorder", lambda m, x: m.a(x)), lambda device: Reference(), KEY)
    assert [(name_of(node.op), node.note) for node in graph.nodes] == [("convolution", "the backend is reference")]


@pytest.mark.parametrize(("inner", "products"), [(256, 1), (4, 2)])
def test_merge_products_only_where_one_is_cheaper(inner, products):
    model = nn.Sequential(nn.Dropout(0.1), nn.Linear(32, inner), nn.Linear(inner, 32))
    assert sum("MatMul" in op for op in ops(after("merge_products", model, shape=(1, 50, 32)))) == products


@pytest.mark.parametrize(
    ("placement", "expected"),
    [
        (Placement.EPILOGUE, ["[drop > store]", "[Conv > relu > drop > store]", "[Conv > store]"]),
        (Placement.PROLOGUE, ["[drop > Conv > store]", "[relu > drop > Conv > store]"]),
    ],
)
def test_fuse_puts_steps_where_the_target_wants_them(placement, expected):
    class Target(Reference):
        def rejects(self, op):
            return None

        def placement(self, op, as_prologue):
            return placement

    graph = after("layout", lambda m, x: m.b(m.drop(m.a(m.drop(x)).relu())))
    assert ops(verify(fuse(graph, lambda device: Target()), "fuse")) == expected


def test_liveness_reaches_what_only_a_dropped_branch_reads():
    graph = after("liveness", lambda m, x: (y := m.a(m.drop(x))) + m.rows(m.c(m.b(y).relu())))
    assert [node.op.live is not None for node in graph.nodes if layer_of(node)] == [False, True, False]


def test_hoist_moves_what_no_mask_reaches_to_the_front():
    graph = after("hoist", lambda m, x: m.a(m.drop(x)).tanh() * m.b(x).cos())
    assert ops(graph)[:2] == ["[Conv > store]", "cos"]


def test_token_liveness_stops_where_cells_mix():
    class Tokens(nn.Sequential):
        def forward(self, x):
            return self[4](self[3](self[2](self[1](self[0](x)).cumsum(1))))[:, 2:5]

    model = Tokens(nn.Dropout(0.1), nn.Linear(8, 8), nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 8))
    nodes = [node for node in after("token_liveness", model, shape=(2, 9, 8)).nodes if layer_of(node)]
    assert [node.op.span for node in nodes] == [False, True, True]
    assert nodes[1].args[-1].stored.tolist() == [[2, 5]] * 2


def test_narrow_adds_a_pass_without_dropout_up_to_the_last_centred_layer():
    graph = after("hoist", lambda m, x: m.c(m.b(m.drop(m.a(m.drop(x)).relu())).relu()))
    layers = [layer for node in graph.nodes if (layer := layer_of(node))]
    narrowed = verify(narrow(graph, {layers[1]: "int8", layers[2]: "int16"}), "narrow")
    assert ops(narrowed) == [
        *["[Conv > relu > store]", "[Conv > store]"],
        *["[drop > Conv > relu > store]", "[drop > Conv in int8 > relu > store]", "[Conv in int16 > store]"],
    ]


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x.permute(2, 0, 1).reshape(4, 3, 8)[1:, :, ::2],
        lambda x: x.view(2, 4, 3, 4).transpose(1, 2).reshape(6, 4, 4).view(2, 3, 4, 4).unbind(1)[2],
        lambda x: x.split([5, 7], -1)[1][:, -1, None].expand(2, 3, 7),
    ],
)
def test_strided_follows_views(view):
    graph = after("canonicalize", lambda m, x: view(x), shape=(2, 4, 12))
    views, numbers = {graph.inputs[0]: Strided.of(graph.inputs[0])}, torch.arange(96)
    for node in graph.nodes:
        follow(views, node)
    found = views[graph.outputs[0]]
    sizes, strides = zip(*sum(found.axes, ()), strict=True)
    assert numbers.as_strided(sizes, strides, found.offset).flatten().equal(view(numbers.view(2, 4, 12)).flatten())


def test_the_verifier_names_the_pass_and_the_fault():
    graph = after("fuse", lambda m, x: m.a(m.drop(x)))
    at, node = next((at, node) for at, node in enumerate(graph.nodes) if layer_of(node))
    other = dataclasses.replace(node, args=(node.args[0], Value.of(torch.ones(3))))
    for nodes, fault in [
        (graph.nodes[1:], "reads a value before it is made"),
        ((*graph.nodes, node), "makes a value that exists already"),
        (graph.nodes[:-1], "no node makes an output"),
        ((*graph.nodes[:at], other), "has other arguments"),
        (
            (*graph.nodes[:at], dataclasses.replace(node, outputs=(Value(TensorType.of(torch.ones(3))),))),
            "other results",
        ),
    ]:
        with pytest.raises(InvalidGraph, match=f"after mine, .*{fault}"):
            verify(Graph(graph.inputs, nodes, graph.outputs), "mine")


def test_no_pass_imports_a_backend():
    for path in Path(passes.__file__).parent.glob("*.py"):
        names = [n.module or "" for n in ast.walk(ast.parse(path.read_text("utf-8"))) if isinstance(n, ast.ImportFrom)]
        assert {name for name in names if name.startswith("_kernels")} <= {"_kernels.target"}, path


def test_a_program_is_plain_data():
    first, second = (plan.Plan(*traced(lambda m, x: m.a(m.drop(x)).relu()), KEY) for _ in range(2))
    assert first.program(3).program == second.program(3).program != second.program(4).program
    schedule = next(step.op for step in first.program(3).program.instructions if len(step.members[0].parts) > 1)
    assert pickle.loads(pickle.dumps(schedule)) == schedule


@pytest.mark.parametrize("where", ["fuse", "lower"])
def test_a_fault_of_ours_fails_tests_and_is_not_blamed_on_the_model(monkeypatch, where):
    model, x = Model(lambda m, x: m.a(m.drop(x))), torch.randn(2, 8, 4, 4)
    expected, real = sd.MonteCarlo(model, 3, seed=0).sample(x), getattr(plan, where)

    def faulty(given, *more):
        nodes = getattr(given, "nodes", given)
        return 1 / 0 if any(layer_of(node) for node in nodes) else real(given, *more)

    monkeypatch.setattr(plan, where, faulty)
    with pytest.raises(ZeroDivisionError):
        sd.MonteCarlo(model, 3, seed=0).sample(x)
    monkeypatch.delenv("STRUCTDROP_STRICT")
    with pytest.warns(UserWarning, match=r"structdrop_fast failed to plan it \(ZeroDivisionError"):
        torch.testing.assert_close(sd.MonteCarlo(model, 3, seed=0).sample(x), expected)


def test_the_graphs_in_the_manual_are_todays():
    page = (Path(__file__).parents[2] / "docs/architecture.md").read_text("utf-8")
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.Dropout2d(0.1), nn.Conv2d(8, 8, 1), nn.ReLU(inplace=True))
    info, trace = traced(model, (1, 3, 6, 6))
    graphs = dict(plan.rewrite(trace, trace.breaks, KEY))
    for shown in (
        graphs["graph_breaks"],
        graphs["layout"],
        graphs["hoist"],
        plan.Plan(info, trace, KEY).program(30).program,
    ):
        assert f"```text\n{shown}\n```" in page
