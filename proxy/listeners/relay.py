"""Moving a tunnel's bytes, each way on its own.

A pump reads only while it holds nothing, so a slow reader slows the sender and memory stays flat. The end
of one direction is passed on as a half-close, and the other direction runs on.
"""

import asyncio
import socket
import time
from collections.abc import Callable
from contextlib import suppress

from proxy.gate.connection import Connection, Passage
from proxy.gate.refusal import Refused
from proxy.listeners import carriers
from proxy.policy.decision import Reason


class Relay:
    def __init__(
        self,
        connection: Connection,
        passage: Passage,
        client: socket.socket,
        origin: socket.socket,
        charge: Callable[[int], None],
    ) -> None:
        """`charge` hears of the client's bytes before they go on, and raises `Refused` to stop them."""
        self._charge = charge
        self._connection = connection
        self._passage = passage
        self._finished = asyncio.get_running_loop().create_future()
        self._ends: list[bool] = []
        self.up = _Pump(client, origin, self._moved_up, self._ended, self._reset, self._permit_up)
        self.down = _Pump(origin, client, self._moved_down, self._ended, self._reset)

    async def finished(self) -> None:
        await self._finished

    def stop(self) -> None:
        self.up.stop()
        self.down.stop()

    def _permit_up(self, count: int) -> bool:
        try:
            self._charge(count)
        except Refused as refused:
            self._connection.cut(refused.decision.reason)
            return False
        return True

    def _moved_up(self, count: int) -> None:
        self._passage.bytes_up += count
        self._connection.active_at = time.monotonic()

    def _moved_down(self, count: int) -> None:
        self._passage.bytes_down += count
        self._connection.active_at = time.monotonic()

    def _ended(self, delivered: bool) -> None:
        # A sink that takes no more may still have sent an answer, so the other pump gets to finish.
        self._ends.append(delivered)
        if len(self._ends) < 2:
            return
        if not all(self._ends):
            self._reset()
        elif not self._finished.done():
            self._finished.set_result(None)

    def _reset(self) -> None:
        self._connection.cut(Reason.RESET)


class _Pump:
    def __init__(
        self,
        source: socket.socket,
        sink: socket.socket,
        on_move: Callable[[int], None],
        on_end: Callable[[bool], None],
        on_reset: Callable[[], None],
        permit: Callable[[int], bool] | None = None,
    ) -> None:
        self._permit = permit
        self._loop = asyncio.get_running_loop()
        self._source, self._sink = source, sink
        self._on_move, self._on_end, self._on_reset = on_move, on_end, on_reset
        self._carrier: carriers.Carrier | None = None
        self._reading = self._writing = False
        self._started = False

    def start(self, first: bytes = b"") -> None:
        """Send `first`, and then whatever the source has. Does nothing the second time."""
        if not self._started:
            self._started = True
            self._carrier = carriers.Buffer(first)
            self._pass_on(len(first))

    def stop(self) -> None:
        self._wait_for(reading=False, writing=False)
        self._release()

    def _read(self) -> None:
        self._carrier = carriers.borrow()
        try:
            count = self._carrier.fill(self._source)
        except BlockingIOError:
            self._release()
        except OSError:
            self.stop()
            self._on_reset()
        else:
            if count:
                self._pass_on(count)
            else:
                with suppress(OSError):
                    self._sink.shutdown(socket.SHUT_WR)
                self.stop()
                self._on_end(True)

    def _pass_on(self, count: int) -> None:
        permitted = False
        try:
            permitted = self._permit is None or self._permit(count)
        finally:
            self._write() if permitted else self.stop()

    def _write(self) -> None:
        assert self._carrier
        try:
            while self._carrier.held:
                self._on_move(self._carrier.empty(self._sink))
        except BlockingIOError:
            self._wait_for(reading=False, writing=True)
        except OSError:
            self.stop()
            self._on_end(False)
        else:
            self._release()
            self._wait_for(reading=True, writing=False)

    def _release(self) -> None:
        if self._carrier:
            self._carrier.release()
            self._carrier = None

    def _wait_for(self, *, reading: bool, writing: bool) -> None:
        if reading != self._reading:
            self._reading = reading
            if reading:
                self._loop.add_reader(self._source.fileno(), self._read)
            else:
                self._loop.remove_reader(self._source.fileno())
        if writing != self._writing:
            self._writing = writing
            if writing:
                self._loop.add_writer(self._sink.fileno(), self._write)
            else:
                self._loop.remove_writer(self._sink.fileno())
