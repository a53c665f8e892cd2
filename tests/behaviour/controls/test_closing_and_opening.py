"""What closes access acts before the store is asked. What opens it acts only once the store has it."""

import json
import re
import signal
import socket
import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import pytest
import redis as client

from tests.lab import wire
from tests.lab.process import ROOT, raw
from tests.lab.stores import Redis
from tests.lab.waiting import PATIENCE, eventually

pytestmark = pytest.mark.slow

# The store's own time limits are lifted, so what happens while it hangs cannot be due to their passing.
ENDLESS_PATIENCE = """
from egressgate.proxy.access.store import redis, sqlite, writer
redis._TIMEOUT = sqlite._LOCK_TIMEOUT = writer._TIMEOUT = 600
"""


@contextmanager
def locked(proxy):
    with closing(sqlite3.connect(proxy.state / "store.sqlite", timeout=PATIENCE)) as other:
        other.execute("BEGIN IMMEDIATE")
        yield


@contextmanager
def stopped(redis):
    redis.process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        redis.process.send_signal(signal.SIGCONT)


@pytest.fixture(params=["sqlite", "redis"])
def store(request):
    """The settings for a store, and a way to make it hang."""
    if request.param == "sqlite":
        return {}, locked
    redis = request.getfixturevalue("redis")
    return {"store": redis.url}, lambda proxy: stopped(redis)


@pytest.fixture
def pool():
    with ThreadPoolExecutor(16) as pool:
        yield pool


def subscribe(proxy, token):
    sock = socket.create_connection(("127.0.0.1", proxy.admin_port), PATIENCE)
    sock.sendall(
        wire.request(
            "/api/v1/decisions/live", "127.0.0.1", "GET", f"Authorization: Bearer {token}", "Connection: close"
        )
    )
    assert wire.read_reply(sock).status == 200
    return sock


def test_each_closing_action_acts_while_the_store_hangs(start, store, allow, origin, outcome, pool):
    settings, hanging = store
    proxy = start(allow, prelude=ENDLESS_PATIENCE, **settings)
    halted, revoked = (proxy.tunnel("open.test", origin.port, proxy.login(agent)) for agent in ("halted", "revoked"))
    feed = subscribe(proxy, proxy.call("admins", name="reader", scopes=["read"]).json()["token"])
    held = pool.submit(outcome, proxy, host="held.test", source="127.0.0.3")
    (entry,) = proxy.waiting()
    with halted, revoked, feed, hanging(proxy):
        answers = [pool.submit(proxy.call, "halts", agent="halted")]
        assert wire.read_to_end(halted) == b""
        answers.append(pool.submit(proxy.call, "tokens/revoke", agent="revoked"))
        assert wire.read_to_end(revoked) == b""
        answers.append(pool.submit(proxy.call, "admins/reader", method="DELETE"))
        wire.read_to_end(feed)
        denial = pool.submit(proxy.call, f"approvals/{entry['id']}/deny")
        assert held.result() == "approval_denied"
        assert not any(answer.done() for answer in answers)
    assert {answer.result().status_code for answer in (*answers, denial)} == {200}


def test_no_opening_action_acts_while_the_store_hangs_or_after_it_has_failed(
    start, store, allow, origin, outcome, pool
):
    settings, hanging = store
    proxy = start(allow, **settings)
    login = proxy.login("halted")
    proxy.call("halts", agent="halted")
    held = pool.submit(outcome, proxy, host="held.test", source="127.0.0.3")
    (entry,) = proxy.waiting()
    with hanging(proxy):
        answers = [
            pool.submit(proxy.call, "halts/lift", agent="halted"),
            pool.submit(proxy.call, f"approvals/{entry['id']}/approve", seconds=600),
            pool.submit(proxy.call, "tokens", agent="new", principal="someone"),
            pool.submit(proxy.call, "admins", name="new", scopes=["all"]),
        ]
        while not all(answer.done() for answer in answers):
            assert outcome(proxy, login) == "halted"
            time.sleep(0.02)
        assert {(each.result().status_code, each.result().json()["error"][-18:]) for each in answers} == {
            (503, "This was not done.")
        }
    eventually(lambda: proxy.metric("egress_store_ok"))
    assert not held.done() or held.result() == "store_failed"
    proxy.stop(signal.SIGKILL)
    proxy.start()
    assert outcome(proxy, login) == "halted"
    assert [token["agent"] for token in proxy.call("tokens", method="GET").json()["tokens"]] == ["halted"]
    assert proxy.call("admins", method="GET").json() == {"admins": []}
    pool.submit(outcome, proxy, host="held.test", source="127.0.0.3")
    proxy.call(f"approvals/{proxy.waiting()[0]['id']}/deny")
    assert origin.connections == 0


def test_an_address_is_released_only_once_that_is_saved(start, allow, outcome):
    proxy = start(allow)
    proxy.login("jvm", address="127.0.0.2")
    proxy.call("tokens/revoke", agent="jvm")
    with locked(proxy):
        assert "not released" in proxy.call("tokens/revoke", agent="jvm", release=True).json()["error"]
        assert outcome(proxy, source="127.0.0.2") == "bad_token"
    assert proxy.call("tokens/revoke", agent="jvm", release=True).status_code == 200
    assert outcome(proxy, source="127.0.0.2") == "allowed"


def test_what_closes_wins_over_an_opening_that_is_still_being_saved(start, allow, origin, outcome, pool):
    proxy = start(allow, prelude=ENDLESS_PATIENCE)
    held = pool.submit(outcome, proxy, login := proxy.login("asker"), host="held.test")
    (entry,) = proxy.waiting()
    halted = proxy.login("halted")
    proxy.call("halts", agent="halted")
    with locked(proxy):
        openings = [
            pool.submit(proxy.call, "halts/lift", agent="halted"),
            pool.submit(proxy.call, f"approvals/{entry['id']}/approve", seconds=600),
        ]
        eventually(lambda: proxy.records("halt", action="lifted") and proxy.records("approval", action="approved"))
        assert proxy.call("halts/lift", agent="halted").status_code == 409
        closings = [
            pool.submit(proxy.call, "halts", agent="halted"),
            pool.submit(proxy.call, f"approvals/{entry['id']}/deny"),
        ]
        eventually(lambda: proxy.records("halt", action="halted")[1:] and held.done())
    assert [each.result().status_code for each in (*openings, *closings)] == [409, 409, 200, 200]
    assert len(proxy.records("halt", action="undone") + proxy.records("approval", action="undone")) == 2
    for _ in range(2):
        assert outcome(proxy, halted) == "halted"
        again = pool.submit(outcome, proxy, login, host="held.test")
        proxy.call(f"approvals/{proxy.waiting()[0]['id']}/deny")
        assert (again.result(), origin.connections) == ("approval_denied", 0)
        proxy.stop(signal.SIGKILL)
        proxy.start()


def test_two_tokens_cannot_take_one_address_while_the_first_is_being_saved(start, pool):
    proxy = start(prelude=ENDLESS_PATIENCE)
    with locked(proxy):
        first = pool.submit(proxy.call, "tokens", agent="one", principal="someone", address="127.0.0.2")
        proxy.record("token", action="issued")
        assert proxy.call("tokens", agent="two", principal="someone", address="127.0.0.2").status_code == 409
    assert first.result().status_code == 201


def test_an_approval_for_once_is_not_used_again_after_a_kill(start, store, allow, origin, outcome, pool):
    proxy = start(allow, **store[0])
    held = pool.submit(outcome, proxy, host="held.test")
    proxy.call(f"approvals/{proxy.waiting()[0]['id']}/approve")
    assert held.result() == "allowed"
    proxy.stop(signal.SIGKILL)
    again = pool.submit(outcome, proxy.start(), host="held.test")
    proxy.call(f"approvals/{proxy.waiting()[0]['id']}/deny")
    assert again.result() == "approval_denied"


def test_a_replica_that_is_behind_still_closes_all_that_it_is_told_to(start, redis, network, allow, outcome):
    fast_clock = "import time; real = time.time_ns; time.time_ns = lambda: real() + 60 * 10**9"
    other, behind = start(allow, store=redis.url, prelude=fast_clock), start(allow, store=network.url)
    network.is_cut = True
    revoked, halted = other.login("revoked"), other.login("halted")
    other.call("halts", agent="halted")
    other.call("halts/lift", agent="halted")
    assert "in force, at this replica only" in behind.call("halts", agent="halted").json()["error"]
    network.is_cut = False
    assert len(behind.call("tokens/revoke", agent="revoked").json()["revoked"]) == 1
    other.call("whoami", method="GET")
    assert [outcome(each, login) for each in (behind, other) for login in (revoked, halted)] == [
        "bad_token",
        "halted",
    ] * 2


def test_removing_an_admin_token_ends_its_feed_and_its_unfinished_requests_everywhere(start, redis):
    one, other = start(store=redis.url), start(store=redis.url)
    token = one.call("admins", name="leaver", scopes=["all"]).json()["token"]
    one.call("halts")
    with (
        subscribe(one, token) as near,
        subscribe(other, token) as far,
        subscribe(one, one.token) as kept,
        socket.create_connection(("127.0.0.1", one.admin_port), PATIENCE) as slow,
    ):
        head = (f"Authorization: Bearer {token}", "Content-Length: 2", "Expect: 100-continue")
        assert wire.ask(slow, wire.request("/api/v1/halts/lift", "127.0.0.1", "POST", *head)).status == 100
        assert one.cli("admin", "remove", "leaver").returncode == 0
        one.connect("after.test:443")
        assert b"after.test" not in wire.read_to_end(near) + wire.read_to_end(far)
        assert wire.ask(slow, b"{}").status == 401
        eventually(lambda: b"after.test" in kept.recv(4096))


def test_a_failover_that_leaves_connections_open_is_followed(start, redis, network, tmp_path, cleanup, allow, outcome):
    proxy = start(allow, store=network.url)
    login = proxy.login("ci-1")
    (tmp_path / "next").mkdir()
    network.redis = successor = cleanup.enter_context(closing(Redis(tmp_path / "next")))
    client.from_url(redis.url).replicaof("127.0.0.1", successor.port)
    eventually(lambda: client.from_url(successor.url).hlen("{egressgate}:entries"))
    eventually(lambda: proxy.metric("egress_store_ok"))
    assert (outcome(proxy, login), outcome(proxy, proxy.login("ci-2"))) == ("allowed", "allowed")


def test_the_acl_in_the_docs_is_enough(start, redis, origin, allow, outcome, pool):
    (acl,) = re.findall(r"^ACL SETUSER .*", (ROOT / "docs/operations.md").read_text(), re.MULTILINE)
    server = client.from_url(redis.url)
    server.execute_command(*acl.split())
    allow.append(raw("limited.test", origin, limits={"requests": "9/day"}))
    proxy = start(allow, store=f"redis://egressgate:PASSWORD@127.0.0.1:{redis.port}/1")
    held = pool.submit(outcome, proxy, login := proxy.login("ci-1"), host="held.test")
    proxy.call(f"approvals/{proxy.waiting()[0]['id']}/approve")
    assert (held.result(), outcome(proxy, login, host="limited.test")) == ("allowed", "allowed")
    assert proxy.call("tokens/revoke", agent="ci-1", release=True).status_code == 200
    server.zadd("{egressgate}:deletions", {"token long-gone": 1})
    eventually(lambda: server.zscore("{egressgate}:deletions", "token long-gone") is None)
    assert [entry["object"] for entry in server.acl_log()] == []


def test_an_admin_action_among_many_tokens_cuts_only_the_connections_that_it_touches(
    prepare, allow, origin, outcome, cleanup
):
    proxy = prepare(allow).start()
    proxy.stop()
    token = {"agent": "many", "principal": "someone", "expires": time.time() + 600}
    with closing(sqlite3.connect(proxy.state / "store.sqlite")) as store, store:
        rows = [(f"{n:064}", json.dumps({"id": str(n), **token})) for n in range(10_000)]
        store.executemany("INSERT INTO entries VALUES ('token', ?, ?)", rows)
    proxy.start()
    bystander = proxy.login("bystander")
    others = [cleanup.enter_context(proxy.tunnel("open.test", origin.port, bystander)) for _ in range(20)]
    touched = [proxy.tunnel("open.test", origin.port, proxy.login(agent)) for agent in ("many", "halted")]
    assert all(map(wire.echoes, touched))
    assert len(proxy.call("tokens/revoke", agent="many", release=True).json()["revoked"]) == 10_001
    proxy.call("halts", agent="halt*")
    assert [wire.read_to_end(sock) for sock in touched] == [b"", b""]
    assert all(map(wire.echoes, others))
    assert len(proxy.records("token", action="revoked")) == 10_001
