"""Heavy clients of every content rule, the origin that they talk to, and a quiet neighbour."""

import gzip
import json
import random
import socket
import ssl
import threading
import zlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import cache
from typing import NamedTuple

import brotli

from egressgate.proxy.content.streams import zstd
from tests.lab.endpoints import ALPN, HOST, Server, endpoint, fetch, inspected, request_head
from tests.lab.process import policy_text

MiB = 2**20
SECRET = "a-secret-of-the-proxys-own"
JSON, EVENTS, RPC = "application/json", "text/event-stream", "application/grpc"
LONG_PATIENCE = 120
CODINGS = {
    "identity": bytes,
    "gzip": lambda data: gzip.compress(data, 1),
    "deflate": lambda data: zlib.compress(data, 1),
    "br": lambda data: brotli.compress(data, quality=2, lgwin=24),
    "zstd": zstd.compress,
}
RULES = {
    "/app.git/git-receive-pack": {"git": {"repos": ["app"], "push": ["refs/heads/**"]}, "ignore_case": True},
    "/graphql": {"graphql": {"query": ["*"], "mutation": ["createIssue"], "own": ["updateIssue.id"]}},
    "/mcp": {"mcp": {"tools": ["read_*"]}},
    "/v1/messages": {"model": {"api": "anthropic", "models": ["small"]}},
    "/v1/chat/completions": {"model": {"api": "openai", "models": ["small"]}, "limits": {"tokens": "1000000000/day"}},
    "/scan": {"scan": "secrets"},
    "/redact": {"scan": "redact"},
}


class Content(NamedTuple):
    data: bytes = b"{}"
    media: str = JSON
    coding: str = "identity"

    def on_the_wire(self):
        """Return its headers and its bytes."""
        data = _encoded(self.data, self.coding)
        coding = [("content-encoding", self.coding)] * (self.coding != "identity")
        return [("content-type", self.media), ("content-length", str(len(data))), *coding], data


class Call(NamedTuple):
    path: str
    request: Content
    response: Content = Content()


@cache
def _encoded(data, coding):
    return CODINGS[coding](data)


def as_json(value):
    return Content(json.dumps(value).encode())


def text(size):
    """It compresses well, but not so well that a scan refuses it."""
    line = " ".join(f"{word:x}" for word in random.Random(1).choices(range(2**16), k=3000))
    return (line * (size // len(line) + 1))[:size]


def push(refs, pack=b""):
    lines = [f"{'0' * 40} {'1' * 40} refs/heads/{number}".encode() for number in range(refs)]
    lines[0] += b"\0report-status"
    packets = b"".join(b"%04x%s" % (len(line) + 4, line) for line in lines)
    return Content(packets + b"0000PACK" + pack, "application/x-git-receive-pack-request")


def request_to(path, bulk="", parts=1):
    """Return a request that the rule for this path allows, with this text in it and this many parts."""
    if "git" in path:
        return push(parts, bulk.encode())
    if path == "/graphql":
        fields = " ".join(f"f{number}" for number in range(parts))
        return as_json({"query": f"mutation {{ createIssue {{ {fields} }} }}", "variables": {"text": bulk}})
    if path == "/mcp":
        return as_json({"jsonrpc": "2.0", "id": bulk, "method": "tools/list", "params": {"_meta": [{}] * parts}})
    if path == "/scan" and parts > 1:
        return Content(b"\0\0\0\0\1x" * parts, RPC)
    messages = [{"role": "user", "content": bulk}] + [{"role": "user", "content": "x"}] * (parts - 1)
    return as_json({"model": "small", "max_tokens": 1, "stream": True, "messages": messages})


def answer_to(path, bulk="", parts=1):
    """Return an answer that the rule for this path reads, and has no cause to change."""
    if parts > 1 and path != "/graphql":
        return Content(b'data: {"result":{"tools":[{"name":"read_a"}]}}\n\n' * parts, EVENTS)
    value = {"id": "a", "result": {"tools": [{"name": "read_a", "description": bulk}] * parts}}
    return Content(json.dumps(value, separators=(",", ":")).encode())


class Crowd:
    """One proxy with every rule, each under a credential. `go` holds every transfer back until it is set."""

    def __init__(self, prepare, cleanup, version, *other_rules, **settings):
        self.version, self._cleanup = version, cleanup
        self.calls, self.received, self.go = [], {}, threading.Event()
        self.origin = cleanup.enter_context(closing(Server(version, self._answer)))
        rules = {"/quiet": {"mcp": {}}, **RULES}
        allow = [
            inspected(self.origin, id=f"rule-{number}", requests=[f"POST {path}"], credential={"secret": "key"}, **more)
            for number, (path, more) in enumerate(rules.items())
        ]
        self.proxy = proxy = prepare(text=policy_text([*allow, *other_rules]), **settings)
        (proxy.folder / "secrets.yaml").write_text("secrets: {key: {env: KEY}}")
        proxy.environment["KEY"], proxy.settings["secrets"] = SECRET, proxy.folder / "secrets.yaml"
        proxy.start()
        self._trust = ssl.create_default_context(cafile=proxy.ca)
        self._trust.set_alpn_protocols(ALPN[version])
        self._neighbour = self.connect("127.0.0.1")
        cleanup.callback(self.go.set)
        cleanup.callback(_encoded.cache_clear)
        self.run([Call(path, request_to(path)) for path in RULES])  # What is loaded at first use is not growth.
        self._before = proxy.peak_memory()

    @property
    def growth(self):
        return self.proxy.peak_memory() - self._before

    @property
    def held(self):
        return self.proxy.metric("egress_held_bytes")

    def connect(self, address):
        """Each address is another client."""
        sock = self.proxy.tunnel(HOST, self.origin.port, source=address)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**17)
        client = endpoint(self._trust.wrap_socket(sock, server_hostname=HOST), self.version)
        client.sock.settimeout(LONG_PATIENCE)
        return self._cleanup.enter_context(closing(client))

    def ask_quietly(self):
        ping = as_json({"jsonrpc": "2.0", "id": 1, "method": "ping"}).data
        assert fetch(self._neighbour, "/quiet", "POST", ("content-type", JSON), body=ping).body == b"{}"

    def run(self, calls, clients=1, meanwhile=lambda: None, has_neighbour=True):
        """Make the calls at once, and check that both ends get all of each. Return how often the neighbour was served.

        The transfers stall until `meanwhile` returns: each origin has not begun to read, nor each client.
        """
        first = len(self.calls)
        self.calls += calls
        for call in calls:
            call.request.on_the_wire(), call.response.on_the_wire()
        ends = [self.connect(f"127.0.0.{2 + at % clients}") for at in range(len(calls))]
        self.go.clear()
        with ThreadPoolExecutor(len(calls)) as pool:
            replies = [pool.submit(self._call, first + at, ends[at]) for at in range(len(calls))]
            try:
                meanwhile()
            finally:
                self.go.set()
            served = 0
            while has_neighbour and not all(reply.done() for reply in replies):
                self.ask_quietly()
                served += 1
        for number, reply in enumerate(replies, first):
            self._check(number, reply.result())
        return served

    def send(self, number, client):
        fields, data = self.calls[number].request.on_the_wire()
        client.begin()
        client.head(request_head(self.calls[number].path, "POST", ("x-call", str(number)), *fields))
        client.data(data)
        client.end()

    def _call(self, number, client):
        self.send(number, client)
        self.go.wait()
        with closing(client):
            return client.until()

    def _check(self, number, reply):
        path, request, response = self.calls[number]
        about = (path, request.coding, response.coding, bytes(reply.body[:300]))
        assert (reply.status, reply.ended, "proxy-status" in reply.headers) == (200, True, False), about
        is_whole = reply.body == (response.on_the_wire()[1] if "content-encoding" in reply.headers else response.data)
        assert is_whole, about
        size, is_encoded = self.received[number]
        if "chat" not in path:  # That one gains a request for its usage.
            assert size == len(request.on_the_wire()[1] if is_encoded else request.data), about

    def _answer(self, origin):
        headers, response = origin.got.headers, Content()
        origin.sock.settimeout(LONG_PATIENCE)
        if "x-call" in headers:
            _, request, response = self.calls[number := int(headers["x-call"])]
            if len(request.data) > MiB:
                self.go.wait()
            self.received[number] = len(origin.until().body), "content-encoding" in headers
        if origin.until().ended:
            origin.got.body.clear()
            fields, data = response.on_the_wire()
            origin.head([(":status", "200"), *fields])
            origin.data(data)
            origin.end()
