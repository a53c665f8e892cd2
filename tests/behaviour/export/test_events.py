"""Every kind of record is a valid OCSF event and a valid OTLP log, through `audit export`."""

import json
import subprocess

import dns.message
import dns.query
from hypothesis import given, settings
from hypothesis import strategies as st

from egressgate.proxy.audit.export.ocsf import to_ocsf
from egressgate.proxy.audit.export.otlp import Encoder
from tests.behaviour.test_progress import OFTEN
from tests.lab import ocsf, wire
from tests.lab.collector import JSON, decode
from tests.lab.keys import fake_key
from tests.lab.origins import echo
from tests.lab.process import BIN, ROOT, clean_environment, egressgate, policy_text, raw, rule
from tests.lab.waiting import eventually

RELEASED = sorted((ROOT / "tests/behaviour/compatibility/releases").glob("*/audit*/audit.jsonl"))
RECORDS = [
    json.loads(line)
    for log in RELEASED
    for file in (*sorted(log.parent.glob("audit.jsonl.*")), log)
    for line in file.read_text().splitlines()
]


def exported(result):
    assert (result.returncode, result.stderr) == (0, "")
    return [ocsf.check(json.loads(line)) for line in result.stdout.splitlines()]


def kinds(events):
    return {(event["metadata"]["event_code"], event["type_name"]) for event in events}


def test_what_a_proxy_writes_today(prepare, web, tcp, cleanup):
    origin, echoing = web(), tcp(echo)
    rules = [rule("web.test", origin.port, scan="secrets", id="web"), raw("echo.test", echoing, id="echo")]
    rules.append(rule("deploy.test", origin.port, approval="required"))
    teams = [{"name": "ml", "agents": ["ml-*"], "file": "ml.yaml", "mode": "report"}]
    proxy = prepare(
        text=policy_text(rules, teams=teams, identity="optional"),
        prelude=OFTEN,
        dns_listen="127.0.0.1:0",
        audit_paths=True,
    )
    (proxy.folder / "ml.yaml").write_text("allow: []")
    login = proxy.start().login("ml-1")
    assert proxy.get("web.test", origin.port, "/", login).status == 200
    proxy.get("web.test", origin.port, f"/?key={fake_key('npm_token')}", login)
    assert proxy.connect("denied.test:443").status == 403
    dns.query.udp(dns.message.make_query("denied.test", "A"), "127.0.0.1", 20, int(proxy.dns.rpartition(":")[2]))
    cleanup.enter_context(proxy.dial()).sendall(wire.request(f"deploy.test:{origin.port}", None, "CONNECT", login))
    proxy.waiting()
    with proxy.tunnel("echo.test", echoing.port, login) as sock:
        sock.sendall(bytes(700))
        eventually(lambda: sum(each["bytes_up"] for each in proxy.records("progress", rule="echo")) == 700)
        proxy.call("halts", host="echo.test")
        proxy.record("close", rule="echo")
    proxy.call("halts/lift", host="echo.test")
    (proxy.folder / "ml.yaml").write_text("allow: 3")
    (proxy.state / "secrets.yaml").write_text("secrets: {}")
    eventually(lambda: proxy.records("team") and proxy.records("secrets"))
    proxy.stop()

    events = exported(proxy.cli("audit", "export"))
    assert [event["metadata"]["sequence"] for event in events] == list(range(1, proxy.log.read_text().count("\n") + 1))
    assert "Base Event" not in {event["class_name"] for event in events}
    assert kinds(events) >= {
        *(("decision", f"Network Activity: {activity}") for activity in ("Open", "Refuse", "Other")),
        *((event, "HTTP Activity: Get") for event in ("decision", "request")),
        *(("halt", f"Entity Management: {activity}") for activity in ("Suspend", "Resume")),
        *((event, "Entity Management: Update") for event in ("policy", "team", "secrets")),
        ("progress", "Network Activity: Traffic"),
        ("close", "Network Activity: Reset"),
        ("dns", "DNS Activity: Query"),
        ("token", "Account Change: Create"),
        ("approval", "Entity Management: Create"),
    }
    entities = {(event["entity"]["type"], event["entity"]["name"]) for event in events if "entity" in event}
    assert entities >= {("Hosts", "echo.test"), ("Team", "ml")}
    (alert,) = (event for event in events if event.get("is_alert"))
    assert (alert["severity"], alert["unmapped"]["secret_kind"]) == ("High", "npm_token")

    chosen = exported(proxy.cli("audit", "export", "--team", "ml", "--rule", "echo"))
    assert sum(event["traffic"]["bytes_out"] for event in chosen if "traffic" in event) == 700
    assert {
        (e["actor"]["app_name"], e["actor"]["user"]["name"], e["metadata"]["tenant_uid"], e["dst_endpoint"]["hostname"])
        for e in chosen
    } == {("ml-1", "someone@corp.example", "ml", "echo.test")}


def test_released_logs_give_the_same_events_in_both_formats():
    events = exported(egressgate("audit", "export", *RELEASED))
    assert len(events) == len(RECORDS)
    assert "Base Event" not in {event["class_name"] for event in events}
    assert ("firewall", "Detection Finding: Create") in kinds(events)
    sent = sum(record.get("bytes_up", 0) - record.get("reported_up", 0) for record in RECORDS)
    assert sum(event["traffic"]["bytes_out"] for event in events if "traffic" in event) == sent > 0
    lines = egressgate("audit", "export", "--format", "otlp", *RELEASED).stdout.splitlines()
    assert [log.body for line in lines for log in decode(line, JSON)] == events


def test_follow_prints_each_new_record_and_a_foreign_line_stops_nothing(tmp_path):
    first, second = (json.dumps(record) + "\n" for record in RECORDS[:2])
    (log := tmp_path / "audit.jsonl").write_text(first + "not a record\n")
    command = [BIN / "egressgate", "audit", "export", "--follow", log]
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=clean_environment()) as following:
        try:
            assert json.loads(following.stdout.readline())["metadata"]["sequence"] == 1
            with log.open("a") as file:
                file.write(second)
            assert json.loads(following.stdout.readline())["metadata"]["sequence"] == 2
        finally:
            following.terminate()


WORDS = st.sampled_from(["", "request", "progress", "team", "issuers", "would_deny", "GET", "PROPFIND", "get", "[::1]"])
VALUES = st.recursive(
    WORDS | st.none() | st.booleans() | st.integers() | st.floats(-1e30, 1e30) | st.text(max_size=8),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(min_size=1, max_size=3), inner, max_size=2),
    max_leaves=3,
)
FIELDS = sorted({name for record in RECORDS for name in record} - {"seq", "event"} | {"status", "count", "team", "new"})


@settings(max_examples=150)
@given(st.sampled_from(RECORDS), st.dictionaries(st.sampled_from(FIELDS), VALUES, max_size=2), st.none() | WORDS)
def test_no_record_can_stop_an_export(record, changes, event):
    record = record | changes | ({"event": event} if event else {})
    uid = ocsf.check(json.loads(json.dumps(to_ocsf(record))))["metadata"]["uid"]
    for encoder in (Encoder({}, as_json=True), Encoder({}, as_json=False)):
        (log,) = decode(encoder.request([record]), encoder.content_type)
        assert log.attributes["log.record.uid"] == uid
