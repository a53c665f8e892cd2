"""The command of `run` or `sandbox exec`, in the foreground: its streams, signals, summary and exit status."""

import io
import locale
import os
import select
import shlex
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, BinaryIO, NoReturn, TextIO

import msgspec
import typer
from msgspec import Struct

from egressgate.cli import terminal
from egressgate.netpolicy.sandbox.backends.commands import KILLED
from egressgate.netpolicy.sandbox.command import Output, OutputLost, RunningCommand, SandboxResult, Streams
from egressgate.netpolicy.sandbox.delegation import OWN_FAILURE
from egressgate.netpolicy.sandbox.refusals import Refusal
from egressgate.proxy.common.errors import EgressError, trying_to
from egressgate.proxy.common.messages import MOST_HIDDEN, MOST_HOSTS, Traffic
from egressgate.proxy.common.text import escape_controls, plural, some_of
from egressgate.proxy.policy.decision import Reason
from egressgate.proxy.server.settings import Settings, variable

if TYPE_CHECKING:
    from egressgate.netpolicy.sandbox.changes import Changes

GRACE_SECONDS = 5
_MOST_ON_A_SCREEN = 20
_SECONDS_BETWEEN_LOOKS = 1
_EXPLAINED_BY_COMMAND = (Reason.DEFAULT_DENY, Reason.REQUEST_NOT_ALLOWED, Reason.DIRECT_DNS)
_WHY_HIDDEN = {
    Reason.PACKAGE_TOO_NEW: "too new",
    Reason.PACKAGE_MALICIOUS: "listed as malicious",
    Reason.PACKAGE_NOT_ALLOWED: "not allowed",
}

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


class Foreground(Struct, kw_only=True):
    has_terminal: bool
    fail_on_refusal: bool
    refusals_file: Path | None
    timeout: str
    """The limits, as the summary words them."""
    memory: str
    argv: Sequence[str] = ()
    """The command, which may show that a package manager ran."""

    def run(self, start: Starter) -> NoReturn:
        """Exit as the command does, with 124 on timeout, and with 125 for a failure of our own."""
        signals = _Signals()
        stdout, stderr = _binary(sys.stdout), _binary(sys.stderr)
        stdin = _Input()
        streams = Streams(stdin, stdout, stderr, terminal.size() if self.has_terminal else None)
        deadline, policy, offered = time.monotonic(), None, []
        try:
            with self._open_refusals_file() as file, terminal.occupied():
                with start(streams, signals.hold) as command, terminal.raw() if self.has_terminal else nullcontext():
                    signals.pass_to(command)
                    policy = command.sandbox.info.policy
                    result = self._see_through(command)
                    if self.has_terminal:
                        stdin.stop()
                if not signals.received and any(refusal.lacked_only_a_rule for refusal in result.refused):
                    from egressgate.indexes.advice import with_package_advice  # Most runs need not wait for this.

                    refused = with_package_advice(result.refused, command.sandbox.info, self.argv)
                    result = replace(result, refused=refused)
                if file:
                    _write_refusals(file, result)
            status, deadline = self._status(result, signals), command.deadline
            lines = list(self._summary(result, policy))
            if policy and not signals.received and self._may_ask(command):
                offered = [refusal for refusal in result.refused if refusal.lacked_only_a_rule]
            if self.has_terminal and os.isatty(1) and (offered or result.timed_out or result.exit_code == KILLED):
                _write(terminal.RESET, stdout, 0)
        except OutputLost as lost:
            status, lines = OWN_FAILURE, list(self._summary(lost.result, policy))
            if not isinstance(lost.loss.cause, BrokenPipeError):  # A closed pipe, as with `| head`, is expected.
                lines.append(f"egressgate: {lost}")
        except EgressError as error:
            status, lines = OWN_FAILURE, str(error).splitlines()
        if not tell(lines, deadline - time.monotonic()):
            raise ChildStatus(OWN_FAILURE)
        if offered and policy:
            from egressgate.cli.questions import offer  # Most runs ask nothing, and need not wait for this.

            info = command.sandbox.info
            offer(offered, _usual_settings(policy) or Settings.read({"policy": policy}), info.agent, info.writable)
        raise ChildStatus(status)

    def _see_through(self, command: RunningCommand) -> SandboxResult:
        if self.has_terminal:
            terminal.on_resize(command.resize)
        if os.isatty(2):
            threading.Thread(target=self._ring_for_approvals, args=(command,), daemon=True).start()
        return command.wait()

    def _ring_for_approvals(self, command: RunningCommand) -> None:
        """Ring the bell when something new waits. Words would garble the screen of a command that has a terminal."""
        known: Mapping[str, str] = {}
        while not command.has_exited.wait(_SECONDS_BETWEEN_LOOKS):
            waiting = command.sandbox.traffic().approvals
            if new := dict.fromkeys(target for id, target in waiting.items() if id not in known):
                _write("\a", _binary(sys.stderr), 0)
                if not self.has_terminal:
                    note(f"waiting for approval: {some_of(new)}. Run `egressgate approvals watch` in another terminal.")
            known = waiting

    def _may_ask(self, command: RunningCommand) -> bool:
        """Return whether a person has the terminal back, with no sandbox left that could write to it."""
        return self.has_terminal and command.sandbox.is_removed and terminal.has_person() and not terminal.is_occupied()

    def _open_refusals_file(self) -> AbstractContextManager[BinaryIO | None]:
        """Open it before the sandbox starts, which might put a link in its place."""
        if self.refusals_file is None:
            return nullcontext()
        with trying_to(f"write --refusals {self.refusals_file}"):
            flags = os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_NOFOLLOW
            return os.fdopen(os.open(self.refusals_file, flags, 0o666), "wb", buffering=0)

    def _status(self, result: SandboxResult, signals: "_Signals") -> int:
        if signals.received and (signals.came_late or result.exit_code == KILLED):
            return 128 + signals.received
        if self.fail_on_refusal and result.exit_code == 0:
            return 1 if result.refused else 0 if result.refusals_known else OWN_FAILURE
        return result.exit_code

    def _summary(self, result: SandboxResult, policy: str | None) -> Iterator[str]:
        if result.timed_out:
            yield f"egressgate: the command was killed after {self.timeout}. See --timeout."
        if result.out_of_memory:
            yield f"egressgate: a process was killed for using more than {self.memory}. See --memory."
        yield from (f"egressgate: {line}" for line in (result.warning or "").splitlines())
        yield from change_lines(result.changes)
        yield from refusal_lines(result.refused, policy)
        yield from traffic_lines(result.traffic)


class _Input:
    """Standard input, read for the command until `stop`. What is typed after that answers our own questions."""

    def __init__(self) -> None:
        self._stopped, self._stop = os.pipe()

    def __iter__(self) -> Iterator[bytes]:
        with suppress(OSError):
            while sys.stdin and select.select([0, self._stopped], [], [])[0] == [0] and (data := os.read(0, 2**16)):
                yield data

    def stop(self) -> None:
        os.close(self._stop)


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
    tell([f"egressgate: {text}"])


def change_lines(changes: "Changes | None") -> Iterator[str]:
    return (line if line.startswith(" ") else f"egressgate: {line}" for line in (changes.summary() if changes else ()))


def announce_ports(ports: Mapping[int, int]) -> None:
    tell(f"egressgate: port {inside} is at 127.0.0.1:{host}" for inside, host in ports.items())


def refusal_lines(refusals: Sequence[Refusal], policy: str | None = None) -> Iterator[str]:
    """Yield each refusal and its remedy. A terminal gets only the first few, so that a flood pushes nothing off it."""
    shown = refusals[:_MOST_ON_A_SCREEN] if os.isatty(2) else refusals
    flag = f" --policy {shlex.quote(policy)}" if shown and policy and not _usual_settings(policy) else ""
    for refusal in shown:
        times = f", {refusal.count} times" * (refusal.count > 1)
        requests = f": {', '.join(refusal.requests)}" * bool(refusal.requests)
        yield f"egressgate: refused {refusal.target or 'a request'} ({refusal.reason}){times}{requests}"
        if refusal.detail and not (refusal.command and refusal.reason in _EXPLAINED_BY_COMMAND):
            yield f"  {refusal.detail}"
        if refusal.command:
            whom = f" (ask {refusal.owner})" if refusal.owner else ""
            secret = ", and lend it the rule's secret" * refusal.command.count(" --with-credential")
            yield f"  To allow it{secret}{whom}: {refusal.command}{flag}"
    if rest := len(refusals) - len(shown):
        yield f"egressgate: and {plural(rest, 'more refusal')}. See `egressgate audit tail --verdict deny`."


def traffic_lines(traffic: Traffic | None) -> Iterator[str]:
    if traffic is None:
        return
    for reason, why in _WHY_HIDDEN.items():
        if releases := [release for release, its_reason in traffic.hidden.items() if its_reason == reason]:
            at_least = " at least" * (len(traffic.hidden) == MOST_HIDDEN)
            yield f"egressgate: hid package versions that are {why}: {some_of(releases)}{at_least}."
    if not traffic.hosts:
        return
    parts = [f"reached {some_of(traffic.hosts)}" + " at least" * (len(traffic.hosts) == MOST_HOSTS)]
    if traffic.tokens:
        parts.append(f"used {'about ' * traffic.tokens_estimated}{plural(traffic.tokens, 'model token')}")
    if traffic.redacted:
        parts.append(f"had secrets redacted ({', '.join(traffic.redacted)})")
    yield f"egressgate: {'; '.join(parts)}."


def _usual_settings(policy: str) -> Settings | None:
    """Return the settings that `egressgate allow` has with no flags, if those lead to this policy."""
    settings = Settings.read({"policy": os.environ.get(variable("policy"))})
    return settings if settings.policy.resolve() == Path(policy).resolve() else None


def tell(lines: Iterable[str], seconds: float = 0) -> bool:
    """Write the lines to standard error, and return whether that finished in time. `print` could wait for ever."""
    return _write("".join(f"{escape_controls(line)}\n" for line in lines), _binary(sys.stderr), seconds)


def _write(text: str, file: BinaryIO, seconds: float) -> bool:
    output = Output()
    if text:
        output.write("a message", file, text.encode(locale.getpreferredencoding(), "backslashreplace"))
    return output.finish(seconds) is None


def _write_refusals(file: BinaryIO, result: SandboxResult) -> None:
    with trying_to("write the file for --refusals"):
        if result.refusals_known:  # Otherwise an empty list would say that nothing was refused.
            file.write(msgspec.json.encode(result.refused) + b"\n")


def _binary(stream: TextIO | None) -> BinaryIO:
    """Return the stream's binary file.

    If it was closed at the start, return one that fails, as its descriptor may be reused.
    """
    return stream.buffer if stream else io.FileIO(os.open(os.devnull, os.O_RDONLY), "w")
