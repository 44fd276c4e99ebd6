"""Random shifts and flips of a whole batch, as one gather."""

from collections.abc import Collection

import torch
import torch.nn.functional as F
from torch import Tensor


def augment(images: Tensor, kinds: Collection[str]) -> Tensor:
    """Centred images (N, C, H, W), moved by torch's generator. The result is channels-last.

    "crop" pads each side with zeros, an eighth as wide as the image, and crops to the old size. "flip" mirrors half
    the images left to right.
    """
    if not kinds:
        return images
    count, channels, height, width = images.shape
    device = images.device
    top, left = (height // 8, width // 8) if "crop" in kinds else (0, 0)
    rows = torch.arange(height, device=device) + torch.randint(2 * top + 1, (count, 1), device=device)
    columns = torch.arange(width, device=device) + torch.randint(2 * left + 1, (count, 1), device=device)
    if "flip" in kinds:
        columns = torch.where(torch.rand(count, 1, device=device) < 0.5, columns.flip(1), columns)
    padded = F.pad(images.permute(0, 2, 3, 1), (0, 0, left, left, top, top))
    rows = rows + padded.shape[1] * torch.arange(count, device=device)[:, None]
    pixels = rows[:, :, None] * padded.shape[2] + columns[:, None, :]
    moved = padded.reshape(-1, channels).index_select(0, pixels.flatten())
    return moved.view(count, height, width, channels).permute(0, 3, 1, 2)
