"""The wheel at work, away from the checkout. tests/system/docker/test_package.py puts the git install to work."""

import subprocess
from pathlib import Path

import httpx
import pytest

import egressgate
from tests.lab.process import BIN, ROOT, Proxy, clean_environment, policy_text, rule
from tests.system.package.installing import TRIPPED, succeed


@pytest.fixture(params=["from_wheel", "from_git"])
def installed(request):
    return request.getfixturevalue(request.param)


class InstalledProxy(Proxy):
    def __init__(self, installed, folder, **settings):
        super().__init__(folder, prelude="# With a prelude it is started afresh, and not forked.", **settings)
        self._installed = installed

    def command(self):
        return [self._installed.command, *super().command()[1:]]


def test_reading_the_checkout_would_end_the_process(installed, tmp_path):
    code = f"import sys; sys.path.insert(0, {str(ROOT)!r}); import egressgate"
    result = subprocess.run([installed.python, "-c", code], cwd=tmp_path, env=clean_environment(), capture_output=True)
    assert result.returncode == TRIPPED


def test_it_knows_its_version_and_its_own_files(from_wheel, tmp_path):
    assert succeed(from_wheel.command, "--version", cwd=tmp_path) == f"egressgate {egressgate.__version__}\n"
    addon = Path(succeed(from_wheel.command, "addon-path", cwd=tmp_path).strip())
    assert (addon.is_relative_to(from_wheel.site), addon.is_file()) == (True, True)
    data = succeed(
        from_wheel.python,
        "-c",
        "from egressgate.netpolicy.package_data import *; print(data_path('compose'))",
        cwd=tmp_path,
    )
    assert Path(data.strip()) == from_wheel.site / "egressgate/netpolicy/data/compose"


def test_init_serve_and_the_console(from_wheel, tmp_path, dns, web, cleanup):
    origin = web()
    succeed(from_wheel.command, "init", cwd=tmp_path)
    proxy = InstalledProxy(from_wheel, tmp_path, resolver=dns.address, hosts_file="/dev/null")
    cleanup.callback(proxy.stop)
    proxy.start()
    assert proxy.get("a.test", origin.port).status == 403
    proxy.reload(policy_text([rule("a.test", origin.port)]))
    assert proxy.get("a.test", origin.port).status == 200
    assert len(origin.requests) == 1

    link = succeed(from_wheel.command, "console", "--state-dir", proxy.state, cwd=tmp_path).strip()
    page, _, token = link.partition("#token=")
    static = ROOT / "proxy/admin/console/static"
    with httpx.Client(base_url=page, trust_env=False, verify=False) as browser:
        assert browser.get("/").content == (static / "index.html").read_bytes()
        for file in set(static.iterdir()) - {static / "index.html"}:
            assert browser.get(f"/console/{file.name}").content == file.read_bytes()
        assert browser.get("/api/v1/whoami", headers={"Authorization": f"Bearer {token}"}).status_code == 200
    assert proxy.stop() == 0, proxy.output


RIGHT = """\
from typing import assert_type

import egressgate
from egressgate import Decision, Refusal, Sandbox, SandboxResult

decision = egressgate.explain(egressgate.load_policy("egress.yaml"), "api.example", addresses=["192.0.2.1"])
assert_type(decision, Decision)
assert_type(decision.passes, bool)
result = Sandbox("python:3.13-slim", timeout=120).run(["python", "-V"])
assert_type(result, SandboxResult)
assert_type(result.refused, list[Refusal])
"""
WRONG = """\
import egressgate

egressgate.explain("egress.yaml", "api.example")
status: str = egressgate.Sandbox().run(["true"]).exit_code
egressgate.Sandbox(time_out=120)
egressgate.Sandpit()
"""


def test_mypy_accepts_a_right_program_and_rejects_a_wrong_one(from_wheel, tmp_path):
    (tmp_path / "right.py").write_text(RIGHT)
    (tmp_path / "wrong.py").write_text(WRONG)
    mypy = [BIN / "mypy", "--strict", "--no-error-summary", "--cache-dir=/dev/null"]
    command = [*mypy, "--python-executable", from_wheel.python, "right.py", "wrong.py"]
    result = subprocess.run(command, cwd=tmp_path, env=clean_environment(), capture_output=True, text=True)
    errors = [(line.split()[0], line.split()[-1]) for line in result.stdout.splitlines() if ": error: " in line]
    assert errors == [
        ("wrong.py:3:", "[arg-type]"),
        ("wrong.py:4:", "[assignment]"),
        ("wrong.py:5:", "[call-arg]"),
        ("wrong.py:6:", "[attr-defined]"),
    ], result.stdout + result.stderr
