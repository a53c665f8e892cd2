"""Whole sessions. Whatever one peer sends, h11 at the other reads no message that the session did not."""

import h11
from egressgate.proxy.http.events import CLIENT, PeerClosed
from egressgate.proxy.http.http1.client import Http1Client
from egressgate.proxy.http.http2.client import Http2Client
from h2.config import H2Configuration
from h2.connection import H2Connection

from egressgate.proxy.http.messages import Ending
from egressgate.proxy.policy.targets import encode
from tests.fuzz.target import target
from tests.lab.session import Driver

_WORDS = (
    "Content-Length: Transfer-Encoding: chunked Connection: close HTTP/1.1 HTTP/1.0 0\r\n\r\n ;ext HEAD 100 101 204"
)
_OK = b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n"
_GET = b"GET / HTTP/1.1\r\nHost: a.test\r\n\r\n"
_MAX_HEAD = 2**16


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


def _serve(client, data, size):
    driver = Driver(client)
    driver.receive(CLIENT, data, size)
    while CLIENT not in driver.closed and (
        due := [each for each in driver.admitted if each.request_ended and each.origin and not each.outcome]
    ):
        (peer,) = (peer for peer, side in driver.session._pool.sides.items() if side is due[0].origin)
        driver.receive(peer, _OK)
    seen = [request for peer, sent in driver.sent.items() if peer != CLIENT for request in _requests_in(sent)]
    judged = [(encode(each.head.method), encode(each.head.target)) for each in driver.admitted]
    for method, path, _ in seen:
        judged.remove((method, path))  # Or the origin has read a request that the gate never saw.
    return [request for request in seen if request[2] is not None]


@target(
    b"POST /a HTTP/1.1\r\nHost: a.test\r\nTransfer-Encoding: chunked\r\n\r\n2;x\r\nhi\r\n0\r\nX: 1\r\n\r\n" + _GET,
    b"PUT /b HTTP/1.1\r\nHost: a.test\r\nContent-Length: 5\r\n\r\nhello\r\n" + _GET,
    words=_WORDS,
)
def http1_session(data):
    whole, *cut = (_serve(Http1Client(_MAX_HEAD, may_half_close=True), data, size) for size in (None, 1, 7))
    assert cut == [whole, whole], "the requests depend on how the bytes were cut"
    return whole


@target(_http2_seed(), words="content-length transfer-encoding \r\n")
def http2_session(data):
    return _serve(Http2Client(_MAX_HEAD), data, None)


@target(
    b"HTTP/1.1 103 Hints\r\n\r\nHTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nhi\r\n0\r\nX: 1\r\n\r\n",
    b"HTTP/1.1 200 OK\nContent-Length : 2\nContent-Length: 2, 2\nX: a\n b\n\nhi",
    b"HTTP/1.0 200\r\n\r\nto the end",
    words=_WORDS,
)
def http1_response(data):
    driver, client = Driver(Http1Client(_MAX_HEAD, may_half_close=True)), h11.Connection(h11.CLIENT, 2**21)
    driver.receive(CLIENT, client.send(h11.Request(method="GET", target="/", headers=[("Host", "a.test")])))
    client.send(h11.EndOfMessage())
    driver.receive(1, data)
    driver.tell(PeerClosed(1, Ending.CLEAN))
    (exchange,) = driver.admitted
    assert exchange.outcome, "the client was left waiting"
    client.receive_data(driver.sent[CLIENT])
    try:
        while (event := client.next_event()) not in (h11.NEED_DATA, h11.PAUSED):
            assert not isinstance(event, h11.Response) or event.status_code == exchange.status
    except h11.RemoteProtocolError:
        return False
    assert client.trailing_data[0] == b"" or exchange.status == 101, "the client got more than one response"
    return exchange.response_ended
