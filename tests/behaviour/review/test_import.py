import json
import time

import pytest

from egressgate import EgressError, load_policy
from egressgate.proxy.review.imports.formats import import_file
from tests.lab.process import egressgate

ACL = """
version: v1
services:
  - name: builder
    project: infra
    action: enforce
    allowed_domains: ["*.lab.test", bad.test, "a.*.test"]
  - name: tester
    action: open
    allowed_domains: [api.lab.test, shared.test]
    allowed_external_proxies: [proxy.test]
  - {name: "ci-*", action: enforce, allowed_domains: [sly.test]}
default:
  action: report
  allowed_domains: [shared.test]
global_allow_list: [all.test]
global_deny_list: [bad.test, "x*y.lab.test.test"]
"""
WORKFLOW = """
on: push
jobs:
  build:
    steps:
      - uses: step-security/harden-runner@v2
        with:
          allowed-endpoints: >
            a.test:443 b.test:80
            # we dropped old.test:443
            *.cdn.test:443

            c.test:443 # and gone.test:443
      - run: make
  deploy:
    steps:
      - with: {allowed-endpoints: "a.test:443 prod.test:22"}
"""
UV = """
version = 1

[[package]]
name = "a"
source = { registry = "https://user:hunter2@index.example/simple" }
sdist = { url = "https://files.example/a.tar.gz?token=hunter2" }
wheels = [{ url = "https://files.example/a.whl" }, { url = "http://old.example:8080/a.whl" }]

[[package]]
name = "b"
source = { git = "ssh://git@git.example/b?rev=1#abc" }

[[package]]
name = "c"
source = { registry = "../wheels" }
"""
NPM = {
    "lockfileVersion": 3,
    "packages": {
        "node_modules/@s/a": {
            "resolved": "https://t:hunter2@npm.example/@s/a/-/a.tgz",
            "funding": {"url": "https://tips.example"},
        },
        "node_modules/b": {"resolved": "git+ssh://git@git.example:acme/b.git#abc"},
        "node_modules/c": {"resolved": "packages/c", "link": True},
        "node_modules/d": {"resolved": "https://user:hunter2/x@torn.example/d.tgz"},
    },
}


@pytest.fixture
def imported(tmp_path):
    """Returns what the draft allows of some targets, by agent; and the draft's text."""

    def imported(text, **options):
        (tmp_path / "foreign").write_text(text if isinstance(text, str) else json.dumps(text))
        (tmp_path / "draft.yaml").write_text(draft := str(import_file(tmp_path / "foreign", **options)))
        policy = load_policy(tmp_path / "draft.yaml")
        assert "hunter2" not in draft

        def allowed(targets, agent=None):
            return " ".join(each for each in targets.split() if policy.explain(each, time.time(), agent=agent).passes)

        return allowed, draft

    return imported


def test_a_list(imported):
    allowed, draft = imported(
        "# ours\n.a.test\nB.test # why\nc.test:22\nhttp://d.test\n!x.a.test\n.com\n"
        "https://u:hunter2@e.test/only/this\n0.0.0.0 ads.test\nb.test\n"
    )
    assert allowed(
        "a.test y.a.test x.a.test a.test:80 b.test y.b.test c.test c.test:22 d.test:80 e.test x.com ads.test"
    ) == ("a.test y.a.test b.test c.test:22 d.test:80")
    for said in (
        "line 2, .a.test: narrowed from any port",
        "line 7, .com: dropped",
        "line 8, e.test: dropped",
        "line 9",
    ):
        assert said in draft
    assert 'deny_explicit:\n    - {host: ".ads.test"}' in imported(".ads.test\n", deny=True)[1]


def test_smokescreen(imported):
    allowed, draft = imported(ACL)
    targets = "x.lab.test api.lab.test lab.test bad.test shared.test all.test sly.test other.test"
    assert allowed(targets, "builder") == "x.lab.test api.lab.test all.test"
    assert allowed(targets, "tester") == "api.lab.test shared.test all.test"
    assert allowed(targets) == allowed(targets, "ci-1") == "shared.test all.test"
    for said in (
        "bad.test: narrowed: here the deny",
        "a.*.test: dropped",
        "action: open",
        "external_proxies",
        "this service",
    ):
        assert said in draft
    assert "covers all of *.lab.test.test" in draft


@pytest.mark.parametrize("nested", [True, False])
def test_settings(imported, nested):
    section = {"network": {"allowedDomains": ["*.a.test", "b.test:80", ".c.test", "*"], "deniedDomains": ["x.a.test"]}}
    allowed, draft = imported({"sandbox": section} if nested else section)
    assert allowed("a.test y.a.test x.a.test b.test b.test:80 c.test y.c.test") == "y.a.test b.test:80"
    assert draft.count("dropped") == 2


def test_harden_runner(imported):
    allowed, _ = imported(WORKFLOW)
    targets = "a.test b.test b.test:80 old.test x.cdn.test c.test gone.test prod.test:22"
    assert allowed(targets, "build") == "a.test b.test:80 x.cdn.test c.test"
    assert (allowed(targets, "deploy"), allowed(targets)) == ("a.test prod.test:22", "")
    assert imported(WORKFLOW.partition("      - run")[0].rstrip())[0](targets) == "a.test b.test:80 x.cdn.test c.test"


def test_lock_files(imported):
    targets = "index.example files.example old.example:8080 git.example:22 git.example npm.example tips.example user"
    assert imported(UV)[0](targets) == "index.example files.example old.example:8080 git.example:22"
    allowed, draft = imported(NPM)
    assert (allowed(targets), "1 source: dropped" in draft) == ("git.example:22 npm.example", True)


@pytest.mark.parametrize(
    ("text", "fix"),
    [
        ("Dear all,\nplease allow our hosts.\n", "smokescreen, settings"),
        ('{"hosts": ["a.test"]}', "smokescreen, settings"),
        ("", "smokescreen, settings"),
        ('{"allowedDomains": [', "not valid as settings"),
        ("acl bad dstdomain .a.test\n", "Import one list"),
        ("version: v1\nglobal_deny_lst: [a.test]\n", "global_deny_list"),
        ('{"allowedDomains": ["*.a.test"], "deniedDomains": ["bad.a.*"]}', "may not be dropped"),
    ],
)
def test_what_cannot_be_imported_says_why(imported, text, fix):
    with pytest.raises(EgressError, match=fix):
        imported(text)


def test_the_command_prints_the_draft_and_says_how_much_was_changed(tmp_path):
    (tmp_path / "list").write_text("a.test\nb.test:443\n")
    result = egressgate("import", tmp_path / "list")
    assert (result.returncode, result.stdout.count("- {host")) == (0, 2)
    assert result.stderr.startswith("Drafted 2 rules. 1 narrowed or dropped")
    assert egressgate("import", tmp_path / "missing").returncode == 2
