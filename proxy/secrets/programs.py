"""Running a program that prints a secret, with a limit on the whole of its time and on its output. This blocks."""

import os
import selectors
import signal
import subprocess
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from egressgate.proxy.common.errors import EgressError
from egressgate.proxy.common.units import format_size

MAX_OUTPUT = 2**16


class ProgramFailed(EgressError):
    """The text says what the program did, and quotes none of its output."""


class Program:
    """Runs one program at a time, which another thread may kill."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._process: subprocess.Popen[bytes] | None = None

    def run(
        self, command: Sequence[str], seconds: float, given: bytes = b"", environment: Mapping[str, str] | None = None
    ) -> bytes:
        """Return what the program prints. `given` is its input, which must be small enough for a pipe to hold."""
        pipe, deadline = subprocess.PIPE, time.monotonic() + seconds
        with subprocess.Popen(
            command,
            0,
            cwd=self._folder,
            stdin=pipe,
            stdout=pipe,
            stderr=subprocess.DEVNULL,
            env=environment,
            start_new_session=True,
        ) as process:
            assert process.stdin
            assert process.stdout
            self._process = process
            try:
                with suppress(BrokenPipeError), process.stdin:
                    process.stdin.write(given)
                output = _read(process.stdout.fileno(), deadline)
                status = process.wait(deadline - time.monotonic())
            except (TimeoutError, subprocess.TimeoutExpired):
                raise ProgramFailed("took too long") from None
            finally:
                if process.returncode is None:
                    self.kill()
                self._process = None
        if status:
            raise ProgramFailed(f"exited with status {status}")
        return output

    def kill(self) -> None:
        """Kill the program, if it is running, with all that it has started."""
        if process := self._process:
            with suppress(OSError):
                os.killpg(process.pid, signal.SIGKILL)


def _read(pipe: int, deadline: float) -> bytes:
    output = b""
    with selectors.DefaultSelector() as selector:
        selector.register(pipe, selectors.EVENT_READ)
        while len(output) <= MAX_OUTPUT:
            if (left := deadline - time.monotonic()) <= 0 or not selector.select(left):
                raise TimeoutError
            if not (piece := os.read(pipe, MAX_OUTPUT)):
                return output
            output += piece
    raise ProgramFailed(f"printed over {format_size(MAX_OUTPUT)}")
