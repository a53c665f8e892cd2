"""Seeded HTTP exchanges, and the client and the origin that play them.

Where order matters, one side waits for a signal that the other has seen its bytes. So nothing depends on speed, and
a proxy that holds back part of a stream stops the exchange.
"""

import hashlib
import queue
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field

from tests.lab.endpoints import BROKEN, Server, connect, request_head
from tests.lab.origins import BLOCK
from tests.lab.waiting import PATIENCE

KINDS = (
    *("plain", "plain", "plain", "head", "204", "304", "hints", "continue", "expectation refused", "early answer"),
    *("late body", "events", "duplex", "websocket", "slow reader", "idle close"),
    *("origin cancels", "origin resets", "origin alerts", "client cancels", "client resets"),
)
_EARLY = ("expectation refused", "early answer", "late body")
_IN_TURNS = ("duplex", "websocket", "client cancels", "client resets")
_NEED_HTTP_1_1 = ("continue", "late body", "expectation refused", "duplex", "websocket")
_SIZES = (1, 2, 100, 4095, 16384, 16385, 65535, 70000)
_PATHS = ("", "/", "/a%2Fb;v=1", "/caf%C3%A9//x", "?q=a+b&r=%26&&", "/" + "long" * 500)
_HEADERS = (
    *([("x-twice", "1"), ("x-twice", "2")], [("x-empty", "")], [("x-text", 'café, "a;b"\tc')], [("x_under", "1")]),
    *([("x-long", "v" * 9000)], [(f"x-{number}", "v") for number in range(60)], [("content-encoding", "gzip")]),
)
_UPGRADE = [("upgrade", "websocket"), ("connection", "Upgrade")]
_OF_ONE_HOP = ("connection", "keep-alive", "transfer-encoding", ":scheme")


@dataclass
class Script:
    """What one side sends."""

    fields: list = field(repr=False)
    framing: str
    """One of none, length, stream and close."""
    sizes: list
    trailers: list

    @property
    def pieces(self):
        return [BLOCK[number : number + size] for number, size in enumerate(self.sizes)]

    def send_head(self, end):
        length = [("content-length", str(sum(self.sizes)))] * (self.framing == "length")
        end.head(self.fields + length, end=self.framing == "none", until_close=self.framing == "close")

    def send_body(self, end):
        for piece in self.pieces:
            end.data(piece)
        self.send_end(end)

    def send_end(self, end):
        if self.framing != "none":
            end.end(() if end.peer_is_old else self.trailers)


@dataclass
class Exchange:
    kind: str
    request: Script
    response: Script


def exchanges(chance, client, origin, rounds):
    """Yield each kind of exchange that these two versions can have, `rounds` times, in a random order."""
    kinds = [
        kind
        for kind in KINDS * rounds
        if not (kind in _NEED_HTTP_1_1 and "1.0" in (client, origin))
        and not (kind == "websocket" and "2" in (client, origin))
        and not (kind == "hints" and origin == "1.0")
    ]
    for number, kind in enumerate(chance.sample(kinds, len(kinds))):
        request = _request(chance, kind, f"/{number}/x{chance.choice(_PATHS)}", client, origin)
        yield Exchange(kind, request, _response(chance, kind, request, origin))


def _script(chance, fields, framing):
    fields = fields + [each for group in chance.sample(_HEADERS, 2) for each in group]
    sizes = [] if framing == "none" else chance.choices(_SIZES, k=3)
    trailers = [("x-sum", "7"), ("grpc-status", "0")] if framing == "stream" and chance.random() < 0.5 else []
    return Script(fields, framing, sizes, trailers)


def _request(chance, kind, path, client, origin):
    framings = ["length"] if "1.0" in (client, origin) else ["length", "stream"]
    if kind in ("head", "304", "websocket"):
        method, framings = "HEAD" if kind == "head" else "GET", ["none"]
    elif kind in ("continue", *_EARLY, *_IN_TURNS):
        method = chance.choice(["POST", "PUT"])
    else:
        method, framings = chance.choice([("GET", ["none"]), ("DELETE", ["none"]), *[("POST", framings)] * 2])
    fields = [("cookie", "a=1"), ("cookie", "b=2")] if client == "2" else [("cookie", "a=1; b=2")]
    fields += [("expect", "100-continue")] * (kind in ("continue", "expectation refused"))
    return _script(
        chance, request_head(path, method, *fields, *_UPGRADE * (kind == "websocket")), chance.choice(framings)
    )


def _response(chance, kind, request, origin):
    statuses = {"204": "204", "304": "304", "expectation refused": "417", "early answer": "413", "websocket": "101"}
    fields = [(":status", statuses.get(kind) or chance.choice(["200", "201", "302", "404", "500"]))]
    fields += [("set-cookie", "a=1"), ("set-cookie", "b=2")]
    if kind == "websocket":
        return Script(fields + _UPGRADE, "stream", chance.choices(_SIZES, k=3), [])
    if kind in ("head", "204", "304"):
        return _script(
            chance, fields + [("content-length", "1234")] * (kind == "head" and chance.random() < 0.7), "none"
        )
    fields += [("content-type", "text/event-stream")] * (kind == "events")
    framings = ["length", "close"] if origin == "1.0" else ["length", "stream", "stream", "close"]
    if kind in (*_EARLY, "idle close"):  # The origin stays after these responses.
        framings = ["length"]
    script = _script(chance, fields, chance.choice(framings))
    if kind == "slow reader":
        script.sizes = [1_000_000] * 3
    return script


def view(message, whole=True):
    """Return what an application would see of a message, in a form that is the same in every version."""
    fields = [each for each in message.fields if each[0] not in _OF_ONE_HOP and each != ("content-length", "0")]
    seen = {"head": sorted(fields, key=lambda each: each[0]), "interim": message.interim}
    body = {"size": len(message.body), "digest": hashlib.sha256(message.body).hexdigest()}
    return seen | body | {"trailers": message.trailers, "ended": message.ended} if whole else seen


class Stage:
    """An origin and a client that play exchanges in turn, on as few connections as they can."""

    def __init__(self, client_version, origin_version):
        self.origin, self._version = Server(origin_version, self._answer), client_version
        self._client = self._exchange = None
        self._origin_views, self._client_saw = queue.Queue(), _Signal()

    def close(self):
        self.origin.close()
        if self._client:
            self._client.close()

    def play(self, exchange, proxy=None):
        """Return what the origin and the client saw. Like real clients, it retries if a kept connection was dead."""
        self._exchange = exchange
        for reused in (True, False) if self._client and self._client.reusable else (False,):
            if not reused:
                if self._client:
                    self._client.close()
                self._client = connect(self.origin, self._version, proxy)
            self._client.begin()
            with suppress(*BROKEN):
                self._ask(self._client, exchange.kind, exchange.request, exchange.response)
            if self._client.got.fields:
                break
        got = self._client.got
        assert got.fields, "there was no response"
        assert "proxy-status" not in got.headers, bytes(got.body)
        return {"client": view(got), "origin": self._origin_views.get(timeout=PATIENCE)}

    def _ask(self, client, kind, request, response):
        got = client.got
        request.send_head(client)
        if kind in _EARLY:
            if kind == "early answer":
                client.data(request.pieces[0])
            client.until()
            request.send_body(client) if kind == "late body" else client.cancel()
        elif kind in _IN_TURNS:
            self._take_turns(client, kind, request, response)
        else:
            if kind == "continue" and not client.until(lambda: got.interim).interim:
                return
            request.send_body(client)
            if not client.until(lambda: got.fields).fields:
                return
            if kind == "slow reader":
                time.sleep(0.1)
            for count in (1, 2, 3) if kind == "events" else (1,) if kind.startswith("origin") else ():
                _until_pieces(client, response, count)
                self._client_saw.give()
            client.until()
            if kind == "idle close":
                self._client_saw.give()

    def _take_turns(self, client, kind, request, response):
        """Send each piece only when the origin's answer to the one before has come."""
        if not client.until(lambda: client.got.fields).fields:
            return
        for count, piece in enumerate((response if kind == "websocket" else request).pieces, start=1):
            client.data(piece)
            if count == 3 and kind == "duplex":
                request.send_end(client)
            _until_pieces(client, response, count)
            if kind.startswith("client"):
                _break_off(client, kind)
                return
        client.end() if kind == "websocket" else client.until()

    def _answer(self, origin):
        exchange = self._exchange
        try:
            with suppress(*BROKEN):
                self._respond(origin, exchange.kind, exchange.request, exchange.response)
        finally:
            self._origin_views.put(view(origin.got, whole=exchange.kind != "early answer"))

    def _respond(self, origin, kind, request, response):
        if kind in _EARLY:
            response.send_head(origin)
            response.send_body(origin)
            origin.until()  # To close with unread bytes could destroy the response.
        elif kind in _IN_TURNS:
            self._answer_in_turns(origin, kind, request, response)
        else:
            self._answer_after_the_request(origin, kind, response)

    def _answer_after_the_request(self, origin, kind, response):
        if kind == "continue":
            origin.head([(":status", "100")])
        origin.until()
        for number in range(2 * (kind == "hints" and not origin.peer_is_old)):
            origin.head([(":status", "103"), ("link", f"</{number}.css>; rel=preload")])
        response.send_head(origin)
        for piece in response.pieces:
            origin.data(piece)
            if kind == "events" or kind.startswith("origin"):
                self._client_saw.wait()
            if kind.startswith("origin"):
                _break_off(origin, kind)
                return
        response.send_end(origin)
        if kind == "idle close":
            self._client_saw.wait()
            origin.close()

    def _answer_in_turns(self, origin, kind, request, response):
        if kind == "websocket":
            origin.until()
            origin.got.ended = False
        response.send_head(origin)
        for count, piece in enumerate(response.pieces, start=1):
            if not _until_pieces(origin, response if kind == "websocket" else request, count):
                return
            origin.data(piece)
        origin.until()
        response.send_end(origin)


def _break_off(end, kind):
    {"cancels": end.cancel, "resets": end.reset, "alerts": end.alert}[kind.split()[1]]()


def _until_pieces(end, script, count):
    size = sum(script.sizes[:count])
    return len(end.until(lambda: len(end.got.body) >= size).body) >= size


class _Signal(threading.Semaphore):
    def __init__(self):
        super().__init__(0)

    def give(self):
        self.release()

    def wait(self):
        assert self.acquire(timeout=PATIENCE), "the other side never saw what was sent"
