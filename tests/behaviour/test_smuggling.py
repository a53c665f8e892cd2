"""No message can hide another, in any version or in the translation between two."""

from contextlib import closing, suppress

import h11
import pytest

from tests.lab import wire
from tests.lab.endpoints import BROKEN, Server, connect, fetch, inspected, open_streams, request_head, say_hello
from tests.lab.http2 import HOST, Origin
from tests.lab.origins import server_context
from tests.lab.waiting import eventually

pytestmark = pytest.mark.also("mitmdump")

HIDDEN = f"GET /hidden HTTP/1.1\r\nHost: {HOST}\r\n\r\n"
BAD_HTTP2_HEADS = [
    {"x": f"a\r\n\r\n{HIDDEN}"},
    *({"x": f"a{end}transfer-encoding: chunked"} for end in ("\r\n", "\n", "\r", "\0")),
    *({name: "chunked"} for name in ("a: b\r\ntransfer-encoding", "transfer-encoding: chunked", "x y", " x")),
    *({name: "chunked"} for name in ("transfer-encoding", "Transfer-Encoding", "transfer-encoding ", "te")),
    *({":path": path} for path in (f"/ HTTP/1.1\r\n\r\n{HIDDEN}", "/a b", "/a\tb", "", "hidden", "http://other.test/")),
    *({":method": method} for method in ("GET /hidden HTTP/1.1\r\nX:", "GET /hidden?", "", "CONNECT")),
    *({":authority": f"{HOST}{rest}"} for rest in ("\r\nx: y", "@other.test", " other.test")),
    *({"content-length": length} for length in ("+0", "0, 5", "0x0", "-1", "", "\u0660")),
    *({"host": "other.test"}, {"connection": "keep-alive"}, {"upgrade": "websocket"}, {":protocol": "websocket"}),
]
BAD_HTTP1_REQUESTS = [
    "Content-Length: 5\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n",
    "Transfer-Encoding: chunked\r\nContent-Length: 5\r\n\r\n0\r\n\r\n",
    "Content-Length: 0\r\nContent-Length: 5\r\n\r\n",
    "Transfer-Encoding: chunked\r\nTransfer-Encoding: identity\r\n\r\n0\r\n\r\n",
    *(f"Content-Length: {length}\r\n\r\n" for length in ("+0", "0, 5", "0x0", "-1", "", "0 0")),
    *(f"Transfer-Encoding: {coding}\r\n\r\n0\r\n\r\n" for coding in ("xchunked", "chunked, gzip", "\x0bchunked")),
    *(f"Transfer-Encoding: {coding}\r\n\r\n0\r\n\r\n" for coding in ("chunked\xa0", "\xa0chunked", "chunked\x85")),
    *(f"{line}\r\n\r\n" for line in ("Content_Length: 5", "Transfer_Encoding: chunked")),
    *(f"{line}\r\n\r\n" for line in ("Content-Length : 0", "X: a\r\n Content-Length: 5", "X: a\rb", "X: a\0b")),
    *(f"{line}\r\n\r\n" for line in (":path: /hidden", ":authority: other.test", "Host: other.test")),
    *(f"Transfer-Encoding: chunked\r\n\r\n{chunk}\r\n0\r\n\r\n" for chunk in ("0x1\r\na", "1\r\nabc", "-1\r\na")),
    f"Transfer-Encoding: chunked\r\n\r\n1{'0' * 16}1\r\na\r\n0\r\n\r\n",
]


class Recorder:
    """An HTTP/1.1 origin that keeps the bytes of each connection, and answers each whole request."""

    def __init__(self, tcp):
        self.heard, self.whole = [], []
        self.origin = tcp(self._talk, tls=server_context(HOST))

    def settled(self):
        """Wait until every connection has ended, and return all that they brought."""
        eventually(lambda: self.origin.finished == self.origin.connections)
        return b"".join(self.heard)

    def _talk(self, sock):
        parser, request, body = h11.Connection(h11.SERVER), None, b""
        while data := sock.recv(2**16):
            self.heard.append(data)
            parser.receive_data(data)
            with suppress(h11.RemoteProtocolError):
                while (event := parser.next_event()) is not h11.NEED_DATA:
                    if isinstance(event, h11.Request):
                        request, body = event, b""
                    elif isinstance(event, h11.Data):
                        body += event.data
                    else:
                        self.whole.append((request.target.decode(), body.decode()))
                        answer = h11.Response(status_code=200, headers=[("Content-Length", "0")])
                        sock.sendall(parser.send(answer) + parser.send(h11.EndOfMessage()))
                        if parser.our_state is h11.MUST_CLOSE:
                            break
                        parser.start_next_cycle()


def finish(peer, id):
    """Return the status of the response, or None if the stream or the connection ended without one."""
    with suppress(*BROKEN):
        peer.until(lambda: peer.got[id].over or not peer.open)
    return peer.got[id].headers.get(":status")


def test_an_http2_head_that_would_read_otherwise_in_http1_reaches_no_origin(start, tcp):
    recorder = Recorder(tcp)
    proxy = start([inspected(recorder.origin, requests=["* /**"])])
    for headers in BAD_HTTP2_HEADS:
        peer = open_streams(proxy, recorder.origin)
        with peer.sock:
            peer.send_unchecked(1, {":scheme": "https", **dict(request_head("/", "POST"))} | headers)
            assert finish(peer, 1) in (None, "400", "403"), headers
        assert recorder.settled() == b"", headers
    assert fetch(connect(recorder.origin, "2", proxy)).status == 200


def test_an_http2_body_stays_the_body_of_its_own_request(start, tcp):
    recorder = Recorder(tcp)
    proxy = start([inspected(recorder.origin, requests=["POST /", "GET /next"])])

    def send(length, *pieces, trailers=None):
        """Send one request and then another, and return the whole ones that the origin saw before that other."""
        recorder.heard.clear(), recorder.whole.clear()
        peer = open_streams(proxy, recorder.origin)
        with peer.sock, suppress(*BROKEN):
            id = peer.start("/", "POST", end=False, headers={"content-length": length} if length else {})
            eventually(lambda: peer.read_if_ready() or recorder.heard or peer.got[id].over or not peer.open)
            for piece in pieces:
                peer.h2.send_data(id, piece.encode())
            peer.head(id, trailers, end=True) if trailers else peer.send(id, b"", end=True)
            finish(peer, id)
            if peer.open and not peer.told_to_go:
                finish(peer, peer.start("/next"))
        recorder.settled()
        return [request for request in recorder.whole if request != ("/next", "")]

    assert send(None, "a", "", f"0\r\n\r\n{HIDDEN}") == [("/", f"a0\r\n\r\n{HIDDEN}")]
    assert send(str(len(HIDDEN)), HIDDEN) == [("/", HIDDEN)]
    for length, pieces in (("0", [HIDDEN]), ("1", ["a" + HIDDEN]), ("1", ["a", HIDDEN])):
        assert send(length, *pieces) in ([], [("/", "a"[: int(length)])])
        assert b"hidden" not in recorder.settled()
    assert send("20", "short") == send("20", "short", trailers={"x": "y"}) == []
    for trailers in ({"x": f"a\r\n\r\n{HIDDEN}"}, {f"x: a\r\n\r\n{HIDDEN}y": "b"}, {"content-length": "9"}):
        for length in (None, "1"):
            assert send(length, "a", trailers=trailers) in ([], [("/", "a")])
            assert b"hidden" not in recorder.settled()
            assert b"content-length: 9" not in recorder.settled().lower()


@pytest.mark.parametrize("version", ["1.1", "2"])
def test_an_http1_request_with_an_unclear_framing_is_never_whole_at_the_origin(start, cleanup, version):
    seen = []
    origin = cleanup.enter_context(closing(Server(version, lambda end: seen.append(end.got) or say_hello(end))))
    proxy = start([inspected(origin, requests=["* /**"])])
    for rest in BAD_HTTP1_REQUESTS:
        with proxy.tls(HOST, origin.port, inspected=True) as sock:
            sock.sendall(f"POST / HTTP/1.1\r\nHost: {HOST}\r\n{rest}{HIDDEN}".encode("latin-1"))
            assert wire.read_to_end(sock)[:12] in (b"", b"HTTP/1.1 400"), rest
        eventually(lambda: origin.finished == origin.connections)
        assert not any(request.ended for request in seen), rest
    assert fetch(connect(origin, "1.1", proxy)).status == 200


def test_the_headers_of_one_http1_connection_do_not_reach_http2_or_remove_the_framing(start, cleanup):
    origin = cleanup.enter_context(closing(Origin()))
    proxy = start([inspected(origin)])
    hop = ["Connection: keep-alive, Content-Length, Host", "Keep-Alive: timeout=5", "TE: gzip"]
    hop += ["Proxy-Connection: keep-alive", "Upgrade: h2c", f"Content-Length: {len(HIDDEN)}", "X-Kept: 1"]
    with proxy.tls(HOST, origin.port, inspected=True) as sock:
        sock.sendall(wire.request("/", HOST, "POST", *hop) + HIDDEN.encode())
        assert wire.read_reply(sock, body=False).status == 200
    (seen,) = origin.requests
    names = {name for name in seen.headers if not name.startswith(":")} - {"content-length"}
    assert (names, seen.headers[":authority"], seen.body) == ({"x-kept"}, HOST, HIDDEN.encode())


def test_a_header_that_connection_names_does_not_reach_http2(start, cleanup):
    origin = cleanup.enter_context(closing(Origin()))
    with closing(connect(origin, "1.1", start([inspected(origin)]))) as client:
        assert fetch(client, "/", "GET", ("connection", "X-Hop"), ("x-hop", "1")).status == 200
    assert "x-hop" not in origin.requests[0].headers


def test_an_http2_response_that_lacks_its_whole_body_does_not_look_whole(start, cleanup):
    def answer(peer, id):
        peer.head(id, {":status": "200", "content-length": "5"}, end=True)
        return True

    origin = cleanup.enter_context(closing(Origin(answer)))
    with closing(connect(origin, "1.1", start([inspected(origin)]))) as client:
        reply = fetch(client)
    assert not (reply.ended and reply.status == 200)


def test_an_http2_origin_cannot_split_the_response_of_an_http1_client(start, cleanup):
    forged = "HTTP/1.1 200 Forged\r\nContent-Length: 0\r\n\r\n"
    answers = [
        ({"x": f"a\r\nContent-Length: 0\r\n\r\n{forged}"}, "", {}),
        ({":status": f"204 OK\r\n\r\n{forged}"}, "", {}),
        ({"content-length": "0"}, forged, {}),
        ({"transfer-encoding": "chunked"}, f"0\r\n\r\n{forged}", {}),
        ({":status": "204"}, forged, {}),
        ({":status": "304"}, forged, {}),
        ({":status": "101", "upgrade": "websocket"}, forged, {}),
        ({}, "a", {"x": f"a\r\n\r\n{forged}"}),
    ]

    def answer(peer, id):
        headers, body, trailers = answers[int(peer.got[id].headers[":path"][1:])]
        peer.send_unchecked(id, {":status": "200"} | headers, body.encode(), trailers)
        return True

    origin = cleanup.enter_context(closing(Origin(answer)))
    proxy = start([inspected(origin)])
    for number, sent in enumerate(answers):
        with proxy.tls(HOST, origin.port, inspected=True) as sock:
            sock.sendall(wire.request(f"/{number}", HOST, "GET", "Connection: close"))
            assert b"Forged" not in wire.read_to_end(sock), sent
    assert len(origin.requests) == len(answers)


def test_an_http2_post_without_a_body_says_so_to_an_http1_origin(start, tcp):
    recorder = Recorder(tcp)
    with closing(connect(recorder.origin, "2", start([inspected(recorder.origin)]))) as client:
        assert fetch(client, "/", "POST").status == fetch(client, "/", "GET").status == 200
    post, get, _ = recorder.settled().lower().split(b"\r\n\r\n")
    assert (b"content-length: 0" in post, b"content-length" in get) == (True, False)


def test_an_http1_origin_is_told_to_read_nothing_after_a_get_with_a_body(start, tcp):
    recorder = Recorder(tcp)
    proxy = start([inspected(recorder.origin, requests=["GET,POST /"])])
    with proxy.tls(HOST, recorder.origin.port, inspected=True) as sock:
        head = wire.request("/", HOST, "GET", "Connection: keep-alive", f"Content-Length: {len(HIDDEN)}")
        sock.sendall(head + HIDDEN.encode())
        assert wire.read_reply(sock).status == 200
        heard = recorder.settled()  # The proxy has closed the origin's connection, though the client's is open.
    assert (b"Connection: close" in heard, b"keep-alive" in heard) == (True, False)
