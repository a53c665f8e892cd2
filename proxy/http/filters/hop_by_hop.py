"""Removing what is meant for the proxy, and whatever could take a request out of its sight."""

from egressgate.proxy.common.text import printable
from egressgate.proxy.gate.denials import Denial
from egressgate.proxy.http.filters.base import Filter
from egressgate.proxy.http.messages import Fields, Headers, Request, Response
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
