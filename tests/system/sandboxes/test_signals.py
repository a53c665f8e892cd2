"""A command that may be running gets the signal that `run` got, and a short grace. One that is not never starts."""

import select
import signal
import socket
import subprocess
import sys
import threading
from contextlib import contextmanager, suppress
from pathlib import Path
from socketserver import ThreadingUnixStreamServer

import pytest

from tests.lab.unprivileged import as_user
from tests.lab.waiting import PATIENCE, SLOWDOWN, eventually
from tests.system.sandboxes.conftest import BACKENDS

TIDY = "trap 'sleep 0.3; echo tidied; exit 3' TERM"

# This is the command line on a busy machine: it takes charge of a command that has started only after a signal.
LATE = """
import os, signal
from egressgate.cli import main
from egressgate.netpolicy.sandbox.command import RunningCommand

arrived, wake = os.pipe()
os.set_blocking(wake, False)
signal.set_wakeup_fd(wake)
take_charge = RunningCommand.__init__
RunningCommand.__init__ = lambda *arguments: os.read(arrived, 1) and take_charge(*arguments)
main()
"""

only_on_docker = pytest.mark.parametrize("ground", BACKENDS[:1], indirect=True)


@contextmanager
def started(place, command, **environment):
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, env=place.environment | environment, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def ending(process):
    return process.communicate(timeout=60 * SLOWDOWN)[0], process.returncode


class SlowEngine(ThreadingUnixStreamServer):
    """A relay to the real engine, which carries out one kind of request but whose answer to it never arrives."""

    daemon_threads = True

    def __init__(self, place, request):
        super().__init__(str(path := place.home / "slow.sock"), None)
        path.chmod(0o666)
        self.url, self.requests, self.is_answered = f"unix://{path}", b"", threading.Event()
        self._engine, self._request = place.environment["DOCKER_HOST"].removeprefix("unix://"), request
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def finish_request(self, client, _):
        with suppress(OSError), socket.socket(socket.AF_UNIX) as engine:
            engine.connect(self._engine)
            other, is_held = {client: engine, engine: client}, False
            while (ready := select.select(list(other), [], [], 60)[0]) and (data := ready[0].recv(2**16)):
                if ready[0] is client:
                    self.requests += data
                    is_held |= self._request in data
                elif is_held:
                    self.is_answered.set()
                    continue
                other[ready[0]].sendall(data)

    def server_close(self):
        self.shutdown()
        super().server_close()
        Path(self.server_address).unlink()


@pytest.mark.parametrize(
    ("number", "script", "ended"),
    [(signal.SIGTERM, TIDY, (b"tidied\n", 3)), (signal.SIGINT, "trap '' INT", (b"", 130))],
    ids=["it tidies up", "it ignores the signal"],
)
def test_run_passes_a_signal_on_and_gives_a_short_grace(place, traces, number, script, ended):
    command = place.command("run", "--agent", traces.agent, "--", "sh", "-c", f"{script}; sleep {traces.mark}")
    with started(place, command) as run:
        traces.appear()
        run.send_signal(number)
        assert ending(run) == ended
    assert traces() == set()


@pytest.mark.parametrize(("number", "ended"), [(signal.SIGTERM, (b"tidied\n", 3)), (signal.SIGKILL, (b"", -9))])
def test_exec_that_the_daemon_serves_follows_its_caller(place, traces, cleanup, number, ended):
    place.ok("sandbox", "start", "--name", "dev", "--agent", traces.agent)
    cleanup.callback(place.egressgate, "sandbox", "stop", "dev")
    served = place.egressgate("sandbox", "exec", "dev", "--", "cat", input="in", PYTHONPROFILEIMPORTTIME="1")
    assert (served.stdout, "delegation" in served.stderr, "typer" in served.stderr) == ("in", True, False)
    command = place.command("sandbox", "exec", "dev", "--", "sh", "-c", f"{TIDY}; sleep {traces.mark}")
    with started(place, command) as caller:
        traces.appear()
        caller.send_signal(number)
        assert ending(caller) == ended
    eventually(lambda: "process" not in traces())


@pytest.mark.parametrize("way", ["run", "run --publish 8000", "sandbox exec dev"])
def test_a_signal_is_kept_for_a_command_that_has_only_just_started(place, traces, cleanup, way):
    words = way.split()
    if words[0] == "run":
        words += ["--agent", traces.agent]
    else:
        place.ok("sandbox", "start", "--name", "dev", "--agent", traces.agent)
        cleanup.callback(place.egressgate, "sandbox", "stop", "dev")
    command = as_user(sys.executable, "-c", LATE, *words, "--", "sh", "-c", f"{TIDY}; sleep {traces.mark}")
    with started(place, command) as run:
        traces.appear()
        run.terminate()
        assert ending(run) == (b"tidied\n", 3)


@only_on_docker
def test_a_signal_before_the_start_means_that_the_command_never_starts(place, traces):
    command = place.command("run", "--agent", traces.agent, "--", "sleep", traces.mark)
    with (
        SlowEngine(place, b"name=egressgate-sandbox-") as engine,
        started(place, command, DOCKER_HOST=engine.url) as run,
    ):
        assert engine.is_answered.wait(PATIENCE)
        run.terminate()
        assert ending(run) == (b"", 143)
    assert (b"/start " in engine.requests.partition(b"name=egressgate-sandbox-")[2], traces()) == (False, set())


@only_on_docker
def test_a_signal_ends_run_although_the_engine_never_says_that_the_command_started(place, traces):
    if not place.has_stack:
        pytest.skip("with no stack, the command starts only after that answer")
    command = place.command("run", "--agent", traces.agent, "--", "sleep", traces.mark)
    with SlowEngine(place, b"/start ") as engine, started(place, command, DOCKER_HOST=engine.url) as run:
        traces.appear()
        run.terminate()
        assert ending(run) == (b"", 143)
    assert traces() == set()
