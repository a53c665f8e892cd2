"""The process that owns a sandbox from `egressgate sandbox start`, until it is stopped or its time is up.

If the keeper is killed, its sandbox ends as any other does when its owner dies. `attachment.py` is the other side.
"""

import errno
import os
import signal
import socket
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NoReturn

import msgspec

from egressgate.netpolicy.sandbox.attachment import socket_of
from egressgate.netpolicy.sandbox.backends import channel
from egressgate.netpolicy.sandbox.handle import Handle
from egressgate.netpolicy.sandbox.reaper import if_orphaned
from egressgate.netpolicy.sandbox.sandbox import Sandbox, lasting
from egressgate.proxy.common.errors import EgressError, SetupError
from egressgate.proxy.net.unix import short_path


def keep(sandbox: Sandbox, name: str | None, progress: Callable[[str], None]) -> str:
    """Start the sandbox in a new process that outlives this one, and return its name. Call this before any thread."""
    ours, theirs = socket.socketpair()
    if os.fork() == 0:
        ours.close()
        _become_keeper(sandbox, name, theirs)
    theirs.close()
    with ours:
        try:
            while "progress" in (report := channel.receive_message(ours)):
                progress(report["progress"])
        except OSError:
            raise SetupError("The sandbox's keeper ended before the sandbox had started.") from None
    if "error" in report:
        raise SetupError(report["error"])
    return str(report["name"])


def _become_keeper(sandbox: Sandbox, name: str | None, starter: socket.socket) -> NoReturn:
    try:
        _detach(keeping=starter.fileno())
        signal.signal(signal.SIGTERM, lambda *_: sys.exit())
        with ExitStack() as stack:
            try:
                door = stack.enter_context(_door(name)) if name is not None else None  # A taken name is refused first.
                handle = lasting(sandbox, name, lambda text: channel.send_message(starter, {"progress": text}))
                stack.callback(handle.stop)
                door = door or stack.enter_context(_door(handle.info.name))
            except Exception as error:
                stack.close()
                channel.send_message(starter, {"error": str(error) if isinstance(error, EgressError) else repr(error)})
                raise
            keeper = _Keeper(handle, door)
            channel.send_message(
                starter, {"name": handle.info.name}
            )  # If the starter has been interrupted, this raises.
            starter.close()
            handle.stopped.wait()
        keeper.say_stopped()
    finally:
        os._exit(0)


class _Keeper:
    def __init__(self, handle: Handle, door: socket.socket) -> None:
        self._handle, self._door = handle, door
        self._stoppers: list[socket.socket] = []
        threading.Thread(target=self._accept, daemon=True).start()

    def say_stopped(self) -> None:
        """Answer those who asked for the stop, now that the name is free again."""
        for stopper in self._stoppers:
            with suppress(OSError):
                channel.send_message(stopper, self._handle.warnings)

    def _accept(self) -> None:
        while self._door.fileno() >= 0:
            with suppress(OSError):
                threading.Thread(target=self._answer, args=(self._door.accept()[0],), daemon=True).start()

    def _answer(self, caller: socket.socket) -> None:
        with caller, suppress(OSError):
            match channel.receive_message(caller):
                case "info":
                    channel.send_message(caller, msgspec.to_builtins(self._handle.info, str_keys=True))
                case "warnings":
                    channel.send_message(caller, self._handle.warnings)
                case "synchronise":
                    self._handle.synchronise()
                    channel.send_message(caller, None)
                case "spawn" if sockets := channel.accept(caller):
                    channel.serve(*sockets, self._handle.spawn)
                case "stop":
                    self._stoppers.append(caller.dup())
                    self._handle.stop()


def _detach(keeping: int) -> None:
    """Leave the terminal, and let go of the starter's files, so that `$(egressgate sandbox start)` returns."""
    os.setsid()
    nowhere = os.open(os.devnull, os.O_RDWR)
    for descriptor in {0, 1, 2} - {keeping}:
        os.dup2(nowhere, descriptor)
    os.closerange(3, keeping)
    os.closerange(max(3, keeping + 1), os.sysconf("SC_OPEN_MAX"))


@contextmanager
def _door(name: str) -> Iterator[socket.socket]:
    path = socket_of(name)
    with socket.socket(socket.AF_UNIX) as door:
        try:
            _bind(door, path)
        except OSError as error:
            if error.errno == errno.EADDRINUSE:
                raise SetupError(f"There is already a sandbox named {name}. Stop it, or choose another.") from None
            raise SetupError(f"Cannot make {path}: {error.strerror}. Set HOME to a folder of yours.") from None
        with if_orphaned(os.unlink, str(path)):
            try:
                yield door
            finally:
                path.unlink(missing_ok=True)


def _bind(door: socket.socket, path: Path) -> None:
    with short_path(path) as address:
        with socket.socket(socket.AF_UNIX) as probe:
            if probe.connect_ex(address) == errno.ECONNREFUSED:  # It is left from before the machine was restarted.
                path.unlink(missing_ok=True)
        door.bind(address)
    path.chmod(0o600)  # Nobody can connect before `listen`.
    door.listen(128)
