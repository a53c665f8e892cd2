"""What counts as a delivery, and how long and how much a receiver may answer."""

import time
from contextlib import closing

import pytest

from egressgate.proxy.audit.export.exporter import CollectorSink, Rejected, Unavailable
from egressgate.proxy.audit.export.jobs import to_collector
from egressgate.proxy.audit.export.options import OtelVariables
from egressgate.proxy.audit.export.otlp import Receipt
from egressgate.proxy.net.client import CallFailed, HttpClient, HttpRoute
from tests.lab.collector import JSON, PROTOBUF, Answer, Collector

RECORDS = [
    {"seq": seq, "event": "policy", "action": "loaded", "time": "2027-01-01T00:00:00.000Z", "hash": f"{seq}"}
    for seq in (1, 2)
]
PAGE = b"\n<!DOCTYPE html>\n<html><head><title>Sign in</title></head><body>Sign in to go on.</body></html>"


@pytest.fixture(params=["http/protobuf", "http/json"])
def send(request, cleanup):
    collector = cleanup.enter_context(closing(Collector()))
    more = {"OTEL_EXPORTER_OTLP_PROTOCOL": request.param, "OTEL_EXPORTER_OTLP_HEADERS": "a=Bearer%20hunter2hunter2"}
    otlp = OtelVariables(collector.environment | more).wanted("on")
    sink = CollectorSink(to_collector(otlp, HttpRoute(otlp.url)))

    def send(status, media_type, body):
        collector.answer = lambda logs: Answer(status, page=(media_type, body))
        return sink.send(RECORDS)

    return send


def test_only_a_collectors_answer_is_a_delivery(send):
    for answer in [
        ("text/html", PAGE),
        ("TEXT/HTML; charset=utf-8", b""),
        ("application/xhtml+xml", b"{}"),
        (PROTOBUF, PAGE),
        (JSON, PAGE),
        ("", PAGE),
        ("text/plain", b"hi"),
        (JSON, b"[]"),
        (JSON, b'{"error": "sign in"}'),
        (JSON, b'{"partialSuccess": {"rejectedLogRecords": 1e400}}'),
        (JSON, b'{"partialSuccess": {"rejectedLogRecords": "%s"}}' % (b"9" * 5000)),
        (JSON, b'{"a":' * 10_000),
        (JSON, b"{}" + b" " * 2**16),
    ]:
        with pytest.raises(Unavailable, match="answered 200 with a ") as caught:
            send(200, *answer)
        assert caught.type is Unavailable, answer  # No record is suspected, so none is given up.


def test_what_real_back_ends_answer_is_understood(send):
    for answer, receipt in [
        ((200, PROTOBUF, b""), Receipt()),
        ((200, PROTOBUF, b"\n\x00"), Receipt()),
        ((202, "", b""), Receipt()),
        ((200, JSON, b'{"partialSuccess": {}, "later": 1}'), Receipt()),
        ((200, "text/plain", b"OK"), Receipt()),
        ((200, JSON, b"\n\x07\x08\x01\x12\x03old"), Receipt(1, '"old"')),
        ((200, JSON, b'{"partialSuccess": {"rejectedLogRecords": "99", "errorMessage": "no"}}'), Receipt(2, '"no"')),
        ((200, JSON, b'{"partialSuccess": {"rejectedLogRecords": -1}}'), Receipt()),
    ]:
        assert send(*answer) == receipt, answer


def test_the_reason_for_a_failure_is_quoted_as_bounded_text_without_the_key(send):
    for answer, ending in [
        ((PROTOBUF, b"\x08\x03\x12\x09no tenant\x1a\x00"), ', and said "no tenant"'),
        ((JSON, b'{"code": 3, "message": "bad\\n\\u001b[2J"}'), ', and said "bad\\n\\x1b[2J"'),
        (("text/plain", b"Bearer hunter2hunter2 is unknown\n"), ', and said "Bearer [hidden] is unknown"'),
        (("text/plain", b"x" * 100_000), f', and said "{"x" * 500}..."'),
        (("text/html", PAGE), ""),
    ]:
        with pytest.raises(Rejected) as caught:
            send(400, *answer)
        assert str(caught.value).partition("answered 400")[2] == ending


@pytest.mark.parametrize("start", [b"HTTP/1.1 200 OK\r\nX: ", b"HTTP/1.1 200 OK\r\nContent-Length: 9999\r\n\r\n"])
def test_a_receiver_that_answers_byte_by_byte_is_given_up_at_the_deadline(tcp, start):
    def trickle(sock):
        sock.recv(4096)
        sock.sendall(start)
        for _ in range(200):
            time.sleep(0.05)
            sock.sendall(b"x")
        finished.append(True)

    finished = []
    with pytest.raises(CallFailed, match=r"did not answer within 0\.5 s"):
        HttpClient(HttpRoute(f"http://127.0.0.1:{tcp(trickle).port}/", timeout=0.5)).request("POST", b"", {})
    assert not finished


def test_retry_after_is_bounded(cleanup):
    collector = cleanup.enter_context(closing(Collector()))
    waits = {"9" * 400: 300, "9" * 5000: 0, "0" * 5000: 0, "-1": 0, "nan": 0, "Fri, 31 Dec 9999 23:59:59 GMT": 300}
    for text, seconds in waits.items():
        collector.answer = lambda logs, text=text: Answer(429, retry_after=text)
        assert (
            HttpClient(HttpRoute(collector.url)).request("POST", b"", {"content-type": PROTOBUF}).retry_after == seconds
        ), text[:40]
