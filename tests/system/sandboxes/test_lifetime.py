"""However a sandbox ends, nothing of it is left, and neither is its token."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from egressgate import EgressError
from tests.lab.unprivileged import as_user
from tests.lab.waiting import SLOWDOWN, eventually

OWNER = """
import os, sys, egressgate
docker = {"image": os.environ["EGRESSGATE_IMAGE"]} if "DOCKER_HOST" in os.environ else {"backend": "process"}
proxy = {"policy": os.environ["EGRESSGATE_POLICY"], "state_dir": os.environ["EGRESSGATE_STATE_DIR"]}
box = egressgate.Sandbox(agent=os.environ["AGENT"], **docker, **proxy).start()
box.exec(["sh", "-c", "sleep $0 >/dev/null 2>&1 &", os.environ["MARK"]])
print("started", flush=True)
sys.stdin.read()
"""


def test_stopping_ends_a_command_that_runs(place, traces):
    with place.sandbox(agent=traces.agent).start() as box:
        command = box.spawn(["sleep", traces.mark])
        traces.appear()
    assert (traces(), command.wait().exit_code, box.running) == (set(), 137, False)
    box.stop()


def test_it_ends_at_its_timeout(place, traces):
    box = place.sandbox(agent=traces.agent, timeout=2 * SLOWDOWN).start()
    assert box.exec(["sleep", traces.mark], timeout=900).timed_out
    traces.vanish()
    with pytest.raises(EgressError, match="has reached its timeout"):
        box.exec(["id"])


@pytest.mark.parametrize("end", ["kill", "communicate"], ids=["SIGKILL", "it forgets to stop"])
def test_it_ends_with_its_owner(place, traces, end):
    environment = place.environment | {"AGENT": traces.agent, "MARK": traces.mark}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(as_user(sys.executable, "-c", OWNER), env=environment, **pipes) as owner:
        assert owner.stdout.readline() == b"started\n"
        traces.appear()
        getattr(owner, end)()
    traces.vanish()


def test_one_from_the_shell_ends_at_its_timeout(place, traces):
    name = place.ok("sandbox", "start", "--agent", traces.agent, "--timeout", "1s").strip()
    traces.vanish()
    result = place.egressgate("sandbox", "exec", name, "id")
    assert (result.returncode, "no sandbox named" in result.stderr) == (125, True)


def test_the_shells_commands(place, traces, cleanup):
    place.run("sh", "-c", "mkdir project; echo text >project/file")
    assert place.ok("sandbox", "start", "--name", "dev", "--agent", traces.agent, "-e", "A=1") == "dev\n"
    cleanup.callback(place.egressgate, "sandbox", "stop", "dev")
    again = place.egressgate("sandbox", "start", "--name", "dev")
    assert (again.returncode, "already a sandbox named dev" in again.stderr) == (2, True)
    assert [path.stat().st_mode & 0o777 for path in place.home.glob(".egressgate-sandbox-*")] == [0o600]
    (listed,) = json.loads(place.ok("sandbox", "list", "--json"))["sandboxes"]
    assert (listed["name"], listed["agent"], listed["backend"]) == ("dev", traces.agent, place.backend)

    place.ok("sandbox", "cp", "project", "dev:")
    script = f"cat - file; echo $A$B >made; curl -s https://cdn.test; {traces.background[2]} exit 2"
    flags = ["-e", "B=2", "--cwd", "project"]
    result = place.egressgate("sandbox", "exec", *flags, "dev", "--", "sh", "-c", script, input="piped ")
    assert (result.returncode, result.stdout) == (2, "piped text\n")
    assert result.stderr.startswith("egressgate: refused cdn.test:443 (default_deny)\n")
    place.ok("sandbox", "cp", "dev:project/made", ".")
    assert Path("made").read_text() == "12\n"
    assert place.egressgate("sandbox", "exec", "--timeout", "200ms", "dev", "sleep", "900").returncode == 124

    traces.appear()
    place.ok("sandbox", "stop", "dev")
    assert (traces(), place.ok("sandbox", "list")) == (set(), "There are no sandboxes.\n")


def test_a_refusal_can_fail_the_run_and_be_written_to_a_file(place):
    flags = ["run", "--fail-on-refusal", "--refusals", "refused.json", "--", "sh", "-c"]
    assert place.egressgate(*flags, f"curl -s {place.origin}").returncode == 0
    assert json.loads(Path("refused.json").read_text()) == []
    assert place.egressgate(*flags, "curl -s https://cdn.test; exit 0").returncode == 1
    assert [(each["host"], each["count"]) for each in json.loads(Path("refused.json").read_text())] == [("cdn.test", 1)]


def test_a_command_whose_caller_is_killed_never_sees_its_input_end(place, traces, cleanup):
    place.ok("sandbox", "start", "--name", "dev", "--agent", traces.agent)
    cleanup.callback(place.egressgate, "sandbox", "stop", "dev")
    script = f"{traces.background[2]} echo ready; read -r line; : >went-on"
    command = place.command("sandbox", "exec", "dev", "--", "sh", "-c", script)
    for _ in range(3):
        with subprocess.Popen(command, env=place.environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as caller:
            assert caller.stdout.readline() == b"ready\n"
            traces.appear()
            caller.kill()
            eventually(lambda: "process" not in traces())
    assert "went-on" not in place.ok("sandbox", "exec", "dev", "ls")
