"""The CPU's chains of layers, as plans use them."""

import pytest
import torch
from chain_cases import check_network
from support import assert_same


@pytest.mark.parametrize("first", range(0, 120, 20))
def test_random_networks(instruction_set, first):
    for seed in range(first, first + 20):
        check_network(seed)
