"""Reaching a sandbox that another process keeps, as after `egressgate sandbox start`.

Whoever can connect to a keeper's socket can run commands in its sandbox. So the socket is private, and lies directly in
the home folder, which no sandbox can be given.
"""

import re
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import msgspec

from egressgate.netpolicy.sandbox.backends import channel
from egressgate.netpolicy.sandbox.backends.commands import Command, Process
from egressgate.netpolicy.sandbox.handle import SandboxInfo
from egressgate.netpolicy.sandbox.private import home
from egressgate.proxy.common.errors import SetupError
from egressgate.proxy.net.unix import short_path

_PREFIX = ".egressgate-sandbox-"
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,39}")


class NoSuchSandbox(SetupError):
    """No keeper answers to this name."""


def is_name(text: str) -> bool:
    return _NAME.fullmatch(text) is not None


def socket_of(name: str) -> Path:
    if not is_name(name):
        raise SetupError(f"{name!r} cannot be a sandbox's name. Use up to 40 letters, digits, '_', '.' and '-'.")
    return home() / f"{_PREFIX}{name}"


def kept() -> list[SandboxInfo]:
    """Return the user's kept sandboxes, oldest first."""
    found = []
    for path in home().glob(f"{_PREFIX}*"):
        with suppress(SetupError):
            found.append(Attachment(path.name.removeprefix(_PREFIX)).info())
    return sorted(found, key=lambda info: info.started)


class Attachment:
    """A `Spawner` whose sandbox is in a keeper's hands."""

    def __init__(self, name: str) -> None:
        self._name = name

    @property
    def warnings(self) -> list[str]:
        with suppress(NoSuchSandbox):
            return list(self._ask("warnings"))
        return []

    def info(self) -> SandboxInfo:
        return msgspec.convert(self._ask("info"), SandboxInfo, str_keys=True)

    def synchronise(self) -> None:
        with suppress(NoSuchSandbox):
            self._ask("synchronise")

    def spawn(self, command: Command) -> Process:
        with self._connection("spawn") as door:
            try:
                return channel.RemoteProcess(door, command)
            except channel.NotStarted as error:
                raise SetupError(str(error)) from None

    def stop(self) -> list[str]:
        """Return once the sandbox and its token have gone, with the last warnings."""
        return list(self._ask("stop"))

    def _ask(self, request: str) -> Any:
        with self._connection(request) as door:
            return channel.receive_message(door)

    @contextmanager
    def _connection(self, request: str) -> Iterator[socket.socket]:
        try:
            with socket.socket(socket.AF_UNIX) as door, short_path(socket_of(self._name)) as address:
                door.connect(address)
                channel.send_message(door, request)
                yield door
        except OSError:
            raise NoSuchSandbox(
                f"There is no sandbox named {self._name}. It may have been stopped, or have reached its --timeout. "
                "See `egressgate sandbox list`."
            ) from None
