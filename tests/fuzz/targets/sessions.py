"""Whole connections. Whatever one peer sends, h11 at the other reads no message that the proxy did not."""

import asyncio
from collections import Counter
from functools import cache

import h11
from h2.config import H2Configuration
from h2.connection import H2Connection

from egressgate.proxy.policy.destination import encode
from egressgate.proxy.policy.stripping import target_without_placeholders
from tests.fuzz.target import target
from tests.lab.embedded import Embedded, inspected, run

_WORDS = (
    "Content-Length: Transfer-Encoding: chunked Connection: close HTTP/1.1 HTTP/1.0 0\r\n\r\n ;ext HEAD 100 101 204"
)
_OK = b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n"
_GET = b"GET / HTTP/1.1\r\nHost: a.test\r\n\r\n"


def _http2_seed():
    client = H2Connection(H2Configuration(header_encoding="ascii"))
    client.initiate_connection()
    head = [(":method", "POST"), (":scheme", "https"), (":authority", "a.test"), (":path", "/"), ("host", "a.test")]
    client.send_headers(1, [*head, ("content-length", "2")])
    client.send_headers(3, head)
    client.send_data(1, b"hi", end_stream=True)
    client.send_data(3, b"there")
    client.send_headers(3, [("x-sum", "7")], end_stream=True)
    return client.data_to_send()


def _requests_in(data):
    """Return the whole requests that h11 reads, and the rest unless it refuses that."""
    found = []
    while data:
        origin, body = h11.Connection(h11.SERVER, 2**20), b""
        origin.receive_data(data)
        try:
            head = origin.next_event()
            assert isinstance(head, h11.Request), "half a head was sent"
            while isinstance(event := origin.next_event(), h11.Data):
                body += event.data
        except h11.RemoteProtocolError:
            break
        found.append((head.method, head.target, body if event is not h11.NEED_DATA else None))
        data = origin.trailing_data[0] if event is not h11.NEED_DATA else b""
    return found


class _Watched(Embedded):
    """It keeps the method and the target of each request that the gate has allowed."""

    def __init__(self):
        super().__init__([inspected(port, requests=["* /**"]) for port in (80, 443)])
        self.judged, admit = [], self.gate.admit_request

        async def admit_and_keep(*arguments):
            permit = await admit(*arguments)
            self.judged.append((encode(permit.http.method), encode(target_without_placeholders(permit.http.target))))
            return permit

        self.gate.admit_request = admit_and_keep


@cache
def _proxy():
    return _Watched()


def _with_proxy(conversation, *arguments):
    """However a conversation goes, the proxy does not crash, and closes each request that it allows exactly once."""

    async def converse():
        proxy = _proxy()
        proxy.forget()
        proxy.judged.clear()
        try:
            result = await conversation(proxy, *arguments)
        finally:
            await proxy.hang_up()
        assert not proxy.records(reason="internal_error")
        allowed = [record for record in proxy.records("decision", verdict="allow") if "path" in record]
        assert len(proxy.records("request")) == len(allowed)
        return result

    return run(converse())


async def _serve(proxy, data, size, http2=False):
    """Answer each request that reaches an origin whole, and return those."""
    client, answered = await (proxy.tls("h2") if http2 else proxy.tunnel()), Counter()
    for start in range(0, len(data), size or len(data) or 1):
        client.send(data[start : start + (size or len(data))])
        await asyncio.sleep(0)
    while True:
        await proxy.settle()
        seen = [(origin, request) for origin in proxy.origins for request in _requests_in(origin.heard)]
        whole = [(origin, request) for origin, request in seen if request[2] is not None]
        if not (due := Counter(origin for origin, _ in whole) - answered):
            break
        for origin in due.elements():
            origin.send(_OK)
        answered += due
    for _, (method, path, _) in seen:
        proxy.judged.remove((method, path))  # Or the origin has read a request that the gate never saw.
    return [request for _, request in whole]


@target(
    b"POST /a HTTP/1.1\r\nHost: a.test\r\nTransfer-Encoding: chunked\r\n\r\n2;x\r\nhi\r\n0\r\nX: 1\r\n\r\n" + _GET,
    b"PUT /b HTTP/1.1\r\nHost: a.test\r\nContent-Length: 5\r\n\r\nhello\r\n" + _GET,
    words=_WORDS,
)
def http1_session(data):
    whole, *cut = (_with_proxy(_serve, data, size) for size in (None, 1, 7))
    assert cut == [whole, whole], "the requests depend on how the bytes were cut"
    return whole


@target(_http2_seed(), words="content-length transfer-encoding \r\n")
def http2_session(data):
    return _with_proxy(_serve, data, None, True)


@target(
    b"HTTP/1.1 103 Hints\r\n\r\nHTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nhi\r\n0\r\nX: 1\r\n\r\n",
    b"HTTP/1.1 200 OK\nContent-Length : 2\nContent-Length: 2, 2\nX: a\n b\n\nhi",
    b"HTTP/1.0 200\r\n\r\nto the end",
    words=_WORDS,
)
def http1_response(data):
    return _with_proxy(_answer_with, data)


async def _answer_with(proxy, data):
    end, client = await proxy.tunnel(), h11.Connection(h11.CLIENT, 2**21)
    await proxy.send(end, client.send(h11.Request(method="GET", target="/", headers=[("Host", "a.test")])))
    client.send(h11.EndOfMessage())
    (origin,) = proxy.origins
    await proxy.send(origin, data)
    origin.close()
    await proxy.until(lambda: proxy.records("request"))  # Or the client was left waiting.
    (record,) = proxy.records("request")
    client.receive_data(end.heard)
    try:
        while (event := client.next_event()) not in (h11.NEED_DATA, h11.PAUSED):
            assert not isinstance(event, h11.Response) or event.status_code == record["status"]
    except h11.RemoteProtocolError:
        return False
    assert client.trailing_data[0] == b"", "the client got more than one response"
    return record["reason"] == "done"
