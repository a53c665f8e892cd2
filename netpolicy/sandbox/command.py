"""A command that has started in a sandbox: its input, its output, its time limit and its result."""

import io
import select
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, BinaryIO, NamedTuple, Self

from msgspec import Struct

from egressgate.netpolicy.sandbox.backends.commands import KILLED, STDERR, Process
from egressgate.netpolicy.sandbox.handle import Handle
from egressgate.netpolicy.sandbox.refusals import Refusal
from egressgate.proxy.common.errors import SetupError
from egressgate.proxy.common.messages import Traffic

if TYPE_CHECKING:
    from egressgate.netpolicy.sandbox.changes import Changes

type Input = str | bytes | Iterable[bytes]
type Sink = Callable[[bytes], object]
"""A function that takes a command's output. It must not block once the command has ended."""

TIMED_OUT = 124
_END_OF_INPUT = b"\x04"
_MAX_KEPT = 10 * 2**20
_BACKLOG = 2**20
_MAX_BACKLOG = 64 * 2**20
_POLL_SECONDS = 0.25
_MIN_FLUSH_SECONDS = 2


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
        self._input_failure: Exception | None = None
        self._timer = threading.Timer(deadline - time.monotonic(), self._time_out)
        self._timer.daemon = True
        self._timer.start()
        self.output_ended = Future[None]()
        threading.Thread(target=self._copy_output, args=(stdout, stderr), daemon=True).start()

    def feed(self, chunks: Iterable[bytes], *, terminal: bool = False) -> None:
        """Send the chunks to the command in the background, and then end its input. A terminal's ends with Ctrl-D."""

        def copy() -> None:
            try:
                for chunk in chunks:
                    if not self._send(chunk):
                        break
            except Exception as error:  # The command must not take half of its input for the whole.
                self._input_failure = error
                self.process.kill()
            else:
                with suppress(OSError, ValueError):
                    self.process.write(_END_OF_INPUT) if terminal else self.process.close_input()

        threading.Thread(target=copy, daemon=True).start()

    def wait(self) -> CommandEnding:
        status = self.process.wait()
        # The whole sandbox may have the same deadline, and its timer may have come first.
        timed_out = self._timed_out or (status.code == KILLED and time.monotonic() >= self.deadline)
        self._timer.cancel()
        self.output_ended.result()
        if (failure := self._input_failure) and status.code == KILLED:
            raise SetupError(f"The command was killed, because its input could not be read ({failure}).") from failure
        if self._failure:
            raise SetupError(f"Output was lost on its way from the sandbox ({self._failure}).") from self._failure
        return CommandEnding(status.code, timed_out, status.out_of_memory)

    def close(self) -> None:
        """Kill the command if it still runs, and release its streams."""
        self._timer.cancel()
        self.process.kill()
        self.process.close()

    def _send(self, chunk: bytes) -> bool:
        """Return whether the command still takes input."""
        with suppress(OSError, ValueError):
            self.process.write(chunk)
            return True
        return False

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


class Loss(Struct, frozen=True):
    stream: str
    cause: BaseException

    def __str__(self) -> str:
        reason = getattr(self.cause, "strerror", None) or str(self.cause) or type(self.cause).__name__
        hint = " Give a binary file, such as sys.stdout.buffer." * isinstance(self.cause, TypeError)
        return f"Output was lost: {self.stream} could not be written ({reason}).{hint}"


class Output:
    """Writes to files in the order in which it is given their data, which matters when two of them are one.

    A file may be full, closed or never read, so it is written only from a thread that nothing has to wait for without a
    time limit. Output is either written whole or reported as lost.
    """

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


class OutputStream:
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


class Aftermath(NamedTuple):
    refused: list[Refusal] | None
    """What a command was refused, or None if that is not known."""
    warnings: list[str]
    changes: "Changes | None" = None
    traffic: Traffic | None = None


@dataclass(frozen=True, kw_only=True)
class SandboxResult:
    exit_code: int
    """The command's exit status, or 124 if it timed out."""
    stdout: str
    stderr: str
    truncated: bool
    """Whether either stream was over 10 MiB, and so lacks its end."""
    timed_out: bool
    out_of_memory: bool
    refused: list[Refusal]
    warning: str | None = None
    """What else the user should know, a sentence to a line."""
    refusals_known: bool = True
    """This is false if the proxy could not be asked, and then `refused` is empty."""
    changes: "Changes | None" = None
    """From `Sandbox.run`, what the command changed in the host's folders, if anything."""
    traffic: Traffic | None = None
    """The hosts that the command reached, and the tokens of models that it used."""


class OutputLost(SetupError):
    """The command ran, but not all of its output reached the files that were given for it."""

    def __init__(self, loss: Loss, result: SandboxResult) -> None:
        super().__init__(loss, result)
        self.loss, self.result = loss, result

    def __str__(self) -> str:
        return str(self.loss)


class Streams(Struct, frozen=True):
    stdin: Input
    stdout: BinaryIO | None
    stderr: BinaryIO | None
    terminal: tuple[int, int] | None


class RunningCommand:
    """A command that has started. As a context manager, it kills the command if that outlasts the block."""

    def __init__(
        self,
        process: Process,
        streams: Streams,
        deadline: float,
        afterwards: Callable[[], Aftermath],
        sandbox: Handle,
    ) -> None:
        """`deadline` is on the monotonic clock. `afterwards` is called once the command has ended."""
        self._process, self._afterwards = process, afterwards
        self._output = Output(process.is_running)
        self._stdout = OutputStream("standard output", streams.stdout, self._output)
        self._stderr = OutputStream("standard error", streams.stderr, self._output)
        self._supervised = Supervised(process, deadline, self._stdout, self._stderr)
        self.deadline, self.sandbox = deadline, sandbox
        self._output.loss.add_done_callback(lambda _: self.kill())
        self._supervised.feed(chunks_of(streams.stdin), terminal=streams.terminal is not None)
        self._waiting = threading.Lock()
        self.has_exited, self.is_settled = threading.Event(), threading.Event()
        """Between these two, `wait` takes the command's last changes. After them, it only passes on output."""
        self._outcome: tuple[SandboxResult, Loss | None] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._output.close()
        self._supervised.close()

    @property
    def running(self) -> bool:
        return not self._supervised.output_ended.done()

    def when_ended(self, call: Callable[[], object]) -> None:
        """Have this called once the command has ended, even if nobody waits for it."""
        self._supervised.output_ended.add_done_callback(lambda _: call())

    def wait(self) -> SandboxResult:
        """Wait for the command to end. Raises `OutputLost` if a file did not take all of its output."""
        with self._waiting:
            self._outcome = self._outcome or self._finish()
        result, loss = self._outcome
        if loss:
            raise OutputLost(loss, result) from loss.cause
        return result

    def signal(self, number: int) -> None:
        """Send a signal to the command's process group."""
        self._process.signal(number)

    def kill(self) -> None:
        """Kill the command and all that it started, without waiting for that."""
        threading.Thread(target=self._process.kill, daemon=True).start()

    def resize(self, rows: int, columns: int) -> None:
        self._process.resize(rows, columns)

    def _finish(self) -> tuple[SandboxResult, Loss | None]:
        with self:
            ending = self._supervised.wait()
            self.has_exited.set()
            try:
                refused, warnings, changes, traffic = self._afterwards()
            finally:
                self.is_settled.set()
            loss = self._output.finish(self.deadline - time.monotonic())
        result = SandboxResult(
            exit_code=TIMED_OUT if ending.timed_out else ending.exit_code,
            stdout=self._stdout.text,
            stderr=self._stderr.text,
            truncated=self._stdout.truncated or self._stderr.truncated,
            timed_out=ending.timed_out,
            out_of_memory=ending.out_of_memory,
            refused=refused or [],
            refusals_known=refused is not None,
            warning="\n".join(warnings) or None,
            changes=changes,
            traffic=traffic,
        )
        return result, loss


def chunks_of(data: Input) -> Iterable[bytes]:
    return [data.encode()] if isinstance(data, str) else [data] if isinstance(data, bytes | bytearray) else data


def checked_words(command: Sequence[str]) -> list[str]:
    if isinstance(command, str) or not command:
        raise SetupError('The command is a list of words, such as ["sh", "-c", "ls | wc -l"].')
    words = [str(word) for word in command]
    if any("\0" in word for word in words):
        raise SetupError("A command cannot hold a NUL character. Pass such data as its input.")
    return words
