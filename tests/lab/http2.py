"""HTTP/2 frame by frame, as a client and as an origin."""

import select
import ssl
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field

import h2.events
import h2.exceptions
from h2.config import H2Configuration
from h2.connection import H2Connection
from hyperframe.frame import DataFrame, HeadersFrame

from tests.lab.origins import Tcp, server_context
from tests.lab.waiting import PATIENCE

HOST = "allowed.test"


@dataclass
class Message:
    headers: dict = field(default_factory=dict)
    fields: list = field(default_factory=list)
    """The headers in order, with those that repeat."""
    interim: list = field(default_factory=list)
    body: bytearray = field(default_factory=bytearray)
    trailers: dict = field(default_factory=dict)
    ended: bool = False
    reset: int | None = None

    @property
    def over(self):
        return self.ended or self.reset is not None

    @property
    def status(self):
        return int(self.headers[":status"])


class Peer:
    """It checks nothing that it sends, so that it can misbehave."""

    def __init__(self, sock, client=True):
        lax = {"validate_outbound_headers": False, "normalize_outbound_headers": False}
        self.sock, self.h2 = sock, H2Connection(H2Configuration(client, "utf-8", **lax))
        self.got, self.stalled, self.open = defaultdict(Message), set(), True
        self.told_to_go = self.pinged_back = False
        self.h2.initiate_connection()
        self.h2.increment_flow_control_window(2**30)
        self.flush()

    def flush(self):
        self.sock.sendall(self.h2.data_to_send())

    def read(self):
        self.open = bool(data := self.sock.recv(2**16))
        for event in self.h2.receive_data(data):
            message = self.got[event.stream_id] if getattr(event, "stream_id", 0) else None
            match event:
                case h2.events.RequestReceived() | h2.events.ResponseReceived():
                    message.headers, message.fields = dict(event.headers), list(event.headers)
                case h2.events.InformationalResponseReceived():
                    message.interim.append(list(event.headers))
                case h2.events.TrailersReceived():
                    message.trailers = dict(event.headers)
                case h2.events.DataReceived():
                    message.body += event.data
                    if event.stream_id not in self.stalled:
                        self.h2.acknowledge_received_data(event.flow_controlled_length, event.stream_id)
                case h2.events.StreamEnded():
                    message.ended = True
                case h2.events.StreamReset():
                    message.reset = event.error_code
                case h2.events.ConnectionTerminated():
                    self.told_to_go = True
                case h2.events.PingAckReceived():
                    self.pinged_back = True
        self.flush()

    def read_if_ready(self):
        while self.open and (self.sock.pending() or select.select([self.sock], [], [], 0)[0]):
            self.sock.setblocking(False)
            try:
                self.read()
            except ssl.SSLWantReadError:
                break
            finally:
                self.sock.settimeout(PATIENCE)

    def until(self, done):
        while not done():
            assert self.open, "the connection ended"
            self.read()

    def send(self, id, data, end=False):
        """Waits for window, and gives up if the stream is answered or reset meanwhile."""
        view = memoryview(data)
        while view:
            self.until(lambda: self.got[id].reset is not None or self.h2.local_flow_control_window(id))
            if self.got[id].reset is not None:
                return
            size = min(self.h2.local_flow_control_window(id), 2**14)
            self.h2.send_data(id, bytes(view[:size]))
            view = view[size:]
            self.flush()
        if end:
            self.h2.end_stream(id)
            self.flush()

    def head(self, id, fields, end=False):
        self.h2.send_headers(id, list(fields.items()), end_stream=end)
        self.flush()

    def send_unchecked(self, id, fields, body=b"", trailers=None):
        """Send a whole message that h2 would refuse to write. h2 is only told that the stream has been used."""
        frames = [HeadersFrame(id, self.h2.encoder.encode(fields.items()), flags=["END_HEADERS"])]
        frames += [DataFrame(id, body)] * bool(body)
        if trailers:
            frames.append(HeadersFrame(id, self.h2.encoder.encode(trailers.items()), flags=["END_HEADERS"]))
        frames[-1].flags.add("END_STREAM")
        self.sock.sendall(b"".join(frame.serialize() for frame in frames))
        # These fields are in HPACK's static table, so the encoder's state does not change.
        self.h2.send_headers(id, [(":method", "GET") if self.h2.config.client_side else (":status", "200")], True)
        self.h2.clear_outbound_data_buffer()

    def start(self, path="/", method="GET", end=True, headers=()):
        id = self.h2.get_next_available_stream_id()
        self.head(id, {":method": method, ":scheme": "https", ":authority": HOST, ":path": path} | dict(headers), end)
        return id

    def result(self, id):
        self.until(lambda: self.got[id].over)
        return self.got[id]

    def ask(self, *arguments, **options):
        return self.result(self.start(*arguments, **options))


class Origin(Tcp):
    """`on_head` may answer a request by returning true. Any other is echoed once it is whole."""

    def __init__(self, on_head=lambda peer, id: False):
        self.requests, self._on_head = [], on_head
        super().__init__(self._talk_until_error, tls=server_context(HOST, alpn=["h2"]))

    def _talk_until_error(self, sock):
        with suppress(h2.exceptions.ProtocolError):
            self._converse(sock)

    def _converse(self, sock):
        peer, seen, answered = Peer(sock, client=False), set(), set()
        while peer.open:
            peer.read()
            while due := [id for id, got in peer.got.items() if id not in seen or (got.ended and id not in answered)]:
                id, request = due[0], peer.got[due[0]]
                if id not in seen:
                    seen.add(id)
                    self.requests.append(request)
                    if self._on_head(peer, id):
                        answered.add(id)
                elif answered.add(id) or request.reset is None:
                    peer.head(id, {":status": "200"})
                    peer.send(id, bytes(request.body) or b"hello")
                    peer.head(id, {"x-status": "0", "x-saw": request.headers.get("authorization", "")}, end=True)
