"""The `model` rule: it judges a request, and reads a copy of the response for its tokens and its ids.

Under a budget, a request first takes the most that it could use. When its response says what it did use, the rest goes
back. So requests that run together cannot overshoot together, and one that is interrupted is not free. Without a
budget, counting changes no byte and refuses nothing.
"""

from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial

from msgspec.structs import replace

from egressgate.proxy.content.errors import TooLarge, Unreadable
from egressgate.proxy.content.event_stream import data_of
from egressgate.proxy.content.model import ModelRequest
from egressgate.proxy.content.model_response import ModelResponse
from egressgate.proxy.content.usage import Usage
from egressgate.proxy.http.filters.base import Wait
from egressgate.proxy.http.filters.bodies import EVENT_STREAM, HeldEvents, Pace, media_type, refusing_unreadable
from egressgate.proxy.http.filters.content import ContentFilter
from egressgate.proxy.http.filters.permit import RequestPermit
from egressgate.proxy.http.messages import End, RequestHead, RequestPart, ResponseHead, ResponsePart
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
        """True from when a call of a model is admitted until its tokens are recorded."""
        self._input = self._reserved = 0
        self._reader: _Reader | None = None
        self._events: HeldEvents | None = None

    def begin(self, head: RequestHead) -> Iterable[RequestPart | Wait]:
        endpoint = None
        with suppress(Ambiguous):
            endpoint = endpoint_of(self._api, self.http)
        if endpoint is None:  # The gate has looked, but another addon may have changed the request since.
            raise Unreadable("it is not for an endpoint of the rule's API")
        self._endpoint = endpoint
        if endpoint.action is Action.TRANSFER or (endpoint.action is Action.STORAGE and not self.http.has_body):
            return (Wait(partial(self._admit, endpoint.operations)), head)
        return self.hold()

    def judge(self, body: bytes) -> Generator[Wait, None, bytes]:
        endpoint = self._endpoint
        request = yield from self.read(body, partial(ModelRequest, self._api, endpoint))
        if self._has_budget and endpoint.uses_tokens:
            if request.runs_in_background:
                raise Unreadable(
                    "it runs in the background, where its tokens cannot be counted. Send it in the usual way"
                )
            self._hides_usage = endpoint.action is Action.CHAT and request.ask_for_usage()
            self._reserved = request.most_tokens
        body, operations = request.body, request.operations
        self._input, self._is_stored = request.input_tokens, request.is_stored
        del request  # It may wait a long time for an approval.
        yield Wait(partial(self._admit, operations))
        self._is_counting = endpoint.uses_tokens
        return body

    async def _admit(self, operations: Sequence[Operation]) -> None:
        """The policy judges only the ids that are not the agent's own."""
        stored = {each.name for each in operations if each.kind is OperationKind.STORED_ID}
        own = stored - await self.permit.foreign_ids(stored)
        judged = (each for each in operations if not (each.kind is OperationKind.STORED_ID and each.name in own))
        await self.permit.admit(tuple(judged), self._reserved)

    def response(self, part: ResponsePart) -> Iterable[ResponsePart | Wait]:
        super().response(part)
        if isinstance(part, ResponseHead):
            return (part if part.is_interim else self._begin_response(part),)
        return self._read(self._reader, part) if self._reader else (part,)

    def abandoned(self, reason: Reason) -> None:
        if reason in _NEVER_SENT:
            self._settle(0)
        elif self._reader or self._has_budget:
            self._settle(None)

    def _begin_response(self, head: ResponseHead) -> ResponseHead:
        if head.status >= 300:
            self._settle(0)
        elif self._is_counting or self._endpoint.gives_ids:
            self._reader = _Reader(self.permit, head, gives_ids=self._endpoint.gives_ids, is_stored=self._is_stored)
            if self._hides_usage and media_type(head.headers) == EVENT_STREAM:
                self._events = HeldEvents(self.permit)
                return replace(head, headers=head.headers.without(("content-length",)), length=None)
        return head

    def _read(self, reader: "_Reader", part: bytes | End) -> Iterator[ResponsePart | Wait]:
        yield from reader.read(part)
        if reader.is_over:
            self._settle(reader.tokens)
        if self._events is None:
            yield part
            return
        # We asked for the chunk with the usage. The client did not, and might fail on it.
        with refusing_unreadable(self.permit, "response"):
            kept = [event for event in self._events.add(part) if not Usage().read(data_of(event))]
        yield from [b"".join(kept)] if kept else ()
        yield from [part] if isinstance(part, End) else ()

    def _settle(self, used: int | None) -> None:
        """If it is not known what was used, take an estimate, or the whole reservation if that is more."""
        if self._is_counting:
            self._is_counting = False
            estimate = self._reader.response.estimate(self._input) if self._reader else 0
            self.permit.settle_tokens(max(self._reserved, estimate) if used is None else used, is_estimate=used is None)


class _Reader:
    """Feeds a response to its reader, within the limits on time and memory. Past those it only stops reading."""

    def __init__(self, permit: RequestPermit, head: ResponseHead, *, gives_ids: bool, is_stored: bool) -> None:
        self._permit, self._pace, self._left, self._taken = permit, Pace(permit), head.length, 0
        codings = head.headers.words("content-encoding")
        self.response = ModelResponse(media_type(head.headers), codings, gives_ids=gives_ids, is_stored=is_stored)
        self._has_stopped = False

    @property
    def is_over(self) -> bool:
        return self._has_stopped or self.response.usage.is_final

    @property
    def tokens(self) -> int | None:
        return self.response.usage.tokens if self.response.usage.is_final else None

    def read(self, part: bytes | End) -> Iterator[Wait]:
        """Call before the part goes on, so that a client never has an id that the store lacks."""
        if self._has_stopped:
            return
        try:
            if isinstance(part, bytes):
                for piece in self.response.decode(part):
                    yield from self._remember(self.response.feed(piece))
                    self._account()
                    yield from self._pace.after(len(piece))
                self._left = self._left and self._left - len(part)
            if isinstance(part, End) or self._left == 0:  # A client that knows the length waits for no end.
                self._has_stopped = True
                yield from self._remember(self.response.finish())
        except Unreadable:
            self._has_stopped = True

    def _remember(self, ids: set[str]) -> tuple[Wait, ...]:
        return (Wait(partial(self._permit.remember_ids, ids)),) if ids else ()

    def _account(self) -> None:
        bodies, held = self._permit.bodies, self.response.held
        if held > self._taken:
            if held > bodies.limit or not bodies.take(held - self._taken):
                raise TooLarge("there is no room for it")
            self._taken = held
