"""The `graphql` rule. Every request that the rule lets in is read as GraphQL."""

from collections.abc import Callable, Generator, Iterable, Iterator
from functools import partial

from msgspec.structs import replace

from egressgate.proxy.content import graphql
from egressgate.proxy.content.errors import Unreadable
from egressgate.proxy.content.graphql import GraphqlRequest, NoText
from egressgate.proxy.content.routes import loose_paths
from egressgate.proxy.http import dialects
from egressgate.proxy.http.dialects import Wording
from egressgate.proxy.http.filters.base import Wait
from egressgate.proxy.http.filters.bodies import HeldBody, refusing_unreadable
from egressgate.proxy.http.filters.content import ContentFilter
from egressgate.proxy.http.messages import RequestHead, RequestPart, ResponseHead, ResponsePart
from egressgate.proxy.policy.content_rules import GraphqlRule
from egressgate.proxy.policy.decision import Decision, Reason
from egressgate.proxy.policy.operations import Operation
from egressgate.proxy.policy.targets import encode

_SEND_THE_TEXT = {
    "errors": [{"message": "PersistedQueryNotFound", "extensions": {"code": "PERSISTED_QUERY_NOT_FOUND"}}]
}


class GraphqlFilter(ContentFilter):
    quick_size = 2**10
    _batch: int | None = None
    _lacks_text = False
    _creating: GraphqlRequest | None = None
    """The request, if its answer gives ids that are to count as the agent's own."""
    _answer: tuple[ResponseHead, HeldBody] | None = None

    def begin(self, head: RequestHead) -> Iterator[RequestPart | Wait]:
        loose_paths(self.http)
        if head.method == "POST":
            self.hold()
        elif head.method == "GET" and not head.has_body:
            yield from self._judge(encode(head.target), lambda _: graphql.read_get(self._query_string))
            yield head
        else:
            raise Unreadable("GraphQL is a POST, or a GET with no body")

    def judge(self, body: bytes) -> Generator[Wait, None, bytes]:
        yield from self._judge(body, partial(graphql.read_post, self._query_string))
        return body

    def response(self, part: ResponsePart) -> Iterable[ResponsePart | Wait]:
        super().response(part)
        return self._note_ids(self._creating, part) if self._creating else (part,)

    def wording(self, decision: Decision) -> Wording | None:
        if self._lacks_text:
            return Wording.as_json(_SEND_THE_TEXT, 200)
        if decision.reason is not Reason.CONTENT_NOT_ALLOWED:
            return None
        errors = dialects.graphql_errors(decision)  # Many clients look for these only in a 200.
        return Wording.as_json([errors] * self._batch if self._batch else errors, 200)

    @property
    def _query_string(self) -> str:
        return self.head.target.partition("?")[2]

    def _judge(self, data: bytes, reader: Callable[[bytes], GraphqlRequest]) -> Iterator[Wait]:
        matched = self.permit.decision.matched
        rule = matched and matched.content
        assert isinstance(rule, GraphqlRule)

        def read(data: bytes) -> tuple[GraphqlRequest, list[Operation], dict[Operation, set[str]]]:
            request = reader(data)
            return request, request.denied_fields(rule), request.subjects(rule)

        try:
            request, denied, subjects = yield from self.read(data, read)
        except NoText:
            self._lacks_text = True
            raise
        self._batch = request.batch
        if rule.own and request.creations:
            self._creating = request
            self.head = replace(self.head, headers=self.head.headers.replacing("Accept-Encoding", "identity"))
        yield Wait(partial(self._admit, request, denied, subjects))

    async def _admit(
        self, request: GraphqlRequest, denied: list[Operation], subjects: dict[Operation, set[str]]
    ) -> None:
        own = [operation for operation, ids in subjects.items() if not await self.permit.foreign_ids(ids)]
        await self.permit.admit((*denied, *request.operations_with(own)))

    def _note_ids(self, request: GraphqlRequest, part: ResponsePart) -> Iterator[ResponsePart | Wait]:
        """Hold the answer until its ids are saved, since the client's next request may name them."""
        with refusing_unreadable(self.permit, "response"):
            if isinstance(part, ResponseHead) and part.status == 200:
                self._answer = part, HeldBody(self.permit, part, decodes=False)
            elif not self._answer:
                yield part
            elif isinstance(part, bytes):
                yield from self._answer[1].add(part)
            else:
                head, body = self._answer[0], self._answer[1].take()
                ids = yield from self.read(body, request.created_ids)
                yield Wait(partial(self.permit.remember_ids, ids))
                yield from (head, body, part) if body else (head, part)
