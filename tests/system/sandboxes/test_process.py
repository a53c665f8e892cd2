"""What is particular to the process back end: its way to the proxy, its limits, and a sandbox that root starts."""

import os

import pytest

from egressgate import Sandbox
from tests.lab.needs import need_programs, unavailable
from tests.lab.process import rule

FORKS = "i=0; while [ $i -lt 100 ]; do sleep 5 & i=$((i + 1)); done; echo all"
ALONE = ("run", "--backend", "process", "--network", "none")


@pytest.mark.parametrize("flavour", ["serve", "redis", "mitmdump"])
def test_a_sandbox_keeps_its_identity_when_the_proxy_restarts(start, web, flavour):
    need_programs("bwrap", "curl")
    origin = web()
    proxy = start([rule("site.test", origin.port, agents=["stayer"])])
    fetch = ["curl", "-s", f"http://site.test:{origin.port}/"]
    with Sandbox(backend="process", agent="stayer", policy=proxy.policy, state_dir=proxy.state).start() as box:
        assert box.exec(fetch).stdout == "hello"
        proxy.stop()
        proxy.settings["admin"] = f"127.0.0.1:{proxy.admin_port}"
        proxy.start()
        result = box.exec([*fetch, "--retry", "5", "--retry-all-errors"])
        assert (result.stdout, result.refused) == ("hello", [])
    assert [record["agent"] for record in proxy.records(host="site.test")] == ["stayer"] * 2


@pytest.mark.parametrize("client", ["10.1.2.3", "127.0.0.1", "100::2", "::ffff:127.0.0.1"])
def test_no_listener_can_take_the_address_of_another(start, client):
    proxy = start()
    token = proxy.call("tokens", agent="a", principal="someone", address="100::1").json()
    assert proxy.call("handovers", token=token["id"], client=client).status_code == 400
    assert proxy.call("handovers", token="unknown", client="100::1").status_code == 409
    assert proxy.call("handovers", bearer=token["token"], token=token["id"], client="100::1").status_code == 401
    assert not list(proxy.state.glob("handovers/*"))
    assert proxy.call("handovers", token=token["id"], client="100::1").status_code == 201


def test_a_limit_that_cannot_be_kept_is_reported_and_refused_if_it_was_asked_for(user):
    if os.geteuid():
        unavailable("this user may have a cgroup of their own")
    usual = user.egressgate(*ALONE, "--", "true")
    assert (usual.returncode, "has no limit on" in usual.stderr, "memory" in usual.stderr) == (0, True, True)
    asked = user.egressgate(*ALONE, "--memory", "100MiB", "--", "echo", "ran")
    assert (asked.returncode, asked.stdout) == (125, "")
    assert "--memory cannot be enforced" in asked.stderr
    assert "enable-linger" in asked.stderr
    assert user.egressgate(*ALONE, "--pids", "20", "--", "sh", "-c", FORKS).stdout == ""
    assert user.egressgate(*ALONE, "--pids", "200", "--", "sh", "-c", FORKS).stdout == "all\n"


@pytest.mark.parametrize("flag", ["--image=python", "--runtime=runsc"])
def test_dockers_flags_are_refused(user, flag):
    result = user.egressgate(*ALONE, flag, "--", "true")
    assert (result.returncode, f"takes no {flag.partition('=')[0]}" in result.stderr) == (125, True)


def test_roots_sandbox_is_not_roots(tmp_path, monkeypatch):
    need_programs("bwrap")
    if os.geteuid():
        unavailable("this needs root")
    monkeypatch.chdir(tmp_path)
    script = "id -u; id -G; grep -E '^Cap(Eff|Bnd)|^NoNewPrivs' /proc/self/status | cut -f2; cat /etc/shadow"
    result = Sandbox(backend="process", network="none").run(["sh", "-c", script])
    assert result.stdout.split() == ["65532", "65532", "0" * 16, "0" * 16, "1"]
    assert "Permission denied" in result.stderr
