"""Serving a sandbox that has a network namespace of its own, with no route to the proxy.

Its owner opens a listening socket in that namespace, and hands it over through a Unix socket in the state folder.
The proxy then accepts the sandbox's connections itself, so nothing stands in between, and knows whose they are.
The owner may then send more listeners, each with the one destination that it leads to. The proxy sends it a byte
whenever the policy has changed, since that may call for others.
"""

import asyncio
import os
import secrets
import socket
from contextlib import ExitStack, suppress
from pathlib import Path

from egressgate.proxy.common.paths import short_path
from egressgate.proxy.gate.gate import Gate
from egressgate.proxy.listeners.acceptor import Acceptor
from egressgate.proxy.listeners.proxy_port import ProxyListener
from egressgate.proxy.policy.destination import parse_destination
from egressgate.proxy.policy.policy import Policy

_TIMEOUT = 10
_LOOK_EVERY = 0.25
_MAX_DESTINATION = 512


class Handovers:
    def __init__(self, gate: Gate, protocol: ProxyListener, folder: Path) -> None:
        self._gate = gate
        self._protocol = protocol
        self._folder = folder.absolute() / "handovers"
        self._tasks: set[asyncio.Task[None]] = set()

    def expect(self, client: str) -> Path:
        """Return a socket that takes one listener. Whoever connects to that listener is known as `client`."""
        self._folder.mkdir(mode=0o700, exist_ok=True)
        path = self._folder / f"{secrets.token_hex(8)}.sock"
        with ExitStack() as on_failure, short_path(path) as address:
            door = on_failure.enter_context(socket.socket(socket.AF_UNIX))
            door.bind(address)
            door.listen()
            door.setblocking(False)
            on_failure.pop_all()
        task = asyncio.create_task(self._serve(door, path, client))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return path

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()

    async def _serve(self, door: socket.socket, path: Path, client: str) -> None:
        """Accept the sandbox's connections until its owner hangs up."""
        loop = asyncio.get_running_loop()
        with suppress(OSError, ValueError), ExitStack() as stack:
            async with asyncio.timeout(_TIMEOUT):
                try:
                    owner = stack.enter_context((await loop.sock_accept(door))[0])
                finally:
                    door.close()
                    path.unlink(missing_ok=True)
                await self._take_listener(owner, client, stack)
            await loop.sock_sendall(owner, b"\n")
            stack.callback(asyncio.create_task(self._tell_of_changes(owner, self._gate.policy)).cancel)
            while True:
                await self._take_listener(owner, client, stack)

    async def _take_listener(self, owner: socket.socket, client: str, stack: ExitStack) -> None:
        listener, destination = await _receive_socket(owner)
        stack.enter_context(listener)
        if not listener.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
            raise ConnectionAbortedError
        protocol = self._protocol.leading_to(parse_destination(destination.decode())) if destination else self._protocol
        acceptor = Acceptor(self._gate, protocol, client)
        acceptor.listen(listener)
        stack.callback(acceptor.close)

    async def _tell_of_changes(self, owner: socket.socket, policy: Policy) -> None:
        while True:
            await asyncio.sleep(_LOOK_EVERY)
            if policy is not self._gate.policy:
                policy = self._gate.policy
                with suppress(OSError):
                    owner.send(b"\n")


async def _receive_socket(owner: socket.socket) -> tuple[socket.socket, bytes]:
    """Return a socket and the line that came with it. The kernel never joins two messages that have descriptors."""
    loop, readable = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(owner, readable.set)
    try:
        await readable.wait()
    finally:
        loop.remove_reader(owner)
    line, descriptors, _, _ = socket.recv_fds(owner, _MAX_DESTINATION, 1)
    if not descriptors:
        raise ConnectionResetError
    os.set_inheritable(descriptors[0], False)
    try:
        return socket.socket(fileno=descriptors[0]), line.strip()
    except OSError:  # It is not a socket.
        os.close(descriptors[0])
        raise
