"""The process that runs one command. Orphans are handed to it, so it can find all that the command has started."""

import fcntl
import os
import resource
import signal
import socket
import termios
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, NoReturn

from ... import channel
from ...commands import STDERR, STDOUT, Command, ExitStatus
from . import kernel

TASKS = 4
"""The threads of a supervisor, which count against a limit that is kept without a cgroup."""
_CHUNK = 2**16
_GRACE = 0.1
"""How long output is awaited after a command has ended, if something else still has its streams."""
_MAX_PIPE = 2**20
_CANNOT_RUN, _NOT_FOUND = 126, 127
_CATCHABLE = signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}


class Confinement(NamedTuple):
    """The limits of commands. Supervisors stay outside them, so that they can still kill a command that is at one."""

    cgroups: list[int]
    """Open files, to each of which a process writes 0 to join a cgroup."""
    max_tasks: int | None

    def enter(self) -> None:
        for descriptor in self.cgroups:
            os.write(descriptor, b"0")
        if self.max_tasks is not None:
            hard = resource.getrlimit(resource.RLIMIT_NPROC)[1]
            limit = self.max_tasks if hard == resource.RLIM_INFINITY else min(self.max_tasks, hard)
            resource.setrlimit(resource.RLIMIT_NPROC, (limit, limit))


def supervisor(control: socket.socket, data: socket.socket, confinement: Confinement) -> None:
    kernel.prctl(kernel.SET_CHILD_SUBREAPER, 1)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, _CATCHABLE)
    children: list[ChildProcess] = []

    def spawn(command: Command) -> ChildProcess:
        children.append(ChildProcess(command, confinement))
        return children[0]

    channel.serve(control, data, spawn)
    for child in children:
        child.outlast()


class ChildProcess:
    """A `Process` that is a child of this one. It forks, so it must be made before any thread."""

    def __init__(self, command: Command, confinement: Confinement) -> None:
        self._is_terminal = command.terminal is not None
        if command.terminal:
            self._input, far = os.openpty()
            self._outputs, theirs = {self._input: STDOUT}, [far] * 3
            self.resize(*command.terminal)
        else:
            (stdin, self._input), (out, stdout), (err, stderr) = os.pipe(), os.pipe(), os.pipe()
            self._outputs, theirs = {out: STDOUT, err: STDERR}, [stdin, stdout, stderr]
        self._lock = threading.Lock()
        self._status: ExitStatus | None = None
        self._ended, self._announce_end = os.pipe()
        self._leash, leash = socket.socketpair()
        self._pid = os.fork()
        if self._pid == 0:
            self._leash.close()
            _become(command, theirs, confinement, leash)
        leash.close()
        for descriptor in set(theirs):
            os.close(descriptor)
        self._leash.recv(1)  # It has no process group to signal until then.

    def write(self, data: bytes) -> None:
        while data:
            data = data[os.write(self._input, data) :]

    def close_input(self) -> None:
        if not self._is_terminal:
            os.close(self._input)

    def output(self) -> Iterator[tuple[int, bytes]]:
        """The command runs only from here on. By now its start has been reported, which it could otherwise prevent."""
        self._leash.close()
        while self._outputs and self._ended not in (ready := channel.readable([*self._outputs, self._ended])):
            yield from self._read(ready)
        # What the command wrote is in the pipes by now. The bounds are for what it left in the background.
        deadline, allowance = time.monotonic() + _GRACE, dict.fromkeys(self._outputs, _MAX_PIPE)
        while wanted := [descriptor for descriptor in self._outputs if allowance[descriptor] > 0]:
            if not (ready := channel.readable(wanted, max(0, deadline - time.monotonic()))):
                break
            for stream, chunk in self._read(ready[:1]):
                allowance[ready[0]] -= len(chunk)
                yield stream, chunk

    def wait(self) -> ExitStatus:
        while True:
            with self._lock:
                self._reap()
                if self._status:
                    return self._status
            with suppress(ChildProcessError):
                os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOWAIT)

    def is_running(self) -> bool:
        return self._status is None

    def signal(self, number: int) -> None:
        with self._lock, suppress(OSError):
            if self.is_running():
                os.killpg(self._pid, number)

    def kill(self) -> None:
        self.signal(signal.SIGSTOP)
        with self._lock:
            remaining = self.is_running()
            while remaining:
                for pid in _descendants():
                    with suppress(ProcessLookupError):
                        os.kill(pid, signal.SIGKILL)
                time.sleep(0.001)
                remaining = self._reap()

    def resize(self, rows: int, columns: int) -> None:
        if self._is_terminal:
            termios.tcsetwinsize(self._input, (rows, columns))

    def close(self) -> None:
        """Keep the streams for `outlast`. They are released when the supervisor ends."""

    def outlast(self) -> None:
        """Discard what is still written to the streams. Otherwise a server's next line of log would kill it."""
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        self._reap()
        while self._outputs:
            self._read(channel.readable(list(self._outputs)))

    def _read(self, ready: list[int]) -> list[tuple[int, bytes]]:
        pieces = []
        for descriptor in ready:
            try:
                chunk = os.read(descriptor, _CHUNK)
            except OSError:  # This is how a terminal says that nothing has it open any more.
                chunk = b""
            if chunk:
                pieces.append((self._outputs[descriptor], chunk))
            else:
                del self._outputs[descriptor]
        return pieces

    def _reap(self) -> bool:
        """Collect the children that have ended, and return whether any are left."""
        try:
            while (found := os.waitpid(-1, os.WNOHANG))[0]:
                if found[0] == self._pid and self.is_running():
                    code = os.waitstatus_to_exitcode(found[1])
                    self._status = ExitStatus(code if code >= 0 else 128 - code)
                    os.close(self._announce_end)
        except ChildProcessError:
            return False
        return True


def _become(command: Command, streams: list[int], confinement: Confinement, leash: socket.socket) -> NoReturn:
    """Replace this process with the command, or else say why not and exit as a shell would."""
    doing, code = "cannot start the command", _CANNOT_RUN
    try:
        os.setsid()
        for number, descriptor in enumerate(streams):
            os.dup2(descriptor, number)
        if command.terminal:
            fcntl.ioctl(0, termios.TIOCSCTTY, 0)
        confinement.enter()
        for number in _CATCHABLE:
            signal.signal(number, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        leash.send(b"\n")
        leash.recv(1)
        doing = f"cannot enter {command.folder}"
        os.chdir(command.folder)
        doing = f"cannot run {command.argv[0]}"
        try:
            os.execvpe(command.argv[0], list(command.argv), command.variables)
        except FileNotFoundError:
            code = _NOT_FOUND
            raise
    except Exception as error:
        os.write(2, f"egressgate: {doing}: {getattr(error, 'strerror', error)}\n".encode(errors="replace"))
    finally:
        os._exit(code)


def _descendants() -> list[int]:
    children: dict[int, list[int]] = {}
    for entry in Path("/proc").iterdir():
        if entry.name.isdigit():
            with suppress(OSError, IndexError):
                parent = int((entry / "stat").read_bytes().rpartition(b")")[2].split()[1])
                children.setdefault(parent, []).append(int(entry.name))
    found = [os.getpid()]
    for pid in found:
        found += children.pop(pid, [])
    return found[1:]
