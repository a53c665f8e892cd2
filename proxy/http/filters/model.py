"""The `model` rule: it judges a request, and reads a copy of the response for its tokens and its ids.

Under a budget, a request first takes the most that it could use. When its response says what it did use, the rest goes
back. So requests that run together cannot overshoot together, and one that is interrupted is not free. Without a
budget, counting changes no byte and refuses nothing.
"""

from collections.abc import Sequence
from contextlib import suppress

from egressgate.proxy.content.errors import Unreadable
from egressgate.proxy.content.model import ModelRequest
from egressgate.proxy.content.model_response import ModelResponse, Usage
from egressgate.proxy.content.streams import data_of, decoder_for
from egressgate.proxy.gate.request_permit import RequestPermit
from egressgate.proxy.http.filters.base import (
    EVENT_STREAM,
    QUICK_SIZE,
    UNPACED,
    ContentFilter,
    accept_only_known_codings,
    check_size,
    cut,
    decoded_pieces,
    decompress,
    events_of,
    in_slices,
    media_type,
)
from egressgate.proxy.http.messages import Body, Request, Response, body_of
from egressgate.proxy.policy.content_rules import ModelApi
from egressgate.proxy.policy.decision import Reason
from egressgate.proxy.policy.model_endpoints import EndpointAction, endpoint_of
from egressgate.proxy.policy.operations import Operation, OperationKind
from egressgate.proxy.policy.request_rules import Ambiguous

_NEVER_SENT = (
    *(Reason.SECRET_DETECTED, Reason.UPLOAD_LIMIT, Reason.CONNECT_FAILED, Reason.CONNECT_TIMEOUT),
    *(Reason.UPSTREAM_UNREACHABLE, Reason.UPSTREAM_AUTH_FAILED, Reason.UPSTREAM_REFUSED),
)


class ModelFilter(ContentFilter):
    def __init__(self, permit: RequestPermit, api: ModelApi, *, has_budget: bool) -> None:
        super().__init__(permit)
        self._api, self._has_budget = api, has_budget
        self._is_stored, self._hides_usage = True, False
        self._is_counting = False
        """True from when a call of a model is allowed until its tokens are recorded."""
        self._input = self._reserved = self._held = 0
        self._answer: ModelResponse | None = None

    async def judge(self, request: Request) -> None:
        endpoint, http = None, request.for_rules()
        with suppress(Ambiguous):
            endpoint = endpoint_of(self._api, http)
        if endpoint is None:  # The gate has looked, but another addon may have changed the request since.
            raise Unreadable("it is not for an endpoint of the rule's API")
        self._endpoint = endpoint
        if self._has_budget:
            accept_only_known_codings(request)
        if endpoint.action is EndpointAction.TRANSFER or (
            endpoint.action is EndpointAction.STORAGE and not http.has_body
        ):
            await self._authorize(endpoint.operations)
            return
        read = await self.read_json(request)
        body, operations = await self.parse(read, self._take_in)
        is_changed, size = body is not read, len(read)
        del read
        await self.permit.account.adjust(size, len(body))
        await self._authorize(operations)
        self._is_counting = endpoint.uses_tokens
        self.pass_on(request, body, is_changed=is_changed)

    def _take_in(self, body: bytes) -> tuple[bytes, Sequence[Operation]]:
        """Keep only what the response will need. Return the body to send, and its operations."""
        call = ModelRequest(self._api, self._endpoint, body)
        if self._has_budget and self._endpoint.uses_tokens:
            if call.runs_in_background:
                raise Unreadable(
                    "it runs in the background, where its tokens cannot be counted. Send it in the usual way"
                )
            self._hides_usage = self._endpoint.action is EndpointAction.CHAT and call.ask_for_usage()
            self._reserved = call.most_tokens
        self._input, self._is_stored = call.input_tokens, call.is_stored
        return call.body, call.operations

    async def _authorize(self, operations: Sequence[Operation]) -> None:
        """The policy judges only the ids that are not the agent's own."""
        if stored := {each.name for each in operations if each.kind is OperationKind.STORED_ID}:
            own = stored - await self.permit.foreign_ids(stored)
            operations = [
                each for each in operations if not (each.kind is OperationKind.STORED_ID and each.name in own)
            ]
        await self.authorize(operations, tokens=self._reserved)

    async def response(self, response: Response) -> None:
        gives_ids = self._endpoint.gives_ids
        if response.status >= 300:
            self._settle(0)
        elif not response.is_interim and (self._is_counting or gives_ids):
            if self._has_budget:
                decompress(self.permit.account, response)
            media, codings = media_type(response.headers), response.headers.words("content-encoding")
            self._answer = ModelResponse(media, gives_ids=gives_ids, is_stored=self._is_stored)
            response.body = self._read(self._answer, response.body, response.length, codings)
            if self._hides_usage and media == EVENT_STREAM:
                response.set_body(self._without_usage(response.body), None)

    def abandoned(self, reason: Reason) -> None:
        if reason in _NEVER_SENT:
            self._settle(0)
        elif self._answer or self._has_budget:
            self._settle(None)

    async def _read(self, answer: ModelResponse, body: Body, left: int | None, codings: list[str]) -> Body:
        """Read each piece before it goes on, so that a client never has an id that the store lacks."""
        account, decoder, is_reading = self.permit.account, None, True
        async for data in body:
            left = left and left - len(data)
            try:
                if is_reading and (codings or len(data) > UNPACED):
                    decoder = decoder or decoder_for(codings)
                    pieces = decoded_pieces(account, decoder, data) if decoder else body_of(data)
                    async for piece in in_slices(account, pieces):
                        await self._feed(answer, piece)
                elif is_reading:
                    await self._feed(answer, data)
            except Unreadable:  # Past the limit it only stops reading.
                is_reading = False
            if is_reading and left == 0:  # A client that knows the length waits for no end.
                is_reading = False
                await self._finish(answer)
            if answer.usage.is_final or not is_reading:
                self._settle(answer.usage.tokens if answer.usage.is_final else None)
            yield data
        if is_reading:
            await self._finish(answer)
        self._settle(answer.usage.tokens if answer.usage.is_final else None)

    async def _feed(self, answer: ModelResponse, piece: bytes) -> None:
        if ids := answer.feed(piece):
            await self.permit.remember_ids(ids)
        if (held := answer.held) != self._held:
            check_size(self.permit.account, held)
            self._held = await self.permit.account.adjust(self._held, held)

    async def _finish(self, answer: ModelResponse) -> None:
        with suppress(Unreadable):
            if ids := await self.permit.account.run(answer.finish, is_quick=answer.held <= QUICK_SIZE):
                await self.permit.remember_ids(ids)

    async def _without_usage(self, body: Body) -> Body:
        """We asked for the chunk with the usage. The client did not, and might fail on it."""
        async for events in events_of(self.permit.account, body):
            events[:] = [event for event in events if b"usage" not in event or not Usage().read(data_of(event))]
            for piece in cut(b"".join(events)):
                yield piece

    def _settle(self, used: int | None) -> None:
        """If it is not known what was used, take an estimate, or the whole reservation if that is more."""
        if self._is_counting:
            self._is_counting = False
            estimate = self._answer.estimate(self._input) if self._answer else 0
            self.permit.settle_tokens(max(self._reserved, estimate) if used is None else used, is_estimate=used is None)
