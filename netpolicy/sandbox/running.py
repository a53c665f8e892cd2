"""A sandbox that has started, and takes commands and files until it is stopped."""

import math
import os
import posixpath
import secrets
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO, Self

from egressgate.netpolicy.sandbox.attachment import Attachment
from egressgate.netpolicy.sandbox.backends.commands import Command
from egressgate.netpolicy.sandbox.command import (
    Aftermath,
    Input,
    RunningCommand,
    SandboxResult,
    Streams,
    checked_words,
    chunks_of,
)
from egressgate.netpolicy.sandbox.handle import Handle
from egressgate.netpolicy.sandbox.refusals import Refusal
from egressgate.netpolicy.sandbox.settings import StrPath, checked_size, checked_time, checked_variables
from egressgate.netpolicy.sandbox.transfer import MAX_COPY, MAX_READ, Transfer
from egressgate.proxy.common.errors import SetupError

if TYPE_CHECKING:
    from egressgate.netpolicy.sandbox.changes import Changes

_TIME_FOR_A_PASS = 2
"""A pass over the shared folders is waited for this long even past a command's timeout."""
_LATE = "The command's changes had not all come out by its timeout. They are still on their way."


class RunningSandbox:
    """A sandbox that lasts, from `Sandbox.start`. As a context manager, it is stopped when the block ends.

    Any thread may use it, and several commands may run at once. A relative path in it starts from `workdir`.
    """

    def __init__(self, handle: Handle) -> None:
        self._handle, self._info = handle, handle.info
        self._transfer = Transfer(lambda words: handle.spawn(Command(words, "/", {"LC_ALL": "C"})))

    @classmethod
    def attach(cls, name: str) -> Self:
        """Return a sandbox that `egressgate sandbox start` started. It lasts until `stop`, or its own timeout."""
        attachment = Attachment(name)
        return cls(Handle(attachment.info(), attachment, attachment.stop))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    @property
    def name(self) -> str:
        return self._info.name

    @property
    def agent(self) -> str:
        return self._info.agent

    @property
    def workdir(self) -> str:
        return self._info.workdir

    @property
    def ports(self) -> dict[int, int]:
        """Map each published port to the port of 127.0.0.1 that shows it."""
        return dict(self._info.ports)

    @property
    def running(self) -> bool:
        """Whether it still takes commands: it has not been stopped, timed out or died."""
        return self._handle.how_it_ended is None

    @property
    def warnings(self) -> list[str]:
        """What the user should know, such as a limit that this machine cannot enforce."""
        return self._handle.warnings

    def changes(self) -> "Changes | None":
        """Return what it has changed in the host's folders so far, or None if nothing. This outlasts the sandbox."""
        self._handle.synchronise()
        return self._handle.changes()

    def exec(
        self,
        command: Sequence[str],
        *,
        stdin: Input = b"",
        cwd: StrPath | None = None,
        env: Mapping[str, str] | None = None,
        timeout: float | str | None = None,
        stdout: BinaryIO | None = None,
        stderr: BinaryIO | None = None,
    ) -> SandboxResult:
        """Run a command to its end. Output is returned, or written as it comes to the files that are given.

        A timeout kills the command and all that it started, and leaves the sandbox usable. It includes any wait for a
        turn, and if it passes before the command has started, `EgressError` is raised.
        """
        return self.spawn(command, stdin=stdin, cwd=cwd, env=env, timeout=timeout, stdout=stdout, stderr=stderr).wait()

    def spawn(
        self,
        command: Sequence[str],
        *,
        stdin: Input = b"",
        cwd: StrPath | None = None,
        env: Mapping[str, str] | None = None,
        timeout: float | str | None = None,
        stdout: BinaryIO | None = None,
        stderr: BinaryIO | None = None,
        terminal: tuple[int, int] | None = None,
    ) -> RunningCommand:
        """Start a command as `exec` does, without waiting for its end. `terminal` is the rows and columns of one."""
        handle, began, label = self._handle, time.time(), secrets.token_hex(4)
        deadline = math.inf if timeout is None else time.monotonic() + checked_time(timeout)
        variables = self._info.log.labelled(label) if self._info.log else {}
        variables |= self._info.variables | checked_variables(env or {})
        wanted = Command(checked_words(command), self._path(cwd or "."), variables, terminal)
        said = self.warnings

        def synchronise() -> bool:
            return handle.synchronise(max(deadline, time.monotonic() + _TIME_FOR_A_PASS))

        def afterwards() -> Aftermath:
            late = [] if synchronise() else [_LATE]
            refused, problems = handle.refusals_or_warning(began, label)
            warnings = [*(each for each in self.warnings if each not in said), *late, *problems]
            return Aftermath(refused, warnings, traffic=None if problems else handle.traffic(label))

        if not synchronise():
            raise SetupError(
                "The command was not started: your changes were still being copied into the sandbox at its timeout. "
                "Try again, or give a longer timeout."
            )
        with ExitStack() as turn:
            turn.enter_context(handle.turns.taken(deadline))
            process, streams = handle.spawn(wanted, deadline), Streams(stdin, stdout, stderr, terminal)
            running = RunningCommand(process, streams, min(handle.deadline, deadline), afterwards, handle)
            running.when_ended(turn.pop_all().close)
        return running

    def read_file(self, path: StrPath, limit: int | str = MAX_READ) -> bytes:
        """Return a file's content. Raises the usual `OSError`, or `TooLarge`."""
        with self._in_step():
            return self._transfer.read(self._path(path), checked_size("limit", limit))

    def write_file(self, path: StrPath, data: Input) -> None:
        """Write a file, and make the folders that lead to it. Text is written as UTF-8. Raises the usual `OSError`."""
        with self._in_step():
            self._transfer.write(self._path(path), chunks_of(data))

    def copy_in(self, source: StrPath, path: StrPath) -> None:
        """Copy one of the host's files to `path`, or the contents of a folder into `path`."""
        with self._in_step():
            self._transfer.copy_in(Path(source), self._path(path))

    def copy_out(self, path: StrPath, target: StrPath, limit: int | str = MAX_COPY) -> list[str]:
        """Copy a file to the host's `target`, or the contents of a folder into `target`, which must be new or empty.

        Return the names that were left out, as they were devices, pipes, or links that lead out of the copy.
        """
        writable = [Path(folder) for folder in self._info.writable]
        with self._in_step():
            return self._transfer.copy_out(self._path(path), Path(target), checked_size("limit", limit), writable)

    def refusals(self) -> list[Refusal]:
        """Return all that the sandbox has been refused so far, by whichever command."""
        return self._handle.refusals(self._info.started)

    def stop(self) -> None:
        """Kill what runs in the sandbox, remove it, and revoke its token. Stopping it again does nothing."""
        self._handle.stop()

    @contextmanager
    def _in_step(self) -> Iterator[None]:
        self._handle.synchronise()
        with self._handle.turns.taken():
            yield
        self._handle.synchronise()

    def _path(self, path: StrPath) -> str:
        if "\0" in (text := os.fspath(path)):
            raise SetupError("A path cannot hold a NUL character.")
        return self.workdir if text == "." else posixpath.join(self.workdir, text)
