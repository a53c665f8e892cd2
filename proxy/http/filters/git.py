"""The `git` rule. A push is held until its commands have been judged, and then its pack streams."""

import io
from functools import partial

from egressgate.proxy.content import git
from egressgate.proxy.content.git import PushReader, Service
from egressgate.proxy.http import dialects
from egressgate.proxy.http.dialects import Wording
from egressgate.proxy.http.filters.bodies import QUICK_SIZE, check_size, read_whole
from egressgate.proxy.http.filters.content import ContentFilter
from egressgate.proxy.http.messages import Request, body_of
from egressgate.proxy.policy.decision import Decision
from egressgate.proxy.policy.operations import Operation, OperationKind, summarise
from egressgate.proxy.policy.refused import Refused


class GitFilter(ContentFilter):
    _push: PushReader | None = None

    async def judge(self, request: Request) -> None:
        authorize = self.authorize
        if (route := git.route_of(request.for_rules())) is None:  # Only the rule's own `requests` can have let this in.
            await authorize()
        elif route.service is Service.PUSH:
            await self._judge_push(request, route.repository)
        elif route.service is Service.LFS_BATCH:
            body = await self.read_json(request)
            await authorize([await self.parse(body, partial(git.read_lfs_batch, route.repository))])
            self.pass_on(request, body)
        elif route.service is Service.LFS_UPLOAD:
            await authorize([git.lfs_upload(route.repository)])
        else:
            await authorize([Operation(OperationKind.FETCH, route.repository)])

    async def _judge_push(self, request: Request, repository: str) -> None:
        account = self.permit.account
        if "content-encoding" in request.headers:  # JGit compresses a push that fits its buffer.
            self.pass_on(request, await read_whole(account, request))
        push = self._push = PushReader(repository)
        commands = await self._read_commands(request, push)
        try:
            await self.authorize(push.operations or [Operation(OperationKind.FETCH, repository)])
        except Refused:
            async for _ in request.body:  # Git reads no answer until it has sent its pack, so that is thrown away.
                pass
            await account.pace()
            raise
        request.body = body_of(commands, request.body)

    async def _read_commands(self, request: Request, push: PushReader) -> bytes:
        """Return what had to be read for them. It is counted, and as much again for the operations so far."""
        account, read = self.permit.account, io.BytesIO()
        async for data in request.body:
            await account.take(2 * len(data))
            self._kept += len(data)
            read.write(data)
            for start in range(0, len(data), QUICK_SIZE):
                await account.pace()
                push.feed(data[start : start + QUICK_SIZE])
                if push.is_done:
                    return read.getvalue()
            check_size(account, read.tell())
        push.finish()
        return read.getvalue()

    def wording(self, decision: Decision) -> Wording | None:
        push = self._push
        if not (push and push.is_done and push.capabilities & {"report-status", "report-status-v2"}):
            return None

        own, other = (f"egressgate refused {what}: {decision.reason}" for what in ("it", "the whole push"))
        # The decision names its cause escaped and cut short. How that begins rules out most of the refs quickly.
        start = (decision.operation or ":?").partition(":")[2].partition("\\")[0].removesuffix("...")

        def reason(operation: Operation) -> str:
            is_the_cause = operation.name.startswith(start) and decision.operation == summarise([operation])
            return own if is_the_cause or len(push.operations) == 1 else other

        report = git.rejection(push, reason, dialects.message(decision))
        return Wording("application/x-git-receive-pack-result", report, 200)
