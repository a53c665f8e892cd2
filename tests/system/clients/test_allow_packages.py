"""`allow --packages`, with the real clients. Their settings name local registries, in a namespace with no way out."""

import json
import os
import secrets
import subprocess
from pathlib import Path

import pytest
import yaml

from egressgate.indexes.clients import Clients, parse_index
from egressgate.indexes.survey import MAX_ANSWER
from egressgate.proxy.policy.ecosystems import Ecosystem
from tests.lab.needs import need_programs
from tests.lab.origins import CA
from tests.lab.process import BIN, policy_text, rule
from tests.lab.registries import FILES, INDEX, PYPI_JSON, Answer, Cargo, Go, Npm, PyPI
from tests.lab.repositories import put

PASSWORD = secrets.token_hex(12)
SAMPLES = {PyPI: "pip", Npm: "ms", Cargo: "itoa"}
PUBLIC = "203.0.114.1"
SUMS = "sums.pkg.test"


class Person:
    def __init__(self, home):
        self.home, self.project = home, home / "app"
        self.policy = self.project / "egress.yaml"
        self.variables = {
            "HOME": str(home),
            "PATH": f"{BIN}:{os.environ['PATH']}",
            "XDG_STATE_HOME": os.environ["XDG_STATE_HOME"],  # It has the index that makes a sandbox's start quick.
            "RUSTUP_HOME": os.environ.get("RUSTUP_HOME", str(Path.home() / ".rustup")),
            "EGRESSGATE_HOSTS_FILE": str(home / "hosts"),
            "EGRESSGATE_ORIGIN_CA": str(home / "ca.pem"),
        }
        self.put({"hosts": f"127.0.0.1 {INDEX} {FILES} {SUMS}\n", "ca.pem": CA.cert_pem.bytes().decode()})
        self.put({"app/egress.yaml": "# Mine.\negress:\n  allow: []\n"})

    def put(self, files):
        put(self.home, files)

    def egressgate(self, *words, status=0, **variables):
        environment = {name: value for name, value in (self.variables | variables).items() if value}
        done = subprocess.run(
            [BIN / "egressgate", *words], cwd=self.project, env=environment, capture_output=True, text=True, timeout=60
        )
        assert done.returncode == status, done.stdout + done.stderr
        return done.stdout + done.stderr

    def allow(self, registry, *flags, **options):
        return self.egressgate("allow", "--packages", registry.ecosystem, "--index", registry.index, *flags, **options)

    def is_refused(self, registry, *flags, **variables):
        before = self.policy.read_text()
        said = self.allow(registry, *flags, status=2, **variables)
        assert self.policy.read_text() == before
        return said

    @property
    def rules(self):
        return yaml.safe_load(self.policy.read_text())["egress"]["allow"]


@pytest.fixture
def me(namespace, tmp_path):
    return Person(tmp_path / "home")


@pytest.fixture
def mirror(me, registry):
    def mirror(kind, *arguments, **options):
        served = registry(kind, *arguments, **options)
        if kind in SAMPLES:
            served.add(SAMPLES[kind], "1.0.0")
        return served

    return mirror


def settings_of(client, index):
    """Return the file in which a user, or a project, names an index for this client."""
    cargo = f'[source.crates-io]\nreplace-with = "m"\n[source.m]\nregistry = "sparse+{index}"\n'
    return {
        "pip": {".config/pip/pip.conf": f"[global]\nindex-url = {index}\n"},
        "uv": {".config/uv/uv.toml": f'[[index]]\nurl = "{index}"\ndefault = true\n'},
        "npm": {".npmrc": f"registry={index}\n"},
        "cargo": {".cargo/config.toml": cargo},
        "go": {".config/go/env": f"GOPROXY={index},direct\nGOSUMDB=off\n"},
    }[client]


@pytest.mark.parametrize(("client", "kind"), [("pip", PyPI), ("uv", PyPI), ("npm", Npm), ("cargo", Cargo), ("go", Go)])
def test_it_asks_the_users_own_client_and_never_the_project(me, mirror, client, kind):
    need_programs(*{client} - {"pip", "uv"})
    own, strangers = mirror(kind, prefix="/all", files_host=None if kind is Go else FILES), mirror(kind)
    has_login = client in ("pip", "uv", "go")
    me.put(settings_of(client, own.index.replace("://", f"://me:{PASSWORD}@") if has_login else own.index))
    planted = settings_of("npm", strangers.index) | settings_of("cargo", strangers.index)
    planted |= {"uv.toml": settings_of("uv", strangers.index).popitem()[1], "package.json": "{}"}
    put(me.project, planted | ({"uv.lock": ""} if client == "uv" else {}))

    said = me.egressgate("allow", "--packages", kind.ecosystem)

    hosts = [f"{host}:{own.port}" for host in own.hosts]
    assert f"Your {client} uses {own.index}\n" in said
    assert f"Sandboxes may install from {', '.join(hosts)}, and cannot publish there." in said
    packages = {"ecosystem": kind.ecosystem, "index": own.index} | ({} if kind is Go else {"min_age": "3d"})
    usual = {"id": f"{kind.ecosystem}-packages", "purpose": "installing packages", "resolves_to": ["127.0.0.1"]}
    assert me.rules == [usual | {"hosts": hosts, "packages": packages}]
    assert me.policy.read_text().startswith("# Mine.\n")
    assert ("The login in its URL is left out" in said, PASSWORD in said) == (has_login, False)
    assert {(seen.headers["Host"], seen.headers["Authorization"]) for seen in own.requests} == {(hosts[0], None)}
    assert not strangers.connections
    assert not list(me.home.glob(".egressgate-*"))


@pytest.mark.parametrize("ecosystem", Ecosystem)
def test_a_client_with_no_settings_tells_its_built_in_index(me, monkeypatch, ecosystem):
    client = "pip" if ecosystem == "pypi" else ecosystem.value
    need_programs(*{client} - {"pip"})
    me.put(settings_of(client, f"https://{INDEX}/"))
    monkeypatch.setattr(os, "environ", me.variables)
    answer = Clients(me.project).index(ecosystem, as_in_a_sandbox=True)
    assert (answer.main.destination.port, answer.main.destination.host == INDEX) == (443, False)


def test_nothing_that_a_sandbox_could_have_written_is_run(me, mirror):
    pypi, mark = mirror(PyPI), me.home / "ran"
    me.put(settings_of("pip", pypi.index))
    put(me.project, {".venv/bin/pip": f"#!/bin/sh\ntouch {mark}\n"})
    put(me.project, {"lib/sitecustomize.py": f"import sys\nif 'pip' in sys.orig_argv[1]: open('{mark}', 'w')\n"})
    (me.project / ".venv/bin/pip").chmod(0o755)
    me.put({"bin/pip": me.project / ".venv/bin/pip"})
    path = f"{me.project}/.venv/bin:.venv/bin:{me.home}/bin:{BIN}"
    me.egressgate("allow", "--packages", "pypi", PATH=path, PYTHONPATH=str(me.project / "lib"))
    assert (me.rules[0]["packages"]["index"], mark.exists()) == (pypi.index, False)


def test_a_client_that_is_missing_or_keeps_its_index_secret_leads_to_the_flag(me):
    need_programs("npm")
    assert "There is no cargo to ask" in me.egressgate("allow", "--packages", "cargo", status=2, PATH=str(BIN))
    me.put(settings_of("npm", f"https://me:{PASSWORD}@{INDEX}/"))
    said = me.egressgate("allow", "--packages", "npm", status=2)
    assert ("--index URL" in said, PASSWORD in said, me.rules) == (True, False, [])


@pytest.mark.parametrize(
    ("kind", "options"), [(PyPI, {"speaks_json": False}), *((kind, {"dates": False}) for kind in SAMPLES)]
)
def test_a_mirror_with_no_dates_gets_no_min_age_and_says_so(me, mirror, kind, options):
    served = mirror(kind, files_host=FILES, **options)
    assert "This index gives no dates, so the rule has no `min_age`" in me.allow(served)
    assert ("min_age" in me.rules[0]["packages"], len(me.rules[0]["hosts"])) == (False, 2)


def test_files_are_found_through_the_list_of_projects_and_through_a_redirect(me, registry):
    pypi = registry(PyPI, files_host=FILES, redirects=True)
    pypi.add("Acme_Tools", "1.0.0")
    me.allow(pypi)
    assert me.rules[0]["hosts"] == [f"{INDEX}:{pypi.port}", f"{FILES}:{pypi.port}"]
    assert not pypi.downloads


@pytest.mark.parametrize("files_host", [None, FILES])
def test_an_index_may_be_at_a_private_address_with_no_name(me, mirror, files_host):
    me.allow(mirror(PyPI, "127.0.0.1", files_host=files_host, tls=None))
    assert [each.get("resolves_to") for each in me.rules] == [*[["127.0.0.1"]] * bool(files_host), None]


def test_an_index_with_nothing_to_look_at_keeps_its_min_age(me, registry):
    said = me.allow(registry(Npm))
    assert "No package could be looked at" in said
    assert me.rules[0]["packages"]["min_age"] == "3d"


@pytest.mark.parametrize("is_passed_on", [False, True])
def test_gos_checksum_database_is_listed_unless_the_index_passes_it_on(me, mirror, is_passed_on):
    need_programs("go")
    go = mirror(Go)
    if is_passed_on:
        go.overrides[f"/sumdb/{SUMS}/supported"] = Answer()
    assert "no `min_age`" in me.allow(go, GOSUMDB=f"{SUMS}+key")
    assert me.rules[0]["hosts"] == [f"{INDEX}:{go.port}", *[SUMS] * (not is_passed_on)]


def test_one_mirror_can_have_several_rules_and_each_only_once(me, mirror):
    pypi = mirror(PyPI)
    me.allow(pypi, "--agent", "builder")
    me.allow(pypi)
    assert "already has that, in rule pypi-packages-2" in me.allow(pypi)
    assert [each.get("agents") for each in me.rules] == [["builder"], None]


@pytest.mark.parametrize("keys", [{}, {"requests": ["GET /packages/**"]}])
def test_a_rule_that_would_let_every_file_through_must_go_first(me, mirror, keys):
    pypi = mirror(PyPI, files_host=FILES)
    me.policy.write_text(policy_text([rule(FILES, pypi.port, **keys)]))
    assert f"allows every package on {FILES}" in me.is_refused(pypi)


def page_with(*urls):
    return Answer(json.dumps({"files": [{"url": url} for url in urls]}).encode(), PYPI_JSON)


@pytest.mark.parametrize(
    ("answer", "why"),
    [
        (page_with("https://*.pkg.test/pip-1.tar.gz"), "no plain host"),
        (page_with('https://a.test", credential: x\n/pip-1.tar.gz'), "no plain host"),
        (page_with(*(f"https://{number}.pkg.test/pip-1.tar.gz" for number in range(5))), "over 4 hosts"),
        (page_with(f"https://{FILES}/pip-1.tar.gz"), "is public, but keeps its files on"),
        (Answer(b'{"files": 1}'), "does not answer as an index"),
        (Answer(b" " * (MAX_ANSWER + 1)), "an answer of over"),
        (Answer(status=302, headers={"Location": f"https://{FILES}/"}), f"answered 302, and leads to {FILES}:443"),
    ],
)
def test_an_answer_that_cannot_be_trusted_changes_nothing(me, namespace, mirror, answer, why):
    namespace(PUBLIC)
    me.put({"hosts": f"{PUBLIC} {INDEX}\n127.0.0.1 {FILES}\n"})
    pypi = mirror(PyPI, host=PUBLIC)
    pypi.overrides["/simple/pip/"] = answer
    assert why in me.is_refused(pypi)


def test_the_index_is_reached_through_the_shells_proxy_and_ca(me, mirror, start):
    pypi = mirror(PyPI)
    assert "is not trusted" in me.is_refused(pypi, EGRESSGATE_ORIGIN_CA="")
    assert "has no certificate" in me.is_refused(pypi, PIP_CERT=str(me.policy))
    corporate = start([rule(INDEX, pypi.port)])
    shell = {"HTTPS_PROXY": f"http://127.0.0.1:{corporate.port}", "SSL_CERT_FILE": str(me.home / "ca.pem")}
    said = me.allow(pypi, EGRESSGATE_ORIGIN_CA="", EGRESSGATE_HOSTS_FILE=os.devnull, **shell)
    assert "EGRESSGATE_UPSTREAM" in said
    assert {record["host"] for record in corporate.records(verdict="allow")} == {INDEX}
    assert "resolves_to" not in me.rules[0]


@pytest.mark.parametrize(
    ("text", "url"),
    [
        ("https://me:p@ss@Index.Pkg.Test:443/simple", "https://index.pkg.test/simple"),
        ("sparse+http://token@index.pkg.test:8080/@acme/index/", "http://index.pkg.test:8080/@acme/index/"),
        ("https://index.pkg.test/@acme/npm/", "https://index.pkg.test/@acme/npm/"),
        ("https://[::1]:8443", "https://[::1]:8443/"),
    ],
)
def test_an_index_loses_its_login_and_nothing_else(text, url):
    assert parse_index(text).url == url


@pytest.mark.parametrize("text", ["file:///srv/{}", "https://a.test/?token={}", "https://me:{}/x@a.test/", "{}"])
def test_a_bad_index_is_not_quoted(text):
    with pytest.raises(ValueError, match="it ") as raised:
        parse_index(text.format(PASSWORD))
    assert PASSWORD not in str(raised.value)
