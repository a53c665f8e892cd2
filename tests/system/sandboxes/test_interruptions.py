"""An interrupted copy leaves nothing, no command acts on input that was cut short, and full folders can be emptied."""

import signal
import subprocess
from pathlib import Path

import pytest

from tests.lab.waiting import eventually

# This is a tar that sends a part of its archive, and then stalls.
STALLING_TAR = """#!/bin/sh
/bin/tar "$@" | python3 -c "import sys; sys.stdout.buffer.write(sys.stdin.buffer.read(2**19))"
sleep 900
"""
FILL = """
for folder in /tmp /var/tmp "$HOME" /dev/shm; do cat /dev/zero >"$folder/full"; done
"""


def test_an_interrupted_copy_leaves_nothing_on_either_side(place, cleanup):
    place.ok("sandbox", "start", "--name", "dev")
    cleanup.callback(place.egressgate, "sandbox", "stop", "dev")

    def inside(script, **options):
        return place.ok("sandbox", "exec", "dev", "--", "sh", "-ec", script, **options)

    def copy(source, target):
        command = place.command("sandbox", "cp", source, target)
        return cleanup.enter_context(subprocess.Popen(command, env=place.environment))

    place.run("sh", "-c", "mkdir out; mkfifo slow")
    inside("mkdir -p big in .local/bin; echo old >in/file; python3 -c 'print(\"x\" * 2**21)' >big/file")
    inside("cat >.local/bin/tar; chmod +x .local/bin/tar", input=STALLING_TAR)
    for number in (signal.SIGTERM, signal.SIGKILL):
        outwards = copy("dev:big/.", "out")
        eventually(lambda: list(Path("out").glob("*/copy/file")))
        outwards.send_signal(number)
        outwards.wait()
        eventually(lambda: not list(Path("out").iterdir()), 30 if number == signal.SIGKILL else 0.01)

    inwards = copy("slow", "dev:in/file")
    with Path("slow").open("wb", buffering=0) as slow:
        slow.write(bytes(2**20))
        inwards.terminate()
        assert inwards.wait(60) == 143
    assert inside("ls -A in; cat in/file; rm .local/bin/tar") == "file\nold\n"
    place.ok("sandbox", "cp", "dev:big/.", "out")
    place.ok("sandbox", "cp", "out/.", "dev:in")
    assert inside("ls -A in; cat in/file") == f"file\n{'x' * 2**21}\n"


@pytest.mark.parametrize("flags", [[], ["--publish", "0:8000"]], ids=["the main command", "an added command"])
def test_a_command_whose_run_is_killed_never_sees_its_input_end(place, traces, flags):
    place.run("mkdir", "out")
    script = f"{traces.background[2]} echo ready; read -r line; : >/output/went-on"
    command = place.command("run", "--agent", traces.agent, "--output", "out:direct", *flags, "sh", "-c", script)
    with subprocess.Popen(command, env=place.environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as run:
        assert run.stdout.readline() == b"ready\n"
        run.kill()
        traces.vanish()
    assert list(Path("out").iterdir()) == []


def test_there_is_room_to_recover_when_every_folder_in_memory_is_full(place):
    with place.sandbox(memory="128MiB").start() as box:
        filled = box.exec(["sh", "-c", FILL])
        assert (filled.stderr.count("No space left"), filled.out_of_memory) == (4, False), filled.stderr
        assert box.exec(["sh", "-c", "rm /tmp/full /var/tmp/full ~/full /dev/shm/full"]).exit_code == 0


def test_a_copy_that_goes_in_whole_leaves_no_draft_either(place):
    place.run("sh", "-c", "mkdir -p project given/locked; echo a >given/locked/file; ln -s locked given/link")
    Path("given/locked").chmod(0o555)
    with place.sandbox(workspace="project", workspace_mode="rw").start() as box:
        for target in (".", "new/."):
            box.copy_in("given", target)
        assert box.exec(["ls", "-A", ".", "new"]).stdout == ".:\nlink\nlocked\nnew\n\nnew:\nlink\nlocked\n"
    assert sorted(each.path for each in box.changes().entries()) == [
        "link",
        "locked/file",
        "new/link",
        "new/locked/file",
    ]
