"""Keeping a request's body from being read as another request.

An HTTP/1 origin that ignores a body goes on to read it as the next request, which nobody has judged, and which the head
of a later request can complete with a secret. So a connection is kept for another request only if the body plainly does
not begin like one. A front end may keep its own connection to such an origin all the same, so a body that does begin
like a request is refused, unless the method is one whose purpose is to upload.
"""

import re

from egressgate.proxy.gate.denials import Denial
from egressgate.proxy.http.filters.base import Filter
from egressgate.proxy.http.http1.heads import keeps_alive
from egressgate.proxy.http.messages import Body, Request, Response, body_of
from egressgate.proxy.policy.decision import Reason

_UPLOADS = ("POST", "PUT", "PATCH")
_TICKS_FOR_A_BODY = 3
_BEGINS_LIKE_A_REQUEST = Denial(
    Reason.AMBIGUOUS_REQUEST,
    "The body begins like a request line, so an origin that ignores it could run it. Send it as JSON.",
)
_LONGEST_START = 256
_BLANK = rb"\0\t\x0b\x0c\r\x1c-\x20\x85\xa0"
"""The bytes that some origin takes for a space in a request line."""
_METHOD = rb"[\n%s]*+(?:[A-Za-z][\w-]*+)?" % _BLANK
_BEGINS_A_REQUEST = re.compile(rb"%s[%s]++[^\n]" % (_METHOD, _BLANK))
_MAY_YET_BEGIN_ONE = re.compile(rb"%s[%s]*+" % (_METHOD, _BLANK))


class GuardBody(Filter):
    """Holds the head of a request until the first bytes of its body have come."""

    _asked_to_close = _is_sent = False

    async def request(self, request: Request) -> None:
        is_upload = request.method in _UPLOADS
        if not request.has_body or (is_upload and request.length is None):  # That begins with a size, which we write.
            return
        # An upload's client may be waiting for the origin. Request rules let a GET have a body only where POST may.
        if ("expect" in request.headers) if is_upload else request.method == "GET":
            start, is_suspect = b"", True
        else:
            start, is_suspect = await self._read_start(request)
        request.body = body_of(start, request.body)
        if is_suspect or not is_upload:
            self._asked_to_close, request.body = keeps_alive(request), self._noting_the_end(request.body)
            request.headers = request.headers.replacing("Connection", "close")

    async def response(self, response: Response) -> None:
        if self._asked_to_close and self._is_sent and not response.until_close:
            # The client's own connection may stay open. The other names stay, so that `HopByHop` drops their fields.
            named = ", ".join(word for word in response.headers.words("connection") if word != "close")
            headers = response.headers.without(("connection",))
            response.headers = headers.replacing("Connection", named) if named else headers

    async def _read_start(self, request: Request) -> tuple[bytes, bool]:
        """Return the first bytes of the body, and whether they may be those of a request."""
        is_upload, start, ticks = request.method in _UPLOADS, b"", 0
        request.tick_wanters += is_upload
        while True:
            data = await anext(request.body, None)
            if data == b"" and (ticks := ticks + is_upload) < _TICKS_FOR_A_BODY:
                continue
            start += data or b""
            first, is_whole = start[:_LONGEST_START], data is None or len(start) == request.length
            is_unclear = bool(_MAY_YET_BEGIN_ONE.fullmatch(first)) and not (is_whole and first == start)
            is_suspect = is_unclear or bool(_BEGINS_A_REQUEST.match(first))
            if is_upload or not is_suspect:
                request.tick_wanters -= is_upload
                return start, is_suspect
            if not (is_unclear and first == start):
                raise self.permit.refuse(_BEGINS_LIKE_A_REQUEST)

    async def _noting_the_end(self, body: Body) -> Body:
        async for piece in body:
            yield piece
        self._is_sent = True
