"""The package's exceptions, and helpers for their messages."""

import difflib


class UsageError(ValueError):
    """An error that the user can fix. The command line prints it without a traceback."""


def truncate_message(error: object, limit: int = 400) -> str:
    return " ".join(str(error).split())[:limit]


def suggest_name(name: str, valid_names: list[str]) -> str:
    close_matches = difflib.get_close_matches(name.lower(), valid_names, 1)
    return f"Did you mean {close_matches[0]}?" if close_matches else f"Choose from {', '.join(valid_names)}."


class SignalInterrupt(KeyboardInterrupt):
    """A signal stopped the command."""

    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(message)
        self.signal_number = signal_number
