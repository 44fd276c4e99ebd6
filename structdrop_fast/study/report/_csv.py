"""The rows of `structdrop predict`: valid UTF-8 whatever the names, and never a spreadsheet formula."""

import re
from collections.abc import Sequence
from pathlib import Path

HEADER = b"file,class,confidence,entropy,mutual_information\n"

_PLAIN_START = re.compile(r"\w")
# Where a spreadsheet may start a cell, also one that splits on semicolons or tabs, and then finds a formula's sign
# or its full-width form.
_FORMULA = re.compile(r"""(?:^|(?<=[;\t\r\n]))(?=[\s"']*[=+\-@\uff1d\uff0b\uff0d\uff20])""")
_NEGATIVE_INTEGER = re.compile(r"-[0-9]+")
# Python's stand-ins for undecodable bytes; NUL; and a backslash that would pass for the escape of either.
_NEEDS_ESCAPE = re.compile(r"[\udc80-\udcff\0]|\\(?=x[0-9a-f]{2})")


def is_ours(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(HEADER)) == HEADER


def row(file: str | int, label: str, numbers: Sequence[float]) -> bytes:
    safe = label if _NEGATIVE_INTEGER.fullmatch(label) else _FORMULA.sub("'", label)
    return _line([_file(file), _quoted(safe), *(f"{number + 0.0:.6g}" for number in numbers)])  # -0.0 + 0.0 is 0.0


def empty_row(file: str | int) -> bytes:
    return _line([_file(file), "", "", "", ""])


def _file(file: str | int) -> str:
    """`./` disarms a name and leaves it a path to the same file."""
    return str(file) if isinstance(file, int) else _quoted(file if _PLAIN_START.match(file) else f"./{file}")


def _quoted(text: str) -> str:
    text = _NEEDS_ESCAPE.sub(lambda match: f"\\x{ord(match[0]) & 0xFF:02x}", text)
    if re.fullmatch(r"[\w./-]+", text):
        return text
    return '"' + text.replace('"', '""') + '"'


def _line(cells: Sequence[str]) -> bytes:
    return f"{','.join(cells)}\n".encode(errors="backslashreplace")
