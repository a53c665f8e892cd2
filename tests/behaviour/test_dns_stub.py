import socket
import struct

import pytest
from dnslib import RCODE, DNSLabel, DNSQuestion, DNSRecord

from tests.lab.process import rule

pytestmark = pytest.mark.also("mitmdump")


def endpoint(proxy):
    return "127.0.0.1", int(proxy.dns.rpartition(":")[2])


def test_every_query_is_recorded_and_none_is_forwarded(start, dns):
    proxy = start([rule("allowed.test", 443)], dns_listen="127.0.0.1:0")
    questions = [("Allowed.Test", "A", False), ("c2VjcmV0.evil.test", "TXT", False), ("tcp.evil.test", "AAAA", True)]
    for name, kind, tcp in questions:
        query = DNSRecord.question(name, kind)
        reply = DNSRecord.parse(query.send(*endpoint(proxy), tcp=tcp, timeout=20))
        assert (reply.header.id, reply.header.rcode, reply.rr) == (query.header.id, RCODE.NXDOMAIN, [])
        assert proxy.record("dns", host=name.lower(), type=kind, reason="direct_dns", client="127.0.0.1")
    assert dns.questions == []
    assert proxy.metric("egress_dns_queries_total", reason="direct_dns") == 3


def test_hostile_queries_stay_text_and_answers_are_not_answered(start):
    proxy = start(dns_listen="127.0.0.1:0")
    header = struct.pack("!6H", 7, 0x0100, 1, 0, 0, 0)
    odd = DNSRecord(q=DNSQuestion(DNSLabel([b"\x1b[2J\n", b"test"]))).pack()
    answer = DNSRecord.question("a.test").reply().pack()
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as sock:
        sock.settimeout(20)
        sock.connect(endpoint(proxy))
        for unanswered in (b"", b"short", answer):
            sock.send(unanswered)
        for malformed in (header, header + b"\xc0\x0c\0\1\0\1", header + b"\x50" + bytes(100)):
            sock.send(malformed)
            assert struct.unpack("!2H", sock.recv(512)[:4]) == (7, 0x8000 | RCODE.FORMERR)
        sock.send(odd)
        assert DNSRecord.parse(sock.recv(512)).header.rcode == RCODE.NXDOMAIN
    assert len(proxy.records("dns", reason="malformed")) == 6
    assert proxy.record("dns", reason="direct_dns")["host"].isprintable()


def test_allowed_lookups_leave_the_next_refusals_their_details(namespace, start):
    proxy = start([rule("allowed.test", 443)], dns_listen="127.0.0.1:53", audit_refusal_burst=100)
    for name in ["allowed.test"] * 1300 + ["other.test"]:
        DNSRecord.question(name).send(*endpoint(proxy), timeout=20)
    proxy.connect("other.test:443")
    proxy.stop()
    for record in (proxy.record("dns", host="other.test", type="A"), proxy.record(host="other.test", method="CONNECT")):
        assert ("No rule allows it" in record["detail"], "count" in record) == (True, False)
    counts = [record.get("count", 1) for record in proxy.records("dns", verdict="allow")]
    assert sum(counts) == 1300 > len(counts)


def test_a_flood_of_queries_is_recorded_as_counts(start):
    proxy = start(dns_listen="127.0.0.1:0", audit_refusal_burst=10)
    for number in range(500):
        DNSRecord.question(f"name-{number}.test").send(*endpoint(proxy), timeout=20)
    proxy.stop()
    assert sum(record.get("count", 1) for record in proxy.records("dns")) == 500
    assert len(proxy.records("dns")) < 400
