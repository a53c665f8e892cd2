"""The decision alone. Nothing here opens a socket, so real hosts and metadata addresses may appear."""

import re
from datetime import UTC, datetime
from ipaddress import ip_address, ip_network

import pytest
from hypothesis import given
from hypothesis import strategies as st

from egressgate import explain, load_policy
from egressgate.proxy.policy.decision import Reason
from egressgate.proxy.policy.destination import Destination, parse_host
from egressgate.proxy.policy.patterns import parse_pattern
from egressgate.proxy.policy.policy import Policy
from egressgate.proxy.policy.request_rules import HttpRequest
from egressgate.proxy.policy.rules import Rule
from egressgate.proxy.policy.terms import Mode
from tests.lab.process import ROOT, policy_text


def outcome(policy, target, *addresses):
    decision = explain(policy, target, addresses=addresses)
    return decision.reason, decision.rule


@pytest.mark.parametrize(
    ("target", "addresses", "reason"),
    [
        ("api.openai.com:443", [], "allowed"),
        ("api.openai.com:80", [], "default_deny"),
        ("api.openai.com:443", ["10.20.0.1"], "private_address"),
        ("artifacts.corp.example:443", ["10.20.3.4"], "allowed"),
        ("artifacts.corp.example:443", ["10.21.3.4"], "private_address"),
        ("169.254.169.254:80", [], "explicit_deny"),
        ("[::ffff:169.254.169.254]:80", [], "explicit_deny"),
        ("[64:ff9b::a9fe:a9fe]:80", [], "explicit_deny"),
        ("duckdns.org:22", [], "explicit_deny"),
        ("a.b.duckdns.org:443", [], "explicit_deny"),
        ("notduckdns.org:443", [], "default_deny"),
    ],
)
def test_the_shipped_policy(target, addresses, reason):
    assert outcome(load_policy(ROOT / "egress.yaml"), target, *addresses)[0] == reason


ADDRESSES = {
    "allowed": ["8.8.8.8", "172.32.0.1", "100.128.0.1", "2606:4700::1111", "64:ff9b::808:808", "::ffff:8.8.8.8"],
    "private_address": [
        *(
            "127.0.0.1",
            "10.0.0.1",
            "172.31.255.255",
            "192.168.0.1",
            "100.64.0.1",
            "198.18.0.1",
            "192.0.2.1",
            "240.0.0.1",
        ),
        *("::1", "fd00::1", "fec0::1", "2001:db8::1", "::ffff:10.0.0.1", "64:ff9b::a00:1", "2002:a00:1::", "::808:808"),
        *("fd00:c1::1", "fd00:a9fe:a9fe::2", "fd00:42::43", "fd00:100::100:201", "100.96.0.97", "100.80.80.81"),
    ],
    "metadata_address": [
        *("169.254.169.254", "169.254.170.2", "168.63.129.16", "100.100.100.200", "192.0.0.192"),
        *("fe80::1", "fd00:ec2::254", "fd20:ce::254", "::ffff:a9fe:a9fe", "64:ff9b::a9fe:a9fe", "2002:a9fe:a9fe::"),
        *("fd00:c1::a9fe:a9fe", "fd00:a9fe:a9fe::1", "fd00:42::42", "fd00:100::100:200", "100.96.0.96", "100.80.80.80"),
        *("::a9fe:a9fe", "2001:0:808:808::5601:5601"),
    ],
    "forbidden_address": ["0.0.0.0", "0.1.2.3", "::", "224.0.0.1", "255.255.255.255", "ff02::1"],
}


@pytest.mark.parametrize("reason", ADDRESSES)
def test_what_a_name_may_resolve_to(load, reason):
    halves = ["0.0.0.0/1", "128.0.0.0/1", "::/1", "8000::/1"]
    policy = load(policy_text(["plain.test", {"host": "wide.test", "resolves_to": halves}, *halves]))
    when_named = "allowed" if reason == "private_address" else reason
    for address in ADDRESSES[reason]:
        assert outcome(policy, "plain.test", "8.8.4.4", address)[0] == reason, address
        assert outcome(policy, "wide.test", address)[0] == outcome(policy, address)[0] == when_named, address


def test_only_the_governing_rule_opens_a_private_address(load):
    wide = {"host": "*.corp.test", "resolves_to": ["10.0.0.0/8"]}
    policy = load(policy_text([wide, "exact.corp.test", "10.0.0.0/8"]))
    assert outcome(policy, "other.corp.test", "10.0.0.1") == ("allowed", "*.corp.test:443")
    assert outcome(policy, "exact.corp.test", "10.0.0.1") == ("private_address", "exact.corp.test:443")


def test_a_date_lasts_through_its_utc_day_and_then_nothing_wider_takes_over(load):
    policy = load(policy_text(["*.corp.test", {"host": "a.corp.test", "expires": "2027-03-31"}]))
    midnight = datetime(2027, 4, 1, tzinfo=UTC).timestamp()
    assert policy.explain("a.corp.test", midnight - 0.001).reason == "allowed"
    assert policy.explain("a.corp.test", midnight).reason == "expired"
    assert (policy.next_expiry(0), policy.next_expiry(midnight)) == (midnight, float("inf"))


def test_the_protocol_follows_the_port_unless_it_is_set(load):
    ports = {"ports": [22, 80, 443]}
    allow = [
        {"host": "a.test", **ports},
        {"host": "b.test", "inspect": True, **ports},
        {"host": "c.test", "protocol": "tcp", **ports},
    ]
    policy = load(policy_text(allow))
    carried = [explain(policy, f"{host}.test:{port}").protocol for host in "abc" for port in ports["ports"]]
    assert carried == ["tcp", "web", "web", *["web"] * 3, *["tcp"] * 3]


def test_every_reason_is_documented():
    documented = re.findall(
        r"^\| `(\w+)` \|", (ROOT / "docs/policy.md").read_text().partition("## Reasons")[2].partition("\n## ")[0], re.M
    )
    assert sorted(documented) == sorted(Reason)


# The matcher against a reference that reads the documentation literally and tries every rule.

NAMES = ["a.test", "b.test", "a.a.test", "b.a.test", "ba.test", "a.b.a.test", "8.test"]
HOSTS = [*NAMES, "x.a.b.a.test", "test", "8.0.0.1", "8.0.1.1", "8.1.0.0", "9.0.0.0", "2600::1", "2600:1::", "2601::"]
RANGES = ["8.0.0.0/8", "8.0.0.0/16", "8.0.0.0/24", "8.0.0.1", "2600::/16", "2600::/32", "2600::1"]
PATTERNS = [prefix + name for name in NAMES for prefix in ("", "*.", ".")] + RANGES
PORTS = st.sets(st.sampled_from([22, 443]), min_size=1)
allows = st.lists(st.tuples(st.sampled_from(PATTERNS), PORTS, st.booleans()), max_size=12)
denies = st.lists(st.tuples(st.sampled_from([*PATTERNS, "*"]), st.none() | PORTS), max_size=2)


def specificity(pattern, host):
    """None if the pattern does not match."""
    if pattern == "*":
        return 0
    if (pattern in RANGES) == host.endswith("test"):
        return None
    if pattern in RANGES:
        return ip_network(pattern).prefixlen if ip_address(host) in ip_network(pattern) else None
    name = pattern.lstrip("*.")
    if host == name and not pattern.startswith("*"):
        return 1000
    return len(name) if pattern != name and host.endswith("." + name) else None


def reference(allows, denies, report, host, port):
    if any(specificity(pattern, host) is not None and port in (ports or [port]) for pattern, ports in denies):
        return "deny", "explicit_deny", None
    fitting = [
        (specificity(pattern, host), str(number), expired)
        for number, (pattern, ports, expired) in enumerate(allows)
        if port in ports and specificity(pattern, host) is not None
    ]
    if fitting:
        best = max(rank for rank, _, _ in fitting)
        live = [id for rank, id, expired in fitting if rank == best and not expired]
        return ("allow", "allowed", live[0]) if live else ("deny", "expired", None)
    unlisted = host.endswith("test") and all(specificity(rule[0], host) is None for rule in allows + denies)
    return "would_deny" if report and unlisted else "deny", "default_deny", None


@given(allows, denies, st.booleans())
def test_the_matcher_agrees_with_the_reference(allows, denies, report):
    past = datetime(2000, 1, 1, tzinfo=UTC)
    policy = Policy(
        [
            Rule(id=str(number), host=parse_pattern(pattern), ports=tuple(ports), expires=past if expired else None)
            for number, (pattern, ports, expired) in enumerate(allows)
        ],
        [Rule(id="deny", host=parse_pattern(pattern), ports=ports and tuple(ports)) for pattern, ports in denies],
        Mode.REPORT if report else Mode.ENFORCE,
    )
    for host in HOSTS:
        for port in (22, 443, 80):
            decision = policy.decide(Destination(parse_host(host), port), 2e9)
            got = (decision.verdict, decision.reason, decision.rule if decision.verdict == "allow" else None)
            assert got == reference(allows, denies, report, host, port), (host, port)


def test_a_rule_that_ignores_case_does_so_for_the_source_of_a_copy_too(tmp_path):
    signing = {"secret": "aws", "sigv4": {"services": ["s3"]}}
    rule = {"host": "b.s3.amazonaws.com", "requests": ["GET,PUT /Data/**"], "ignore_case": True, "credential": signing}
    (path := tmp_path / "egress.yaml").write_text(policy_text([rule]))
    policy = load_policy(path)

    def may_copy(source):
        request = HttpRequest("PUT", "/Data/copy", [("x-amz-copy-source", source)])
        return policy.decide(Destination("b.s3.amazonaws.com", 443), 0, call=request).passes

    assert [may_copy("b/Data/a"), may_copy("b/other/a")] == [True, False]
