"""The addon's hooks, one instance for each client. A hook refuses by raising, and so does a hook with a bug."""

from collections.abc import Callable
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from mitmproxy import http, tcp, tls

from egressgate.proxy.addon.credentials import Injection
from egressgate.proxy.common.text import printable
from egressgate.proxy.gate import denials
from egressgate.proxy.gate.connection import Connection, Permit, Request
from egressgate.proxy.gate.gate import Gate
from egressgate.proxy.gate.refusal import Refused, http_answer, is_challenge
from egressgate.proxy.net.upstream import UpstreamError
from egressgate.proxy.policy.decision import Reason
from egressgate.proxy.policy.destination import Destination, join_authority, parse_host
from egressgate.proxy.policy.request_rules import HttpRequest
from egressgate.proxy.policy.targets import decode

_FOR_THE_PROXY = ("Proxy-Authorization", "Proxy-Connection")
_ONLY_IN_A_HEAD = ("Host", "Content-Length", "Transfer-Encoding", "Connection", "Upgrade", *_FOR_THE_PROXY)


@dataclass(frozen=True, slots=True)
class Allowed:
    permit: Permit
    injection: Injection | None
    to_upstream: bool
    """Whether the upstream proxy will read it, rather than carry it in a tunnel."""


class Enforcer:
    def __init__(self, gate: Gate, connection: Connection, speak: Callable[[list[bytes]], bytes]) -> None:
        """`speak` chooses among the protocols that a client offers."""
        self._gate = gate
        self._connection = connection
        self._speak = speak
        self._in_tunnel = connection.passage is not None
        self.allowed: WeakKeyDictionary[http.HTTPFlow, Allowed] = WeakKeyDictionary()

    def tls_clienthello(self, data: tls.ClientHelloData) -> None:
        """The listener has checked the name."""
        data.ignore_connection = data.establish_server_tls_first = False
        client = data.context.client
        client.alpn = self._speak(data.client_hello.alpn_protocols)
        client.sni = data.context.server.sni

    def tls_failed_server(self, data: tls.TlsData) -> None:
        assert self._connection.passage
        why = f"TLS with it failed ({printable(data.conn.error or '')}). If it has a private CA, give --origin-ca"
        raise self._gate.origin_failed(self._connection.passage, Reason.ORIGIN_ERROR, why)

    async def requestheaders(self, flow: http.HTTPFlow) -> None:
        """Decide on the head, before mitmproxy has dialled or passed on any of the body."""
        request, asked = flow.request, self._describe(flow)
        try:
            permit = (await self._gate.admit(self._connection, asked)).latest
        except Refused as refused:
            # mitmproxy would read a whole body before it answered, and would send ours even after HEAD.
            simple = asked.call and not asked.call.has_body and request.method != "HEAD"
            if self._in_tunnel or not simple or not is_challenge(refused.decision):
                raise
            status, phrase, headers, body = http_answer(refused.decision)  # The connection stays, for the retry.
            flow.response = http.Response.make(status, body, dict(headers))
            flow.response.reason = phrase
            return

        upstream = self._gate.upstream if permit.passage.upstream and asked.plain_http else None
        self.allowed[flow] = Allowed(permit, injection := Injection.of(permit), upstream is not None)
        if not request.is_http2:
            _name_host_in_header(request)
        for name in _FOR_THE_PROXY:
            request.headers.pop(name, None)
        # After any other upgrade, such as h2c, the client could send requests that we cannot read.
        if not _is_websocket(request):
            request.headers.pop("Upgrade", None)
        request.stream = True
        if injection:
            injection.add_to(request)
        if upstream:
            request.authority = str(asked.destination).removesuffix(":80")
            if upstream.authorization:
                request.headers["Proxy-Authorization"] = upstream.authorization

    def request(self, flow: http.HTTPFlow) -> None:
        """Some origins merge trailers into the head, so they may hold nothing that the head was judged by."""
        if trailers := flow.request.trailers:
            for name in list(trailers):
                if name.title() in _ONLY_IN_A_HEAD or HttpRequest("", "", [(name, "")]).overrides:
                    trailers.pop(name, None)
            if injection := self.allowed[flow].injection:
                injection.strip(trailers)

    def responseheaders(self, flow: http.HTTPFlow) -> None:
        assert flow.response
        if flow.response.status_code == 101 and not (_is_websocket(flow.request) and _is_websocket(flow.response)):
            raise self._gate.reject(self._connection, denials.NOT_WEB)
        if (allowed := self.allowed.get(flow)) and allowed.to_upstream:
            flow.request.headers.pop("Proxy-Authorization", None)
            if flow.response.status_code == 407 or "X-Squid-Error" in flow.response.headers:
                error = UpstreamError.of_status(flow.response.status_code)
                raise self._gate.origin_failed(allowed.permit.passage, error.reason, str(error))
        self.response(flow)
        flow.response.stream = True

    def response(self, flow: http.HTTPFlow) -> None:
        """By now the trailers have come too."""
        if flow.response and (allowed := self.allowed.get(flow)) and allowed.injection:
            allowed.injection.hide_from(flow.request, flow.response)

    def tcp_message(self, flow: tcp.TCPFlow) -> None:
        """A WebSocket is passed on as bytes. mitmproxy would keep every piece of it."""
        del flow.messages[:-1]

    def _describe(self, flow: http.HTTPFlow) -> Request:
        request = flow.request
        headers = list(request.headers.items(multi=True))
        if request.is_http2 and request.raw_content is None and "Content-Length" not in request.headers:
            headers.append(("Transfer-Encoding", "chunked"))  # As HTTP/1 would say that a body follows.
        authorities = request.headers.get_all("Host")
        if request.data.authority:  # HTTP/2's, or that of a whole URL inside a tunnel.
            authorities.append(decode(request.data.authority))
        method = decode(request.data.method)  # As it will be sent, not in capitals.
        return Request(
            Destination(parse_host(request.host), request.port),
            method,
            HttpRequest(method, request.path, headers),
            authorities,
            authorization=request.headers.get("Proxy-Authorization"),
            in_tunnel=self._in_tunnel,
            secure=request.scheme == "https",
            parallel=request.is_http2,
            withdrawn=lambda: not flow.live,
        )


def _name_host_in_header(request: http.Request) -> None:
    request.authority = ""
    if "Host" not in request.headers:  # Or the origin would choose the site.
        usual_port = 443 if request.scheme == "https" else 80
        request.headers.insert(0, "Host", join_authority(request.host, request.port).removesuffix(f":{usual_port}"))


def _is_websocket(message: http.Message) -> bool:
    return bool(message.headers.get("Upgrade", "").lower() == "websocket")
