"""TLS to an upstream proxy, behind a plain socket. The relay splices sockets, and an origin's TLS goes inside this."""

import asyncio
import select
import socket
import ssl
from contextlib import suppress

from egressgate.proxy.net.stream import Stream

_LOOK_AGAIN = 1.0
_running: set[asyncio.Task[None]] = set()


async def bridge(remote: socket.socket, context: ssl.SSLContext, name: str) -> socket.socket:
    """Shake hands on `remote`. It closes if that fails, and otherwise soon after the socket that this returns."""
    far = Stream(remote, owner := _Unwatched())
    try:
        await far.start_tls(context, name)
        theirs, ours = socket.socketpair()
    except BaseException:
        far.close()
        raise
    theirs.setblocking(False)
    ours.setblocking(False)
    _running.add(task := asyncio.create_task(_carry(Stream(ours, owner), far)))
    task.add_done_callback(_running.discard)
    return theirs


class _Unwatched:
    """Whoever has the plain socket keeps the idle limit."""

    active_at = 0.0


async def _carry(near: Stream, far: Stream) -> None:
    async def up() -> None:
        await _copy(near, far)
        far.say_goodbye()
        await far.drain()
        with suppress(OSError):
            near.socket.shutdown(socket.SHUT_RD)

    async def down() -> None:
        await _copy(far, near)
        with suppress(OSError):
            near.socket.shutdown(socket.SHUT_WR)

    pumps = [asyncio.create_task(up()), asyncio.create_task(down())]
    hang_up, abandoned = select.poll(), False
    hang_up.register(near.socket, 0)
    try:
        # Once the other end is closed, what it wrote has one more round in which to go out.
        while (await asyncio.wait(pumps, timeout=_LOOK_AGAIN))[1] and not abandoned:
            abandoned = bool(hang_up.poll(0))
    finally:
        for pump in pumps:
            pump.cancel()
        near.close()
        far.close()


async def _copy(source: Stream, to: Stream) -> None:
    while not to.is_deaf and (source.unread or not source.ending):
        if source.unread:
            to.flush(source.take())
            await to.drain()
        else:
            await source.more().wait()
