"""Seeing a command through: it gets its input, gives its output, and is killed when time is up."""

import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from contextlib import suppress

from msgspec import Struct

from egressgate.netpolicy.sandbox.backends.commands import STDERR, Process
from egressgate.proxy.common.errors import SetupError

type Sink = Callable[[bytes], object]
"""A function that takes a command's output. It must not block once the command has ended."""

KILLED = 137
_END_OF_INPUT = b"\x04"


class CommandEnding(Struct, frozen=True):
    exit_code: int
    timed_out: bool
    out_of_memory: bool


class Supervised:
    def __init__(self, process: Process, deadline: float, stdout: Sink, stderr: Sink) -> None:
        self.process = process
        self.deadline = deadline
        self._timed_out = False
        self._failure: Exception | None = None
        self._timer = threading.Timer(deadline - time.monotonic(), self._time_out)
        self._timer.daemon = True
        self._timer.start()
        self.output_ended = Future[None]()
        threading.Thread(target=self._copy_output, args=(stdout, stderr), daemon=True).start()

    def feed(self, chunks: Iterable[bytes], *, terminal: bool = False) -> None:
        """Send the chunks to the command in the background, and then end its input. A terminal's ends with Ctrl-D."""

        def copy() -> None:
            with suppress(OSError, ValueError):
                try:
                    for chunk in chunks:
                        self.process.write(chunk)
                finally:
                    self.process.write(_END_OF_INPUT) if terminal else self.process.close_input()

        threading.Thread(target=copy, daemon=True).start()

    def wait(self) -> CommandEnding:
        status = self.process.wait()
        # The whole sandbox may have the same deadline, and its timer may have come first.
        timed_out = self._timed_out or (status.code == KILLED and time.monotonic() >= self.deadline)
        self._timer.cancel()
        self.output_ended.result()
        if self._failure:
            raise SetupError(f"Output was lost on its way from the sandbox ({self._failure}).") from self._failure
        return CommandEnding(status.code, timed_out, status.out_of_memory)

    def close(self) -> None:
        """Kill the command if it still runs, and release its streams."""
        self._timer.cancel()
        self.process.kill()
        self.process.close()

    def _time_out(self) -> None:
        self._timed_out = True
        self.process.kill()

    def _copy_output(self, stdout: Sink, stderr: Sink) -> None:
        try:
            for stream, data in self.process.output():
                (stderr if stream == STDERR else stdout)(data)
        except Exception as error:
            self._failure = error
            self.close()
        finally:
            self.output_ended.set_result(None)
