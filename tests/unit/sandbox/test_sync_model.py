"""The user and two sandboxes change one repository in any order, among kills and full disks, and nothing is lost.

For a longer search, set MODEL_RUNS, and give pytest `--hypothesis-seed`.
"""

import itertools
import os
import shutil
import subprocess
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from pathlib import Path, PurePath

import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from egressgate import Changes
from egressgate.netpolicy.sandbox.workspace.sync import Sync
from egressgate.proxy.common.errors import SetupError
from tests.lab import needs, troubles
from tests.lab.sharing import inside, sharing
from tests.lab.troubles import Killed, Worker, contents

pytestmark = pytest.mark.slow

HELD = (".vscode", ".mcp.json", "egress.yaml")
PATHS = ("a", "b", "d", "d/a", "d/e", "d/e/a", "g", "g/a", ".vscode/tasks.json", "d/.mcp.json", "egress.yaml")
END = b" is whole\n"

GIT_SCRIPTS = (
    "git add -A && git commit -qm work",
    "git add -A && git commit -qm more",
    "git add -A && git commit -q --amend -m again",
    "git add -A",
    "git switch -q main",
    "git switch -q other",
    "git switch -qc new",
    "git reset -q --hard HEAD~",
)


def evenly(choose):
    """Hypothesis prefers the simplest values and repeats them, and here those would seldom meet."""
    return st.randoms(use_true_random=True).map(choose)


def an_edit(chance):
    verb = chance.choice(["write", "write", "write", "save", "delete", "make_folder", "rename", "link", "chmod"])
    more = {
        "rename": [chance.choice(PATHS)],
        "link": [chance.choice(["a", "d", "../outside", "OUTSIDE", ".vscode"])],
        "chmod": [chance.choice([0o644, 0o755, 0o600, 0o4755])],
    }
    return verb, chance.choice(PATHS), *more.get(verb, ())


def a_trouble(chance):
    kill = {
        "kill_at": (chance.choice(["trade.py", "trade.py", "entry.py", "record.py"]), int(2 ** chance.uniform(0, 7)))
    }
    full = {"full": (chance.choice([0, -1]), chance.choice([0, 4096, 12288, 32768]))}
    return chance.choice([{}, {}, {}, kill, full])


numbers, git_scripts = evenly(lambda chance: chance.randrange(6)), evenly(lambda chance: chance.choice(GIT_SCRIPTS))
edits = evenly(lambda chance: [an_edit(chance) for _ in range(chance.randrange(6))])
trouble = evenly(a_trouble)


def sh(script, folder):
    return subprocess.run(["sh", "-c", script], cwd=folder, capture_output=True, text=True)


def texts(top):
    return {each[0] for each in contents(top).values() if isinstance(each, tuple)}


def are_related(one, other):
    return PurePath(one).is_relative_to(other) or PurePath(other).is_relative_to(one)


def use(folder, name, command, *include):
    for changes in Changes.list(folder):
        if changes.name == name:
            waiting = {each.path for each in changes.entries() if each.state == "waiting" and not each.held}
            getattr(changes, command)(**({"include": [*waiting.intersection(include)]} if include else {}))


class Hands:
    """Edits to a folder. None follows a link, and every text that is written is a new one."""

    serial = itertools.count()

    def __init__(self, top, who, outside):
        self.top, self.who, self.outside = top, who, outside
        self.written = set()

    def do(self, edits):
        for verb, path, *more in edits:
            getattr(self, verb)(self.place(path), *more)

    def place(self, path):
        for folder in reversed(PurePath(path).parents[:-1]):
            self.make_folder(self.top / folder)
        return self.top / path

    def make_folder(self, place):
        if place.is_symlink() or not place.is_dir():
            self.delete(place)
            place.mkdir()

    def write(self, place):
        if place.is_symlink() or place.is_dir():
            self.delete(place)
        text = b"%s %06d%s" % (self.who, next(self.serial), END)
        place.write_bytes(text)
        self.written.add(text)

    def save(self, place):
        self.write(self.top / "draft")
        self.rename(self.top / "draft", place.relative_to(self.top))

    def delete(self, place):
        if place.is_dir() and not place.is_symlink():
            shutil.rmtree(place)
        else:
            place.unlink(missing_ok=True)

    def rename(self, place, other):
        if os.path.lexists(place) and not are_related(place, self.top / other):
            target = self.place(other)
            self.delete(target)
            place.rename(target)

    def link(self, place, target):
        self.delete(place)
        place.symlink_to(self.outside if target == "OUTSIDE" else target)

    def chmod(self, place, mode):
        if place.is_file() and not place.is_symlink():
            place.chmod(mode if self.who == b"sandbox" else mode & 0o777)


@dataclass
class Box:
    name: str
    mode: str
    worker: Worker
    copy: Path
    seen: set
    discarded: set = field(default_factory=set)


class Machine(RuleBasedStateMachine):
    def __init__(self, top, has_two_disks):
        super().__init__()
        self.stack = ExitStack()
        self.disks = [self.stack.enter_context(troubles.small_disk(top / f"disk{n}")) for n in range(1 + has_two_disks)]
        self.folder, self.outside, self.state = (
            self.disks[0] / "project",
            self.disks[0] / "outside",
            self.disks[-1] / "s",
        )
        self.stack.enter_context(pytest.MonkeyPatch.context()).setenv("XDG_STATE_HOME", str(self.state))
        self.boxes, self.names, self.commits = [], [], set()
        self.owed = set()
        """The texts that the user wrote, and has not themselves replaced."""
        self.arrived, self.expected = set(), set()
        """The texts that have been in the folder or in a record, and those that a sandbox had when it ended."""
        for each in (self.folder, self.outside):
            each.mkdir()
            Hands(each, b"first", None).do([("write", path) for path in ("a", "b", "d/a", "d/e/a", *PATHS[-3:-1])])
        script = f"git init -qb main; printf '%s\\n' {' '.join(HELD)} '.egressgate-*' > .git/info/exclude; git add -A; "
        script += "git commit -qm first; git branch other; git rm -q b; git commit -qm second"
        assert not sh(script, self.folder).returncode
        self.owed, self.outside_was = texts(self.folder), contents(self.outside)

    def teardown(self):
        with self.stack:
            for box in list(self.boxes):
                self.end(box, texts(box.copy))
            self.recover()

    # What people and sandboxes do.

    @contextmanager
    def as_the_user(self):
        before, hands = texts(self.folder), Hands(self.folder, b"user", self.outside)
        yield hands
        after = texts(self.folder)
        self.owed = (self.owed - (before - after)) | (hands.written & after)

    @rule(edits=edits)
    def user_edits(self, edits):
        with self.as_the_user() as hands:
            hands.do(edits)

    @rule(script=git_scripts)
    def user_runs_git(self, script):
        before = self.history()
        with self.as_the_user():
            sh(script, self.folder)
        after = self.history()
        self.commits = (self.commits & after) | (after - before)

    @precondition(lambda self: self.boxes)
    @rule(number=numbers, edits=edits)
    def sandbox_edits(self, number, edits):
        Hands(self.box(number).copy, b"sandbox", self.outside).do(edits)

    @precondition(lambda self: self.boxes)
    @rule(number=numbers, script=git_scripts)
    def sandbox_runs_git(self, number, script):
        sh(script, self.box(number).copy)

    @rule(turns=st.lists(st.tuples(numbers, edits, edits, trouble), min_size=2, max_size=4))
    def both_edit_and_sync(self, turns):
        for number, its, yours, trouble in turns:
            if not self.boxes:
                self.start("rw", {})
            self.sandbox_edits(number, its)
            self.user_edits(yours)
            self.sync(number, trouble)

    @precondition(lambda self: self.boxes)
    @rule(number=numbers, edits=edits, script=git_scripts, trouble=trouble)
    def sandbox_works_and_syncs(self, number, edits, script, trouble):
        self.sandbox_edits(number, edits)
        self.sandbox_runs_git(number, script)
        self.sync(number, trouble)

    # What egressgate does.

    @initialize(mode=st.sampled_from(["rw", "rw", "review"]))
    def begin(self, mode):
        self.start(mode, {})

    @precondition(lambda self: len(self.boxes) < 2)
    @rule(mode=st.sampled_from(["rw", "rw", "review"]), trouble=trouble)
    def start(self, mode, trouble):
        worker, name = Worker(), f"box{len(self.names)}"
        copy = self.attempt(worker, trouble, troubles.start, self.folder, mode, name)
        if copy is None:
            worker.kill()
            return
        self.names.append(name)
        self.boxes.append(Box(name, mode, worker, copy, texts(copy)))
        assert contents(copy) == contents(self.folder)

    @precondition(lambda self: self.boxes)
    @rule(number=numbers, trouble=trouble)
    def sync(self, number, trouble):
        box = self.box(number)
        written, before = texts(box.copy), texts(self.folder) & self.owed
        is_alive = self.attempt(box.worker, trouble, troubles.step) is not None
        self.nothing_is_lost()
        if trouble.keys() != {"kill_at"}:  # The user wins, so a version that the sandbox never had is not replaced.
            assert before - texts(self.folder) <= box.seen
        box.seen |= texts(box.copy)
        if not is_alive:
            self.end(box, written)

    @precondition(lambda self: self.boxes)
    @rule(number=numbers, trouble=st.none() | trouble)
    def stop(self, number, trouble):
        box = self.box(number)
        written = texts(box.copy)
        warnings = None if trouble is None else self.attempt(box.worker, trouble, troubles.stop)
        if warnings == []:  # Whatever did not come out must have been reported.
            self.nothing_is_lost()
            assert written <= self.arrived
        self.end(box, written)

    @precondition(lambda self: self.names)
    @rule(
        number=numbers,
        command=st.sampled_from([("apply",), ("apply", *PATHS), ("discard",), ("undo",)]),
        trouble=trouble,
    )
    def changes(self, number, command, trouble):
        name, worker = self.names[-1 - number % len(self.names)], Worker()
        if command == ("discard",):
            self.recover()
            for box in (each for each in self.boxes if each.name == name):
                box.discarded |= self.waiting(box)
        self.attempt(worker, trouble, use, self.folder, name, *command)
        worker.kill()

    @precondition(lambda self: any(box.mode == "rw" for box in self.boxes))
    @rule()
    def settle(self):
        self.recover()
        for number in [*range(len(self.boxes))] * 3:
            self.sync(number, {})
        for box in (each for each in self.boxes if each.mode == "rw"):
            apart, ours, theirs = self.waiting(box) | box.discarded, contents(self.folder), contents(box.copy)
            for path in ours.keys() | theirs.keys():
                mine, its = (side.get(path, "missing") for side in (ours, theirs))
                if isinstance(its, tuple):
                    its = its[0], its[1] & 0o777
                assert mine == its or any(are_related(path, each) for each in apart), (path, mine, its, apart)

    @rule()
    def recover(self):
        """After any `changes` command, all that the user is owed can be found from its output."""
        kept = [each.kept for changes in Changes.list(self.folder) for each in changes.entries() if each.kind == "file"]
        files = [Path(each) for each in kept if each and Path(each).is_file() and not Path(each).is_symlink()]
        assert self.owed <= texts(self.folder) | {each.read_bytes() for each in files}
        self.nothing_is_lost()
        assert self.expected <= self.arrived
        assert not sh("git fsck --strict", self.folder).returncode
        assert self.commits <= self.history()

    def attempt(self, worker, trouble, work, *arguments):
        """Have egressgate do something, and return the result, or None if the trouble stopped it."""
        held = self.held()
        disk, room = trouble.get("full", (None, 0))
        try:
            with (
                nullcontext() if disk is None else troubles.filled(self.disks[disk], room),
                suppress(Killed, *([SetupError] if trouble else [])),
            ):
                return worker.call(work, *arguments, kill_at=trouble.get("kill_at"))
        finally:
            assert self.held() == held
        return None

    def end(self, box, written):
        box.worker.kill()
        self.boxes.remove(box)
        self.expected |= {text for text in written if text.startswith(b"sandbox")}

    # What always holds.

    @invariant()
    def nothing_is_lost(self):
        slots = self.state.glob("egressgate/workspaces/changes/*/slots")
        present = texts(self.folder).union(*map(texts, slots))
        assert self.owed <= present
        self.arrived |= present

    @invariant()
    def the_folder_is_sound(self):
        for path, found in contents(self.folder).items():
            assert not isinstance(found, tuple) or (found[0].endswith(END) and not found[1] & 0o7002), (path, found)
        assert contents(self.outside) == self.outside_was
        assert {each.name for each in self.disks[0].iterdir()} <= {"project", "outside", "s"}

    def box(self, number):
        return self.boxes[number % len(self.boxes)]

    def held(self):
        return {path: found for path, found in contents(self.folder).items() if set(HELD) & set(path.split("/"))}

    def history(self):
        return set(sh("git rev-list --all", self.folder).stdout.split())

    def waiting(self, box):
        """Return the paths that wait. A ref that waits has the path of its whole work tree."""
        entries = [
            each for changes in Changes.list(self.folder) if changes.name == box.name for each in changes.entries()
        ]
        return {each.path for each in entries if each.state == "waiting"}


@pytest.mark.parametrize("disks", ["one disk", "two disks", "two disks with only the plain rename"])
def test_the_user_never_loses_anything(disks, tmp_path, monkeypatch, request):
    needs.need_root()
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(tmp_path / "gitconfig"))
    (tmp_path / "gitconfig").write_text("[user]\nname = A\nemail = a@b.example\n[maintenance]\nauto = false\n")
    if "rename" in disks:
        troubles.without_exchange(monkeypatch)
    runs = itertools.count()

    def machine():
        (top := tmp_path / str(next(runs))).mkdir()
        return Machine(top, "two" in disks)

    run_state_machine_as_test(
        machine,
        settings=settings(
            max_examples=int(os.environ.get("MODEL_RUNS", 8)),
            derandomize=request.config.getoption("--hypothesis-seed") is None,
            stateful_step_count=25,
            phases=[Phase.generate],
            suppress_health_check=list(HealthCheck),
        ),
    )


@settings(max_examples=int(os.environ.get("MODEL_RUNS", 60)), phases=[Phase.generate])
@given(edits, st.lists(edits, min_size=1, max_size=4), st.sampled_from(["rw", "review"]))
def test_undo_gives_back_exactly_what_was_there(tmp_path_factory, yours, batches, mode):
    top = tmp_path_factory.mktemp("undo")
    (folder := top / "project").mkdir()
    Hands(folder, b"user", top).do([*(("write", path) for path in ("a", "d/a", "d/e/a")), *yours])
    before = contents(folder)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(top / "state"))
        patch.setattr(Sync, "keep_in_step", lambda _: None)
        with sharing(folder, mode=mode) as shared:
            for batch in batches:
                Hands(inside(shared), b"sandbox", top).do(batch)
                shared.step()
        for changes in Changes.list(folder):
            changes.apply(include=[each.path for each in changes.entries() if each.state == "waiting"])
            assert not changes.undo()
    assert contents(folder) == before
