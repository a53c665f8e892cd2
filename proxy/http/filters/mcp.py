"""The `mcp` rule. A client's messages are judged, and a server's lists lose what the agent may not use."""

from functools import partial
from sys import getsizeof

import msgspec

from egressgate.proxy.content import mcp, strict_json
from egressgate.proxy.content.errors import Unreadable
from egressgate.proxy.content.event_stream import data_of, with_data
from egressgate.proxy.content.mcp import McpRequest
from egressgate.proxy.content.routes import readings_of
from egressgate.proxy.http import dialects
from egressgate.proxy.http.dialects import Wording
from egressgate.proxy.http.filters import bodies
from egressgate.proxy.http.filters.content import ContentFilter
from egressgate.proxy.http.messages import Body, Request, Response
from egressgate.proxy.policy.decision import Decision


class McpFilter(ContentFilter):
    _call: McpRequest | None = None
    """It is kept, and counted, since a refusal repeats its ids."""

    async def judge(self, request: Request) -> None:
        readings_of(self.permit.http)
        bodies.accept_only_known_codings(request)
        if request.method == "POST":
            body, get = await self.read_json(request), request.headers.get
            self._call = await self.parse(
                body, partial(mcp.read, method_header=get("mcp-method"), name_header=get("mcp-name"))
            )
            ids = sum([getsizeof(each.id) for each in self._call.messages])
            await self.authorize(self._call.operations, also_kept=ids)
            self.pass_on(request, body)
        elif request.method in ("GET", "DELETE") and not request.has_body:
            await self.authorize()
        else:
            raise Unreadable("MCP is a POST, or a GET or a DELETE with no body")

    def wording(self, decision: Decision) -> Wording | None:
        answer = self._call and mcp.refusal(self._call, dialects.message(decision), decision.to_dict())
        return Wording.as_json(answer, 200) if answer else None

    async def response(self, response: Response) -> None:
        if response.is_interim:
            return
        account, call = self.permit.account, self._call
        # A GET may resume the stream of an earlier request, whatever that was.
        if (call is None or call.asks_for_a_list) and 200 <= response.status < 300 and response.has_body:
            bodies.decompress(account, response)
            if bodies.media_type(response.headers) == bodies.EVENT_STREAM:
                response.set_body(self._filtered_events(response.body), None)
            elif call:
                read = await bodies.read_whole(account, response)
                body = await self._filtered(read) or read
                await account.adjust(len(read), len(body))
                response.set_body(bodies.sent(account, body), len(body))

    async def _filtered_events(self, body: Body) -> Body:
        async for events in bodies.events_of(self.permit.account, body):
            if mcp.may_hold_a_list(b"".join(events)):
                events[:] = [await self._filtered_event(each) for each in events]
            for piece in bodies.cut(b"".join(events)):
                yield piece

    async def _filtered_event(self, event: bytes) -> bytes:
        data = await self._filtered(data_of(event))
        return event if data is None else with_data(event, data)

    async def _filtered(self, data: bytes) -> bytes | None:
        """Return a message with its lists filtered, or None if it has none."""
        if not mcp.may_hold_a_list(data):
            return None
        account, is_quick, has_list = self.permit.account, len(data) <= self.quick_size, False
        await account.take(weight := strict_json.weight(data))
        value = await account.run(partial(strict_json.load, data), is_quick=is_quick)
        for _ in mcp.filter_lists(value, self.permit.would_allow):
            has_list = True
            await account.pace()
        filtered = msgspec.json.encode(value) if has_list else None
        account.give_back(weight)
        return filtered
