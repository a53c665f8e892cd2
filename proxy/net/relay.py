"""Moving a tunnel's bytes, each way on its own.

A pump reads only while it holds nothing, so a slow reader slows the sender and memory stays flat. The end
of one direction is passed on as a half-close, and the other direction runs on.
"""

import asyncio
import fcntl
import os
import socket
from collections.abc import Callable
from contextlib import suppress
from time import monotonic
from typing import Protocol

from egressgate.proxy.net.poller import Watch
from egressgate.proxy.policy.decision import Reason

_CHUNK = 2**19
"""Larger is cheaper for each byte, but a user who is not root has 64 MiB for all pipes."""
_MOST_SPARE = 16

_SMALL = 2**14
"""Up to this, copying is cheaper than a pipe."""


class RelayBuffer(Protocol):
    held: int

    def fill(self, source: socket.socket) -> int:
        """Take what `source` has, when nothing is held. 0 at its end."""

    def empty(self, sink: socket.socket) -> int:
        """Give `sink` as much as it takes."""

    def release(self) -> None: ...


class Buffer:
    def __init__(self, data: bytes = b"") -> None:
        self._data = memoryview(data)
        self.held = len(data)

    def fill(self, source: socket.socket) -> int:
        self._data = memoryview(source.recv(_CHUNK))
        self.held = len(self._data)
        return self.held

    def empty(self, sink: socket.socket) -> int:
        sent = sink.send(self._data[-self.held :])
        self.held -= sent
        return sent

    def release(self) -> None:
        pass


class Pipe:
    """Holds bytes between one socket and another, in the kernel.

    A pipe goes back to the pool only when it is empty, so no byte of one tunnel can appear in another, and an idle
    tunnel holds none.
    """

    def __init__(self) -> None:
        self._out, self._in = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self.held = 0
        with suppress(OSError):  # Past the user's quota a pipe keeps its smaller size.
            fcntl.fcntl(self._in, fcntl.F_SETPIPE_SZ, _CHUNK)

    def fill(self, source: socket.socket) -> int:
        self.held = os.splice(source.fileno(), self._in, _CHUNK, flags=os.SPLICE_F_NONBLOCK)
        return self.held

    def empty(self, sink: socket.socket) -> int:
        sent = os.splice(self._out, sink.fileno(), self.held, flags=os.SPLICE_F_NONBLOCK)
        self.held -= sent
        return sent

    def release(self) -> None:
        if self.held or len(_spare) >= _MOST_SPARE:
            os.close(self._in)
            os.close(self._out)
        else:
            _spare.append(self)


_spare: list[Pipe] = []


def borrow() -> RelayBuffer:
    """Return an empty pipe, or a buffer if no descriptor is left for one."""
    if _spare:
        return _spare.pop()
    try:
        return Pipe()
    except OSError:
        return Buffer()


class TunnelOwner(Protocol):
    """The client's connection."""

    active_at: float

    def cut(self, reason: Reason) -> None: ...


class TunnelAccount(Protocol):
    """The tunnel's permit."""

    bytes_up: int
    bytes_down: int

    @property
    def is_charged(self) -> bool: ...

    @property
    def must_wait(self) -> bool: ...

    async def wait_for_budget(self) -> None: ...

    def charge(self, count: int) -> None: ...


class Relay:
    __slots__ = ("_ends", "_origin", "account", "connection", "down", "finished", "on_refusal", "up")

    def __init__(
        self,
        connection: TunnelOwner,
        account: TunnelAccount,
        client: socket.socket,
        watch: Watch,
        origin: socket.socket,
        on_refusal: Callable[[Exception], None],
    ) -> None:
        """`watch` is the client's. `on_refusal` gets whatever `account.charge` raises."""
        self.connection, self.account, self.on_refusal = connection, account, on_refusal
        self.finished = watch.poller.signal()
        self._ends: list[bool] = []
        self._origin = Watch(origin.fileno())
        self.up = _Pump(self, client, watch, origin, self._origin, upward=True)
        self.down = _Pump(self, origin, self._origin, client, watch, upward=False)

    def stop(self) -> None:
        """Stop both directions. The caller closes the origin's socket next."""
        if len(self._ends) < 2:
            self.up.stop()
            self.down.stop()
        self._origin.stop(closing=True)
        del self.up, self.down  # They refer to this, and a cycle would wait for the garbage collector.

    def ended(self, delivered: bool) -> bool:
        """Note that one direction has ended, and return True once both have.

        A sink that takes no more may still have an answer, so the other direction goes on.
        """
        self._ends.append(delivered)
        if len(self._ends) < 2:
            return False
        self.finished() if all(self._ends) else self.connection.cut(Reason.RESET)
        return True


class _Pump:
    __slots__ = ("_buffer", "_bulk", "_from", "_pause", "_relay", "_sink", "_source", "_started", "_to", "_upward")

    def __init__(
        self, relay: Relay, source: socket.socket, from_: Watch, sink: socket.socket, to: Watch, *, upward: bool
    ) -> None:
        self._relay, self._upward = relay, upward
        self._source, self._from, self._sink, self._to = source, from_, sink, to
        self._buffer: RelayBuffer | None = None
        self._started = self._bulk = False
        self._pause: asyncio.Task[None] | None = None

    def start(self, first: bytes = b"") -> None:
        """Send `first`, and then whatever the source has. Does nothing the second time."""
        if not self._started:
            self._started = True
            self._from.when_readable(self._read)
            if first:
                self._send(first)

    def stop(self) -> None:
        self._from.on_readable = self._to.on_writable = None
        if self._buffer:
            self._release()
        if self._pause:
            self._pause.cancel()

    def _read(self) -> None:
        if self._upward and self._relay.account.is_charged and self._relay.account.must_wait:
            self._from.on_readable = None
            self._pause = asyncio.create_task(self._after_report())
            return
        try:
            if self._bulk:
                self._buffer = borrow()
                count = self._buffer.fill(self._source)
            elif data := self._source.recv(_SMALL):
                self._bulk = len(data) == _SMALL
                self._send(data)
                return
            else:
                count = 0
        except BlockingIOError:
            self._release()
            return
        except OSError:
            self.stop()
            self._relay.connection.cut(Reason.RESET)
            return
        self._bulk = count >= _SMALL
        if not count:
            self._end()
        elif not self._upward or self._may_send(count):
            self._write()

    async def _after_report(self) -> None:
        await self._relay.account.wait_for_budget()
        self._from.when_readable(self._read)

    def _send(self, data: bytes) -> None:
        """The short way for a small message, which the sink nearly always takes whole."""
        if self._upward and self._relay.account.is_charged and not self._may_send(len(data)):
            return
        try:
            sent = self._sink.send(data)
        except OSError:
            sent = 0  # `_write` will meet it again.
        self._moved(sent)
        if sent < len(data):
            self._buffer = Buffer(data[sent:])
            self._write()

    def _write(self) -> None:
        assert self._buffer
        try:
            while self._buffer.held:
                self._moved(self._buffer.empty(self._sink))
        except BlockingIOError:
            self._from.on_readable = None
            self._to.when_writable(self._write)
        except OSError:
            self.stop()
            self._relay.ended(False)
        else:
            self._release()
            self._to.on_writable = None
            self._from.when_readable(self._read)

    def _may_send(self, count: int) -> bool:
        try:
            self._relay.account.charge(count)
        except Exception as error:
            self.stop()
            self._relay.on_refusal(error)
            return False
        return True

    def _moved(self, count: int) -> None:
        relay = self._relay
        relay.connection.active_at = monotonic()
        if self._upward:
            relay.account.bytes_up += count
        else:
            relay.account.bytes_down += count

    def _end(self) -> None:
        self.stop()
        if not self._relay.ended(True):  # After the second, the close says it.
            try:
                self._sink.shutdown(socket.SHUT_WR)
            except OSError:
                return

    def _release(self) -> None:
        if self._buffer:
            self._buffer.release()
            self._buffer = None
