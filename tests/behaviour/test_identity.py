"""Tokens, address bindings, halts and admin tokens."""

import json
import signal
import sqlite3
from contextlib import closing

import pytest

from tests.lab import wire
from tests.lab.origins import echo
from tests.lab.process import policy_text, raw, rule
from tests.lab.waiting import eventually

pytestmark = [pytest.mark.also("mitmdump", long=True), pytest.mark.also("redis")]


def test_a_token_names_agent_and_principal_in_every_record_and_travels_no_further(start, web, route):
    origin = web(tls=route.tls)
    proxy = start([route.rule(origin, agents=["ci-*"])])
    token = proxy.call("tokens", agent="ci-1", principal="someone").json()["token"]
    login = wire.basic("ci-1", token)
    with route.open(proxy, origin, login) as sock:
        repeated = [login] if route.name in ("inspected", "plain in CONNECT") else []
        assert wire.ask(sock, route.request(origin, "/", "GET", *repeated)).status == 200
    assert proxy.record("close", agent="ci-1", principal="someone")
    assert {(record["agent"], record["principal"]) for record in proxy.records()} == {("ci-1", "someone")}
    assert "Proxy-Authorization" not in origin.requests[0].headers
    for others in ([], [proxy.login("dev-1")]):
        assert proxy.connect(f"allowed.test:{origin.port}", *others).outcome == (403, "wrong_agent")
        assert proxy.get("allowed.test", origin.port, "/", *others).outcome == (403, "wrong_agent")
    assert origin.connections == 1
    proxy.stop()
    assert not any(token.encode() in path.read_bytes() for path in proxy.state.rglob("*") if path.is_file())


def test_a_bad_token_is_407_even_where_none_is_needed(start, tcp, dns):
    origin = tcp()
    proxy = start([raw("allowed.test", origin)])
    token = proxy.call("tokens", agent="ci-1", principal="someone").json()["token"]
    expired = proxy.login("ci-1", ttl=0.001)
    garbled = [f"Proxy-Authorization: {value}" for value in ("", "Basic", "Basic !!", "Basic /w==", f"Digest {token}")]
    for header in (
        wire.basic("ci-1", token + "0"),
        wire.basic("ci-2", token),
        wire.basic("ci-1", proxy.token),
        expired,
        *garbled,
    ):
        for reply in (
            proxy.connect(f"allowed.test:{origin.port}", header),
            proxy.get("allowed.test", origin.port, "/", header),
        ):
            assert reply.outcome == (407, "bad_token"), header
    assert (dns.questions, origin.connections) == ([], 0)
    assert proxy.connect(f"allowed.test:{origin.port}", f"Proxy-Authorization: Bearer {token}").status == 200
    assert proxy.call("tokens", token, method="GET").status_code == 401


def test_a_challenge_has_a_length_and_keeps_the_socket_for_the_retry(start, web, dns):
    origin = web()
    proxy = start(text=policy_text([rule("allowed.test", origin.port)], identity="required"))
    here, login = f"allowed.test:{origin.port}", proxy.login("ci-1")
    for target, method in ((here, "CONNECT"), (f"http://{here}/", "GET")):
        with proxy.dial() as sock:
            challenge = wire.ask(sock, wire.request(target, here, method))
            assert challenge.outcome == (407, "identity_required")
            assert challenge.headers["proxy-authenticate"].startswith("Basic ")
            assert wire.ask(sock, wire.request(target, here, method, login)).status == 200
    with proxy.dial() as sock:  # A request does not inherit the token of the one before it.
        assert wire.ask(sock, wire.request(f"http://{here}/", here, "GET", login)).status == 200
        assert wire.ask(sock, wire.request(f"http://{here}/", here)).status == 407
    assert len(origin.requests) == 2


def test_revocation_and_expiry_cut_that_tokens_connections_only(start, tcp):
    origin = tcp(echo)
    proxy = start([raw("allowed.test", origin)])
    token = proxy.cli("token", "issue", "--agent", "revoked", "--principal", "someone").stdout.removesuffix("\n")
    logins = [wire.basic("revoked", token), proxy.login("kept"), proxy.login("brief", ttl=3)]
    revoked, kept, brief = (proxy.tunnel("allowed.test", origin.port, login) for login in logins)
    assert proxy.call("tokens/revoke", token=token).json()["revoked"]
    assert wire.read_to_end(revoked) == wire.read_to_end(brief) == b""
    assert wire.echoes(kept)
    assert proxy.connect(f"allowed.test:{origin.port}", logins[0]).outcome == (407, "bad_token")
    assert {record["agent"] for record in proxy.records("close", reason="revoked")} == {"revoked", "brief"}
    assert proxy.record("token", action="revoked", actor="admin", agent="revoked")
    assert [proxy.cli("token", "revoke", *words).returncode for words in (["--agent", "kept"], ["nothing"], [])] == [
        0,
        1,
        2,
    ]
    assert wire.read_to_end(kept) == b""


@pytest.mark.not_in("redis")
def test_an_address_carries_its_tokens_scope_and_revocation_for_one_instance(start, tcp):
    """For clients such as the JVM, which cannot answer a challenge."""
    origin = tcp(echo)
    proxy = start([raw("a.test", origin, id="a", agents=["jvm"]), raw("b.test", origin), raw("c.test", origin, id="c")])

    def reasons(source="127.0.0.2"):
        replies = (proxy.connect(f"{host}.test:{origin.port}", source=source) for host in "abc")
        return ["allowed" if reply.status == 200 else reply.json["reason"] for reply in replies]

    anonymous, bound = ["wrong_agent", "allowed", "allowed"], ["allowed", "out_of_scope", "allowed"]
    issue = {"agent": "jvm", "principal": "someone", "address": "127.0.0.2", "rules": ["a", "c"]}
    id = proxy.call("tokens", **issue).json()["id"]
    assert (reasons(), reasons("127.0.0.3")) == (bound, anonymous)
    assert (
        proxy.call("tokens", **issue).status_code,
        proxy.call("tokens", **issue | {"rules": ["x"]}).status_code,
    ) == (409, 400)
    for instance, expected in (("another", anonymous), ("", bound)):
        proxy.stop()
        proxy.settings["instance"] = instance
        proxy.start()
        assert reasons() == expected
    with proxy.tunnel("a.test", origin.port, source="127.0.0.2") as sock:
        proxy.call("tokens/revoke", token=id)
        assert wire.read_to_end(sock) == b""
    assert reasons() == ["bad_token"] * 3
    proxy.call("tokens/revoke", token=id, release=True)
    assert reasons() == anonymous


def test_a_halt_cuts_one_agent_or_all_until_it_is_lifted_and_survives_a_kill(start, tcp, dns):
    origin = tcp(echo)
    proxy = start([raw("*.lab.test", origin)])
    target, one, other = f"a.lab.test:{origin.port}", proxy.login("one"), proxy.login("other")
    tunnels = [proxy.tunnel("a.lab.test", origin.port, login) for login in (one, other)]
    tunnels.append(proxy.tunnel("a.lab.test", origin.port, source="127.0.0.2"))
    assert proxy.cli("halt", "--agent", "one").stdout.startswith("HALTED one, by admin")
    assert (wire.read_to_end(tunnels[0]), wire.echoes(tunnels[1]), wire.echoes(tunnels[2])) == (b"", True, True)
    proxy.call("halts")
    assert [wire.read_to_end(sock) for sock in tunnels[1:]] == [b"", b""]
    assert len(eventually(lambda: proxy.records("close", reason="halted")[2:])) == 1

    proxy.stop(signal.SIGKILL)
    proxy.start()
    assert proxy.connect(f"new.lab.test:{origin.port}").outcome == (403, "halted")
    assert ("new.lab.test" in dns.names, proxy.metric("egress_halts")) == (False, 2)
    assert [halt["agent"] for halt in json.loads(proxy.cli("halt", "--lift", "--json").stdout)["halts"]] == ["one"]
    assert (proxy.connect(target, other).status, proxy.connect(target, one).status) == (200, 403)
    assert proxy.call("halts/lift", agent="typo").status_code == 404
    proxy.call("halts/lift", agent="one")
    assert proxy.connect(target, one).status == 200
    assert [(r["action"], r["actor"]) for r in proxy.records("halt")] == [("halted", "admin")] * 2 + [
        ("lifted", "admin")
    ] * 2


def test_each_admin_scope_can_do_its_own_job_and_no_other(start):
    proxy = start()
    scopes = {"reader": "read", "approver": "approve", "launcher": "issue:ci-*", "boss": "all"}
    tokens = {name: proxy.call("admins", name=name, scopes=[scope]).json()["token"] for name, scope in scopes.items()}
    theirs = proxy.call("tokens", agent="dev-1", principal="someone").json()["id"]
    jobs = [
        ("GET", "decisions", {}, "reader"),
        ("GET", "explain?target=a.test", {}, "reader"),
        ("GET", "records", {}, "reader"),
        ("GET", "halts", {}, "reader"),
        ("GET", "records?agent=ci-1", {}, "reader launcher"),
        ("GET", "sandbox?agent=ci-1", {}, "reader launcher"),
        ("GET", "approvals", {}, "reader approver"),
        ("POST", "approvals/x/approve", {}, "approver"),
        ("POST", "approvals/x/deny", {}, "approver"),
        ("POST", "tokens", {"agent": "ci-1", "principal": "someone"}, "launcher"),
        ("POST", "tokens", {"agent": "dev-1", "principal": "someone"}, ""),
        ("POST", "tokens/revoke", {"token": theirs}, ""),
        *(("POST", route, {}, "") for route in ("halts", "halts/lift", "firewall", "admins")),
        ("GET", "admins", {}, ""),
        ("DELETE", "admins/nobody", {}, ""),
    ]
    for method, route, body, allowed in jobs:
        able = {name for name, token in tokens.items() if proxy.call(route, token, method, **body).status_code != 403}
        assert able == {"boss", *allowed.split()}, route
    assert proxy.records("token", action="issued", agent="ci-1", actor="launcher")
    assert "issue:ci-*" in proxy.cli("admin", "list").stdout
    assert proxy.cli("admin", "add", "late", "--scope", "write").returncode == 2
    assert proxy.cli("admin", "remove", "boss").returncode == 0
    assert proxy.call("policy", tokens["boss"], "GET").status_code == 401


def test_the_guards_token_can_only_report(start):
    proxy = start()
    named = proxy.call("admins", name="second-guard", scopes=["report"]).json()["token"]
    report = {"bridge": "br0", "proxy": "10.0.0.2:3128", "drift": [], "sightings": [], "dropped": 0}
    for token in ((proxy.state / "guard/token").read_text().strip(), named):
        assert proxy.call("firewall", token, **report).json()["guards"][0]["report"] == report
        assert proxy.call("firewall", token, "GET").status_code == 200
        for route in (
            "policy",
            "whoami",
            "decisions",
            "records",
            "tokens",
            "approvals",
            "governing",
            "firewall/../policy",
        ):
            assert proxy.call(route, token, "GET").status_code == 403, route
        for route in ("halts", "halts/lift", "tokens", "tokens/revoke", "admins"):
            assert proxy.call(route, token, agent="ci-1").status_code == 403, route
    assert proxy.call("halts", method="GET").json() == {"halts": []}


@pytest.mark.not_in("redis")
def test_a_store_that_cannot_be_written_holds_up_no_traffic_and_opens_nothing(start, tcp):
    origin = tcp(echo)
    proxy = start([raw("free.test", origin), raw("limited.test", origin, limits={"requests": "100/day"})])
    login = proxy.login("ci-1")
    with closing(sqlite3.connect(proxy.state / "store.sqlite")) as intruder:
        assert intruder.execute("PRAGMA user_version").fetchone() == (1,)
        intruder.execute("BEGIN IMMEDIATE")
        assert proxy.connect(f"limited.test:{origin.port}", login).status == 200
        assert proxy.call("tokens", agent="ci-2", principal="someone").status_code == 503
        assert proxy.connect(f"limited.test:{origin.port}", login).outcome == (403, "store_failed")
        assert proxy.connect(f"free.test:{origin.port}", login).status == 200
        assert [token["agent"] for token in proxy.call("tokens", method="GET").json()["tokens"]] == ["ci-1"]
    eventually(lambda: proxy.connect(f"limited.test:{origin.port}", login).status == 200)
    proxy.stop()
    with closing(sqlite3.connect(proxy.state / "store.sqlite")) as later:
        later.execute("PRAGMA user_version = 99")
    assert (proxy.launch().process.wait(60), "newer egressgate" in proxy.output) == (2, True)


def test_a_label_after_the_token_is_recorded_and_changes_no_decision(start, tcp):
    origin = tcp()
    proxy = start([raw("allowed.test", origin, agents=["ci-1"])])
    token = proxy.call("tokens", agent="ci-1", principal="someone").json()["token"]
    here = f"allowed.test:{origin.port}"
    for label in ("", "a" * 17, "two.parts", "a b", "\x1b[2J"):
        assert proxy.connect(here, wire.basic("ci-1", f"{token}.{label}")).outcome == (407, "bad_token"), label
    assert origin.connections == 0
    assert proxy.connect(here, wire.basic("ci-1", f"{token}.Step1")).status == 200
    assert proxy.connect("other.test:443", wire.basic("ci-1", f"{token}.2")).outcome == (403, "default_deny")
    assert proxy.record("decision", label="Step1")["verdict"] == "allow"
    assert proxy.record("decision", label="2")["agent"] == "ci-1"
