"""Giving the proxy the sockets that listen on a sandbox's loopback: its own port, and those of allowed services.

They are handed over again when the proxy restarts, and kept in step with its policy.
"""

import errno
import os
import secrets
import socket
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, suppress
from pathlib import Path

from egressgate.netpolicy.admin_client import AdminClient
from egressgate.netpolicy.clients.kit import ask_needs
from egressgate.netpolicy.sandbox.backends.base import Plan
from egressgate.netpolicy.sandbox.backends.channel import readable
from egressgate.netpolicy.sandbox.identity import Identity, identity
from egressgate.proxy.common.errors import SetupError, trying_to
from egressgate.proxy.common.messages import NAMESPACED_CLIENTS
from egressgate.proxy.common.paths import short_path
from egressgate.proxy.net.endpoints import Endpoint
from egressgate.proxy.policy.needs import Service

MAX_SERVICES = 128
"""Each costs the owner and the proxy a descriptor."""

PROXY = Endpoint("127.0.0.1", 3128)
_TIMEOUT = 60
_RETRY = 0.2
_FIRST_LOOK = 1.0
"""The proxy tells only of changes after a handover, so the services are asked for once more, this long after it."""
_TIME_TO_RESTART = 5
"""While the proxy is away, clients wait for this long. After that they are hung up on."""


class ServicePorts:
    """The ports on a sandbox's loopback that lead to allowed services, kept in step with the policy.

    A socket belongs to the network namespace that it was made in. So a process inside makes each one, the owner binds
    it, which it may do even below port 1024, and the proxy accepts its clients.
    """

    def __init__(self, maker: socket.socket, warn: Callable[[str], None]) -> None:
        """`maker` leads to a process in the sandbox's network, which answers an address family with a new socket."""
        self._maker, self._warn = maker, warn
        self._wanted: Sequence[Service] = []
        self._listeners: dict[tuple[str, int], socket.socket] = {}

    @property
    def listening(self) -> list[tuple[socket.socket, str]]:
        """Each listener, with its destination."""
        found = ((self._listeners.get((each.address, each.port)), each.destination) for each in self._wanted)
        return [(listener, destination) for listener, destination in found if listener]

    def follow(self, wanted: Sequence[Service]) -> bool:
        """Listen for these services and no others. Return whether that is a change."""
        if wanted == self._wanted:
            return False
        self._wanted = wanted
        if len(wanted) > MAX_SERVICES:
            self._warn(f"Only the first {MAX_SERVICES} of the policy's {len(wanted)} local ports are in the sandbox.")
        places = {(each.address, each.port): each for each in wanted[:MAX_SERVICES]}
        for place in self._listeners.keys() - places:
            self._listeners.pop(place).close()
        for place in places.keys() - self._listeners:
            try:
                self._listeners[place] = self.listen(*place)
            except OSError as error:
                why = "something in the sandbox has that port" if error.errno == errno.EADDRINUSE else error.strerror
                self._warn(f"{places[place].destination} cannot be reached at port {place[1]}: {why}.")
        return True

    def close(self) -> None:
        self.follow([])

    def listen(self, address: str, port: int) -> socket.socket:
        with ExitStack() as on_failure:
            family = socket.AF_INET6 if ":" in address else socket.AF_INET
            listener = on_failure.enter_context(_socket_from(self._maker, family))
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            listener.bind((address, port))
            listener.listen(socket.SOMAXCONN)
            listener.setblocking(False)  # Its copies share this setting, so a blocking one would stall the proxy.
            on_failure.pop_all()
        return listener


def _socket_from(maker: socket.socket, family: int) -> socket.socket:
    maker.sendall(bytes([family]))
    descriptors = socket.recv_fds(maker, 1, 1)[1]
    if not descriptors:
        raise OSError(errno.EAFNOSUPPORT, "the sandbox could not make a socket for it")
    os.set_inheritable(descriptors[0], False)
    return socket.socket(fileno=descriptors[0])


def local_identity(admin: AdminClient, plan: Plan) -> AbstractContextManager[Identity]:
    """A sandbox that finds the proxy on its own loopback has a made-up address in the records."""
    return identity(admin, PROXY, str(NAMESPACED_CLIENTS[secrets.randbits(64)]), plan.applicant)


@contextmanager
def handed_over(services: ServicePorts, identity: Identity, state: Path) -> Iterator[None]:
    """Open the proxy's port and those of the services, and have the proxy accept their clients until the block ends.

    `state` is its state folder on this host.
    """
    with ExitStack() as on_failure:
        with trying_to("open the proxy's port inside the sandbox"):
            listener = on_failure.enter_context(services.listen(*PROXY))
        on_failure.callback(services.close)
        services.follow(identity.kit.needs.services)
        link = _hand_over(listener, services, identity, state)
        on_failure.pop_all()
    ending, ended = socket.socketpair()
    threading.Thread(target=_keep, args=(link, listener, services, identity, state, ended), daemon=True).start()
    with ending:
        try:
            yield
        finally:
            ending.shutdown(socket.SHUT_RDWR)


def _keep(
    link: socket.socket,
    listener: socket.socket,
    services: ServicePorts,
    identity: Identity,
    state: Path,
    ended: socket.socket,
) -> None:
    with listener, ended, closing(services):
        while True:
            with link, suppress(OSError):
                _await_change(link, services, identity, ended)
            lost, pause = time.monotonic(), 0.0
            while not readable([ended], pause):
                with suppress(SetupError):
                    link = _hand_over(listener, services, identity, state)
                    break
                pause = _RETRY
                if time.monotonic() - lost > _TIME_TO_RESTART:
                    for each in (listener, *(each for each, _ in services.listening)):
                        _turn_away(each)
            else:
                return


def _await_change(link: socket.socket, services: ServicePorts, identity: Identity, ended: socket.socket) -> None:
    """Return once the proxy has gone, the sandbox has ended, or the services are not those that the proxy was given."""
    patience: float | None = _FIRST_LOOK
    while True:
        if readable([link, ended], patience) and (readable([ended], 0) or not link.recv(64)):
            return
        patience = _FIRST_LOOK
        with suppress(SetupError):
            if services.follow(ask_needs(identity.admin, identity.agent).services):
                return
            patience = None


def _hand_over(listener: socket.socket, services: ServicePorts, identity: Identity, state: Path) -> socket.socket:
    """Return a connection to the proxy, which serves the listener for as long as that stays open."""
    asked = {"token": identity.token_id, "client": identity.client}
    theirs = Path(identity.admin.call("POST", "handovers", asked)["socket"])
    ours = state / theirs.parent.name / theirs.name  # A proxy in a container has another name for its state folder.
    try:
        with ExitStack() as on_failure, short_path(ours if ours.exists() else theirs) as address:
            link = on_failure.enter_context(socket.socket(socket.AF_UNIX))
            link.settimeout(_TIMEOUT)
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
