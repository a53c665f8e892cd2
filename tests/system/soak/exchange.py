"""Both ends of a transfer. Every byte is derived from a ticket, so that each end can detect a wrong one."""

import hashlib
import re
import threading
from collections import Counter
from contextlib import suppress
from typing import NamedTuple

from egressgate.proxy.net.stream import abort
from tests.lab import wire
from tests.lab.origins import Tcp

_REQUEST = re.compile(rb"POST /ticket/([0-9.]+)/([0-9]+)/([0-9]+)/(whole|reset|endless) HTTP/1\.1\r\n")
_ENDLESS = 2**30


class Foreign(Exception):
    """Bytes arrived that the other end did not send."""


class Ticket(NamedTuple):
    source: str
    serial: int
    size: int
    ending: str = "whole"
    """How the origin answers: `whole`, with a `reset` half-way, or `endless`."""

    def body(self, direction):
        return hashlib.shake_128(f"{self} {direction}".encode()).digest(self.size)

    def send(self, sock, authority, *, whole_url=False):
        target = f"http://{authority}" * whole_url + "/ticket/" + "/".join(map(str, self))
        sock.sendall(wire.request(target, authority, "POST", f"Content-Length: {self.size}") + self.body("up"))

    def receive(self, sock):
        head, early = _read_head(sock)
        assert head.startswith(b"HTTP/1.1 200 "), head
        if f"X-Serial: {self.serial}\r\n".encode() not in head:
            raise Foreign(f"{self} got {head}")
        self.expect(sock, "down", early)

    def expect(self, sock, direction, early):
        rest = memoryview(self.body(direction))
        while rest:
            chunk, early = early or _read(sock, len(rest)), b""
            if chunk != bytes(rest[: len(chunk)]):
                raise Foreign(f"{self}, {direction}, {len(rest)} bytes before the end")
            rest = rest[len(chunk) :]


class Origin(Tcp):
    def __init__(self, tls=None):
        self.sources = Counter()
        """Connections, by the client address on their ticket."""
        self.foreign = []
        self._counting = threading.Lock()
        super().__init__(self._talk_once, tls=tls)

    def _talk_once(self, sock):
        try:
            with suppress(EOFError):  # The client was cut off.
                self._answer(sock, self._read_ticket(sock))
        except Foreign as error:
            self.foreign.append(error)

    def _read_ticket(self, sock):
        head, early = _read_head(sock)
        if not (match := _REQUEST.match(head)):
            raise Foreign(head)
        ticket = Ticket(match[1].decode(), int(match[2]), int(match[3]), match[4].decode())
        with self._counting:
            self.sources[ticket.source] += 1
        ticket.expect(sock, "up", early)
        return ticket

    def _answer(self, sock, ticket):
        body, length = ticket.body("down"), _ENDLESS if ticket.ending == "endless" else ticket.size
        sock.sendall(f"HTTP/1.1 200 OK\r\nX-Serial: {ticket.serial}\r\nContent-Length: {length}\r\n\r\n".encode())
        if ticket.ending == "reset":
            sock.sendall(body[: len(body) // 2])
            abort(sock)
            return
        for _ in range(length // ticket.size):
            sock.sendall(body)
        if extra := sock.recv(1024):
            raise Foreign(f"{ticket} was followed by {extra}")


def _read_head(sock):
    """Return the ticket, and the bytes that came with it."""
    data = b""
    while not (end := data.find(b"\r\n\r\n") + 1):
        data += _read(sock, 1024)
        if len(data) > 4096:
            raise Foreign(data[:100])
    return data[: end + 3], data[end + 3 :]


def _read(sock, most):
    if not (data := sock.recv(most)):
        raise EOFError
    return data
