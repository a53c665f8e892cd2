import pytest

from egressgate.proxy.policy.load.loader import load_policy
from egressgate.proxy.policy.suggestion import USE_HTTPS, command_for, explanation, may_allow_route, suggestion


def refusal(host, port=443, reason="default_deny", **more):
    return {"host": host, "port": port, "reason": reason, **more}


@pytest.mark.parametrize(
    ("record", "target"),
    [
        (refusal("cdn.example", 8443), "cdn.example:8443"),
        (refusal("2001:db8::1"), "[2001:db8::1]:443"),
        (refusal("null", None, "direct_dns", cause="default_deny"), "null:443"),
        (refusal("db.example", 5432, "private_address", address="10.0.0.7"), "db.example:5432"),
        (refusal("db.example", 5432, "private_address", unlisted=["10.0.0.7", "fd00::7"]), "db.example:5432"),
        (refusal("10.0.0.7", 5432, "private_address", address="10.0.0.7"), "10.0.0.7:5432"),
        (refusal("fd00::7", 5432, "private_address", address="fd00::7"), "[fd00::7]:5432"),
    ],
)
def test_the_entry_allows_what_was_refused(tmp_path, record, target):
    (path := tmp_path / "egress.yaml").write_text(f"egress:\n  default: deny\n  allow:\n    - {suggestion(record)}\n")
    addresses = [record["address"]] if "address" in record else record.get("unlisted", [])
    assert load_policy(path).explain(target, 0, addresses).passes


@pytest.mark.parametrize(
    "record",
    [
        refusal("evil.example", reason="explicit_deny"),
        refusal("evil.example", None, "direct_dns", cause="explicit_deny"),
        refusal("169.254.169.254"),
        refusal("metadata.google.internal", 80),
        refusal("a.example", reason="metadata_address", address="169.254.169.254"),
        refusal("a.example", reason="private_address", address="169.254.169.254"),
        refusal("a.example", reason="private_address"),
        refusal("a.example", reason="private_address", address="10.0.0.7", rule="*.example:443"),
        refusal("a.example", reason="ca_not_trusted", address="10.0.0.7"),
        refusal("a.example", reason="malformed"),
        refusal("*.example", None, "direct_dns", cause="default_deny"),
        refusal(".corp.example"),
        refusal('a.example"\n- "b.example'),
        refusal(""),
    ],
)
def test_some_refusals_get_none(record):
    assert suggestion(record) is None


@pytest.mark.parametrize(
    ("record", "words"),
    [
        (refusal("a.example", reason="ca_not_trusted", event="close", rule="a"), "SSL_CERT_FILE"),
        (refusal("a.example", reason="private_address", rule="mirror", count=90), "`resolves_to` in rule mirror"),
        (refusal("db.example", None, "direct_dns", cause="default_deny"), "`listen`"),
    ],
)
def test_a_record_with_no_detail_is_still_explained(record, words):
    assert words in explanation(record)


def test_no_change_is_advised_for_a_name_that_also_has_an_address_that_none_can_allow(load):
    policy = load("egress: {allow: [a.example]}")
    decision = policy.explain("a.example", 0, ["10.0.0.7", "169.254.169.254"])
    assert (decision.reason, decision.unlisted) == ("metadata_address", ())


@pytest.mark.parametrize(
    ("record", "words"),
    [
        (refusal("cdn.example"), "cdn.example:443"),
        (refusal("2001:db8::1", 80), "'[2001:db8::1]:80'"),
        (refusal("cdn.example", None, "direct_dns", cause="default_deny"), "cdn.example"),
        (refusal("cdn.example", reason="approval_timeout", team="ml"), "cdn.example:443 --team ml"),
        (refusal("10.0.0.7", 22, "private_address", unlisted=["10.0.0.7"]), "10.0.0.7:22"),
        (
            refusal("db.example", 80, "private_address", unlisted=["10.0.0.7"], rule="db", team="ml"),
            "db.example:80 --resolves-to 10.0.0.7",
        ),
        (refusal("--help"), None),
        (refusal("$(id).example"), None),
        (refusal("*.example", None, "direct_dns", cause="default_deny"), None),
        (refusal("169.254.169.254"), None),
        (refusal("a.example", reason="private_address", unlisted=["169.254.169.254"]), None),
        (refusal("a.example", reason="approval_denied"), None),
        (refusal("a.example", reason="approval_timeout", rule="deploy"), None),
        (refusal("a.example", reason="explicit_deny", rule="a"), None),
        (refusal("git.example", 22, detail=USE_HTTPS), None),
    ],
)
def test_the_command_names_one_destination_or_there_is_none(record, words):
    assert command_for(record) == (words and f"egressgate allow {words}")


READS = "{host: a.example, requests: ['GET /open']}"


@pytest.mark.parametrize(
    ("rule", "path", "expected"),
    [
        (READS, "/v1/a%20b/@me", True),
        (READS, "/", True),
        *((READS, path, False) for path in ("/**", "/%2A", "/%2a%2a", "/a'b", "/$(id)", "/`id`", "/a;b", "/a//b")),
        (READS, "/a/../b", False),
        (READS, "/" + "a" * 300, False),
        ("{host: '*.example.org', requests: ['GET /open']}", "/x", True),
        ("{host: a.example, git: {repos: [acme/app]}}", "/other/app/git-receive-pack", False),
        ("{host: a.example, packages: {ecosystem: pypi, index: 'https://a.example/simple/'}}", "/legacy/", False),
    ],
)
def test_a_route_is_offered_only_if_a_rule_for_it_allows_just_that(load, rule, path, expected):
    host = "a.example.org" if "*" in rule else "a.example"
    decision = load(f"egress: {{allow: [{rule}]}}").explain(f"https://{host}{path}", 0, method="POST")
    assert (decision.passes, may_allow_route(decision, f"POST {path}")) == (False, expected)


def test_ssh_to_a_host_with_a_git_rule_is_not_advised(load):
    policy = load("egress: {allow: [{host: git.example, git: {repos: [acme/app]}}, plain.example]}")
    git, plain = (policy.explain(f"{host}:22", 0).to_dict() for host in ("git.example", "plain.example"))
    assert (git["detail"], command_for(git), suggestion(git)) == (USE_HTTPS, None, None)
    assert f"`{command_for(plain)}`" in plain["detail"]
