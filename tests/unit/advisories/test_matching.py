"""Which releases a list of OSV records covers."""

import json
import random

import pytest
from packaging.version import Version

from egressgate.proxy.advisories.lists import compile_list
from egressgate.proxy.policy.ecosystems import Ecosystem, normalise
from tests.lab.advisories import RUST, record


@pytest.fixture
def listed(tmp_path):
    def load(*records):
        (tmp_path / "list.json").write_text(json.dumps(records))
        table = compile_list(str(tmp_path / "list.json"))

        def find(name, version, ecosystem="npm"):
            return table.find(Ecosystem(ecosystem), normalise(Ecosystem(ecosystem), name), version)

        find.summary = table.summary
        return find

    return load


def events(text):
    return [tuple(word.split("=")) for word in text.split()]


@pytest.mark.parametrize(
    ("written", "inside", "outside"),
    [
        ("introduced=0", "0.0.0-0 1.0.0 99.0.0", ""),
        ("introduced=0 fixed=1.0.2", "0.0.0-0 1.0.1 1.0.2-rc.1", "1.0.2 1.0.10"),
        ("introduced=1.2.0", "1.2.0 1.10.0", "1.2.0-beta 1.1.9"),
        ("introduced=1.0.0 last_affected=1.5.0", "1.0.0 1.5.0 1.5.0+build", "0.9.0 1.5.1"),
        ("last_affected=1.0.0 introduced=1.0.0", "1.0.0", "0.9.0 1.0.1"),
        ("introduced=3.0.0 fixed=3.2.5 introduced=1.0.0 fixed=1.0.2", "1.0.1 3.2.4", "1.0.2 2.0.0 3.2.5"),
        ("introduced=2.0.0 fixed=3.0.0 introduced=1.0.0 fixed=2.0.0", "1.0.0 2.0.0 2.5.0", "3.0.0"),
        ("introduced=0 limit=2.0.0", "1.9.9", "2.0.0"),
        ("introduced=0 limit=2.0.0 limit=3.0.0", "2.5.0", "3.0.0"),
        ("introduced=1.0.0 limit=2.0.0 limit=*", "9.0.0", "0.1.0"),
        ("fixed=2.0.0", "1.0.0", "2.0.0"),
        ("introduced=5.0.0 fixed=soon", "1.0.0 9.0.0", ""),
        ("introduced=5.0.0 fixed=6.0.0", "not-a-version", ""),
    ],
)
def test_a_range_covers_what_the_schema_says_and_more_where_in_doubt(listed, written, inside, outside):
    find = listed(record("evil", events=events(written)))
    assert [version for version in (*inside.split(), *outside.split()) if find("evil", version)] == inside.split()


def test_ranges_agree_with_the_schemas_own_algorithm(listed):
    rng, versions = random.Random(1), [f"1.{minor}{pre}" for minor in range(12) for pre in ("a1", "", ".post1")]

    def by_the_schema(version, written):
        limits, is_affected = [Version(at) for kind, at in written if kind == "limit"], False
        for kind, at in sorted(written, key=lambda event: Version(event[1])):
            if kind == "introduced" and version >= Version(at):
                is_affected = True
            elif (kind == "fixed" and version >= Version(at)) or (kind == "last_affected" and version > Version(at)):
                is_affected = False
        return is_affected and (not limits or any(version < limit for limit in limits))

    def some_events():
        kinds = ["introduced", *rng.choices(["introduced", "fixed", "last_affected", "limit"], k=rng.randrange(6))]
        return list(zip(kinds, rng.sample(["0", *versions], 1) + rng.sample(versions, len(kinds) - 1), strict=True))

    ranges = [each for each in (some_events() for _ in range(300)) if len({at for _, at in each}) == len(each)]
    find = listed(*(record(f"p{at}", ecosystem="PyPI", events=each) for at, each in enumerate(ranges)))
    for at, each in enumerate(ranges):
        expected = [version for version in versions if by_the_schema(Version(version), each)]
        assert [version for version in versions if find(f"p{at}", version, "pypi")] == expected, each


def test_a_version_is_covered_by_the_list_of_versions_or_by_a_range(listed):
    find = listed(record("evil", "0.1.0", events=events("introduced=2.0.0")), record("evil", "1.0.0", id="MAL-2027-2"))
    found = [find("evil", version) for version in ("0.1.0", "0.2.0", "1.0.0", "2.0.0", None)]
    assert found == ["MAL-2027-1", None, "MAL-2027-2", "MAL-2027-1", None]


def test_a_package_is_covered_as_a_whole_only_if_every_version_is(listed):
    bare = {"id": "OURS-1", "affected": [{"package": {"ecosystem": "npm", "name": "bare"}}]}
    commits = record("commits", "1.0.0")
    commits["affected"][0]["ranges"] = [{"type": "GIT", "repo": "x", "events": [{"introduced": "0"}]}]
    find = listed(record("evil"), bare, commits)
    assert [find(name, None) for name in ("evil", "bare", "commits", "evi", "evil2")] == [
        "MAL-2027-1",
        "OURS-1",
        *[None] * 3,
    ]
    assert [find("commits", version) for version in ("1.0.0", "2.0.0")] == ["MAL-2027-1", None]


@pytest.mark.parametrize(
    ("osv", "ecosystem", "written", "same", "other"),
    [
        ("PyPI", "pypi", "Evil_Pkg@1.0", "evil.pkg@1.0.0 EVIL-pkg@1.0+cpu", "evilpkg@1.0 evil-pkg@1.0.post1"),
        ("PyPI", "pypi", "evil@1.0-legacy_x", "evil@1.0-legacy_x", "evil@1.0"),
        ("npm", "npm", "@s/a.b@1.0.0", "@s/a.b@1.0.0 @S/A.b@1.0.0+x", "@s/a-b@1.0.0 a.b@1.0.0 @s/a.b@1.0.0-0"),
        ("npm", "npm", "ESLint@1.0.0", "ESLint@1.0.0", "eslint@1.0.0"),
        (RUST, "cargo", "evil_crate@1.0.0", "Evil-Crate@1.0.0", "evil_crate@1.0.1"),
        (
            "Go",
            "go",
            "g.example/Ab@2.0.0",
            "g.example/!ab@v2.0.0+incompatible g.example/aB.git@v2.0.0",
            "g.example/Abc@v2.0.0",
        ),
    ],
)
def test_each_ecosystem_has_its_own_spellings(listed, osv, ecosystem, written, same, other):
    find = listed(record(*written.rsplit("@", 1), ecosystem=osv))
    assert [each for each in f"{same} {other}".split() if find(*each.rsplit("@", 1), ecosystem)] == same.split()


def test_withdrawn_records_and_other_ecosystems_cover_nothing(listed):
    records = record("gone", withdrawn="2027-01-02T00:00:00Z"), record("jar", ecosystem="Maven"), record("evil")
    find = listed(*records)
    assert [find("gone", "1.0.0"), find("jar", "1.0.0"), find("evil", "1.0.0", "pypi")] == [None] * 3
    assert find.summary == "1 record of malware (1 for npm); withdrawn, for other ecosystems or with no valid name: 2"


@pytest.mark.parametrize(
    ("fields", "is_malware"),
    [
        ({}, True),
        ({"database_specific": {"cwe_ids": [], "severity": "CRITICAL"}}, True),
        ({"database_specific": {"cwe_ids": ["CWE-506"]}}, True),
        ({"aliases": ["CVE-2027-1"], "database_specific": {"cwe_ids": ["CWE-829", "CWE-912"]}}, True),
        ({"aliases": ["CVE-2027-1", "MAL-2027-9"]}, True),
        ({"database_specific": {"categories": ["code-execution", "malicious"]}}, True),
        ({"database_specific": {"cwe_ids": 7, "severity": [{}], "categories": None}}, True),
        ({"aliases": ["CVE-2027-1"], "summary": "A malicious archive can escape its folder"}, False),
        ({"database_specific": {"cwe_ids": ["CWE-79"]}}, False),
        ({"database_specific": {"cwe_ids": [], "severity": "MODERATE"}}, False),
        ({"database_specific": {"informational": "unmaintained"}}, False),
    ],
)
def test_only_what_is_marked_as_an_ordinary_vulnerability_is_ignored(listed, fields, is_malware):
    find = listed(record("evil", id="GHSA-aaaa-bbbb-cccc", **fields))
    assert find("evil", "1.0.0") == ("GHSA-aaaa-bbbb-cccc" if is_malware else None)
    assert ("ignored as ordinary vulnerabilities: 1" in find.summary) != is_malware
