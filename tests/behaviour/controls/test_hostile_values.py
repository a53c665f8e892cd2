"""No number or text that a client, an origin or an admin's script chooses breaks the store, the metrics or the log."""

import json
import signal
import sqlite3
import time
from contextlib import closing

import httpx
import pytest
import redis as client

from tests.lab import hostile, wire
from tests.lab.process import egressgate, rule
from tests.lab.waiting import PATIENCE, eventually

both_stores = pytest.mark.also("redis")

# It stands for a bug that lets such a value by: each spending, and the halt of `odd`, gets one that cannot be saved.
UNSAVABLE = """
from egressgate.proxy.access.store import budgets, halts
add, begin = budgets.Spending.add, halts.Halts.begin
budgets.Spending.add = lambda self, amount, now: add(self, 10**5000, now)
odd = halts.Halt("\\ud800", float("nan"))
halts.Halts.begin = lambda self, halted, halt: begin(self, halted, odd if halted.agent == "odd" else halt)
"""


@pytest.fixture
def model(web):
    return web(handler=hostile.Reporting)


def revocation_holds(proxy, outcome):
    login = proxy.login("leaver")
    assert proxy.call("tokens/revoke", agent="leaver").status_code == 200
    assert proxy.admin("/metrics").status_code == 200
    proxy.stop(signal.SIGKILL)
    assert "Internal error" not in proxy.output
    return outcome(proxy.start(), login) == "bad_token"


@both_stores
def test_a_models_counts_are_bounded(start, allow, model, outcome):
    proxy = start([*allow, hostile.model_rule(model)])
    assert hostile.ask_model(proxy, model, 10**3000).status == 200
    assert hostile.ask_model(proxy, model, 1).status == 429
    for number, value in enumerate(hostile.NUMBERS):
        assert hostile.ask_model(proxy, model, value, proxy.login(f"asks-{number}")).status in (200, 400)
        assert hostile.ask_model(proxy, model, 1, proxy.login(f"hears-{number}"), usage=value).status == 200
    eventually(lambda: len(proxy.records("request")) == len(model.requests))
    assert all(0 < record["tokens"] <= 10**9 for record in proxy.records("request"))
    assert proxy.admin("/readyz").status_code == 200
    assert revocation_holds(proxy, outcome)
    assert egressgate("audit", "verify", proxy.log).returncode == 0


@both_stores
@pytest.mark.parametrize("amount", ["9" * 4300, "9" * 5000], ids=["as 0.2.0 saved it", "unreadable"])
def test_a_store_with_an_enormous_amount_opens_and_keeps_it_spent(
    request, start, allow, model, outcome, flavour, amount
):
    proxy = start([*allow, hostile.model_rule(model) | {"id": "model"}])
    proxy.stop()
    ledger = f'{{"seconds":3600.0,"slots":[[{time.time()},{amount}]],"total":{amount}}}'
    if flavour == "redis":
        server, name = client.from_url(request.getfixturevalue("redis").url), "budget tokens anonymous model earlier"
        server.hset("{egressgate}:entries", name, f"1 {ledger}")
        server.zadd("{egressgate}:changes", {name: 1})
    else:
        with closing(sqlite3.connect(proxy.state / "store.sqlite")) as store, store:
            store.execute("INSERT INTO entries VALUES ('budget', 'tokens anonymous model', ?)", [ledger])
    assert hostile.ask_model(proxy.start(), model, 1).status == 429
    assert revocation_holds(proxy, outcome)


@both_stores
def test_an_entry_that_cannot_be_saved_holds_up_no_other_and_fails_readiness(start, allow, model, outcome):
    proxy = start([*allow, rule("model.test", model.port, limits={"requests": "9/hour"})], prelude=UNSAVABLE)
    refused = proxy.call("halts", agent="odd")
    assert (refused.status_code, "This is in force" in refused.text) == (503, True)
    assert proxy.admin("/readyz").status_code == 503
    assert proxy.call("halts/lift", agent="odd").status_code == 200
    assert proxy.admin("/readyz").status_code == 200

    proxy.get("model.test", model.port)
    assert proxy.call("halts", agent="other").status_code == 200
    assert proxy.admin("/readyz").status_code == 503
    assert revocation_holds(proxy, outcome)
    assert [halt["agent"] for halt in proxy.call("halts", method="GET").json()["halts"]] == ["other"]


def test_readiness_fails_while_sqlite_cannot_save_a_halt(start):
    proxy = start()
    (journal := proxy.state / "store.sqlite-journal").symlink_to("/nowhere/journal")
    assert (proxy.call("halts").status_code, proxy.admin("/readyz").status_code) == (503, 503)
    journal.unlink()
    eventually(lambda: proxy.admin("/readyz").status_code == 200)


BODIES = {
    "tokens": {"agent": "a", "principal": "p", "ttl": 9, "rules": None, "address": None, "container": None},
    "tokens/revoke": {"token": None, "agent": "a"},
    "admins": {"name": "a", "scopes": ["read"]},
    "halts": {"agent": "a", "host": None, "team": None},
    "approvals/a/approve": {"seconds": 9},
    "handovers": {"token": "a", "client": "100::1"},
    "firewall": {"bridge": "a", "proxy": "a", "drift": [], "sightings": [], "dropped": 0, "unknown": 0},
}
QUERIES = {
    "decisions": ["limit"],
    "traffic": ["span"],
    "explain?target=a.test": ["agent", "method", "address", "operation"],
    "records": ["limit", "cursor", "since", "until", "port", "host"],
    "records/summary": ["top", "since"],
}


def test_no_value_in_an_admin_call_is_an_internal_error(start, allow, outcome):
    proxy = start(allow)
    settings = {"base_url": f"http://127.0.0.1:{proxy.admin_port}/api/v1/", "trust_env": False, "timeout": PATIENCE}
    with httpx.Client(headers={"Authorization": f"Bearer {proxy.token}"}, **settings) as api:
        for route, usual in BODIES.items():
            for field in usual:
                for value in hostile.NUMBERS + hostile.TEXTS:
                    body = json.dumps(usual | {field: "HERE"}).replace('"HERE"', value)
                    assert api.post(route, content=body).status_code < 500, (route, field, value[:20])
        for route, fields in QUERIES.items():
            for field in fields:
                for value in (*hostile.NUMBERS, "9" * 15, "9" * 15 + "d", "%ED%A0%80", "%00"):
                    url = f"{route}{'&' if '?' in route else '?'}{field}={value}"
                    assert api.get(url).status_code < 500, (route, field, value[:20])
        assert api.post("halts", content=" " * 2**20 + "{}").status_code == 413
        for number in range(300):
            assert api.post("firewall", json=BODIES["firewall"] | {"bridge": f"b{number}"}).is_success
    assert sum(sample.name == "egress_firewall_ok" for sample in proxy.samples()) == 256
    assert revocation_holds(proxy, outcome)
    assert egressgate("audit", "verify", proxy.log).returncode == 0


def test_a_batch_of_calls_is_too_large_to_wait_in_the_store(start, redis, model):
    proxy = start([rule("mcp.test", model.port, mcp={"ask": ["deploy"]})], store=redis.url, approval_timeout="1s")
    call = {"jsonrpc": "2.0", "method": "tools/call", "params": {"name": "deploy", "arguments": {"a": "é" * 30_000}}}
    body, host = json.dumps([call | {"id": n} for n in range(10)]).encode(), f"mcp.test:{model.port}"
    fields = ("Content-Type: application/json", f"Content-Length: {len(body)}")
    proxy.ask(wire.request(f"http://{host}/mcp", host, "POST", *fields) + body)
    assert (proxy.record(verdict="deny")["reason"], model.connections) == ("body_too_large", 0)


def test_a_length_of_thousands_of_digits_is_refused_in_either_direction(start, tcp):
    length = f"Content-Length: {'0' * 5000}1"
    origin = tcp(lambda sock: sock.recv(4096) and sock.sendall(f"HTTP/1.1 200 OK\r\n{length}\r\n\r\nx".encode()))
    proxy, host = start([rule("a.test", origin.port)]), f"a.test:{origin.port}"
    assert (proxy.ask(wire.request(f"http://{host}/", host, "POST", length)).status, origin.connections) == (400, 0)
    assert proxy.get("a.test", origin.port).status == 502
    assert "Internal error" not in proxy.stop_and_read()
