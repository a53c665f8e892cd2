"""Lending the user's terminal to a command in a sandbox, and getting it back as it was."""

import os
import signal
import termios
import tty
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

_USUAL_SIZE = (24, 80)
RESET = "\x1b[0m\x1b[?25h\x1b[?1047l\x1b[?1000l\x1b[?1002l\x1b[?1003l\x1b[?1006l\x1b[?2004l"
"""What a full-screen program would have sent, had it not been killed: colours, cursor, screen, mouse and pasting."""


def size() -> tuple[int, int]:
    for descriptor in (0, 1, 2):
        with suppress(termios.error):
            if all(found := termios.tcgetwinsize(descriptor)):
                return found
    return _USUAL_SIZE


def variables() -> dict[str, str]:
    return {"TERM": "xterm"} | {name: os.environ[name] for name in ("TERM", "COLORTERM") if name in os.environ}


@contextmanager
def raw() -> Iterator[None]:
    """Pass every key on, Ctrl-C and Ctrl-Z too, so that the sandbox's own terminal acts on them."""
    if not os.isatty(0):
        yield
        return
    before = tty.setraw(0, termios.TCSANOW)
    try:
        yield
    finally:
        with suppress(termios.error):  # The terminal may have hung up.
            termios.tcsetattr(0, termios.TCSANOW, before)
            # A command can make a terminal type an answer, which the user's own shell must not read.
            termios.tcflush(0, termios.TCIFLUSH)


def on_resize(resize: Callable[[int, int], None]) -> None:
    signal.signal(signal.SIGWINCH, lambda *_: resize(*size()))
    resize(*size())
