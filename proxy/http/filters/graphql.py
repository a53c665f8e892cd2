"""The `graphql` rule. Every request that the rule lets in is read as GraphQL."""

from collections.abc import Callable, Generator, Iterator
from functools import partial

from egressgate.proxy.content import graphql
from egressgate.proxy.content.errors import Unreadable
from egressgate.proxy.content.graphql import GraphqlRequest, NoText
from egressgate.proxy.content.routes import loose_paths
from egressgate.proxy.http import dialects
from egressgate.proxy.http.dialects import Wording
from egressgate.proxy.http.filters.base import Wait
from egressgate.proxy.http.filters.content import ContentFilter
from egressgate.proxy.http.messages import RequestHead, RequestPart
from egressgate.proxy.policy.decision import Decision, Reason
from egressgate.proxy.policy.targets import encode

_SEND_THE_TEXT = {
    "errors": [{"message": "PersistedQueryNotFound", "extensions": {"code": "PERSISTED_QUERY_NOT_FOUND"}}]
}


class GraphqlFilter(ContentFilter):
    quick_size = 2**10
    _batch: int | None = None
    _lacks_text = False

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
        try:
            operations, self._batch = yield from self.read(data, reader)
        except NoText:
            self._lacks_text = True
            raise
        yield self.admitted(operations)
