"""The errors that the command shows as one line, with no traceback."""

SOME_UNREADABLE = 3  # the exit status of a `predict` that finished without some images


class CommandError(Exception):
    """Something the user can mend. The message names the cause."""


class DivergedError(CommandError):
    """A network's weights or predictions are not finite."""


def reason(error: Exception) -> str:
    """On one line, and without the path that an OSError quotes."""
    return " ".join((getattr(error, "strerror", None) or str(error) or type(error).__name__).split())
