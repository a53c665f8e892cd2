"""Standard output and error that never block, and the report of a bug of ours, which quotes no client.

A reader that stalls loses lines. It never stops the proxy.
"""

import io
import logging
import os
import queue
import select
import sys
import threading
import traceback
from collections.abc import Buffer, Callable
from contextlib import suppress

_BACKLOG = 20_000
_FLUSH_WAIT = 2.0

logger = logging.getLogger(__name__)

_reported: set[str] = set()


class LineWriter:
    """Writes to a descriptor from a thread of its own."""

    def __init__(self, descriptor: int, on_drop: Callable[[], None]) -> None:
        self._descriptor = descriptor
        self._on_drop = on_drop
        self._lines: queue.Queue[bytes] = queue.Queue(_BACKLOG)
        self._thread = threading.Thread(target=self._copy, name=f"descriptor {descriptor}", daemon=True)
        self._thread.start()

    def write(self, line: bytes) -> None:
        try:
            self._lines.put_nowait(line)
        except queue.Full:
            self._on_drop()

    def close(self) -> None:
        """Wait briefly for the remaining lines to be written."""
        with suppress(queue.Full):
            self._lines.put(b"", timeout=_FLUSH_WAIT)
            self._thread.join(_FLUSH_WAIT)

    def _copy(self) -> None:
        while line := self._lines.get():
            try:
                while line:
                    select.select([], [self._descriptor], [])  # Whoever shares it may have made it non-blocking.
                    line = line[os.write(self._descriptor, line) :]
            except OSError:
                self._on_drop()


class _QueuedStream(io.RawIOBase):
    def __init__(self, writer: LineWriter) -> None:
        self._writer = writer

    def writable(self) -> bool:
        return True

    def write(self, buffer: Buffer) -> int:
        if data := bytes(buffer):
            self._writer.write(data)
        return len(data)


_open_writers: list[LineWriter] = []


def flush_output() -> None:
    """Wait briefly for the queued lines, and make standard error an ordinary stream again. Call this last of all."""
    sys.stderr = sys.__stderr__
    while _open_writers:
        _open_writers.pop().close()


def never_blocking(descriptor: int, on_drop: Callable[[], None]) -> io.TextIOWrapper:
    """Return a text stream to use in place of standard output or error, until the process ends."""
    _open_writers.append(writer := LineWriter(descriptor, on_drop))
    return io.TextIOWrapper(io.BufferedWriter(_QueuedStream(writer)), errors="backslashreplace", line_buffering=True)


def unblock_stderr(on_drop: Callable[[], None]) -> None:
    """Send log lines, warnings and tracebacks through a queue."""
    blocking, sys.stderr = sys.stderr, never_blocking(2, on_drop)
    for handler in logging.getLogger().handlers:
        if isinstance(handler, logging.StreamHandler) and handler.stream is blocking:
            handler.setStream(sys.stderr)


def report_crash(error: BaseException) -> None:
    """Log each place that fails once. The exception's text is left out: it may quote a request."""
    frames = "".join(traceback.format_tb(error.__traceback__))
    if frames not in _reported:
        _reported.add(frames)
        logger.error(
            "Internal error (%s); the traffic was refused. Please report it.\n%s",
            type(error).__name__,
            frames,
        )
