"""The ports on a sandbox's loopback that lead to allowed services, kept in step with the policy.

A socket belongs to the network namespace that it was made in. So a process inside makes each one, the owner binds it,
which it may do even below port 1024, and the proxy accepts its clients.
"""

import errno
import os
import socket
from collections.abc import Callable, Sequence
from contextlib import ExitStack

from egressgate.proxy.policy.shortcuts import Service

MAX_SERVICES = 128
"""Each costs the owner and the proxy a descriptor."""


class Services:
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
            listener.setblocking(False)
            on_failure.pop_all()
        return listener


def _socket_from(maker: socket.socket, family: int) -> socket.socket:
    maker.sendall(bytes([family]))
    descriptors = socket.recv_fds(maker, 1, 1)[1]
    if not descriptors:
        raise OSError(errno.EAFNOSUPPORT, "the sandbox could not make a socket for it")
    os.set_inheritable(descriptors[0], False)
    return socket.socket(fileno=descriptors[0])
