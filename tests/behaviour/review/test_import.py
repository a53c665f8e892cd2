import pytest
import yaml

from egressgate import EgressError, load_policy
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
    assert allowed(targets, "tester") == targets.replace(" bad.test", "")  # Its action is `open`.
    assert allowed("other.test:80 x.lab.test:80 other.test:22 10.0.0.1", "tester") == "other.test:80 x.lab.test:80"
    assert (allowed(targets), allowed(targets, "ci-1")) == ("", "shared.test all.test")
    for said in (
        "clients with no token: narrowed",
        "bad.test: narrowed: here the deny",
        "a.*.test: dropped",
        "every public host to 80 and 443",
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
        ('{"deniedDomains": ["b.test"], "deniedDomains": []}', "is repeated"),
        ('{"allowedDomains": [true]}', "not text"),
        ("with:\n  allowed-endpoints: ${{ vars.EP }}\n", "gives no rule:\n.*vars.EP.*dropped"),
        ("with: {allowed-endpoints: a.test, denied-endpoints: '${{ vars.EP }}'}", "may not be dropped"),
        ("Allowed\na.test\nBlocked:\nb.test\n", "3: this seems to head a list of hosts to forbid"),
        ('host,why\na.test,"docs\nb.test,git\n', "quote is not closed"),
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


def test_web_fetch_permissions(imported, tmp_path):
    permissions = {
        "allow": ["WebFetch(domain:b.test)", "WebFetch(domain:x.c.test)", "WebFetch", "Bash(curl -u me:hunter2 x)"],
        "ask": ["WebFetch(domain:*.c.test)", "WebFetch(domain:wiki.a.test)"],
        "deny": ["WebFetch(domain:gist.a.test)", "WebFetch(https://paste.a.test/new)", "Read(.env)"],
    }
    network = {"allowedDomains": ["*.a.test", "*.a.test:8443"], "blockedDomains": "old.a.test", "httpProxyPort": 1}
    allowed, draft = imported({"permissions": permissions, "sandbox": {"network": network}})
    assert allowed("y.a.test gist.a.test paste.a.test old.a.test b.test") == "y.a.test b.test"
    policy = load_policy(tmp_path / "draft.yaml")
    assert {policy.explain(each, 0).verdict for each in ("x.c.test", "wiki.a.test", "wiki.a.test:8443")} == {"ask"}
    for said in ("WebFetch: dropped", "1 rule for Bash: dropped", "1 rule for Read: dropped", "httpProxyPort: dropped"):
        assert said in draft
    assert imported({"permissions": {"allow": ["WebFetch(domain:b.test)"]}})[0]("b.test") == "b.test"


EXPRESSIONS = """
env:
  EP: >
    a.test:443
    # old.test:443
    ${{ env.MORE }}
  MORE: outer.test:443
  LOOP: ${{ env.LOOP }}
jobs:
  build:
    env: {MORE: "b.test:443", REGION: eu}
    steps:
      - with:
          allowed-endpoints: >
            ${{ env.EP }} ${{env.region}}.c.test:443 ${{ env.LOOP }}
            ${{ vars.TENANT }}.d.test:443 ${{ matrix.full &&
              'e.test:443 f.test:443' || github.ref }}
            TODO
"""
COMPOSITE = """
inputs:
  allowed-endpoints: {description: More hosts, default: "b.test:443"}
runs:
  using: composite
  steps:
    - uses: step-security/harden-runner@v2
      with:
        egress-policy: audit
        allowed-endpoints: |
          a.test:443
          ${{ inputs.allowed-endpoints }}
"""


def hosts_in(draft):
    """Return each allow as host:port, and each deny with ! before it."""
    section = yaml.safe_load(draft)["egress"]
    rules = [("", rule) for rule in section["allow"] or ()] + [("!", rule) for rule in section.get("deny_explicit", ())]
    return " ".join(
        f"{mark}{rule['host']}:{port}" for mark, rule in rules for port in rule.get("ports", [rule.get("port", "*")])
    )


@pytest.mark.parametrize(
    ("text", "hosts", "notes"),
    [
        (EXPRESSIONS, "a.test:443 b.test:443 eu.c.test:443", ["vars.TENANT", "matrix.full", "env.LOOP", "TODO"]),
        (COMPOSITE, "a.test:443 b.test:443", ["egress-policy: audit"]),
        ("- with: {allowed-endpoints: ['a.test:443', 'b.test:80']}", "a.test:443 b.test:80", []),
        ("with: {allowed-endpoints: '*.a.test:443', denied-endpoints: b.a.test}", "*.a.test:443 !b.a.test:*", []),
        ("Domain\na.test\nb.test\n", "a.test:443 b.test:443", ["line 1, Domain: dropped"]),
        ("Our allowlist\n\nProduction\n- a.test\nredis:6379\n", "a.test:443 redis:6379", ["Our allow", "Production"]),
        ("domain,port,owner\na.test,443,jane.doe\nb.test,22.0,ops\n", "a.test:443 b.test:22", ["owner: dropped"]),
        ('Export\nID;Host name;Ports\n1;a.test;"80, 443"\n;;\n', "a.test:80 a.test:443", ["ID: dropped", "Export"]),
        ("a.test,8443,the docs\nb.test,22,git\n", "a.test:8443 b.test:22", ["column 2 as the port"]),
        ("1\ta.test\t31.12.2030\n2\tb.test\tblock\n", "a.test:443 !b.test:*", ["column 2 as the host"]),
        ("a.test, b.test, c.test:22\n", "a.test:443 b.test:443 c.test:22", []),
        (
            "url,note,action\nhttps://a.test,,Allow\nb.test,see #12,Deny\nc.test,,pending\n",
            "a.test:443 !b.test:*",
            ["c.test: dropped"],
        ),
    ],
)
def test_each_entry_is_read_as_meant_or_named_as_dropped(imported, text, hosts, notes):
    _, draft = imported(text)
    assert hosts_in(draft) == hosts
    assert [note for note in notes if note not in draft.partition("# To look at")[2]] == []


def test_a_table_gives_purposes_and_agents_and_a_deny_list_may_have_a_heading(imported):
    allowed, draft = imported('host,agent,reason\na.test,ci,"docs, ""mostly"" 📚 é"\n')
    assert (allowed("a.test", "ci"), allowed("a.test")) == ("a.test", "")
    assert yaml.safe_load(draft)["egress"]["allow"][0]["purpose"] == 'docs, "mostly" 📚 é'
    assert hosts_in(imported("Blocked domains\na.test\nintranet\n", deny=True)[1]) == "!a.test:* !intranet:*"
    with pytest.raises(EgressError, match="may not be dropped"):
        imported("a.test\n0.0.0.0 ads.test\n", deny=True)
