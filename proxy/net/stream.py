"""A socket, with or without TLS, that a coroutine reads and writes.

asyncio's and uvloop's transports drop what a peer has sent once a write to it fails, and with that an origin's early
answer. Nor do they say whether TLS ended with close_notify, or take a ClientHello that has been read already.
"""

import asyncio
import socket
import ssl
import struct
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from enum import Enum, auto
from time import monotonic
from typing import Protocol

from egressgate.proxy.net.poller import Watch

TICK = 0.02
"""How long a peer is waited for, in all, between two ticks."""
_READ = 2**18
_READ_AHEAD = 2**14
_RECORD = 2**14
_MOST_GATHERED = 2**16
_scratch = memoryview(bytearray(_READ))


class Ending(Enum):
    """How a connection ends. A body that runs until then is known to be whole only if it ends cleanly."""

    CLEAN = auto()
    TRUNCATED = auto()
    """Without TLS's close_notify."""
    RESET = auto()


class Owner(Protocol):
    """The client's connection, which is not idle while any of its streams moves bytes."""

    active_at: float


class Waiter:
    """Where one coroutine waits for a peer. It may be woken when there is nothing new."""

    __slots__ = ("_future", "_loop", "_until_tick")

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop, self._until_tick = loop, TICK
        self._future: asyncio.Future[None] | None = None

    def wait(self) -> asyncio.Future[None]:
        self._future = self._loop.create_future()
        return self._future

    def wake(self) -> bool:
        """Return whether anything was waiting."""
        future, self._future = self._future, None
        if future is None or future.done():
            return False
        future.set_result(None)
        return True

    async def wait_at_most(self, seconds: float) -> None:
        timer = self._loop.call_later(seconds, self.wake)
        try:
            await self.wait()
        finally:
            timer.cancel()

    async def wait_for_tick(self) -> bool:
        """Wait, and return whether a tick is due. Only such waits count, so a slow reader cannot fake a pause."""
        started = monotonic()
        await self.wait_at_most(self._until_tick)
        self._until_tick -= monotonic() - started
        if is_due := self._until_tick < TICK / 20:
            self._until_tick = TICK
        return is_due


class Stream:
    """It reads only a little ahead of its reader, which is enough to notice that a silent peer has left."""

    def __init__(self, sock: socket.socket, owner: Owner, watch: Watch | None = None) -> None:
        self.socket, self._owner = sock, owner
        self._watch = watch or Watch(sock.fileno())
        self._loop = self._watch.poller.loop
        self.arrival = Waiter(self._loop)
        self.read_size = _READ
        self.unread = b""
        """What has come, decrypted. Its reader takes from the front."""
        self.ending: Ending | None = None
        """Set once the peer will send no more."""
        self.on_end: Callable[[], object] | None = None
        """Called then, and when the peer takes no more."""
        self.is_deaf = False
        """Whether a write has failed. What the peer has sent can still be read."""
        self.unsent: deque[memoryview] = deque()
        self.tls: ssl.SSLObject | None = None
        self.tls_error: ssl.SSLError | None = None
        self._gathered: list[bytes] = []
        self._gathered_size = 0
        self._drained: list[asyncio.Future[None]] = []
        self._was_reset = False

    # Reading.

    def more(self) -> Waiter:
        """Go on reading, and return where to wait for `unread` to grow or for `ending` to be set."""
        if self._watch.on_readable is None:
            self._watch.when_readable(self._read)
        return self.arrival

    def take(self) -> bytes:
        data, self.unread = self.unread, b""
        return data

    def _read(self) -> None:
        is_awaited = self.arrival.wake()
        if not is_awaited and len(self.unread) >= _READ_AHEAD:
            self._watch.on_readable = None
            return
        try:
            count = self.socket.recv_into(_scratch, self.read_size if is_awaited else _READ_AHEAD)
        except BlockingIOError:
            return
        except OSError:
            count, self._was_reset = 0, True
        self._owner.active_at = monotonic()
        if not count:
            self._end(Ending.RESET if self._was_reset else Ending.TRUNCATED if self.tls else Ending.CLEAN)
        elif self.tls:
            self._incoming.write(_scratch[:count])
            self._decrypt(self.tls)
        else:
            self.unread += _scratch[:count]

    def _decrypt(self, tls: ssl.SSLObject) -> None:
        pieces, ending = [self.unread] if self.unread else [], None
        try:
            while self._incoming.pending:
                if not (piece := tls.read(_RECORD)):
                    ending = Ending.CLEAN
                    break
                pieces.append(piece)
        except ssl.SSLWantReadError:
            pass
        except ssl.SSLZeroReturnError:
            ending = Ending.CLEAN
        except ssl.SSLError as error:
            self.tls_error, ending = error.with_traceback(None), Ending.RESET
        self.unread = b"".join(pieces)
        if self._outgoing.pending:  # A peer can make TLS answer, and one that reads no answers gets no more.
            if len(self.unsent) > _MOST_GATHERED:
                ending = Ending.RESET
            self._send(self._outgoing.read())
        if ending:
            self._end(ending)

    def _end(self, ending: Ending) -> None:
        self.ending, self._watch.on_readable = ending, None
        if self.on_end:
            self.on_end()

    # Writing. What a peer that has gone cannot take is dropped.

    def write(self, data: bytes) -> None:
        """Send within this turn of the loop, together with whatever else is written in it."""
        if not self._gathered:
            self._watch.poller.at_end_of_turn(self.flush)
        self._gathered.append(data)
        self._gathered_size += len(data)
        if self._gathered_size >= _MOST_GATHERED:
            self.flush()

    def flush(self, last: bytes = b"") -> None:
        """Send what has been written, and then `last`, now."""
        data, self._gathered, self._gathered_size = b"".join(self._gathered) + last, [], 0
        if not data or self.is_deaf:
            return
        if self.tls:
            try:
                self.tls.write(data)
            except ssl.SSLError:
                self._go_deaf()
                return
            data = self._outgoing.read()
        self._send(data)

    async def drain(self) -> None:
        """Wait until the kernel has taken all that was flushed."""
        while self.unsent:
            self._drained.append(drained := self._loop.create_future())
            try:
                await drained
            finally:
                self._drained.remove(drained)

    def _send(self, data: bytes) -> None:
        sent = 0 if self.unsent else self._try_to_send(data)
        if sent < len(data):
            self.unsent.append(memoryview(data)[sent:])
            self._watch.when_writable(self._send_the_rest)

    def _try_to_send(self, data: bytes | memoryview) -> int:
        try:
            return self.socket.send(data)
        except BlockingIOError:
            return 0
        except OSError as error:
            self._was_reset |= not isinstance(error, BrokenPipeError)  # This took the reset that a read would get.
            self._go_deaf()
            return len(data)

    def _send_the_rest(self) -> None:
        self._owner.active_at = monotonic()
        while self.unsent:
            sent = self._try_to_send(first := self.unsent.popleft())
            if sent < len(first):
                self.unsent.appendleft(first[sent:])
                return
        self._stop_sending()

    def _stop_sending(self) -> None:
        self._watch.on_writable = None
        self.unsent.clear()
        for drained in self._drained:
            if not drained.done():
                drained.set_result(None)

    def _go_deaf(self) -> None:
        self.is_deaf = True
        if self.on_end:
            self.on_end()

    # TLS.

    async def start_tls(self, context: ssl.SSLContext, server_name: str | None = None) -> ssl.SSLObject:
        """Shake hands: as the client of `server_name`, or else as the server. Raises `ssl.SSLError`."""
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        tls = context.wrap_bio(self._incoming, self._outgoing, server_name is None, server_name)
        while True:
            self._incoming.write(self.take())
            if self.ending:
                self._incoming.write_eof()
            try:
                tls.do_handshake()
                break
            except ssl.SSLWantReadError:
                pass
            finally:
                if self._outgoing.pending:
                    self._send(self._outgoing.read())
            await self.more().wait()
        self.tls, ending, self.ending = tls, self.ending, None
        self._decrypt(tls)
        self.ending = self.ending or (Ending.TRUNCATED if ending is Ending.CLEAN else ending)
        return tls

    def say_goodbye(self) -> None:
        """Send close_notify. Only that shows that a body which runs to the end of the connection is whole."""
        self.flush()
        if self.tls and not self.is_deaf:
            with suppress(OSError):
                self.tls.unwrap()
            self._send(self._outgoing.read())

    # Ending.

    def stop_reading(self) -> None:
        self._watch.on_readable = self.on_end = None

    def detach(self) -> None:
        """Leave the socket and its watch to their owner."""
        self.stop_reading()
        self._stop_sending()
        self.is_deaf = True

    def close(self, *, reset: bool = False) -> None:
        self.detach()
        self.ending = self.ending or Ending.RESET
        self.arrival.wake()
        self._watch.stop(closing=True)
        abort(self.socket) if reset else self.socket.close()


def abort(sock: socket.socket) -> None:
    """Close with a reset, so that the peer cannot take a stream that was cut for one that is complete."""
    with suppress(OSError):
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    sock.close()
