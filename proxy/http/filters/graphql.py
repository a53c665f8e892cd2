"""The `graphql` rule. A request is held until its operations are allowed."""

from collections.abc import Callable
from functools import partial

from msgspec.structs import replace

from egressgate.proxy.content import graphql
from egressgate.proxy.content.errors import Unreadable
from egressgate.proxy.content.git import readings_of
from egressgate.proxy.content.graphql import GraphqlRequest, NoText
from egressgate.proxy.gate.request_permit import RequestPermit
from egressgate.proxy.http import refusals
from egressgate.proxy.http.filters.base import ContentFilter, read_whole, sent
from egressgate.proxy.http.messages import Request, Response
from egressgate.proxy.http.refusals import Wording
from egressgate.proxy.policy.content_rules import GraphqlRule
from egressgate.proxy.policy.decision import Decision, Reason
from egressgate.proxy.policy.destination import encode
from egressgate.proxy.policy.operations import Operation

_SEND_THE_TEXT = {
    "errors": [{"message": "PersistedQueryNotFound", "extensions": {"code": "PERSISTED_QUERY_NOT_FOUND"}}]
}


class GraphqlFilter(ContentFilter):
    quick_size = 2**10

    def __init__(self, permit: RequestPermit, rule: GraphqlRule) -> None:
        super().__init__(permit)
        self._rule, self._lacks_text = rule, False
        self._batch: int | None = None
        self._creating: GraphqlRequest | None = None
        """The request, if its answer gives ids that are to count as the agent's own."""

    async def judge(self, request: Request) -> None:
        readings_of(self.permit.http)
        query_string = request.target.partition("?")[2]
        if request.method == "POST":
            body = await self.read_json(request)
            await self._authorize(body, partial(graphql.read_post, query_string))
            self.pass_on(request, body)
        elif request.method == "GET" and not request.has_body:
            await self._authorize(encode(request.target), lambda _: graphql.read_get(query_string))
        else:
            raise Unreadable("GraphQL is a POST, or a GET with no body")
        if self._creating:
            request.headers = request.headers.replacing("Accept-Encoding", "identity")

    async def _authorize(self, data: bytes, reader: Callable[[bytes], GraphqlRequest]) -> None:
        def read(data: bytes) -> tuple[GraphqlRequest, list[Operation], dict[Operation, set[str]]]:
            request = reader(data)
            kept = replace(request, fields=frozenset(), mutations=[])  # It may wait a long time for an approval.
            return kept, request.denied_fields(self._rule), request.subjects(self._rule)

        try:
            request, denied, subjects = await self.parse(data, read)
        except NoText:
            self._lacks_text = True
            raise
        self._batch, self._creating = request.batch, request if self._rule.own and request.creations else None
        own = [operation for operation, ids in subjects.items() if not await self.permit.foreign_ids(ids)]
        del subjects
        await self.authorize((*denied, *request.operations_with(own)))

    async def response(self, response: Response) -> None:
        """Hold the answer until its ids are saved, since the client's next request may name them."""
        if self._creating and response.status == 200:
            body = await read_whole(self.permit.account, response, decodes=False)
            await self.permit.remember_ids(await self.parse(body, self._creating.created_ids))
            response.body = sent(self.permit.account, body)

    def wording(self, decision: Decision) -> Wording | None:
        if self._lacks_text:
            return Wording.as_json(_SEND_THE_TEXT, 200)
        if decision.reason is not Reason.CONTENT_NOT_ALLOWED:
            return None
        errors = refusals.graphql_errors(decision)  # Many clients look for these only in a 200.
        return Wording.as_json([errors] * self._batch if self._batch else errors, 200)
