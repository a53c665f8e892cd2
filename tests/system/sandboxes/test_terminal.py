"""`run -t` and `sandbox exec -t`, through a real pty."""

import fcntl
import os
import re
import select
import shutil
import signal
import subprocess
import termios
import time

import pytest

from tests.lab.waiting import SLOWDOWN

SHELL = ["-e", "PS1=ready> ", "--", "bash", "--norc", "--noprofile"]


class Terminal:
    def __init__(self, place, *words):
        self.master, self.slave = os.openpty()
        termios.tcsetwinsize(self.master, (31, 99))
        self.modes, self.screen = termios.tcgetattr(self.slave), ""
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), self.slave)
        self.process = subprocess.Popen(
            place.command(*words),
            env=place.environment | {"TERM": "vt220"},
            start_new_session=True,
            preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
            **streams,
        )

    def expect(self, pattern):
        deadline = time.monotonic() + 60 * SLOWDOWN
        while not (found := re.search(pattern, self.screen)):
            assert select.select([self.master], [], [], max(0, deadline - time.monotonic()))[0], (pattern, self.screen)
            self.screen += os.read(self.master, 4096).decode(errors="replace")
        self.screen = self.screen[found.end() :]

    def type(self, keys, *expected):
        os.write(self.master, keys.encode())
        for pattern in expected:
            self.expect(pattern)

    def ended(self):
        status = self.process.wait(60 * SLOWDOWN)
        assert termios.tcgetattr(self.slave) == self.modes
        return status

    def close(self):
        self.process.kill()
        self.process.wait()
        os.close(self.master)
        os.close(self.slave)


@pytest.fixture
def terminal(place, cleanup):
    def open_(*words):
        cleanup.callback((opened := Terminal(place, *words)).close)
        return opened

    return open_


@pytest.mark.parametrize("how", ["run", "exec"])
def test_a_shell_has_a_size_ctrl_c_and_job_control(place, terminal, cleanup, how):
    words = ["run"]
    if how == "exec":
        words = ["sandbox", "exec", name := place.ok("sandbox", "start").strip()]
        cleanup.callback(place.ok, "sandbox", "stop", name)
    shell = terminal(*words, "-t", *SHELL)
    shell.expect("ready> ")
    shell.type("echo $TERM $LINES $COLUMNS\r", "vt220 31 99\r\n", "ready> ")
    shell.type("\x10", r"\$COLUMNS")  # Ctrl-P, which Docker would hold back.
    shell.type("\x15")

    watch = "import os, time\nprint('watch' + 'ing')\nwhile os.get_terminal_size() != (120, 40): time.sleep(0.02)"
    shell.type(f'python3 -c "{watch}"; echo re$((1))sized\r', "watching")
    termios.tcsetwinsize(shell.master, (40, 120))
    shell.expect("re1sized")

    shell.type("sh -c 'echo in$((1))front; exec sleep 900'\r", "in1front")
    shell.type("\x1a", "Stopped", "ready> ")
    shell.type("kill %1; sh -c 'echo in$((2))front; exec sleep 900'\r", "in2front")
    shell.type("\x03", "ready> ")
    shell.type("echo status $?\r", "status 130")
    shell.type("exit 7\r")
    assert shell.ended() == 7


def test_the_terminal_is_restored_when_the_command_is_killed(terminal):
    limit = f"{2 * SLOWDOWN}s"
    timed = terminal("run", "-t", "--timeout", limit, "--", "sleep", "900")
    timed.expect(rf"\x1b\[\?25h.*killed after {limit}\. See --timeout\.\r\n")
    assert timed.ended() == 124

    ended = terminal("run", "-t", "--", "sh", "-c", "read line; echo got $line; sleep 900")
    while termios.tcgetattr(ended.slave) == ended.modes:
        assert ended.process.poll() is None
        time.sleep(0.02)
    ended.type("it\r", "got it")
    ended.process.send_signal(signal.SIGTERM)
    assert ended.ended() == 143


def test_a_person_commits_in_the_repository_that_holds_the_policy(place, terminal, cleanup):
    folder, before = place.policy.parent, place.policy.read_text()
    cleanup.callback(shutil.rmtree, folder / ".git")
    place.run("sh", "-ec", "git init -q; git config user.name Ada; git config user.email a@people.example", cwd=folder)
    shell = terminal("run", "-t", "--workspace", f"{folder}:rw", *SHELL)
    shell.expect("ready> ")
    shell.type("echo >> egress.yaml; echo > .git/hooks/pre-commit; echo $((6 * 7))\r", "42", "ready> ")
    shell.type(f'git commit -q --allow-empty -m "$(curl -s {place.origin}/index.html)"; exit\r')
    shell.expect("held back: egress.yaml")
    assert (shell.ended(), (folder / ".git/hooks/pre-commit").exists()) == (0, False)
    assert place.run("git", "log", "--format=%an: %s", cwd=folder).stdout == "Ada: from the origin\n"
    assert place.policy.read_text() == before


def test_a_terminal_with_piped_input_sees_its_end(place):
    said = place.ok("run", "-t", "--", "sh", "-c", "[ -t 0 ] && cat >/dev/null && echo ended", input="line\n")
    assert said.endswith("ended\n")
