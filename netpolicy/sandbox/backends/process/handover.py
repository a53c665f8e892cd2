"""Giving the proxy the socket that listens inside a sandbox, and giving it again whenever the proxy restarts."""

import select
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from egressgate.netpolicy.sandbox.identity import Identity
from egressgate.proxy.common.errors import SetupError
from egressgate.proxy.net.unix import short_path

_PATIENCE = 10
_RETRY = 0.2
_TIME_TO_RESTART = 5
"""While the proxy is away, clients wait for this long. After that they are hung up on."""


@contextmanager
def handed_over(listener: socket.socket, identity: Identity, state: Path) -> Iterator[None]:
    """Have the proxy accept the listener's clients until the block ends. `state` is its state folder on this host."""
    listener.setblocking(False)  # Its copies share this setting, so a blocking one here would stall the proxy.
    link = _hand_over(listener, identity, state)
    ending, ended = socket.socketpair()
    threading.Thread(target=_keep, args=(link, listener.dup(), identity, state, ended), daemon=True).start()
    with ending:
        try:
            yield
        finally:
            ending.shutdown(socket.SHUT_RDWR)


def _keep(link: socket.socket, listener: socket.socket, identity: Identity, state: Path, ended: socket.socket) -> None:
    with listener, ended:
        while True:
            with link:
                _readable([link, ended])
            lost = time.monotonic()
            while not _readable([ended], _RETRY):
                with suppress(SetupError):
                    link = _hand_over(listener, identity, state)
                    break
                if time.monotonic() - lost > _TIME_TO_RESTART:
                    _turn_away(listener)
            else:
                return


def _hand_over(listener: socket.socket, identity: Identity, state: Path) -> socket.socket:
    """Return a connection to the proxy, which serves the listener for as long as that stays open."""
    asked = {"token": identity.token_id, "client": identity.client}
    theirs = Path(identity.admin.call("POST", "handovers", asked)["socket"])
    ours = state / theirs.parent.name / theirs.name  # A proxy in a container has another name for its state folder.
    try:
        with ExitStack() as on_failure, short_path(ours if ours.exists() else theirs) as address:
            link = on_failure.enter_context(socket.socket(socket.AF_UNIX))
            link.settimeout(_PATIENCE)
            link.connect(address)
            socket.send_fds(link, [b"\n"], [listener.fileno()])
            if not link.recv(1):
                raise ConnectionResetError("it hung up")
            on_failure.pop_all()
    except OSError as error:
        raise SetupError(
            f"The proxy at {identity.admin.endpoint} cannot be reached through its state folder "
            f"({error.strerror or error}). The process back end needs a proxy on this machine, and not in a virtual "
            "one. If it is here, name its folder with --state-dir."
        ) from None
    return link


def _turn_away(listener: socket.socket) -> None:
    with suppress(OSError):
        for _ in range(socket.SOMAXCONN):
            listener.accept()[0].close()


def _readable(sockets: list[socket.socket], seconds: float | None = None) -> bool:
    waiting = select.poll()
    for each in sockets:
        waiting.register(each, select.POLLIN)
    return bool(waiting.poll(None if seconds is None else seconds * 1000))
