"""Passing a command's output on to the caller's files.

A file may be full, closed or never read, so it is written only from a thread that nothing has to wait for without a
time limit. Output is either written whole or reported as lost.
"""

import io
import select
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import BinaryIO, NamedTuple

_MAX_KEPT = 10 * 2**20
_BACKLOG = 2**20
_MAX_BACKLOG = 64 * 2**20
_POLL_SECONDS = 0.25
_MIN_FLUSH_SECONDS = 2


class Loss(NamedTuple):
    stream: str
    cause: BaseException

    def __str__(self) -> str:
        reason = getattr(self.cause, "strerror", None) or str(self.cause) or type(self.cause).__name__
        hint = " Give a binary file, such as sys.stdout.buffer." * isinstance(self.cause, TypeError)
        return f"Output was lost: {self.stream} could not be written ({reason}).{hint}"


class Output:
    """Writes to files in the order in which it is given their data, which matters when two of them are one."""

    def __init__(self, command_is_running: Callable[[], bool] = lambda: False) -> None:
        self.loss: Future[Loss] = Future()
        """This future completes when output is first lost."""
        self._command_is_running = command_is_running
        self._changed = threading.Condition()
        self._queue: deque[tuple[str, BinaryIO, bytes]] = deque()
        self._backlog, self._limit = 0, _BACKLOG
        self._broken: set[str] = set()
        self._closed = False
        threading.Thread(target=self._write_queue, daemon=True).start()

    def write(self, stream: str, file: BinaryIO, data: bytes) -> None:
        """Queue the data. While the files are behind, this waits, and so holds the command back.

        It stops waiting when the command ends, since Docker soon afterwards drops what it could not hand over.
        """
        while not self._wait_until(lambda: self._backlog < self._limit or self.loss.done(), _POLL_SECONDS):
            if not self._command_is_running():
                self._limit = self._backlog + _BACKLOG
        with self._changed:
            if self._backlog > _MAX_BACKLOG:
                self._lose(stream, TimeoutError("its reader fell too far behind"))
            elif not self._closed:
                self._queue.append((stream, file, data))
                self._backlog += len(data)
                self._changed.notify_all()

    def finish(self, seconds: float) -> Loss | None:
        """Wait this long, and at least a moment, for the rest to be written. Then close, and return the first loss."""
        with self._changed:
            if not self._wait_until(lambda: not self._queue, max(seconds, _MIN_FLUSH_SECONDS)):
                self._lose(self._queue[0][0], TimeoutError("its reader had not taken it all by the timeout"))
        self.close()
        return self.loss.result() if self.loss.done() else None

    def close(self) -> None:
        """Stop writing. A write that has begun may still finish."""
        with self._changed:
            self._closed = True
            self._changed.notify_all()

    def _write_queue(self) -> None:
        while self._wait_until(lambda: bool(self._queue) or self._closed, None) and not self._closed:
            stream, file, data = self._queue[0]
            try:
                if stream not in self._broken:
                    _write_whole(file, data)
            except BaseException as error:  # The file is the caller's, and may raise anything.
                self._lose(stream, error)
            with self._changed:
                self._queue.popleft()
                self._backlog -= len(data)
                self._limit = max(_BACKLOG, self._limit - len(data))
                self._changed.notify_all()

    def _wait_until(self, condition: Callable[[], bool], seconds: float | None) -> bool:
        with self._changed:
            return self._changed.wait_for(condition, seconds)

    def _lose(self, stream: str, cause: BaseException) -> None:
        with self._changed:
            self._broken.add(stream)
            if not self.loss.done():
                self.loss.set_result(Loss(stream, cause))


class Stream:
    """One of a command's two streams. It goes to a file; with none, a bounded amount of it is kept."""

    def __init__(self, name: str, file: BinaryIO | None, output: Output) -> None:
        self._name, self._file, self._output = name, file, output
        self._kept = io.BytesIO()
        self.truncated = False

    def __call__(self, data: bytes) -> None:
        if self._file is None:
            self.truncated |= self._kept.write(data[: _MAX_KEPT - self._kept.tell()]) < len(data)
        else:
            self._output.write(self._name, self._file, data)

    @property
    def text(self) -> str:
        return self._kept.getvalue().decode(errors="replace")


def _write_whole(file: BinaryIO, data: bytes) -> None:
    if type(file) is io.BufferedWriter:
        # A stalled write would keep the buffer's lock, and then the file could not be closed, nor Python exit.
        file.flush()
        file = file.raw
    while data:
        written: int | None = file.write(data)
        if written is None and isinstance(file, io.RawIOBase):  # It is non-blocking, and full.
            waiter = select.poll()
            waiter.register(file, select.POLLOUT)
            waiter.poll()
        elif written == 0:
            raise OSError("it takes no more")
        else:
            data = data[written:] if type(written) is int else b""
    file.flush()
