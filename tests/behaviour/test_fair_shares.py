"""A request or a client that stalls, floods or waits costs the others nothing, and each rule has its own bytes."""

import json
import time
from contextlib import closing, suppress

import pytest
from hyperframe.frame import HeadersFrame, PingFrame, RstStreamFrame

from tests.behaviour.test_carrying import FLAT, MiB
from tests.lab.endpoints import BROKEN, PAIRS, Server, connect, fetch, inspected, open_streams, request_head, say_hello
from tests.lab.http2 import HOST, Origin, Peer
from tests.lab.origins import BLOCK, server_context
from tests.lab.process import egressgate
from tests.lab.waiting import eventually

STALLED = 12
COUNT_DECISIONS = """
from egressgate.proxy.policy.policy import Policy
decide, tally = Policy.decide, open("decisions", "ab", buffering=0)
Policy.decide = lambda *arguments, **options: tally.write(b".") and decide(*arguments, **options)
"""


def until_still(progress):
    """Call `progress` until it returns the same for a while. If that is too early, a test is weaker but passes."""
    before, now = None, progress()
    while now != before:
        time.sleep(0.15)
        before, now = now, progress()


def fill_windows(peer, ids):
    """Send all that flow control allows on these streams, and return how much that was."""
    peer.read_if_ready()
    total = 0
    for id in ids:
        while size := min(peer.h2.local_flow_control_window(id), 2**14):
            peer.h2.send_data(id, BLOCK[:size])
            peer.flush()
            total += size
    return total


def serve_streams(sock):
    """An HTTP/2 origin that never ends /bytes, never reads /deaf, and answers the rest once they are whole."""
    peer, answered, downloads = Peer(sock, client=False), set(), []
    while peer.open:
        peer.read()
        for id, request in list(peer.got.items()):
            path = request.headers.get(":path", "")
            if path == "/deaf":
                peer.stalled.add(id)
            elif request.ended and id not in answered:
                answered.add(id)
                peer.head(id, {":status": "200"})
                if path.startswith("/bytes"):
                    downloads.append(id)
                else:
                    peer.send(id, json.dumps({"size": len(request.body)}).encode(), end=True)
        for id in downloads:
            while size := min(peer.h2.local_flow_control_window(id), 2**14):
                peer.h2.send_data(id, BLOCK[:size])
        peer.flush()


@pytest.fixture(params=["1.1", "2"])
def origin(request, web, tcp):
    if request.param == "2":
        return tcp(serve_streams, tls=server_context(HOST, alpn=["h2"]))
    return web(tls=server_context(HOST))


def assert_others_flow(peer):
    peer.send(upload := peer.start("/", "POST", end=False, headers={"content-length": str(MiB)}), BLOCK, end=True)
    assert json.loads(peer.result(upload).body)["size"] == MiB
    download = peer.start(f"/bytes?n={2**30}")
    peer.until(lambda: len(peer.got[download].body) > 4 * MiB)


def test_unread_downloads_stop_no_other_stream(start, origin):
    peer = open_streams(start([inspected(origin)]), origin)
    with peer.sock:
        peer.stalled.update(ids := [peer.start(f"/bytes?n={2**30}") for _ in range(STALLED)])
        peer.until(lambda: all(len(peer.got[id].body) == 2**16 - 1 for id in ids))
        time.sleep(0.3)  # For the proxy to take all that it will.
        assert_others_flow(peer)


def test_uploads_that_wait_for_approval_stop_no_other_stream(start, origin):
    held = inspected(origin, id="held", requests=["POST /held"], approval="required")
    proxy = start([held, inspected(origin, id="free", requests=["* /**"])])
    peer = open_streams(proxy, origin)
    with peer.sock:
        ids = [peer.start("/held", "POST", end=False) for _ in range(STALLED)]
        proxy.waiting(STALLED)
        until_still(lambda: fill_windows(peer, ids))
        assert_others_flow(peer)


def test_uploads_that_the_origin_does_not_read_stop_no_other_stream(start, tcp):
    origin = tcp(serve_streams, tls=server_context(HOST, alpn=["h2"]))
    peer = open_streams(start([inspected(origin)]), origin)
    with peer.sock:
        ids = [peer.start("/deaf", "POST", end=False) for _ in range(STALLED)]
        until_still(lambda: fill_windows(peer, ids))
        assert_others_flow(peer)


@pytest.mark.parametrize(("client_version", "origin_version"), PAIRS)
def test_memory_does_not_grow_with_a_transfer(start, cleanup, client_version, origin_version):
    blocks, received = 40, []

    def send(end, head):
        end.head(head)
        for _ in range(blocks):
            end.data(BLOCK)
        end.end()

    def receive_late(end):
        time.sleep(0.3)  # A proxy with no back-pressure takes the body meanwhile.
        received.append((len(end.until().body), end.got.ended))

    def answer(origin):
        if origin.got.headers[":method"] == "GET":
            say_hello(origin)
        else:
            receive_late(origin)
            send(origin, [(":status", "200")])

    origin = cleanup.enter_context(closing(Server(origin_version, answer)))
    proxy = start([inspected(origin)])
    with closing(connect(origin, client_version, proxy)) as client:
        assert fetch(client).status == 200
        before = proxy.peak_memory()
        client.begin()
        send(client, request_head("/", "POST"))
        receive_late(client)
    assert received == [(blocks * MiB, True)] * 2
    assert proxy.peak_memory() - before < FLAT


def test_a_client_that_starts_and_cancels_requests_is_slowed_or_closed_alone(start, cleanup):
    """Time is told in another client's requests: the flood must not be served whole before fifty of them."""
    origin, count = cleanup.enter_context(closing(Origin())), 10_000
    proxy = start([inspected(origin, requests=["GET /**"])])
    flooder, other = open_streams(proxy, origin), open_streams(proxy, origin)
    assert (flooder.ask().status, other.ask().status) == (200, 200)
    head = b"\x82\x87\x84\x01" + bytes([len(HOST)]) + HOST.encode()  # GET https://HOST/, in HPACK.
    frames = [
        frame.serialize()
        for id in range(3, 3 + 2 * count, 2)
        for frame in (HeadersFrame(id, head, flags=["END_HEADERS", "END_STREAM"]), RstStreamFrame(id, 8))
    ]
    flooder.h2.highest_outbound_stream_id = 1 + 2 * count
    with suppress(*BROKEN):
        flooder.sock.sendall(b"".join(frames) + PingFrame(0, b"the last").serialize())
    assert {other.ask().status for _ in range(50)} == {200}
    with suppress(*BROKEN):
        flooder.read_if_ready()
    assert (flooder.pinged_back, len(proxy.records()) < count / 2) == (False, True)


def test_waiting_for_approval_is_bounded_for_each_agent_and_costs_nothing(start, cleanup):
    origin = cleanup.enter_context(closing(Origin()))
    proxy = start([inspected(origin, approval="required")], max_approvals=2, prelude=COUNT_DECISIONS)

    def client(agent):
        sock = proxy.tls(HOST, origin.port, inspected=True, alpn=["h2"], headers=[proxy.login(agent)])
        return Peer(cleanup.enter_context(sock))

    first, second, other = client("a"), client("a"), client("b")
    waiting = [first.start() for _ in range(20)]
    proxy.waiting(20)
    refused = second.ask()
    assert (refused.status, json.loads(refused.body)["reason"]) == (429, "too_many_approvals")
    other.start()
    proxy.waiting(21)
    first.h2.reset_stream(waiting.pop())
    first.flush()
    proxy.waiting(20)
    late = second.start()  # The request that left has made room.
    entries = proxy.waiting(21)

    decisions = (proxy.folder / "decisions").read_bytes()
    assert len(decisions) > 21
    time.sleep(1.2)
    assert (len((proxy.folder / "decisions").read_bytes()), origin.requests) == (len(decisions), [])
    (entry,) = (entry for entry in entries if entry["agent"] == "a")
    assert proxy.cli("approvals", "approve", entry["id"], "--for", "1h").returncode == 0
    assert {first.result(id).status for id in waiting} | {second.result(late).status} == {200}
    assert [entry["agent"] for entry in proxy.waiting(1)] == ["b"]


@pytest.mark.parametrize("version", ["1.1", "2"])
def test_each_rule_gets_the_bytes_of_its_own_requests(start, cleanup, version):
    origin = cleanup.enter_context(closing(Server(version, say_hello)))
    rules = [inspected(origin, id=id, requests=[f"{method} /"]) for id, method in (("read", "GET"), ("write", "POST"))]
    proxy, size = start(rules), 3_000_000
    with closing(connect(origin, version, proxy)) as client:
        assert (fetch(client, "/", "POST", body=bytes(size)).status, fetch(client).status) == (200, 200)
    close = proxy.record("close")
    write, read = proxy.records("request")
    assert [(each["rule"], each["method"], each["status"], each["reason"], each["id"]) for each in (write, read)] == [
        ("write", "POST", 200, "done", close["id"]),
        ("read", "GET", 200, "done", close["id"]),
    ]
    assert (0 < write["bytes_up"] - size < 500, 0 < read["bytes_up"] < 500, 5 < read["bytes_down"] < 500) == (True,) * 3
    assert close["reported_up"] == write["bytes_up"] + read["bytes_up"]
    found = json.loads(egressgate("audit", "report", proxy.log, "--json", cwd=proxy.folder).stdout)
    by_rule = {row["rule"]: row["bytes_up"] for row in found["rules"]}
    assert (by_rule["write"], sum(by_rule.values())) == (write["bytes_up"], close["bytes_up"])
    eventually(lambda: proxy.metric("egress_bytes_total", direction="up") == close["bytes_up"])
    assert proxy.metric("egress_bytes_total", direction="up", rule="write") >= size
