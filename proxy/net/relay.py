"""Moving a tunnel's bytes, each way on its own.

A pump reads only while it holds nothing, so a slow reader slows the sender and memory stays flat. The end
of one direction is passed on as a half-close, and the other direction runs on.
"""

import asyncio
import socket
from time import monotonic

from egressgate.proxy.gate.connection import Connection, Route
from egressgate.proxy.gate.gate import Gate
from egressgate.proxy.gate.refusal import Refused
from egressgate.proxy.listeners.client import Client
from egressgate.proxy.net import relay_buffers
from egressgate.proxy.net.poller import Watch
from egressgate.proxy.policy.decision import Reason

_SMALL = 2**14
"""Up to this, copying is cheaper than a pipe."""


class Relay:
    __slots__ = ("_ends", "_origin", "connection", "down", "finished", "gate", "passage", "up")

    def __init__(
        self, gate: Gate, connection: Connection, passage: Route, client: Client, origin: socket.socket
    ) -> None:
        self.gate, self.connection, self.passage = gate, connection, passage
        self.finished = client.watch.poller.signal()
        self._ends: list[bool] = []
        self._origin = Watch(origin.fileno())
        self.up = _Pump(self, client.socket, client.watch, origin, self._origin, upward=True)
        self.down = _Pump(self, origin, self._origin, client.socket, client.watch, upward=False)

    def stop(self) -> None:
        """The origin's socket is closed next."""
        if len(self._ends) < 2:
            self.up.stop()
            self.down.stop()
        self._origin.stop(closing=True)
        del self.up, self.down  # They refer to this, and a cycle would wait for the garbage collector.

    def ended(self, delivered: bool) -> bool:
        """Whether that was the second. A sink that takes no more may still have an answer, so the other goes on."""
        self._ends.append(delivered)
        if len(self._ends) < 2:
            return False
        self.finished() if all(self._ends) else self.connection.cut(Reason.RESET)
        return True


class _Pump:
    __slots__ = ("_bulk", "_carrier", "_from", "_pause", "_relay", "_sink", "_source", "_started", "_to", "_upward")

    def __init__(
        self, relay: Relay, source: socket.socket, from_: Watch, sink: socket.socket, to: Watch, *, upward: bool
    ) -> None:
        self._relay, self._upward = relay, upward
        self._source, self._from, self._sink, self._to = source, from_, sink, to
        self._carrier: relay_buffers.RelayBuffer | None = None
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
        if self._carrier:
            self._release()
        if self._pause:
            self._pause.cancel()

    def _read(self) -> None:
        if self._upward and (budget := self._relay.passage.latest.upload) and budget.must_report:
            self._from.on_readable = None
            self._pause = asyncio.create_task(self._after_report())
            return
        try:
            if self._bulk:
                self._carrier = relay_buffers.borrow()
                count = self._carrier.fill(self._source)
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
        await self._relay.passage.until_reported()
        self._from.when_readable(self._read)

    def _send(self, data: bytes) -> None:
        """The short way for a small message, which the sink nearly always takes whole."""
        if self._upward and self._relay.passage.latest.upload and not self._may_send(len(data)):
            return
        try:
            sent = self._sink.send(data)
        except OSError:
            sent = 0  # `_write` will meet it again.
        self._moved(sent)
        if sent < len(data):
            self._carrier = relay_buffers.Buffer(data[sent:])
            self._write()

    def _write(self) -> None:
        assert self._carrier
        try:
            while self._carrier.held:
                self._moved(self._carrier.empty(self._sink))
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
        gate, connection = self._relay.gate, self._relay.connection
        try:
            gate.charge_upload(connection, self._relay.passage.latest, count)
        except Exception as error:
            self.stop()
            connection.cut((error if isinstance(error, Refused) else gate.crashed(connection, error)).decision.reason)
            return False
        return True

    def _moved(self, count: int) -> None:
        relay = self._relay
        relay.connection.active_at = monotonic()
        if self._upward:
            relay.passage.bytes_up += count
        else:
            relay.passage.bytes_down += count

    def _end(self) -> None:
        self.stop()
        if not self._relay.ended(True):  # After the second, the close says it.
            try:
                self._sink.shutdown(socket.SHUT_WR)
            except OSError:
                return

    def _release(self) -> None:
        if self._carrier:
            self._carrier.release()
            self._carrier = None
