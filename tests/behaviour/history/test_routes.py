"""Searching, summing up and exporting through the admin API."""

import csv
import io
import json
import shutil
import time
from contextlib import closing

import httpx
import pytest

from egressgate.proxy.audit.files import rotated_files
from egressgate.proxy.audit.log import AuditLog
from tests.behaviour.compatibility.scenario import RELEASES
from tests.lab import fleet, wire
from tests.lab.origins import echo
from tests.lab.process import egressgate, raw
from tests.lab.waiting import eventually

ROUTES = ("/api/v1/records", "/api/v1/records/summary", "/api/v1/records/export")
SEARCH, _, EXPORT = ROUTES
SMALL_PAGES = "from egressgate.proxy.admin import records; records._EXPORT_PAGE = 50"
ROTATION_IN_MID_EXPORT = f"""{SMALL_PAGES}
import pathlib
ask = records.RecordRoutes.ask
def ask_after_a_rotation(self, query):
    if getattr(query, "after", None):
        pathlib.Path("state/audit.jsonl.000000000001").unlink(missing_ok=True)
    return ask(self, query)
records.RecordRoutes.ask = ask_after_a_rotation
"""


def written(log):
    return [json.loads(line) for path in (*rotated_files(log), log) for line in path.read_text().splitlines()]


def paged(proxy, token, **filters):
    records, cursor = [], {}
    for _ in range(100):
        page = proxy.admin(SEARCH, token, **filters, **cursor).json()
        records[:0] = page["records"]
        if page["next"] is None:
            return records
        cursor = {"cursor": page["next"]}
    pytest.fail("The pages do not end.")


@pytest.mark.also("mitmdump")
def test_a_leak_is_there_as_soon_as_it_is_recorded(start, tcp, summary):
    origin = tcp(echo)
    proxy = start([raw("allowed.test", origin, id="sink")], instance="proxy-a")
    login = proxy.login("ml-1")
    assert summary(proxy)["uploaders"] == []
    with proxy.tunnel("allowed.test", origin.port, login) as sock:
        sock.sendall(bytes(5000))
        wire.read_exactly(sock, 5000)
    close = proxy.record("close")
    for number in range(5):
        proxy.connect(f"denied{number}.test:443", login)
        refusal = proxy.record(host=f"denied{number}.test")
        assert proxy.admin(SEARCH, proxy.token, limit=1).json()["records"] == [refusal]
    found = summary(proxy, agent="ml-*")
    who, where = {"agent": "ml-1", "team": None}, {"host": "allowed.test", "port": origin.port}
    assert found["uploaders"] == [who | where | {"principal": close["principal"], "rule": "sink", "bytes_up": 5000}]
    assert found["new_destinations"] == [who | where | {"first_seen": proxy.record(verdict="allow")["time"]}]
    assert found["totals"] == {"passed": 1, "refused": 5, "bytes_up": 5000, "bytes_down": 5000}
    span = {"from": proxy.record("policy")["time"], "to": refusal["time"]}
    assert found["covers"] == {"instance": "proxy-a", "others": False, "complete": True} | span


def test_the_api_the_export_and_the_command_apply_the_same_filters(with_past, summary):
    proxy = with_past(prelude=SMALL_PAGES)
    everything = written(proxy.log)
    since, until = everything[100]["time"], everything[500]["time"]
    filters = {"since": since, "until": until, "host": "*.corp.example"}
    expected = [record for record in everything[100:500] if record.get("host", "").endswith(".corp.example")]
    assert (paged(proxy, proxy.token, **filters, limit=40), len(expected) > 100) == (expected, True)
    summary(proxy)  # Until now, the log was small enough to be read without an index.
    assert paged(proxy, proxy.token, **filters, limit=40) == expected
    assert proxy.admin(EXPORT, proxy.token, **filters).json()["records"] == expected
    table = proxy.admin(EXPORT, proxy.token, **filters, format="csv").text
    assert [int(row["seq"]) for row in csv.DictReader(io.StringIO(table))] == [record["seq"] for record in expected]
    flags = [f"--{name}={value}" for name, value in filters.items()]
    assert egressgate("audit", "tail", proxy.log, "--csv", *flags).stdout == table


def test_an_export_that_rotation_overtakes_is_cut(prepare, summary):
    proxy = prepare(prelude=ROTATION_IN_MID_EXPORT)
    proxy.state.mkdir(0o700)
    fleet.write(proxy.log, fleet.records(600, time.time() - 600, time.time() - 60), per_file=200)
    summary(proxy.start())
    with pytest.raises(httpx.RemoteProtocolError):
        proxy.admin(EXPORT, proxy.token)


def test_an_enormous_number_in_an_earlier_releases_log_stops_nothing(prepare, summary):
    proxy = prepare(ocsf_file="ocsf.jsonl")
    with closing(AuditLog(proxy.log, instance="test", max_size=2**20, keep=1)) as log:
        log.append("request", {"host": "a.test", "port": 443, "bytes_up": 7, "bytes_down": 0, "tokens": 10**3000})
    assert summary(proxy.start())["totals"]["bytes_up"] == 7
    assert proxy.admin(EXPORT, proxy.token).json()["records"][0]["tokens"] == 10**3000
    eventually(lambda: proxy.metric("egress_export_records_total") == 2)
    assert egressgate("audit", "export", proxy.log, "--format", "otlp").returncode == 0


def test_a_wrong_parameter_is_named(start):
    proxy = start()
    wrong = {
        "hots": "a.test",
        "until": "soon",
        "host": "a.test:443",
        "verdict": "denied",
        "agent": "",
        "team": "x" * 2000,
    }
    own = ({"cursor": "x", "limit": "-1", "top": "1"}, {"top": "0", "limit": "1"}, {"format": "xml", "cursor": "1"})
    for route, more in zip(ROUTES, own, strict=True):
        for name, value in (wrong | more | {"rule": ["a", "b"]}).items():
            reply = proxy.admin(route, proxy.token, **{name: value})
            assert (reply.status_code, name in reply.json()["error"]) == (400, True), (route, name)
        assert proxy.admin(route, proxy.token, since="1h", until="2h").status_code == 400
        assert proxy.admin(route).status_code == 401


def test_a_limited_scope_sees_only_its_agents(with_past, summary):
    proxy = with_past()
    reader, issuer = (
        proxy.call("admins", name=action, scopes=[f"{action}:team0-*"]).json()["token"] for action in ("read", "issue")
    )
    own = [record for record in written(proxy.log) if record.get("agent", "").startswith("team0-")]
    agents = {record["agent"] for record in own}
    assert paged(proxy, reader, since="2d") == own
    found = summary(proxy, reader, since="2d", top=1000)
    assert ({row["agent"] for row in found["agents"]}, "team1" in json.dumps(found)) == (agents, False)
    assert paged(proxy, reader, since="2d", agent="*") == own
    assert proxy.admin(EXPORT, reader, since="2d").json()["records"] == own
    assert paged(proxy, reader, since="2d", team="team1") == [] != paged(proxy, proxy.token, since="2d", team="team1")
    assert [proxy.admin(route, reader, agent="team1-bot-1").status_code for route in ROUTES] == [403] * 3
    assert [proxy.admin(route, issuer, agent=min(agents)).status_code for route in ROUTES] == [200, 403, 403]
    assert proxy.admin(SEARCH, issuer).status_code == 403


def test_a_replica_says_that_there_are_others(start, redis):
    proxy = start(store=redis.url, instance="replica-2")
    covers = proxy.admin(SEARCH, proxy.token).json()["covers"]
    assert (covers["instance"], covers["others"]) == ("replica-2", True)


@pytest.mark.parametrize("release", sorted(RELEASES.glob("[0-9]*")), ids=lambda folder: folder.name)
def test_a_released_log_is_taken_in(prepare, summary, release):
    proxy = prepare()
    shutil.copytree(release / "audit", proxy.state)
    period = {"since": "2000-01-01", "until": "2200-01-01"}
    totals = summary(proxy.start(), **period)["totals"]
    assert proxy.admin(EXPORT, proxy.token, **period).json()["records"] == written(proxy.log)
    agents = json.loads(egressgate("audit", "report", "--json", proxy.log).stdout)["agents"]
    assert (totals, all(totals.values())) == ({name: sum(row[name] for row in agents) for name in totals}, True)
