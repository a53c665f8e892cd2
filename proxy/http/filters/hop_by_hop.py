"""Removing what is meant for the proxy, and whatever could take a request out of its sight."""

from collections.abc import Iterable

from msgspec.structs import replace

from egressgate.proxy.common.text import printable
from egressgate.proxy.http.filters.base import Filter
from egressgate.proxy.http.filters.permit import RequestPermit
from egressgate.proxy.http.messages import End, Headers, RequestHead, RequestPart, ResponseHead, ResponsePart
from egressgate.proxy.policy.decision import Reason
from egressgate.proxy.policy.request_rules import HttpRequest
from egressgate.proxy.policy.stripping import headers_without_placeholders, target_without_placeholders

_FOR_THE_PROXY = ("proxy-authorization", "proxy-connection")
_ONLY_IN_A_HEAD = ("host", "content-length", "transfer-encoding", "connection", "upgrade", *_FOR_THE_PROXY)


class HopByHop(Filter):
    __slots__ = ("_is_websocket", "_permit", "_usual_port")

    def __init__(self, permit: RequestPermit, *, secure: bool) -> None:
        self._permit = permit
        self._usual_port = ":443" if secure else ":80"
        self._is_websocket = False

    def request(self, part: RequestPart) -> Iterable[RequestPart]:
        if isinstance(part, RequestHead):
            return (self._without_placeholders(self._clean_head(part)),)
        if isinstance(part, End) and part.trailers:
            trailers = [field for field in part.trailers if not _replaces_the_head(field[0])]
            return (End(headers_without_placeholders(trailers, ())),)
        return (part,)

    def response(self, part: ResponsePart) -> Iterable[ResponsePart]:
        is_switch = isinstance(part, ResponseHead) and part.status == 101
        if is_switch and not (self._is_websocket and part.headers.words("upgrade") == ["websocket"]):  # type: ignore[union-attr]
            detail = "The origin switched to a protocol other than WebSocket. For that, set `protocol: tcp`."
            raise self._permit.refuse(Reason.PROTOCOL_MISMATCH, detail)
        return (part,)

    def _clean_head(self, head: RequestHead) -> RequestHead:
        headers = head.headers.without(_FOR_THE_PROXY)
        if "host" not in headers:  # Or the origin would choose the site.
            host = head.authority or str(self._permit.destination).removesuffix(self._usual_port)
            headers = Headers([("Host", host), *headers.fields])
        if (upgrade := headers.get("upgrade")) is not None:
            self._is_websocket = head.is_websocket
            if not self._is_websocket:  # After an upgrade such as h2c, the client could send requests unread.
                self._permit.note("upgrade_removed", printable(upgrade, 100))
                headers = headers.without(("upgrade",))
        return head if headers is head.headers else replace(head, headers=headers)

    def _without_placeholders(self, head: RequestHead) -> RequestHead:
        rule = self._permit.decision.matched
        # A dummy signature says what to sign, and is replaced later.
        spared = (*_ONLY_IN_A_HEAD, "authorization") if rule and rule.signs_for else _ONLY_IN_A_HEAD
        fields = headers_without_placeholders(head.headers.fields, spared)
        target = target_without_placeholders(head.target)
        if fields is head.headers.fields and target is head.target:
            return head
        return replace(head, target=target, headers=Headers(fields))


def _replaces_the_head(name: str) -> bool:
    """Some origins merge trailers into the head, so they may hold nothing that the head was judged by."""
    return name.lower() in _ONLY_IN_A_HEAD or bool(HttpRequest("", "", [(name, "")]).overrides)
