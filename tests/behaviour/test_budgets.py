"""Limits per agent and rule."""

import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from tests.lab import wire
from tests.lab.origins import echo
from tests.lab.process import policy_text, rule
from tests.lab.waiting import eventually

pytestmark = pytest.mark.also("redis")

MiB = 2**20


def test_requests_are_counted_per_agent_and_anonymous_clients_share(start, web, readable):
    origin = web(tls=readable.tls)
    proxy = start([readable.rule(origin, limits={"requests": "3/hour"}) | {"inspect": True}])
    for login in (proxy.login("one"), proxy.login("other"), None):
        with readable.open(proxy, origin, login) as sock:
            replies = [wire.ask(sock, readable.request(origin)) for _ in range(4)]
        assert [reply.status for reply in replies] == [200, 200, 200, 429]
        assert (replies[3].json["reason"], 3000 < int(replies[3].headers["retry-after"]) <= 3660) == (
            "request_limit",
            True,
        )
    assert proxy.connect(f"allowed.test:{origin.port}", source="127.0.0.2").outcome == (429, "request_limit")
    assert proxy.connect(f"allowed.test:{origin.port}", proxy.login("one")).outcome == (429, "request_limit")
    assert len(origin.requests) == 9


def test_tunnels_count_as_requests_and_the_budget_comes_back(start, tcp):
    origin = tcp(echo)
    proxy = start([rule("allowed.test", origin.port, protocol="tcp", limits={"requests": "5/3s"})])
    with ThreadPoolExecutor(12) as pool:
        statuses = list(pool.map(lambda _: proxy.connect(f"allowed.test:{origin.port}").status, range(12)))
    assert sorted(statuses) == [200] * 5 + [429] * 7
    eventually(lambda: time.sleep(0.2) or proxy.connect(f"allowed.test:{origin.port}").status == 200)


def test_parallel_uploads_are_cut_in_mid_stream_and_together_never_pass_the_limit(start, tcp, route):
    origin = tcp(tls=route.tls)
    proxy = start([route.rule(origin, limits={"upload": "4MiB/hour"})])
    socks = [route.open(proxy, origin) for _ in range(4)]

    def upload(sock):
        with sock, suppress(OSError):
            sock.sendall(route.request(origin, "/", "POST", f"Content-Length: {64 * MiB}") + b"x" * 64 * MiB)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(upload, socks))
    eventually(lambda: len(proxy.records(reason="upload_limit")) == 4 and origin.finished == origin.connections)
    sent = sum(record["bytes_up"] for record in proxy.records("close"))
    assert 0 < len(origin.heard) <= sent <= 4 * MiB
    assert sent > 3 * MiB
    assert proxy.connect(f"allowed.test:{origin.port}").outcome == (429, "upload_limit")
    assert proxy.connect(f"allowed.test:{origin.port}", proxy.login("other")).status == 200


def test_downloads_are_free_and_a_readable_upload_is_told_why_it_stops(start, web, readable):
    origin = web(tls=readable.tls)
    proxy = start([readable.rule(origin, limits={"upload": "100KiB/day"})])
    with readable.open(proxy, origin) as sock:
        assert len(wire.ask(sock, readable.request(origin, f"/bytes?n={MiB}")).body) == MiB
        reply = wire.ask(sock, readable.request(origin, "/", "POST", f"Content-Length: {MiB}") + b"x" * MiB)
    assert reply.outcome == (429, "upload_limit")
    assert "100 KiB per day" in reply.json["detail"]


def test_a_limit_added_by_a_reload_binds_open_tunnels_and_what_is_spent_survives_a_restart(start, tcp):
    origin = tcp(echo)
    plain = rule("allowed.test", origin.port, protocol="tcp")
    proxy = start([plain])
    with proxy.tunnel("allowed.test", origin.port) as sock:
        proxy.reload(policy_text([plain | {"limits": {"upload": "1000/hour"}}]))
        sock.sendall(b"x" * 600)
        wire.read_exactly(sock, 600)
    for how, size in ((signal.SIGINT, 300), (signal.SIGKILL, 100)):
        time.sleep(2 if how is signal.SIGKILL else 0)  # What is spent is saved once a second.
        proxy.stop(how)
        with proxy.start().tunnel("allowed.test", origin.port) as sock:
            sock.sendall(b"x" * size)
            wire.read_exactly(sock, size)
    assert proxy.connect(f"allowed.test:{origin.port}").outcome == (429, "upload_limit")
