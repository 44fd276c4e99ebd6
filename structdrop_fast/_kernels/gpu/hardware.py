"""What a GPU has, and what PyTorch's settings let it do with float32 products."""

import functools
from typing import NamedTuple

import torch


class Hardware(NamedTuple):
    major: int  # of the compute capability. Triton uses tensor cores from 8 on.
    multiprocessors: int


@functools.cache
def of(device: torch.device) -> Hardware:
    if device.type != "cuda":
        return Hardware(9, 1)  # the interpreter takes all of Hopper's paths
    card = torch.cuda.get_device_properties(device)
    return Hardware(card.major, card.multi_processor_count)


def allows_tf32(device: torch.device) -> bool:
    """Whether PyTorch's own float32 convolutions may use TF32. Without cuDNN they are matrix products."""
    flags = torch.backends.cudnn.conv if torch.backends.cudnn.enabled else torch.backends.cuda.matmul  # type: ignore[attr-defined]
    return device.type != "cpu" and flags.fp32_precision == "tf32"


def allows_matmul_tf32(device: torch.device) -> bool:
    return device.type != "cpu" and torch.backends.cuda.matmul.fp32_precision == "tf32"
