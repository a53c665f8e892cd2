import os
import re
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from egressgate import PolicyError, explain, load_policy
from tests.lab.process import ROOT

CLEAN = """\
egress:
  default: deny
  allow:
    - host: api.corp.test
      port: 443
      purpose: the API
    - host: git.corp.test
      port: 22
      resolves_to: [10.20.0.0/16]
      expires: 2027-03-31
    - "*.cdn.test:443"
  deny_explicit:
    - .bad.test
"""

SAME = {
    "bom": CLEAN.encode("utf-8-sig"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    **{name: CLEAN.replace("\n", "\r\n").encode(name) for name in ("utf-16", "utf-16-le", "utf-16-be", "utf-32")},
    "upper case": CLEAN.upper().replace("THE API", "the API"),
    "stray spaces": CLEAN.replace("\n", "  \n")
    .replace("api.corp.test", '" api.corp.test "')
    .replace("port:", "port :"),
    "no-break spaces": CLEAN.replace(" ", "\u00a0"),
    "tab after a colon": CLEAN.replace("port: ", "port:\t"),
    "quoted port": CLEAN.replace("port: 22", "port: '22'"),
    "ports": CLEAN.replace("port: 22", "ports: [22, 22]").replace("port: 443", "ports: 443"),
    "port in the host": CLEAN.replace("git.corp.test\n      port: 22", "git.corp.test:22"),
    "default port": CLEAN.replace("      port: 443\n", ""),
    "empty lists": CLEAN + "  include: []\n",
    "empty key": CLEAN + "  include:\n",
    "one value for a list": CLEAN.replace("[10.20.0.0/16]", "10.20.0.0/16").replace("\n    - .bad", " .bad"),
    "mapped range": CLEAN.replace("10.20.0.0/16", "'::ffff:10.20.0.0/112'"),
    "trailing dots": CLEAN.replace(".test", ".test."),
    "a time": CLEAN.replace("2027-03-31", "2027-04-01T02:00:00+02:00"),
    "a time in UTC": CLEAN.replace("2027-03-31", "2027-04-01 00:00:00"),
    "anchors": CLEAN.replace("- host: api", "- &api\n      host: api").replace('- "*', '- *api\n    - "*'),
    "merge": CLEAN.replace("port: 22", "<<: {port: 22, host: overridden.test}"),
    "markers": f"---\n{CLEAN}...\n---\n",
    "no default": CLEAN.replace("  default: deny\n", ""),
}


@pytest.mark.parametrize("name", SAME)
def test_a_policy_as_people_save_it_means_the_same(load, name):
    assert load(SAME[name]).digest == load(CLEAN).digest


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("22", "23"),
        (".bad", "bad"),
        ("/16", "/17"),
        ("03-31", "03-30"),
        ("default: deny", "mode: report"),
        ('"*.', '".'),
    ],
)
def test_the_digest_changes_with_the_meaning(load, old, new):
    assert load(CLEAN.replace(old, new)).digest != load(CLEAN).digest


def test_an_unquoted_port_is_read_as_meant(load):
    policy = load("egress:\n  allow: [git.test:22, 10.0.0.1:22]\n  deny_explicit:\n    - no:22\n    - 10.1.0.0/16:22\n")
    assert [rule.id for rule in policy.allows + policy.denies] == [
        "git.test:22",
        "10.0.0.1:22",
        "no:22",
        "10.1.0.0/16:22",
    ]


@pytest.mark.parametrize(
    ("entry", "fix"),
    [
        ("*.cdn.test", "needs quotes"),
        ("host: *.cdn.test", "needs quotes"),
        ("*", "needs quotes"),
        ("*cdn", "put it in quotes"),
        ("\u201c*.cdn.test\u201d", "curly quotes"),
        ("https://user:hunter2@a.test/v1", 'write "a.test"'),
        ("a.test/v1", "not a URL or a path"),
        ("git.test: 22", 'Write "git.test:22"'),
        ("[2001:db8::1]:443", "needs quotes"),
        ("[2001:db8::1]", "needs quotes"),
        ("a.test, b.test", "its own line"),
        ("!bad.test", "deny_explicit"),
        ("", "empty"),
        ("null", "empty"),
        ('"*"', "would allow everything"),
        ('"*.com"', "top-level domain"),
        (".com.", "top-level domain"),
        ("0.0.0.0/0", "every address"),
        ('"::ffff:0:0/96"', "every address"),
        ("api*.cdn.test", "whole first label"),
        ("10.0.*.*", "write a range"),
        ("10.1.2.3/16", "write 10.1.0.0/16"),
        ("10.0.0.0/33", "prefix length"),
        ("10:22", "four decimal numbers"),
        ("010.0.0.1", "leading zeros"),
        ("a.test:0", "1 to 65535"),
        ("{host: a.test, port: 0443}", "1 to 65535"),
        ("{host: a.test, ports: 80-90}", "ports: [80, 443]"),
        ("{host: a.test, ports: []}", "is empty"),
        ("{host: a.test, port: }", "is empty"),
        ("{host: 'a.test:80', port: 443}", "ports twice"),
        ("{host: a.test, host: b.test}", "repeated"),
        ("{host: a.test, HOST: b.test}", "repeated"),
        ("{host: a.test, prot: 80}", "Did you mean `port`?"),
        ("{host: a.test, port:80}", "space after its colon"),
        ("{port: 80}", "no `host`"),
        ("{host: a.test, resolves_to: [0.0.0.0/0]}", "Name the range"),
        ("{host: a.test, resolves_to: [b.test]}", "not an address"),
        ("{host: 10.0.0.1, resolves_to: [10.0.0.1]}", "is for names"),
        ("{host: a.test, expires: 01/02/2027}", "2027-03-31"),
        ("{host: a.test, expires: 2027-02-30}", "2027-03-31"),
        ("{host: a.test, expires: }", "no value"),
        ("{host: a.test, protocol: udp}", "`web` or `tcp`"),
        ("{host: a.test, protocol: tcp, inspect: true}", "only HTTP"),
        ("{host: a.test, inspect: maybe}", "true or false"),
        ("{host: a.test, id: two words}", "no spaces"),
        ("{host: first.test, inspect: true}", "egress.yaml:3 also has the id"),
        ('"a.test', "not closed"),
        ("a.test # \u2028    - hidden.test", "invisible character"),
        ("{host: .a.test, listen: 5432}", "one exact host"),
        ("{host: a.test, ports: [1, 2], listen: 5432}", "one port"),
        ("{host: a.test, listen: 443}", "the proxy's own"),
        ("{host: a.test, listen: yes}", "1 to 65535"),
        ("{host: a.test, agents: []}", "is empty"),
        ("{host: a.test, agents: ['ci-?']}", "ci-*"),
        ("{host: a.test, agents: [anonymous]}", "match no pattern"),
        ("{host: a.test, requests: []}", "is empty"),
        ("{host: a.test, requests: [/repos]}", "a method and a path"),
        ("{host: a.test, requests: ['GET /a?b=c']}", "leave out the query"),
        ("{host: a.test, requests: ['GET /a**']}", "whole segments"),
        ("{host: a.test, requests: ['GET /a/../b']}", "plainly"),
        ("{host: a.test, requests: ['GET /'], inspect: false}", "need inspection"),
        ("{host: a.test, requests: ['GET /'], protocol: tcp}", "only HTTP"),
        ("{host: a.test, approval: maybe}", "`required`"),
        ("{host: a.test, limits: {upload: 10MiB}}", "10MiB/hour"),
        ("{host: a.test, limits: {upload: 10Mbit/hour}}", "10MiB/hour"),
        ("{host: a.test, limits: {requests: 0/minute}}", "60/minute"),
        ("{host: a.test, limits: {requests: 5/60}}", "60/minute"),
        ("{host: a.test, limits: {download: 1/day}}", "`requests`, `upload` and `tokens`"),
        ("{host: '*.a.test', credential: {secret: s}}", "one exact host"),
        ("{host: a.test, credential: {secret: s, value: hunter2}}", "{secret} in it"),
        ("{host: a.test, credential: {secret: 'hunter2!'}}", "name of an entry"),
        ("{host: a.test, credential: {secret: s, header: Host}}", "plain name"),
        ("{host: a.test, credential: {secret: s, basic: me, header: X}}", "no `header`"),
        ("{host: a.test, credential: {secret: s, keep: '*'}}", "whole names"),
        ("{host: a.test, credential: {secret: s, keep: 'Authorization, Cookie'}}", "a list of"),
        ("{host: a.test, credential: {secret: s, keep: ['Authorization: hunter2']}}", "whole names"),
        ("{host: a.test, credential: {secret: s, command: id}}", "unknown key"),
    ],
)
def test_a_bad_entry_gets_file_line_and_fix(load, entry, fix):
    with pytest.raises(PolicyError) as caught:
        load(f"egress:\n  allow:\n    - first.test\n    - {entry}\n    - last.test\n")
    assert re.fullmatch(r".*egress\.yaml:4: .*", str(caught.value))
    assert fix in str(caught.value)
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize(
    ("text", "line", "fix"),
    [
        ("", 1, "empty"),
        ("# only a comment\n", 1, "empty"),
        ("a.test\nb.test\n", 1, "starts with `egress:`"),
        ("```yaml\negress: {}\n```\n", 1, "Markdown fence"),
        ("egress:\n", 1, "is empty. It must be `key: value` lines"),
        ("egres:\n  allow: []\n", 1, "Did you mean `egress`?"),
        ("egress:\n  allow: [a.test]\ndeny_explicit: [b.test]\n", 3, "belongs under `egress:`"),
        ("egress:\n\tallow: []\n", 2, "Indent with spaces"),
        ("egress:\n  allow:\n    - a.test\n\t- b.test\n", 4, "Indent with spaces"),
        *(
            (f"egress:\n  {key}: [a.test]\n", 2, "`deny_explicit`?")
            for key in ("deny", "deny-explicit", "denyExplicit")
        ),
        ("egress:\n  deny_explicit: [a.test]\n  deny_explicit: []\n", 3, "also on line 2"),
        ("egress:\n  default: allow\n", 2, "mode: report"),
        ("egress:\n  default: ask\n  mode: report\n", 3, "Keep one"),
        ("egress:\n  identity: yes\n", 2, "`optional` or `required`"),
        ("egress:\n  tests: [{allow: a.test, deny: b.test}]\n", 2, "one of"),
        ("egress:\n  tests: [{deny: .a.test}]\n", 2, "no wildcard"),
        ("egress:\n  include: [{file: a.yaml, agents: []}]\n", 2, "is empty"),
        ("egress:\n  mode: audit\n", 2, "`enforce` or `report`"),
        ("egress:\n  deny_explicit:\n    - {host: a.test, expires: 2030-01-01}\n", 3, "only allows expire"),
        ("egress:\n  deny_explicit:\n    - host: a.test\n      purpose: bad\n        - b.test\n", 5, "too far"),
        ("egress:\n  allow:\n    - host: a.test\n      purpose: note: this\n", 4, "needs quotes"),
        ("egress:\n  allow: []\n---\negress:\n  deny_explicit: [a.test]\n", 4, "second document"),
        ("egress:\n  allow: &loop [*loop]\n", 2, "no anchor above"),
        ("egress:\n  allow: !!python/object/apply:os.getpid []\n", 2, "tag"),
        ("egress:\n  allow: " + "[" * 30 + "]" * 30, 2, "nested"),
        ("egress:\n  allow: " + "[" * 100_000, 2, "brackets"),
        ("egress:\n  # caf\u00e9\n".encode("cp1252"), 2, "Save the file as UTF-8"),
    ],
    ids=lambda value: str(value)[:50],
)
def test_a_bad_file_gets_line_and_fix(load, text, line, fix):
    with pytest.raises(PolicyError) as caught:
        load(text)
    (problem,) = caught.value.problems
    assert (problem.line, fix in problem.message) == (line, True), problem


def test_every_bad_rule_is_reported_at_once(load):
    with pytest.raises(PolicyError) as caught:
        load("egress:\n  allow:\n    - a b\n    - fine.test\n    - c/d\n  deny_explicit:\n    - e..f\n")
    assert [problem.line for problem in caught.value.problems] == [3, 5, 7]


def test_size_and_alias_expansion_are_limited(load):
    with pytest.raises(PolicyError, match="--max-policy-size"):
        load(CLEAN, max_size=len(CLEAN) - 1)
    assert load(CLEAN, max_size=len(CLEAN))
    levels = "".join(f"l{n}: &l{n} [{', '.join([f'*l{n - 1}'] * 10)}]\n" for n in range(1, 12))
    with pytest.raises(PolicyError, match=r":8: .*--max-policy-values"):
        load("l0: &l0 x\n" + levels)


def test_twins_may_differ_only_under_their_own_ids_and_a_deny_is_never_blocked(load):
    allow = "[a.test, 'A.test:443', {id: read, host: a.test, inspect: true}]"
    assert explain(load(f"egress: {{allow: {allow}}}"), "a.test").rule == "a.test:443"
    denies = "['a.test:443', {host: 'a.test:443', purpose: incident}]"
    assert explain(load(f"egress: {{allow: {allow}, deny_explicit: {denies}}}"), "a.test").reason == "explicit_deny"


def test_includes_are_relative_to_their_file_and_their_denies_win(load, tmp_path):
    (tmp_path / "lists").mkdir()
    (tmp_path / "lists/a.yaml").write_text("egress:\n  include: [b.yaml]\n  allow: [a.test]\n")
    (tmp_path / "lists/b.yaml").write_text("allow: [b.test]\ndeny_explicit: [main.test]\n")
    policy = load("egress:\n  include: [lists/a.yaml, {file: lists/b.yaml}]\n  allow: [main.test]\n")
    assert [rule.id for rule in policy.allows] == ["main.test:443", "a.test:443", "b.test:443"]
    assert explain(policy, "main.test").matched.source == f"{tmp_path}/lists/b.yaml:2"


@pytest.mark.parametrize(
    ("included", "error"),
    [
        (None, r"egress.yaml:2: cannot read .*more.yaml: No such file"),
        ("pipe", r"egress.yaml:2: cannot read .*not a file"),
        ("include: [egress.yaml]", r"more.yaml:1: .* leads back"),
        ("mode: report", r"more.yaml:1: an included file cannot set `mode`"),
        ("allow:\n  - a b", r"more.yaml:2: "),
        ("", r"more.yaml:1: the file is empty"),
    ],
)
def test_a_bad_include_rejects_the_whole_policy(load, tmp_path, included, error):
    if included == "pipe":
        os.mkfifo(tmp_path / "more.yaml")
    elif included is not None:
        (tmp_path / "more.yaml").write_text(included)
    with pytest.raises(PolicyError, match=error):
        load("egress:\n  include: [more.yaml]\n")


@given(
    st.lists(
        st.tuples(st.integers(0, len(CLEAN)), st.integers(0, 4), st.text(":-[]{}&*!|>'\"#%@,?\\ \t\n\0a1.")), max_size=3
    )
)
def test_no_damage_to_a_policy_ends_in_a_traceback(tmp_path_factory, edits):
    text, path = CLEAN, tmp_path_factory.getbasetemp() / "damaged.yaml"
    for at, removed, added in edits:
        text = text[:at] + added + text[at + removed :]
    path.write_text(text)
    with suppress(PolicyError):
        assert not explain(load_policy(path), "unlisted.test").passes


def test_the_examples_in_the_docs_load(load, tmp_path):
    for name in ("lists/shared", "teams/ml", "teams/web"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / f"{name}.yaml").write_text("allow: []")
    pages = "".join(path.read_text() for path in [ROOT / "README.md", *ROOT.glob("docs/*.md")])
    examples = re.findall(r"```yaml\n(egress:.*?)```", pages, re.S)
    assert examples
    assert all(load(example).allows for example in examples)


@pytest.mark.parametrize("escape", [r"\ud800", r"\U0000dfff", r"\d"])
def test_an_escape_that_is_no_character_does_not_load(load, escape):
    with pytest.raises(PolicyError, match=":3: this backslash starts no valid escape"):
        load(f'egress:\n  allow:\n    - {{host: a.test, purpose: "{escape}"}}\n')
