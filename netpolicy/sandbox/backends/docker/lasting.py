"""Commands in a container that lasts. Its main command is `control.sh`, which signals and kills them."""

import re
import secrets
import shlex
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from importlib.resources import files
from pathlib import Path
from typing import Any

import docker
import docker.errors
import requests

from egressgate.netpolicy.docker import engine
from egressgate.netpolicy.sandbox.backends.commands import KILLED, STDERR, STDOUT, Command, ExitStatus
from egressgate.netpolicy.sandbox.backends.docker.container import Attached, Container, says_running
from egressgate.netpolicy.sandbox.backends.process.limits import memory_events_of, oom_kills_in
from egressgate.netpolicy.sandbox.turns import Turns
from egressgate.proxy.common.errors import SetupError

# The shell gives its process id, waits until a terminal has its size, and becomes an init that adopts orphans.
_WRAPPER = 'echo $$; [ -t 0 ] && read -r _; cd -- "$1" || exit 126; shift; exec '
_DOCKER_INIT = "/sbin/docker-init -s -g --"
# Podman's init exits 1 for a command that cannot run, and blocks the signals of job control. dash unblocks them when
# it has run any program. Podman also drops a command's last output if it ends with input unread. So with no terminal,
# a shell outlives the command, gives the mark that makes us close the input, and reads what is left of that.
_PODMAN_SHELL = """
[ -t 0 ] && /bin/sh -c : && exec "$@"
trap : HUP INT QUIT USR1 USR2 ALRM TERM
exec 3>&2 2>/dev/null
(exec "$@" 2>&3 3>&-)
code=$?
printf "\\0%s" "$END_MARK" >&3
cat >/dev/null
exit $code
"""
_SHELL_NAME = re.compile(r"[A-Za-z_]\w*", re.ASCII)
_NO_DETACH = ",".join(["ctrl-^", "ctrl-@", "ctrl-_"] * 4)
"""Keys that nobody types. Docker's own begin with Ctrl-P, which it would hold back from the shell."""
_MAX_GREETING = 4096
_KILL_TIMEOUT = 5
_TIME_PER_KILL = 0.5
"""Commands are killed one after another, so each that is ahead adds this much to the patience."""
_STARTS_AT_ONCE = 4
"""The engine starts no more commands in a second if it is asked for more, and a request cannot be taken back."""
_EVENT_DELAY = 0.3


def control_command() -> list[str]:
    return ["/bin/sh", "-c", files(__package__).joinpath("control.sh").read_text()]


class LastingContainer:
    def __init__(self, container: Container) -> None:
        self.container = container
        container.let_input_end_with_us()  # That ends the container sooner than any other process could.
        self.warnings: list[str] = []
        self.has_ended = threading.Event()
        self.is_podman = engine.is_podman(container.client)
        self.end_mark = secrets.token_hex(8)
        shell = shlex.quote(_PODMAN_SHELL.replace("$END_MARK", self.end_mark))
        podman_init = f"/run/podman-init -g -- /bin/sh -c {shell} sh"
        self.wrapper = _WRAPPER + (podman_init if self.is_podman else _DOCKER_INIT) + ' "$@"'
        self.being_killed: set[Exec] = set()
        self._oom_events = 0
        if (said := next(container.output(), (STDOUT, b""))[1]) != b"ready\n":
            raise SetupError(
                f"A sandbox that lasts needs /bin/sh in its image, and that did not start: "
                f"{said.decode(errors='replace').strip()}. Choose another --image."
            )
        self._ordering, self._starts = threading.Lock(), Turns(_STARTS_AT_ONCE)
        threading.Thread(target=self._await_end, daemon=True).start()
        self._events = container.client.api.events(filters={"container": container.name, "event": "oom"}, decode=True)
        threading.Thread(target=self._count_memory_kills, daemon=True).start()
        self._memory_events = memory_events_of(container.pid) if self.is_podman else None

    @property
    def memory_kills(self) -> int:
        """Podman sends no event for these, but its cgroups are on this machine."""
        return self._oom_events + oom_kills_in(self._memory_events)

    def spawn(self, command: Command, deadline: float) -> "Exec":
        with self._starts.taken(deadline), engine.explained():
            try:
                return Exec(self, command)
            except docker.errors.APIError as error:
                if error.status_code in (404, 409):
                    raise SetupError("The sandbox has ended.") from None
                raise
            except OSError as error:
                raise SetupError(f"The sandbox could not start the command: {error.strerror or error}.") from None

    def order(self, signal: int, pid: int) -> None:
        with self._ordering, suppress(OSError):
            self.container.write(b"%d %d\n" % (signal, pid))

    def close(self) -> None:
        with suppress(OSError):
            self._events.close()

    def _await_end(self) -> None:
        with suppress(OSError):
            for _ in self.container.output():
                pass
        self.has_ended.set()

    def _count_memory_kills(self) -> None:
        with suppress(Exception):  # Closing the stream raises whatever the HTTP library was doing.
            for _ in self._events:
                self._oom_events += 1


class Exec(Attached):
    """A `Process` that was added to a running container."""

    def __init__(self, owner: LastingContainer, command: Command) -> None:
        self._owner, self._client = owner, owner.container.client
        self._memory_kills = owner.memory_kills
        self._ended = threading.Event()
        terminal = command.terminal is not None
        # Some shells drop the variables whose names they could not use themselves.
        odd = [f"{name}={value}" for name, value in command.variables.items() if not _SHELL_NAME.fullmatch(name)]
        argv = [
            "/bin/sh",
            "-c",
            owner.wrapper,
            "sh",
            command.folder,
            *(["env", "--", *odd] if odd else []),
            *command.argv,
        ]
        self._id = self._client.api.exec_create(
            owner.container.name,
            argv,
            stdin=True,
            tty=terminal,
            environment=dict(command.variables),
            detach_keys=_NO_DETACH,
        )["Id"]
        stream = self._client.api.exec_start(self._id, tty=terminal, socket=True)
        super().__init__(stream, owner.container.name, terminal)
        self._pieces, self._early = super().output(), list[tuple[int, bytes]]()
        if owner.is_podman:
            self._pieces = self._closing_input_at(f"\0{owner.end_mark}".encode(), self._pieces)
        try:
            self._pid = self._greet(command.terminal)
        except BaseException:
            self.close()
            raise

    def output(self) -> Iterator[tuple[int, bytes]]:
        try:
            yield from self._early
            yield from self._pieces
        finally:
            self._owner.being_killed.discard(self)
            self._ended.set()

    def wait(self) -> ExitStatus:
        self._ended.wait()
        code = KILLED
        with suppress(requests.RequestException):  # Then the whole container has gone.
            while (state := self._client.api.exec_inspect(self._id))["Running"]:
                time.sleep(0.01)
            code = KILLED if state["ExitCode"] is None else state["ExitCode"] % 256
        unexplained, self._pid = code == KILLED and self._pid, 0
        if unexplained and self._owner.memory_kills == self._memory_kills:
            time.sleep(_EVENT_DELAY)
        return ExitStatus(code, self._owner.memory_kills > self._memory_kills)

    def is_running(self) -> bool:
        return says_running(self._client, self._state)

    def signal(self, number: int) -> None:
        if number == 9:
            self.kill()
        elif pid := self._pid:
            self._owner.order(number, pid)

    def kill(self) -> None:
        pid, self._pid = self._pid, 0
        if pid:
            self._owner.order(9, pid)
            timer = threading.Timer(_KILL_TIMEOUT + _TIME_PER_KILL * len(self._owner.being_killed), self._insist)
            self._owner.being_killed.add(self)
            timer.daemon = True
            timer.start()

    def resize(self, rows: int, columns: int) -> None:
        with suppress(requests.RequestException):
            self._client.api.exec_resize(self._id, rows, columns)

    def close(self) -> None:
        """A command that is being killed is dead before its input ends, so it cannot take a part for the whole."""
        while self in self._owner.being_killed and self.is_running():
            time.sleep(0.01)
        self._owner.being_killed.discard(self)
        super().close()
        self._ended.set()

    def _closing_input_at(self, mark: bytes, pieces: Iterator[tuple[int, bytes]]) -> Iterator[tuple[int, bytes]]:
        """Pass the output on without the mark, which may come in several pieces of standard error."""
        held = b""
        for stream, data in pieces:
            if stream == STDERR:
                before, found, after = (held + data).partition(mark)
                if found:
                    self.close_input()
                data = before + after
                held = next((mark[:size] for size in range(len(mark) - 1, 0, -1) if data.endswith(mark[:size])), b"")
                data = data.removesuffix(held)
            if data:
                yield stream, data
        if held:
            yield STDERR, held

    def _state(self, api: docker.APIClient) -> dict[str, Any]:
        """Podman calls a command running until all of its output has been read, so there the kernel is asked."""
        state: dict[str, Any] = api.exec_inspect(self._id)
        if self._owner.is_podman and state["Running"] and state["Pid"]:
            state["Running"] = _is_alive(state["Pid"])
        return state

    def _insist(self) -> None:
        """Kill the whole sandbox if the command still runs, as it may have stopped the shell that was to kill it."""
        with suppress(requests.RequestException):
            if self._state(self._client.api)["Running"]:
                self._owner.warnings.append("A command could not be killed, so the whole sandbox was.")
                self._owner.container.kill()
        self._owner.being_killed.discard(self)

    def _greet(self, terminal: tuple[int, int] | None) -> int:
        """Return the command's process id, once its terminal is ready."""
        if not (line := self._read_line().strip()).isdigit() or len(line) > 9:
            raise SetupError(f"The command could not be started: {line.decode(errors='replace') or 'it was killed'}")
        if terminal:
            self.resize(*terminal)
            self.write(b"\n")
            self._read_line()  # The terminal's echo.
        return int(line)

    def _read_line(self) -> bytes:
        """Take a line from standard output, and keep whatever else comes meanwhile."""
        said = b""
        for stream, data in self._pieces:
            if stream == STDOUT:
                line, newline, data = data.partition(b"\n")
                said += line
            if data:
                self._early.append((stream, data))
            if (stream == STDOUT and newline) or len(said) + sum(len(data) for _, data in self._early) > _MAX_GREETING:
                break
        return said


def _is_alive(pid: int) -> bool:
    with suppress(FileNotFoundError, ProcessLookupError):
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[0] != b"Z"
    return False
