"""Keeping a request's body from being read as another request.

An HTTP/1 origin that ignores a body goes on to read it as the next request, which nobody has judged, and which the head
of a later request can complete with a secret. So a connection is kept for another request only if the body plainly does
not begin like one. A front end may keep its own connection to such an origin all the same, so a body that does begin
like a request is refused, unless the method is one whose purpose is to upload.
"""

import re
from collections.abc import Iterable

from msgspec.structs import replace

from egressgate.proxy.http.filters.base import Filter, Later
from egressgate.proxy.http.filters.permit import RequestPermit
from egressgate.proxy.http.http1.heads import keeps_alive
from egressgate.proxy.http.messages import RequestHead, RequestPart, ResponseHead, ResponsePart
from egressgate.proxy.policy.decision import Reason

_UPLOADS = ("POST", "PUT", "PATCH")
_WAIT_FOR_BODY = 0.05
_LONGEST_START = 256
_BLANK = rb"\0\t\x0b\x0c\r\x1c-\x20\x85\xa0"
"""The bytes that some origin takes for a space in a request line."""
_METHOD = rb"[\n%s]*+(?:[A-Za-z][\w-]*+)?" % _BLANK
_BEGINS_A_REQUEST = re.compile(rb"%s[%s]++[^\n]" % (_METHOD, _BLANK))
_MAY_YET_BEGIN_ONE = re.compile(rb"%s[%s]*+" % (_METHOD, _BLANK))


class GuardBody(Filter):
    """Holds the head of a request until the first bytes of its body have come."""

    __slots__ = ("_asked_to_close", "_head", "_is_sent", "_permit", "_start")

    def __init__(self, permit: RequestPermit) -> None:
        self._permit = permit
        self._head: RequestHead | None = None
        self._start = b""
        self._asked_to_close = self._is_sent = False

    def request(self, part: RequestPart) -> Iterable[RequestPart | Later]:
        if isinstance(part, RequestHead):
            return self._begin(part) if part.has_body else (part,)
        self._is_sent = not isinstance(part, bytes)
        return self._hold(self._head, part) if self._head else (part,)

    def response(self, part: ResponsePart) -> Iterable[ResponsePart]:
        if self._asked_to_close and self._is_sent and isinstance(part, ResponseHead) and not part.until_close:
            return (replace(part, headers=part.headers.without(("connection",))),)  # The client's own may stay open.
        return (part,)

    def _begin(self, head: RequestHead) -> Iterable[RequestPart | Later]:
        if head.method in _UPLOADS and head.length is None:  # It begins with a chunk's size, which we write.
            return (head,)
        self._head = head
        if head.method in _UPLOADS:  # Its client may be waiting for the origin, and then the head cannot.
            return self._release() if "expect" in head.headers else (Later(_WAIT_FOR_BODY, self._release),)
        return self._release() if head.method == "GET" else ()  # Request rules let it have one only where POST may.

    def _hold(self, head: RequestHead, part: RequestPart) -> Iterable[RequestPart]:
        start = self._start = self._start + part if isinstance(part, bytes) else self._start
        is_whole = self._is_sent or len(start) == head.length
        first = start[:_LONGEST_START]
        is_unclear = bool(_MAY_YET_BEGIN_ONE.fullmatch(first)) and not (is_whole and first == start)
        is_suspect = is_unclear or bool(_BEGINS_A_REQUEST.match(first))
        if is_suspect and head.method not in _UPLOADS:
            if is_unclear and first == start:
                return ()
            detail = "The body begins like a request line, so an origin that ignores it could run it. Send it as JSON."
            raise self._permit.refuse(Reason.AMBIGUOUS_REQUEST, detail)
        parts = self._release(close=is_suspect or head.method not in _UPLOADS)
        return parts if isinstance(part, bytes) else (*parts, part)

    def _release(self, *, close: bool = True) -> tuple[RequestPart, ...]:
        if (head := self._head) is None:
            return ()
        start, self._head, self._start = self._start, None, b""
        if close:
            self._asked_to_close = keeps_alive(head)
            head = replace(head, headers=head.headers.replacing("Connection", "close"))
        return (head, start) if start else (head,)
