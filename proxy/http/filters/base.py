"""The interface of a filter. One instance sees one exchange, in whichever versions of HTTP it is carried.

`request` and `response` get each part in turn, and give what is to go on in its place. So a filter can:

- pass a part, or change it;
- hold it, by giving nothing now and giving it later, with a `Holder` to bound how much;
- wait, by yielding a `Wait`, while the peer is slowed and later parts queue up;
- let go of what it holds when nothing more comes, by yielding a `Later`;
- refuse, by raising what `permit.refuse` returns, or answer by raising a `Reply`.
"""

from collections.abc import Awaitable, Callable, Iterable
from typing import Any

from msgspec import Struct

from egressgate.proxy.http.dialects import Wording
from egressgate.proxy.http.messages import RequestPart, ResponseHead, ResponsePart
from egressgate.proxy.policy.decision import Decision, Reason


class Wait(Struct, frozen=True):
    """Go on when what `until` returns has been awaited. That may raise `Refused` too."""

    until: Callable[[], Awaitable[object]]


class Later(Struct, frozen=True):
    """Call `then` after some seconds. What it gives goes on as the filter's own results do.

    Other parts pass meanwhile, so `then` must look at what is still held. If the proxy is not reading from the sender
    when the time is up, the time starts afresh once it is, so that a slow reader cannot fake a pause.
    """

    seconds: float
    then: Callable[[], Iterable[Any]]


class Reply(Exception):
    """A response of the proxy's own. The origin gets nothing more of the request."""

    def __init__(self, head: ResponseHead, body: bytes = b"", reason: Reason = Reason.DONE) -> None:
        super().__init__(head.status)
        self.head, self.body, self.reason = head, body, reason


class Filter:
    __slots__ = ()

    def request(self, part: RequestPart) -> Iterable[RequestPart | Wait | Later]:
        return (part,)

    def response(self, part: ResponsePart) -> Iterable[ResponsePart | Wait | Later]:
        """There may be several heads, since interim responses pass too."""
        return (part,)

    def wording(self, decision: Decision) -> Wording | None:
        """Return a refusal's body, if what this filter has read lets it say more than the head alone does."""
        return None

    def abandoned(self, reason: Reason) -> None:
        """Hear that the exchange has ended before its response was whole."""


class Holder:
    """The bytes of a body that a filter holds back."""

    def __init__(self, limit: int, too_large: Callable[[], Exception]) -> None:
        self._limit, self._too_large = limit, too_large
        self._data = bytearray()

    def add(self, data: bytes) -> None:
        if len(self._data) + len(data) > self._limit:
            raise self._too_large()
        self._data += data

    def take(self) -> bytes:
        data, self._data = bytes(self._data), bytearray()
        return data
