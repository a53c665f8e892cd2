"""What the commands that review a policy make of a `packages` rule."""

import json
import random

import pytest
import yaml

from egressgate.proxy.common.errors import SetupError
from egressgate.proxy.policy.destination import parse_url
from egressgate.proxy.policy.diff.diff import diff
from egressgate.proxy.policy.load.problems import PolicyError
from egressgate.proxy.policy.packages import Package
from egressgate.review.lint import lint
from egressgate.review.presets.packages import IndexSurvey, require_no_way_round
from tests.behaviour.review.conftest import NOW


def rule(beside=None, **keys):
    packages = {"ecosystem": "npm", "index": "https://index.test/npm/"} | keys
    return {"hosts": ["index.test", "files.test"], "purpose": "installs", "packages": packages} | (beside or {})


def asked(text, reason="allowed", host="index.test"):
    verdict = "allow" if reason == "allowed" else "deny"
    where = {"host": host, "rule": f"{host}:443", "method": "GET"}
    return where | {"verdict": verdict, "reason": reason, "operation": f"package:{text}"}


@pytest.fixture
def malware(tmp_path):
    affected = [{"package": {"ecosystem": "npm", "name": "worm"}, "versions": ["1.0.0"]}]
    (tmp_path / "bad.json").write_text(json.dumps({"id": "MAL-2030-1", "affected": affected}))
    return "bad.json"


@pytest.mark.parametrize(
    ("words", "reason", "operation"),
    [
        (["https://index.test/npm/@acme%2fx"], "allowed", "package:@acme/x"),
        (["https://files.test/a/-/a-1.0.0.tgz"], "allowed", "package:a@1.0.0"),
        (["https://files.test/a/-/a-2.0.0.tgz"], "package_not_allowed", "package:a@2.0.0"),
        (["https://files.test/worm/-/worm-1.0.0.tgz"], "package_malicious", "package:worm@1.0.0"),
        (["files.test", "--operation", "package:worm@1.0.0"], "package_malicious", "package:worm@1.0.0"),
        (["files.test", "--operation", "package:a@1.0.0 age=2h"], "package_too_new", "package:a@1.0.0"),
        (["files.test", "--operation", "package:a@1.0.0 age=3d"], "allowed", "package:a@1.0.0"),
        (["https://index.test/npm/a", "--method", "PUT"], "request_not_allowed", None),
        (["https://index.test/npm/-/whoami"], "request_not_allowed", None),
        (["https://index.test/npm/-/npm/v1/security/advisories/bulk", "--method", "POST"], "request_not_allowed", None),
        (["index.test"], "allowed", None),
    ],
)
def test_explain(policy, run, malware, words, reason, operation):
    policy([rule(deny=["a@2.0.0"], min_age="3d", advisories=[malware])])
    answer = json.loads(run("explain", *words, "--json").stdout)
    assert (answer["reason"], answer.get("operation")) == (reason, operation)


def test_explain_shows_the_rule_and_wants_an_age_with_its_unit(policy, run):
    policy([rule(min_age="36h", audit=True)])
    shown = run("explain", "https://index.test/npm/-/npm/v1/security/advisories/bulk", "--method", "POST")
    assert (shown.returncode, "min_age: 36h" in shown.stdout) == (0, True)
    assert "age=2h" in run("explain", "files.test", "--operation", "package:a@1.0.0 age=2").stderr


def test_a_policys_tests_hold_its_age_and_its_lists(policy):
    tests = [
        {"allow": "files.test", "operation": "package:a@1.0.0"},
        {"deny": "files.test", "operation": "package:a@1.0.0 age=1h"},
        {"deny": "https://index.test/npm/b"},
    ]
    assert not [*policy([rule(names=["a"], min_age="3d")], tests=tests).failures(NOW)]
    assert [each.too_open for each in policy([rule()], tests=tests).failures(NOW)] == [True, True]


def test_check_and_explain_fail_on_a_list_that_cannot_be_read(policy, run, malware, tmp_path):
    policy([rule(advisories=[malware])])
    checked = run("check", "--strict")
    assert (checked.returncode, "bad.json: 1 record of malware" in checked.stdout) == (0, True)
    (tmp_path / malware).unlink()
    for failed in (run("check"), run("explain", "https://index.test/npm/a")):
        assert (failed.returncode, "bad.json" in failed.stderr) == (2, True)


@pytest.mark.parametrize(
    ("rules", "codes"),
    [
        ([rule({"hosts": ["index.test"]}), rule({"hosts": ["files.test"]})], set()),
        ([rule(index="https://index.test:8443/")], {"missing_index"}),
        ([rule({"hosts": ["files.test"]}), {"host": "index.test"}], {"missing_index"}),
        ([{"id": "x", "host": "files.test", "requests": ["GET /a/**"]}, rule()], {"content_bypass"}),
        ([{"id": "x", "host": "index.test", "requests": ["GET /npm/-/v1/search", "PUT /**"]}, rule()], set()),
    ],
)
def test_warnings(policy, rules, codes):
    assert {each.code for each in lint(policy(rules), "egress.yaml", NOW)} - {"missing_purpose"} == codes


def test_diff_says_what_changed(policy):
    old = policy([rule(names=["a", "b-*"], deny=["b-x@1.*"], min_age="3d", advisories=["x.zip"])])
    new = policy([rule(names=["a", "b-*", "b-y", "c"], deny=["b-x"], min_age="1d")])
    assert {(change.shift.direction, change.shift.summary) for change in diff(old, new, NOW)} == {
        ("wider", "now allows the packages c"),
        ("wider", "`min_age` goes from 3d to 1d"),
        ("wider", "no longer refuses what is listed in x.zip"),
        ("narrower", "now denies the packages b-x"),
    }


def test_a_stricter_rule_opens_nothing_and_diffs_examples_can_be_repeated(policy, run):
    plain, loose = policy(["index.test", "files.test"]), policy([rule()])
    strict = policy([rule(names=[f"name-{number}" for number in range(3000)], min_age="1d", advisories=["x.zip"])])
    for old, new in ((plain, loose), (loose, strict)):
        changes = diff(old, new, NOW)
        assert changes
        assert not any(change.opens for change in changes)
    changes = diff(policy(), policy([rule(names=["@acme/*"])]), NOW)
    assert [run("explain", *change.example.probe.arguments).returncode for change in changes] == [0, 0]


@pytest.mark.parametrize("ecosystem", ["pypi", "npm", "go"])
def test_diff_misses_no_package_that_is_newly_allowed(policy, ecosystem):
    rng, widened = random.Random(25), 0
    below = ["a/b"] * (ecosystem == "go")
    patterns = [*below, "a", "A", "ab", "a*", "*b", "*", "a@1.0.0", "a@1.*", "a@1.0.*", "a*@1.0.0+x", "*@2.0.0"]
    names, versions = [*below, "a", "A", "ab", "b", "ac"], [None, "1.0.0", "1.0.0+x", "1.1.0", "2.0.0", "odd"]
    packages = [Package(name, version, NOW) for name in names for version in versions]
    keys = ["names", "deny", *["min_age_except"] * (ecosystem != "go")]
    for _ in range(60):
        lists = {key: rng.sample(patterns, 2) for key in keys} | ({"min_age": "1d"} if ecosystem != "go" else {})
        versions_of_rule = lists, lists | {rng.choice(keys): rng.sample(patterns, 2)}
        old, new = (policy([rule({"hosts": ["index.test"]}, ecosystem=ecosystem, **each)]) for each in versions_of_rule)
        was, now = old.allows[0].content, new.allows[0].content
        if any(was.judge(each, NOW) and not now.judge(each, NOW) for each in packages):
            widened += 1
            assert any(change.opens for change in diff(old, new, NOW)), (str(was), str(now))
    assert widened > 10


def test_moving_a_rule_to_a_team_in_report_mode_opens_it(company):
    ours = rule({"agents": ["ml-*"]}, min_age="3d")
    old, new = company({"ml": {"mode": "report"}}, [ours]), company({"ml": {"mode": "report", "allow": [ours]}})
    assert "only reports what its lists refuse" in {each.shift.summary for each in diff(old, new, NOW) if each.opens}


def test_a_team_names_only_the_lists_that_it_is_granted(company):
    granted = {"advisories": ["lists/bad.zip"]}
    policy = company({"ml": granted | {"allow": [rule(advisories=["./lists/bad.zip"])]}})
    assert policy.allows[0].content.advisories == ("lists/bad.zip",)
    for path in ("/etc", "../secrets.yaml", "lists", "lists/bad.zip/.."):
        with pytest.raises(PolicyError, match=r"is not granted .* add it to `advisories`"):
            company({"ml": granted | {"allow": [rule(advisories=[path])]}})
    without = company({"ml": {}}).teams["ml"]
    assert not without.with_rules_of(policy.teams["ml"]).allows


def test_replay_shows_which_installs_a_change_would_break(policy, run, log):
    policy([rule(min_age="3d")], name="old.yaml")
    policy([rule(min_age="3d", deny=["b"])])
    records = log(asked("a@1.0.0"), asked("b@1.0.0"))
    replayed = json.loads(run("diff", "old.yaml", "egress.yaml", "--replay", records, "--json").stdout)["replay"]
    assert [each["summary"] for each in replayed["changes"] if "@" in each["summary"]] == [
        "no longer allows package:b@1.0.0"
    ]


def drafted_names(draft):
    lines = [line[1:] for line in draft.splitlines() if line.startswith("#   ")]
    return yaml.safe_load("\n".join(lines))["names"] if lines else None


def test_learn_drafts_the_names_that_an_open_rule_was_asked_for(policy, run, log):
    policy([rule(deny=["left"], min_age="3d")])
    records = log(
        *(asked("a"), asked("a@1.0.0", host="files.test"), asked("@acme/x"), asked("new@2.0.0", "package_too_new")),
        *(asked("worm"), asked("worm@1.0.0", "package_malicious"), asked("left", "package_not_allowed"), asked("*")),
    )
    draft = run("learn", records).stdout
    assert drafted_names(draft) == ["@acme/x", "a", "new"]
    assert all(words in draft for words in ("an advisory of rule", "has it in `deny`", "`min_age_except`"))


def test_learn_adds_refused_names_until_the_rule_has_them(policy, run, log):
    records = log(asked("a"), asked("b", "package_not_allowed"))
    policy([rule(names=["a", "c-*"])])
    names = drafted_names(run("learn", records).stdout)
    assert names == ["a", "b", "c-*"]
    policy([rule(names=names)])
    assert "To look at" not in run("learn", records).stdout


def test_learn_does_not_draft_the_prefixes_that_go_tries(policy, run, log):
    policy([rule(ecosystem="go")])
    tried = ["f.test@v1.0.0", "f.test/acme@v1.0.0", "f.test/acme/x@v1.0.0", "g.test", "g.test/y", "g.test/y/pkg"]
    draft = run("learn", log(*map(asked, [*tried, "g.test/y@v2.0.0"]))).stdout
    assert drafted_names(draft) == ["f.test/acme/x", "g.test/y", "g.test/y/pkg"]
    assert "# f.test/acme, under rule" in draft


def test_the_summary_before_a_policy_is_accepted(policy, run, malware):
    beside = {"credential": {"secret": "key"}}
    policy([rule(beside, names=["a"], min_age="3d", min_age_except=["a@1.0.0"], advisories=[malware], audit=True)])
    result = run("trust", "--yes")
    shown = result.stdout + result.stderr
    assert "https://index.test/npm/: a, at least 3d old except a@1.0.0, and `npm audit`)" in shown
    assert "reads advisories from bad.json" in shown
    assert ("secret key to index.test" in shown, "secret key to files.test" in shown) == (True, False)


def test_allow_does_not_claim_that_a_search_is_allowed_already(policy, run):
    policy([rule()])
    result = run("allow", "index.test", "--request", "GET /npm/-/v1/search")
    assert (result.returncode, "above that one" in result.stderr) == (2, True)


def mirror(**indexes):
    """Return a rule for each registry of one mirror. Its id starts with its ecosystem."""
    return [
        rule({"id": id}, ecosystem=id.partition("_")[0], index=f"https://index.test{path}")
        for id, path in indexes.items()
    ]


def test_each_registry_of_a_mirror_gets_its_own_requests_in_any_order(policy):
    rules = mirror(pypi="/simple/", npm="/npm/", npm_own="/npm/own/", cargo="/c/all/index/", cargo_own="/c/own/index/")
    expected = {
        "index.test/simple/a/": "pypi",
        "index.test/packages/a-1.0.tar.gz": "pypi",
        "index.test/npm/own": "npm",
        "index.test/npm/own/a": "npm_own",
        "index.test/c/all/v1/crates/a/1.0.0/download": "cargo",
        "index.test/c/own/v1/crates/a/1.0.0/download": "cargo_own",
        "files.test/a-1.0-py3-none-any.whl": "pypi",
    }
    for loaded in (policy(rules), policy(rules[::-1])):
        decisions = {url: loaded.explain(f"https://{url}", NOW) for url in expected}
        assert {url: each.passes and each.rule for url, each in decisions.items()} == expected
    # On a host of files, nothing tells two registries of one ecosystem apart.
    dead = {(each.rule.id, str(each.rule.host)) for each in lint(policy(rules), "", NOW) if each.code == "dead_rule"}
    assert dead == {("npm_own", "files.test"), ("cargo_own", "files.test")}


def test_diff_sees_every_registry_of_a_mirror(policy):
    own, public = mirror(cargo_own="/c/own/index/", cargo="/c/all/index/")
    strict = public | {"packages": public["packages"] | {"min_age": "3d"}}
    opened = {each.shift.summary for each in diff(policy([own, strict]), policy([own, public]), NOW) if each.opens}
    assert "`min_age` goes from 3d to none" in opened
    assert any(each.opens for each in diff(policy([own, strict]), policy([own]), NOW))
    assert not any(each.opens for each in diff(policy([own, public]), policy([own, strict]), NOW))


def test_a_rule_that_ignores_case_is_a_way_round_too(policy):
    url = "https://index.test/Repo/simple/"
    survey = IndexSurvey(url, [parse_url(url)], [], True, True, False, False)
    loaded = policy([{"host": "index.test", "requests": ["GET /Repo/**"], "ignore_case": True}])
    with pytest.raises(SetupError, match="allows every package"):
        require_no_way_round(survey, loaded, None, NOW)
