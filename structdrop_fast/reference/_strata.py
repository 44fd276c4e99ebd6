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
    position, example, sample, site_word = counter

    def random(field: int) -> Tensor:
        return torch.stack(
            philox((position, example, torch.full_like(site_word, field + strata), site_word), seed), dim=-1
        )

    def halves(first_call: int) -> Tensor:
        words = torch.cat([random(START_TAG + (first_call + i) * SAMPLES) for i in range((channels + 7) // 8)], dim=-1)
        return torch.stack([words & HALF, words >> 16], dim=-1).flatten(-2)[..., :channels]

    start = (halves(0) << 16) + halves(4)
    k0, k1, k2, k3 = random(ORDER_TAG).split(1, dim=-1)
    channel = torch.arange(channels, device=seed.device)
    turn_key = (k2 + channel * k3) & HALF
    # Without the square, evenly spaced channels would have evenly spaced factors.
    factor_key = ((k0 + channel * k1) ^ (turn_key * turn_key)) & HALF
    rank = rank_of(sample.unsqueeze(-1), factor_key, turn_key, strata)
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
