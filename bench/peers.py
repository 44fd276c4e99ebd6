"""The mean of Monte Carlo probabilities, as it is computed without this package.

Every function takes a model in torch's and torchvision's layers, with dropout on and BatchNorm in eval mode.
"""

import copy
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from . import engines
from .race import Call


def only(output: Any) -> Any:
    """torchvision's segmentation models put their result in a dict."""
    return output["out"] if isinstance(output, dict) else output


def channels_last(x: Tensor) -> torch.memory_format:
    return {4: torch.channels_last, 5: torch.channels_last_3d}.get(x.dim(), torch.contiguous_format)


def in_chunks(
    model: Callable[[Tensor], Any],
    x: Tensor,
    samples: int,
    chunk: int,
    wrap: Callable[[Any], Any] = lambda function: function,
    dense: bool = False,
) -> Call:
    """`chunk` samples in each pass, channels-last unless `dense`. `wrap` may compile the pass."""
    if samples % chunk:
        raise ValueError(f"{samples} samples do not divide into chunks of {chunk}")
    x = x.contiguous(memory_format=torch.contiguous_format if dense else channels_last(x))

    @wrap
    def sum_of_chunk(images: Tensor) -> Tensor:
        probabilities = only(model(torch.cat([images] * chunk) if chunk > 1 else images)).softmax(1, torch.float32)
        return probabilities.unflatten(0, (chunk, -1)).sum(0) if chunk > 1 else probabilities

    @torch.no_grad()
    def mean() -> Tensor:
        total = sum_of_chunk(x)
        for _ in range(samples // chunk - 1):
            total += sum_of_chunk(x)
        return total / samples

    return mean


def eager(model: nn.Module, x: Tensor, samples: int, chunks: Iterable[int]) -> dict[str, Call]:
    return {
        "PyTorch, looped" if chunk == 1 else f"PyTorch, chunks of {chunk}": in_chunks(model, x, samples, chunk)
        for chunk in chunks
    }


def compiled(model: nn.Module, x: Tensor, samples: int, chunk: int, **options: Any) -> Call:
    """`in_chunks` as one graph, with the weights frozen into it. `options` go to torch.compile."""
    from torch._inductor import config

    config.freezing = True  # Dynamo reads it too, so it cannot be an option of one compilation
    return in_chunks(model, x, samples, chunk, torch.compile(**{"fullgraph": True, "dynamic": False, **options}))


def onnx_runtime(model: nn.Module, x: Tensor, samples: int, chunk: int) -> Call:
    images = torch.cat([x] * chunk).contiguous()
    program: Any = torch.onnx.export(model, (images,), dynamo=True, verbose=False)
    run = engines.onnx_runtime(program.model_proto.SerializeToString(), disabled_optimizers=["EliminateDropout"])

    def mean() -> Tensor:
        logits = torch.cat([run(images) for _ in range(samples // chunk)])
        return logits.softmax(1).unflatten(0, (samples, -1)).mean(0)

    return mean


def baal(model: nn.Module, x: Tensor, samples: int, batched: bool) -> Call:
    from baal.bayesian.dropout import MCDropoutModule
    from baal.modelwrapper import ModelWrapper, TrainingArgs

    arguments = TrainingArgs(use_cuda=x.is_cuda, replicate_in_memory=batched)
    wrapper = ModelWrapper(MCDropoutModule(copy.deepcopy(model)).eval(), arguments)
    x = x.contiguous()  # baal takes a view of it; channels-last weights make every later map channels-last
    return lambda: wrapper.predict_on_batch(x, samples).softmax(1, torch.float32).mean(-1)


def torch_uncertainty(model: nn.Module, x: Tensor, samples: int, batched: bool) -> Call:
    from torch_uncertainty.methods import mc_dropout

    wrapper = mc_dropout(copy.deepcopy(model), samples, on_batch=batched).eval()
    return torch.no_grad()(lambda: wrapper(x).softmax(1, torch.float32).unflatten(0, (samples, -1)).mean(0))
