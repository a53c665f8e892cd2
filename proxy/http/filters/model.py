"""The `model` rule, and its budget of tokens.

A request first takes the most that it could use. When its response says what it did use, the rest goes back. So
requests that run together cannot overshoot together, and one that is interrupted is not free.
"""

from collections.abc import Generator, Iterable, Iterator
from functools import partial

from msgspec.structs import replace

from egressgate.proxy.content import model
from egressgate.proxy.content.errors import Unreadable
from egressgate.proxy.content.event_stream import data_of
from egressgate.proxy.content.model import ModelRequest, Route
from egressgate.proxy.content.usage import Usage
from egressgate.proxy.http.filters.base import Wait
from egressgate.proxy.http.filters.bodies import EVENT_STREAM, HeldEvents, media_type, refusing_unreadable
from egressgate.proxy.http.filters.content import ContentFilter
from egressgate.proxy.http.filters.permit import RequestPermit
from egressgate.proxy.http.messages import End, RequestHead, RequestPart, ResponseHead, ResponsePart
from egressgate.proxy.policy.content_rules import ModelApi
from egressgate.proxy.policy.decision import Reason

_NEVER_SENT = (
    *(Reason.SECRET_DETECTED, Reason.UPLOAD_LIMIT, Reason.CONNECT_FAILED, Reason.CONNECT_TIMEOUT),
    *(Reason.UPSTREAM_UNREACHABLE, Reason.UPSTREAM_AUTH_FAILED, Reason.UPSTREAM_REFUSED),
)


class ModelFilter(ContentFilter):
    route: Route | None = None

    def __init__(self, permit: RequestPermit, api: ModelApi) -> None:
        super().__init__(permit)
        self._api = api

    def begin(self, head: RequestHead) -> Iterable[RequestPart | Wait]:
        self.route = model.route_of(self.http)
        # What is not for a model can have been let in only by the rule's own `requests`.
        return self.hold() if self.route else (self.admitted(), head)

    def judge(self, body: bytes) -> Generator[Wait, None, bytes]:
        yield self.admitted((yield from self.read_request(body)).operations)
        return body

    def read_request(self, body: bytes) -> Generator[Wait, None, ModelRequest]:
        assert self.route
        return self.read(body, partial(ModelRequest, self._api, self.route))


class CountingModelFilter(ModelFilter):
    _usage: Usage | None = None
    """Set while tokens are reserved."""
    _events: HeldEvents | None = None
    _copy: bytearray | None = None
    _hides_usage = False

    def judge(self, body: bytes) -> Generator[Wait, None, bytes]:
        if self.route is Route.COUNTING:
            return (yield from super().judge(body))
        request = yield from self.read_request(body)
        if self.route is Route.BATCH or request.value.get("background"):
            raise Unreadable("it runs in the background, where its tokens cannot be counted. Send it in the usual way")
        self._hides_usage = self.route is Route.CHAT and request.ask_for_usage()
        body, operations, self._most = request.body, request.operations, request.most_tokens
        del request  # It may wait a long time for an approval.
        yield Wait(partial(self.permit.admit, tuple(operations), self._most))
        self._usage = Usage()
        return body

    def response(self, part: ResponsePart) -> Iterable[ResponsePart | Wait]:
        super().response(part)
        if self._events:
            return self._read_events(self._events, part)
        if self._usage is None:
            return (part,)
        if isinstance(part, ResponseHead):
            return (part if part.is_interim else self._begin_response(part),)
        if isinstance(part, End):
            self._usage.read(bytes(self._copy or b""))
            self._settle(self._usage.tokens)
        elif self._copy is not None:
            has_room = len(self._copy) + len(part) <= self.permit.bodies.limit and self.permit.bodies.take(len(part))
            self._copy = self._copy.__iadd__(part) if has_room else None
        return (part,)

    def abandoned(self, reason: Reason) -> None:
        self._settle(0 if reason in _NEVER_SENT else None)

    def _begin_response(self, head: ResponseHead) -> ResponseHead:
        if head.status >= 300:
            self._settle(0)
        elif media_type(head.headers) == EVENT_STREAM:
            self._events = HeldEvents(self.permit)
            return replace(head, headers=head.headers.without(("content-length",)), length=None)
        else:
            self._copy = bytearray()
        return head

    def _read_events(self, events: HeldEvents, part: ResponsePart) -> Iterator[ResponsePart]:
        """Each event goes on as soon as it is whole, which is when a client could first use it."""
        with refusing_unreadable(self.permit, "response"):
            whole = events.add(part)
        kept = [event for event in whole if not self._read_event(event)]
        yield from [b"".join(kept)] if kept else ()
        if isinstance(part, End):
            self._settle(None)
            yield part

    def _read_event(self, event: bytes) -> bool:
        """Return whether it is the chunk that we asked for and the client did not, and might fail on."""
        if (usage := self._usage) is None:
            return False
        is_only_usage = usage.read(data_of(event))
        if usage.is_final:
            self._settle(usage.tokens)
        return is_only_usage and self._hides_usage

    def _settle(self, used: int | None) -> None:
        """If it is not known what was used, charge the most that could have been, or more if more was reported."""
        if usage := self._usage:
            self._usage = None
            self.permit.settle_tokens(max(self._most, usage.reported) if used is None else used)
