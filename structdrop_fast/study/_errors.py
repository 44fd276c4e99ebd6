"""The errors that the command shows as one line, with no traceback, and the text that goes into a message."""

import sys
import warnings

from tqdm import tqdm

SOME_UNREADABLE = 3  # the exit status of a `predict` that finished without some images


class CommandError(Exception):
    """Something the user can mend. The message names the cause."""


class BusyError(CommandError):
    """Another process holds a lock."""


class DivergedError(CommandError):
    """A network's weights or predictions are not finite."""


def say(message: str) -> None:
    """On standard error, above any progress bar."""
    tqdm.write(printable(message), file=sys.stderr)


def warn(message: str) -> None:
    warnings.warn(printable(message), stacklevel=2)


def reason(error: Exception) -> str:
    """On one line, and without the path that an OSError quotes."""
    return " ".join((getattr(error, "strerror", None) or str(error) or type(error).__name__).split())


def printable(text: str) -> str:
    """Control characters and a file name's undecodable bytes, which XML and UTF-8 cannot hold, as escapes."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)
