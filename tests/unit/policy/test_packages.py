"""The `packages` rule: its keys, each ecosystem's spellings, and its judgement."""

import json
import random
from itertools import pairwise

import pytest

from egressgate.proxy.policy.decision import Reason, Verdict
from egressgate.proxy.policy.destination import Destination
from egressgate.proxy.policy.ecosystems import Ecosystem, normalise, version_key
from egressgate.proxy.policy.load.problems import PolicyError
from egressgate.proxy.policy.packages import Package, package_operation
from egressgate.proxy.policy.request_rules import HttpRequest

NOW, HOUR, DAY = 1_900_000_000, 3600, 86400  # 2030-03-17T17:46:40Z
HOSTS = ["index.test", "files.test"]


@pytest.fixture
def registry(load):
    def registry(ecosystem="pypi", beside=None, mode="enforce", **keys):
        packages = {"ecosystem": ecosystem, "index": "https://index.test/simple/"} | keys
        entry = {"hosts": HOSTS, "packages": {key: value for key, value in packages.items() if value is not None}}
        return load(json.dumps({"egress": {"mode": mode, "allow": [entry | (beside or {})]}}))

    return registry


def is_refused(policy, text):
    name, _, version = text.rpartition("@") if "@" in text[1:] else (text, "", None)
    return policy.allows[0].content.judge(Package(name, version, published=0), NOW) is not None


def decide(policy, package, now=NOW, host="files.test"):
    request = HttpRequest("GET", "/file", operations=[package_operation(package)])
    return policy.decide(Destination(host, 443), now, call=request)


@pytest.mark.parametrize(
    ("ecosystem", "entry", "refused", "allowed"),
    [
        ("pypi", "Left_Pad", "left-pad LEFT.pad left__pad@1.0 left-_.pad", "leftpad left-pad2"),
        ("pypi", "left.*", "left-pad Left_X@1", "left leftover"),
        ("pypi", "a@2.0", "a@2 a@2.0.0 A@v2.0 a@02.00 a@0!2.0 a@2.0+cpu a@unreadable", "a a@2.0.1 a@2.0.post1 a@20"),
        ("pypi", "a@2.0rc1", "a@2.0c1 a@2.0.0-RC.1 a@2pre1", "a@2.0 a@2.0rc2"),
        ("pypi", "a@2.0+cpu", "a@2.0+CPU", "a@2.0 a@2.0+gpu"),
        ("pypi", "a@2.0.*", "a@2 a@2.0.9 a@2.0rc1", "a a@2.1 a@2.01"),
        ("pypi", "a@*", "a a@1", "b"),
        ("npm", "@acme/x@1.0.0", "@acme/x@1.0.0+b @ACME/X@v1.0.0 @acme/x@=01.0.0", "@acme/x x@1.0.0 @acme/x@1.0.0-0"),
        ("npm", "x@1.0.0-beta", "x@1.0.0beta", "x@1.0.0-Beta x@1.0.0"),
        ("npm", "@acme/*", "@acme/x @Acme/y@1.0.0", "acme @acme-two/x"),
        ("npm", "@acme*", "@acme/x @acme-two/x", "acme"),
        ("npm", "*-stealer", "a-stealer @any/a-stealer", "a_stealer"),
        ("cargo", "Serde_Json@1.0.0+x", "serde-json@1.0.0 SERDE_JSON@1.0.0+y", "serde_json@1.0.1 serdejson@1.0.0"),
        ("go", "f.test/Acme/x", "f.test/!acme/x f.test/acme/x f.test/Acme/x/v2 f.test/acme/x.git", "f.test/acme/xy"),
        ("go", "f.test/!acme/*", "f.test/Acme/x/y", "f.test/Acme"),
        ("go", "f.test/x@v2.0.0", "f.test/x@v2.0.0+incompatible f.test/x/v2@v2.0.0 f.test/x@main", "f.test/x@v2.0.1"),
        ("go", "f.test/x@1.0.0-RC1", "f.test/x@v1.0.0-!r!c1", "f.test/x@v1.0.0"),
    ],
)
def test_no_spelling_slips_past_a_deny(registry, ecosystem, entry, refused, allowed):
    policy = registry(ecosystem, deny=[entry])
    assert [each for each in f"{refused} {allowed}".split() if is_refused(policy, each)] == refused.split()


@pytest.mark.parametrize(
    ("ecosystem", "entry", "allowed", "refused"),
    [
        ("pypi", "Acme_*", "acme-x ACME.y@1", "acme x-acme-y"),
        ("pypi", "a@2.0", "a a@2.0.0", "b a@2.1 a@2.0+other a@unreadable"),
        ("npm", "jsonstream", "jsonstream@1.0.0", "JSONStream @x/jsonstream"),
        ("npm", "*", "x @any/x", "../x @x .hidden x/y"),
        ("go", "f.test/Acme", "f.test/!acme f.test/Acme/x/pkg", "f.test/acme f.test f.test/Acme.git f.test/Acme/../x"),
    ],
)
def test_names_allow_no_other_package(registry, ecosystem, entry, allowed, refused):
    policy = registry(ecosystem, names=[entry])
    assert [each for each in f"{allowed} {refused}".split() if is_refused(policy, each)] == refused.split()


@pytest.mark.parametrize("ecosystem", Ecosystem)
@pytest.mark.parametrize("name", ["", "a b", "a\n", "a*", "é", "\u212a", "a%2e", "a" * 257, "a@1", ".."])
def test_what_is_no_name(ecosystem, name):
    with pytest.raises(ValueError, match="not the name"):
        normalise(ecosystem, name)


def test_semantic_versions_are_in_the_specifications_order():
    texts = (
        "1.0.0-2 1.0.0-alpha 1.0.0-alpha.1 1.0.0-alpha.beta 1.0.0-beta.2 1.0.0-beta.11 1.0.0-rc.1 1.0.0 1.9.0 1.10.0"
    )
    assert all(low < high for low, high in pairwise(version_key(Ecosystem.NPM, each) for each in texts.split()))


@pytest.mark.parametrize("ecosystem", Ecosystem)
def test_any_text_gives_a_key_that_sorts_or_none(ecosystem):
    rng = random.Random(25)
    texts = ["".join(rng.choices(["1", "0", ".", "1.0.0", "-", "+", "a", "!", "v", "²"], k=4)) for _ in range(2000)]
    keys = {version_key(ecosystem, text) for text in [*texts, "9" * 5000]}
    assert None in keys
    assert len(sorted(keys - {None})) > 10


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"ecosystem": "maven"}, "`pypi`, `npm`, `cargo` or `go`"),
        ({"index": None}, "needs `index`"),
        ({"index": "index.test/simple"}, "a whole URL"),
        ({"index": "https://me:hunter2@index.test/"}, "give the rule a `credential`"),
        ({"index": "https://index.test/simple/?key=hunter2"}, "a plain path"),
        ({"index": "https://index.test/a/../"}, "a plain path"),
        ({"ecosystem": "go", "min_age": "3d"}, "its author can forge"),
        ({"min_age": 3}, "with its unit"),
        ({"min_age": "0d"}, "remove the key"),
        ({"min_age_except": ["a"]}, "is about `min_age`"),
        ({"audit": True}, "npm only"),
        ({"names": []}, "`names` is empty"),
        ({"deny": ["a==2.0"]}, "NAME@VERSION"),
        ({"deny": ["a, b"]}, "one name"),
        ({"deny": ["a@<2"]}, "one whole version"),
        ({"deny": ["a@"]}, "one whole version"),
        ({"ecosystem": "npm", "deny": ["a@1.2"]}, r"a series such as 1\.2\.\*"),
        ({"ecosystem": "npm", "deny": ["a@latest"]}, "one whole version"),
        ({"ecosystem": "npm", "deny": ["@acme"]}, "one name"),
        ({"credential_to_files": True}, "is about the rule's `credential`"),
        ({"beside": {"mcp": {"tools": ["a"]}}}, "one protocol"),
        ({"beside": {"credential": {"secret": "a"}}, "index": "https://other.test/"}, "goes to other.test:443"),
        (
            {"beside": {"credential": {"secret": "a"}, "hosts": [*HOSTS, "*.cdn.test"]}, "credential_to_files": True},
            "one exact host",
        ),
    ],
)
def test_a_mistake_names_its_fix(registry, keys, message):
    with pytest.raises(PolicyError, match=message) as caught:
        registry(**keys)
    assert "hunter2" not in str(caught.value)


def test_spelling_and_place_leave_the_digest_alone(registry):
    plain = registry(deny=["left-pad", "b"], min_age="3d")
    assert (
        registry(deny=["B", "Left_Pad@*"], min_age="72h", index="HTTPS://Index.test:443/simple").digest == plain.digest
    )
    assert registry(deny=["left-pad", "b"], min_age="2d").digest != plain.digest


def test_a_credential_goes_to_the_index_alone_unless_the_rule_says_otherwise(registry):
    beside = {"id": "mirror", "credential": {"secret": "key"}}
    policy = registry(beside=beside | {"hosts": [*HOSTS, "*.cdn.test", "index.test:8443"]})
    assert [bool(rule.credential) for rule in policy.allows] == [True, False, False, False]
    assert all(rule.credential for rule in registry(beside=beside, credential_to_files=True).allows)


def test_an_included_files_advisories_start_at_its_own_folder(load, tmp_path):
    (tmp_path / "more").mkdir()
    rule = "{host: a.test, packages: {ecosystem: npm, index: 'https://a.test', advisories: [./bad.zip, /lists/all]}}"
    (tmp_path / "more/rules.yaml").write_text(f"allow: [{rule}]")
    assert load("egress: {include: [more/rules.yaml]}").allows[0].content.advisories == ("/lists/all", "more/bad.zip")


def test_a_new_file_is_told_when_it_will_be_old_enough_and_then_stays_allowed(registry):
    policy, package = registry(min_age="3d"), Package("a", "1.0", NOW - HOUR)
    refusal, ready = decide(policy, package), NOW - HOUR + 3 * DAY
    assert (refusal.reason, refusal.operation) == (Reason.PACKAGE_TOO_NEW, "package:a@1.0")
    assert "newer than 3d, and will be old enough at 2030-03-20T16:46:40Z" in refusal.detail
    assert [decide(policy, package, ready + wait).passes for wait in (-1, 0, 1, 9999 * DAY)] == [False, *[True] * 3]


def test_a_missing_date_is_refused_unless_it_is_not_needed(registry):
    policy = registry(min_age="3d", min_age_except=["Acme_*", "fix@1.1"])
    refusal = decide(policy, Package("fix", "1.0"))
    assert refusal.reason is Reason.PACKAGE_TOO_NEW
    assert "Add fix to `min_age_except`, or remove `min_age`" in refusal.detail
    assert all(decide(policy, each).passes for each in (Package("acme.x", "1"), Package("fix", "1.1"), Package("a")))
    assert [policy.allows[0].content.needs_date(name) for name in ("acme-x", "fix")] == [False, True]
    assert decide(registry(), Package("a", "1.0")).passes


def test_an_exemption_from_age_lifts_nothing_else(registry):
    policy = registry(min_age="3d", min_age_except=["*"], deny=["b"])
    assert decide(policy, Package("a", "1", advisory="MAL-1")).reason is Reason.PACKAGE_MALICIOUS
    assert decide(policy, Package("b", "1")).reason is Reason.PACKAGE_NOT_ALLOWED


def test_report_mode_lets_through_all_but_malware_and_lends_no_secret(registry):
    policy = registry(mode="report", names=["a"], min_age="3d", beside={"credential": {"secret": "key"}})
    packages = Package("b", "1", 0), Package("a", "1", NOW), Package("b", "1", 0, "MAL-1")
    assert [decide(policy, each).verdict for each in packages] == [Verdict.WOULD_DENY, Verdict.WOULD_DENY, Verdict.DENY]
    assert decide(policy, Package("b"), host="index.test").verdict is Verdict.DENY


def test_nobody_is_asked_to_approve_what_the_rule_refuses(registry):
    policy = registry(min_age="3d", beside={"approval": "required"})
    asking = decide(policy, Package("a", "1", 0))
    assert (asking.verdict, asking.operation) == (Verdict.ASK, "package:a@1")
    assert decide(policy, Package("a", "2", NOW)).verdict is Verdict.DENY


def test_a_scope_with_no_quotes_is_told_to_have_them(load):
    with pytest.raises(PolicyError, match="starts with @ needs quotes"):
        load("egress:\n  allow:\n    - host: a.test\n      packages: {deny: [a, @acme/x]}\n")


def test_a_request_under_way_outlives_a_change_of_names_but_not_a_list_that_it_was_not_looked_up_in(registry):
    before = registry().allows[0].handling
    assert registry(deny=["a"], min_age="1d").allows[0].handling == before
    assert registry(advisories=["bad.zip"]).allows[0].handling != before
