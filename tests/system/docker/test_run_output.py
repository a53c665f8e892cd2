"""`run` ends, and says so, whatever becomes of its output. These need an engine but no stack."""

import io
import os
import subprocess

import pytest

from egressgate import EgressError, Sandbox
from tests.lab.image import BASE
from tests.lab.process import BIN
from tests.lab.waiting import eventually
from tests.system.docker.test_run import sandboxes

FLOOD = "import sys\nwhile True: getattr(sys, sys.argv[1]).write('x' * 2**16)"
FILL = """
import os, select, sys
blocks = 0
while select.select([], [1], [], 1)[1]:
    blocks += os.write(1, bytes(4096)) // 4096
sys.exit(blocks % 256)
"""


def run(project, redirection, *words, **streams):
    """The default timeout is long, so a test that does not end by itself fails."""
    command = project.command(BIN / "egressgate", "run", "--network", "none", *words)
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | streams
    shell = ["bash", "-o", "pipefail", "-c", f'"$@" {redirection}', "-"]
    result = subprocess.run([*shell, *command], cwd=project.folder, env=project.environment, timeout=90, **streams)
    assert sandboxes(project.engine) == []
    return result


@pytest.fixture
def stalled():
    """A pipe that is full, and that nobody reads."""
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    os.write(writer, bytes(2**20))
    os.set_blocking(writer, True)
    yield writer
    os.close(reader)
    os.close(writer)


@pytest.mark.parametrize(
    ("redirection", "script", "said"),
    [
        (">/dev/full", "echo little", b"standard output could not be written (No space left on device).\n"),
        (">/dev/full", 'python -c "$0" stdout', b"(No space left on device).\n"),
        ("<&- >&-", "cat; echo little; sleep 1000", b"standard output could not be written (Bad file descriptor).\n"),
        ("2>/dev/full", 'python -c "$0" stderr', b""),
        ("2>&-", "echo little >&2", b""),
        ("| head -c 1 >/dev/null", 'python -c "$0" stdout', b""),
    ],
)
def test_a_stream_that_cannot_be_written_stops_the_command(project, redirection, script, said):
    result = run(project, redirection, "--", "sh", "-c", script, FLOOD)
    assert (result.returncode, result.stdout) == (125, b"")
    assert result.stderr.endswith(said) if said else not result.stderr, result.stderr


def test_closed_streams_that_are_not_used_lose_nothing(project):
    assert run(project, "<&- >&- 2>&-", "--", "sh", "-c", "cat; exit 3").returncode == 3


@pytest.mark.parametrize("stream", ["stdout", "stderr"])
def test_a_reader_that_stalls_does_not_outlast_the_timeout(project, stalled, stream):
    script = 'echo; echo >&2; python -c "$0" "$1"'
    result = run(project, "", "--timeout", "3s", "--", "sh", "-c", script, FLOOD, stream, **{stream: stalled})
    assert result.returncode == 125
    assert stream == "stderr" or b"had not taken it all by the timeout" in result.stderr, result.stderr


def test_its_own_last_words_cannot_hold_it_up(project, stalled):
    assert run(project, "", "--timeout", "1s", "--", "sleep", "1000", stderr=stalled).returncode == 125
    assert run(project, "2>/dev/full", "--timeout", "soon", "--", "id").returncode == 125


def test_a_text_file_is_an_error_that_names_the_fix(engine):
    with pytest.raises(EgressError, match="binary file"):
        Sandbox(BASE, network="none").run(["python", "-c", FLOOD, "stdout"], stdout=io.StringIO())
    assert sandboxes(engine) == []


def test_a_reader_that_pauses_until_the_container_is_gone_gets_everything(engine):
    """The command ends with every buffer on the way full, and Docker soon drops what it still holds."""

    class Paused(io.BytesIO):
        def write(self, data):
            if not self.tell():
                eventually(lambda: not sandboxes(engine), 60)
            return super().write(data)

    result = Sandbox(BASE, network="none").run(["python", "-c", FILL], stdout=(file := Paused()))
    assert file.tell() > 2**20
    assert file.tell() % (256 * 4096) == result.exit_code * 4096
