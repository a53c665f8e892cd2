"""One client's connections to origins. No other client ever shares one."""

import itertools
from collections.abc import Hashable, Iterator

from egressgate.proxy.http.events import OpenOrigin
from egressgate.proxy.http.exchange import Exchange
from egressgate.proxy.http.http1.origin import Http1Origin
from egressgate.proxy.http.http2.origin import Http2Origin
from egressgate.proxy.http.messages import Ending, RequestHead, Reset
from egressgate.proxy.http.side import OriginSide

MOST_CONNECTIONS = 32
"""An HTTP/2 client needs one for each request under way if its origin speaks HTTP/1. More requests wait their turn."""


class OriginPool:
    def __init__(self) -> None:
        self.sides: dict[int, OriginSide] = {}
        self.waiting: list[Exchange] = []
        """The exchanges that have a head to send, and no connection yet."""
        self._peers = itertools.count(1)
        self._opening: set[int] = set()
        self._place: Hashable = None
        self._speaks_http1 = False

    def assign(self, exchange: Exchange) -> None:
        """Give an exchange a connection now, or else as soon as there is one."""
        if exchange.place != self._place:  # A plain HTTP client has turned to another host.
            self._place = exchange.place
            for side in self.sides.values():
                side.ending = Ending.CLEAN
        if not self._attach(exchange):
            self.waiting.append(exchange)

    def release(self, exchange: Exchange) -> None:
        if exchange.origin:
            exchange.origin.finish(exchange.number, None if exchange.response_ended else Reset())
        elif exchange in self.waiting:
            self.waiting.remove(exchange)

    def open_more(self) -> Iterator[OpenOrigin]:
        """Hand out the connections that have come free, and ask for those that are still lacking."""
        self.waiting = [exchange for exchange in self.waiting if not self._attach(exchange)]
        live = [side for side in self.sides.values() if not side.ending]
        room = MOST_CONNECTIONS - len(live)
        idle = next((side for side in live if side.is_idle), None)
        if self.waiting and idle and not room:  # It takes none of those that wait, so it makes way for one that will.
            idle.ending, room = Ending.CLEAN, 1
        # Until an origin has chosen HTTP/1, one connection may well serve all.
        for exchange in self.waiting[len(self._opening) : room if self._speaks_http1 else min(room, 1)]:
            self._opening.add(peer := next(self._peers))
            yield OpenOrigin(peer, exchange)

    def opened(self, peer: int, *, is_http2: bool) -> None:
        self._opening.remove(peer)
        self._speaks_http1 = not is_http2
        self.sides[peer] = Http2Origin() if is_http2 else Http1Origin()

    def failed(self, peer: int) -> list[Exchange]:
        """Return the exchanges that must fail with this attempt. The rest can wait for the other connections."""
        self._opening.remove(peer)
        return self.waiting[:1] if self.sides or self._opening else list(self.waiting)

    def _attach(self, exchange: Exchange) -> bool:
        head = exchange.outbox[0]
        assert isinstance(head, RequestHead)
        for side in self.sides.values():
            if not side.ending and side.takes(head):
                exchange.origin, parts, exchange.outbox = side, exchange.outbox, []
                for part in parts:
                    side.send(exchange.number, part)
                return True
        return False
