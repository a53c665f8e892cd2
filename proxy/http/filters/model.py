"""The `model` rule: it judges a request, and reads a copy of the response for its tokens and its ids.

Under a budget, a request first takes the most that it could use. When its response says what it did use, the rest goes
back. So requests that run together cannot overshoot together, and one that is interrupted is not free. Without a
budget, counting changes no byte and refuses nothing.
"""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from egressgate.proxy.content.errors import Unreadable
from egressgate.proxy.content.event_stream import data_of
from egressgate.proxy.content.model import ModelRequest
from egressgate.proxy.content.model_response import ModelResponse
from egressgate.proxy.content.usage import Usage
from egressgate.proxy.gate.request_permit import RequestPermit
from egressgate.proxy.http.filters.bodies import (
    EVENT_STREAM,
    QUICK_SIZE,
    accept_only_known_codings,
    check_size,
    decompress,
    events_of,
    media_type,
)
from egressgate.proxy.http.filters.content import ContentFilter
from egressgate.proxy.http.messages import Body, Request, Response
from egressgate.proxy.policy.content_rules import ModelApi
from egressgate.proxy.policy.decision import Reason
from egressgate.proxy.policy.model_endpoints import Action, endpoint_of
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
        self._input = self._reserved = 0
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
        if endpoint.action is Action.TRANSFER or (endpoint.action is Action.STORAGE and not http.has_body):
            await self._authorize(endpoint.operations)
            return
        read = await self.read_json(request)
        body, operations = self._take_in(await self.parse(read, partial(ModelRequest, self._api, endpoint)))
        self.forget_parsed()  # It may wait a long time for an approval.
        await self._authorize(operations)
        self._is_counting = endpoint.uses_tokens
        self.pass_on(request, body, is_changed=body is not read)

    def _take_in(self, call: ModelRequest) -> tuple[bytes, Sequence[Operation]]:
        """Keep what the response will need. Return the body to send, and its operations."""
        if self._has_budget and self._endpoint.uses_tokens:
            if call.runs_in_background:
                raise Unreadable(
                    "it runs in the background, where its tokens cannot be counted. Send it in the usual way"
                )
            self._hides_usage = self._endpoint.action is Action.CHAT and call.ask_for_usage()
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
        await self.permit.authorize_operations(tuple(operations), self._reserved)

    async def response(self, response: Response) -> None:
        gives_ids = self._endpoint.gives_ids
        if response.status >= 300:
            self._settle(0)
        elif not response.is_interim and (self._is_counting or gives_ids):
            if self._has_budget:
                decompress(self.permit.account, response)
            media, codings = media_type(response.headers), response.headers.words("content-encoding")
            self._answer = ModelResponse(media, codings, gives_ids=gives_ids, is_stored=self._is_stored)
            response.body = self._read(self._answer, response.body, response.length)
            if self._hides_usage and media == EVENT_STREAM:
                response.set_body(self._without_usage(response.body), None)

    def abandoned(self, reason: Reason) -> None:
        if reason in _NEVER_SENT:
            self._settle(0)
        elif self._answer or self._has_budget:
            self._settle(None)

    async def _read(self, answer: ModelResponse, body: Body, left: int | None) -> Body:
        """Read each piece before it goes on, so that a client never has an id that the store lacks."""
        account, held, is_reading = self.permit.account, 0, True
        async for data in body:
            left = left and left - len(data)
            try:
                for piece in answer.decode(data) if is_reading else ():
                    for start in range(0, len(piece), QUICK_SIZE):
                        await account.pace()
                        await self._remember(answer.feed(piece[start : start + QUICK_SIZE]))
                    check_size(account, answer.held)
                    held = await account.adjust(held, answer.held)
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

    async def _finish(self, answer: ModelResponse) -> None:
        with suppress(Unreadable):
            await self._remember(await self.permit.account.run(answer.finish, is_quick=answer.held <= QUICK_SIZE))

    async def _remember(self, ids: set[str]) -> None:
        if ids:
            await self.permit.remember_ids(ids)

    async def _without_usage(self, body: Body) -> Body:
        """We asked for the chunk with the usage. The client did not, and might fail on it."""
        async for events in events_of(self.permit.account, body):
            yield b"".join([event for event in events if b"usage" not in event or not Usage().read(data_of(event))])

    def _settle(self, used: int | None) -> None:
        """If it is not known what was used, take an estimate, or the whole reservation if that is more."""
        if self._is_counting:
            self._is_counting = False
            estimate = self._answer.estimate(self._input) if self._answer else 0
            self.permit.settle_tokens(max(self._reserved, estimate) if used is None else used, is_estimate=used is None)
