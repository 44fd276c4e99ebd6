"""Each mask layer against torch's or torchvision's, with a clone as the floor."""

from collections.abc import Callable

import pytest
import torch

from .layers import OUR_LAYERS, PEER_LAYERS
from .race import Race
from .report import OURS

LAYOUTS = {"contiguous": torch.contiguous_format, "channels_last": torch.channels_last}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("kind", OUR_LAYERS)
def test_mask(run: Callable, record: Callable, tiny: bool, kind: str, layout: str) -> None:
    shape = (64, 4, 8, 8) if tiny else (64, 64, 32, 32)
    x = (1 + torch.rand(shape)).contiguous(memory_format=LAYOUTS[layout])
    library, make_peer = PEER_LAYERS[kind]
    ours, peer = OUR_LAYERS[kind](), make_peer()
    contenders = {OURS: lambda: ours(x), library: lambda: peer(x), "clone": x.clone}
    race = Race(f"{kind} mask, {'x'.join(map(str, shape))}, {layout}", contenders, yardsticks=("clone",))
    run(race, 31)
    for name in (OURS, library):
        assert 0 < race.first[name].count_nonzero() < x.numel()
    record(race.row)
