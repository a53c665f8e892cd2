"""Reaching a sandbox that another process keeps, as after `egressgate sandbox start`.

Whoever can connect to a keeper's socket can run commands in its sandbox. So the socket is private, and lies directly in
the home folder, which no sandbox can be given.
"""

import math
import re
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path

import msgspec
from msgspec import Struct

from egressgate.netpolicy.sandbox import endings
from egressgate.netpolicy.sandbox.backends import channel
from egressgate.netpolicy.sandbox.backends.commands import Command, Process
from egressgate.netpolicy.sandbox.endings import Ending
from egressgate.netpolicy.sandbox.handle import SandboxInfo
from egressgate.netpolicy.sandbox.private import home
from egressgate.netpolicy.sandbox.turns import NoTurn
from egressgate.proxy.common.errors import SetupError
from egressgate.proxy.common.rates import backoff
from egressgate.proxy.net.unix import short_path

_PREFIX = ".egressgate-sandbox-"
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,39}")
_TIME_TO_ANSWER, _TIME_TO_BE_LISTED = 30, 3
_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 1.0


class NoSuchSandbox(SetupError):
    """No keeper answers to this name."""


class Status(Struct, kw_only=True):
    """What a keeper says of its sandbox."""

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
    return home() / f"{_PREFIX}{name}"


def _keepers() -> dict[str, Status | None]:
    """Map each keeper's name to what it says, or to None if it does not answer."""
    found: dict[str, Status | None] = {}
    for name in filter(is_name, (path.name.removeprefix(_PREFIX) for path in home().glob(f"{_PREFIX}*"))):
        try:
            found[name] = _status(name, patience=_TIME_TO_BE_LISTED)
        except NoSuchSandbox:
            continue
        except SetupError:
            found[name] = None
    return found


def survey() -> tuple[dict[str, Status | None], list[Ending]]:
    """Return what the user's keepers say, by name, and the endings of the other sandboxes that have not been shown."""
    earlier, keepers = endings.saved(), _keepers()
    alive = {status.info.id for status in keepers.values() if status}
    silent = {name for name, status in keepers.items() if not status}
    gone = {ending.id for ending in earlier if ending.id not in alive and ending.name not in silent}
    return keepers, [ending for ending in endings.saved() if ending.id in gone]  # A keeper saves again as it goes.


def ended(name: str) -> list[Ending]:
    return [ending for ending in survey()[1] if ending.name == name]


class Attachment:
    """A `Spawner` whose sandbox is in a keeper's hands. A later sandbox of the same name is not this one."""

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
        last = [warning for each in endings.saved() if each.id == self.info().id for warning in each.warnings]
        return list(dict.fromkeys([*self._first_status.warnings, *last]))

    def synchronise(self) -> None:
        with suppress(NoSuchSandbox), _connection(self._name, self.info().id, "synchronise") as door:
            channel.receive_message(door)

    def spawn(self, command: Command, deadline: float) -> Process:
        with _connection(self._name, self.info().id, "spawn", deadline) as door:
            try:
                return channel.RemoteProcess(door, command)
            except channel.NotStarted as error:
                raise SetupError(str(error)) from None

    def stop(self) -> Ending | None:
        """Return once the sandbox and its token have gone. Return None if they had already."""
        with suppress(NoSuchSandbox), _connection(self._name, self.info().id, "stop") as door:
            return msgspec.convert(channel.receive_message(door), Ending)
        return None

    @cached_property
    def _first_status(self) -> Status:
        try:
            return _status(self._name)
        except NoSuchSandbox as error:
            last = [each for each in endings.saved() if each.name == self._name][-1:]
            told = [line for each in last for line in (f"It {each.reason}.", *each.warnings)]
            raise NoSuchSandbox(" ".join([str(error), *told, "See `egressgate sandbox list`."])) from None


def _status(name: str, sandbox_id: str | None = None, patience: float = _TIME_TO_ANSWER) -> Status:
    with _connection(name, sandbox_id, "status", patience=patience) as door:
        return msgspec.convert(channel.receive_message(door), Status, str_keys=True)


@contextmanager
def _connection(
    name: str, sandbox_id: str | None, request: str, deadline: float = math.inf, patience: float = _TIME_TO_ANSWER
) -> Iterator[socket.socket]:
    """Yield a connection on which the keeper has taken the request. One that has no room is asked again."""
    try:
        for pause in backoff(_FIRST_PAUSE, _LONGEST_PAUSE):
            with socket.socket(socket.AF_UNIX) as door, short_path(socket_of(name)) as address:
                door.connect(address)
                door.settimeout(patience)
                channel.send_message(door, [request, sandbox_id, deadline])
                if channel.receive_message(door):
                    door.settimeout(None)
                    yield door
                    return
            if time.monotonic() >= deadline:
                raise NoTurn
            time.sleep(max(0, min(pause, deadline - time.monotonic())))
    except (FileNotFoundError, ConnectionError) as error:
        if isinstance(error, ConnectionError) and request != "status":
            _status(name, sandbox_id)  # This raises if the keeper has really gone.
            raise SetupError(f"The keeper of the sandbox {name} hung up. Try again.") from None
        raise NoSuchSandbox(f"There is no sandbox named {name}.") from None
    except OSError as error:
        raise SetupError(f"Cannot reach the keeper of the sandbox {name}: {error.strerror or error}.") from None
