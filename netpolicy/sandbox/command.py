"""A command that a user has started in a sandbox, and its result."""

import threading
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, BinaryIO, NamedTuple, Self

from egressgate.netpolicy.sandbox.backends.commands import Process
from egressgate.netpolicy.sandbox.handle import Handle
from egressgate.netpolicy.sandbox.output import Loss, Output, Stream
from egressgate.netpolicy.sandbox.refusals import Refusal
from egressgate.netpolicy.sandbox.supervision import Supervised
from egressgate.proxy.common.errors import SetupError
from egressgate.proxy.common.traffic import Traffic

if TYPE_CHECKING:
    from egressgate.netpolicy.sandbox.changes import Changes

type Input = str | bytes | Iterable[bytes]

TIMED_OUT = 124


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


class Streams(NamedTuple):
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
        self._stdout = Stream("standard output", streams.stdout, self._output)
        self._stderr = Stream("standard error", streams.stderr, self._output)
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
