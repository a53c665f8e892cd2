"""Inspected HTTP/2: each request stands by itself, and nothing piles up."""

import json
import time
from contextlib import closing, suppress

import pytest
from h2.errors import ErrorCodes
from hyperframe.frame import GoAwayFrame

from tests.behaviour.test_carrying import FLAT, MiB
from tests.behaviour.test_requests import SECRET, with_secrets
from tests.lab.http2 import HOST, Origin, Peer
from tests.lab.origins import pattern, server_context
from tests.lab.process import policy_text, rule
from tests.lab.waiting import eventually

pytestmark = pytest.mark.also("mitmdump", long=True)


@pytest.fixture
def h2_origin(cleanup):
    return lambda *on_head: cleanup.enter_context(closing(Origin(*on_head)))


@pytest.fixture
def client(cleanup):
    return lambda proxy, origin: Peer(cleanup.enter_context(proxy.tls(HOST, origin.port, inspected=True, alpn=["h2"])))


def inspected(origin, **more):
    return rule(HOST, origin.port, inspect=True, **more)


def outcome(message):
    return message.status, json.loads(message.body)["reason"]


def test_bodies_and_trailers_pass_both_ways_and_the_secret_only_one(prepare, h2_origin, client):
    origin, body = h2_origin(), b"".join(pattern(5 * MiB))
    proxy = with_secrets(prepare, [inspected(origin, credential={"secret": "key"})], {"key": {"env": "THE_KEY"}})
    peer = client(proxy, origin)
    peer.send(id := peer.start("/up", "POST", end=False, headers={"authorization": "own", "te": "trailers"}), body)
    peer.head(id, {"x-sum": "7", "authorization": "own", "x-http-method-override": "DELETE"}, end=True)
    reply, (seen,) = peer.result(id), origin.requests
    assert (reply.body == body, reply.trailers) == (True, {"x-status": "0", "x-saw": "Bearer REDACTED"})
    assert (seen.headers["authorization"], seen.headers["te"]) == (f"Bearer {SECRET}", "trailers")
    assert (seen.headers[":authority"], seen.trailers) == (HOST, {"x-sum": "7"})


def test_a_refusal_ends_one_request_and_the_origin_never_sees_it(start, h2_origin, client):
    origin = h2_origin()
    proxy = start([inspected(origin, requests=["GET,POST /open/**"])])
    peer = client(proxy, origin)
    running = peer.start("/open/slow", "POST", end=False)
    assert outcome(peer.ask("/closed", "POST", end=False)) == (403, "request_not_allowed")
    assert outcome(peer.ask("/open/x", headers={":authority": "other.test"})) == (403, "name_mismatch")
    assert outcome(peer.ask("/open/../x")) == (403, "ambiguous_request")
    peer.send(running, b"still here", end=True)
    assert peer.result(running).body == b"still here"
    assert [seen.headers[":path"] for seen in origin.requests] == ["/open/slow"]
    peer.sock.close()
    assert proxy.record("close")["reason"] == "done"


@pytest.mark.parametrize(
    ("headers", "reason"),
    [
        ({":path": "/a HTTP/1.1"}, "malformed"),
        ({":path": "https://other.test/"}, "malformed"),
        ({":method": "GET /x"}, "malformed"),
        ({":scheme": "http"}, "malformed"),
        ({"x": "a\r\nb: c"}, "malformed"),
        ({"host": "other.test"}, "malformed"),
        ({"content-length": "5"}, "malformed"),
        ({"transfer-encoding": "chunked"}, "malformed"),
        ({"x": "y" * 70000}, "head_too_large"),
    ],
)
def test_what_could_be_smuggled_past_a_front_end_is_refused(start, h2_origin, client, headers, reason):
    origin = h2_origin()
    proxy = start([inspected(origin)])
    peer = client(proxy, origin)
    with suppress(OSError):
        id = peer.start(headers=headers)
        peer.until(lambda: peer.got[id].over or not peer.open)
    assert (proxy.record(verdict="deny")["reason"], origin.requests) == (reason, [])


def test_a_held_request_holds_no_other_and_no_more_than_its_window(start, h2_origin, client):
    origin = h2_origin()
    deploy = inspected(origin, id="deploy", requests=["POST /deploy/*"], approval="required")
    proxy = start([deploy, inspected(origin, id="read", requests=["GET /"])])
    peer = client(proxy, origin)
    held, given_up = (peer.start(f"/deploy/{name}", "POST", end=False) for name in ("held", "given-up"))
    entries = {entry["path"]: entry["id"] for entry in proxy.waiting(2)}
    peer.h2.reset_stream(given_up)
    assert peer.ask().body == b"hello"
    peer.send(held, b"x" * peer.h2.local_flow_control_window(held))
    assert (peer.ask().body, peer.h2.local_flow_control_window(held)) == (b"hello", 0)
    proxy.record(verdict="deny", reason="reset")
    for id in entries.values():
        proxy.call(f"approvals/{id}/approve")
    peer.send(held, b"y" * MiB, end=True)
    assert peer.result(held).body.endswith(b"x" + b"y" * MiB)
    assert [seen.headers[":path"] for seen in origin.requests] == ["/", "/", "/deploy/held"]


def test_each_request_pays_from_its_own_rules_budget(start, h2_origin, client):
    origin = h2_origin()
    small = inspected(origin, id="small", requests=["POST /small"], limits={"upload": "100KiB/hour"})
    proxy = start([small, inspected(origin, id="free", requests=["POST /free"])])
    peer = client(proxy, origin)
    limited, free = peer.start("/small", "POST", end=False), peer.start("/free", "POST", end=False)
    eventually(lambda: len(origin.requests) == 2)
    peer.send(limited, b"x" * 4 * MiB)
    peer.send(free, b"x" * MiB, end=True)
    assert (outcome(peer.result(limited)), len(peer.result(free).body)) == ((429, "upload_limit"), MiB)
    (seen,) = (seen for seen in origin.requests if seen.headers[":path"] == "/small")  # Either may arrive first.
    assert eventually(lambda: seen.reset) == ErrorCodes.CANCEL
    assert (len(seen.body) <= 100 * 1024, seen.ended) == (True, False)


def test_a_running_request_that_loses_its_rule_is_cut_though_a_later_one_holds(start, h2_origin, client):
    origin = h2_origin()
    both = [inspected(origin, id=name, requests=[f"* /{name}"]) for name in ("a", "b", "c")]
    proxy = start(both)
    peer = client(proxy, origin)
    peer.start("/a", "POST", end=False)
    assert [peer.ask(path).status for path in ("/c", "/b")] == [200, 200]
    proxy.reload(policy_text(both[:2]))
    assert peer.ask("/b").status == 200
    proxy.reload(policy_text(both[1:2]))
    assert proxy.record("close")["reason"] == "revoked"


def test_a_stalled_download_slows_its_origin_and_no_other_request(start, h2_origin, client):
    size, sent = 96 * MiB, []

    def download(peer, id):
        peer.head(id, {":status": "200"})
        for chunk in pattern(size):
            peer.send(id, chunk)
            sent.append(len(chunk))
        peer.send(id, b"", end=True)
        return True

    origin = h2_origin(download)
    proxy = start([inspected(origin, requests=["GET /"])])
    peer, before = client(proxy, origin), proxy.peak_memory()
    peer.stalled.add(id := peer.start())
    peer.until(lambda: peer.got[id].body)
    time.sleep(1.5)
    assert (peer.ask("/other").status, sum(sent) < 4 * MiB) == (403, True)
    peer.h2.increment_flow_control_window(2**30, id)  # Now only TCP holds it back.
    peer.flush()
    time.sleep(1.5)
    assert sum(sent) < 32 * MiB
    assert peer.result(id).body == b"".join(pattern(size))
    assert proxy.peak_memory() - before < FLAT


def test_an_origin_that_takes_nothing_stalls_the_upload(start, h2_origin, client):
    origin = h2_origin(lambda peer, id: peer.stalled.add(id))
    proxy = start([inspected(origin)])
    peer, before = client(proxy, origin), proxy.peak_memory()
    peer.sock.settimeout(1.5)
    with pytest.raises(TimeoutError):
        peer.send(peer.start("/", "POST", end=False), bytes(96 * MiB))
    assert proxy.peak_memory() - before < FLAT


def test_held_requests_that_are_reset_leave_nothing_behind(start, h2_origin, client, dns):
    origin, dns.answers[HOST] = h2_origin(), "silence"
    proxy = start([inspected(origin, requests=["GET /"])], dns_timeout="1m")
    peer, before = client(proxy, origin), proxy.peak_memory()
    peer.start()
    eventually(lambda: dns.lookups(HOST))
    for _ in range(1500):
        peer.h2.reset_stream(peer.start())
    peer.h2.ping(b"the last")
    peer.flush()
    peer.until(lambda: peer.pinged_back)
    assert peer.ask("/refused").status == 403
    assert (proxy.peak_memory() - before < FLAT, dns.lookups(HOST), origin.connections) == (True, 1, 0)


@pytest.mark.parametrize("then_reset", [False, True])
def test_an_answer_before_the_end_of_the_request_arrives_whole(start, h2_origin, client, then_reset):
    def early(peer, id):
        peer.head(id, {":status": "103"})
        peer.head(id, {":status": "413"})
        peer.send(id, b"x" * 300_000, end=True)
        if then_reset:
            peer.h2.reset_stream(id)
            peer.flush()
        return True

    origin = h2_origin(early)
    reply = client(start([inspected(origin)]), origin).ask("/", "POST", end=False)
    assert (reply.status, len(reply.body), reply.ended) == (413, 300_000, True)


def test_a_polite_goaway_lets_requests_finish_and_the_next_gets_a_new_connection(start, h2_origin, client):
    def leave(peer, id):
        peer.sock.sendall(GoAwayFrame(last_stream_id=id).serialize())
        peer.head(id, {":status": "200"})
        peer.send(id, b"last", end=True)
        return True

    origin = h2_origin(leave)
    peer = client(start([inspected(origin)]), origin)
    assert [peer.ask().body for _ in range(3)] == [b"last"] * 3
    eventually(lambda: origin.finished == origin.connections == 3)


def test_an_origin_that_fails_is_a_502(start, h2_origin, client):
    origin = h2_origin(lambda peer, id: peer.sock.close() or True)
    assert outcome(client(start([inspected(origin)]), origin).ask()) == (502, "origin_error")


def test_a_client_that_also_offers_http1_gets_that(start, web):
    origin = web(tls=server_context(HOST, alpn=["h2", "http/1.1"]))
    with start([inspected(origin)]).tls(HOST, origin.port, inspected=True, alpn=["h2", "http/1.1"]) as sock:
        assert sock.selected_alpn_protocol() == "http/1.1"


def test_sigterm_lets_a_running_request_finish(start, h2_origin, client):
    origin = h2_origin()
    proxy = start([inspected(origin)], drain_timeout="2m")
    peer = client(proxy, origin)
    id = peer.start("/", "POST", end=False)
    eventually(lambda: origin.requests)
    proxy.process.terminate()
    eventually(lambda: proxy.admin("/readyz").status_code == 503)
    assert peer.ask().reset == ErrorCodes.REFUSED_STREAM
    peer.send(id, b"done", end=True)
    assert (peer.result(id).body, proxy.process.wait(20)) == (b"done", 0)
