"""Speaking to the proxy byte by byte."""

import base64
import json
import ssl
from contextlib import suppress
from dataclasses import dataclass


@dataclass
class Reply:
    status: int
    phrase: str
    headers: dict
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)

    @property
    def outcome(self):
        return (self.status, self.json["reason"])


def read_head(sock):
    head = b""
    while not head.endswith(b"\r\n\r\n"):
        byte = sock.recv(1)
        assert byte, f"the connection ended after {head!r}"
        head += byte
    return head


def read_reply(sock, body=True):
    status_line, *lines = read_head(sock).decode().split("\r\n")[:-2]
    _, status, phrase = status_line.split(" ", 2)
    headers = {name.lower(): value for name, value in (line.split(": ", 1) for line in lines)}
    size = int(headers.get("content-length", 0)) if body else 0
    return Reply(int(status), phrase, headers, read_exactly(sock, size))


def read_exactly(sock, size):
    data = bytearray()
    while len(data) < size:
        chunk = sock.recv(min(size - len(data), 2**20))
        assert chunk, f"the connection ended after {len(data)} of {size} bytes"
        data += chunk
    return bytes(data)


def read_to_end(sock):
    """What arrives until the connection is closed or reset."""
    data = b""
    with suppress(ConnectionError, ssl.SSLError):
        while chunk := sock.recv(2**20):
            data += chunk
    return data


def echoes(sock):
    sock.sendall(b"x")
    return sock.recv(1) == b"x"


def request(target, host, method="GET", *headers):
    lines = [f"{method} {target} HTTP/1.1", *([f"Host: {host}"] if host else []), *headers]
    return ("\r\n".join(lines) + "\r\n\r\n").encode("utf-8", "surrogateescape")


def basic(agent, token):
    return f"Proxy-Authorization: Basic {base64.b64encode(f'{agent}:{token}'.encode()).decode()}"


def ask(sock, data):
    sock.sendall(data)
    return read_reply(sock)


def client_hello(name):
    """A real one, from OpenSSL."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    outgoing = ssl.MemoryBIO()
    with suppress(ssl.SSLWantReadError):
        context.wrap_bio(ssl.MemoryBIO(), outgoing, server_hostname=name).do_handshake()
    return outgoing.read()


def in_records(message, size):
    """A handshake message, cut into TLS records of `size` bytes."""
    pieces = (message[start : start + size] for start in range(0, len(message), size))
    return b"".join(b"\x16\x03\x01" + len(piece).to_bytes(2) + piece for piece in pieces)
