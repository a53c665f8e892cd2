"""What an approval with a time lets through."""

import signal

import pytest

from egressgate.proxy.access.approvals import ApprovalKey, GrantScope
from egressgate.proxy.policy.decision import Decision, Reason, Verdict
from egressgate.proxy.policy.request_rules import HttpRequest
from tests.lab import wire
from tests.lab.process import rule


@pytest.fixture
def origin(web):
    return web()


@pytest.fixture
def allow(origin):
    return [rule("deploy.test", origin.port, approval="required")]


@pytest.fixture
def send(origin, cleanup):
    def send(proxy, method, path, *headers):
        sock, where = cleanup.enter_context(proxy.dial()), f"deploy.test:{origin.port}"
        sock.sendall(wire.request(f"http://{where}{path}", where, method, *headers))
        return sock

    return send


def test_it_covers_only_that_method_and_path_and_survives_a_kill(start, allow, origin, send):
    proxy = start(allow)
    first, longer = send(proxy, "GET", "/bytes?n=1"), send(proxy, "GET", "/bytes?n=2")
    said = proxy.cli("approvals", "approve", proxy.waiting(2)[0]["id"], "--for", "1h").stdout
    assert said == f"Approved anonymous: only GET deploy.test:{origin.port}/bytes, with any query, for 1h.\n"
    assert [wire.read_reply(sock).status for sock in (first, longer)] == [200, 200]
    assert proxy.record("approval", action="approved", scope="path")
    proxy.stop(signal.SIGKILL)
    proxy.start()
    assert wire.read_reply(send(proxy, "GET", "/bytes?n=3")).status == 200
    others = [
        ("DELETE", "/bytes?n=1"),
        ("GET", "/bytes/1"),
        ("GET", "/bytes/../admin"),
        ("GET", "/bytes?n=1&_method=DELETE"),
        ("GET", "/bytes?n=1", "X-HTTP-Method-Override: DELETE"),
        ("GET", "/bytes?n=1", "X-Original-URL: /admin"),
    ]
    for other in others:
        send(proxy, *other)
    assert (sum("overrides" in entry for entry in proxy.waiting(len(others))), len(origin.requests)) == (3, 3)


def test_whole_host_widens_it(start, allow, send):
    proxy = start(allow)
    first = send(proxy, "GET", "/bytes?n=1")
    approve = ("approvals", "approve", proxy.waiting()[0]["id"], "--whole-host")
    assert "--whole-host needs --for" in proxy.cli(*approve).stderr
    assert "only one of them" in proxy.cli(*approve, "--for=1h", "--same-request").stderr
    assert "with any method and path" in proxy.cli(*approve, "--for=1h").stdout
    assert [wire.read_reply(sock).status for sock in (first, send(proxy, "POST", "/other"))] == [200, 200]


def test_a_replica_that_does_not_hold_the_request_grants_the_same(start, allow, origin, send, redis):
    holder, other = start(allow, store=redis.url), start(allow, store=redis.url)
    first = send(holder, "GET", "/bytes?n=1")
    assert other.call(f"approvals/{other.waiting()[0]['id']}/approve", seconds=3600).json()["scope"] == "path"
    assert wire.read_reply(first).status == 200
    for proxy in (holder, other):
        assert wire.read_reply(send(proxy, "GET", "/bytes?n=2")).status == 200
        send(proxy, "DELETE", "/bytes?n=1")
    assert (other.waiting(2)[0]["method"], len(origin.requests)) == ("DELETE", 3)


def test_grants_keep_the_keys_under_which_0_2_0_stored_them():
    decision = Decision(verdict=Verdict.ASK, reason=Reason.APPROVAL_REQUIRED, host="deploy.test", port=443)
    key = ApprovalKey.of(None, "127.0.0.1", decision, HttpRequest("GET", "/jobs?page=1"))
    request = "c8e9f0061755a4785e0216d549efb55361f161ab20bad6845107d140fd16584c"
    assert key.standing(GrantScope.REQUEST) == f"@127.0.0.1 deploy.test:443 {request} repeated"
    assert key.standing(GrantScope.DESTINATION) == "@127.0.0.1 deploy.test:443"
