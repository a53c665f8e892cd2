"""Commands in a sandbox that lasts."""

import asyncio
import errno
import io
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from egressgate import EgressError, OutputLost
from tests.lab.needs import need_programs
from tests.lab.waiting import SLOWDOWN, eventually


def sh(box, script, **options):
    return box.exec(["sh", "-c", script], **options)


def sleepers(box, seconds):
    """Count the processes that run `sleep` for just this long."""
    return sh(box, "cat /proc/[0-9]*/cmdline").stdout.count(f"sleep\0{seconds}\0")


def test_a_command_has_input_a_folder_and_variables(box):
    script = 'cat; pwd; echo "$GIVEN, $MORE"; echo oops >&2; exit 3'
    result = sh(box, script, stdin="héllo\r\n", cwd="/tmp", env={"MORE": "a=b c"})
    assert (result.exit_code, result.stdout, result.stderr) == (3, "héllo\r\n/tmp\nat the start, a=b c\n", "oops\n")
    assert (result.timed_out, result.out_of_memory, result.refused, result.warning) == (False, False, [], None)
    assert sh(box, 'mkdir made; echo "$PWD $MORE"').stdout == "/home/sandbox \n"
    assert sh(box, "pwd", cwd="made").stdout == "/home/sandbox/made\n"
    assert "odd.name-1=x" in box.exec(["env"], env={"odd.name-1": "x"}).stdout.splitlines()


def test_a_command_that_cannot_run_ends_as_in_a_shell(box):
    box.write_file("plain.txt", "")
    results = [box.exec(["no-such-program"]), box.exec(["./plain.txt"]), box.exec(["id"], cwd="nowhere")]
    assert [result.exit_code for result in results] == [127, 126, 126]
    assert all(name in result.stderr for name, result in zip(["no-such", "plain.txt", "nowhere"], results, strict=True))
    assert sh(box, "kill -TERM $$").exit_code == 143
    for bad in ({"command": "ls -l"}, {"command": ["a\0"]}, {"env": {"A=B": ""}}, {"timeout": 0}, {"timeout": "soon"}):
        with pytest.raises(EgressError):
            box.exec(**{"command": ["id"]} | bad)


def test_much_input_and_output_pass_whole(box):
    data, back = os.urandom(20 * 2**20), io.BytesIO()
    assert box.exec(["cat"], stdin=data, stdout=back).exit_code == 0
    assert back.getvalue() == data
    assert sh(box, "echo unread", stdin=data).stdout == "unread\n"


def test_input_that_fails_half_way_is_not_taken_for_the_whole(box):
    def source():
        yield b"half"
        raise OSError(errno.EIO, "The disk failed")

    with pytest.raises(EgressError, match="The disk failed"):
        sh(box, "cat >/tmp/draft && mv /tmp/draft /tmp/whole", stdin=source())
    assert sh(box, "test -e /tmp/whole").exit_code == 1


def test_output_streams_while_the_command_runs(box):
    seen = threading.Event()

    class Watched(io.BytesIO):
        def write(self, data):
            seen.set()
            return super().write(data)

    def answer():
        yield b"seen\n" if seen.wait(30) else b"not seen\n"

    sh(box, "echo first; cat", stdin=answer(), stdout=(file := Watched()))
    assert file.getvalue() == b"first\nseen\n"


def test_a_timeout_ends_the_commands_children_and_nothing_else(box):
    sh(box, "sleep 901 >/dev/null 2>&1 &")
    escape = (
        "import os; os.fork() and os._exit(0); os.setsid(); os.execvpe('sleep', ['sleep', '902'], {'PATH': '/bin'})"
    )
    result = sh(
        box, f"trap '' TERM; python3 -c \"{escape}\"; sleep 902 & echo started; sleep 902", timeout=2 * SLOWDOWN
    )
    assert (result.exit_code, result.timed_out, result.stdout) == (124, True, "started\n")
    assert (sleepers(box, 901), sleepers(box, 902)) == (1, 0)


def test_a_timeout_ends_a_command_that_has_used_up_the_processes(place):
    bomb = "import os, time\nwhile True:\n try: os.fork()\n except OSError: time.sleep(0.05)"
    with place.sandbox(pids=40).start() as box:
        assert box.exec(["python3", "-c", bomb], timeout=1.5).timed_out
        assert eventually(lambda: sh(box, "echo alive").stdout) == "alive\n"


def test_a_timeout_holds_when_the_command_stops_whatever_would_kill_it(place):
    with place.sandbox().start() as box:
        assert sh(box, "kill -STOP -1; sleep 900", timeout=1).timed_out


def test_a_signal_reaches_the_whole_process_group(box):
    script = "trap 'echo heard; exit 7' TERM; sh -c 'echo ready; exec sleep 903'"
    command = box.spawn(["sh", "-c", script], stdout=(file := io.BytesIO()))
    eventually(file.getvalue)
    command.signal(signal.SIGTERM)
    assert (command.wait().exit_code, file.getvalue()) == (7, b"ready\nheard\n")


def test_lost_output_ends_the_command_and_not_the_sandbox(box):
    with pytest.raises(OutputLost, match="binary file"):
        sh(box, "echo; sleep 904", stdout=io.StringIO())
    assert sleepers(box, 904) == 0


def test_commands_at_once_each_get_their_own_refusals(box, place):
    def fetch(name):
        wait = "while [ ! -e one ] || [ ! -e two ] || [ ! -e six ]; do sleep 0.05; done"
        return sh(box, f"curl -s {place.origin}/index.html; curl -s https://{name}.test; touch {name}; {wait}")

    with ThreadPoolExecutor() as pool:
        results = list(pool.map(fetch, names := ["one", "two", "six"]))
    assert [result.stdout for result in results] == ["from the origin"] * 3
    assert [[each.target for each in result.refused] for result in results] == [[f"{n}.test:443"] for n in names]
    no_login = sh(box, 'curl -s -x "http://${HTTPS_PROXY#*@}" https://plain.test')
    assert [each.host for each in no_login.refused] == ["plain.test"]
    assert box.exec(["id"]).refused == []
    assert {each.host for each in box.refusals()} == {"one.test", "two.test", "six.test", "plain.test"}


def test_running_out_of_memory_is_reported_and_the_sandbox_goes_on(place):
    with place.sandbox(memory="64MiB").start() as box:
        hog = box.exec(["python3", "-c", "b'x' * 2**28"])
        assert (hog.exit_code, hog.out_of_memory) == (137, True)
        after = box.exec(["id"])
        assert (after.exit_code, after.out_of_memory) == (0, False)


def test_a_program_that_is_built_in_the_temporary_folder_runs(box):
    assert sh(box, 'cp /bin/sh "$TMPDIR/built" && "$TMPDIR/built" -c "echo ran"').stdout == "ran\n"


def test_go_run_works(place):
    need_programs("go")
    root = os.path.realpath(place.run("go", "env", "GOROOT").stdout.strip())
    shared = root.replace("/usr/lib/", "/usr/share/")  # Debian keeps half of it there, behind links.
    mounts = [f"{folder}:{folder}" for folder in {root, shared}] if place.backend == "docker" else []
    script = f"cat >main.go; {root}/bin/go run main.go"
    source = 'package main\nfunc main() { println("built") }'
    result = place.sandbox(mounts=mounts, env={"CGO_ENABLED": "0"}).run(["sh", "-c", script], stdin=source)
    assert (result.exit_code, result.stderr) == (0, "built\n")


def test_the_same_awaited(place):
    async def main():
        async with place.sandbox().start_async() as box:
            await box.write_file("job.sh", "read line; echo $line")
            gate = "touch at$0; while [ ! -e at7 ]; do sleep 0.05; done; sh job.sh"
            results = await asyncio.gather(*(box.exec(["sh", "-c", gate, n], stdin=n) for n in "01234567"))
            assert "".join(result.stdout for result in results).split() == list("01234567")
            assert await box.read_file("job.sh") == b"read line; echo $line"

            waiting = asyncio.create_task(box.exec(["sh", "-c", "echo; sleep 905"], stdout=(file := io.BytesIO())))
            await asyncio.to_thread(eventually, file.getvalue)
            waiting.cancel()
            with pytest.raises(asyncio.CancelledError):
                await waiting
            gone = "while case $(cat /proc/[0-9]*/cmdline) in *sleep90[5]*) ;; *) false; esac; do sleep 0.05; done"
            assert not (await box.exec(["sh", "-c", gone], timeout=30)).timed_out
        assert not box.running
        with pytest.raises(EgressError, match="was stopped"):
            await box.exec(["id"])

    asyncio.run(main())


def test_sandboxes_at_once_each_get_their_own_identity_and_refusals(place):
    hosts = [f"host-{number}.test" for number in range(4)]
    all_started = threading.Barrier(len(hosts), timeout=120 * SLOWDOWN)

    def work(host):
        with place.entered(), place.sandbox().start() as box:
            all_started.wait()
            box.exec(["curl", "-s", f"https://{host}/"])
            all_started.wait()
            return box.agent, [refusal.host for refusal in box.refusals()]

    with ThreadPoolExecutor(len(hosts)) as pool:
        found = dict(pool.map(work, hosts))
    assert found == {place.record(host=host)["agent"]: [host] for host in hosts}


def test_pip_builds_a_source_package_whose_build_runs_its_own_script(box):
    backend = """
import subprocess, zipfile
def build_wheel(folder, *_, **__):
    with zipfile.ZipFile(f"{folder}/built-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("built.py", subprocess.check_output(["./configure"]))
        wheel.writestr("built-1.dist-info/METADATA", "Metadata-Version: 2.1\\nName: built\\nVersion: 1\\n")
        wheel.writestr("built-1.dist-info/WHEEL", "Wheel-Version: 1.0\\nRoot-Is-Purelib: true\\nTag: py3-none-any\\n")
        wheel.writestr("built-1.dist-info/RECORD", "")
    return "built-1-py3-none-any.whl"
"""
    box.write_file("built-1/backend.py", backend)
    box.write_file("built-1/configure", "#!/bin/sh\necho 'print(6 * 7)'\n")
    box.write_file(
        "built-1/pyproject.toml", 'build-system = {requires=[], build-backend="backend", backend-path=["."]}'
    )
    script = """
        chmod +x built-1/configure && tar -cf built-1.tar built-1 &&
        python3 -m pip install -q --no-index --target site built-1.tar && python3 site/built.py
    """
    result = sh(box, script)
    assert result.stdout == "42\n", result.stderr
