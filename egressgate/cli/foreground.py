"""The command of `run` or `sandbox exec`, in the foreground: its streams, signals, summary and exit status."""

import io
import locale
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, BinaryIO, NoReturn, TextIO

import msgspec
import typer

from egressgate.cli import terminal
from egressgate.netpolicy.sandbox.command import OutputLost, RunningCommand, SandboxResult, Streams
from egressgate.netpolicy.sandbox.output import Output
from egressgate.netpolicy.sandbox.refusals import Refusal
from egressgate.netpolicy.sandbox.supervision import KILLED
from egressgate.proxy.common.errors import EgressError, SetupError
from egressgate.proxy.common.text import escape_controls

if TYPE_CHECKING:
    from egressgate.netpolicy.sandbox.changes import Changes

OWN_FAILURE = 125
GRACE_SECONDS = 5

Words = Annotated[list[str], typer.Argument(metavar="CMD", help="The command, after --.")]
Terminal = Annotated[bool, typer.Option("--tty", "-t", help="Give the command a terminal.")]
FailOnRefusal = Annotated[
    bool, typer.Option("--fail-on-refusal", help="Exit 1 if the command succeeds and anything was refused.")
]
RefusalsFile = Annotated[
    Path | None, typer.Option("--refusals", metavar="FILE", help="Write what was refused there too, as JSON.")
]


type Starter = Callable[[Streams, Callable[[], object]], AbstractContextManager[RunningCommand]]
"""A function that starts the command with these streams. It calls its second argument just before it does so."""


class ChildStatus(SystemExit):
    """The command's own exit status, which is passed on whatever it is."""


@dataclass(kw_only=True)
class Foreground:
    has_terminal: bool
    fail_on_refusal: bool
    refusals_file: Path | None
    timeout: str
    """The limits, as the summary words them."""
    memory: str

    def run(self, start: Starter) -> NoReturn:
        """Exit as the command does, with 124 on timeout, and with 125 for a failure of our own."""
        signals = _Signals()
        stdout, stderr = _binary(sys.stdout), _binary(sys.stderr)
        streams = Streams(_standard_input(), stdout, stderr, terminal.size() if self.has_terminal else None)
        deadline = time.monotonic()
        try:
            with self._open_refusals_file() as file:
                with start(streams, signals.hold) as command, terminal.raw() if self.has_terminal else nullcontext():
                    signals.pass_to(command)
                    if self.has_terminal:
                        terminal.on_resize(command.resize)
                    result = command.wait()
                if file:
                    _write_refusals(file, result)
            status, lines, deadline = self._status(result, signals), list(self._summary(result)), command.deadline
            if self.has_terminal and os.isatty(1) and (result.timed_out or result.exit_code == KILLED):
                _write(terminal.RESET, stdout, 0)
        except OutputLost as lost:
            status, lines = OWN_FAILURE, list(self._summary(lost.result))
            if not isinstance(lost.loss.cause, BrokenPipeError):  # A closed pipe, as with `| head`, is expected.
                lines.append(f"egressgate: {lost}")
        except EgressError as error:
            status, lines = OWN_FAILURE, str(error).splitlines()
        raise ChildStatus(status if say(lines, deadline - time.monotonic()) else OWN_FAILURE)

    def _open_refusals_file(self) -> AbstractContextManager[BinaryIO | None]:
        """Open it before the sandbox starts, which might put a link in its place."""
        if self.refusals_file is None:
            return nullcontext()
        try:
            flags = os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_NOFOLLOW
            return os.fdopen(os.open(self.refusals_file, flags, 0o666), "wb", buffering=0)
        except OSError as error:
            raise SetupError(f"Cannot write --refusals {self.refusals_file}: {error.strerror}.") from None

    def _status(self, result: SandboxResult, signals: "_Signals") -> int:
        if signals.received and (signals.came_late or result.exit_code == KILLED):
            return 128 + signals.received
        if self.fail_on_refusal and result.exit_code == 0:
            return 1 if result.refused else 0 if result.refusals_known else OWN_FAILURE
        return result.exit_code

    def _summary(self, result: SandboxResult) -> Iterator[str]:
        if result.timed_out:
            yield f"egressgate: the command was killed after {self.timeout}. See --timeout."
        if result.out_of_memory:
            yield f"egressgate: a process was killed for using more than {self.memory}. See --memory."
        yield from (f"egressgate: {line}" for line in (result.warning or "").splitlines())
        yield from change_lines(result.changes)
        yield from refusal_lines(result.refused)


class _Signals:
    """Passes a signal on to the command, and kills it if it outlasts a short grace or another signal comes.

    No signal and no grace cuts short the taking of the command's last changes.
    """

    def __init__(self) -> None:
        self.received = 0
        self.came_late = False
        """Whether the command had already ended when the first signal came."""
        self._command: RunningCommand | None = None
        self._is_holding = self._is_overdue = False
        self._has_command = threading.Event()
        _on_ending_signals(self._handle)

    def hold(self) -> None:
        """Keep a signal for the command from now on, since it may run before the back end says that it has started."""
        self._is_holding = True

    def pass_to(self, command: RunningCommand) -> None:
        self._command = command
        self._has_command.set()

    def _handle(self, number: int, _: object) -> None:
        command = self._command
        must_wait = not command.is_settled.is_set() if command else self._is_holding and not self.received
        if self._is_overdue or not must_wait:
            sys.exit(128 + number)  # Through the clean-up code.
        if not self.received:
            self.received, self.came_late = number, bool(command and not command.running)
            threading.Thread(target=self._pass_on, args=(number,), daemon=True).start()
        elif command:
            command.kill()

    def _pass_on(self, number: int) -> None:
        self._has_command.wait(GRACE_SECONDS)
        if command := self._command:
            command.signal(number)
            if not command.has_exited.wait(GRACE_SECONDS):
                command.kill()
            if command.has_exited.wait(GRACE_SECONDS):
                if not command.is_settled.wait(1):
                    note("the command has ended. Waiting for its last changes and refusals.")
                    command.is_settled.wait()
                time.sleep(GRACE_SECONDS)
        self._is_overdue = True  # Only the back end or a reader of the output can be holding things up.
        os.kill(os.getpid(), number)


def exit_on_signals() -> None:
    """Make a signal end this process through its clean-up code, which a second signal does not interrupt."""

    def leave(number: int, _: object) -> None:
        _on_ending_signals(lambda *_: None)
        sys.exit(128 + number)

    _on_ending_signals(leave)


def _on_ending_signals(handler: Callable[[int, object], None]) -> None:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT):
        if signal.getsignal(number) is not signal.SIG_IGN:  # As under nohup.
            signal.signal(number, handler)


def note(text: str) -> None:
    say([f"egressgate: {text}"])


def change_lines(changes: "Changes | None") -> Iterator[str]:
    return (line if line.startswith(" ") else f"egressgate: {line}" for line in (changes.summary() if changes else ()))


def announce_ports(ports: Mapping[int, int]) -> None:
    say(f"egressgate: port {inside} is at 127.0.0.1:{host}" for inside, host in ports.items())


def refusal_lines(refusals: Iterable[Refusal]) -> Iterator[str]:
    for refusal in refusals:
        times = f", {refusal.count} times" * (refusal.count > 1)
        yield f"egressgate: refused {refusal.target or 'a request'} ({refusal.reason}){times}"
        if refusal.suggestion:
            yield f"  To allow it, add under `allow` in {refusal.where_to_allow}:  - {refusal.suggestion}"
        elif refusal.detail:
            yield f"  {refusal.detail}"


def say(lines: Iterable[str], seconds: float = 0) -> bool:
    """Write the lines to standard error, and return whether that finished in time. `print` could wait for ever."""
    return _write("".join(f"{escape_controls(line)}\n" for line in lines), _binary(sys.stderr), seconds)


def _write(text: str, file: BinaryIO, seconds: float) -> bool:
    output = Output()
    if text:
        output.write("a message", file, text.encode(locale.getpreferredencoding(), "backslashreplace"))
    return output.finish(seconds) is None


def _write_refusals(file: BinaryIO, result: SandboxResult) -> None:
    try:
        if result.refusals_known:  # Otherwise an empty list would say that nothing was refused.
            file.write(msgspec.json.encode(result.refused) + b"\n")
    except OSError as error:
        raise SetupError(f"Cannot write the file for --refusals: {error.strerror}.") from None


def _binary(stream: TextIO | None) -> BinaryIO:
    """Return the stream's binary file.

    If it was closed at the start, return one that fails, as its descriptor may be reused.
    """
    return stream.buffer if stream else io.FileIO(os.open(os.devnull, os.O_RDONLY), "w")


def _standard_input() -> Iterator[bytes]:
    with suppress(OSError):
        while sys.stdin and (data := os.read(0, 2**16)):
            yield data
