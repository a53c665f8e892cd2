"""TLS to an upstream proxy, behind a plain socket: the relay and mitmproxy know no other kind.

asyncio's own TLS cannot pass on a half-close.
"""

import asyncio
import select
import socket
import ssl
from contextlib import suppress

_CHUNK = 2**16
_LOOK_AGAIN = 1.0
_running: set[asyncio.Task[None]] = set()


async def bridge(remote: socket.socket, context: ssl.SSLContext, name: str) -> socket.socket:
    """Shake hands on `remote`, which closes soon after the socket that this returns."""
    tls = _Tls(remote, context, name)
    await tls.shake_hands()
    theirs, ours = socket.socketpair()
    theirs.setblocking(False)
    ours.setblocking(False)
    _running.add(task := asyncio.create_task(tls.carry(ours)))
    task.add_done_callback(_running.discard)
    return theirs


class _Tls:
    def __init__(self, remote: socket.socket, context: ssl.SSLContext, name: str) -> None:
        self._loop = asyncio.get_running_loop()
        self._remote = remote
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._tls = context.wrap_bio(self._incoming, self._outgoing, server_hostname=name)

    async def shake_hands(self) -> None:
        while True:
            try:
                self._tls.do_handshake()
                return await self._send()
            except ssl.SSLWantReadError:
                await self._send()
                if not await self._receive():
                    self._incoming.write_eof()

    async def carry(self, local: socket.socket) -> None:
        pumps = {asyncio.create_task(pump(local)) for pump in (self._up, self._down)}
        hang_up, abandoned = select.poll(), False
        hang_up.register(local, 0)
        try:
            # Once the other end is closed, what it wrote has one more round in which to go out.
            while (await asyncio.wait(pumps, timeout=_LOOK_AGAIN))[1] and not abandoned:
                abandoned = bool(hang_up.poll(0))
        finally:
            for pump in pumps:
                pump.cancel()
            await asyncio.wait(pumps)
            local.close()
            self._remote.close()

    async def _up(self, local: socket.socket) -> None:
        with suppress(OSError):
            while data := await self._loop.sock_recv(local, _CHUNK):
                self._tls.write(data)
                await self._send()
                await asyncio.sleep(0)  # A fast peer never makes either call wait.
            with suppress(ssl.SSLWantReadError):
                self._tls.unwrap()
            await self._send()
        with suppress(OSError):
            local.shutdown(socket.SHUT_RD)

    async def _down(self, local: socket.socket) -> None:
        with suppress(OSError):
            more = True
            while more:
                data, ended = self._decrypt()
                await self._loop.sock_sendall(local, data)
                await asyncio.sleep(0)
                more = not ended and await self._receive()
        with suppress(OSError):
            local.shutdown(socket.SHUT_WR)

    def _decrypt(self) -> tuple[bytes, bool]:
        """All that has come, since a close_notify of ours would fail on what is left; and whether that is the end."""
        data = bytearray()
        try:
            while piece := self._tls.read(_CHUNK):
                data += piece
        except ssl.SSLWantReadError:
            return bytes(data), False
        except ssl.SSLZeroReturnError:
            pass
        return bytes(data), True

    async def _send(self) -> None:
        await self._loop.sock_sendall(self._remote, self._outgoing.read())

    async def _receive(self) -> bool:
        return bool(self._incoming.write(await self._loop.sock_recv(self._remote, _CHUNK)))
