"""Reaching a sandbox that another process keeps, as after `egressgate sandbox start`.

Whoever can connect to a daemon's socket can run commands in its sandbox. So the socket is private, and lies directly in
the home folder, which no sandbox can be given.
"""

import json
import math
import re
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec
from msgspec import Struct

from egressgate.netpolicy.sandbox.backends import channel
from egressgate.netpolicy.sandbox.backends.commands import Command, Process
from egressgate.netpolicy.sandbox.delegation import SOCKET_PREFIX
from egressgate.netpolicy.sandbox.handle import SandboxInfo
from egressgate.netpolicy.sandbox.private import home
from egressgate.netpolicy.sandbox.turns import NoTurn
from egressgate.proxy.common.errors import SetupError
from egressgate.proxy.common.paths import short_path
from egressgate.proxy.common.rates import backoff
from egressgate.proxy.common.state import write_public
from egressgate.proxy.common.trust import users_state_folder

if TYPE_CHECKING:
    from egressgate.netpolicy.sandbox.changes import Changes

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,39}")
_TIME_TO_ANSWER, _TIME_TO_BE_LISTED = 30, 3
_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 1.0


class SandboxEnding(Struct, frozen=True, kw_only=True):
    """What there is to tell of a sandbox from `egressgate sandbox start` once it has ended. It is kept until it is
    shown.

    A daemon saves this from the start and whenever it changes, so that it is there even if the daemon is killed.
    """

    name: str
    id: str
    started: float
    writable: list[str]
    how: str | None = None
    """How it ended, as words that follow its name. If its daemon has gone without saying, that was killed."""
    warnings: list[str] = []
    """Those that arose after the start."""

    @property
    def reason(self) -> str:
        return self.how or "ended when its daemon was killed"

    def changes(self) -> "Changes | None":
        """Return what the sandbox changed. Whatever a killed daemon left in the copy is collected first."""
        from egressgate.netpolicy.sandbox.changes import Changes

        if self.how:
            return Changes.of(self.id) if self.writable else None
        for folder in self.writable:
            with suppress(SetupError):
                return Changes.find(self.id, folder)
        return None

    def save(self) -> None:
        with suppress(OSError, SetupError):  # A full disk must not end the sandbox.
            _folder().mkdir(mode=0o700, parents=True, exist_ok=True)
            write_public(self._file, json.dumps(msgspec.to_builtins(self)).encode(), mode=0o600)

    def forget(self) -> None:
        with suppress(OSError):
            self._file.unlink()

    @property
    def _file(self) -> Path:
        return _folder() / f"{self.id}.json"


def saved() -> list[SandboxEnding]:
    """Return what has been saved, oldest first. Some of these sandboxes may still be running."""
    found = []
    for file in _folder().glob("*.json"):
        with suppress(OSError, ValueError, msgspec.ValidationError):
            found.append(msgspec.convert(json.loads(file.read_bytes()), SandboxEnding))
    return sorted(found, key=lambda ending: ending.started)


def _folder() -> Path:
    return users_state_folder() / "sandboxes"


class NoSuchSandbox(SetupError):
    """No daemon answers to this name."""


class DaemonStatus(Struct, kw_only=True):
    """What a daemon says of its sandbox."""

    info: SandboxInfo
    capacity: int
    how_it_ended: str | None
    """If it has ended, its last changes are still being taken."""
    warnings: list[str]


def is_name(text: str) -> bool:
    return _NAME.fullmatch(text) is not None


def socket_of(name: str) -> Path:
    if not is_name(name):
        raise SetupError(f"{name!r} cannot be a sandbox's name. Use up to 40 letters, digits, '_', '.' and '-'.")
    return home() / f"{SOCKET_PREFIX}{name}"


def _daemons() -> dict[str, DaemonStatus | None]:
    """Map each daemon's name to what it says, or to None if it does not answer."""
    found: dict[str, DaemonStatus | None] = {}
    for name in filter(is_name, (path.name.removeprefix(SOCKET_PREFIX) for path in home().glob(f"{SOCKET_PREFIX}*"))):
        try:
            found[name] = _status(name, patience=_TIME_TO_BE_LISTED)
        except NoSuchSandbox:
            continue
        except SetupError:
            found[name] = None
    return found


def survey() -> tuple[dict[str, DaemonStatus | None], list[SandboxEnding]]:
    """Return what the user's daemons say, by name, and the endings of the other sandboxes that have not been shown."""
    earlier, daemons = saved(), _daemons()
    alive = {status.info.id for status in daemons.values() if status}
    silent = {name for name, status in daemons.items() if not status}
    gone = {ending.id for ending in earlier if ending.id not in alive and ending.name not in silent}
    return daemons, [ending for ending in saved() if ending.id in gone]  # A daemon saves again as it goes.


def ended(name: str) -> list[SandboxEnding]:
    return [ending for ending in survey()[1] if ending.name == name]


class Attachment:
    """A `Spawner` whose sandbox is in a daemon's hands. A later sandbox of the same name is not this one."""

    def __init__(self, name: str) -> None:
        self._name = name

    def info(self) -> SandboxInfo:
        return self._first_status.info

    @property
    def capacity(self) -> int:
        return self._first_status.capacity

    @property
    def is_alive(self) -> bool:
        with suppress(NoSuchSandbox):
            return _status(self._name, self.info().id).how_it_ended is None
        return False

    @property
    def warnings(self) -> list[str]:
        with suppress(NoSuchSandbox):
            return _status(self._name, self.info().id).warnings
        last = [warning for each in saved() if each.id == self.info().id for warning in each.warnings]
        return list(dict.fromkeys([*self._first_status.warnings, *last]))

    def synchronise(self) -> None:
        with suppress(NoSuchSandbox), _connection(self._name, self.info().id, "synchronise") as control_socket:
            channel.receive_message(control_socket)

    def spawn(self, command: Command, deadline: float = math.inf) -> Process:
        with _connection(self._name, self.info().id, "spawn", deadline) as control_socket:
            try:
                return channel.RemoteProcess(control_socket, command)
            except channel.NotStarted as error:
                raise SetupError(str(error)) from None

    def stop(self) -> SandboxEnding | None:
        """Return once the sandbox and its token have gone. Return None if they had already."""
        with suppress(NoSuchSandbox), _connection(self._name, self.info().id, "stop") as control_socket:
            return msgspec.convert(channel.receive_message(control_socket), SandboxEnding)
        return None

    @cached_property
    def _first_status(self) -> DaemonStatus:
        try:
            return _status(self._name)
        except NoSuchSandbox as error:
            last = [each for each in saved() if each.name == self._name][-1:]
            told = [line for each in last for line in (f"It {each.reason}.", *each.warnings)]
            raise NoSuchSandbox(" ".join([str(error), *told, "See `egressgate sandbox list`."])) from None


def _status(name: str, sandbox_id: str | None = None, patience: float = _TIME_TO_ANSWER) -> DaemonStatus:
    with _connection(name, sandbox_id, "status", patience=patience) as control_socket:
        return msgspec.convert(channel.receive_message(control_socket), DaemonStatus, str_keys=True)


@contextmanager
def _connection(
    name: str, sandbox_id: str | None, request: str, deadline: float = math.inf, patience: float = _TIME_TO_ANSWER
) -> Iterator[socket.socket]:
    """Yield a connection on which the daemon has taken the request. One that has no room is asked again."""
    try:
        for pause in backoff(_FIRST_PAUSE, _LONGEST_PAUSE):
            with socket.socket(socket.AF_UNIX) as control_socket, short_path(socket_of(name)) as address:
                control_socket.connect(address)
                control_socket.settimeout(patience)
                channel.send_message(control_socket, [request, sandbox_id, deadline])
                if channel.receive_message(control_socket):
                    control_socket.settimeout(None)
                    yield control_socket
                    return
            if time.monotonic() >= deadline:
                raise NoTurn
            time.sleep(max(0, min(pause, deadline - time.monotonic())))
    except (FileNotFoundError, ConnectionError) as error:
        if isinstance(error, ConnectionError) and request != "status":
            _status(name, sandbox_id)  # This raises if the daemon has really gone.
            raise SetupError(f"The daemon of the sandbox {name} hung up. Try again.") from None
        raise NoSuchSandbox(f"There is no sandbox named {name}.") from None
    except OSError as error:
        raise SetupError(f"Cannot reach the daemon of the sandbox {name}: {error.strerror or error}.") from None
