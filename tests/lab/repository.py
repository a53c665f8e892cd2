"""A user's repository, and sandboxes on it that a test plays by running real git in the private copy."""

import os
import secrets
import subprocess
from contextlib import contextmanager

import pytest

from egressgate import Changes
from egressgate.netpolicy.docker.users import User
from egressgate.netpolicy.sandbox.workspace.mounts import Guest, SharedFolder, ShareMode
from egressgate.netpolicy.sandbox.workspace.screen import Protection
from egressgate.netpolicy.sandbox.workspace.sharing import shared
from tests.lab.needs import need_programs

SETTINGS = """
[user]
name = Ada
email = ada@people.example
[init]
defaultBranch = main
[protocol "file"]
allow = always
[safe]
directory = *
"""
FUNCTIONS = """
put() { mkdir -p "$(dirname "$1")"; echo "${2:-$1}" > "$1"; }
save() { put "$@"; git add -f "$1"; git commit -qm "${2:-$1}"; }
log() { subjects=$(git log --format=%s "$@" --); echo $subjects; }
"""
"""`put FILE [TEXT]` writes a file, `save` commits it too, and `log` gives the subjects on one line."""


def shell(folder, script):
    done = subprocess.run(["sh", "-ec", FUNCTIONS + script], cwd=folder, capture_output=True, errors="replace")
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.rstrip()


class Played:
    """A running sandbox. To call it is to `exec` a script."""

    def __init__(self, given, copy):
        self.given, self.copy, self.step = given, copy, given.step

    def __call__(self, script):
        self.step()
        said = shell(self.copy, script)
        self.step()
        return said


class Project:
    """The user's folder. To call it is to run a script there."""

    def __init__(self, folder):
        self.folder = folder

    def __call__(self, script):
        return shell(self.folder, script)

    def __truediv__(self, path):
        return self.folder / path

    def beside(self, name):
        (self.folder.parent / name).mkdir(exist_ok=True)
        return Project(self.folder.parent / name)

    @contextmanager
    def sandbox(self, mode="rw", name="job", hidden=()):
        """Yield a sandbox whose own path for the folder is a link to the copy, so that worktrees lead there."""
        seen_at = self.folder.parent / f"seen-{secrets.token_hex(6)}"
        guest = Guest(id=f"sandbox-{secrets.token_hex(6)}", name=name, user=User(os.getuid(), os.getgid()))
        with shared([SharedFolder(self.folder, str(seen_at), ShareMode(mode), hidden)], guest, Protection) as given:
            copy = given.mounts[0].source
            seen_at.symlink_to(copy)
            given.copies[0].origin.seen_at.append(str(copy))
            yield Played(given, copy)
        assert not [each for each in given.warnings if "in step" in each or "only in" in each]

    def run(self, script, mode="rw", **options):
        """Run a script in a sandbox of its own. Nothing is looked at until it has ended, as with a quick command."""
        with self.sandbox(mode, **options) as box, box.given.copies[0]._lock:
            return shell(box.copy, script)

    def changes(self, name=None):
        return Changes.find(name, self.folder)

    def waiting(self, name=None):
        """Return why each thing waits, by its ref or its path."""
        entries = [
            each for changes in Changes.list(self.folder) if name in (None, changes.name) for each in changes.entries()
        ]
        named = {"ref": lambda each: each.ref.split("/", 2)[2], "head": lambda each: "HEAD"}
        return {
            named.get(each.kind, lambda each: each.path)(each): each.why for each in entries if each.state == "waiting"
        }

    def state(self):
        """Return all that `undo` must put back."""
        return self("git fsck --no-dangling; git status -sb; git for-each-ref refs/heads refs/tags; git worktree list")


@pytest.fixture
def empty(tmp_path, monkeypatch):
    need_programs("git")
    (tmp_path / "gitconfig").write_text(SETTINGS)
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(tmp_path / "gitconfig"))
    monkeypatch.setenv("GIT_CONFIG_NOSYSTEM", "1")
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.chdir(tmp_path)
    return Project(tmp_path / "project").beside("project")


@pytest.fixture
def user(empty):
    empty("git init -q; save first")
    return empty
