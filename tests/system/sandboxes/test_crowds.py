"""Many commands at once are queued or refused truthfully, and no pass over the workspace holds up a timeout."""

import json
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from egressgate import EgressError
from egressgate.netpolicy.sandbox.workspace.sharing import Sharing
from tests.lab.waiting import PATIENCE, SLOWDOWN, eventually

# Each caller has an attachment of its own, as each `sandbox exec` has.
CROWD = """
import json, resource
from concurrent.futures import ThreadPoolExecutor
from egressgate import EgressError, RunningSandbox

resource.setrlimit(resource.RLIMIT_NOFILE, (4096, 4096))

def call(_):
    try:
        return RunningSandbox.attach("dev").exec(["sleep", "900"], timeout=6).exit_code
    except EgressError as error:
        return str(error).partition(":")[0]

with ThreadPoolExecutor(300) as pool:
    print(json.dumps(list(pool.map(call, range(300)))))
"""


def test_300_at_once_with_1024_descriptors_each_end_by_their_timeout(place, cleanup):
    place.run("mkdir", "project")
    start = 'ulimit -n 1024; exec "$0" -m egressgate sandbox start --name dev --workspace project:rw'
    assert place.run("sh", "-c", start, sys.executable).stdout == "dev\n"
    cleanup.callback(place.egressgate, "sandbox", "stop", "dev")
    crowd = place.run(sys.executable, "-c", CROWD)
    assert set(json.loads(crowd.stdout or "[]")) == {124, "The command was not started"}, crowd.stderr
    assert "sleep" not in place.ok("sandbox", "exec", "dev", "--", "sh", "-c", "cat /proc/[0-9]*/comm")


def test_commands_past_the_sandboxs_room_wait_their_turn(place):
    with place.sandbox(pids=64).start() as box:
        first = [box.spawn(["sleep", "900"]) for _ in range(8)]
        with pytest.raises(EgressError, match="not started: the sandbox was busy"):
            box.exec(["true"], timeout=0.2)
        first[0].kill()  # Nobody waits for it, and its turn is free all the same.
        with ThreadPoolExecutor(6) as pool:
            assert [result.exit_code for result in pool.map(box.exec, [["true"]] * 6)] == [0] * 6


def test_commands_share_passes_and_a_slow_one_breaks_neither_a_timeout_nor_a_stop(place, traces, monkeypatch):
    passes, may_pass, step = [], threading.Event(), Sharing.step
    monkeypatch.setattr(Sharing, "step", lambda self: (passes.append(1), may_pass.wait(PATIENCE), step(self)))
    monkeypatch.setattr("egressgate.netpolicy.sandbox.running._TIME_FOR_A_PASS", 0.5)
    Path("project").mkdir()
    with place.sandbox(workspace="project", workspace_mode="rw").start() as box, ThreadPoolExecutor(20) as pool:
        for asked in [pool.submit(box.exec, ["true"], timeout=0.1) for _ in range(20)]:
            assert "not started: your changes" in str(asked.exception())
        may_pass.set()
        box.changes()
        assert len(passes) <= 3

        box.exec(traces.background)
        command = box.spawn(["sh", "-c", ": >made; sleep 900"], timeout=3 * SLOWDOWN)
        may_pass.clear()
        result = command.wait()
        assert (result.timed_out, "still on their way" in result.warning) == (True, True)
        box.stop()
        assert ("process" in traces(), Path("project/made").exists()) == (False, True)
        may_pass.set()
    eventually(lambda: not traces())
