"""A model with its dropout on, in ONNX Runtime and in OpenVINO, on torch's number of threads."""

import copy
import functools
import importlib
import types
import warnings
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor, nn

from structdrop_fast.nn._sites import stochastic_layers


class _SpelledOut(nn.Module):
    """A dropout layer as uniform noise and a product, since these engines turn ONNX's Dropout into nothing."""

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.keep = 1 - float(vars(layer)["p"])
        self.own_axes = {"StochasticDepth": 1, "Dropout": None}.get(type(layer).__name__, 2)

    def forward(self, x: Tensor) -> Tensor:
        if self.keep == 1:
            return x
        sizes = list(map(int, x.shape[: self.own_axes]))
        return x * (torch.rand(sizes + [1] * (x.dim() - len(sizes))).lt(self.keep).float() / self.keep)


def export(model: nn.Module, x: Tensor, path: Path) -> Path:
    model = copy.deepcopy(model)
    layers = set(stochastic_layers(model))
    for name in [name for name, module in model.named_modules() if module in layers]:
        model.set_submodule(name, _SpelledOut(model.get_submodule(name)))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about tracing, which is meant: the shape is fixed
        torch.onnx.export(model.eval(), (x,), path, dynamo=False, input_names=["x"], opset_version=17)
    return path


def onnx_runtime(model: Path | bytes, **settings: object) -> Callable[[Tensor], Tensor]:
    """A function from the model's input to its first output. `settings` go to the session."""
    library = importlib.import_module("onnxruntime")
    options = library.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.force_spinning_stop", "1")  # or its threads would slow the next contender
    session = library.InferenceSession(model, options, **settings)
    name = session.get_inputs()[0].name
    return lambda x: torch.from_numpy(session.run(None, {name: x.numpy()})[0])


def narrow(path: Path, x: Tensor) -> dict[str, Callable[[Tensor], Tensor]]:
    """Both engines in int8, calibrated on the very input, and OpenVINO in bfloat16 if it can, whatever the error."""
    tools, int8 = importlib.import_module("onnxruntime.quantization"), path.with_suffix(".int8.onnx")
    reader = types.SimpleNamespace(get_next=functools.partial(next, iter([{"x": x.numpy()}]), None))
    products = ["Conv", "ConvTranspose", "MatMul", "Gemm"]
    tools.quantize_static(
        path, int8, reader, per_channel=True, activation_type=tools.QuantType.QUInt8, op_types_to_quantize=products
    )
    runs = {"ONNX Runtime, int8": onnx_runtime(int8), "OpenVINO, int8": openvino(int8, None)}
    if "BF16" in importlib.import_module("openvino").Core().get_property("CPU", "OPTIMIZATION_CAPABILITIES"):
        runs["OpenVINO, bf16"] = openvino(path, "bf16")
    return runs


def openvino(path: Path, precision: str | None = "f32") -> Callable[[Tensor], Tensor]:
    options = {
        **({"INFERENCE_PRECISION_HINT": precision} if precision else {}),
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
    }
    compiled = importlib.import_module("openvino").Core().compile_model(path, "CPU", options)
    return lambda x: torch.from_numpy(compiled(x.numpy())[0])
