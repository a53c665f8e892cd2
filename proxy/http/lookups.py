"""A look-up: a GET that the proxy makes in a client's name, to learn what it needs for a decision.

It is an ordinary exchange on a connection of its own, whose client lives in memory. So it is judged, given the rule's
secret, counted and recorded as that client's own request would be, and a halt or a revocation cuts it in the same way.
"""

import asyncio
from collections.abc import Callable, Hashable
from contextlib import suppress

from h2.errors import ErrorCodes

from egressgate.proxy.gate.connection import Connection, Via
from egressgate.proxy.gate.gate import Gate
from egressgate.proxy.gate.permit import Attempt
from egressgate.proxy.gate.request_permit import RequestPermit
from egressgate.proxy.http.addons import Addons
from egressgate.proxy.http.exchange import Exchange, Session
from egressgate.proxy.http.filters.base import Filter
from egressgate.proxy.http.indexes import Indexes, Reader
from egressgate.proxy.http.messages import NO_BODY, Body, Headers, Message, Request, Reset, Response
from egressgate.proxy.http.origins import Origins
from egressgate.proxy.policy.decision import Decision, Reason, Refused
from egressgate.proxy.policy.destination import Destination, Url

_IDLE = 2
"""Seconds for which a connection waits for another look-up."""
_TRIES = 3


class Lookups:
    """One client's look-ups at one destination share a connection, whichever of the client's own they are made for."""

    def __init__(self, gate: Gate, origins_for: Callable[[Connection], Origins]) -> None:
        self._gate, self._origins_for = gate, origins_for
        self._open: dict[Hashable, _OwnConnection] = {}
        self.indexes = Indexes(self.get)

    async def get[T](self, asker: Connection, url: Url, headers: Headers, read: Reader[T]) -> T:
        """Return what `read` makes of the response. Raise `Refused`."""
        for _ in range(_TRIES):
            lookup = _Lookup(read)
            request = Request("GET", url.path, headers, url=url)
            await self._connection_for(asker, url.destination).serve(lookup, request, self.indexes)
            if lookup.results:
                return lookup.results.pop()
            if not lookup.may_retry:
                break
        raise Refused(Decision.refusal(Reason.ORIGIN_ERROR, "It did not send a whole response.", url.destination))

    def _connection_for(self, asker: Connection, destination: Destination) -> "_OwnConnection":
        key = (asker.client, asker.token and asker.token.id, asker.label, destination)
        own = self._open.get(key)
        if own is None or not own.is_open:
            own = self._open[key] = _OwnConnection(self._gate, asker, destination, self._origins_for)
            own.connection.task.add_done_callback(lambda _: self._open.get(key) is own and self._open.pop(key))
        return own


class _OwnConnection:
    """It is its connection's `Peer` too. That never leaves, since a look-up that nobody wants is cancelled."""

    connection: Connection

    def __init__(
        self, gate: Gate, asker: Connection, destination: Destination, origins_for: Callable[[Connection], Origins]
    ) -> None:
        self._gate, self._destination = gate, destination
        self._admitting, self._changed = asyncio.Lock(), asyncio.Event()
        self.is_open = True
        task = asyncio.Task(self._keep(asker, origins_for), loop=asyncio.get_running_loop(), eager_start=True)
        if task.done():
            task.result()  # The gate had no room for it.

    def has_left(self) -> bool:
        return False

    def when_left(self, callback: Callable[[], object] | None) -> None:
        pass

    async def serve[T](self, lookup: "_Lookup[T]", request: Request, indexes: Indexes) -> None:
        connection = self.connection
        connection.subtasks.add(task := asyncio.create_task(self._exchange(lookup, request, indexes)))
        task.add_done_callback(connection.subtasks.discard)
        task.add_done_callback(lambda _: self._changed.set())
        try:
            await task
        except asyncio.CancelledError:
            if _current_task().cancelling() or not connection.cut_for:
                raise
            raise Refused(Decision.refusal(connection.cut_for, "Its connection was cut.", self._destination)) from None

    async def _exchange[T](self, lookup: "_Lookup[T]", request: Request, indexes: Indexes) -> None:
        async with self._admitting:  # The tunnel has the addresses that all the requests share.
            if self.connection.tunnel is None:
                await self._gate.admit_tunnel(self.connection, Attempt(self._destination))
        session = _OwnSession(self._gate, self.connection, self._origins, lookup, indexes, tls=False)
        exchange = Exchange(session, lookup, request)
        await exchange.serve()
        if exchange.refusal:
            raise Refused(exchange.refusal)

    async def _keep(self, asker: Connection, origins_for: Callable[[Connection], Origins]) -> None:
        gate = self._gate
        connection = Connection(asker.client, _current_task(), self, via=Via.LOOKUP, label=asker.label)
        connection.on_drain = self._changed.set
        gate.enter_for(asker, connection)
        self.connection, self._origins = connection, origins_for(connection)
        try:
            with suppress(asyncio.CancelledError):  # That is how it is cut.
                await self._until_idle()
        finally:
            self.is_open = False
            try:
                for task in connection.subtasks:
                    task.cancel()
                if connection.subtasks:
                    await asyncio.wait(connection.subtasks)
                await self._origins.close()
            finally:
                gate.leave(connection)

    async def _until_idle(self) -> None:
        tasks = self.connection.subtasks
        while True:
            self._changed.clear()
            with suppress(TimeoutError):
                await asyncio.wait_for(self._changed.wait(), _IDLE)
            if not tasks and (self._gate.is_draining or not self._changed.is_set()):
                return


class _OwnSession(Session):
    def describe(self, request: Request) -> Attempt:
        assert request.url
        attempt = Attempt(request.url.destination, "GET", request.for_rules(), secure=request.url.scheme == "https")
        return self.indexes.with_sender(self.connection, attempt)


class _Lookup[T](Addons):
    """The `Client` of one exchange, which throws away what it is sent.

    The response is read before that, by the last of its filters, so that it is counted in the exchange's own account.
    """

    is_multiplexed, is_backed_up = True, False
    on_reset: Callable[[Reset], None] | None = None

    def __init__(self, read: Reader[T]) -> None:
        self.read = read
        self.results: list[T] = []
        self.may_retry = False

    def filter_for(self, permit: RequestPermit, describe: Callable[[Request], Attempt]) -> Filter:
        return _Read(permit, self)

    def finish(self, reset: Reset | None) -> None:
        self.on_reset = None
        self.may_retry = reset is not None and reset.code == ErrorCodes.REFUSED_STREAM

    def switch(self, request: Request) -> Body:
        return NO_BODY

    def send_head(self, response: Response) -> None:
        pass

    def send(self, data: bytes) -> None:
        pass

    def end(self, message: Message) -> None:
        pass

    async def drain(self) -> None:
        pass


class _Read[T](Filter):
    def __init__(self, permit: RequestPermit, lookup: _Lookup[T]) -> None:
        self.permit, self._lookup = permit, lookup

    async def response(self, response: Response) -> None:
        if not response.is_interim:
            self._lookup.results.append(await self._lookup.read(self.permit, response))


def _current_task() -> asyncio.Task[object]:
    task = asyncio.current_task()
    assert task
    return task
