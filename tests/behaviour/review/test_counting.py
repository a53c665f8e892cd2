"""Whatever reads the log counts each request and each byte once."""

import json

import pytest

from egressgate.cli.audit import describe
from egressgate.proxy.audit import attempts
from egressgate.proxy.audit.attempts import Entries
from egressgate.proxy.audit.filter import RecordFilter
from egressgate.proxy.audit.log import timestamp
from egressgate.review.learn import learn
from egressgate.review.replay import replay
from tests.behaviour.review.conftest import NOW, sections
from tests.lab import fleet, wire
from tests.lab.process import egressgate
from tests.lab.routes import Route

TUNNEL = {"event": "decision", "verdict": "allow", "reason": "allowed", "host": "a.test", "rule": "read"}
TUNNEL |= {"method": "CONNECT", "port": 443, "time": "2030-01-01T00:00:00.000Z"}
GET = TUNNEL | {"method": "GET"}
CLOSE = TUNNEL | {"event": "close", "verdict": "", "reason": "done", "method": None}
UNLISTED = {"verdict": "would_deny", "reason": "default_deny", "rule": None, "host": "new.test"}

# Each is one connection. In all, 6 attempts on a.test pass, 1 is refused, and 1 on new.test would be.
CONNECTIONS = [
    [TUNNEL, GET, GET, GET, CLOSE],
    [TUNNEL | {"method": None, "via": "socks"}, GET],
    [TUNNEL, CLOSE],
    [TUNNEL],
    [TUNNEL, GET | {"verdict": "deny", "reason": "request_not_allowed"}, CLOSE],
    [TUNNEL | UNLISTED, GET | UNLISTED],
]
INTERLEAVED = [
    record | {"id": str(id)}
    for step in range(5)
    for id, records in enumerate(CONNECTIONS)
    for record in records[step : step + 1]
]


def test_seven_inspected_requests_in_seven_tunnels_are_seven(start, web):
    route = Route("inspected")
    origin = web(tls=route.tls)
    proxy = start([route.rule(origin)])
    for _ in range(7):
        with route.open(proxy, origin) as sock:
            assert wire.ask(sock, route.request(origin)).status == 200
    assert sum(bar["allow"] for bar in proxy.admin("/api/v1/traffic", proxy.token).json()["bars"]) == 7
    proxy.stop()
    (agent,) = json.loads(egressgate("audit", "report", proxy.log, "--json", cwd=proxy.folder).stdout)["agents"]
    assert (agent["passed"], agent["bytes_up"]) == (7, sum(close["bytes_up"] for close in proxy.records("close")))


def test_a_tunnel_is_an_attempt_only_if_it_carries_no_request(log, policy):
    path = log(*INTERLEAVED)
    found = sections(path)
    assert [(row["passed"], row["refused"]) for row in found["agents"]] == [(7, 1)]
    assert {row["target"]: row["count"] for row in found["refusals"]} == {"a.test:443": 1, "new.test:443": 1}
    replayed = replay(policy(["a.test"]), policy(), NOW, Entries([path]).attempts(RecordFilter()))
    assert (replayed.attempts, [agents.total() for agents in replayed.effects.values()]) == (8, [7])
    assert "1 attempt by" in str(learn(Entries([path]).attempts(RecordFilter()), policy(["a.test"]), NOW).allow)


def test_the_console_counts_as_the_report_does(prepare):
    (proxy := prepare()).state.mkdir(0o700)
    records = (each | {"v": 1, "seq": seq, "time": timestamp()} for seq, each in enumerate(INTERLEAVED, start=1))
    fleet.write(proxy.log, records)
    bars = proxy.start().admin("/api/v1/traffic", proxy.token).json()["bars"]
    assert [sum(bar[verdict] for bar in bars) for verdict in ("allow", "deny", "would_deny")] == [6, 1, 1]
    assert [row["count"] for row in proxy.admin("/api/v1/refused", proxy.token).json()["refused"]] == [1, 1]


def test_tunnels_that_never_close_are_not_kept_and_not_lost(log, monkeypatch):
    monkeypatch.setattr(attempts, "MOST_OPEN", 3)
    path = log(*(TUNNEL | {"id": str(id)} for id in range(10)), {"host": "last.test"})
    assert [entry.host for entry in Entries([path]).attempts(RecordFilter())].index("last.test") == 7
    assert sections(path)["agents"][0]["passed"] == 10


def numbered(number, record, **fields):
    return record | {"request_number": number} | fields


SECRET = GET | {"verdict": "deny", "reason": "secret_detected", "secret_kind": "github_token"}
ASK = GET | {"verdict": "ask", "reason": "approval_required"}
ENDED = CLOSE | {"event": "request", "method": "GET"}
FLOOD = {"id": None, "count": 1, "host": "a.test", "method": None}
STORIES = {
    "a name that does not match": ([TUNNEL, SECRET | {"method": None, "secret_kind": None}, CLOSE], 0, 1),
    "a tunnel that is cut": ([TUNNEL, CLOSE | {"reason": "halted"}], 1, 0),
    "approved": ([numbered(1, ASK), numbered(1, GET), numbered(1, ENDED)], 1, 0),
    "not approved": ([numbered(1, ASK), numbered(1, SECRET, reason="approval_denied")], 0, 1),
    "a secret in report mode": (
        [numbered(1, GET), numbered(1, SECRET, verdict="would_deny"), numbered(1, ENDED)],
        1,
        0,
    ),
    "streams side by side": (
        [TUNNEL, *(numbered(n, GET) for n in (1, 2)), *(numbered(n, SECRET) for n in (3, 1))],
        1,
        2,
    ),
    "a late refusal in a flood": ([numbered(1, GET), numbered(1, ENDED, refused=True), FLOOD], 0, 1),
    "a tunnel's only request in a flood": ([TUNNEL, CLOSE | {"refused": True}, FLOOD], 0, 1),
    "a secret in 0.2.0": ([TUNNEL, GET, ENDED, GET, SECRET, ENDED | {"reason": "secret_detected"}, CLOSE], 1, 1),
    "a secret in a flood in 0.2.0": ([GET, ENDED | {"reason": "secret_detected"}, FLOOD], 0, 1),
}


@pytest.mark.parametrize("batch", [1, 100], ids=["record by record", "at once"])
@pytest.mark.parametrize(("records", "passed", "refused"), STORIES.values(), ids=STORIES)
def test_an_attempt_has_one_outcome(log, monkeypatch, batch, records, passed, refused):
    monkeypatch.setattr("egressgate.proxy.audit.index.tables.BATCH", batch)
    path = log(*({"id": "1"} | record for record in records))
    found = sections(path)
    assert [(row["passed"], row["refused"]) for row in found["agents"]] == [(passed, refused)]
    assert len(found["new_destinations"]) == min(passed, 1)
    assert len(list(Entries([path]).attempts(RecordFilter()))) == passed + refused


def test_what_was_cut_after_it_sent_something_has_reached_its_destination(log):
    over = numbered(1, SECRET, reason="upload_limit", secret_kind=None)
    path = log(*({"id": "1"} | each for each in (numbered(1, GET), over, numbered(1, ENDED, bytes_up=9, refused=True))))
    assert [row["target"] for row in sections(path)["new_destinations"]] == ["a.test:443"]


def test_each_byte_counts_once_under_its_own_rule_and_in_its_own_hour(log, policy):
    def at(hour, event, rule, up, down, **more):
        fields = {"event": event, "rule": rule, "bytes_up": up, "bytes_down": down, "id": "1"}
        return CLOSE | fields | {"time": f"2030-01-01T0{hour}:00:00.000Z"} | more

    path = log(
        at(1, "progress", "write", 2000, 0),
        at(2, "request", "write", 3000, 50, reported_up=2000),
        at(2, "request", "read", 100, 700),
        at(3, "close", "tunnel", 3500, 740, reported_up=3100, reported_down=750),
    )
    by_rule = {row["rule"]: (row["bytes_up"], row["bytes_down"]) for row in sections(path)["rules"]}
    assert by_rule == {"write": (3000, 50), "read": (100, 700), "tunnel": (400, 0)}
    assert sections(path)["agents"][0]["bytes_up"] == 3500
    rules = policy([{"id": name, "host": f"{name}.test"} for name in ("write", "read")])
    early = sections(path, since="2030-01-01T00:30", until="2030-01-01T01:30", policy=rules)
    assert (early["uploaders"][0]["bytes_up"], [row["rule"] for row in early["unused_rules"]]) == (2000, ["read"])


def test_tail_shows_requests_and_progress():
    def line(**fields):
        record = {"time": "", "host": "a.test", "port": 443, "agent": "ci", "rule": "r", "bytes_up": 2048} | fields
        return " ".join("".join(text for text, _ in describe(record)).split())

    ended = {"event": "request", "method": "GET", "path": "/x", "seconds": 0.5}
    assert [
        line(**ended, reason="done", status=200, upgrade_removed="SPDY/3.1"),
        line(**ended, reason="reset", status=None),
        line(event="progress"),
    ] == [
        "request ci GET a.test:443/x 200 without its upgrade to SPDY/3.1 2 KiB up, 0 B down, 0.5 s rule r",
        "request ci GET a.test:443/x no response reset 2 KiB up, 0 B down, 0.5 s rule r",
        "progress ci a.test:443 another 2 KiB up, 0 B down rule r",
    ]
