"""What is let through and what is refused, with the origin and the resolver as witnesses."""

import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.lab import wire
from tests.lab.origins import echo, server_context
from tests.lab.process import policy_text, rule
from tests.lab.waiting import eventually

pytestmark = pytest.mark.also("mitmdump", long=True)


def both_ways(proxy, host, port):
    """The outcome of CONNECT, which a plain request to the same place must share."""
    tunnel, plain = proxy.connect(f"{host}:{port}"), proxy.get(host, port)
    assert tunnel.status == plain.status
    assert tunnel.status == 200 or tunnel.json == plain.json
    return tunnel


def test_an_allowed_request_passes_and_is_recorded(start, web, route):
    origin = web(tls=route.tls)
    proxy = start([route.rule(origin, purpose="testing", id="mine")])
    with route.open(proxy, origin) as sock:
        for _ in range(8):
            assert wire.ask(sock, route.request(origin)).body == b"hello"
    assert origin.connections == 1
    close = proxy.record("close", reason="done", rule="mine", address="127.0.0.1")
    assert close["bytes_down"] > close["bytes_up"] > 8 * len("GET / HTTP/1.1")
    expected = {"verdict": "allow", "rule": "mine", "purpose": "testing", "host": "allowed.test", "port": origin.port}
    decisions = proxy.records(id=close["id"], client="127.0.0.1", address="127.0.0.1", **expected)
    methods = ["CONNECT"] * (route.name != "plain") + ["GET"] * 8 * (route.name != "tunnelled")
    assert [record["method"] for record in decisions] == methods


def test_a_refusal_explains_itself_and_nothing_leaves(start, tcp, dns):
    origin = tcp()
    proxy = start([rule("allowed.test", origin.port)])
    reply = both_ways(proxy, "marker.denied.test", origin.port)
    target = f"marker.denied.test:{origin.port}"
    assert (reply.status, reply.phrase) == (403, f"egressgate refused {target} (default_deny)")
    assert reply.headers["proxy-status"] == f'egressgate; error=http_request_denied; details="{target}: default_deny"'
    assert f"`egressgate allow {target}`" in reply.json["detail"]
    assert len(proxy.records(**reply.json)) == 2
    assert (dns.questions, origin.connections) == ([], 0)


def test_no_spelling_of_a_name_gets_round_its_deny(start, web, dns):
    origin = web()
    proxy = start([rule("*.corp.test", origin.port)], ["bad.corp.test"])
    for spelling in (
        "BAD.corp.test.",
        "bad.CORP.test",
        "\uff42ad.corp.test",
        "bad\u3002corp.test",
        "b\u00adad.corp.test",
    ):
        reply = both_ways(proxy, spelling, origin.port)
        assert (reply.outcome, reply.json["rule"]) == ((403, "explicit_deny"), "bad.corp.test")
    assert (dns.questions, origin.connections) == ([], 0)
    assert both_ways(proxy, "GOOD.corp.test.", origin.port).status == 200
    assert dns.names == {"good.corp.test"}


def test_a_malformed_host_is_never_resolved_and_its_record_is_one_line(start, tcp, dns):
    origin = tcp()
    proxy = start([rule("*.corp.test", origin.port), {"host": "127.0.0.1", "port": origin.port}])
    hosts = [
        *(f"evil.test{char}.corp.test" for char in "\0\n\r\t \x1b\x7f\x85\u2028\udcff%\\\"'*"),
        *("evil.test\r\n.corp.test", "a..corp.test", "a.corp.test..", "[a.corp.test]", "a" * 64 + ".corp.test"),
        *("2130706433", "0x7f000001", "0177.0.0.1", "127.1", "127.0.0.1.", "[127.0.0.1]", "[::1%lo]", ""),
    ]
    for host in hosts:
        for reply in (proxy.connect(f"{host}:{origin.port}"), proxy.get(host, origin.port)):
            assert reply.outcome == (400, "malformed"), host
    assert len(proxy.records(reason="malformed")) == 2 * len(hosts)
    assert proxy.records(host="evil.test\\x00.corp.test")
    assert all(line.isascii() and line.isprintable() for line in proxy.log.read_text().split("\n"))
    assert (dns.questions, origin.connections) == ([], 0)


def test_what_is_not_a_proxy_request_is_refused_at_once(start):
    proxy = start(head_timeout="10m")
    for data, hint in (
        (wire.client_hello("a.test"), "starts with http://"),
        (b"\x00\x01\x00", "request line"),
        (wire.request("/", "a.test"), "This is a proxy"),
        (wire.request("ftp://a.test/", "a.test"), "http:// or https://"),
        (wire.request("a.test", None, "CONNECT"), "port is missing"),
        (wire.request("a.test:65536", None, "CONNECT"), "1 to 65535"),
        (wire.request("a.test:443", None, "connect"), "in capitals"),
        (b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", "HTTP/1.1"),
    ):
        reply = proxy.ask(data)
        assert reply.outcome == (400, "malformed")
        assert hint in reply.json["detail"]
    assert len(proxy.records(reason="malformed")) == 8


def test_a_denied_address_in_an_allowed_range_is_refused_however_it_is_reached(start, web, dns):
    allowed = web(host="127.0.0.2")
    denied = web(host="127.0.0.3", port=allowed.port)
    dns.answers = {
        "one.test": ["127.0.0.3"],
        "mixed.test": ["127.0.0.2", "127.0.0.3"],
        "six.test": ["::ffff:127.0.0.3"],
    }
    names = [rule(name, allowed.port) for name in dns.answers]
    proxy = start([{"host": "127.0.0.0/16", "port": allowed.port}, *names], ["127.0.0.3"])
    for host in ("127.0.0.3", "[::ffff:127.0.0.3]", "[::ffff:7f00:3]", "[0:0:0:0:0:FFFF:7f00:3]", *dns.answers):
        reply = both_ways(proxy, host, allowed.port)
        assert (reply.outcome, reply.json["rule"]) == ((403, "explicit_deny"), "127.0.0.3")
    assert (denied.connections, allowed.connections) == (0, 0)
    assert both_ways(proxy, "[::ffff:127.0.0.2]", allowed.port).status == 200


def test_a_private_address_needs_resolves_to(start, web):
    origin = web()
    proxy = start([{"host": "mirror.test", "port": origin.port}])
    reply = both_ways(proxy, "mirror.test", origin.port)
    assert reply.outcome == (403, "private_address")
    assert f"`resolves_to` in rule mirror.test:{origin.port}" in reply.json["detail"]
    assert origin.connections == 0
    proxy.reload(policy_text([rule("mirror.test", origin.port)]))
    assert proxy.get("mirror.test", origin.port).body == b"hello"


def test_a_name_that_turns_to_another_address_never_reaches_it(start, web, dns):
    origin = web(host="127.0.0.2")
    mock = web(port=origin.port)
    dns.ttl, dns.answers["rebind.test"] = 0, ["127.0.0.2"]
    proxy = start([rule("rebind.test", origin.port, resolves_to=["127.0.0.2"])])
    with proxy.tunnel("rebind.test", origin.port) as sock:
        dns.answers["rebind.test"] = ["127.0.0.1"]
        assert wire.ask(sock, wire.request("/", "rebind.test")).body == b"hello"
    assert dns.lookups("rebind.test") == 1
    assert both_ways(proxy, "rebind.test", origin.port).outcome == (403, "private_address")
    dns.answers["rebind.test"] = ["127.0.0.2", "127.0.0.1"]
    assert both_ways(proxy, "rebind.test", origin.port).outcome == (403, "private_address")
    assert (mock.connections, origin.connections) == (0, 1)


def test_a_resolver_that_fails_refuses_and_holds_up_nobody_else(start, web, dns):
    origin = web()
    dns.answers = {"a.lab.test": "NXDOMAIN", "b.lab.test": "SERVFAIL", "c.lab.test": [], "d.lab.test": "silence"}
    proxy = start([rule("*.lab.test", origin.port)], dns_timeout="4s")
    with proxy.dial() as waiting:
        waiting.sendall(wire.request(f"d.lab.test:{origin.port}", None, "CONNECT"))
        eventually(lambda: dns.lookups("d.lab.test"))
        assert proxy.get("fine.lab.test", origin.port).status == 200
        assert not proxy.records(host="d.lab.test")
        assert wire.read_reply(waiting).outcome == (502, "dns_failed")
    for name in ("a.lab.test", "b.lab.test", "c.lab.test"):
        assert both_ways(proxy, name, origin.port).outcome == (502, "dns_failed")
    assert origin.connections == 1
    assert proxy.metric("egress_dns_failures_total") == 7


def test_a_name_is_looked_up_once_for_its_ttl(start, web, dns):
    origin = web()
    proxy = start([rule("*.lab.test", origin.port)])
    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(lambda _: proxy.get("long.lab.test", origin.port).status, range(16))) == {200}
    assert dns.lookups("long.lab.test") == 1
    dns.ttl = 1
    eventually(lambda: proxy.get("short.lab.test", origin.port) and dns.lookups("short.lab.test") == 2)


def test_the_hosts_file_answers_first_and_is_vetted_like_dns(start, web, dns, tmp_path):
    origin, hosts = web(host="127.0.0.2"), tmp_path / "hosts"
    hosts.write_text("# comment\nnot an entry\n127.0.0.2\tother Pinned.Test  # comment\n")
    proxy = start([rule("pinned.test", origin.port, resolves_to=["127.0.0.2"])], hosts_file=hosts)
    assert proxy.get("pinned.test", origin.port).status == 200
    hosts.write_text("127.0.0.3 pinned.test\n")
    eventually(lambda: proxy.get("pinned.test", origin.port).status == 403)
    assert dns.questions == []


def test_the_next_address_is_tried_when_one_refuses_or_is_silent(start, web, dns, cleanup):
    origin = web(host="127.0.0.4")
    silent = cleanup.enter_context(socket.create_server(("127.0.0.3", origin.port), backlog=0))
    cleanup.enter_context(socket.create_connection(silent.getsockname()))  # Fills its queue, so it drops the next.
    dns.answers = {
        "many.test": ["127.0.0.2", "127.0.0.3", "127.0.0.4"],
        "a.test": ["127.0.0.2"],
        "b.test": ["127.0.0.3"],
    }
    proxy = start([rule(name, origin.port) for name in dns.answers], connect_timeout="2s")
    assert proxy.get("many.test", origin.port).body == b"hello"
    assert proxy.record("close")["address"] == "127.0.0.4"
    assert both_ways(proxy, "a.test", origin.port).outcome == (502, "connect_failed")
    assert both_ways(proxy, "b.test", origin.port).outcome == (504, "connect_timeout")
    eventually(lambda: len(proxy.records("close", reason="connect_timeout", address=None)) == 2)


def test_an_ipv6_origin_is_reached_by_name_and_by_address(namespace, start, web, dns):
    origin = web(host="::1")
    dns.answers["six.test"] = ["::1"]
    proxy = start([rule("six.test", origin.port, resolves_to=["::1"]), f"[::1]:{origin.port}"])
    assert proxy.get("six.test", origin.port).body == proxy.get("[::1]", origin.port).body == b"hello"


def test_no_rule_opens_the_proxy_itself_or_a_sandbox(start, tcp):
    sandbox = tcp(host="127.0.9.1")
    proxy = start(sandbox_subnet="127.0.9.0/24", admin="0.0.0.0:0")
    ports = [proxy.port, proxy.admin_port, sandbox.port]
    proxy.reload(policy_text([{"host": "127.0.0.0/8", "ports": ports}, rule("self.test", None) | {"port": ports}]))
    for host, port in (
        ("127.0.0.1", proxy.port),
        ("self.test", proxy.port),
        ("self.test", proxy.admin_port),
        ("127.0.0.77", proxy.admin_port),
        ("[::ffff:127.0.0.1]", proxy.admin_port),
        ("0.0.0.0", proxy.admin_port),
        ("127.0.9.1", sandbox.port),
    ):
        assert both_ways(proxy, host, port).outcome == (403, "forbidden_address")
    assert sandbox.connections == 0


def test_host_gateway_means_that_one_address(start, web, dns):
    host = web(host="127.0.0.2")
    other = web(port=host.port)
    dns.answers = {"host.docker.internal": ["127.0.0.2"], "host.lab.test": ["127.0.0.2"]}
    proxy = start([rule("*.lab.test", host.port, resolves_to=["host-gateway"])])
    assert proxy.get("host.lab.test", host.port).status == 200
    assert proxy.get("other.lab.test", host.port).outcome == (403, "private_address")
    assert other.connections == 0


def test_a_wildcard_leaves_out_its_own_name_and_lookalikes(start, tcp, dns):
    origin = tcp(echo)
    proxy = start([rule("*.index.test", origin.port)])
    near_miss = both_ways(proxy, "index.test", origin.port)
    assert f"Rule *.index.test:{origin.port} covers the names below" in near_miss.json["detail"]
    assert "but not on port 9" in both_ways(proxy, "a.index.test", 9).json["detail"]
    for host in ("notindex.test", "a.notindex.test", "a.index.test.evil.test"):
        assert both_ways(proxy, host, origin.port).outcome == (403, "default_deny")
    assert (dns.questions, origin.connections) == ([], 0)


def test_report_mode_lets_unlisted_names_through_and_enforces_the_rest(namespace, start, web, tcp, dns):
    public = "11.0.0.1"  # This namespace's own address; nothing here has a route to the real one.
    namespace(public)
    secure, private = web(host=public, port=443, tls=server_context("new.test")), tcp(port=443)
    dns.answers = {name: [public] for name in ("new.test", "bad.test", "listed.test")}
    proxy = start(text=policy_text(["listed.test:80"], ["bad.test"], mode="report"))
    with proxy.tls("new.test", 443) as sock:
        assert wire.ask(sock, wire.request("/", "new.test")).body == b"hello"
    assert proxy.record(host="new.test", verdict="would_deny", reason="default_deny", rule=None)
    refused = {"bad.test": "explicit_deny", "listed.test": "default_deny", public: "default_deny"}
    for host, reason in (refused | {"inside.test": "private_address"}).items():
        assert both_ways(proxy, host, 443).outcome == (403, reason)
    assert (secure.connections, private.connections) == (1, 0)
    with proxy.tunnel("new.test", 443) as sock:
        sock.sendall(wire.client_hello("bad.test"))
        assert proxy.record(reason="name_mismatch", verdict="deny")
