"""The `git` and `mcp` rules. A request is held until its operations have been judged."""

import io
from functools import partial
from sys import getsizeof

import msgspec

from egressgate.proxy.content import git, mcp, strict_json
from egressgate.proxy.content.errors import Unreadable
from egressgate.proxy.content.git import GitService, PushReader, readings_of
from egressgate.proxy.content.mcp import McpRequest
from egressgate.proxy.content.streams import data_of, with_data
from egressgate.proxy.http import refusals
from egressgate.proxy.http.filters import base
from egressgate.proxy.http.filters.base import QUICK_SIZE, ContentFilter, check_size, read_whole
from egressgate.proxy.http.messages import Body, Request, Response, body_of
from egressgate.proxy.http.refusals import Wording
from egressgate.proxy.policy.decision import Decision, Refused
from egressgate.proxy.policy.operations import Operation, OperationKind, summarise


class GitFilter(ContentFilter):
    _push: PushReader | None = None

    async def judge(self, request: Request) -> None:
        authorize = self.authorize
        if (route := git.route_of(request.for_rules())) is None:  # Only the rule's own `requests` can have let this in.
            await authorize()
        elif route.service is GitService.PUSH:
            await self._judge_push(request, route.repository)
        elif route.service is GitService.LFS_BATCH:
            body = await self.read_json(request)
            await authorize([await self.parse(body, partial(git.read_lfs_batch, route.repository))])
            self.pass_on(request, body)
        elif route.service is GitService.LFS_UPLOAD:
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

        report = git.rejection(push, reason, refusals.message(decision))
        return Wording("application/x-git-receive-pack-result", report, 200)


class McpFilter(ContentFilter):
    _call: McpRequest | None = None
    """It is kept, and counted, since a refusal repeats its ids."""

    async def judge(self, request: Request) -> None:
        readings_of(self.permit.http)
        base.accept_only_known_codings(request)
        if request.method == "POST":
            body, get = await self.read_json(request), request.headers.get
            self._call = await self.parse(
                body, partial(mcp.read, method_header=get("mcp-method"), name_header=get("mcp-name"))
            )
            ids = sum([getsizeof(each.id) for each in self._call.messages])
            await self.authorize(self._call.operations, also_kept=ids)
            self.pass_on(request, body)
        elif request.method in ("GET", "DELETE") and not request.has_body:
            await self.authorize()
        else:
            raise Unreadable("MCP is a POST, or a GET or a DELETE with no body")

    def wording(self, decision: Decision) -> Wording | None:
        answer = self._call and mcp.refusal(self._call, refusals.message(decision), decision.to_dict())
        return Wording.as_json(answer, 200) if answer else None

    async def response(self, response: Response) -> None:
        if response.is_interim:
            return
        account, call = self.permit.account, self._call
        # A GET may resume the stream of an earlier request, whatever that was.
        if (call is None or call.asks_for_a_list) and 200 <= response.status < 300 and response.has_body:
            base.decompress(account, response)
            if base.media_type(response.headers) == base.EVENT_STREAM:
                response.set_body(self._filtered_events(response.body), None)
            elif call:
                read = await base.read_whole(account, response)
                body = await self._filtered(read) or read
                await account.adjust(len(read), len(body))
                response.set_body(base.sent(account, body), len(body))

    async def _filtered_events(self, body: Body) -> Body:
        async for events in base.events_of(self.permit.account, body):
            if mcp.may_hold_a_list(b"".join(events)):
                events[:] = [await self._filtered_event(each) for each in events]
            for piece in base.cut(b"".join(events)):
                yield piece

    async def _filtered_event(self, event: bytes) -> bytes:
        data = await self._filtered(data_of(event))
        return event if data is None else with_data(event, data)

    async def _filtered(self, data: bytes) -> bytes | None:
        """Return a message with its lists filtered, or None if it has none."""
        if not mcp.may_hold_a_list(data):
            return None
        account, is_quick, has_list = self.permit.account, len(data) <= self.quick_size, False
        await account.take(weight := strict_json.weight(data))
        value = await account.run(partial(strict_json.load, data), is_quick=is_quick)
        for _ in mcp.filter_lists(value, self.permit.would_allow):
            has_list = True
            await account.pace()
        filtered = msgspec.json.encode(value) if has_list else None
        account.give_back(weight)
        return filtered
