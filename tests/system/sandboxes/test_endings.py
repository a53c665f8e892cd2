"""However a sandbox from the shell ends, `list` is true, and what there is to tell is kept until it has been shown."""

import json
import os
import signal
import socket
import struct
import subprocess
import sys
from pathlib import Path

import pytest

from tests.lab.unprivileged import as_user
from tests.lab.waiting import SLOWDOWN, eventually

# This is the command line with a folder so large that its last pass takes as long as the test likes.
SLOW_LAST_PASS = f"""
import os, pathlib, time
from egressgate.cli import foreground, main
from egressgate.netpolicy.sandbox.workspace.sync import Sync

def finish(self, finish=Sync.finish):
    pathlib.Path("finishing").touch()
    for _ in range(1200):
        if os.path.exists("go-on"):
            break
        time.sleep(0.05)
    finish(self)

Sync.finish, foreground.GRACE_SECONDS = finish, {0.3 if SLOWDOWN == 1 else "foreground.GRACE_SECONDS"}
main()
"""


def daemon_of(place, name):
    with socket.socket(socket.AF_UNIX) as door:
        door.connect(str(place.home / f".egressgate-sandbox-{name}"))
        return struct.unpack("3i", door.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[0]


def listed(place):
    found = json.loads(place.ok("sandbox", "list", "--json"))
    return [each["name"] for each in found["sandboxes"]], {each["name"]: each["how"] for each in found["ended"]}


@pytest.fixture
def start(place, cleanup):
    place.run("mkdir", "project")
    place.ok("sandbox", "list")  # Other tests may have left an ending.

    def start(*flags, mode="review", program=("-m", "egressgate")):
        words = ["sandbox", "start", "--name", "dev", "--workspace", f"project:{mode}", *flags]
        started = place.run(sys.executable, *program, *words)
        assert started.returncode == 0, started.stderr
        cleanup.callback(place.egressgate, "sandbox", "stop", "dev")

    return start


def test_one_that_dies_is_not_listed_and_its_warning_and_changes_are_shown_once(place, start):
    start()
    script = ": >made; kill -STOP -1; sleep 900"
    place.egressgate("sandbox", "exec", "--timeout", f"{3 * SLOWDOWN}s", "dev", "--", "sh", "-c", script)
    eventually(lambda: listed(place) == ([], {"dev": "has died"}), 60)
    refused = place.egressgate("sandbox", "exec", "dev", "id")
    assert (refused.returncode, "It has died" in refused.stderr) == (125, True)
    shown = place.egressgate("sandbox", "list")
    assert shown.stdout == "There are no sandboxes.\n"
    assert all(part in shown.stderr for part in ("dev has died", "killed", "1 file added")), shown.stderr
    assert (place.egressgate("sandbox", "list").stderr, listed(place)) == ("", ([], {}))


def test_stop_tells_of_one_that_has_timed_out(place, start):
    start("--timeout", "1s")
    eventually(lambda: listed(place) == ([], {"dev": "has reached its timeout"}), 60)
    stopped = place.egressgate("sandbox", "stop", "dev")
    assert (stopped.returncode, stopped.stderr) == (0, "egressgate: the sandbox dev has reached its timeout.\n")
    assert "no sandbox named dev" in place.egressgate("sandbox", "stop", "dev").stderr


def test_stop_shows_a_warning_that_arose_between_commands(place, start):
    start(mode="rw")
    Path("project").rename("moved")
    place.run(sys.executable, "-c", "import egressgate; egressgate.RunningSandbox.attach('dev').write_file('made', '')")
    assert "moved" in place.egressgate("sandbox", "stop", "dev").stderr
    assert listed(place) == ([], {})


def test_the_changes_of_one_whose_daemon_is_killed_are_shown(place, start):
    start()
    place.ok("sandbox", "exec", "dev", "touch", "made")
    os.kill(daemon_of(place, "dev"), signal.SIGKILL)
    eventually(lambda: not list(place.home.glob(".egressgate-*")), 60)
    shown = place.egressgate("sandbox", "list").stderr
    assert ("daemon was killed" in shown, "1 file added" in shown) == (True, True), shown


def test_a_daemon_that_is_signalled_twice_kills_the_sandbox_and_then_finishes_its_last_pass(place, start, traces):
    start("--agent", traces.agent, program=("-c", SLOW_LAST_PASS))
    place.ok("sandbox", "exec", "dev", "--", "sh", "-c", f": >made; {traces.background[2]}")
    os.kill(daemon := daemon_of(place, "dev"), signal.SIGTERM)
    eventually(Path("finishing").exists)
    assert "process" not in traces()
    os.kill(daemon, signal.SIGTERM)
    assert "dev was stopped, and is being removed" in place.egressgate("sandbox", "list").stderr
    Path("go-on").touch()
    eventually(lambda: listed(place) == ([], {"dev": "was stopped"}), 60)
    assert "1 file added" in place.egressgate("sandbox", "list").stderr


def test_neither_signals_nor_the_grace_cut_the_last_pass_of_run_short(place, traces):
    place.run("mkdir", "project")
    words = ["run", "--agent", traces.agent, "--workspace", "project:review", "sh", "-c"]
    command = as_user(sys.executable, "-c", SLOW_LAST_PASS, *words, f": >made; sleep {traces.mark}")
    with subprocess.Popen(command, env=place.environment, stdin=subprocess.DEVNULL, stderr=subprocess.PIPE) as run:
        traces.appear()
        run.send_signal(signal.SIGINT)
        eventually(Path("finishing").exists)
        assert "process" not in traces()
        run.send_signal(signal.SIGINT)
        run.terminate()
        assert any(b"Waiting for its last changes" in line for line in run.stderr)
        with pytest.raises(subprocess.TimeoutExpired):
            run.wait(1)
        Path("go-on").touch()
        assert (b"1 file added" in run.stderr.read(), run.wait()) == (True, 130)
