"""A conversation in the terminal."""

import sys
from contextlib import closing, suppress
from typing import TYPE_CHECKING

from ..runtime.errors import UsageError
from ..runtime.logging_utils import log_info
from .formatting import escape_control_characters

if TYPE_CHECKING:
    from ..commands.chat import ChatSession


def show_reply(chat: "ChatSession", message: str) -> None:
    try:
        with closing(chat.stream(message)) as chunks:
            for chunk in chunks:
                print(escape_control_characters(chunk), end="", flush=True)
    except KeyboardInterrupt:
        if not sys.stdin.isatty():
            raise
    except UsageError as error:
        if not sys.stdin.isatty():
            raise
        log_info(str(error))
    print(flush=True)


def run_chat_repl(chat: "ChatSession") -> None:
    """Reply to each line of standard input, so that a script can pipe messages in."""
    is_terminal = sys.stdin.isatty()
    if is_terminal:
        with suppress(ImportError):
            import readline  # noqa: F401  Importing it gives `input` line editing.
        log_info("/clear starts again, Ctrl-C stops a reply, and Ctrl-D ends.")
    while True:
        try:
            line = input("> " if is_terminal else "")
        except EOFError:
            return
        message = line.encode(errors="surrogateescape").decode(errors="replace").strip().lstrip("\ufeff")
        if message == "/clear":
            chat.clear()
        elif message:
            show_reply(chat, message)
