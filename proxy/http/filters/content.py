"""The base of the filters for content rules, which hold a request back until the gate has judged its operations."""

from collections.abc import Callable, Generator, Iterable, Iterator
from functools import partial
from typing import ClassVar

from msgspec.structs import replace

from egressgate.proxy.content.errors import Unreadable
from egressgate.proxy.http.filters.base import Filter, Wait
from egressgate.proxy.http.filters.bodies import HeldBody, in_turn, refusing_unreadable
from egressgate.proxy.http.filters.permit import RequestPermit
from egressgate.proxy.http.messages import END, RequestHead, RequestPart, ResponseHead, ResponsePart
from egressgate.proxy.policy.operations import Operation
from egressgate.proxy.policy.request_rules import HttpRequest

_JSON_TYPES = frozenset(("application/json", "application/vnd.git-lfs+json"))
_UTF_8 = frozenset(("charset=utf-8", 'charset="utf-8"', "charset=utf8", ""))
_ABOUT_THE_CLIENTS_BYTES = ("content-encoding", "content-md5", "content-digest", "repr-digest", "x-amz-content-sha256")
"""These are wrong once a body is decoded or changed. Without the last, a signature covers the bytes that are sent."""


class ContentFilter(Filter):
    """Holds a request until its JSON body has been read and judged. The origin then gets just what was read."""

    quick_size: ClassVar[int] = 2**14
    """A body of up to this size is read at once, and a larger one in a thread."""

    def __init__(self, permit: RequestPermit) -> None:
        self.permit = permit
        self.head: RequestHead
        self._body: HeldBody | None = None

    def request(self, part: RequestPart) -> Iterator[RequestPart | Wait]:
        with refusing_unreadable(self.permit):
            if isinstance(part, RequestHead):
                if part.is_websocket:
                    raise Unreadable("it opens a WebSocket, whose messages cannot be judged")
                self.head = part
                yield from self.begin(part)
            elif self._body is None:
                yield from self.stream(part)
            elif isinstance(part, bytes):
                yield from self._body.add(part)
            else:
                yield from self._release(self._body.take())

    def response(self, part: ResponsePart) -> Iterable[ResponsePart | Wait]:
        if self._body and isinstance(part, ResponseHead):
            self._body.release()
        return (part,)

    def _release(self, read: bytes) -> Iterator[RequestPart | Wait]:
        body = yield from self.judge(read)
        headers = self.head.headers
        if body is not read or "content-encoding" in headers:
            headers = headers.without(_ABOUT_THE_CLIENTS_BYTES)
        yield from (replace(self.head, headers=headers).for_body(body), body, END)

    def begin(self, head: RequestHead) -> Iterable[RequestPart | Wait]:
        """Look at the head. Either `hold` the request, or have it admitted and pass the head on."""
        raise NotImplementedError

    def stream(self, part: RequestPart) -> Iterable[RequestPart | Wait]:
        """Take a part of a body that is not held."""
        return (part,)

    def judge(self, body: bytes) -> Generator[Wait, None, bytes]:
        """Have a held request admitted, and return the body to send. It may change `head`."""
        raise NotImplementedError

    def hold(self) -> tuple[()]:
        """Keep the request for `judge`. An origin reads a body by its declared type, so that must be JSON."""
        media, *parameters = (self.head.headers.get("content-type") or "").lower().replace(" ", "").split(";")
        if media not in _JSON_TYPES or not _UTF_8.issuperset(parameters):
            raise Unreadable("its Content-Type is not application/json, in UTF-8")
        self._body = HeldBody(self.permit, self.head)
        return ()

    def read[T](self, body: bytes, reader: Callable[[bytes], T]) -> Generator[Wait, None, T]:
        return in_turn(self.permit, partial(reader, body), is_quick=len(body) <= self.quick_size)

    def admitted(self, operations: Iterable[Operation] = ()) -> Wait:
        """Wait for the gate's decision. Nothing of the request may be passed on before it."""
        return Wait(partial(self.permit.admit, tuple(operations)))

    @property
    def http(self) -> HttpRequest:
        return self.head.for_rules()
