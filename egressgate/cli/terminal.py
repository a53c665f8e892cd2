"""Lending the user's terminal to a command in a sandbox, getting it back as it was, and asking questions on it."""

import fcntl
import math
import os
import select
import signal
import termios
import time
import tty
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress

from egressgate.proxy.common.text import escape_controls

_USUAL_SIZE = (24, 80)
RESET = (
    "\x18\x1b\\\x0f\x1b(B"  # An unfinished sequence, and the character set.
    "\x1b[0m\x1b[?25h\x1b[?1047l\x1b[?7h\x1b[4l\x1b7\x1b[r\x1b8"  # Colours, cursor, screen, wrapping and scrolling.
    "\x1b[?1000l\x1b[?1002l\x1b[?1003l\x1b[?1004l\x1b[?1006l\x1b[?2004l\x1b[<99u"  # Mouse, focus, pasting and keys.
)
"""This undoes the modes that a program may have left on, because it was killed or in order to disguise what follows."""
_SILENCE, _TIME_TO_FALL_SILENT = 0.25, 5


class NoReply(Exception):
    """A question got no answer: the input ended, never fell silent, or did not come in time."""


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


@contextmanager
def occupied() -> Iterator[None]:
    """Mark our terminal as one that a sandbox writes to. The mark is a lock, so it ends with this process."""
    with ExitStack() as stack:
        for descriptor in filter(os.isatty, (0, 1, 2)):
            with suppress(OSError):
                fcntl.lockf(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
                stack.callback(_unlock, descriptor)
        yield


def is_occupied() -> bool:
    """Return whether another process has lent our terminal to a sandbox, as a job in the background may have."""
    try:
        fcntl.lockf(1, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    _unlock(1)
    return False


def _unlock(descriptor: int) -> None:
    with suppress(OSError):
        fcntl.lockf(descriptor, fcntl.LOCK_UN)


def has_person() -> bool:
    """Return whether we can ask a question: our streams are a terminal, and we are not a job in its background."""
    try:
        return os.isatty(1) and os.isatty(2) and os.tcgetpgrp(0) == os.getpgrp()
    except OSError:
        return False


def ask(question: str, choices: Sequence[str], default: str | None = None, seconds: float = math.inf) -> str:
    """Return the choice that is typed, as its word or its first letter, and then Enter. Raise `NoReply`.

    Only what is typed after the question counts.
    """
    answers = {text: word for word in choices for text in (word, word[0])} | ({"": default} if default else {})
    shown = ", ".join(f"[{word[0].upper() if word == default else word[0]}]{word[1:]}" for word in choices)
    deadline = time.monotonic() + seconds
    try:
        while True:
            _discard_input()
            print(f"{escape_controls(question)} {shown}: ", end="", flush=True)
            if not (line := _read_by(deadline)):
                raise NoReply
            if answer := answers.get(line.decode(errors="replace").strip().lower()):
                return answer
    except (NoReply, KeyboardInterrupt):
        print()
        raise
    except (OSError, termios.error):  # The terminal has hung up.
        raise NoReply from None


def _discard_input() -> None:
    """Read until the terminal falls silent. Its replies to what a sandbox asked of it may still be on their way."""
    before, deadline = tty.setcbreak(0, termios.TCSAFLUSH), time.monotonic() + _TIME_TO_FALL_SILENT
    try:
        while _read_by(time.monotonic() + _SILENCE):
            if time.monotonic() > deadline:
                raise NoReply
    finally:
        termios.tcsetattr(0, termios.TCSAFLUSH, before)


def _read_by(deadline: float) -> bytes:
    seconds = None if deadline == math.inf else max(0, deadline - time.monotonic())
    return os.read(0, 4096) if select.select([0], [], [], seconds)[0] else b""
