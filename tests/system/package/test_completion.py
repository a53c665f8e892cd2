"""Completion, as someone meets it: installed into a real bash, and asked for with the Tab key."""

import os
import pty
import select
import subprocess
from contextlib import closing

import pytest

from tests.lab.needs import need_programs
from tests.lab.process import BIN, clean_environment
from tests.lab.waiting import PATIENCE


class Bash:
    def __init__(self, home):
        self._terminal, its_end = pty.openpty()
        environment = clean_environment(HOME=home, PATH=f"{BIN}:{os.environ['PATH']}", TERM="dumb", INPUTRC=os.devnull)
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), its_end)
        self._process = subprocess.Popen(["bash", "-i"], cwd=home, env=environment, start_new_session=True, **streams)
        os.close(its_end)

    def type(self, keys):
        """The line that the keys leave at the prompt. Ctrl-A and Ctrl-E wrap it in an `echo`, so it is not run."""
        os.write(self._terminal, f"{keys}\x01echo BEGIN''NING \x05 EN''D\n".encode())
        seen = b""
        while b" END" not in seen:
            assert select.select([self._terminal], [], [], PATIENCE)[0], seen
            seen += os.read(self._terminal, 4096)
        return seen.decode().partition("BEGINNING ")[2].partition(" END")[0]

    def close(self):
        self._process.kill()
        self._process.wait()
        os.close(self._terminal)


@pytest.fixture(scope="module")
def bash(tmp_path_factory):
    need_programs("bash")
    home = tmp_path_factory.mktemp("home")
    (home / "team-policy.yaml").touch()
    # The second command keeps bash from replacing itself with the first, which looks for the shell among its parents.
    install = ["bash", "-c", f"'{BIN}/egressgate' --install-completion && true"]
    subprocess.run(install, env=clean_environment(HOME=home), check=True)
    with closing(Bash(home)) as shell:
        yield shell


@pytest.mark.parametrize(
    ("typed", "completed"),
    [
        ("exp", "explain"),
        ("audit ver", "audit verify"),
        ("serve --state", "serve --state-dir"),
        ("import --format smo", "import --format smokescreen"),
        ("check --policy team", "check --policy team-policy.yaml"),
    ],
)
def test_tab_completes(bash, typed, completed):
    assert bash.type(f"egressgate {typed}\t") == f"egressgate {completed}"
