"""Serving a sandbox that has a network namespace of its own, with no route to the proxy.

Its owner opens a listening socket in that namespace, and hands it over through a Unix socket in the state folder.
The proxy then accepts the sandbox's connections itself, so nothing stands in between, and knows whose they are.
"""

import asyncio
import os
import secrets
import socket
from contextlib import ExitStack, suppress
from pathlib import Path

from egressgate.proxy.gate.interface import Gatekeeper
from egressgate.proxy.listeners.acceptor import Acceptor, Conversation
from egressgate.proxy.net.unix import short_path

_PATIENCE = 10


class Handovers:
    def __init__(self, gate: Gatekeeper, protocol: Conversation, folder: Path) -> None:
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
        loop, acceptor = asyncio.get_running_loop(), Acceptor(self._gate, self._protocol, client)
        with suppress(OSError), ExitStack() as stack:
            async with asyncio.timeout(_PATIENCE):
                try:
                    owner = stack.enter_context((await loop.sock_accept(door))[0])
                finally:
                    door.close()
                    path.unlink(missing_ok=True)
                listener = stack.enter_context(await _receive_socket(owner))
            if not listener.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
                return
            acceptor.listen(listener)
            stack.callback(acceptor.close)
            await loop.sock_sendall(owner, b"\n")
            await loop.sock_recv(owner, 1)


async def _receive_socket(owner: socket.socket) -> socket.socket:
    loop, readable = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(owner, readable.set)
    try:
        await readable.wait()
    finally:
        loop.remove_reader(owner)
    _, descriptors, _, _ = socket.recv_fds(owner, 1, 1)
    if not descriptors:
        raise ConnectionResetError
    os.set_inheritable(descriptors[0], False)
    try:
        return socket.socket(fileno=descriptors[0])
    except OSError:  # It is not a socket.
        os.close(descriptors[0])
        raise
