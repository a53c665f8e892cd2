"""Counting a request's bytes, and holding its upload to the rule's budget. It is the last filter before the origin."""

from collections.abc import Iterable, Iterator

from egressgate.proxy.http.filters.base import Filter, Wait
from egressgate.proxy.http.filters.permit import RequestPermit
from egressgate.proxy.http.messages import End, Headers, Part, RequestPart, ResponsePart


class Meter(Filter):
    __slots__ = ("_permit",)

    def __init__(self, permit: RequestPermit) -> None:
        self._permit = permit

    def request(self, part: RequestPart) -> Iterable[RequestPart | Wait]:
        size = _size(part)
        return self._charge_later(part, size) if size and self._permit.must_wait else (self._charge(part, size),)

    def response(self, part: ResponsePart) -> Iterable[ResponsePart]:
        self._permit.bytes_down += _size(part)
        return (part,)

    def _charge_later(self, part: RequestPart, size: int) -> Iterator[RequestPart | Wait]:
        yield Wait(self._permit.wait_for_budget)
        yield self._charge(part, size)

    def _charge(self, part: RequestPart, size: int) -> RequestPart:
        if size:
            self._permit.charge(size)
            self._permit.bytes_up += size
        return part


def _size(part: Part) -> int:
    if isinstance(part, bytes):
        return len(part)
    if isinstance(part, End):
        return Headers(part.trailers).size if part.trailers else 0
    return part.size
