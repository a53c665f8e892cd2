"""Clients that know no proxy: the DNS stub sends them to ports 443 and 80, or to a rule's `listen` port."""

import socket
import ssl

import pytest
from dnslib import RCODE, DNSRecord

from tests.lab import wire
from tests.lab.origins import echo, server_context
from tests.lab.process import free_port, policy_text, raw, rule

pytestmark = pytest.mark.also("mitmdump")

PROXY, ORIGIN = "127.0.0.2", "127.0.0.1"


def look_up(name, kind="A"):
    reply = DNSRecord.parse(DNSRecord.question(name, kind).send(PROXY, 53, timeout=20))
    return None if reply.header.rcode == RCODE.NXDOMAIN else [str(record.rdata) for record in reply.rr]


def dial(port, host=PROXY):
    return socket.create_connection((host, port), 20, ("127.0.0.9", 0))


def test_the_stub_answers_only_what_the_asker_could_reach_and_forwards_nothing(namespace, start, dns):
    allow = [".allowed.test", "plain.test:80", "ssh.test:22", rule("db.test", 5432, listen=5432)]
    proxy = start([*allow, {"host": "ci.test", "agents": ["ci-*"]}], ["bad.allowed.test"], dns_listen=f"{PROXY}:53")
    for name in ("Allowed.Test", "a.b.allowed.test", "plain.test", "db.test"):
        assert (look_up(name), look_up(name, "AAAA"), look_up(name, "TXT")) == ([PROXY], [], [])
        assert proxy.record("dns", host=name.lower(), type="A")["verdict"] == "allow"
    causes = {"other.test": "default_deny", "ssh.test": "default_deny", "bad.allowed.test": "explicit_deny"}
    for name, cause in (causes | {"ci.test": "wrong_agent", "127.0.0.1": None}).items():
        assert look_up(name) is None
        assert proxy.record("dns", host=name, verdict="deny", reason="direct_dns").get("cause") == cause
    proxy.login("ci-1", address="127.0.0.1")
    assert look_up("ci.test") == [PROXY]
    proxy.call("halts")
    assert (look_up("ci.test"), dns.questions) == (None, [])


@pytest.mark.parametrize("inspected", [False, True])
def test_tls_goes_where_its_sni_says(namespace, start, web, dns, inspected):
    origin = web(port=443, tls=server_context("allowed.test", "denied.test"))
    proxy = start([rule("allowed.test", 443, inspect=inspected, agents=["ci-*"])], direct=PROXY)
    context = ssl.create_default_context(cafile=proxy.ca if inspected else proxy.folder / "origins.pem")
    for name, reason in (("denied.test", "default_deny"), ("allowed.test", "wrong_agent")):
        with dial(443) as sock, pytest.raises(ssl.SSLError, match="ACCESS_DENIED"):
            context.wrap_socket(sock, server_hostname=name)
        assert proxy.record(host=name, port=443, via="direct")["reason"] == reason
    assert (origin.connections, dns.questions) == (0, [])
    proxy.login("ci-1", address="127.0.0.9")
    with context.wrap_socket(dial(443), server_hostname="allowed.test") as sock:
        assert wire.ask(sock, wire.request("/", "allowed.test")).body == b"hello"
    assert proxy.record("close", host="allowed.test", agent="ci-1")["bytes_down"]


def test_what_names_no_destination_is_refused_at_once(namespace, start, tcp):
    origins = [tcp(port=port) for port in (443, 80)]
    proxy = start(
        [rule("127.0.0.1", port) | {"resolves_to": []} for port in (443, 80)], direct=PROXY, head_timeout="9m"
    )
    for port, data, reason, cause in (
        (443, wire.client_hello(None), "name_missing", "SNI"),
        (443, wire.client_hello("a b.test"), "malformed", "host name"),
        (443, wire.request("/", "a.test"), "protocol_mismatch", "takes TLS"),
        (80, wire.request("/", None), "malformed", "no Host"),
        (80, wire.client_hello("a.test"), "malformed", "not an HTTP"),
        (80, wire.client_hello("a.test") + b"\n\n", "malformed", "not an HTTP"),  # Its random bytes may hold these.
    ):
        with dial(port) as sock:
            sock.sendall(data)
            assert wire.read_to_end(sock)
        assert (proxy.records()[-1]["reason"], cause in proxy.records()[-1]["detail"]) == (reason, True)
    assert [origin.connections for origin in origins] == [0, 0]


def test_each_http_request_goes_where_its_host_says(namespace, start, web, dns):
    origin, other_port = web(port=80), web(port=8080)
    dns.answers["loop.lab.test"] = [PROXY]
    start([rule("*.lab.test", 80), rule("*.lab.test", 8080)], direct=PROXY)
    for last, reason in (
        ("no.test", "default_deny"),
        ("a.lab.test:8080", "name_mismatch"),
        ("loop.lab.test", "forbidden_address"),
    ):
        with dial(80) as sock:
            assert [wire.ask(sock, wire.request("/", f"{name}.lab.test")).body for name in "ab"] == [b"hello"] * 2
            assert wire.ask(sock, wire.request("/", last)).outcome == (403, reason)
    assert [seen.headers["Host"] for seen in origin.requests] == ["a.lab.test", "b.lab.test"] * 3
    assert (other_port.connections, "no.test" in dns.names) == (0, False)


def test_taken_web_ports_stop_the_proxy_only_if_they_were_asked_for(namespace, prepare, start, tcp):
    tcp(host=PROXY, port=80)
    asked = prepare(direct=PROXY).launch()
    assert (asked.process.wait(60), "Cannot listen on 127.0.0.2:80" in asked.output) == (2, True)
    proxy = start(["allowed.test"], dns_listen=f"{PROXY}:53")
    assert (look_up("allowed.test"), proxy.call("firewall", method="GET").json()["doors"]) == (None, [])


def test_a_listen_port_leads_to_its_rule_through_the_gate(start, tcp, dns):
    origin, port = tcp(lambda sock: (sock.sendall(b"ready"), echo(sock))), free_port()
    proxy = start([raw("db.test", origin, listen=port, agents=["ci-*"])])
    with dial(port, ORIGIN) as sock:
        assert wire.read_to_end(sock) == b""
    assert proxy.record(host="db.test", port=origin.port, via="listen")["reason"] == "wrong_agent"
    assert (origin.connections, dns.questions) == (0, [])
    proxy.login("ci-1", address="127.0.0.9")
    with dial(port, ORIGIN) as sock:
        assert (wire.read_exactly(sock, 5), wire.echoes(sock)) == (b"ready", True)


def test_listen_ports_follow_the_policy_all_or_nothing(start, tcp):
    origin, taken, first, second = tcp(echo), tcp(), free_port(), free_port()
    proxy = start([raw("a.test", origin, listen=first)])
    with dial(first, ORIGIN) as sock:
        both = [raw("b.test", origin, listen=second), raw("c.test", origin, listen=taken.port)]
        assert f"Cannot listen on 127.0.0.1:{taken.port}" in proxy.reload(policy_text(both))["detail"]
        assert "also listens" in proxy.reload(policy_text([both[0], both[1] | {"listen": second}]))["detail"]
        assert wire.echoes(sock)
        with pytest.raises(ConnectionRefusedError):
            dial(second, ORIGIN)
        proxy.reload(policy_text([both[0], rule("loop.test", second)]))
        assert wire.read_to_end(sock) == b""
    with pytest.raises(ConnectionRefusedError):
        dial(first, ORIGIN)
    with dial(second, ORIGIN) as sock:
        assert wire.echoes(sock)
    assert proxy.connect(f"loop.test:{second}").outcome == (403, "forbidden_address")
