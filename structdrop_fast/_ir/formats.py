"""The number formats in which a core may multiply. Sums, steps and stored maps stay in the op's own dtype."""

from typing import NamedTuple


class Format(NamedTuple):
    """An integer format divides by a scale and rounds: one scale for each output channel's weights, and one for each
    cell of the input under a single tap, or else for its map. A kernel may cut a map into parts with a scale each.
    """

    name: str
    bits: int  # roughly, of precision
    per_word: int = 1  # values in 32 bits
    limits: tuple[int, int] | None = None  # of the rounded inputs and weights
    by_norm: bool = False  # the limits are on norms, so that no sum overflows; or else on magnitudes
    # It rounds only the input's deviation from a centre, which is the input in a pass without dropout:
    # W x = W centre + W (x - centre). The core then reads the centre and its product too.
    centred: bool = False


# In the order of `Layer::Compute` in csrc/cpu/layer.h. csrc/cpu/dots.h has each one's instructions.
_TABLE = (
    Format("exact", 24),
    Format("int16", 12, 2, (32767, 32767), by_norm=True),
    Format("bf16", 9, 2),
    Format("int8", 8, 4, (127, 127), centred=True),
    Format("int7", 7, 4, (127, 63), centred=True),  # for x86 without VNNI, which adds pairs of products in 16 bits
)
FORMATS = {row.name: row for row in _TABLE}
EXACT = "exact"
