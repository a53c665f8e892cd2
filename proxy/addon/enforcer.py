"""The addon's hooks, one instance for each client. A hook refuses by raising, and so does a hook with a bug."""

from mitmproxy import http, tcp, tls

from proxy.addon.credentials import Injection
from proxy.gate import complaints
from proxy.gate.connection import Connection, Request
from proxy.gate.gate import Gate
from proxy.gate.refusal import Refused, http_answer, is_challenge
from proxy.policy.calls import Call
from proxy.policy.decision import Reason
from proxy.policy.destination import Destination, join_authority, parse_host
from proxy.policy.request import decode
from proxy.text import printable

_HTTP_1 = b"http/1.1"
_FOR_THE_PROXY = ("Proxy-Authorization", "Proxy-Connection")


class Enforcer:
    def __init__(self, gate: Gate, connection: Connection) -> None:
        self._gate = gate
        self._connection = connection
        self._in_tunnel = connection.passage is not None
        self._injection: Injection | None = None
        self.challenging = False
        """Whether the current request was refused with a 407, which mitmproxy is sending."""

    def tls_clienthello(self, data: tls.ClientHelloData) -> None:
        """The listener has checked the name. HTTP/1.1 only, because mitmproxy's HTTP/2 has no back-pressure."""
        data.ignore_connection = data.establish_server_tls_first = False
        client = data.context.client
        client.alpn, client.alpn_offers = _HTTP_1, [_HTTP_1]
        client.sni = data.context.server.sni

    def tls_failed_server(self, data: tls.TlsData) -> None:
        assert self._connection.passage
        why = f"TLS with it failed ({printable(data.conn.error or '')}). If it has a private CA, give --origin-ca"
        raise self._gate.origin_failed(self._connection.passage, Reason.ORIGIN_ERROR, why)

    async def requestheaders(self, flow: http.HTTPFlow) -> None:
        """Decide on the head, before mitmproxy has dialled or passed on any of the body."""
        request, self.challenging = flow.request, False
        asked = self._describe(request)
        try:
            passage = await self._gate.admit(self._connection, asked)
        except Refused as refused:
            # mitmproxy would read a whole body before it answered, and would send ours even after HEAD.
            simple = asked.call and not asked.call.has_body and request.method != "HEAD"
            if self._in_tunnel or not simple or not is_challenge(refused.decision):
                raise
            status, phrase, headers, body = http_answer(refused.decision)  # The connection stays, for the retry.
            flow.response = http.Response.make(status, body, dict(headers))
            flow.response.reason, self.challenging = phrase, True
            return

        request.authority = ""
        if "Host" not in request.headers:  # Or the origin would choose the site.
            usual_port = 443 if request.scheme == "https" else 80
            authority = join_authority(request.host, request.port).removesuffix(f":{usual_port}")
            request.headers.insert(0, "Host", authority)
        for name in _FOR_THE_PROXY:
            request.headers.pop(name, None)
        # After any other upgrade, such as h2c, the client could send requests that we cannot read.
        if not _is_websocket(request):
            request.headers.pop("Upgrade", None)
        request.stream = True
        self._injection = Injection.of(passage)
        if self._injection:
            self._injection.add_to(request)

    def responseheaders(self, flow: http.HTTPFlow) -> None:
        assert flow.response
        if flow.response.status_code == 101 and not (_is_websocket(flow.request) and _is_websocket(flow.response)):
            raise self._gate.reject(self._connection, complaints.NOT_WEB)
        if self._injection:
            self._injection.hide_from(flow.request, flow.response)
        flow.response.stream = True

    def tcp_message(self, flow: tcp.TCPFlow) -> None:
        """A WebSocket is passed on as bytes. mitmproxy would keep every piece of it."""
        del flow.messages[:-1]

    def _describe(self, request: http.Request) -> Request:
        authorities = request.headers.get_all("Host")
        if request.data.authority:  # A whole URL inside a tunnel.
            authorities.append(decode(request.data.authority))
        method = decode(request.data.method)  # As it will be sent, not in capitals.
        return Request(
            Destination(parse_host(request.host), request.port),
            method,
            Call(method, request.path, list(request.headers.items(multi=True))),
            authorities,
            authorization=request.headers.get("Proxy-Authorization"),
            in_tunnel=self._in_tunnel,
            secure=request.scheme == "https",
        )


def _is_websocket(message: http.Message) -> bool:
    return bool(message.headers.get("Upgrade", "").lower() == "websocket")
