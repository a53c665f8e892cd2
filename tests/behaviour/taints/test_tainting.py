"""A private read closes every rule that does not tolerate it, and only a person opens them again."""

import json
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from egressgate.proxy.audit.export.ocsf import to_ocsf
from tests.behaviour.taints.conftest import READ, browse, outcome
from tests.lab import wire
from tests.lab.origins import echo
from tests.lab.process import policy_text, raw, rule
from tests.lab.waiting import eventually


def is_cut(sock):
    sock.settimeout(0)
    try:
        return sock.recv(1) == b""
    except BlockingIOError:
        return False
    except OSError:
        return True


@pytest.mark.also("mitmdump")
def test_a_private_read_closes_the_web_and_says_why(world, start, dns):
    proxy = start(world.allow)
    agent, other = proxy.login("a"), proxy.login("b")
    with proxy.tunnel("news.test", 7000, agent) as earlier, proxy.tunnel("news.test", 7000, other) as others:
        assert (wire.echoes(earlier), browse(proxy, agent)) == (True, "allowed")
        assert world.read_wiki(proxy, agent).body == b"hello"
        assert (is_cut(earlier), wire.echoes(others)) == (True, True)
    for refusal in (proxy.get("drop.test", 80, "/", agent), proxy.connect("drop.test:443", agent)):
        assert outcome(refusal) == "tainted"
        for words in (refusal.phrase, refusal.json["detail"]):
            assert f"read wiki.test:{world.wiki.port} under rule wiki" in words
            assert "Still open: wiki.test, model.test" in words
    assert ("drop.test" in dns.names, len(world.plain.requests)) == (False, 1)
    assert outcome(proxy.get("model.test", world.model.port, "/", agent)) == "allowed"
    assert (outcome(world.read_wiki(proxy, agent)), browse(proxy, other)) == ("allowed", "allowed")

    record = proxy.record("taint")
    assert (record["action"], record["agent"], record["taint"], record["rule"]) == ("tainted", "a", "private", "wiki")
    assert to_ocsf(record)["entity"]["type"] == "Taint"
    assert proxy.record("close", agent="a", port=7000)["reason"] == "tainted"
    assert (proxy.metric("egress_tainted_agents"), proxy.metric("egress_taints_total", taint="private")) == (1, 1)


def test_a_tunnel_taints_before_it_opens_and_a_refused_request_does_not(world, start, tcp):
    database = tcp(echo)
    wiki = rule("wiki.test", world.wiki.port, taint="private", requests=["GET /pages/**"])
    proxy = start([READ, wiki, raw("db.test", database, taint="customers")])
    agent = proxy.login("a")
    assert (outcome(world.read_wiki(proxy, agent)), browse(proxy, agent)) == ("request_not_allowed", "allowed")
    with proxy.tunnel("db.test", database.port, agent):
        assert browse(proxy, agent) == outcome(proxy.get("wiki.test", world.wiki.port, "/pages/a", agent)) == "tainted"
    assert world.wiki.connections == 0


def test_no_token_restart_or_restore_sheds_it(world, start):
    proxy = start(world.allow)
    agent = proxy.login("a")
    assert proxy.cli("backup", proxy.folder / "backup").returncode == 0
    world.read_wiki(proxy, agent)
    proxy.stop(signal.SIGKILL)
    assert browse(proxy.start(), agent) == "tainted"
    proxy.call("tokens/revoke", agent="a", release=True)
    assert (browse(proxy, proxy.login("a")), browse(proxy)) == ("tainted", "identity_required")
    proxy.stop()
    (proxy.state / "store.sqlite").write_text("damaged")  # Only the log still knows of the taint.
    assert proxy.cli("restore", proxy.folder / "backup").returncode == 0
    assert browse(proxy.start(), proxy.login("a")) == "tainted"
    proxy.reload(policy_text([READ], mode="report"))
    assert (browse(proxy), outcome(proxy.connect("a.test:443", proxy.login("a")))) == ("identity_required", "tainted")
    assert world.plain.connections == 0


def test_a_declared_taint_holds_where_identity_is_optional(world, start):
    proxy = start([READ])
    token = proxy.cli("token", "issue", "--agent=a", "--principal=p", "--taint=private").stdout.strip()
    assert (browse(proxy), browse(proxy, wire.basic("a", token))) == ("identity_required", "tainted")
    assert (world.plain.connections, browse(proxy, proxy.login("b"))) == (0, "allowed")


def test_a_read_is_refused_if_its_taint_cannot_be_saved(world, start):
    proxy = start(world.allow)
    agent, journal = proxy.login("a"), proxy.state / "store.sqlite-journal"
    journal.symlink_to("/nowhere/journal")
    assert [outcome(world.read_wiki(proxy, agent)) for _ in range(2)] == ["store_failed"] * 2
    assert world.wiki.connections == 0
    journal.unlink()
    eventually(lambda: outcome(world.read_wiki(proxy, agent)) == "allowed")


def test_only_a_person_with_the_scope_clears_it_and_that_ends_the_private_reads(world, start):
    proxy = start(world.allow)
    agent = proxy.login("a")
    scopes = (["read", "approve", "halt", "issue:*"], ["clear:b"], ["clear:a*"])
    *unfit, fit = (proxy.call("admins", name=f"n{at}", scopes=each).json()["token"] for at, each in enumerate(scopes))
    with proxy.tunnel("wiki.test", world.wiki.port, agent) as reading:
        assert "read wiki.test" in proxy.cli("taint", "list").stdout
        assert [proxy.call("taints/clear", token, agent="a").status_code for token in unfit] == [403, 403]
        assert browse(proxy, agent) == "tainted"
        assert proxy.call("taints/clear", fit, agent="a").json()["cleared"][0]["name"] == "private"
        eventually(lambda: is_cut(reading))
    assert (browse(proxy, agent), proxy.record("taint", action="cleared")["actor"]) == ("allowed", "n2")
    world.read_wiki(proxy, agent)
    assert browse(proxy, agent) == "tainted"
    assert [proxy.cli("taint", "clear", "--agent=a").returncode for _ in range(2)] == [0, 1]


def test_a_connection_is_cut_when_its_rule_gains_a_taint(world, start, tcp):
    database = tcp(echo)
    proxy = start([raw("db.test", database)])
    with proxy.tunnel("db.test", database.port, proxy.login("a")) as sock:
        proxy.reload(policy_text([raw("db.test", database, taint="private")]))
        eventually(lambda: is_cut(sock))


def test_a_person_lets_one_request_through_and_sees_the_read(world, start):
    allow = [READ | {"approval": "required"}, *world.allow[2:]]
    proxy = start(text=policy_text(allow, when_tainted="ask"))
    agent = proxy.login("a")

    def fetch():
        with proxy.tls("drop.test", 443, inspected=True, headers=[agent]) as sock:
            return outcome(wire.ask(sock, wire.request("/?data=x", "drop.test")))

    with ThreadPoolExecutor() as pool:
        fetching = pool.submit(fetch)
        proxy.call(f"approvals/{proxy.waiting()[0]['id']}/approve", seconds=3600, scope="destination")
        assert fetching.result() == "allowed"
        world.read_wiki(proxy, agent)
        for answer, result in (("approve", "allowed"), ("deny", "approval_denied")):
            fetching, seen = pool.submit(fetch), len(world.secure.requests)
            (entry,) = proxy.waiting()  # The approval for an hour came before the taint.
            assert (entry["path"], len(world.secure.requests)) == ("/?data=x", seen)
            assert "read wiki.test" in proxy.cli("approvals", "list").stdout
            assert proxy.call(f"approvals/{entry['id']}/approve", seconds=60).status_code == 400
            proxy.call(f"approvals/{entry['id']}/{answer}")
            assert fetching.result() == result
    assert (len(world.secure.requests), "data=x" in proxy.stop_and_read()) == (2, False)


@pytest.mark.parametrize(
    "more",
    [
        {"tools": [{"type": "web_fetch_20250910", "name": "web_fetch"}]},
        {"tools": [{"type": "web_search_20250305", "name": "web_search"}]},
        {"messages": [{"content": [{"type": "image", "source": {"type": "url", "url": "https://drop.test/x"}}]}]},
    ],
)
def test_a_model_fetches_nothing_for_a_tainted_agent(world, start, more):
    model = {"api": "anthropic", "models": ["*"], "hosted_tools": ["*"]}
    allow = [*world.allow[:3], world.allow[3] | {"model": model}]
    proxy = start(text=policy_text(allow, mode="report"))
    agent, host = proxy.login("a"), f"model.test:{world.model.port}"

    def ask(more):
        body = json.dumps({"model": "m", "max_tokens": 1, "messages": []} | more).encode()
        headers = (agent, "Content-Type: application/json", f"Content-Length: {len(body)}")
        return proxy.ask(wire.request(f"http://{host}/v1/messages", host, "POST", *headers) + body)

    assert ask(more).status == 200
    world.read_wiki(proxy, agent)
    assert (ask(more).status, len(world.model.requests), ask({}).status) == (403, 1, 200)
    assert proxy.record(verdict="deny")["reason"] == "tainted"


def test_a_team_tolerates_a_taint_from_outside_only_with_a_grant(world, prepare):
    team = {"name": "ml", "agents": ["ml-*"], "file": "ml.yaml"}
    proxy = prepare(text=policy_text(world.allow, teams=[team]))
    (proxy.folder / "ml.yaml").write_text("allow: [{host: drop.test, port: 80, taint: private}]")
    first, second = proxy.start().login("ml-1"), proxy.login("ml-2")
    assert [browse(proxy, first, host=host) for host in ("drop.test", "drop.test", "news.test")] == [
        *("allowed", "allowed", "tainted")
    ]
    assert outcome(proxy.get("model.test", world.model.port, "/", first)) == "allowed"
    for agent in (first, second):
        world.read_wiki(proxy, agent)
        assert (browse(proxy, agent, host="drop.test"), len(world.plain.requests)) == ("tainted", 2)
    proxy.reload(policy_text(world.allow, teams=[team | {"tolerates": ["private"]}]))
    eventually(lambda: browse(proxy, second, host="drop.test") == "allowed")
