"""A network's predictions for a set of images, a batch at a time."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn
from tqdm import tqdm

from ...mc import MonteCarlo
from ..data._sets import Images
from ._checkpoint import centre

_BATCH_PIXELS = 128 * 32 * 32


@torch.no_grad()
def one_pass(model: nn.Module, mean: Tensor, images: Images) -> Tensor:
    """Logits (N, classes) of a model in eval mode, on the CPU."""
    return torch.cat([model(inputs).cpu() for _, inputs in batches(model, mean, images, None)])


def sampled(mc: MonteCarlo, mean: Tensor, images: Images, *, title: str, members: bool) -> Tensor:
    """Probabilities on the CPU: each sample's, (T, N, classes), or with `members` False their mean, (N, classes)."""
    parts = []
    for start, inputs in batches(mc.model, mean, images, title):
        probs = (mc.sample(inputs, first_example=start) / mc.temperature).softmax(2)
        parts.append((probs if members else probs.mean(0)).cpu())
    return torch.cat(parts, -2)


def batches(model: nn.Module, mean: Tensor, images: Images, title: str | None) -> Iterator[tuple[int, Tensor]]:
    """Each batch's first place and its input on the model's device. A title shows a progress bar."""
    device = next(model.parameters()).device
    mean, size = mean.to(device), max(1, _BATCH_PIXELS // mean[0].numel())
    with tqdm(desc=title, total=len(images), unit="image", disable=None if title else True, leave=False) as bar:
        for start in range(0, len(images), size):
            pixels = images.pixels[start : start + size]
            yield start, centre(pixels.to(device), mean)
            bar.update(len(pixels))
