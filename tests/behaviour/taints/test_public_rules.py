"""A public rule opens every name that nothing else names, and no address that is not public."""

import pytest

from tests.behaviour.taints.conftest import PUBLIC, READ, TUNNEL, browse, outcome
from tests.lab import wire
from tests.lab.keys import fake_key
from tests.lab.process import rule

WEBSOCKET = ("Upgrade: websocket", "Connection: Upgrade", "Sec-WebSocket-Version: 13")


@pytest.mark.also("mitmdump")
def test_it_is_inspected_with_requests_and_a_tunnel_without(world, start):
    proxy = start([READ, TUNNEL])
    with proxy.tls("news.test", 443, inspected=True) as sock:
        assert wire.ask(sock, wire.request("/", "news.test")).body == b"hello"
    with proxy.tunnel("news.test", 7000) as sock:
        assert wire.echoes(sock)
    assert (browse(proxy), outcome(proxy.connect("news.test:22"))) == ("allowed", "default_deny")


@pytest.mark.parametrize(
    ("method", "headers", "body"),
    [
        ("POST", ["Content-Length: 1"], b"x"),
        ("GET", ["Content-Length: 1"], b"x"),
        ("GET", ["Transfer-Encoding: chunked"], b"1\r\nx\r\n0\r\n\r\n"),
        ("OPTIONS", ["Content-Length: 1"], b"{"),
        ("GET", WEBSOCKET, b""),
        ("GET", ["X-HTTP-Method-Override: POST"], b""),
    ],
)
def test_a_read_only_rule_allows_no_body_and_no_websocket(world, start, dns, method, headers, body):
    proxy = start([READ | {"requests": ["GET,HEAD,OPTIONS /**"]}])
    with proxy.tls("drop.test", 443, inspected=True) as sock:
        assert wire.ask(sock, wire.request("/", "drop.test", method, *headers) + body).status == 403
    assert (world.secure.connections, dns.questions) == (0, [])


def test_private_addresses_and_denies_stay_closed_through_redirects_and_rebinding(world, start, dns, web):
    inside, dns.ttl = web(port=80), 0
    dns.answers |= {"mixed.test": [PUBLIC, "127.0.0.1"], "link.test": ["169.254.0.9"], "bad.test": [PUBLIC]}
    proxy = start([READ], ["bad.test"])
    assert proxy.get("news.test", 80, "/redirect?to=http://inside.test/").status == 302
    hosts = ("inside.test", "localhost", "mixed.test", "link.test", "bad.test", PUBLIC, "127.0.0.1")
    assert [browse(proxy, host=host) for host in hosts] == [
        *["private_address"] * 3,
        *("metadata_address", "explicit_deny", "default_deny", "default_deny"),
    ]
    dns.answers["news.test"] = ["127.0.0.1"]
    refusal = proxy.get("news.test", 80)
    assert (outcome(refusal), "rule web" in refusal.json["detail"]) == ("private_address", False)
    assert (inside.connections, len(world.plain.requests), "bad.test" in dns.names) == (0, 1, False)


def test_behind_an_upstream_proxy_a_name_must_still_be_public(world, start, dns, web):
    upstream = web()
    dns.answers["intranet.test"] = "NXDOMAIN"
    proxy = start([READ], upstream=f"http://127.0.0.1:{upstream.port}")
    assert [browse(proxy, host=host) for host in ("inside.test", "intranet.test")] == ["private_address", "dns_failed"]
    assert upstream.connections == 0
    assert (browse(proxy), upstream.requests[0].path) == ("allowed", "http://news.test/")


def test_a_name_that_has_a_rule_on_any_port_is_not_public(world, start):
    proxy = start([READ, rule("drop.test", 8443, agents=["other"])])
    assert (browse(proxy, host="drop.test"), world.plain.connections) == ("default_deny", 0)


def test_scan_limits_agents_and_approval_work_on_it(world, start):
    terms = {"scan": "secrets", "limits": {"requests": "2/day"}, "agents": ["a"]}
    asks = READ | {"id": "asks", "agents": ["c"], "approval": "required"}
    proxy = start([READ | terms, asks], approval_timeout="1s")
    a, b, c = map(proxy.login, "abc")
    assert outcome(proxy.get("drop.test", 80, f"/?k={fake_key('github_token')}", a)) == "secret_detected"
    assert (browse(proxy, b), browse(proxy, c), world.plain.requests) == ("wrong_agent", "approval_timeout", [])
    assert "request_limit" in [browse(proxy, a, host=host) for host in ("news.test", "drop.test", "news.test")]


def test_a_token_is_narrowed_to_its_own_hosts_and_never_widened(world, start, dns):
    proxy = start(world.allow, ["bad.news.test"])
    issued = proxy.cli(
        "token", "issue", "--agent=job", "--principal=p", "--only-host=.NEWS.test:80", "--only-host=x:22"
    )
    login = wire.basic("job", issued.stdout.strip())
    assert [browse(proxy, login, host=host) for host in ("news.test", "drop.test", "bad.news.test")] == [
        *("allowed", "out_of_scope", "explicit_deny")
    ]
    others = [outcome(proxy.connect(target, login)) for target in ("news.test:443", "x:22")]
    assert (others, outcome(world.read_wiki(proxy, login))) == (["out_of_scope", "default_deny"], "out_of_scope")
    assert (dns.names, world.wiki.connections) == ({"news.test"}, 0)
    proxy.stop()
    assert browse(proxy.start(), login, host="drop.test") == "out_of_scope"
    for hosts in ([], ["https://news.test/"], ["a*b.test"]):
        assert proxy.call("tokens", agent="job", principal="p", only_hosts=hosts).status_code == 400
