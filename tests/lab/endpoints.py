"""One end of an HTTP connection, with the same methods in every version, for one exchange at a time.

A head is a list of fields in HTTP/2's form. What arrives is gathered in `got`. Strict libraries do the parsing, so
a message with a wrong framing is an error or is seen as cut.
"""

import os
import socket
import ssl
import struct
from contextlib import closing, suppress

import h11
from h2.errors import ErrorCodes
from h2.exceptions import ProtocolError

from tests.lab.http2 import HOST, Message, Peer
from tests.lab.origins import CA, Tcp, server_context
from tests.lab.process import rule
from tests.lab.waiting import PATIENCE

ALPN = {"1.0": [], "1.1": ["http/1.1"], "2": ["h2"]}
PAIRS = [("1.1", "1.1"), ("1.1", "2"), ("2", "1.1"), ("2", "2")]
"""The client's version, and the origin's."""
BROKEN = (ConnectionError, ssl.SSLError)
_FATAL_ALERT = bytes([21, 3, 3, 0, 2, 2, 80])


class Endpoint:
    def __init__(self, sock, version, client):
        self.sock, self.version, self.client = sock, version, client
        self.open, self.got = True, Message()
        sock.suppress_ragged_eofs = False  # The end of TLS is all that tells a whole body from a cut one in HTTP/1.0.
        sock.settimeout(PATIENCE)

    def until(self, done=bool):
        """Read until `done`, or until the message or the connection is over."""
        while self.open and not (done() or self.got.over):
            try:
                self._read()
            except BROKEN:
                self.open = False
        return self.got

    def close(self):
        """End TLS properly, without waiting for the peer to do the same."""
        self.open = False
        with suppress(OSError, ValueError):
            self.sock.setblocking(False)
            self.sock.unwrap()
        self.sock.close()

    def reset(self):
        self.open = False
        self.sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.sock.close()

    def alert(self):
        os.write(self.sock.fileno(), _FATAL_ALERT)
        self.open = False
        self.sock.close()


class Http1(Endpoint):
    def __init__(self, sock, version, client):
        super().__init__(sock, version, client)
        self._h11 = h11.Connection(h11.CLIENT if client else h11.SERVER)

    @property
    def reusable(self):
        return self.open and self.version != "1.0" and set(self._h11.states.values()) == {h11.DONE}

    @property
    def peer_is_old(self):
        return self._h11.their_http_version == b"1.0"

    def begin(self):
        if self.reusable:
            self._h11.start_next_cycle()
        self.got = Message()

    def head(self, fields, end=False, until_close=False):
        pseudo = {name: value for name, value in fields if name.startswith(":")}
        headers = [(name.title(), value.encode()) for name, value in fields if name not in pseudo]
        if self.client:
            chunked = [("Transfer-Encoding", "chunked")] * (not end and "content-length" not in dict(fields))
            headers = [("Host", pseudo[":authority"]), *headers, *chunked]
            event = h11.Request(method=pseudo[":method"], target=pseudo[":path"], headers=headers)
        else:
            if until_close or self.version == "1.0":
                self._h11.their_http_version = b"1.0"  # Then h11 does not use chunks.
            status = int(pseudo[":status"])
            event = (h11.Response if status >= 200 else h11.InformationalResponse)(status_code=status, headers=headers)
        self.sock.sendall(self._h11.send(event).replace(b"HTTP/1.1", f"HTTP/{self.version}".encode(), 1))
        if end:
            self.end()

    def data(self, data):
        self.sock.sendall(data if self._switched else self._h11.send(h11.Data(data)))

    def end(self, trailers=()):
        if self._switched:
            self.close()
        else:
            self.sock.sendall(self._h11.send(h11.EndOfMessage(headers=list(trailers))))

    def cancel(self):
        self.reset()

    @property
    def _switched(self):
        return self._h11.our_state is h11.SWITCHED_PROTOCOL

    def _read(self):
        got = self.got
        if self._switched:
            got.body += (data := self.sock.recv(2**16))
            self.open = bool(data)
            return
        try:
            event = self._h11.next_event()
        except h11.RemoteProtocolError:
            if not self._h11.trailing_data[1]:
                raise
            event = h11.ConnectionClosed()
        match event:
            case h11.NEED_DATA:
                self._h11.receive_data(self.sock.recv(2**16))
            case h11.Request():
                start = [(":method", event.method.decode()), (":path", event.target.decode())]
                got.fields = start + [(":authority" if n == "host" else n, v) for n, v in _text(event.headers)]
            case h11.InformationalResponse() if event.status_code != 101:
                got.interim.append([(":status", str(event.status_code)), *_text(event.headers)])
            case h11.Response() | h11.InformationalResponse():
                got.fields = [(":status", str(event.status_code)), *_text(event.headers)]
                assert self.version != "1.0" or "transfer-encoding" not in dict(got.fields), "HTTP/1.0 has no chunks"
                got.body += self._h11.trailing_data[0] if self._switched else b""
            case h11.Data():
                got.body += event.data
            case h11.EndOfMessage():
                got.trailers, got.ended = dict(_text(event.headers)), True
            case _:
                self.open = False
        got.headers = dict(got.fields)


def _text(headers):
    return [(name.decode(), value.decode()) for name, value in headers]


class Http2(Endpoint):
    peer_is_old = False

    def __init__(self, sock, version, client):
        super().__init__(sock, version, client)
        self._peer, self._id = Peer(sock, client), -1

    @property
    def reusable(self):
        return self.open

    def begin(self):
        if self.client:
            self._id += 2
        else:
            self.got = Message()
            self.until(self._new_streams)
            self._id = min(self._new_streams(), default=self._id + 2)
        self.got = self._peer.got[self._id]

    def head(self, fields, end=False, until_close=False):
        self._peer.h2.send_headers(self._id, [(":scheme", "https")] * self.client + fields, end_stream=end)
        self._peer.flush()

    def data(self, data):
        self._peer.send(self._id, data)

    def end(self, trailers=()):
        if trailers:
            self._peer.head(self._id, dict(trailers), end=True)
        else:
            self._peer.send(self._id, b"", end=True)

    def cancel(self):
        if self.got.reset is None:
            self._peer.h2.reset_stream(self._id, ErrorCodes.CANCEL if self.client else ErrorCodes.INTERNAL_ERROR)
            self._peer.flush()

    def _new_streams(self):
        return [id for id, message in self._peer.got.items() if id > self._id and message.fields]

    def _read(self):
        self._peer.read()
        self.open = self._peer.open


def endpoint(sock, version, client=True):
    return (Http2 if version == "2" else Http1)(sock, version, client)


def connect(origin, version, proxy=None):
    """Return a client of this version, which reaches the origin through inspection, or directly with no `proxy`."""
    if proxy:
        return endpoint(proxy.tls(HOST, origin.port, inspected=True, alpn=ALPN[version]), version)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    CA.configure_trust(context)
    context.set_alpn_protocols(ALPN[version])
    sock = socket.create_connection(("127.0.0.1", origin.port), PATIENCE)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return endpoint(context.wrap_socket(sock, server_hostname=HOST), version)


def request_head(path="/", method="GET", *fields):
    return [(":method", method), (":path", path), (":authority", HOST), *fields]


def fetch(client, path="/", method="GET", *fields, body=b""):
    client.begin()
    length = [("content-length", str(len(body)))] * bool(body)
    client.head(request_head(path, method, *fields, *length), end=not body)
    if body:
        client.data(body)
        client.end()
    return client.until()


class Server(Tcp):
    """An origin that speaks one version only. It calls `answer` with its endpoint when a request's head has come."""

    def __init__(self, version, answer, tls=None):
        self._version, self._answer = version, answer
        super().__init__(self._converse, tls=tls or server_context(HOST, alpn=ALPN[version]))

    def _converse(self, sock):
        if self._version != "2" or sock.selected_alpn_protocol() == "h2":
            converse(sock, self._version, self._answer)


def converse(sock, version, answer):
    origin = endpoint(sock, version, client=False)
    with closing(origin), suppress(ProtocolError, h11.RemoteProtocolError):
        while True:
            origin.begin()
            if origin.until(lambda: origin.got.fields).fields:
                answer(origin)
            if not origin.reusable:
                break


def say_hello(origin):
    origin.until()
    origin.head([(":status", "200"), ("content-length", "5")])
    origin.data(b"hello")
    origin.end()


def inspected(origin, **more):
    """Return a rule that reads the requests to this origin."""
    return rule(HOST, origin.port, inspect=True, **more)


def open_streams(proxy, origin):
    """Return an HTTP/2 client that can run many requests at once, and misbehave."""
    return Peer(proxy.tls(HOST, origin.port, inspected=True, alpn=["h2"]))
