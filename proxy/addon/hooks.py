"""Calling the hooks of a user's other addons under stock mitmproxy.

They see a request only once it is allowed, and before its secret is added. Whatever they change is judged again, so
they can narrow what the policy allows and never widen it. With no addon that has an HTTP hook, no flow is made.
"""

import asyncio
import socket
import ssl
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

from cryptography import x509
from mitmproxy import addonmanager, certs, flow, http
from mitmproxy import connection as mitm
from mitmproxy.master import Master
from mitmproxy.proxy.context import Context
from mitmproxy.proxy.layers import http as hooks
from mitmproxy.proxy.layers import tls as tls_hooks
from mitmproxy.tls import ClientHelloData, TlsData

from egressgate.proxy.gate import denials
from egressgate.proxy.gate.connection import Connection
from egressgate.proxy.gate.denials import Denial
from egressgate.proxy.gate.permit import Attempt
from egressgate.proxy.gate.request_permit import RequestPermit
from egressgate.proxy.http.addons import Addons
from egressgate.proxy.http.filters.base import Filter
from egressgate.proxy.http.http1.messages import BadMessage, parse_fields
from egressgate.proxy.http.messages import Body, Fields, Headers, Reply, Request, Response, body_of
from egressgate.proxy.policy.decision import Reason
from egressgate.proxy.policy.destination import Destination, Malformed, decode, encode, parse_request_line

_TLS_HOOKS = (
    *("tls_clienthello", "tls_established_client", "tls_established_server"),
    *("tls_failed_client", "tls_failed_server"),
)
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


class OtherAddons(Addons):
    """The TLS hooks only observe: nothing that they change is used."""

    def __init__(self, master: Master, connection: Connection, sock: socket.socket) -> None:
        self._master, self._has_http_hooks = master, has_http_hooks(master)
        self._has_tls_hooks = any(hasattr(script, hook) for script in scripts_of(master) for hook in _TLS_HOOKS)
        client = mitm.Client(
            id=connection.id,
            peername=(connection.client, 0),
            sockname=sock.getsockname(),
            timestamp_start=time.time(),
            state=mitm.ConnectionState.OPEN,
        )
        self._context = Context(client, master.options)

    async def client_hello(self, destination: Destination, records: bytes) -> None:
        context = self._context
        context.client.sni, context.client.tls = str(destination.host), True
        context.server.address = (str(destination.host), destination.port)
        with suppress(ValueError):
            if self._has_tls_hooks and (hello := tls_hooks.parse_client_hello(records)):
                context.client.alpn_offers = hello.alpn_protocols
                await self._master.addons.handle_lifecycle(
                    tls_hooks.TlsClienthelloHook(ClientHelloData(context, hello))
                )

    async def client_handshake(self, outcome: ssl.SSLObject | ssl.SSLError) -> None:
        hook = (
            tls_hooks.TlsFailedClientHook if isinstance(outcome, ssl.SSLError) else tls_hooks.TlsEstablishedClientHook
        )
        await self._tell_of(self._context.client, self._context, outcome, hook)

    async def origin_handshake(self, permit: RequestPermit, outcome: ssl.SSLObject | ssl.SSLError) -> None:
        context, host, port = self._context.fork(), str(permit.destination.host), permit.destination.port
        context.server = mitm.Server(address=(host, port), sni=host, peername=(permit.route.address or "", port))
        hook = (
            tls_hooks.TlsFailedServerHook if isinstance(outcome, ssl.SSLError) else tls_hooks.TlsEstablishedServerHook
        )
        await self._tell_of(context.server, context, outcome, hook)

    def filter_for(self, permit: RequestPermit, describe: Callable[[Request], Attempt]) -> Filter | None:
        return _Flow(self._master, self._context.client, permit, describe) if self._has_http_hooks else None

    async def _tell_of(
        self, peer: mitm.Connection, context: Context, outcome: ssl.SSLObject | ssl.SSLError, hook: Callable[..., Any]
    ) -> None:
        if isinstance(outcome, ssl.SSLError):
            peer.error = str(outcome)
        else:
            peer.tls, peer.timestamp_tls_setup = True, time.time()
            peer.tls_version, peer.cipher = outcome.version(), (outcome.cipher() or (None,))[0]  # type: ignore[assignment]
            peer.alpn = (outcome.selected_alpn_protocol() or "").encode()
            if self._has_tls_hooks and (certificate := outcome.getpeercert(binary_form=True)):
                peer.certificate_list = [certs.Cert(x509.load_der_x509_certificate(certificate))]
        if self._has_tls_hooks:
            await self._master.addons.handle_lifecycle(hook(TlsData(peer, context)))


class _Flow(Filter):
    """Bodies stream, unless an addon turns `stream` off. The `request` and `response` hooks come at their ends."""

    def __init__(
        self, master: Master, client: mitm.Client, permit: RequestPermit, describe: Callable[[Request], Attempt]
    ) -> None:
        self._master, self.permit, self._describe = master, permit, describe
        scheme = "https" if permit.attempt.secure else "http"
        self._place = (str(permit.destination.host), permit.destination.port, scheme)
        self._flow = http.HTTPFlow(client, mitm.Server(address=self._place[:2]), live=True)

    async def request(self, request: Request) -> None:
        flow = self._flow
        flow.request = self._as_request(request)
        await self._call(hooks.HttpRequestHeadersHook)
        if request.has_body and flow.request.stream and not flow.response:
            request.body = self._streamed(request.body, flow.request, hooks.HttpRequestHook)
            self._update_request(request, None)
            return
        flow.request.raw_content = await self._hold(request.body)
        await self._call(hooks.HttpRequestHook)
        if flow.response:
            await self._answer(flow.response)
        self._update_request(request, flow.request.raw_content or b"")

    async def response(self, response: Response) -> None:
        if response.is_interim:
            return
        flow = self._flow
        flow.response = _as_response(response)
        await self._call(hooks.HttpResponseHeadersHook)
        if response.status == 101:
            await self._call(hooks.HttpResponseHook)
        elif response.has_body and flow.response.stream:
            response.body = self._streamed(response.body, flow.response, hooks.HttpResponseHook)
            self._update_response(response, None)
        else:
            flow.response.raw_content = await self._hold(response.body)
            await self._call(hooks.HttpResponseHook)
            self._update_response(response, flow.response.raw_content or b"")

    def abandoned(self, reason: Reason) -> None:
        if self._flow.live and hasattr(self._flow, "request"):
            self._flow.live, self._flow.error = False, flow.Error(reason)
            task = asyncio.create_task(self._master.addons.handle_lifecycle(hooks.HttpErrorHook(self._flow)))
            _error_hooks.add(task)
            task.add_done_callback(_error_hooks.discard)

    async def _call(self, hook: Callable[[http.HTTPFlow], Any]) -> None:
        await self._master.addons.handle_lifecycle(hook(self._flow))
        await self._flow.wait_for_resume()
        if self._flow.error:
            raise self.permit.refuse(Denial(Reason.RESET, "Another addon ended the request."))
        if hook is hooks.HttpResponseHook:
            self._flow.live = False

    async def _hold(self, body: Body) -> bytes:
        data = bytearray()
        async for piece in body:
            if len(data) + len(piece) > _MAX_BODY:
                detail = "Another addon wants a body whole that is over 32 MiB."
                raise self.permit.refuse(Denial(Reason.INTERNAL_ERROR, detail))
            await self.permit.account.take(len(piece))
            data += piece
        return bytes(data)

    async def _streamed(self, body: Body, message: http.Message, hook: Callable[[http.HTTPFlow], Any]) -> Body:
        """A `stream` that is a function changes each piece, and gets an empty one at the end."""
        async for data in body:
            for piece in _changed(message, data) if data else (data,):
                yield piece
        for piece in _changed(message, b""):
            yield piece
        await self._call(hook)

    async def _answer(self, answer: http.Response) -> None:
        await self._call(hooks.HttpResponseHeadersHook)
        await self._call(hooks.HttpResponseHook)
        response, body = Response(200, Headers(), 0), (self._flow.response or answer).raw_content or b""
        self._update_response(response, body)
        raise Reply(response, body)

    def _as_request(self, head: Request) -> http.Request:
        host, port, scheme = self._place
        method, authority, path, version = map(encode, (head.method, head.authority, head.target, head.version))
        headers = _as_headers(head.headers)
        request = http.Request(
            host, port, method, encode(scheme), authority, path, version, headers, None, None, time.time(), None
        )
        request.headers.pop("Proxy-Authorization", None)
        request.stream = True
        return request

    def _update_request(self, request: Request, body: bytes | None) -> None:
        """Make it what the addons have left, if the gate allows that. With `body`, the body was held."""
        changed = self._flow.request
        try:
            line = parse_request_line(b"%s %s HTTP/1.1" % (changed.data.method, changed.data.path))
            headers = Headers(_fields_of(changed))
        except (Malformed, BadMessage):
            raise self.permit.refuse(denials.WIDENED) from None
        is_same_place = (changed.host, changed.port, changed.scheme) == self._place and not self._flow.server_conn.via
        is_a_path = line.target.startswith("/") or line.target == request.target
        if not (is_same_place and is_a_path) or line.method.upper() == "CONNECT":
            raise self.permit.refuse(denials.WIDENED)
        request.method, request.target, request.headers = line.method, line.target, headers
        request.authority = decode(changed.data.authority)
        if body is not None:
            request.body, request.has_body = body_of(body), request.has_body or bool(body)
            request.length = None if request.length is None else len(body)
        elif callable(changed.stream):
            request.length = None
        self.permit.reconsider(self._describe(request))

    def _update_response(self, response: Response, body: bytes | None) -> None:
        changed = self._flow.response
        assert changed
        response.status, response.reason = changed.status_code, changed.reason
        response.headers = Headers(_fields_of(changed))
        if body is not None and (response.has_body or body):
            response.body, response.has_body, response.until_close = body_of(body), True, False
            response.length = None if response.length is None else len(body)
        elif body is None and callable(changed.stream):
            response.length = None


def _changed(message: http.Message, data: bytes) -> Iterable[bytes]:
    changed = message.stream(data) if callable(message.stream) else data
    return filter(None, [changed] if isinstance(changed, bytes) else changed)


def _as_response(head: Response) -> http.Response:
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
