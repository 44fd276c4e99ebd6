"""The mask layers that are timed, and their peers."""

import importlib
from collections.abc import Callable

from torch import nn

import structdrop_fast as sd

P = 0.1

OUR_LAYERS: dict[str, Callable[[], nn.Module]] = {
    "element": lambda: sd.Dropout(P),
    "channel": lambda: sd.DropChannel2d(P),
    "block": lambda: sd.DropBlock2d(P, 3),
    "layer": lambda: sd.StochasticDepth(P),
}
PEER_LAYERS: dict[str, tuple[str, Callable[[], nn.Module]]] = {
    "element": ("torch", lambda: nn.Dropout(P)),
    "channel": ("torch", lambda: nn.Dropout2d(P)),
    "block": ("torchvision", lambda: importlib.import_module("torchvision.ops").DropBlock2d(P, 3)),
    "layer": ("torchvision", lambda: importlib.import_module("torchvision.ops").StochasticDepth(P, "row")),
}
