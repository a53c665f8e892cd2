"""A command whose end is made sure of.

A command has the same user as its shepherd, so it can stop or kill it. Whenever a shepherd fails to do its part in
time, the whole sandbox is killed instead, so no command can outlive its timeout or hold up its caller.
"""

import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from egressgate.netpolicy.sandbox.backends.channel import RemoteProcess
from egressgate.netpolicy.sandbox.backends.commands import Command, ExitStatus

PATIENCE = 5
_TIME_TO_START = 60


class WatchedProcess(RemoteProcess):
    def __init__(
        self, door: socket.socket, command: Command, give_up: Callable[[], None], oom_kills: Callable[[], int]
    ) -> None:
        """`give_up` kills the sandbox, and `oom_kills` counts its processes that were killed for lack of memory."""
        self._give_up, self._oom_kills = give_up, oom_kills
        self._earlier_oom_kills = oom_kills()
        self._closed = threading.Event()
        self._settled = threading.Event()
        self._reading_since: float | None = None
        self._result = ExitStatus(0)
        with self._within(_TIME_TO_START):
            super().__init__(door, command)
        threading.Thread(target=self._watch, daemon=True).start()

    def output(self) -> Iterator[tuple[int, bytes]]:
        try:
            self._reading_since = time.monotonic()
            for piece in super().output():
                self._reading_since = None
                yield piece
                self._reading_since = time.monotonic()
        finally:
            self._reading_since = None

    def wait(self) -> ExitStatus:
        self._settled.wait()
        return self._result

    def kill(self) -> None:
        """Return once the command is dead."""
        if not self._ended.is_set():
            with self._within(PATIENCE):
                super().kill()
                self._settled.wait()

    def close(self) -> None:
        self._closed.set()
        super().close()

    def _watch(self) -> None:
        code = super().wait().code
        self._result = ExitStatus(code, code != 0 and self._oom_kills() > self._earlier_oom_kills)
        if self._status is None and not self._closed.is_set():
            self._give_up()
        self._settled.set()
        while not self._closed.wait(PATIENCE):
            if (since := self._reading_since) and time.monotonic() - since >= PATIENCE:
                self._give_up()

    @contextmanager
    def _within(self, seconds: float) -> Iterator[None]:
        timer = threading.Timer(seconds, self._give_up)
        timer.daemon = True
        timer.start()
        try:
            yield
        finally:
            timer.cancel()
