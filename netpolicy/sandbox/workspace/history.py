"""Applying a sandbox's commits, branches and switches to the user's repositories, and undoing them.

Git comes out as objects and refs. The objects wait, unchecked, in a bare repository of the record's, and reach the
user's only through git's strict import. Nothing is judged before that.
"""

import json
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from enum import StrEnum
from functools import partial
from itertools import groupby
from pathlib import Path

from egressgate.netpolicy.sandbox.workspace import git, storage
from egressgate.netpolicy.sandbox.workspace.filter import Filter
from egressgate.netpolicy.sandbox.workspace.git import BRANCHES, Checkout, GitFailed
from egressgate.netpolicy.sandbox.workspace.record import Change, Kind, Record, State
from egressgate.netpolicy.sandbox.workspace.tree import Tree, join

WAITING_REFS, UNDO_REFS = "refs/egressgate/", "refs/egressgate-undo/"
REWRITTEN = "rewritten"

_OLD_MISTAKES = "zeroPaddedFilemode badEmail badName badDate badTimezone missingSpaceBeforeDate missingTaggerEntry"
_STRICT = "--strict=" + ",".join(f"{name}=ignore" for name in _OLD_MISTAKES.split())
"""Real histories have these, and they harm nothing."""
_FEW_OBJECTS = 100
_REMOTE = re.compile(r"(?!-|.*::)(?:(?:https?|ssh|git|file)://.+|(?!.*://).+)")
"""A URL that names no program to run."""


class Why(StrEnum):
    """Why a ref or a switch waits, if nothing in it is held back."""

    MOVED = "you have moved it too"
    BUSY = "you have staged changes, or a git command in progress"
    UNFINISHED = "the sandbox has a git command in progress"
    ELSEWHERE = "it is checked out outside the folder"
    UNRELATED = "it has no commit in common with yours"
    REMOVAL = "it would be deleted"
    TAG = "the tag would change"
    ITS_BRANCH = "its branch waits"


def short(ref: str) -> str:
    return ref.removeprefix(BRANCHES).removeprefix("refs/")


def store_of(record: Record, path: str, object_format: str, lender: Checkout | None) -> Path:
    """Return the bare repository in which the objects for the repository at `path` wait."""
    store = git.bare(record.place / "git" / storage.key_of(path), object_format, lender)
    (store / "path").write_bytes(os.fsencode(path))
    return store


class History:
    """The git side of one record, for one batch of changes."""

    def __init__(self, record: Record, host: Tree) -> None:
        self._record, self._host = record, host
        self._name = record.origin.name_for_refs

    def waits_at(self, change: Change) -> str:
        is_linked = change.kind == Kind.HEAD and change.path != change.store
        name = (
            short(change.name)
            if change.kind == Kind.REF
            else f"HEAD-{storage.key_of(change.path)}"
            if is_linked
            else "HEAD"
        )
        return f"{WAITING_REFS}{self._name}/{name}"

    def apply(self, changes: Sequence[Change], check: Filter, *, asked: bool) -> None:
        """Apply what may be, and leave the rest under `WAITING_REFS`. A deletion waits until it is `asked` for."""
        for change in (each for each in changes if each.kind == Kind.REPOSITORY):
            self._attempt([change], lambda batch: self._make_repository(batch[0], check))
        refs = sorted((each for each in changes if each.kind == Kind.REF), key=lambda change: change.path)
        for path, group in groupby(refs, lambda change: change.path):
            if checkout := self._checkout(path):
                imported = self._attempt(list(group), partial(self._import, checkout))
                self._attempt(imported, partial(self._follow, checkout, check, asked))
        for change in (each for each in changes if each.kind == Kind.HEAD):
            if checkout := self._checkout(change.path):
                self._attempt([change], partial(self._switch, checkout, check))

    def paused(self) -> set[str]:
        """Return the files that wait because the move of HEAD that they belong to does."""
        paths: set[str] = set()
        for change in self._record.find(State.WAITING, Kind.HEAD, Kind.REF):
            is_a_move = change.kind == Kind.HEAD or change.why in (Why.BUSY, Why.UNFINISHED)
            if not (is_a_move and change.after and (checkout := self._checkout(change.path))):
                continue
            with suppress(GitFailed):
                if (mine := checkout.commit()) and (change.kind == Kind.HEAD or checkout.head() == change.name):
                    theirs = self._commit_of(checkout, change)
                    words = ("diff-tree", "-r", "-z", "--name-only", mine, theirs or mine)
                    listed = git.run(self._store(checkout, change), *words).split("\0")[:-1]
                    paths |= {join(change.path, name) for name in listed}
        return paths

    def commits_of(self, change: Change) -> list[str]:
        """Return a line for each commit that a branch gains, newest first."""
        store = self._record.place / "git" / storage.key_of(change.store)
        with suppress(GitFailed):
            words = ("rev-list", "--oneline", f"--max-count={change.commits}", change.after)
            return git.run(store, *words).split("\n")[:-1] if change.commits else []
        return []

    def require_idle(self) -> None:
        for change in self._record.find(State.APPLIED, Kind.HEAD, Kind.REF):
            if (checkout := self._checkout(change.path)) and checkout.is_busy:
                raise GitFailed(f"A git command is in progress in {checkout.tree}. Finish or abort it first.")

    def undo(self) -> list[Change]:
        """Move back what the user has not moved since, and return the rest."""
        applied = [
            each
            for kind in (Kind.HEAD, Kind.REF, Kind.REPOSITORY)
            for each in self._record.find(State.APPLIED, kind)[::-1]
        ]
        made = {each.path for each in applied if each.kind == Kind.REPOSITORY and self._is_untouched(each.path)}
        # A branch that was deleted must be back before HEAD can return to it.
        for change in sorted(applied, key=lambda each: bool(each.kind != Kind.REF or each.after)):
            try:
                if change.path not in made or change.kind == Kind.REPOSITORY:
                    self._undo(change, may_remove=change.path in made)
                change.state = State.UNDONE
                self._record.save(change)
            except (GitFailed, OSError) as error:
                change.why = str(error)
        return [change for change in applied if change.state != State.UNDONE]

    def tidy(self, *, expired: bool = False) -> None:
        """Delete the refs of this sandbox that no change needs any more."""
        needed = set(map(self.waits_at, self._record.find(State.WAITING, Kind.REF, Kind.HEAD)))
        places = [f"{WAITING_REFS}{self._name}", *[f"{UNDO_REFS}{self._name}"] * expired]
        for marker in self._record.place.glob("git/*/path"):
            with suppress(GitFailed):
                if checkout := self._checkout(os.fsdecode(marker.read_bytes())):
                    found = set(checkout.git("for-each-ref", "--format=%(refname)", *places).split("\n")[:-1])
                    _update(checkout, [f"delete {name}" for name in found - needed])

    def _checkout(self, path: str) -> Checkout | None:
        with suppress(OSError, GitFailed):
            return (
                Checkout.at(self._host.root / path, self._host.root) if self._host.status(join(path, ".git")) else None
            )
        return None

    def _store(self, checkout: Checkout, change: Change) -> Path:
        return store_of(self._record, change.store, checkout.object_format, checkout)

    def _attempt(self, changes: list[Change], action: Callable[[list[Change]], None]) -> list[Change]:
        """Act on all of the changes at once, or else on as many as can be, and return those."""
        try:
            if changes:
                action(changes)
            return changes
        except (GitFailed, OSError) as error:
            changes = [each for each in changes if each.state == State.WAITING]
            if (half := len(changes) // 2) > 0:
                return self._attempt(changes[:half], action) + self._attempt(changes[half:], action)
            for change in changes:
                self._wait(change, f"git refused it: {error}")
            return []

    def _wait(self, change: Change, why: str, held: str = "") -> None:
        change.why, change.held = why, held
        self._record.save(change)

    def _import(self, checkout: Checkout, changes: list[Change]) -> None:
        tips = {change.after for change in changes if change.after}
        known = {ref.commit for ref in checkout.refs().values()}
        if not tips - known:
            return
        store = self._store(checkout, changes[0])
        with tempfile.TemporaryFile(dir=store) as pack:
            wanted = git.lines([*tips, *(f"^{commit}" for commit in known)])
            git.run(store, "pack-objects", "--revs", "--stdout", "--quiet", stdin=wanted, stdout=pack)
            is_small = int.from_bytes(os.pread(pack.fileno(), 4, 8)) < _FEW_OBJECTS
            pack.seek(0)
            checkout.git(*(("unpack-objects", "-q") if is_small else ("index-pack", "--stdin")), _STRICT, stdin=pack)
        checkout.git("rev-list", "--objects", "--quiet", "--stdin", "--not", "--all", stdin=git.lines(tips))
        with Tree(store) as source, Tree(checkout.common, self._host.owner) as target:
            for name, _ in list(source.files("lfs")):  # A large file is named by its SHA-256.
                large, place = source.entry(f"lfs/{name}"), target.entry(f"lfs/objects/{name}", make=True)
                if not place.status() and large.version().endswith(f":{large.name}"):
                    large.copy_to(place, target.owner, durable=True)

    def _follow(self, checkout: Checkout, check: Filter, asked: bool, changes: list[Change]) -> None:
        refs = checkout.refs()
        changes = [each for each in changes if each.state == State.WAITING]
        is_new = not any(name.startswith(BRANCHES) for name in refs)
        judged = [each.after for each in changes if each.after and (each.name.startswith(BRANCHES) or not is_new)]
        may_hold = bool(judged and check.judge_commits(checkout, judged))
        moves, parked = [], []
        for change in changes:
            ref = refs.get(change.name, git.Ref("", "", "", ""))
            if ref.commit == change.after or (
                ref.commit
                and change.after
                and ref.commit != change.before
                and checkout.reaches(ref.commit, change.after)
            ):
                self._record.drop(change)
                continue
            hold = (
                check.judge_commits(checkout, [change.after], ref.commit)
                if may_hold and change.after in judged
                else None
            )
            if why := hold.reason if hold else self._obstacle(checkout, change, ref, asked):
                self._wait(change, why, hold.path if hold else "")
                parked += [f"update {self.waits_at(change)} {change.after}"] * bool(change.after)
            else:
                moves.append((change, ref))
        _update(checkout, parked)
        plain = [(change, ref) for change, ref in moves if not (ref.commit or change.name == checkout.head())]
        _update(checkout, [f"create {change.name} {change.after}" for change, _ in plain], self._reason)
        for change, ref in moves:
            change.why = "" if (change, ref) in plain else self._move(checkout, change, ref, change.after)
            if change.why == Why.BUSY:
                self._wait(change, Why.BUSY)
                _update(checkout, [f"update {self.waits_at(change)} {change.after}"] * bool(change.after))
            else:
                change.before = ref.commit
                self._record.note_applied(change)

    @property
    def _reason(self) -> str:
        return f"egressgate: from the sandbox {self._record.origin.name}"

    def _obstacle(self, checkout: Checkout, change: Change, ref: git.Ref, asked: bool) -> Why | None:
        old, new = ref.commit, change.after
        earlier = self._record.latest(State.APPLIED, change)
        is_own = bool(earlier and not earlier.before and earlier.after == old)
        if ref.target or (ref.checked_out_at and not Path(ref.checked_out_at).is_relative_to(self._host.root)):
            return Why.ELSEWHERE
        if old != change.before:  # A sandbox that has taken in the user's commits loses none of them.
            has_grown = old and new and not (change.before and checkout.reaches(change.before, old))
            return None if has_grown and checkout.reaches(new, old) else Why.MOVED
        if not new:
            return Why.REMOVAL if ref.checked_out_at or not (asked or is_own) else None
        if old and not (asked or is_own) and not change.name.startswith(BRANCHES):
            return Why.TAG
        is_related = not old or asked or is_own or git.run(checkout.folder, "merge-base", old, new, statuses=(0, 1))
        return None if is_related else Why.UNRELATED

    def _move(self, checkout: Checkout, change: Change, ref: git.Ref, new: str) -> str:
        """Move a ref, with the index of the work tree that has it checked out. Return `Why.BUSY`, `REWRITTEN` or ""."""
        old = ref.commit
        is_rewrite = bool(old and not (new and checkout.reaches(new, old)))
        user = checkout if checkout.head() == change.name else None
        if ref.checked_out_at and not user:
            user = Checkout.at(Path(ref.checked_out_at), self._host.root)
        if checkout.is_busy or (
            user and not _move_index(user, old, new, needs_clean=is_rewrite and change.state == State.WAITING)
        ):
            return Why.BUSY
        steps = [
            f"update {change.name} {new} {old}"
            if old and new
            else f"create {change.name} {new}"
            if new
            else f"delete {change.name} {old}"
        ]
        steps += [f"update {UNDO_REFS}{self._name}/{old} {old}"] * is_rewrite
        try:
            _update(user or checkout, steps, self._reason)
        except GitFailed:
            if user:
                _move_index(user, new, user.commit(), needs_clean=False)
            raise
        return REWRITTEN if is_rewrite and new else ""

    def _commit_of(self, checkout: Checkout, change: Change) -> str:
        """Return the commit that the sandbox has checked out, or that it has moved a branch to."""
        if not change.after.startswith("refs/"):
            return change.after
        waiting = (each for each in self._record.find(State.WAITING, Kind.REF) if each.name == change.after)
        return next((each.after for each in waiting if each.path == change.store), None) or checkout.commit(
            change.after
        )

    def _switch(self, checkout: Checkout, check: Filter, changes: list[Change]) -> None:
        (change,), head = changes, checkout.head()
        is_detached, hold = not change.after.startswith("refs/"), None
        if head == change.after:
            self._record.drop(change)
            return
        if is_detached:
            self._import(checkout, changes)
            _update(checkout, [f"update {self.waits_at(change)} {change.after}"])
            hold = check.judge_commits(checkout, [change.after])
        ref = checkout.refs().get(change.after)
        if change.why == Why.UNFINISHED:
            return
        if hold:
            self._wait(change, hold.reason, hold.path)
        elif change.before not in (head, ""):
            self._wait(change, Why.MOVED)
        elif not (is_detached or ref) and self._commit_of(checkout, change):
            self._wait(change, Why.ITS_BRANCH)
        elif ref and ref.checked_out_at:
            self._wait(change, Why.ELSEWHERE)
        elif not self._set_head(checkout, head, change.after, needs_clean=True):
            self._wait(change, Why.BUSY)
        else:
            change.before, change.why = head, ""
            self._record.note_applied(change)

    def _set_head(self, checkout: Checkout, old: str, new: str, *, needs_clean: bool) -> bool:
        if not _move_index(checkout, checkout.commit(), checkout.commit(new), needs_clean=needs_clean):
            return False
        if not old.startswith("refs/") and not checkout.git("for-each-ref", "--count=1", "--contains", old, BRANCHES):
            _update(checkout, [f"update {UNDO_REFS}{self._name}/{old} {old}"])
        if new.startswith("refs/"):
            checkout.git("symbolic-ref", "-m", self._reason, "HEAD", new)
        else:
            checkout.git("update-ref", "-m", self._reason, "--no-deref", "HEAD", new)
        return True

    def _undo(self, change: Change, *, may_remove: bool) -> None:
        checkout, moved = self._checkout(change.path), GitFailed("you have moved it since")
        if checkout is None:
            return
        if change.kind == Kind.REPOSITORY:
            if not may_remove:
                raise GitFailed("you have worked in it since")
            self._set_aside(checkout, change)
        elif change.kind == Kind.HEAD and (head := checkout.head()) != change.before:
            branches = self._record.find(State.APPLIED, Kind.REF)
            has_grown = any(each.name == head and each.after != checkout.commit() for each in branches[-1:])
            if head != change.after or has_grown:
                raise moved
            if not self._set_head(checkout, head, change.before, needs_clean=False):
                raise GitFailed(Why.BUSY)
        elif (
            change.kind == Kind.REF
            and (ref := checkout.refs().get(change.name, git.Ref("", "", "", ""))).commit != change.before
        ):
            if ref.commit != change.after:
                raise moved
            if self._move(checkout, change, ref, change.before) == Why.BUSY:
                raise GitFailed(Why.BUSY)

    def _make_repository(self, change: Change, check: Filter) -> None:
        """Build a repository from its description alone, or bring one that this sandbox made up to date."""
        checkout, earlier = self._checkout(change.path), self._record.latest(State.APPLIED, change)
        if hold := check.judge(change.path, is_folder=True) if change.path else None:
            return self._wait(change, hold.reason, hold.path)
        if self._host.status(join(change.path, ".git")) and not (checkout and earlier):
            return self._record.drop(change)  # The user has made one there, so the refs are offered to that.
        if not change.after:
            if checkout and not self._is_untouched(change.path):
                return self._wait(change, Why.MOVED)
            if checkout:
                self._set_aside(checkout, change)
            for each in (
                *self._record.find(State.APPLIED, path=change.path),
                *self._record.find(State.WAITING, path=change.path),
            ):
                self._record.drop(each) if each.kind != Kind.FILE else None
            return None
        wanted, tree = json.loads(change.after), self._host.root / change.path
        if "worktree_of" in wanted:
            if not (main := self._checkout(wanted["worktree_of"])):
                return self._wait(change, Why.ITS_BRANCH)
            if not checkout:
                self._link_worktree(main, change)
        else:
            if not checkout:
                self._host.folder(change.path, make=True)
                git.run(
                    tree,
                    "init",
                    "--quiet",
                    "--template=",
                    f"--object-format={wanted['format']}",
                    cwd=tree,
                    GIT_DIR=".git",
                    GIT_WORK_TREE="",
                )
            for name, url in wanted["remotes"].items():
                if _REMOTE.fullmatch(url) and str(storage.home("copies")) not in os.path.realpath(
                    tree / url.removeprefix("file://")
                ):
                    git.run(tree / ".git", "config", f"remote.{name}.url", url)
                    git.run(tree / ".git", "config", f"remote.{name}.fetch", f"+refs/heads/*:refs/remotes/{name}/*")
            self._host.remove(join(change.path, ".git/shallow"))
            if wanted["shallow"]:
                self._host.create(join(change.path, ".git/shallow"), git.lines(wanted["shallow"]))
        change.why = ""
        return self._record.note_applied(change)

    def _link_worktree(self, main: Checkout, change: Change) -> None:
        tree, folder = self._host.root / change.path, f"worktrees/{change.id}"
        with Tree(main.common, self._host.owner) as common:
            for name, text in {
                "HEAD": f"ref: {BRANCHES}{change.id}",
                "commondir": "../..",
                "gitdir": f"{tree}/.git",
            }.items():
                common.create(f"{folder}/{name}", git.lines([text]))
        self._host.create(join(change.path, ".git"), git.lines([f"gitdir: {main.common / folder}"]))

    def _is_untouched(self, path: str) -> bool:
        """Return whether a repository that the sandbox made holds only the sandbox's commits."""
        if not (checkout := self._checkout(path)):
            return True
        own = {each.after for state in State for each in self._record.find(state, Kind.REF, Kind.HEAD, path=path)}
        if checkout.folder != checkout.common:
            return checkout.head() in own or not checkout.commit()
        return all(
            ref.commit in own or name.startswith((WAITING_REFS, UNDO_REFS)) for name, ref in checkout.refs().items()
        )

    def _set_aside(self, checkout: Checkout, change: Change) -> None:
        shutil.move(checkout.folder, self._record.place / "git" / change.id)
        self._host.forget()
        self._host.remove(join(change.path, ".git"))


def _update(checkout: Checkout, steps: Sequence[str], reason: str = "egressgate") -> None:
    if steps:
        checkout.git("update-ref", "-m", reason, "--stdin", stdin=git.lines(steps))


def _move_index(checkout: Checkout, old: str, new: str, *, needs_clean: bool) -> bool:
    """Take the index from one commit to another, keeping what is staged. Return False if that cannot be done."""
    if checkout.is_busy or (needs_clean and checkout.staged(old) and (old == new or checkout.staged(new))):
        return False
    try:
        if old != new:
            checkout.git("read-tree", "-m", "-i", checkout.tree_of(old), checkout.tree_of(new))
    except GitFailed:
        return False
    return True
