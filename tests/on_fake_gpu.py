"""A pytest plugin that runs the Python of the GPU's tests without one: `pytest -p on_fake_gpu --assert=plain`.

Tensors on the GPU are fake, so no value is right. Each `assert` in a test still computes its condition, and then
passes. What fails is a test that mixes devices, calls what does not exist, or needs the CPU library, which
`make gpu-build` leaves out. Each test function runs for its first parameters only.
"""

import ast
import contextlib
import importlib.machinery
import os
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch._dynamo  # which asks the real driver if it is told of a GPU
from torch._subclasses import FakeTensorMode, fake_tensor

os.environ["TRITON_INTERPRET"] = "0"
# These need real values or plans, and run on CPU tensors.
NEED_VALUES = ("test_gpu_study", "in_another_thread", "are_autotuned_once", "lies_between", "monais_unet")


class _WithoutAsserts(ast.NodeTransformer):
    def visit_Assert(self, node):
        return ast.copy_location(ast.Expr(node.test), node)


def _get_code(loader, name, usual=importlib.machinery.SourceFileLoader.get_code):
    if Path(__file__).parent not in Path(loader.path).parents:
        return usual(loader, name)
    return compile(_WithoutAsserts().visit(ast.parse(loader.get_source(name))), loader.path, "exec")


def pytest_load_initial_conftests():
    FakeTensorMode.avoid_device_init, fake_tensor.init_gpu_context = True, lambda device: None
    importlib.machinery.SourceFileLoader.get_code = _get_code
    card = mock.Mock(major=9, minor=0, multi_processor_count=132, total_memory=80 << 30)
    answers = {"is_available": True, "device_count": 2, "current_device": 0, "is_current_stream_capturing": False}
    answers |= {
        "get_device_properties": card,
        "get_device_capability": (9, 0),
        "mem_get_info": (card.total_memory,) * 2,
    }
    answers |= {"memory_reserved": 0, "memory_stats": {"num_ooms": 0}, "get_sync_debug_mode": 0}
    answers |= {"get_rng_state": torch.zeros(16, dtype=torch.uint8), "Event": mock.Mock(elapsed_time=lambda end: 1.0)}
    answers |= dict.fromkeys(["graph", "stream", "device"], contextlib.nullcontext())
    idle = "Stream current_stream default_stream CUDAGraph graph_pool_handle synchronize set_sync_debug_mode _sleep"
    idle += " empty_cache set_per_process_memory_fraction manual_seed_all set_device _lazy_init"
    for name, answer in (answers | dict.fromkeys(idle.split(), mock.Mock())).items():
        setattr(torch.cuda, name, lambda *args, answer=answer, **options: answer)
    torch._C._cuda_clearCublasWorkspaces = lambda: None


def pytest_collection_modifyitems(items):
    first = {}
    for item in items:
        first.setdefault((item.path, item.originalname), item)
    items[:] = [item for item in first.values() if not any(word in item.nodeid for word in NEED_VALUES)]


class _Generator(torch.Generator):
    def __new__(cls, device=None):
        return super().__new__(cls)


def _gradients(outputs, inputs, *args, **options):
    """Autograd's engine asks the real driver. The dry run covers backward passes."""
    return tuple(x * 1 for x in ([inputs] if isinstance(inputs, torch.Tensor) else inputs))


def _backward(y, *args, **options):
    nodes = [y.grad_fn]
    while nodes:
        if hasattr(node := nodes.pop(), "variable"):
            node.variable.grad = torch.zeros_like(node.variable)
        nodes += [earlier for earlier, _ in node.next_functions if earlier]


def _apply(model, convert, recurse=True):
    """torch would swap fake parameters, which it refuses once they have been used."""
    for module in model.modules():
        for tensors, wrap in ((module._parameters, torch.nn.Parameter), (module._buffers, lambda x: x)):
            tensors.update({name: wrap(convert(x.detach())) for name, x in tensors.items() if x is not None})
    return model


def _one_pass(engine, call):
    """Fake tensors cannot be recorded. test_triton_plans.py runs plans on them."""
    y = call.plan.info.model(*call.inputs[0], **call.inputs[1]).detach()
    yield y.expand(call.settings.samples, *y.shape)


@pytest.fixture(autouse=True, scope="session")
def _fake_gpu():
    from fake_gpu import pretending

    from structdrop_fast._compiler.graph import Unplannable
    from structdrop_fast._kernels import select
    from structdrop_fast.mc._reduce.endings import Ending, Kind

    replaced = {
        "pytest.raises": lambda kind, **options: contextlib.suppress(kind),
        "pytest.warns": lambda kind, **options: contextlib.nullcontext(),
        "torch.nn.Module._apply": _apply,
        "structdrop_fast.mc._engine.Engine.run": _one_pass,
        "structdrop_fast.mc._reduce.resolve.Resolver._endings": lambda *_: (Ending(Kind.LOGITS),),
        "torch.compile": lambda model, **options: model,
        "torch.Generator": _Generator,
        "torch.autograd.grad": _gradients,
        "torch.Tensor.backward": _backward,
        "torch.Tensor.record_stream": mock.Mock(),
        "structdrop_fast._compiler.capture.cache.record": mock.Mock(side_effect=Unplannable("its tensors are fake")),
        "structdrop_fast.reference._masks.philox": lambda counter, seed: [sum(counter)] * 4,  # which saves most time
        "pointwise_cases.REPEATS": 2,
    }
    with contextlib.ExitStack() as stack:
        for name, value in replaced.items():
            stack.enter_context(mock.patch(name, value))
        stack.enter_context(mock.patch.object(select.load("cpu"), "missing", return_value="it is not built"))
        stack.enter_context(pretending(backends=("cuda", "triton")))
        yield
