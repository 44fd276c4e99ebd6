"""The networks that people sample, from their own libraries and in their own dropout layers. They are untrained."""

import importlib
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from . import networks


class Entry(NamedTuple):
    make: Callable[[], nn.Module]
    channels: int  # 0 for tokens
    size: tuple[int, ...]
    task: Any = "classification"
    tiny_side: int = 32

    def build(self, tiny: bool) -> tuple[nn.Module, Tensor]:
        """The model and one example, in PyTorch's default layout."""
        if not self.channels:
            return self.make().eval(), torch.randint(1000, 2000, (1, 8 if tiny else self.size[0]))
        shape = (self.channels, *[min(side, self.tiny_side) if tiny else side for side in self.size])
        return networks.settle(self.make(), torch.randn(4, *shape)), torch.randn(1, *shape)


def _monai(name: str, *args: Any, **options: Any) -> nn.Module:
    return getattr(importlib.import_module("monai.networks.nets"), name)(*args, **options)


def _torchvision(name: str) -> nn.Module:
    return networks.channel_dropout_throughout(networks.from_torchvision(name))


def _smp(name: str, encoder: str = "resnet34") -> nn.Module:
    make = getattr(importlib.import_module("segmentation_models_pytorch"), name)
    return networks.channel_dropout_throughout(make(encoder, encoder_weights=None, classes=4))


class _HuggingFace(nn.Module):
    def __init__(self, family: str, head: str, **options: Any) -> None:
        super().__init__()
        library = importlib.import_module("transformers")
        self.model = getattr(library, f"{family}For{head}")(getattr(library, f"{family}Config")(**options))

    def forward(self, x: Tensor) -> Tensor:
        return self.model(x).logits


def _resnet18() -> nn.Module:
    options = {"depths": [2] * 4, "layer_type": "basic", "hidden_sizes": [64, 128, 256, 512], "num_labels": 10}
    return networks.channel_dropout_throughout(_HuggingFace("ResNet", "ImageClassification", **options))


def _vit() -> nn.Module:
    return importlib.import_module("timm").create_model("vit_small_patch16_224", proj_drop_rate=0.1)


def _segformer() -> nn.Module:
    return _HuggingFace("Segformer", "SemanticSegmentation", num_labels=19, hidden_dropout_prob=0.1, drop_path_rate=0.0)


def _unet3d() -> nn.Module:
    return _monai("UNet", 3, 1, 3, (16, 32, 64, 128, 256), (2,) * 4, num_res_units=2, dropout=0.1)


def _resnet1d() -> nn.Module:
    model = _monai("resnet18", spatial_dims=1, n_input_channels=12, num_classes=5)
    return networks.channel_dropout_throughout(model)


_PHOTO = (224, 224)
FIELD = {
    "unet2d": Entry(lambda: _smp("Unet"), 3, (256, 256), "segmentation"),
    "resnet50": Entry(lambda: _torchvision("resnet50"), 3, _PHOTO),
    "convnext_tiny": Entry(lambda: networks.from_torchvision("convnext_tiny", stochastic_depth_prob=0.3), 3, _PHOTO),
    "unet3d": Entry(_unet3d, 1, (64, 64, 64), "segmentation"),
    "efficientnet_b0": Entry(lambda: _torchvision("efficientnet_b0"), 3, _PHOTO),
    "hf_resnet18": Entry(_resnet18, 3, _PHOTO),
}
ATTENTION_AND_BILINEAR = {
    "segformer_b0": Entry(_segformer, 3, (256, 256), "segmentation"),
    "vit_small": Entry(_vit, 3, _PHOTO, tiny_side=224),
    "distilbert": Entry(lambda: _HuggingFace("DistilBert", "SequenceClassification", attention_dropout=0.0), 0, (64,)),
    "deeplabv3plus": Entry(lambda: _smp("DeepLabV3Plus", "resnet18"), 3, _PHOTO, "segmentation"),
}
# Others of the same families, to which no kernel was tuned.
RELATIVES = {
    "resnet1d": Entry(_resnet1d, 12, (2048,)),
    "mobilenet_v3": Entry(lambda: _torchvision("mobilenet_v3_large"), 3, _PHOTO),
    "densenet121": Entry(lambda: _torchvision("densenet121"), 3, _PHOTO),
    "basic_unet": Entry(lambda: _monai("BasicUNet", 2, 1, 3, dropout=0.1), 1, (192, 192), "segmentation"),
}
NETWORKS = FIELD | ATTENTION_AND_BILINEAR | RELATIVES
