"""The check that the proxies really do the same work. It runs before anything is timed."""

import json
import socket
import ssl
from collections.abc import Sequence
from contextlib import closing
from http import HTTPStatus
from http.client import HTTPConnection
from pathlib import Path
from typing import NamedTuple, cast

import h2.connection
import h2.events
from cryptography import x509

from bench.network import (
    CLEARTEXT_HOST,
    CLEARTEXT_PORT,
    HTTP2_HOST,
    INSPECTED_HOST,
    INSPECTED_PORT,
    POSTED_HOST,
    STREAMING_HOST,
)
from bench.proxies import SECRET, SQUID, Running

_PLACEHOLDER = "Bearer placeholder"
_HEADERS = {"authorization": _PLACEHOLDER, "content-type": "application/json", "x-stainless-lang": "js"}


class Request(NamedTuple):
    method: str
    path: str
    model: str | None = None

    @property
    def body(self) -> str | None:
        return self.model and json.dumps({"model": self.model, "max_tokens": 1, "messages": []})


class Rule(NamedTuple):
    """What a rule of the benchmark's policy must let through, and what it must not."""

    host: str
    allowed: Request = Request("GET", "/v1/check")
    refused: Sequence[Request] = (Request("GET", "/outside"), Request("DELETE", "/v1/check"))
    refused_by_content: Sequence[Request] = ()
    """Squid reads no body, so it is not asked these."""


RACE_RULES = (
    Rule(INSPECTED_HOST),
    Rule(HTTP2_HOST),
    Rule(CLEARTEXT_HOST),
    Rule(
        STREAMING_HOST,
        Request("POST", "/v1/messages", "small-1"),
        refused_by_content=[Request("POST", "/v1/messages", "large-1")],
    ),
)
POSTING_RULE = Rule(POSTED_HOST, Request("POST", "/v1/check"))


def check_same_work(proxies: list[Running], folder: Path, rules: Sequence[Rule] = RACE_RULES) -> str:
    """End the run unless each proxy enforces the rules and adds the credential, with the same TLS. Describe it."""
    used = {
        (proxy.name, rule.host): _check(proxy, rule, folder / "origin.log")
        for proxy in proxies
        for rule in rules
        if (proxy.name, rule.host) != (SQUID, HTTP2_HOST)
    }
    kinds = {tls for (_, host), tls in used.items() if host != CLEARTEXT_HOST}
    if len(kinds) > 1:
        raise SystemExit(f"The proxies do not use the same TLS: {used}")
    return kinds.pop()


def _check(proxy: Running, rule: Rule, origin_log: Path) -> str:
    origin_log.write_text("")
    for request in (*rule.refused, *(rule.refused_by_content if proxy.name != SQUID else ())):
        if _ask(proxy, rule.host, request)[0] != HTTPStatus.FORBIDDEN or origin_log.read_text():
            raise SystemExit(f"{proxy.name} did not refuse {request}, which is outside its rule for {rule.host}.")
    status, client_tls = _ask(proxy, rule.host, rule.allowed)
    # nginx logs a request after answering it, and before it takes the next.
    with closing(HTTPConnection("127.0.0.1", CLEARTEXT_PORT, timeout=30)) as direct:
        direct.request("GET", "/v1/items/0")
        direct.getresponse()
    *seen, origin_tls = origin_log.read_text().strip().split("|")
    login = _PLACEHOLDER if rule.host == CLEARTEXT_HOST else f"Bearer {SECRET}"
    expected = [rule.allowed.path, login, "js", "HTTP/2.0" if rule.host == HTTP2_HOST else "HTTP/1.1"]
    if status != HTTPStatus.OK or seen != expected:
        raise SystemExit(f"{rule.host} got {seen} from {proxy.name}, and not {expected}. The status was {status}.")
    return f"{client_tls} to the client, and {origin_tls} to the origin"


def _ask(proxy: Running, host: str, request: Request) -> tuple[int, str]:
    """Return the response's status, and a description of the TLS that the proxy spoke."""
    with closing(HTTPConnection("127.0.0.1", proxy.port, timeout=30)) as connection:
        if host == CLEARTEXT_HOST:
            connection.request(request.method, f"http://{host}:{CLEARTEXT_PORT}{request.path}", headers=_HEADERS)
            return connection.getresponse().status, "no TLS"
        trust = ssl.create_default_context(cafile=proxy.ca)
        trust.set_alpn_protocols(["h2" if host == HTTP2_HOST else "http/1.1"])
        connection.set_tunnel(host, INSPECTED_PORT)
        connection.connect()
        connection.sock = trust.wrap_socket(connection.sock, server_hostname=host)
        tls = _describe(connection.sock)
        if host == HTTP2_HOST:
            return _ask_in_http2(connection.sock, request), tls
        connection.request(request.method, request.path, request.body, _HEADERS)
        return connection.getresponse().status, tls


def _ask_in_http2(sock: socket.socket, request: Request) -> int:
    client = h2.connection.H2Connection()
    client.initiate_connection()
    authority = f"{HTTP2_HOST}:{INSPECTED_PORT}"
    head = {":method": request.method, ":scheme": "https", ":authority": authority, ":path": request.path}
    client.send_headers(1, list((head | _HEADERS).items()), end_stream=True)
    sock.sendall(client.data_to_send())
    while data := sock.recv(2**16):
        for event in client.receive_data(data):
            if isinstance(event, h2.events.ResponseReceived):
                return int(dict(event.headers)[b":status"])
    raise SystemExit(f"{request} got no answer in HTTP/2.")


def _describe(sock: ssl.SSLSocket) -> str:
    cipher, version, _ = cast(tuple[str, str, int], sock.cipher())
    key = x509.load_der_x509_certificate(cast(bytes, sock.getpeercert(binary_form=True))).public_key()
    kind = key.curve.name if hasattr(key, "curve") else type(key).__name__
    return f"{version} {cipher} with a {kind} key"
