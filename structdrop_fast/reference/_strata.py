"""Stratified masks: a unit's numbers in T samples are evenly spaced, and come in an order drawn for that unit."""

import torch
from torch import Tensor

from .._keys.key import SAMPLES
from .._keys.strata import least_prime
from ._philox import WORD, Words, philox

START_TAG, ORDER_TAG = 1 << 27, 2 << 27  # in the counter's third word
HALF = 0xFFFF


def stratified_numbers(counter: Words, seed: Tensor, strata: int, channels: int) -> Tensor:
    """The 32-bit numbers of each word's first `channels` channels, along a new last axis.

    `counter` is (position, example, sample, site_word). A unit's start is uniform and independent of its order, so its
    number is exactly uniform in every sample.
    """
    position, example, sample, site_word = (part.unsqueeze(-1) for part in counter)
    calls = (channels + 7) // 8  # for the start's high halves, and as many for its low ones
    high = START_TAG + torch.arange(calls, device=seed.device) * SAMPLES
    field = torch.cat([high, high + 4 * SAMPLES, high.new_full((1,), ORDER_TAG)]) + strata
    words = torch.stack(philox((position, example, field, site_word), seed), dim=-1)
    halves = torch.stack([words & HALF, words >> 16], dim=-1).flatten(-3)
    start = (halves[..., :channels] << 16) + halves[..., 8 * calls : 8 * calls + channels]
    k0, k1, k2, k3 = words[..., -1, :].split(1, dim=-1)
    channel = torch.arange(channels, device=seed.device)
    turn_key = (k2 + channel * k3) & HALF
    # Without the square, evenly spaced channels would have evenly spaced factors.
    factor_key = ((k0 + channel * k1) ^ (turn_key * turn_key)) & HALF
    rank = rank_of(sample, factor_key, turn_key, strata)
    return (start + (rank << 32) // strata) & WORD


def rank_of(sample: Tensor, factor_key: Tensor, turn_key: Tensor, strata: int) -> Tensor:
    """The sample's place in the permutation of range(strata) that two 16-bit keys choose.

    Multiplying by a random factor modulo a prime makes the distance between any two samples uniform. The prime has a
    few more residues than there are samples; the lowest stay unused, and the gaps that they leave are closed.
    """
    prime = least_prime(strata)
    gaps = prime - strata
    factor = 1 + (factor_key * (prime - 1) >> 16)
    turned = (sample + (turn_key * strata >> 16)) % strata
    image = factor * (gaps + turned) % prime
    rank = image
    for unused in range(gaps):
        rank = rank - (factor * unused % prime < image).long()
    return rank
