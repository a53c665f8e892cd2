"""A person at a terminal. The programs redraw only what changed, so their output is read through an emulator."""

import fcntl
import os
import re
import select
import subprocess
import termios
import time

import pyte

ENTER, DOWN = "\r", "\x1b[B"
_ROWS, _COLUMNS = 60, 160
_TIMEOUT = 60
_CURSOR = "[>\u203a\u276f]"
_UNKNOWN_TO_PYTE = re.compile(rb"\x1b\[[<>=?][\d;]*[umqn]")
"""Keyboard protocols and queries, which a plain terminal ignores."""


class Screen:
    def __init__(self, command, cwd, environment):
        self._master, slave = os.openpty()
        termios.tcsetwinsize(self._master, (_ROWS, _COLUMNS))
        self._cells = pyte.Screen(_COLUMNS, _ROWS)
        self._cells.write_process_input = self.press
        self._stream = pyte.ByteStream(self._cells)
        self._written, self._is_open = b"", True
        self._process = subprocess.Popen(
            command,
            cwd=cwd,
            env=environment | {"TERM": "xterm-256color"},
            start_new_session=True,
            preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
            **dict.fromkeys(("stdin", "stdout", "stderr"), slave),
        )
        os.close(slave)

    @property
    def text(self):
        return "\n".join(line.rstrip() for line in self._cells.display if line.strip())

    def shows(self, pattern):
        return re.search(pattern, self.text, re.MULTILINE)

    def expect(self, pattern):
        found = self._wait(lambda: self.shows(pattern), _TIMEOUT)
        assert found, f"{pattern} never came:\n{self.text}"
        return found

    def press(self, keys):
        os.write(self._master, keys.encode())

    def press_until(self, keys, is_done):
        """Press again if nothing happens, since a dialog ignores keys in its first moments."""
        for _ in range(_TIMEOUT):
            self.press(keys)
            if self._wait(is_done, 1):
                return
        raise AssertionError(f"{keys!r} had no effect:\n{self.text}")

    def choose(self, option):
        """Move to an option and take it. A dialog that has only just opened may put its cursor back."""
        self.expect(option)
        self.press_until(DOWN, lambda: self._stays(rf"{_CURSOR}\s+{option}"))
        self.answer(option)

    def answer(self, question, keys=ENTER):
        self.expect(question)
        self.press_until(keys, lambda: not self.shows(question))

    def enter(self, line):
        """Paste a line, and send it. Typed this fast, its Enter would be taken for a part of a paste."""
        self.press(f"\x1b[200~{line}\x1b[201~")
        self.expect(rf"{_CURSOR}\s+{re.escape(line)}")
        self.press(ENTER)

    def enter_until(self, line, success, *, unless):
        """Enter a line again each time that the program says it came too early."""
        for _ in range(_TIMEOUT):
            refusals = self.text.count(unless)
            self.enter(line)
            self._wait(lambda before=refusals: self.shows(success) or self.text.count(unless) > before, _TIMEOUT)
            if self.text.count(unless) == refusals or self._wait(lambda: self.shows(success), 1):
                break
        self.expect(success)

    def ended(self):
        """Return all that was written, once the command has succeeded."""
        self._wait(lambda: False, _TIMEOUT)
        assert not self._is_open, f"It did not end:\n{self.text}"
        assert self._process.wait(_TIMEOUT) == 0, self.text
        return self._written.decode(errors="replace")

    def close(self):
        self._process.terminate()
        os.close(self._master)
        self._process.wait(_TIMEOUT)

    def _stays(self, pattern):
        return self.shows(pattern) and not self._wait(lambda: not self.shows(pattern), 1)

    def _wait(self, check, seconds):
        deadline = time.monotonic() + seconds
        while not (result := check()) and self._is_open and (left := deadline - time.monotonic()) > 0:
            if select.select([self._master], [], [], left)[0]:
                self._read()
        return result

    def _read(self):
        time.sleep(0.03)  # A frame comes in many pieces, and each look at the screen takes milliseconds.
        try:
            data = os.read(self._master, 2**16)
        except OSError:
            self._is_open = False
        else:
            self._written += data
            self._stream.feed(_UNKNOWN_TO_PYTE.sub(b"", data))
