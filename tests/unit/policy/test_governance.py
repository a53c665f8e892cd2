"""Agents, request rules and twins, as decisions alone."""

import posixpath
import re
from urllib.parse import unquote

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from egressgate import PolicyError, explain
from egressgate.proxy.access.secrets.sources import load_sources
from egressgate.proxy.policy.destination import Destination
from egressgate.proxy.policy.request_rules import Ambiguous, HttpRequest, RequestPattern, allows, parse_request_pattern
from tests.lab.process import policy_text


def permits(pattern, request, *headers):
    try:
        return allows([parse_request_pattern(pattern)], HttpRequest(*request.split(" ", 1), headers).readings())
    except Ambiguous:
        return False


SEGMENT_AS_REGEX = {"a": "/a", "b": "/b", "*": "/[^/]+", "a*": "/a[^/]*", "**": "(/[^/]*)*"}


@settings(max_examples=500, derandomize=True)
@given(
    st.lists(st.sampled_from([*SEGMENT_AS_REGEX, "**"]), min_size=1, max_size=6),
    st.lists(st.sampled_from(["a", "b", "ab", ""]), max_size=6),
)
def test_a_pattern_covers_the_paths_that_its_regular_expression_does(segments, path):
    expected = re.fullmatch("".join(map(SEGMENT_AS_REGEX.get, segments)), "".join(f"/{each}" for each in path))
    assert RequestPattern((), tuple(segments)).covers_path(tuple(path)) == bool(expected)


@pytest.mark.parametrize(
    ("pattern", "allowed", "refused"),
    [
        (
            "GET /repos/acme/**",
            ["/repos/acme", "/repos/acme/", "/repos/acme/a/b?x=../..", "/repos/%61cme/a%20b;v=1"],
            ["/repos/acme2", "/repos", "/REPOS/acme"],
        ),
        (
            "GET /a/*/c",
            ["/a/b/c", "/a/caf%C3%A9/c", "/a/100%25/c"],
            ["/a/c", "/a//c", "/a/b/b/c", "/a/b%2Fb/c", "/a/b%3F/c", "/a/;/c", "/a/b/c/"],
        ),
        (
            "GET /files/**/*.whl",
            ["/files/x.whl", "/files/a/b/x.whl"],
            ["/files/x.sh", "/files/x.sh;.whl", "/files/x.sh%00.whl"],
        ),
        (
            "GET /@acme/*",
            ["/@acme%2Fname", "/@acme%2fname", "/%40acme%2Fname", "/@acme/name"],
            ["/@evil%2Fname", "/@acme%2F..", "/@acme%2Fa%2Fb"],
        ),
        ("GET /@acme%2F*", ["/@acme%2Fname"], ["/@acme"]),
        ("GET /projects/**", ["/projects/group%2Fname/issues"], ["/projects%2Fx"]),
        (
            "GET /projects/acme%2Fapp/issues",
            ["/projects/acme%2Fapp/issues", "/projects/%61cme%2fapp/issues?state=open"],
            ["/projects/acme/app/issues", "/projects/acme%252Fapp/issues", "/projects/acme%2Fapp%2Fissues"],
        ),
        (
            "GET /p/acme%2F*/**",
            ["/p/acme%2Fapp", "/p/acme%2Fapp/files/src%2Fmain.py", "/p/acme%2Fapp//x;v=1"],
            ["/p/acme%2F", "/p/acme%2Fa%2Fb", "/p/acme%2F..", "/p/acme%2F;x", "/p/evil%2Fapp", "/p/acme/app/a%2Fb"],
        ),
        ("GET /queues/%2F/*", ["/queues/%2F/jobs"], ["/queues/jobs", "/queues///jobs", "/queues/%2F/a%2Fb"]),
        ("GET /users/*", ["/users/@me"], ["/users/@me%2Fsecrets"]),
    ],
)
def test_patterns(pattern, allowed, refused):
    assert [path for path in allowed + refused if permits(pattern, f"GET {path}")] == allowed


@pytest.mark.parametrize(
    "path",
    [
        *("../evil", "%2e%2E/evil", ".%2e/evil", "..%2Fevil", "%252e%252e/evil", "%25252e%25252e/evil", "..;/evil"),
        *("..;x=y/evil", "..%3B/evil", "..\\evil", "..%5Cevil", "%c0%ae%c0%ae/evil", "%u002e%u002e/evil", "..%20/evil"),
        *("%EF%BC%8E%EF%BC%8E/evil", "x/..//../evil", "x#/../../evil", "x%00", "x%0d%0a", "./x", "x" * 5000),
    ],
    ids=lambda path: path[:30],
)
def test_no_spelling_climbs_out(path):
    assert not permits("GET /repos/acme/**", f"GET /repos/acme/{path}")


def test_an_override_must_be_allowed_too():
    for name in ("X-HTTP-Method-Override", "x_http_method", "X-Method-Override"):
        assert not permits("POST /**", "POST /x", (name, "delete"))
        assert permits("POST,DELETE /**", "POST /x", (name, "delete"))
        assert not permits("GET /**", "DELETE /x", (name, "GET"))
    assert not permits("POST /**", "POST /x?a=1&%5Fmethod=DELETE")
    assert not permits("GET /**", "GET /x", ("X-Original-URL", "/admin"))
    assert not permits("GET /**", "get /x")


def test_a_pattern_with_an_encoded_slash_is_shown_as_written_and_cannot_climb():
    assert str(parse_request_pattern("GET /projects/acme%2fapp/*")) == "GET /projects/acme%2Fapp/*"
    with pytest.raises(ValueError, match="dot segment"):
        parse_request_pattern("GET /projects/acme%2F../x")


@pytest.mark.parametrize("framing", [("Content-Length", "2"), ("Transfer-Encoding", "chunked")])
@pytest.mark.parametrize(
    ("requests", "request_line", "reason"),
    [
        (["GET,POST /*/_search"], "GET /logs/_search", "allowed"),
        (["GET /**", "POST /*/_search"], "GET /logs/_search", "allowed"),
        (["* /**"], "GET /logs/_search", "allowed"),
        (["GET /**", "POST /*/_search"], "GET /logs/_doc", "ambiguous_request"),
        (["GET /**", "POST /*/_search"], "GET /a%2Fb/_search", "ambiguous_request"),
        (["GET,PUT,DELETE /**"], "GET /logs/_search", "ambiguous_request"),
        (["* /**"], "HEAD /logs/_search", "ambiguous_request"),
        (["POST /**"], "GET /logs/_search", "request_not_allowed"),
        (["GET,POST /**"], "GET /logs?_method=DELETE", "request_not_allowed"),
    ],
)
def test_a_get_may_have_a_body_only_where_a_post_may(load, framing, requests, request_line, reason):
    policy = load(policy_text([{"host": "a.test", "requests": requests}]))
    call = HttpRequest(*request_line.split(), [framing])
    assert policy.decide(Destination("a.test", 443), 0, call=call).reason == reason


PIECES = ["/", "/", "a", "b", "pub", "..", ".", "%2e", "%2f", "%252f", "%252e", ";", "%3b", "%3f", "@a%2f"]
STEPS = {
    "decode": unquote,
    "drop parameters": lambda path: re.sub(r";[^/]*", "", path),
    "merge slashes": lambda path: re.sub("/+", "/", path),
    "resolve dots": lambda path: posixpath.normpath(path) if "/." in path else path,
}


@settings(max_examples=3000)
@given(st.lists(st.sampled_from(PIECES), max_size=6), st.lists(st.sampled_from(list(STEPS)), max_size=5))
def test_whatever_an_origin_does_to_an_allowed_path_it_stays_in_its_folder(pieces, steps):
    path = "/pub/" + "".join(pieces)
    if permits("GET /pub/**", f"GET {path}"):
        for step in steps:
            path = STEPS[step](path)
        assert re.match("/pub(/|$)", path)


def test_a_miss_on_agent_or_request_never_falls_through(load):
    exact = {"host": "api.corp.test", "agents": ["ci-*"], "requests": ["GET /read/**"]}
    policy = load(
        policy_text(["*.corp.test", exact], [{"host": "old.corp.test", "agents": ["ci-2"]}], identity="optional")
    )

    def reason(target, agent, method=None):
        return explain(policy, target, agent=agent, method=method).reason

    assert reason("https://api.corp.test/read/x", "ci-1") == reason("api.corp.test:443", "ci-1") == "allowed"
    assert reason("https://api.corp.test/read/x", "ci-1", "DELETE") == "request_not_allowed"
    assert [reason("https://api.corp.test/read/x", agent) for agent in ("dev", "CI-1", None)] == ["wrong_agent"] * 3
    assert [reason("old.corp.test", agent) for agent in ("ci-1", "ci-2")] == ["allowed", "explicit_deny"]


def test_an_include_confines_its_allows_and_not_its_denies(load, tmp_path):
    (tmp_path / "team.yaml").write_text("allow: [a.test, {host: b.test, agents: ['*']}]\ninclude: [inner.yaml]")
    (tmp_path / "inner.yaml").write_text("allow: [{host: c.test, agents: ['*-1']}]\ndeny_explicit: [d.test]")
    policy = load(policy_text(["d.test"], include=[{"file": "team.yaml", "agents": ["data-*"]}]))
    reachable = {
        agent: "".join(n for n in "abcd" if explain(policy, f"{n}.test", agent=agent).passes)
        for agent in ("data-1", "data-2", "ci-1", None)
    }
    assert reachable == {"data-1": "abc", "data-2": "ab", "ci-1": "", None: ""}


@pytest.mark.parametrize(
    ("first", "second", "cancels"),
    [
        ({"requests": ["GET /"]}, {}, True),
        ({}, {"approval": "required"}, True),
        ({"limits": {"requests": "1/day"}}, {"host": ".a.test", "ports": [80, 443]}, True),
        ({"requests": ["GET /"], "agents": ["ci-*"]}, {"agents": ["*-1"]}, True),
        ({"agents": ["ci-1"]}, {"approval": "required"}, True),
        ({"requests": ["GET /"], "agents": ["ci-*"]}, {"agents": ["dev-*"]}, False),
        ({"requests": ["GET /"]}, {"approval": "required"}, False),
        ({"requests": ["GET /"]}, {"port": 8443}, False),
        ({"requests": ["GET /"]}, {"agents": ["admin"], "requests": ["* /**"]}, False),
        ({"approval": "required", "agents": ["ci-*"]}, {}, False),
    ],
)
def test_a_plain_twin_that_cancels_a_careful_one_is_an_error(load, first, second, cancels):
    text = policy_text([{"id": "first", "host": "a.test"} | first, {"id": "second", "host": "a.test"} | second])
    if cancels:
        with pytest.raises(PolicyError, match=r"egress.yaml:\d+: this rule has no restrictions"):
            load(text)
    else:
        assert len(load(text).allows) == 2


def test_ask_by_default_asks_about_nothing_that_is_denied(load):
    policy = load(policy_text([{"host": "mine.test", "agents": ["a"]}], ["bad.test"], default="ask"))
    targets = ["new.test", "8.8.8.8", "bad.test", "mine.test", "10.0.0.1", "169.254.169.254"]
    assert [explain(policy, target).verdict for target in targets] == ["ask", "ask", "deny", "deny", "deny", "deny"]


@pytest.mark.parametrize(
    ("entry", "fix"),
    [
        ("hunter2", "`key: value` lines"),
        ("{value: hunter2}", "unknown key"),
        ("{}", "exactly one of"),
        ("{env: A, file: b}", "exactly one of"),
        ("{command: [vault], cache: soon}", "30s, 15m"),
        ("{command: 'a \"b'}", "not closed"),
        ("{env: A, hosts: ['*.a.test']}", "letters, digits"),
        ("{env: A, hosts: []}", "is empty"),
    ],
)
def test_a_bad_secret_source_gets_its_line(tmp_path, entry, fix):
    (path := tmp_path / "secrets.yaml").write_text(f"secrets:\n  fine: {{env: A}}\n  bad: {entry}\n")
    with pytest.raises(PolicyError, match=r"secrets\.yaml:3: ") as caught:
        load_sources(path)
    assert (fix in str(caught.value), "hunter2" in str(caught.value)) == (True, False)
