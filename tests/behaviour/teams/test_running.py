"""Teams on a running proxy."""

import json

import pytest
import yaml

from tests.lab import wire
from tests.lab.process import egressgate, policy_text, raw
from tests.lab.waiting import eventually


def test_an_agent_reaches_its_teams_hosts_and_is_told_whom_to_ask_about_others(proxy, origin, dns):
    ml = proxy.login("ml-1")
    reply = proxy.connect(f"web.test:{origin.port}", ml)
    assert (reply.status, reply.json["owner"], origin.connections, dns.questions) == (403, "#ml", 0, [])
    assert "in the file of team ml" in reply.json["detail"]
    with proxy.tunnel("ml.test", origin.port, ml) as sock:
        sock.sendall(b"hello")
        wire.read_exactly(sock, 5)
    assert proxy.record(verdict="deny", team="ml")
    assert proxy.record("close", team="ml", rule="ml/own", bytes_up=5)
    assert proxy.metric("egress_bytes_total", team="ml", rule="ml/own", direction="up") == 5
    assert [proxy.metric("egress_team_refusals_total", team=team) for team in ("ml", "web")] == [1, 0]


def test_a_broken_file_stops_nobody_elses_reload(proxy, origin, outcome):
    ml, web = proxy.login("ml-1"), proxy.login("web-1")
    with proxy.tunnel("ml.test", origin.port, ml) as kept, proxy.tunnel("web.test", origin.port, web) as cut:
        (proxy.folder / "ml.yaml").write_text("allow: [")
        assert "ml.yaml" in proxy.record("team", action="rejected", team="ml")["detail"]
        (proxy.folder / "web.yaml").write_text(policy_text([raw("new.test", origin)]))
        assert wire.read_to_end(cut) == b""
        assert wire.echoes(kept)
    assert (outcome(proxy, "ml.test", ml), outcome(proxy, "new.test", web)) == ("allowed", "allowed")
    assert [proxy.metric("egress_team_stale", team=team) for team in ("ml", "web")] == [1, 0]
    assert proxy.metric("egress_policy_stale") == 0
    eventually(lambda: "THE FILE OF TEAM ml IS NOT LOADED" in proxy.output)
    assert egressgate("check", "--policy", proxy.policy).returncode == 2

    (proxy.folder / "ml.yaml").write_text("allow: []")
    assert proxy.record("team", action="loaded", team="ml")
    assert (outcome(proxy, "ml.test", ml), proxy.metric("egress_team_stale")) == ("default_deny", 0)


@pytest.mark.parametrize("fault", ["typo", "missing", "unreadable"])
def test_after_a_restart_a_team_is_refused_until_its_file_loads(prepared, origin, outcome, dns, fault):
    (file := prepared.folder / "ml.yaml").write_text(good := "deny_explicit: [shared.test]")
    proxy = prepared.start()
    ml, web = proxy.login("ml-1"), proxy.login("web-1")
    proxy.stop()
    file.unlink()
    if fault == "typo":
        file.write_text(good.replace("explicit", "explict"))
    elif fault == "unreadable":
        file.symlink_to(file)
    proxy.start()
    reply = proxy.connect(f"shared.test:{origin.port}", ml)
    assert (reply.outcome, origin.connections, dns.questions) == ((403, "team_not_loaded"), 0, [])
    assert ("egressgate check --team ml" in reply.json["detail"], reply.json["owner"]) == (True, "#ml")
    explained = proxy.admin("/api/v1/explain", proxy.token, target="shared.test", agent="ml-1").json()
    assert (explained["reason"], outcome(proxy, "shared.test", web)) == ("team_not_loaded", "allowed")
    assert "the agents of team ml are refused" in proxy.record("team", action="rejected", team="ml")["detail"]
    file.unlink(missing_ok=True)
    file.write_text(good)
    eventually(lambda: outcome(proxy, "shared.test", ml) == "explicit_deny")


def test_one_team_alone_is_in_report_mode(proxy, teams, outcome, origin):
    top = yaml.safe_load(proxy.policy.read_text())
    top["egress"]["teams"][0]["mode"] = "report"
    proxy.reload(yaml.safe_dump(top))
    ml, web = proxy.login("ml-1"), proxy.login("web-1")
    # The name gets as far as its address, which is private and so refused in any mode.
    assert (outcome(proxy, "new.test", ml), outcome(proxy, "new.test", web)) == ("private_address", "default_deny")
    assert (proxy.metric("egress_team_info", mode="report"), origin.connections) == (1, 0)


def test_no_sandbox_may_write_a_teams_file(proxy):
    governing = proxy.admin("/api/v1/governing", proxy.token).text
    assert [str(proxy.folder / f"{name}.yaml") in governing for name in ("ml", "web")] == [True, True]


def test_what_a_team_writes_for_its_developers_stays_text(prepared, origin):
    rule = {"host": "no.test", "owner": "Zoë\r\nSet-Cookie: a", "message": "Ask\nfirst 🙂"}
    (prepared.folder / "ml.yaml").write_text(policy_text(deny=[rule]))
    proxy = prepared.start()
    with proxy.dial() as sock:
        sock.sendall(wire.request("no.test:443", None, "CONNECT", proxy.login("ml-1")))
        head, _, body = wire.read_to_end(sock).partition(b"\r\n\r\n")
    assert head.startswith(b"HTTP/1.1 403 egressgate refused no.test:443 (explicit_deny); ask Zo")
    assert (head.isascii(), b"\nSet-Cookie" in head, json.loads(body)["message"]) == (True, False, "Ask first 🙂")
