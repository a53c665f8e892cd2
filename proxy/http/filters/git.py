"""The `git` rule. A push is held until its commands have been judged, and then its pack streams."""

from collections.abc import Generator, Iterable, Iterator
from functools import partial

from egressgate.proxy.content import git
from egressgate.proxy.content.git import PushReader, Service
from egressgate.proxy.http import dialects
from egressgate.proxy.http.dialects import Wording
from egressgate.proxy.http.filters.base import Wait
from egressgate.proxy.http.filters.bodies import HeldBody, check_size, reserve
from egressgate.proxy.http.filters.content import ContentFilter
from egressgate.proxy.http.filters.permit import RequestPermit
from egressgate.proxy.http.messages import End, RequestHead, RequestPart
from egressgate.proxy.policy.decision import Decision
from egressgate.proxy.policy.operations import Operation, OperationKind, summarise
from egressgate.proxy.policy.refused import Refused


class GitFilter(ContentFilter):
    def __init__(self, permit: RequestPermit) -> None:
        super().__init__(permit)
        self._push: PushReader | None = None
        self._commands = bytearray()
        self._refused: Refused | None = None

    def begin(self, head: RequestHead) -> Iterable[RequestPart | Wait]:
        if (route := git.route_of(self.http)) is None:  # Only the rule's own `requests` can have let this in.
            return self.admitted(), head
        self._repository = route.repository
        if route.service is Service.LFS_BATCH:
            return self.hold()
        if route.service is Service.PUSH:
            self._push = PushReader(route.repository)
            if "content-encoding" in head.headers:  # JGit compresses a push that fits its buffer.
                self._body = HeldBody(self.permit, head)
            return ()
        is_upload = route.service is Service.LFS_UPLOAD
        operation = git.lfs_upload(route.repository) if is_upload else Operation(OperationKind.FETCH, route.repository)
        return self.admitted([operation]), head

    def judge(self, body: bytes) -> Generator[Wait, None, bytes]:
        if push := self._push:
            yield from self.read(body, push.feed)
            push.finish()
            yield self.admitted(self._operations(push))
        else:
            yield self.admitted([(yield from self.read(body, partial(git.read_lfs_batch, self._repository)))])
        return body

    def stream(self, part: RequestPart) -> Iterator[RequestPart | Wait]:
        if (push := self._push) and not push.is_done:
            if isinstance(part, bytes):
                push.feed(part)
                reserve(self.permit, len(part))
                self._commands += part
                check_size(self.permit, 0 if push.is_done else len(self._commands))
            else:
                push.finish()
            if not push.is_done:
                return
            yield Wait(partial(self._admit, push))
            if not self._refused:
                yield from (self.head, bytes(self._commands))
            self._commands.clear()
            if isinstance(part, bytes):
                return
        if not self._refused:
            yield part
        elif isinstance(part, End):  # Git reads no answer until it has sent its pack, so that is thrown away first.
            raise self._refused

    def wording(self, decision: Decision) -> Wording | None:
        push = self._push
        if not (push and push.is_done and push.capabilities & {"report-status", "report-status-v2"}):
            return None

        def reason(operation: Operation) -> str:
            is_the_cause = decision.operation == summarise([operation]) or len(push.operations) == 1
            return f"egressgate refused {'it' if is_the_cause else 'the whole push'}: {decision.reason}"

        report = git.rejection(push, reason, dialects.message(decision))
        return Wording("application/x-git-receive-pack-result", report, 200)

    def _operations(self, push: PushReader) -> tuple[Operation, ...]:
        return tuple(push.operations) or (Operation(OperationKind.FETCH, self._repository),)

    async def _admit(self, push: PushReader) -> None:
        try:
            await self.permit.admit(self._operations(push))
        except Refused as refused:
            self._refused = refused
