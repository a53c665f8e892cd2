"""The `mcp` rule. A client's messages are judged, and a server's lists lose what the agent may not use."""

from collections.abc import Generator, Iterable, Iterator
from functools import partial

import msgspec
from msgspec.structs import replace

from egressgate.proxy.content import mcp, strict_json
from egressgate.proxy.content.errors import Unreadable
from egressgate.proxy.content.event_stream import data_of, with_data
from egressgate.proxy.content.mcp import McpRequest
from egressgate.proxy.content.routes import loose_paths
from egressgate.proxy.http import dialects
from egressgate.proxy.http.dialects import Wording
from egressgate.proxy.http.filters.base import Wait
from egressgate.proxy.http.filters.bodies import EVENT_STREAM, HeldBody, HeldEvents, media_type, refusing_unreadable
from egressgate.proxy.http.filters.content import ContentFilter
from egressgate.proxy.http.messages import RequestHead, RequestPart, ResponseHead, ResponsePart
from egressgate.proxy.policy.decision import Decision


class McpFilter(ContentFilter):
    _request: McpRequest | None = None
    _events: HeldEvents | None = None
    _held: tuple[ResponseHead, HeldBody] | None = None

    def begin(self, head: RequestHead) -> Iterable[RequestPart | Wait]:
        loose_paths(self.http)
        if head.method == "POST":
            return self.hold()
        if head.method not in ("GET", "DELETE") or head.has_body:
            raise Unreadable("MCP is a POST, or a GET or a DELETE with no body")
        return self.admitted(), head

    def judge(self, body: bytes) -> Generator[Wait, None, bytes]:
        headers = self.head.headers
        reader = partial(mcp.read, method_header=headers.get("mcp-method"), name_header=headers.get("mcp-name"))
        self._request = request = yield from self.read(body, reader)
        yield self.admitted(request.operations)
        return body

    def wording(self, decision: Decision) -> Wording | None:
        answer = self._request and mcp.refusal(self._request, dialects.message(decision), decision.to_dict())
        return Wording.as_json(answer, 200) if answer else None

    def response(self, part: ResponsePart) -> Iterable[ResponsePart | Wait]:
        super().response(part)
        # A GET may resume the stream of an earlier request, whatever that was.
        return self._filter(part) if self._request is None or self._request.asks_for_a_list else (part,)

    def _filter(self, part: ResponsePart) -> Iterator[ResponsePart | Wait]:
        with refusing_unreadable(self.permit, "response"):
            if isinstance(part, ResponseHead):
                yield from self._begin_response(part)
            elif self._events:
                for event in self._events.add(part):
                    data = yield from self._filtered(data_of(event))
                    yield event if data is None else with_data(event, data)
                yield from () if isinstance(part, bytes) else (part,)
            elif not self._held:
                yield part
            elif isinstance(part, bytes):
                yield from self._held[1].add(part)
            else:
                head, body = self._held[0], self._held[1].take()
                body = (yield from self._filtered(body)) or body
                headers = head.headers.without(("transfer-encoding",)).replacing("Content-Length", str(len(body)))
                yield from (replace(head, headers=headers, length=len(body), until_close=False), body, part)

    def _begin_response(self, head: ResponseHead) -> Iterator[ResponseHead]:
        if not (200 <= head.status < 300 and head.has_body):
            yield head
        elif media_type(head.headers) == EVENT_STREAM:
            self._events = HeldEvents(self.permit)
            yield replace(head, headers=head.headers.without(("content-length",)), length=None)
        elif self._request:
            self._held = head, HeldBody(self.permit, head)
        else:
            yield head

    def _filtered(self, data: bytes) -> Generator[Wait, None, bytes | None]:
        """Return a message with its lists filtered, or None if it has none."""
        if not mcp.may_hold_a_list(data):
            return None
        value = yield from self.read(data, strict_json.load)
        return msgspec.json.encode(value) if mcp.filter_lists(value, self.permit.would_allow) else None
