"""Keeping a request one request: what is meant for the proxy is removed, and no body can be read as another."""

import re

from egressgate.proxy.common.text import printable
from egressgate.proxy.gate.denials import Denial
from egressgate.proxy.http.filters.base import Filter
from egressgate.proxy.http.http1.messages import keeps_alive
from egressgate.proxy.http.messages import Body, Fields, Headers, Request, Response, body_of
from egressgate.proxy.policy.decision import Reason
from egressgate.proxy.policy.request_rules import HttpRequest
from egressgate.proxy.policy.stripping import (
    headers_without_placeholders,
    may_hold_a_placeholder,
    target_without_placeholders,
)

_FOR_THE_PROXY = ("proxy-authorization", "proxy-connection")
_ONLY_IN_A_HEAD = ("host", "content-length", "transfer-encoding", "connection", "upgrade", *_FOR_THE_PROXY)
_OPTIONS = frozenset(("close", "keep-alive", "upgrade", "te"))
"""These hold for the next hop as they did for this one."""
_NEVER_DROPPED = frozenset(("host", "content-length", "transfer-encoding", "content-encoding", "content-range"))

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


class HopByHop(Filter):
    _is_websocket = False

    async def request(self, request: Request) -> None:
        _drop_named_fields(request)
        permit, headers = self.permit, request.headers.without(_FOR_THE_PROXY)
        if "host" not in headers:  # Or the origin would choose the site.
            usual_port = ":443" if permit.attempt.secure else ":80"
            headers = Headers(
                [("Host", request.authority or str(permit.destination).removesuffix(usual_port)), *headers.fields]
            )
        if "upgrade" in headers:
            self._is_websocket = request.is_websocket
            if not self._is_websocket:  # After an upgrade such as h2c, the client could send requests unread.
                permit.note("upgrade_removed", printable(headers.get("upgrade") or "", 100))
                headers = headers.without(("upgrade",))
        request.headers = headers
        if may_hold_a_placeholder(f"{request.target} {headers.text}"):
            self._remove_placeholders(request)
        if request.has_body:
            request.change_trailers(_cleaned)

    def _remove_placeholders(self, request: Request) -> None:
        rule, headers = self.permit.decision.matched, request.headers
        # A dummy signature says what to sign, and is replaced later.
        spared = (*_ONLY_IN_A_HEAD, "authorization") if rule and rule.signs_for else _ONLY_IN_A_HEAD
        request.headers = Headers(headers_without_placeholders(headers.fields, spared))
        request.target = target_without_placeholders(request.target)

    async def response(self, response: Response) -> None:
        if response.status == 101 and not (self._is_websocket and response.headers.words("upgrade") == ["websocket"]):
            detail = "The origin switched to a protocol other than WebSocket. For that, set `protocol: tcp`."
            raise self.permit.refuse(Denial(Reason.PROTOCOL_MISMATCH, detail))
        _drop_named_fields(response)


def _drop_named_fields(message: Request | Response) -> None:
    """Drop the headers and trailers that Connection names, as RFC 9110 section 7.6.1 says, and their names with them.

    Otherwise a client could have the next hop drop the framing, the host, or a secret that we add.
    """
    headers = message.headers
    if headers.get("connection", "close") in _OPTIONS:
        return
    if _OPTIONS.issuperset(named := headers.words("connection")):
        return
    dropped = {"connection", *named} - (_OPTIONS | _NEVER_DROPPED)
    headers, options = headers.without(dropped), [name for name in named if name in _OPTIONS]
    message.headers = headers.replacing("Connection", ", ".join(options)) if options else headers
    if message.has_body:
        message.change_trailers(lambda trailers: Headers(trailers).without(dropped).fields)


def _cleaned(trailers: Fields) -> Fields:
    return headers_without_placeholders([field for field in trailers if not _replaces_the_head(field[0])], ())


def _replaces_the_head(name: str) -> bool:
    """Some origins merge trailers into the head, so they may hold nothing that the head was judged by."""
    return name.lower() in _ONLY_IN_A_HEAD or bool(HttpRequest("", "", [(name, "")]).overrides)


class GuardBody(Filter):
    """Holds the head of a request until the first bytes of its body have come.

    An HTTP/1 origin that ignores a body goes on to read it as the next request, which nobody has judged, and which the
    head of a later request can complete with a secret. So a connection is kept for another request only if the body
    plainly does not begin like one. A front end may keep its own connection to such an origin all the same, so a body
    that does begin like a request is refused, unless the method is one whose purpose is to upload.
    """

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
