"""Counting a request's bytes, and holding its upload to the rule's budget. It is the last filter before the origin."""

from collections.abc import Iterable, Iterator

from egressgate.proxy.http.filters.base import Filter, Wait
from egressgate.proxy.http.filters.permit import RequestPermit
from egressgate.proxy.http.messages import End, Headers, Part, RequestPart, ResponsePart


class Meter(Filter):
    __slots__ = ("_permit",)

    def __init__(self, permit: RequestPermit) -> None:
        self._permit = permit

    def request(self, part: RequestPart) -> Iterator[RequestPart | Wait]:
        if size := _size(part):
            if self._permit.must_wait:
                yield Wait(self._permit.wait_for_budget)
            self._permit.charge(size)
            self._permit.bytes_up += size
        yield part

    def response(self, part: ResponsePart) -> Iterable[ResponsePart]:
        self._permit.bytes_down += _size(part)
        return (part,)


def _size(part: Part) -> int:
    if isinstance(part, bytes):
        return len(part)
    if isinstance(part, End):
        return Headers(part.trailers).size if part.trailers else 0
    return part.size
