"""The error that the command shows as one line, with no traceback."""


class CommandError(Exception):
    """Something the user can mend. The message names the cause."""
