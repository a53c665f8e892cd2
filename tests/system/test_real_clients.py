"""Real programs do real work through `make run`, and are told why when they may not."""

import subprocess
import sys

import pytest

from tests.lab import wire
from tests.lab.origins import digest_of, pattern, server_context
from tests.lab.process import ROOT, clean_environment, rule
from tests.lab.registries import PyPI

REFUSAL = "egressgate refused denied.test:{} (default_deny)"


class Bench:
    def __init__(self, proxy, origin, site, inspected):
        self.proxy, self.origin, self.site = proxy, origin, site
        self.url, self.denied = (f"https://{host}.test:{origin.port}" for host in ("allowed", "denied"))
        ca = proxy.ca if inspected else proxy.folder / "origins.pem"
        trust = dict.fromkeys(("CURL_CA_BUNDLE", "SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "GIT_SSL_CAINFO"), ca)
        isolation = {"HOME": site.parent, "PIP_CONFIG_FILE": "/dev/null", "GIT_CONFIG_NOSYSTEM": 1}
        self.environment = clean_environment(HTTPS_PROXY=proxy.url, **trust, **isolation)

    def run(self, *command, **environment):
        result = subprocess.run(
            command,
            cwd=self.site.parent,
            env=self.environment | environment,
            capture_output=True,
            text=True,
            timeout=90,
        )
        return result.returncode, result.stdout + result.stderr

    def works(self, *command):
        status, output = self.run(*command)
        assert status == 0, output
        return output

    def is_refused(self, *command, connections=0, **environment):
        before = self.origin.connections
        status, output = self.run(*command, **environment)
        assert status != 0
        assert REFUSAL.format(self.origin.port) in output
        assert self.origin.connections == before + connections


@pytest.fixture(params=["tunnelled", "inspected"])
def bench_for(request, start, tmp_path):
    def bench_for(origin):
        inspected = request.param == "inspected"
        proxy = start([rule("allowed.test", origin.port, inspect=inspected)], flavour="make")
        return Bench(proxy, origin, tmp_path / "site", inspected)

    return bench_for


@pytest.fixture
def bench(bench_for, web, tmp_path):
    (tmp_path / "site").mkdir()
    return bench_for(web(tmp_path / "site", tls=server_context("allowed.test", "denied.test")))


def test_curl(bench, tmp_path):
    bench.works("curl", "-sSf", "-o", "download", f"{bench.url}/bytes?n=5000000")
    assert digest_of(pattern(5_000_000)) in bench.works("curl", "-sSf", "--data-binary", "@download", bench.url)
    bench.is_refused("curl", "-sSi", bench.denied)
    # An allowed host redirects to an unlisted CDN.
    bench.is_refused("curl", "-sSiL", f"{bench.url}/redirect?to={bench.denied}/file", connections=1)


@pytest.mark.parametrize("library", ["requests", "httpx"])
def test_python(bench, library):
    body = "content" if library == "httpx" else "data"
    code = f"import sys, {library} as http; print(http.post(sys.argv[1], {body}=b'x' * 3000000).json()['size'])"
    assert bench.works(sys.executable, "-c", code, bench.url) == "3000000\n"
    bench.is_refused(sys.executable, "-c", code, bench.denied)


def test_pip(bench_for, registry, tmp_path):
    bench = bench_for(registry(PyPI, "allowed.test"))
    bench.origin.add("sample", "1.0")
    pip = (sys.executable, "-m", "pip", "install", "--disable-pip-version-check", "--no-cache-dir", "--retries=1")
    bench.works(*pip, "--target=installed", f"--index-url={bench.url}/simple", "sample")
    assert (tmp_path / "installed/sample.py").read_text() == "version = '1.0'\n"
    bench.is_refused(*pip, "--target=refused", f"--index-url={bench.denied}/simple", "sample")


def test_git(bench, tmp_path):
    git = ("git", "-c", "user.name=test", "-c", "user.email=test@example.test")
    bench.works(*git, "init", "work")
    (tmp_path / "work/file").write_text("content\n")
    bench.works(*git, "-C", "work", "add", "file")
    bench.works(*git, "-C", "work", "commit", "-m", "First")
    bench.works(*git, "clone", "--bare", "work", "site/repo.git")
    bench.works(*git, "-C", "site/repo.git", "update-server-info")
    bench.works(*git, "clone", f"{bench.url}/repo.git", "copy")
    assert (tmp_path / "copy/file").read_text() == "content\n"
    bench.is_refused(*git, "clone", f"{bench.denied}/repo.git", "refused", GIT_TRACE_CURL="1")


def test_make_run_enforces_the_repositorys_policy_on_the_usual_ports(namespace, start, web, dns):
    namespace("10.20.0.5")
    origin = web(host="10.20.0.5", port=443, tls=server_context("artifacts.corp.example"))
    dns.answers = dict.fromkeys(("artifacts.corp.example", "mirror.corp.example"), ("10.20.0.5",))
    proxy = start(flavour="make", policy=None, listen=None, admin=None)
    assert (proxy.port, proxy.admin_port) == (3128, 9128)
    assert proxy.connect("mirror.corp.example:443").outcome == (403, "private_address")
    assert proxy.connect("unlisted.example:443").outcome == (403, "default_deny")
    assert origin.connections == 0
    with proxy.tls("artifacts.corp.example", 443) as sock:
        assert wire.ask(sock, wire.request("/", "artifacts.corp.example")).body == b"hello"


def test_the_set_up_finds_a_python_behind_an_inactive_pyenv_or_says_what_to_install(tmp_path):
    (tmp_path / "bin").mkdir()
    (shim := tmp_path / "bin/python3.13").write_text("#!/bin/sh\nexit 127\n")
    shim.chmod(0o755)

    def find():
        environment = {"PATH": str(tmp_path / "bin"), "HOME": str(tmp_path)}
        return subprocess.run(
            [ROOT / "scripts/find-python"], cwd=tmp_path, env=environment, capture_output=True, text=True
        )

    assert (find().returncode, find().stderr.count("\n")) == (1, 1)
    assert "Python 3.12 or newer" in find().stderr
    (python := tmp_path / ".pyenv/versions/3.12.1/bin/python").parent.mkdir(parents=True)
    python.write_text(f'#!/bin/sh\nexec {sys.executable} "$@"\n')
    python.chmod(0o755)
    assert find().stdout == f"{sys.executable}\n"
