"""Calling the HTTP hooks of a user's other addons under stock mitmproxy, as a filter.

They see a request only once it is allowed, and before its secret is added. Whatever they change is judged again, so
they can narrow what the policy allows and never widen it. With no such addon there is no such filter.
"""

import asyncio
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from mitmproxy import addonmanager, flow, http
from mitmproxy import connection as mitm
from mitmproxy.master import Master
from mitmproxy.proxy.layers import http as hooks
from msgspec.structs import replace

from egressgate.proxy.gate import denials
from egressgate.proxy.gate.connection import Request
from egressgate.proxy.gate.permit import Permit
from egressgate.proxy.http.filters.base import Filter, Holder, Reply, Wait
from egressgate.proxy.http.http1.heads import BadMessage, parse_fields
from egressgate.proxy.http.messages import End, Fields, Headers, RequestHead, RequestPart, ResponseHead, ResponsePart
from egressgate.proxy.policy.decision import Reason
from egressgate.proxy.policy.destination import Malformed
from egressgate.proxy.policy.targets import decode, encode, parse_request_line

_HOOKS = ("requestheaders", "request", "responseheaders", "response", "error")
# With one of these, an addon of mitmproxy's own acts on flows.
_FLOW_OPTIONS = (
    *("anticache", "anticomp", "flow_detail", "hardump", "intercept", "map_local", "modify_headers"),
    *("save_stream_file", "server_replay", "stickyauth", "stickycookie"),
)
_MAX_BODY = 2**25

_error_hooks: set[asyncio.Task[None]] = set()


def scripts_of(master: Master) -> list[object]:
    loader = master.addons.get("scriptloader")
    return list(addonmanager.traverse(loader.addons)) if loader else []


def has_http_hooks(master: Master) -> bool:
    if not master.addons.get("scriptloader"):
        return False
    is_used = any(getattr(master.options, name, None) for name in _FLOW_OPTIONS) or master.addons.get("view")
    return bool(is_used) or any(hasattr(script, hook) for script in scripts_of(master) for hook in _HOOKS)


class OtherAddons(Filter):
    """Bodies stream, unless an addon turns `stream` off. The `request` and `response` hooks come at their ends."""

    def __init__(
        self,
        master: Master,
        client: mitm.Client,
        permit: Permit,
        request: Request,
        recheck: Callable[[RequestHead], None],
    ) -> None:
        self._master, self._permit, self._recheck = master, permit, recheck
        self._place = (str(permit.destination.host), permit.destination.port, "https" if request.secure else "http")
        self._flow = http.HTTPFlow(client, mitm.Server(address=self._place[:2]), live=True)
        too_large = partial(
            permit.refuse, Reason.INTERNAL_ERROR, "Another addon wants a body whole that is over 32 MiB."
        )
        self._request_body, self._response_body = Holder(_MAX_BODY, too_large), Holder(_MAX_BODY, too_large)
        self._held_request: RequestHead | None = None
        self._held_response: ResponseHead | None = None
        self._has_begun = False

    def request(self, part: RequestPart) -> Iterator[RequestPart | Wait]:
        if isinstance(part, RequestHead):
            self._flow.request, self._has_begun = self._as_request(part), True
            yield from self._call(hooks.HttpRequestHeadersHook)
            if part.has_body and self._flow.request.stream and not self._flow.response:
                yield self._from_request(part, None)
            else:
                self._held_request = part
        elif isinstance(part, bytes):
            yield from self._pass_on(part, self._flow.request, self._request_body if self._held_request else None)
        elif head := self._held_request:
            self._held_request, self._flow.request.raw_content = None, self._request_body.take()
            yield from self._call(hooks.HttpRequestHook)
            if self._flow.response:
                yield from self._answer()
            yield self._from_request(head, body := self._flow.request.raw_content or b"")
            yield from (body, part)
        else:
            yield from self._pass_on(b"", self._flow.request, None)
            yield from self._call(hooks.HttpRequestHook)
            yield part

    def response(self, part: ResponsePart) -> Iterator[ResponsePart | Wait]:
        if isinstance(part, ResponseHead):
            if part.is_interim:
                yield part
                return
            self._flow.response = _as_response(part)
            yield from self._call(hooks.HttpResponseHeadersHook)
            if part.status == 101:
                yield from self._call(hooks.HttpResponseHook)
                yield part
            elif part.has_body and self._flow.response.stream:
                yield self._from_response(part, None)
            else:
                self._held_response = part
            return
        assert self._flow.response
        if isinstance(part, bytes):
            yield from self._pass_on(part, self._flow.response, self._response_body if self._held_response else None)
        elif head := self._held_response:
            self._flow.response.raw_content = self._response_body.take()
            yield from self._call(hooks.HttpResponseHook)
            yield self._from_response(head, body := self._flow.response.raw_content or b"")
            yield from (body, part)
        else:
            if self._flow.response.status_code != 101:
                yield from self._pass_on(b"", self._flow.response, None)
                yield from self._call(hooks.HttpResponseHook)
            yield part
        self._flow.live = not isinstance(part, End)

    def abandoned(self, reason: Reason) -> None:
        if self._has_begun and self._flow.live:
            self._flow.live, self._flow.error = False, flow.Error(reason)
            _error_hooks.add(
                task := asyncio.create_task(self._master.addons.handle_lifecycle(hooks.HttpErrorHook(self._flow)))
            )
            task.add_done_callback(_error_hooks.discard)

    def _call(self, hook: Callable[[http.HTTPFlow], Any]) -> Iterator[Wait]:
        async def call() -> None:
            await self._master.addons.handle_lifecycle(hook(self._flow))
            await self._flow.wait_for_resume()

        yield Wait(call)
        if self._flow.error:
            raise self._permit.refuse(Reason.RESET, "Another addon ended the request.")

    def _pass_on(self, data: bytes, message: http.Message, holder: Holder | None) -> Iterator[bytes]:
        """A `stream` that is a function changes each piece, and gets an empty one at the end."""
        if holder:
            holder.add(data)
        elif callable(message.stream):
            changed = message.stream(data)
            yield from [changed] if isinstance(changed, bytes) else changed
        elif data:
            yield data

    def _answer(self) -> Iterator[Wait]:
        yield from self._call(hooks.HttpResponseHeadersHook)
        yield from self._call(hooks.HttpResponseHook)
        assert self._flow.response
        self._flow.live, body = False, self._flow.response.raw_content or b""
        raise Reply(self._from_response(ResponseHead(200, Headers(), 0), body), body)

    def _as_request(self, head: RequestHead) -> http.Request:
        host, port, scheme = self._place
        method, authority, path, version = map(encode, (head.method, head.authority, head.target, head.version))
        headers = _as_headers(head.headers)
        request = http.Request(
            host, port, method, encode(scheme), authority, path, version, headers, None, None, time.time(), None
        )
        request.headers.pop("Proxy-Authorization", None)
        request.stream = True
        return request

    def _from_request(self, head: RequestHead, body: bytes | None) -> RequestHead:
        """Return the head as the addons have left it, if the gate allows that. With `body`, the body was held."""
        request = self._flow.request
        try:
            line = parse_request_line(b"%s %s HTTP/1.1" % (request.data.method, request.data.path))
            headers = Headers(_fields_of(request))
        except (Malformed, BadMessage):
            raise self._permit.refuse(*denials.WIDENED) from None
        is_same_place = (request.host, request.port, request.scheme) == self._place and not self._flow.server_conn.via
        if (
            not is_same_place
            or line.method.upper() == "CONNECT"
            or not (line.target.startswith("/") or line.target == head.target)
        ):
            raise self._permit.refuse(*denials.WIDENED)
        head = replace(
            head, method=line.method, target=line.target, headers=headers, authority=decode(request.data.authority)
        )
        if body is not None:
            head.has_body = head.has_body or bool(body)
            head.length = None if head.length is None else len(body)
        elif callable(request.stream):
            head.length = None
        self._recheck(head)
        return head

    def _from_response(self, head: ResponseHead, body: bytes | None) -> ResponseHead:
        response = self._flow.response
        assert response
        head = replace(head, status=response.status_code, reason=response.reason, headers=Headers(_fields_of(response)))
        if body is not None and (head.has_body or body):
            head.has_body, head.until_close, head.length = True, False, None if head.length is None else len(body)
        elif callable(response.stream):
            head.length = None
        return head


def _as_response(head: ResponseHead) -> http.Response:
    version, reason = encode(head.version), head.reason.encode("latin-1")
    response = http.Response(version, head.status, reason, _as_headers(head.headers), None, None, time.time(), None)
    response.stream = True
    return response


def _as_headers(headers: Headers) -> http.Headers:
    return http.Headers((name.encode("latin-1"), value.encode("latin-1")) for name, value in headers.fields)


def _fields_of(message: http.Message) -> Fields:
    """An addon's headers are parsed as a client's are, so that none can hold another."""
    fields = parse_fields(bytes(message.headers) + b"\r\n")
    if len(fields) != len(message.headers.fields):
        raise BadMessage("a header has a line break in it")
    return fields
