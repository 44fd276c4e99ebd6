"""Small grey images as text, with no escape codes."""

from collections.abc import Sequence

from torch import Tensor

_BLOCKS = " \N{LIGHT SHADE}\N{MEDIUM SHADE}\N{DARK SHADE}\N{FULL BLOCK}"
_ASCII = " .:*#"


def side_by_side(images: Tensor, captions: Sequence[Sequence[str]], *, encoding: str | None) -> str:
    """Images (N, H, W) from 0 to 1 in a row, above their lines of caption, in characters that `encoding` has."""
    shades = _ASCII if b"?" in _BLOCKS.encode(encoding or "ascii", "replace") else _BLOCKS
    levels = (images * (len(shades) - 1)).round().long().tolist()
    # A character is about twice as high as it is wide.
    panels = [
        ["".join(2 * shades[level] for level in row) for row in image] + list(caption)
        for image, caption in zip(levels, captions, strict=True)
    ]
    width = max(len(line) for panel in panels for line in panel)
    return "\n".join("".join(f"  {line:{width}} " for line in lines).rstrip() for lines in zip(*panels, strict=True))
