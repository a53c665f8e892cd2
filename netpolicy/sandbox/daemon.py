"""The process that owns a sandbox from `egressgate sandbox start`, until it is stopped or its time is up.

If the daemon is killed, its sandbox ends as any other does when its owner dies. `attachment.py` is the other side.
"""

import errno
import os
import signal
import socket
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import NoReturn

import msgspec

from egressgate.netpolicy.sandbox.attachment import DaemonStatus, SandboxEnding, socket_of
from egressgate.netpolicy.sandbox.backends import channel
from egressgate.netpolicy.sandbox.delegation import GREETING, start_delegate
from egressgate.netpolicy.sandbox.handle import STOPPED, Handle
from egressgate.netpolicy.sandbox.private import if_orphaned
from egressgate.netpolicy.sandbox.sandbox import Sandbox, lasting
from egressgate.netpolicy.sandbox.turns import NoTurn, Turns
from egressgate.proxy.common.errors import EgressError, SetupError
from egressgate.proxy.common.paths import short_path

_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
_SAVE_EVERY = 0.2
_WAITERS_PER_COMMAND = 4


def keep(sandbox: Sandbox, name: str | None, progress: Callable[[str], None], main: Callable[[], object]) -> str:
    """Start the sandbox in a new process that outlives this one, and return its name. Call this before any thread.

    `progress` is told how the start is getting on, and then its warnings. `main` runs a command line that a caller
    delegates.
    """
    ours, theirs = socket.socketpair()
    if os.fork() == 0:
        ours.close()
        _become_daemon(sandbox, name, theirs, main)
    theirs.close()
    with ours:
        try:
            while "progress" in (report := channel.receive_message(ours)):
                progress(report["progress"])
        except OSError:
            raise SetupError("The sandbox's daemon ended before the sandbox had started.") from None
    if "error" in report:
        raise SetupError(report["error"])
    for warning in report["warnings"]:
        progress(warning)
    return str(report["name"])


def _become_daemon(sandbox: Sandbox, name: str | None, starter: socket.socket, main: Callable[[], object]) -> NoReturn:
    try:
        _detach(keeping=starter.fileno())
        delegate = start_delegate(main)
        for number in _SIGNALS:
            signal.signal(number, lambda *_: sys.exit())
        with ExitStack() as stack:
            try:
                control_socket = (
                    stack.enter_context(_control_socket(name)) if name is not None else None
                )  # A taken name is refused first.
                handle = lasting(sandbox, name, lambda text: channel.send_message(starter, {"progress": text}))
                stack.callback(lambda: handle.begin_to_stop().exception())
                control_socket = control_socket or stack.enter_context(_control_socket(handle.info.name))
            except Exception as error:
                stack.close()
                channel.send_message(starter, {"error": _in_words(error)})
                raise
            daemon = _Daemon(handle, control_socket, delegate)
            with starter:  # If the starter has been interrupted, this raises.
                channel.send_message(starter, {"name": handle.info.name, "warnings": daemon.first_warnings})
            ending = daemon.keep()
        daemon.say_stopped(ending)
    finally:
        os._exit(0)


class _Daemon:
    def __init__(self, handle: Handle, control_socket: socket.socket, delegate: socket.socket) -> None:
        self._handle, self._control_socket, self._delegate = handle, control_socket, delegate
        self.first_warnings = handle.warnings
        self._stoppers: list[socket.socket] = []
        self._is_signalled = False
        # A caller that waits here holds a descriptor, so those for whom there is no room are sent away to try again.
        self._turns = {"spawn": handle.turns, "synchronise": Turns(_WAITERS_PER_COMMAND * handle.turns.count)}
        for number in _SIGNALS:
            signal.signal(number, self._note_signal)

    def keep(self) -> SandboxEnding:
        """Answer callers until the sandbox has been removed, and keep what there is to tell of it."""
        handle, saved = self._handle, self._ending(None)
        saved.save()
        threading.Thread(target=self._accept, daemon=True).start()
        while not handle.stopped.wait(_SAVE_EVERY):
            if self._is_signalled:
                handle.begin_to_stop()
            if (ending := self._ending(None)) != saved:
                saved = ending
                saved.save()
        error = handle.begin_to_stop().exception()
        problems = [f"The sandbox could not be removed cleanly. {_in_words(error)}"] if error else []
        ending = self._ending(handle.how_it_ended, *problems)
        ending.save()
        if self._stoppers and ending.how == STOPPED and not (ending.warnings or ending.changes()):
            ending.forget()  # Whoever stopped it knows all that there is to tell.
        return ending

    def say_stopped(self, ending: SandboxEnding) -> None:
        """Answer those who asked for the stop, now that the name is free again."""
        for stopper in self._stoppers:
            with suppress(OSError):
                channel.send_message(stopper, msgspec.to_builtins(ending))

    def _note_signal(self, *_: object) -> None:
        self._is_signalled = True

    def _ending(self, how: str | None, *problems: str) -> SandboxEnding:
        info, later = self._handle.info, [each for each in self._handle.warnings if each not in self.first_warnings]
        return SandboxEnding(
            name=info.name,
            id=info.id,
            started=info.started,
            writable=info.writable,
            how=how,
            warnings=[*later, *problems],
        )

    def _accept(self) -> None:
        def start(caller: socket.socket) -> None:
            threading.Thread(target=self._admit, args=(caller,), daemon=True).start()

        channel.serve_clients(self._control_socket, start)

    def _admit(self, caller: socket.socket) -> None:
        with caller, suppress(OSError), ExitStack() as turn:
            if caller.recv(1, socket.MSG_PEEK) == GREETING[:1]:
                socket.send_fds(self._delegate, [b"\n"], [caller.fileno()])
                return
            request, sandbox_id, deadline = channel.receive_message(caller)
            if sandbox_id not in (None, self._handle.info.id):
                return
            try:
                if request in self._turns:
                    turn.enter_context(self._turns[request].taken(deadline=0))
            except NoTurn:
                channel.send_message(caller, False)
            else:
                channel.send_message(caller, True)
                self._answer(caller, request, deadline)

    def _answer(self, caller: socket.socket, request: str, deadline: float) -> None:
        handle = self._handle
        match request:
            case "status":
                status = DaemonStatus(
                    info=handle.info,
                    capacity=handle.turns.count,
                    how_it_ended=handle.how_it_ended,
                    warnings=handle.warnings,
                )
                channel.send_message(caller, msgspec.to_builtins(status, str_keys=True))
            case "synchronise":
                handle.synchronise()
                channel.send_message(caller, None)
            case "spawn" if sockets := channel.accept(caller):
                caller.close()
                channel.serve(*sockets, partial(handle.spawn, deadline=deadline))
            case "stop":
                self._stoppers.append(caller.dup())
                handle.begin_to_stop()


def _in_words(error: BaseException) -> str:
    return str(error) if isinstance(error, EgressError) else repr(error)


def _detach(keeping: int) -> None:
    """Leave the terminal, and let go of the starter's files, so that `$(egressgate sandbox start)` returns."""
    os.setsid()
    nowhere = os.open(os.devnull, os.O_RDWR)
    for descriptor in {0, 1, 2} - {keeping}:
        os.dup2(nowhere, descriptor)
    os.closerange(3, keeping)
    os.closerange(max(3, keeping + 1), os.sysconf("SC_OPEN_MAX"))


@contextmanager
def _control_socket(name: str) -> Iterator[socket.socket]:
    path = socket_of(name)
    with socket.socket(socket.AF_UNIX) as control_socket:
        try:
            _bind(control_socket, path)
        except OSError as error:
            if error.errno == errno.EADDRINUSE:
                raise SetupError(f"There is already a sandbox named {name}. Stop it, or choose another.") from None
            raise SetupError(f"Cannot make {path}: {error.strerror}. Set HOME to a folder of yours.") from None
        with if_orphaned(os.unlink, str(path)):
            try:
                yield control_socket
            finally:
                path.unlink(missing_ok=True)


def _bind(control_socket: socket.socket, path: Path) -> None:
    with short_path(path) as address:
        with socket.socket(socket.AF_UNIX) as probe:
            if probe.connect_ex(address) == errno.ECONNREFUSED:  # It is left from before the machine was restarted.
                path.unlink(missing_ok=True)
        control_socket.bind(address)
    path.chmod(0o600)  # Nobody can connect before `listen`.
    control_socket.listen(socket.SOMAXCONN)
