"""The base of the filters for content rules, which hold a request back until the gate has judged its operations."""

from collections.abc import Callable, Sequence
from functools import partial
from sys import getsizeof
from typing import ClassVar

from egressgate.proxy.content.errors import Unreadable
from egressgate.proxy.http.filters.base import Filter
from egressgate.proxy.http.filters.bodies import QUICK_SIZE, read_whole, sent
from egressgate.proxy.http.messages import Request
from egressgate.proxy.policy.content_decision import Sifted
from egressgate.proxy.policy.operations import Operation

_JSON_TYPES = frozenset(("application/json", "application/vnd.git-lfs+json"))
_UTF_8 = frozenset(("charset=utf-8", 'charset="utf-8"', "charset=utf8", ""))
_ABOUT_THE_CLIENTS_BYTES = ("content-encoding", "content-md5", "content-digest", "repr-digest", "x-amz-content-sha256")
"""These are wrong once a body is decoded or changed. Without the last, a signature covers the bytes that are sent."""
_PARSED = 2
"""What a reader's result is taken to weigh until it has been measured, as a multiple of its text."""
_FEW = 16
"""So many operations are judged in one go."""
_OBJECT = 64


class ContentFilter(Filter):
    quick_size: ClassVar[int] = QUICK_SIZE
    _kept = 0

    async def request(self, request: Request) -> None:
        if request.is_websocket:
            raise Unreadable("it opens a WebSocket, whose messages cannot be judged")
        await self.judge(request)

    async def judge(self, request: Request) -> None:
        """Read as much as it takes to find the request's operations, and `authorize` them."""
        raise NotImplementedError

    async def read_json(self, request: Request) -> bytes:
        """Return the body. An origin reads a body by its declared type, so that must be JSON."""
        media, *parameters = (request.headers.get("content-type") or "").lower().replace(" ", "").split(";")
        if media not in _JSON_TYPES or not _UTF_8.issuperset(parameters):
            raise Unreadable("its Content-Type is not application/json, in UTF-8")
        return await read_whole(self.permit.account, request)

    async def parse[T](self, data: bytes, reader: Callable[[bytes], T]) -> T:
        """Return what a reader makes of some text. That is counted until `authorize`, which counts what is kept."""
        account = self.permit.account
        self._kept = await account.adjust(self._kept, self._kept + _PARSED * len(data))
        return await account.run(partial(reader, data), is_quick=len(data) <= self.quick_size)

    async def authorize(self, operations: Sequence[Operation] = (), *, tokens: int = 0, also_kept: int = 0) -> None:
        """Take the decision, or raise `Refused`. The permit keeps the operations until the request ends."""
        permit, kept = self.permit, also_kept
        if len(operations) > _FEW and (rule := permit.decision.matched):
            operations = Sifted(operations)
            for some in operations.sift(rule):
                kept += _weight(some)
                await permit.account.pace()
        else:
            operations = tuple(operations)
            kept += _weight(operations)
        self._kept = await permit.account.adjust(self._kept, kept)
        await permit.authorize_operations(operations, tokens)

    def pass_on(self, request: Request, body: bytes, *, is_changed: bool = False) -> None:
        """Let the origin have just what was read."""
        if is_changed or "content-encoding" in request.headers:
            request.headers = request.headers.without(_ABOUT_THE_CLIENTS_BYTES)
        request.set_body(sent(self.permit.account, body), len(body))


def _weight(operations: Sequence[Operation]) -> int:
    return sum([_OBJECT + getsizeof(each.name + each.path) + len(each.arguments or "") for each in operations])
