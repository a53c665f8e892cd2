import hashlib
import json
import random
import socket
import ssl
import threading
from contextlib import suppress
from dataclasses import dataclass
from http.server import SimpleHTTPRequestHandler
from urllib.parse import parse_qs, quote, urlsplit

import trustme

from tests.lab.ports import free_port

CA = trustme.CA()
BLOCK = random.Random(1).randbytes(2**20)


def pattern(size):
    """`size` bytes in blocks that all differ, so that a lost, repeated or moved one changes the digest."""
    for number, start in enumerate(range(0, size, len(BLOCK))):
        yield (number.to_bytes(8) + BLOCK[8:])[: size - start]


def digest_of(chunks):
    digest = hashlib.sha256()
    for chunk in chunks:
        digest.update(chunk)
    return digest.hexdigest()


def server_context(*names, ca=CA, alpn=()):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    ca.issue_cert(*names).configure_cert(context)
    if alpn:
        context.set_alpn_protocols(alpn)
    return context


class Tcp:
    """A server that counts its connections. Unless it is given a `talk`, it only keeps what it hears."""

    def __init__(self, talk=None, host="127.0.0.1", port=0, tls=None):
        self.connections = 0
        self.finished = 0
        self.heard = bytearray()
        self._talk, self._tls = talk or self._listen, tls
        self._socket = socket.create_server(
            (host, port or free_port()), family=socket.AF_INET6 if ":" in host else socket.AF_INET, backlog=1024
        )
        self.port = self._socket.getsockname()[1]
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self):
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                sock, _ = self._socket.accept()
                self.connections += 1
                threading.Thread(target=self._serve, args=(sock,), daemon=True).start()

    def _serve(self, sock):
        with suppress(OSError):
            sock.settimeout(120)
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            sock = self._tls.wrap_socket(sock, server_side=True) if self._tls else sock
            self._talk(sock)
        sock.close()
        self.finished += 1

    def _listen(self, sock):
        while data := sock.recv(65536):
            self.heard += data


def echo(sock):
    while data := sock.recv(65536):
        sock.sendall(data)


@dataclass
class Seen:
    method: str
    path: str
    headers: object


class Web(Tcp):
    """An HTTP origin that remembers its requests. It serves `folder`, and the routes of `Handler`."""

    def __init__(self, folder=None, handler=None, **options):
        self.requests = []
        self.release = threading.Event()
        super().__init__(lambda sock: (handler or Handler)(sock, ("", 0), self, directory=folder), **options)


class Handler(SimpleHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def parse_request(self):
        if parsed := super().parse_request():
            self.server.requests.append(Seen(self.command, self.path, self.headers))
        return parsed

    def do_GET(self):
        url = urlsplit(self.path)
        query = {key: values[0] for key, values in parse_qs(url.query).items()}
        match url.path:
            case "/":
                self.answer(b"hello")
            case "/bytes":
                self.answer(b"", length=int(query["n"]))
                for chunk in pattern(int(query["n"])):
                    self.wfile.write(chunk)
            case "/redirect":
                self.answer(b"", 302, Location=query["to"])
            case "/reflect":  # As a careless origin might.
                secret = self.headers["Authorization"] or ""
                self.send_response(302, f"Found {secret}")
                for name, value in (
                    ("Location", f"https://other.test/?t={quote(secret)}"),
                    ("X-Got", secret),
                    ("Content-Length", 0),
                ):
                    self.send_header(name, value)
                self.end_headers()
            case "/held":  # The first half at once, and the second when the test says so.
                self.answer(b"first", length=len(b"firstsecond"))
                self.server.release.wait(60)
                self.wfile.write(b"second")
            case _:
                super().do_GET()

    def do_POST(self):
        sizes = []
        digest = digest_of(sizes.append(len(chunk)) or chunk for chunk in self.body())
        self.answer(json.dumps({"size": sum(sizes), "digest": digest}).encode())

    def body(self):
        if self.headers["Transfer-Encoding"] == "chunked":
            while size := int(self.rfile.readline().strip() or b"0", 16):
                yield self.rfile.read(size)
                self.rfile.readline()
            self.rfile.readline()
            return
        left = int(self.headers["Content-Length"] or 0)
        while left and (chunk := self.rfile.read(min(left, 2**20))):
            left -= len(chunk)
            yield chunk

    def answer(self, body, status=200, length=None, **headers):
        self.send_response(status)
        for name, value in {"Content-Length": len(body) if length is None else length, **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *args):
        pass
