import json
import ssl
import subprocess
from pathlib import Path
from tempfile import TemporaryDirectory

import certifi
import pytest
import yaml

from egressgate.proxy.common.certificates import split_bundle
from tests.lab import wire
from tests.lab.needs import need_programs
from tests.lab.origins import CA, server_context
from tests.lab.process import egressgate, policy_text, rule

GITHUB = {"host": "api.test", "agents": ["ci-*"], "credential": {"secret": "key", "placeholder": "GH_TOKEN"}}


def test_every_form_says_the_same(start, tmp_path):
    proxy = start(["a.test", {"host": "b.test", "inspect": True}])

    def form(name):
        return proxy.cli("env", "--format", name, "--files", tmp_path / "my files", "--mounted-at", "/my files").stdout

    variables = json.loads(form("json"))
    assert {variables[name] for name in ("HTTP_PROXY", "HTTPS_PROXY", "http_proxy", "https_proxy")} == {proxy.url}
    assert variables["NO_PROXY"] == variables["no_proxy"] == "localhost,127.0.0.1,::1"
    assert variables["SSL_CERT_FILE"] == "/my files/ca-bundle.pem"
    exported = subprocess.check_output(["/bin/sh", "-c", form("shell") + "/usr/bin/env"], env={}, text=True)
    assert set(form("dotenv").splitlines()) == {line for line in exported.splitlines() if not line.startswith("PWD=")}
    assert dict(line.split("=", 1) for line in form("dotenv").splitlines()) == variables
    service = yaml.safe_load(form("compose"))
    assert (service["environment"], service["volumes"][0]["source"]) == (variables, str(tmp_path / "my files"))
    assert (tmp_path / "my files/ca-bundle.pem").read_text().startswith(proxy.ca.read_text())


def test_a_token_in_a_folder_that_others_can_enter_is_for_its_owner_alone(start, cleanup):
    proxy, shared = start(["a.test"]), Path(cleanup.enter_context(TemporaryDirectory(dir="/tmp")))
    for mode, name, wanted in ((0o755, "open", 0o600), (0o755, "open", 0o600), (0o700, "closed", 0o644)):
        shared.chmod(mode)
        proxy.cli("env", "--agent", "ci-1", "--token", "s3cret", "--files", shared / name)
        holders = [path for path in (shared / name).iterdir() if b"s3cret" in path.read_bytes()]
        assert [path.stat().st_mode & 0o777 for path in holders] == [wanted]


def test_the_ca_and_placeholders_go_only_to_agents_that_need_them(start):
    proxy = start(["a.test", GITHUB], origin_ca=None)
    assert not {"SSL_CERT_FILE", "GH_TOKEN"} & json.loads(proxy.cli("env", "--json").stdout).keys()
    variables = json.loads(proxy.cli("env", "--json", "--agent", "ci-1", "--token", "s3cret").stdout)
    assert {"SSL_CERT_FILE", "GH_TOKEN"} <= variables.keys()
    assert variables["HTTPS_PROXY"] == f"http://ci-1:s3cret@127.0.0.1:{proxy.port}"
    assert [path.name for path in (proxy.state / "client").iterdir() if b"s3cret" in path.read_bytes()] == []


def test_origin_ca_reaches_clients_without_the_proxys_ca_when_nothing_inspects(start):
    def bundle(proxy):
        variables = json.loads(proxy.cli("env", "--json", "--policy", proxy.policy).stdout)
        return Path(variables["SSL_CERT_FILE"]).read_text() if "SSL_CERT_FILE" in variables else None

    proxy, plain = start(["a.test", GITHUB]), start(["a.test"], origin_ca=None)
    given = bundle(proxy)
    assert given.startswith(Path(certifi.where()).read_text())
    assert (CA.cert_pem.bytes().decode() in given, proxy.ca.read_text() in given) == (True, False)
    proxy.stop()
    plain.stop()
    assert (bundle(proxy), bundle(plain)) == (given, None)


@pytest.fixture
def zero_serial(tmp_path):
    """Return a root certificate like some of certifi's, with its key in the same file."""
    need_programs("openssl")
    key = "-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key.pem"
    command = f"openssl req -x509 {key} -subj /CN=zero -set_serial 0 -addext subjectAltName=DNS:a.test -out cert.pem"
    subprocess.run(f"{command} && cat key.pem cert.pem > zero.pem", shell=True, cwd=tmp_path, check=True)
    return tmp_path / "zero.pem"


@pytest.mark.parametrize("action", ["default", "error"])
def test_roots_whose_serial_number_is_zero_are_trusted_without_a_warning(prepare, web, zero_serial, action):
    need_programs("keytool")
    (tls := server_context("a.test")).load_cert_chain(zero_serial)
    origin, strict = web(tls=tls), {"PYTHONWARNINGS": f"{action}:Parsed a"}
    proxy = prepare([rule("a.test", origin.port, inspect=True)], origin_ca=zero_serial, prelude="# A new Python.")
    proxy.environment = strict
    with proxy.start().tls("a.test", origin.port, inspected=True) as sock:
        assert wire.ask(sock, wire.request("/", f"a.test:{origin.port}")).status == 200
    result = egressgate("env", "--state-dir", proxy.state, **strict)
    assert (result.returncode, result.stderr, "Parsed a" in proxy.output) == (0, "", False), proxy.output

    bundle = (proxy.state / "client/ca-bundle.pem").read_text()
    listed = subprocess.check_output(
        ["keytool", "-list", "-rfc", "-storepass", "unused", "-keystore", proxy.state / "client/truststore.p12"]
    )
    assert sorted(split_bundle(listed)) == sorted(split_bundle(bundle.encode()))
    assert ssl.PEM_cert_to_DER_cert(zero_serial.with_name("cert.pem").read_text()) in split_bundle(listed)
    assert (listed.count(b"trustedCertEntry"), "PRIVATE" in bundle) == (bundle.count("BEGIN CERTIFICATE"), False)


def test_with_no_proxy_running_it_reads_the_policy(tmp_path):
    def env(*flags):
        return egressgate("env", "--admin", "127.0.0.1:1", *flags, cwd=tmp_path)

    assert "export HTTPS_PROXY=http://127.0.0.1:3128\n" in env().stdout
    assert "-Dhttps.proxyHost=proxy.corp.test" in env("--proxy", "http://proxy.corp.test:8080").stdout
    (tmp_path / "egress.yaml").write_text(policy_text([GITHUB]))
    for flags, fix in (
        (["--agent", "ci-1"], "Start it"),
        (["--token", "t"], "--agent"),
        (["--agent", "../x"], "letters"),
        (["--proxy", "a.test"], "port is missing"),
        (["--files", "a'b"], "--files"),
    ):
        result = env(*flags)
        assert (result.returncode, result.stdout, fix in result.stderr) == (2, "", True), result.stderr
