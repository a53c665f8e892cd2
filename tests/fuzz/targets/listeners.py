"""The first bytes of a connection, which mean the same however they are cut into packets; and DNS queries."""

import re
import socket
from ipaddress import ip_address
from types import SimpleNamespace

from dnslib import DNSRecord
from mitmproxy.proxy.layers.tls import parse_client_hello

from egressgate.proxy.listeners.dns import DnsStub
from egressgate.proxy.listeners.preface import HelloReader
from egressgate.proxy.policy.agents import NOBODY
from egressgate.proxy.policy.destination import Destination, Malformed, decode, parse_destination, parse_host
from egressgate.proxy.policy.load.document import Node
from egressgate.proxy.policy.load.entries import read_allows
from egressgate.proxy.policy.policy import Policy
from tests.fuzz.scripted import ask_for_tunnel
from tests.fuzz.target import taken, target
from tests.lab.wire import client_hello, in_records

_PROXY = ip_address("192.0.2.1")


def _however_cut(data):
    whole = ask_for_tunnel(data, 2**14)
    assert ask_for_tunnel(data, 1) == ask_for_tunnel(data, 7) == whole
    return whole


@target(
    "CONNECT a.test:443 HTTP/1.1\r\nHost: a.test:443\r\n\r\n",
    "\r\nCONNECT [::1]:1 HTTP/1.0\nProxy-Authorization: Basic YTpi\n\nearly",
    words="\r CONNECT HTTP/1.1 proxy-authorization: @ [ ]",
)
def connect_head(data):
    if data.startswith(b"\5") or not (asked := _however_cut(data)):
        return False
    request, early = asked
    head, rest = re.split(rb"\n\r?\n", data.lstrip(b"\r\n"), maxsplit=1)
    assert early == rest
    assert head.startswith(b"CONNECT ")
    assert request.destination == parse_destination(decode(head.split(b" ")[1]))
    assert (request.authorization is not None) == (b"\nproxy-authorization:" in head.lower())
    return True


@target(
    b"\5\1\0" + b"\5\1\0\3\6a.test\1\xbb" + b"early",
    b"\5\2\0\2" + b"\1\2ci\3key" + b"\5\1\0\1\xc0\0\2\1\0\x50",
    b"\5\1\0" + b"\5\1\0\4" + bytes(10) + b"\xff\xff\x0a\0\0\1\0\x16",
)
def socks(data):
    if not (asked := _however_cut(data)) or not data.startswith(b"\5"):
        return False
    request, early = asked
    assert (request.destination, early) == _read_socks(data)
    return True


def _read_socks(data):
    """RFC 1928 and 1929 by offsets, for bytes that are known to be whole."""
    at = 2 + data[1]
    if 2 in data[2:at]:
        at += 2 + data[at + 1]
        at += 1 + data[at]
    assert data[at : at + 3] == b"\5\1\0"
    kind, at = data[at + 3], at + 4
    end = at + {1: 4, 3: 1 + data[at], 4: 16}[kind]
    family = {1: socket.AF_INET, 4: socket.AF_INET6}.get(kind)
    host = socket.inet_ntop(family, data[at:end]) if family else decode(data[at + 1 : end])
    return Destination(parse_host(host), int.from_bytes(data[end : end + 2])), data[end + 2 :]


@target(client_hello("a.test"), client_hello(None), in_records(client_hello("b.a.test")[5:], 100))
def hello(data):
    if not (whole := _read_hello(data, [len(data)])):
        assert not _read_hello(data, [*range(0, len(data), 13), len(data)])
        return False
    assert _read_hello(data, [*range(0, len(data), 13), len(data)]).server_name == whole.server_name
    # mitmproxy also parses what we skip, such as ALPN, so it may refuse what we take.
    if theirs := taken(parse_client_hello, data, refusal=ValueError):
        names = [body[5:].decode("latin-1") for kind, body in theirs.extensions if kind == 0]
        assert names == ([] if whole.server_name is None else [whole.server_name])
        assert theirs.sni in (None, whole.server_name)
    return True


def _read_hello(data, ends):
    reader = HelloReader()
    return reader if taken(any, (reader.complete(data[:end]) for end in ends), refusal=Malformed) else None


class _Queries(list):
    """A gate that allows one name, and keeps what it would record."""

    policy = Policy(read_allows(Node(1, "a.test"), "egress.yaml"), [])
    store = SimpleNamespace(tokens=SimpleNamespace(bound_to=lambda client, now: None))
    services = SimpleNamespace(
        judge=SimpleNamespace(check_controls=lambda *arguments: None, subject=lambda token: NOBODY)
    )
    recorder = property(lambda self: self)

    def queried(self, who, decision, kind):
        self.append(decision.host if kind else None)


def _query(name, kind):
    return b"\0\7" + DNSRecord.question(name, kind).pack()[2:]


@target(_query("A.test", "A"), _query("a.test", "AAAA"), _query("x.b.test", "TXT"), words=b"\xc0\x0c \xc0\0")
def dns_query(data):
    recorded = _Queries()
    answer = DnsStub(recorded, _PROXY)._answer("127.0.0.1", data)
    (name,) = recorded
    if answer is None:
        assert len(data) < 12 or data[2] & 0x80
        return False
    assert not data[2] & 0x80, "an answer was answered"
    reply = DNSRecord.parse(answer[:4] + bytes(8) if name and not re.fullmatch(r"[\w.-]+", name) else answer)
    assert (reply.header.id, reply.header.qr) == (int.from_bytes(data[:2]), 1)
    assert [str(record.rdata) for record in reply.rr] in ([], [str(_PROXY)] * (name == "a.test"))
    assert len(answer) <= 512
    if reply.questions:
        assert (b".".join(reply.q.qname.label).decode().lower() or ".") == name
    return name
