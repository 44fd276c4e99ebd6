"""What PyTorch's settings say about float32 products on a GPU."""

import torch


def allows_tf32(device: torch.device) -> bool:
    """Whether PyTorch's own float32 convolutions may use TF32. The older `allow_tf32` sets this flag too."""
    return device.type != "cpu" and torch.backends.cudnn.conv.fp32_precision == "tf32"  # type: ignore[attr-defined]
