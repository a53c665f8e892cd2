"""Requests that wait for a person."""

import json
import signal
import time

import pytest

from tests.behaviour.test_carrying import FLAT, MiB, send_until_blocked
from tests.lab import wire
from tests.lab.origins import echo
from tests.lab.process import policy_text, rule
from tests.lab.routes import Route
from tests.lab.waiting import eventually

pytestmark = pytest.mark.also("redis")


def knock(proxy, target, *headers, source="127.0.0.1"):
    sock = proxy.dial(source)
    sock.sendall(wire.request(target, None, "CONNECT", *headers))
    return sock


def guarded(origin, host="deploy.test"):
    return rule(host, origin.port, protocol="tcp", approval="required", purpose="releases")


def test_a_request_waits_unresolved_and_unbuffered_until_it_is_approved(start, web, dns, route):
    origin = web(tls=route.tls)
    proxy = start([route.rule(origin, approval="required")], idle_timeout="1s", head_timeout="1s")
    per_request, before = route.name in ("plain", "inspected"), proxy.peak_memory()
    sock = route.open(proxy, origin) if per_request else knock(proxy, f"allowed.test:{origin.port}")
    with sock:
        if per_request:
            sock.sendall(route.request(origin, "/deploy?key=hunter2", "POST", f"Content-Length: {2**33}"))
        (entry,) = proxy.waiting()
        assert send_until_blocked(sock, 128 * MiB) < 32 * MiB
        time.sleep(0.7)  # Past the limits on idleness, which do not apply to waiting.
        assert (dns.questions, origin.connections, proxy.peak_memory() - before < FLAT) == ([], 0, True)
        assert (entry.get("path"), "hunter2" in str(entry)) == ("/deploy" if per_request else None, False)
        assert proxy.call(f"approvals/{entry['id']}/approve").status_code == 200
        eventually(lambda: origin.requests if per_request else origin.connections)
    assert proxy.record(verdict="ask", approval=entry["id"])
    assert proxy.record(verdict="allow", reason="approved", approval=entry["id"])
    assert proxy.record("approval", action="approved", actor="admin")
    assert "deploy" not in proxy.log.read_text()


def test_retries_make_one_entry_and_one_approval_lets_one_through(start, tcp):
    origin = tcp(echo)
    proxy = start([guarded(origin)])
    target, login = f"deploy.test:{origin.port}", proxy.login("ci-1")
    socks = [knock(proxy, target, login) for _ in range(3)]
    (entry,) = proxy.waiting(3)
    listed = proxy.cli("approvals", "list").stdout.splitlines()[1].split()
    assert listed[:7] == [entry["id"], "ci-1", "someone@corp.example", "127.0.0.1", target, "releases", "3"]
    assert proxy.cli("approvals", "approve", entry["id"]).stdout == f"Approved ci-1: {target} once.\n"
    (again,) = proxy.waiting(2)
    assert proxy.cli("approvals", "approve", entry["id"]).returncode == 2
    assert proxy.cli("approvals", "deny", again["id"]).returncode == 0
    assert sorted(wire.read_reply(sock).status for sock in socks) == [200, 403, 403]
    assert (origin.connections, len(proxy.records(reason="approval_denied"))) == (1, 2)


def test_a_client_that_gave_up_succeeds_on_its_retry_and_nobody_else_does(start, web):
    route = Route("inspected")
    origin = web(tls=route.tls)
    proxy = start([route.rule(origin, id="read", requests=["GET /**"]), route.rule(origin, approval="required")])
    mine, theirs = proxy.login("mine"), proxy.login("theirs")

    def send(login, method="POST", path="/a?x=1"):
        sock = route.open(proxy, origin, login)
        sock.sendall(route.request(origin, path, method))
        return sock

    assert wire.read_reply(send(mine, "GET", "/")).status == 200
    with send(mine):
        (entry,) = proxy.waiting()
    proxy.call(f"approvals/{entry['id']}/approve")
    others = [send(theirs), send(mine, "PUT"), send(mine, path="/a?x=2")]
    assert (len(proxy.waiting(3)), len(origin.requests)) == (3, 1)
    with send(mine) as retry:
        assert wire.read_reply(retry).status == 200
        retry.sendall(route.request(origin, "/a?x=1", "POST"))
        assert (len(proxy.waiting(4)), len(origin.requests), len(others)) == (4, 2, 3)


def test_an_approval_for_a_time_covers_that_agent_and_destination_and_survives_a_kill(start, tcp):
    origin = tcp(echo)
    proxy = start([guarded(origin), guarded(origin, "other.test")])
    target, login = f"deploy.test:{origin.port}", proxy.login("ci-1")
    with knock(proxy, target, login) as sock:
        proxy.call(f"approvals/{proxy.waiting()[0]['id']}/approve", seconds=6)
        assert wire.read_reply(sock).status == 200
    proxy.stop(signal.SIGKILL)
    proxy.start()
    with proxy.tunnel("deploy.test", origin.port, login) as sock:
        held = [knock(proxy, target, proxy.login("ci-2")), knock(proxy, f"other.test:{origin.port}", login)]
        assert len(proxy.waiting(2)) == len(held)
        assert wire.read_to_end(sock) == b""  # It ends with its approval.
    assert proxy.record("close", reason="revoked")


def test_silence_refuses_and_the_queue_is_bounded_per_agent(start, dns):
    proxy = start(text=policy_text(deny=["bad.test"], default="ask"), approval_timeout="3s", max_approvals=2)
    login = proxy.login("noisy")
    assert proxy.connect("bad.test:443", login).outcome == (403, "explicit_deny")
    socks = [knock(proxy, f"{name}.test:443", login) for name in "ab"]
    proxy.waiting(2)
    assert proxy.connect("c.test:443", login).outcome == (429, "too_many_approvals")
    socks.append(knock(proxy, "c.test:443", proxy.login("quiet")))
    assert (len(proxy.waiting(3)), proxy.metric("egress_pending_approvals")) == (3, 3)
    assert {wire.read_reply(sock).outcome for sock in socks} == {(403, "approval_timeout")}
    assert (dns.questions, proxy.waiting(0), len(proxy.records("approval", action="expired"))) == ([], [], 3)


def test_an_approval_opens_no_private_address_and_no_other_anonymous_client(start, tcp):
    origin = tcp()
    proxy = start(text=policy_text(default="ask"))
    with knock(proxy, f"inside.test:{origin.port}") as sock:
        (entry,) = proxy.waiting()
        with knock(proxy, f"inside.test:{origin.port}", source="127.0.0.2"):
            proxy.waiting(2)
            proxy.call(f"approvals/{entry['id']}/approve", seconds=60)
            assert wire.read_reply(sock).outcome == (403, "private_address")
            assert proxy.waiting()[0]["client"] == "127.0.0.2"
    assert origin.connections == 0


def test_a_waiting_request_follows_reloads_and_revocations(start, tcp):
    origin = tcp(echo)
    proxy = start([guarded(origin, f"{name}.test") for name in "abc"])
    socks = [knock(proxy, f"{name}.test:{origin.port}", proxy.login(name)) for name in "abc"]
    proxy.waiting(3)
    proxy.reload(policy_text([rule("a.test", origin.port), guarded(origin, "c.test")], ["b.test"]))
    proxy.call("tokens/revoke", agent="c")
    assert [wire.read_reply(sock).status for sock in socks] == [200, 403, 407]
    assert eventually(lambda: origin.connections) == 1


def test_the_webhook_hears_of_each_entry_once_and_in_harmless_words(start, tcp, web):
    bodies = []

    def receive(sock):
        head = wire.read_head(sock)
        bodies.append(json.loads(wire.read_exactly(sock, int(head.partition(b"Length: ")[2].split()[0]))))
        sock.sendall(b"HTTP/1.1 400 Bad\r\n\r\n")

    hook, origin = tcp(receive), web()
    proxy = start(
        [rule("deploy.test", origin.port, approval="required")],
        approval_webhook=f"http://127.0.0.1:{hook.port}/hunter2",
    )
    socks = [proxy.dial(), proxy.dial()]
    for sock in socks:
        sock.sendall(
            wire.request(
                f"http://deploy.test:{origin.port}/<!channel>\u009b2J;/../x",
                "deploy.test",
                "*A`&",
                "X-HTTP-Method: DELETE",
            )
        )
    (entry,) = proxy.waiting(2)
    eventually(lambda: "answered 400" in proxy.output)
    what, how = f"`anonymous` asks for `?A?? deploy.test:{origin.port}`", f"egressgate approvals approve {entry['id']}"
    assert [body["text"] for body in bodies] == [f"{what}. To allow it: `{how}`"]
    assert ("channel" in str(bodies), "hunter2" in proxy.output) == (False, False)
    assert "/<!channel>\\x9b2J;/../x [overridden by x-http-method]" in proxy.cli("approvals", "list").stdout


def test_a_lasting_approval_can_be_narrowed_to_the_same_request(start, web):
    origin = web()
    proxy = start([rule("deploy.test", origin.port, approval="required")])
    where = f"deploy.test:{origin.port}"

    def send(method, path):
        sock = proxy.dial()
        sock.sendall(wire.request(f"http://{where}{path}", where, method))
        return sock

    with send("POST", "/jobs") as first:
        (entry,) = proxy.waiting()
        assert "any method" in entry["scopes"]["destination"]
        said = proxy.cli("approvals", "approve", entry["id"], "--for", "1h", "--same-request").stdout
        assert said == f"Approved anonymous: only POST {where}/jobs, with the same query, for 1h.\n"
        assert wire.read_reply(first).status == 200
    with send("POST", "/jobs") as again:
        assert wire.read_reply(again).status == 200
    with send("DELETE", "/jobs"), send("POST", "/jobs/1"), send("POST", "/jobs?all=1"):
        assert (len(proxy.waiting(3)), len(origin.requests)) == (3, 2)
    assert proxy.record("approval", action="approved", scope="request")
