"""Philox4x32-10 (Salmon, Moraes, Dror and Shaw, 2011), with 32-bit words held in int64 tensors."""

from torch import Tensor

WORD = 0xFFFFFFFF

Words = tuple[Tensor, Tensor, Tensor, Tensor]


def philox(counter: Words, seed: Tensor) -> Words:
    """Four random words for each counter. The key is the seed's low word, then its high word."""
    c0, c1, c2, c3 = counter
    k0, k1 = _split(seed)
    for _ in range(10):
        # A product may wrap to a negative int64; its 64 bits are right all the same.
        low0, high0 = _split(c0 * 0xD2511F53)
        low1, high1 = _split(c2 * 0xCD9E8D57)
        c0, c1, c2, c3 = high1 ^ c1 ^ k0, low1, high0 ^ c3 ^ k1, low0
        k0, k1 = (k0 + 0x9E3779B9) & WORD, (k1 + 0xBB67AE85) & WORD
    return c0, c1, c2, c3


def _split(value: Tensor) -> tuple[Tensor, Tensor]:
    return value & WORD, (value >> 32) & WORD
