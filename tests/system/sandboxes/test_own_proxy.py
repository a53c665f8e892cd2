"""With no proxy running, the process back end starts one for the folder, and ends it with the last sandbox."""

import json
import signal
import subprocess
from pathlib import Path

import pytest

from tests.lab.process import policy_text
from tests.lab.waiting import eventually

RUN = ("run", "--backend", "process")


@pytest.fixture
def origin(user, web):
    origin = web()
    (user.folder / "egress.yaml").write_text(policy_text([f"127.0.0.1:{origin.port}"]))
    origin.fetch = f"curl -s --noproxy '' http://127.0.0.1:{origin.port}/"
    return origin


@pytest.fixture
def waiting(user, cleanup):
    """Start a sandbox that runs its script when its input ends."""

    def start(script):
        command = user.command(*RUN, "--", "sh", "-c", f"echo ready; cat; {script}")
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        run = cleanup.enter_context(subprocess.Popen(command, cwd=user.folder, env=user.environment, **pipes))
        assert run.stdout.readline() == "ready\n"
        return run

    return start


def proxies(user):
    def is_one(process):
        try:
            return str(user.folder / "state/own-proxy").encode() in (process / "cmdline").read_bytes()
        except OSError:
            return False

    return [process.name for process in Path("/proc").glob("[0-9]*") if is_one(process)]


def test_a_new_user_is_contained_in_two_commands(user, web):
    del user.environment["EGRESSGATE_POLICY"], user.environment["EGRESSGATE_STATE_DIR"]
    (user.folder / "egress.yaml").unlink()
    early = user.egressgate(*RUN, "--", "true")
    assert (early.returncode, "egressgate init" in early.stderr, list(user.folder.iterdir())) == (125, True, [])

    user.ok("init")
    canary = web()
    script = f"curl -s --noproxy '*' http://127.0.0.1:{canary.port}/; echo $?; curl -s https://cdn.test/; echo $?"
    result = user.egressgate(*RUN, "--", "sh", "-c", script)
    assert (result.returncode, result.stdout, canary.connections) == (0, "7\n56\n", 0)
    assert "egressgate: refused cdn.test:443 (default_deny)" in result.stderr
    assert "cdn.test" in user.ok("audit", "tail")
    assert not (user.folder / ".egressgate/proxy.json").exists()


def test_sandboxes_share_it_and_it_outlasts_the_one_that_started_it(user, origin, waiting):
    first, second = waiting(origin.fetch), waiting(origin.fetch)
    assert len(running := proxies(user)) == 1

    (user.folder / "other.yaml").write_text(policy_text())
    other = user.egressgate(*RUN, "--policy", "other.yaml", "--", "true")
    assert (other.returncode, "Give the same --policy" in other.stderr) == (125, True)

    assert (first.communicate()[0], proxies(user)) == ("hello", running)
    assert second.communicate()[0] == "hello"
    eventually(lambda: not proxies(user))


def test_it_ends_and_revokes_the_token_when_the_owner_is_killed(user, origin, waiting):
    waiting(origin.fetch).send_signal(signal.SIGKILL)
    eventually(lambda: not proxies(user), 60)
    records = map(json.loads, (user.folder / "state/audit.jsonl").read_text().splitlines())
    assert [record["action"] for record in records if record["event"] == "token"] == ["issued", "revoked"]
    assert (origin.connections, (user.folder / "state/proxy.json").exists()) == (0, False)
