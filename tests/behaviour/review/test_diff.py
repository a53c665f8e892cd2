import itertools
import json
import random
import subprocess
from contextlib import suppress
from ipaddress import ip_address

import pytest

from egressgate import PolicyError
from egressgate.proxy.audit.attempts import Entries
from egressgate.proxy.common.units import parse_time
from egressgate.proxy.policy.agents import Subject
from egressgate.proxy.policy.destination import Destination, parse_host
from egressgate.proxy.policy.diff.diff import diff
from egressgate.proxy.policy.request_rules import HttpRequest
from egressgate.review.replay import replay
from tests.behaviour.review.conftest import NOW
from tests.lab.process import egressgate, policy_text

A, KEY = {"host": "a.test"}, {"secret": "key"}
SLOW = {"limits": {"requests": "60/minute"}}


def confirmed(policy, change):
    """Return what `explain` says of the example."""
    target, *flags = change.example.probe.arguments
    given = dict(zip(flags[::2], flags[1::2], strict=True))
    moment, addresses = parse_time(given["--at"]) if "--at" in given else NOW, given.get("--address", "").split()
    return policy.explain(target, moment, addresses, agent=given.get("--agent"), method=given.get("--method"))


@pytest.mark.parametrize(
    ("old", "new", "kind"),
    [
        ({}, {"allow": [A]}, "reachable"),
        ({"allow": ["*.a.test"]}, {"allow": [".a.test"]}, "reachable"),
        ({}, {"allow": ["64:ff9b::/96"]}, "reachable"),
        ({"allow": [".a.test"], "deny": ["b.a.test"]}, {"allow": [".a.test"]}, "deny"),
        ({"deny": ["10.0.0.0/8"]}, {"deny": ["10.0.0.0/9"]}, "deny"),
        ({"deny": ["*"]}, {"deny": ["*:25"]}, "deny"),
        ({"allow": [A | {"agents": "ci-*-x"}]}, {"allow": [A | {"agents": "ci-*x"}]}, "agents"),
        ({"allow": ["*.a.test", {"host": "b.a.test", "agents": "ci"}]}, {"allow": ["*.a.test"]}, "agents"),
        ({"allow": [A | {"requests": "GET /a/*"}]}, {"allow": [A | {"requests": "GET /a/**"}]}, "requests"),
        ({"allow": [A | {"requests": "GET /.a*"}]}, {"allow": [A | {"requests": "GET /.*"}]}, "requests"),
        ({"allow": [A | {"requests": "* /**"}]}, {"allow": [A | {"inspect": True}]}, "requests"),
        ({"allow": [A | {"approval": "required"}]}, {"allow": [A]}, "approval"),
        ({"allow": [A | {"expires": "2031-01-01"}]}, {"allow": [A | {"expires": "2031-01-02"}]}, "expiry"),
        ({"allow": [A | SLOW]}, {"allow": [A]}, "limits"),
        ({"allow": [A | SLOW]}, {"allow": [A | {"limits": {"requests": "61/minute"}}]}, "limits"),
        ({"allow": [A | {"inspect": True}]}, {"allow": [A]}, "inspect"),
        ({"allow": [A]}, {"allow": [A | {"protocol": "tcp"}]}, "protocol"),
        ({"allow": [A]}, {"allow": [A | {"resolves_to": "10.0.0.0/16"}]}, "addresses"),
        ({"allow": [A]}, {"allow": [A | {"resolves_to": "host-gateway"}]}, "addresses"),
        ({"allow": [A | {"credential": KEY}]}, {"allow": [A | {"credential": KEY | {"keep": "Cookie"}}]}, "keep"),
        ({}, {"mode": "report"}, "report_mode"),
        ({}, {"default": "ask"}, "default_ask"),
        ({"allow": [A], "identity": "required"}, {"allow": [A]}, "identity"),
    ],
)
def test_each_widening_is_named_with_an_example_and_its_reverse_narrows(policy, old, new, kind):
    old, new = policy(**old), policy(**new)
    forth, back = diff(old, new, NOW), diff(new, old, NOW)
    assert {change.shift[:2] for change in forth} == {("wider", kind)}
    assert {change.shift[:2] for change in back} == {("narrower", kind)}
    assert [(confirmed(old, change), confirmed(new, change)) for change in forth] == [
        (c.example.before, c.example.after) for c in forth
    ]


@pytest.mark.parametrize(
    ("old", "new", "summary"),
    [
        ([A | {"inspect": True}], [A | {"credential": KEY}], "adds the secret key"),
        ([A | {"credential": KEY}], [A | {"credential": KEY | {"header": "X-Echo"}}], "in a new way"),
        ([A | {"credential": KEY}], [A | {"inspect": True}], "its own"),
        ([{"host": "*.test.test"} | SLOW], [{"host": "*.test.test"} | SLOW, {"host": "a.test.test"} | SLOW], "budget"),
        ([A | {"limits": {"requests": "2/second"}}], [A | SLOW], "2 per second to 60 per minute"),
        ([A], [A, A | {"id": "b", "credential": KEY}], "narrowed to it"),
        ([], [A | {"agents": [f"*{letter}*" for letter in "abcdefghijklmnop"]}], "by hand"),
    ],
)
def test_widenings_that_reach_nothing_new(policy, old, new, summary, monkeypatch):
    monkeypatch.setattr("egressgate.proxy.policy.diff.samples._MOST_STATES", 500)
    (change,) = diff(policy(old), policy(new), NOW)
    assert (change.shift.direction, summary in change.shift.summary) == ("wider", True)


def test_keep_is_compared_name_by_name_in_any_spelling(policy):
    def keeping(*names):
        return policy([A | {"credential": KEY | {"keep": list(names)}}])

    def said(old, new):
        return [(change.shift.direction, change.shift.summary) for change in diff(old, new, NOW)]

    assert said(keeping("X-Api-Key", "sig"), keeping("SIG", "x_api_key")) == []
    assert said(keeping("Cookie", "sig"), keeping("key", "sig")) == [
        ("wider", "lets the sandbox send its own key"),
        ("narrower", "no longer lets the sandbox send its own Cookie"),
    ]
    assert ("wider", "lets the sandbox send its own sig") in said(policy(), keeping("sig"))


def test_other_words_for_the_same_thing_are_no_change(policy):
    old = policy([".a.test", "10.0.0.0/23", {"host": "b.test", "requests": ["GET,PUT /a/**"]}], [".c.test", "x.c.test"])
    paths = ["GET /a/**", "PUT /a", "PUT /a/**/**"]
    same = ["10.0.1.0/24", "10.0.0.0/24", "*.A.test:443", A | {"purpose": "new"}, {"host": "b.test", "requests": paths}]
    assert diff(old, policy(same, [".c.test"]), NOW) == []


CHOICES = {
    "host": ["a.test", "*.a.test", ".a.test", "b.a.test", "*.b.a.test", "10.0.0.0/30", "10.0.0.2"],
    "ports": [[443], [22], [22, 443]],
    "agents": [["a*"], ["*b"], ["ab", "b"], ["a*b*"]],
    "requests": [["GET /a/*"], ["* /a/**"], ["GET,PUT /**/b"], ["PUT /a*/b", "GET /"]],
    "expires": ["2020-01-01", "2031-01-01", "2032-01-01"],
    "approval": ["required"],
    "credential": [{"secret": "one"}, {"secret": "two"}],
    "limits": [{"requests": "1/minute"}, {"requests": "2/minute"}],
    "protocol": ["web", "tcp"],
    "inspect": [True],
    "resolves_to": [["10.0.0.0/30"], ["10.0.0.1"]],
}
SETTINGS = [{}, {}, {}, {"mode": "report"}, {"default": "ask"}, {"identity": "required"}]
HOSTS = ["a.test", "b.a.test", "c.a.test", "c.b.a.test", "other.test", "10.0.0.1", "10.0.0.2", "10.0.0.4"]
CALLS = [
    HttpRequest(method, path)
    for method in ("GET", "PUT")
    for path in ("/", "/a", "/a/c", "/a/b", "/ab/b", "/c/c/b", "/a/..")
]
UNIVERSE = list(
    itertools.product(
        [Destination(parse_host(host), port) for host in HOSTS for port in (22, 443)],
        [Subject(agent) for agent in (None, "a", "b", "ab", "abc", "cb")],
        [NOW, parse_time("2031-06-01"), parse_time("2033-01-01")],
    )
)


def powers(policy, destination, asker, now, call, addresses):
    """Return everything that one request is granted, as a set. This shares no code with `diff`."""
    decision = policy.decide(destination, now, addresses, asker=asker, call=call)
    if decision.verdict == "deny":
        return set()
    rule = decision.matched
    rate = rule.limits.requests.amount if rule and rule.limits else 3
    got = {"can be approved", *range(rate), rule and rule.credential and rule.credential.secret}
    return got | {
        ("free", False),
        ("free", decision.passes),
        not decision.inspect and "unread",
        decision.protocol,
        "web",
        False,
    }


def brute_force(old, new):
    has_requests = any(rule.requests for rule in (*old.allows, *new.allows))
    has_ranges = any(rule.resolves_to for rule in (*old.allows, *new.allows))
    for destination, asker, now in UNIVERSE:
        for call in CALLS if has_requests else CALLS[:1]:
            for addresses in [(), *([(ip_address(f"10.0.0.{n}"),) for n in (1, 2)] * has_ranges)]:
                question = (destination, asker, now, call, addresses)
                if not (after := powers(new, *question)):
                    break
                if after - powers(old, *question):
                    return question
    return None


def test_diff_misses_no_widening_that_brute_force_finds(policy):
    chance, outcomes = random.Random(6), []

    def rule(keys):
        return {key: chance.choice(CHOICES[key]) for key in keys if key == "host" or chance.random() < 0.25}

    def changed(text):
        text = json.loads(json.dumps(text))
        rules, keys = chance.choice([(text["allow"], list(CHOICES))] * 3 + [(text["deny"], list(CHOICES)[:3])])
        match chance.randrange(6) if rules else 0:
            case 0:
                rules.insert(chance.randrange(len(rules) + 1), rule(keys))
            case 1:
                rules.pop(chance.randrange(len(rules)))
            case 2:
                text["settings"] = chance.choice(SETTINGS)
            case _:
                one = chance.choice(rules)
                key = chance.choice(chance.choice([keys, list(one)[1:] or keys]))
                one.pop(key) if key in one.keys() - {"host"} and chance.random() < 0.4 else one.update(
                    {key: chance.choice(CHOICES[key])}
                )
        return text

    def load(text):
        return policy([each | {"id": str(n)} for n, each in enumerate(text["allow"])], text["deny"], **text["settings"])

    for _ in range(400):
        text = {"allow": [rule(CHOICES) for _ in range(chance.randrange(1, 4))], "settings": chance.choice(SETTINGS)}
        text["deny"] = [rule(list(CHOICES)[:3]) for _ in range(chance.randrange(2))]
        with suppress(PolicyError):
            old, new = load(text), load(other := changed(text))
            changes = diff(old, new, NOW)
            outcomes.append(widens := any(change.shift.direction == "wider" for change in changes))
            assert widens or brute_force(old, new) is None, (text, other)
            for change in changes:
                assert "narrowed" in change.shift.summary or confirmed(new, change) == change.example.after
    assert min(outcomes.count(True), outcomes.count(False)) > 40


def test_diff_agrees_with_brute_force_on_encoded_slashes(policy):
    chance, outcomes = random.Random(2), []
    globs = ["a", "b", "*", "**", "a%2Fb", "a%2F*", "*%2Fb", "a%2Fb*", "*%2F*", "%2F"]
    texts = ["a", "b", "bc", "c", "%2F", *(f"{x}%2F{y}" for x in "ac" for y in ("b", "bc", "c"))]
    paths = ["/" + "/".join(word) for size in (1, 2, 3) for word in itertools.product(texts, repeat=size)]

    def pattern():
        return "GET /" + "/".join(chance.choices(globs, k=chance.randint(1, 2)))

    def passes(rules, path):
        return rules.decide(Destination("a.test", 443), NOW, call=HttpRequest("GET", path)).passes

    cases = [(["GET /*", "GET /a/b"], "GET /a%2Fb*"), (["GET /*", "GET /a/b"], "GET /a%2Fb")]
    for before, added in cases + [([pattern(), pattern()], pattern()) for _ in range(40)]:
        old, new = policy([A | {"requests": before}]), policy([A | {"requests": [*before, added]}])
        changes = diff(old, new, NOW)
        outcomes.append(bool(changes))
        assert bool(changes) == any(passes(new, path) and not passes(old, path) for path in paths), (before, added)
        assert all(confirmed(new, change).passes and not confirmed(old, change).passes for change in changes)
    assert min(outcomes.count(True), outcomes.count(False)) > 5


def test_replay_says_whose_traffic_would_change(policy, log):
    old = policy(["a.test", "b.test", "c.test", {"host": "d.test", "requests": "GET /**"}])
    narrow = {"requests": "GET /docs/**"}
    new = policy([A | {"agents": "ci-1"}, "b.test", {"host": "c.test"} | narrow, {"host": "d.test"} | narrow, "e.test"])
    records = [{"host": "a.test", "agent": agent} for agent in ("ci-1", "ci-2", "ci-2")]
    records += [{"host": host} for host in ("b.test", "c.test", "d.test", "f.test", "bad\\nname")]
    records += [{"host": "d.test", "method": "GET", "path": path} for path in ("/docs/x", "/admin")]
    records += [{"host": "e.test", "event": "dns", "port": None, "count": 7}]
    result = replay(old, new, NOW, Entries([log(*records)]))
    assert [(each.target, each.summary[:18], dict(agents)) for each, agents in result.effects.items()] == [
        ("e.test:443", "newly reachable", {"anonymous": 7}),
        ("a.test:443", "reachable by fewer", {"ci-2": 2}),
        ("c.test:443", "is now inspected", {"anonymous": 1}),
        ("c.test:443", "may be refused: it", {"anonymous": 1}),
        ("d.test:443", "allows fewer reque", {"anonymous": 1}),
    ]


def test_base_reads_the_old_includes_from_git_whatever_the_work_tree_holds(tmp_path):
    def git(*words):
        subprocess.run(
            ["git", "-c", "user.name=test", "-c", "user.email=t@example.test", *words], cwd=tmp_path, check=True
        )

    def compare(*more):
        return egressgate("diff", "--base", *more, cwd=folder)

    (folder := tmp_path / "policy").mkdir()
    (folder / "egress.yaml").write_text(policy_text(include=["allows.yaml", "../denies.yaml"]))
    (folder / "allows.yaml").write_text("allow: [.a.test]")
    (tmp_path / "denies.yaml").write_text("deny_explicit: [bad.a.test]")
    for step in (["init", "-q"], ["add", "."], ["commit", "-qm", "First"]):
        git(*step)
    result = compare("HEAD")
    assert (result.returncode, result.stdout) == (0, "The two mean the same.\n")
    (tmp_path / "denies.yaml").unlink()
    (tmp_path / "denies.yaml").symlink_to(folder / "allows.yaml")
    result = compare("HEAD", "--json")
    assert result.returncode == 1
    (change,) = json.loads(result.stdout)["changes"]
    assert (change["kind"], egressgate("explain", *change["example"], cwd=folder).returncode) == ("deny", 0)
    (folder / "new.yaml").write_text(policy_text(["b.test"]))
    assert "newly reachable" in compare("HEAD", "new.yaml").stdout
    assert "fetched" in compare("no-such-ref").stderr
    assert egressgate("diff", cwd=folder).returncode == 2
