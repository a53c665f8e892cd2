"""Giving the proxy the sockets that listen inside a sandbox, and again whenever it restarts or they change."""

import secrets
import select
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, suppress
from pathlib import Path

from egressgate.netpolicy.admin_client import AdminClient
from egressgate.netpolicy.clients.kit import ask_needs
from egressgate.netpolicy.sandbox.backends.base import Plan
from egressgate.netpolicy.sandbox.backends.process.services import Services
from egressgate.netpolicy.sandbox.identity import Identity, identity
from egressgate.proxy.common.errors import SetupError
from egressgate.proxy.common.namespaced import NAMESPACED_CLIENTS
from egressgate.proxy.net.endpoints import Endpoint
from egressgate.proxy.net.unix import short_path

PROXY = Endpoint("127.0.0.1", 3128)
_PATIENCE = 60
_RETRY = 0.2
_FIRST_LOOK = 1.0
"""The proxy tells only of changes after a handover, so the services are asked for once more, this long after it."""
_TIME_TO_RESTART = 5
"""While the proxy is away, clients wait for this long. After that they are hung up on."""


def local_identity(admin: AdminClient, plan: Plan) -> AbstractContextManager[Identity]:
    """A sandbox that finds the proxy on its own loopback has a made-up address in the records."""
    return identity(admin, PROXY, str(NAMESPACED_CLIENTS[secrets.randbits(64)]), plan.applicant)


@contextmanager
def handed_over(listener: socket.socket, services: Services, identity: Identity, state: Path) -> Iterator[None]:
    """Have the proxy accept the clients of the listener and of the services, until the block ends.

    `state` is its state folder on this host.
    """
    listener.setblocking(False)  # Its copies share this setting, so a blocking one here would stall the proxy.
    with ExitStack() as on_failure:
        on_failure.callback(services.close)
        services.follow(identity.kit.needs.services)
        link = _hand_over(listener, services, identity, state)
        on_failure.pop_all()
    ending, ended = socket.socketpair()
    threading.Thread(target=_keep, args=(link, listener.dup(), services, identity, state, ended), daemon=True).start()
    with ending:
        try:
            yield
        finally:
            ending.shutdown(socket.SHUT_RDWR)


def _keep(
    link: socket.socket,
    listener: socket.socket,
    services: Services,
    identity: Identity,
    state: Path,
    ended: socket.socket,
) -> None:
    with listener, ended, closing(services):
        while True:
            with link, suppress(OSError):
                _await_change(link, services, identity, ended)
            lost, pause = time.monotonic(), 0.0
            while not _readable([ended], pause):
                with suppress(SetupError):
                    link = _hand_over(listener, services, identity, state)
                    break
                pause = _RETRY
                if time.monotonic() - lost > _TIME_TO_RESTART:
                    for each in (listener, *(each for each, _ in services.listening)):
                        _turn_away(each)
            else:
                return


def _await_change(link: socket.socket, services: Services, identity: Identity, ended: socket.socket) -> None:
    """Return once the proxy has gone, the sandbox has ended, or the services are not those that the proxy was given."""
    patience: float | None = _FIRST_LOOK
    while True:
        if _readable([link, ended], patience) and (_readable([ended], 0) or not link.recv(64)):
            return
        patience = _FIRST_LOOK
        with suppress(SetupError):
            if services.follow(ask_needs(identity.admin, identity.agent).services):
                return
            patience = None


def _hand_over(listener: socket.socket, services: Services, identity: Identity, state: Path) -> socket.socket:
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
            for each, destination in services.listening:
                socket.send_fds(link, [f"{destination}\n".encode()], [each.fileno()])
            on_failure.pop_all()
    except OSError as error:
        raise SetupError(
            f"The proxy at {identity.admin.endpoint} cannot be reached through its state folder "
            f"({error.strerror or error}). This sandbox needs a proxy on this machine, and not in a virtual "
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
