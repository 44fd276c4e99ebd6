"""Other families of networks. They may need a run of their own: make gpu-layers ARGS="-k more_networks"."""

import pytest

from ..networks import ZOO, settled, with_dropout_on
from .common import DRY, Timed, maps, needs_device
from .networks import race_network

pytestmark = [needs_device, pytest.mark.skipif(DRY, reason="too large for the interpreter")]


@pytest.mark.parametrize("name", ["efficientnet_b0", "convnext_tiny", "unet", "resnet18"])
def test_network(timed: Timed, name: str) -> None:
    model = settled(ZOO[name](224), 224)
    race_network(name, model, with_dropout_on(model), maps(1, 3, 224, 224), timed)
