"""Deciding which of a sandbox's commits, branches and switches the user's repositories follow, and undoing that.

Nothing is judged until git has imported and checked it. Whatever does not follow waits under a ref of its own.
"""

import json
import os
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

import msgspec

from egressgate.netpolicy.sandbox.workspace import git, git_objects, git_writes, storage
from egressgate.netpolicy.sandbox.workspace.filter import ChangeFilter, Hold
from egressgate.netpolicy.sandbox.workspace.git import BRANCHES, Checkout, Ref
from egressgate.netpolicy.sandbox.workspace.git_folder import Description
from egressgate.netpolicy.sandbox.workspace.git_moves import UNDO_REFS, WAITING_REFS, Moves, Obstacle
from egressgate.netpolicy.sandbox.workspace.git_moves import Why as Why
from egressgate.netpolicy.sandbox.workspace.record import ChangeKind, ChangeRecord, ChangeState, RecordedChange
from egressgate.netpolicy.sandbox.workspace.tree import Tree, join
from egressgate.proxy.common.git import GitFailed


def short(ref: str) -> str:
    return ref.removeprefix(BRANCHES).removeprefix("refs/")


class History:
    """The git side of one record, for one batch of changes."""

    def __init__(self, record: ChangeRecord, host: Tree) -> None:
        self._record, self._host = record, host
        self._name = record.origin.name_for_refs
        self._moves = Moves(record, host)

    def waits_at(self, change: RecordedChange) -> str:
        if change.kind == ChangeKind.REF:
            return f"{WAITING_REFS}{self._name}/{short(change.name)}"
        worktree = "" if change.path == change.store else f"-{storage.key_of(change.path)}"
        return f"{WAITING_REFS}{self._name}/HEAD{worktree}"

    def apply(self, changes: Sequence[RecordedChange], check: ChangeFilter, *, asked: bool) -> None:
        """Apply what may be, and leave the rest under `WAITING_REFS`. A deletion waits until it is `asked` for."""
        for change in changes:
            if change.kind == ChangeKind.REPOSITORY:
                self._attempt([change], lambda batch: self._rebuild(batch[0], check))
        refs = [each for each in changes if each.kind == ChangeKind.REF]
        self._in_each_checkout(refs, partial(self._follow, check, asked))
        self._in_each_checkout(
            [each for each in changes if each.kind == ChangeKind.HEAD], partial(self._switch, check, asked)
        )
        left_by_head = [each for each in refs if each.why == Why.CHECKED_OUT]
        self._in_each_checkout(left_by_head, partial(self._follow, check, asked))

    def paused(self) -> set[str]:
        """Return the files that wait because the move of HEAD that they belong to does."""
        paths: set[str] = set()
        for change in self._record.find(ChangeState.WAITING, ChangeKind.HEAD, ChangeKind.REF):
            is_a_move = change.after and (change.kind == ChangeKind.HEAD or change.why == Why.BUSY)
            if is_a_move and (checkout := Checkout.find(self._host, change.path)):
                with suppress(GitFailed):
                    paths |= self._files_of(checkout, change)
        return paths

    def commits_of(self, change: RecordedChange) -> list[str]:
        """Return a line for each commit that a branch gains, newest first."""
        store = git_objects.place_of_store(self._record, change.store)
        with suppress(GitFailed, OSError):
            if change.commits:
                return git.run(store, "rev-list", "--oneline", f"-{change.commits}", change.after).split("\n")[:-1]
        return []

    def patch_of(self, change: RecordedChange) -> str:
        """Return what the commits that a ref or a detached HEAD gains change, as git's patches."""
        store, checkout = (
            git_objects.place_of_store(self._record, change.store),
            Checkout.find(self._host, change.store),
        )
        if not _tip(change):
            return ""
        with suppress(GitFailed, OSError):
            refs = checkout.refs() if checkout else {}
            known = {ref.commit for name, ref in refs.items() if not name.startswith((WAITING_REFS, UNDO_REFS))}
            wanted = git.lines([change.after, *(f"^{commit}" for commit in known)])
            commits = git.run(store, "rev-list", "--stdin", stdin=wanted).encode()
            form = ("-p", "--root", "--no-commit-id", "--full-index", "--diff-merges=first-parent")
            return git.run(store, "diff-tree", "--stdin", *form, stdin=commits, GIT_ALLOC_LIMIT=git.MAX_ALLOCATION)
        return ""

    def require_idle(self) -> None:
        for path in {change.path for change in self._record.find(ChangeState.APPLIED, ChangeKind.HEAD, ChangeKind.REF)}:
            if (checkout := Checkout.find(self._host, path)) and not git_writes.is_idle(checkout):
                raise GitFailed(f"A git command is in progress in {checkout.tree}. Finish or abort it first.")

    def undo(self) -> list[RecordedChange]:
        """Move back what the user has not moved since, and return the rest."""
        return self._moves.undo()

    def tidy(self, *, expired: bool = False) -> None:
        """Delete the refs of this sandbox that no change needs any more."""
        waiting = self._record.find(ChangeState.WAITING, ChangeKind.REF, ChangeKind.HEAD)
        needed = {self.waits_at(change) for change in waiting if _tip(change)}
        places = [place + self._name for place in ((WAITING_REFS, UNDO_REFS) if expired else (WAITING_REFS,))]
        for marker in self._record.place.glob("git/*/path"):
            with suppress(GitFailed):
                if checkout := Checkout.find(self._host, os.fsdecode(marker.read_bytes())):
                    found = set(checkout.git("for-each-ref", "--format=%(refname)", *places).split("\n")[:-1])
                    git_writes.update_refs(checkout, [f"delete {name}" for name in found - needed])

    def _attempt(
        self, changes: list[RecordedChange], action: Callable[[list[RecordedChange]], None]
    ) -> list[RecordedChange]:
        """Act on all of the changes at once, or else on as many as can be, and return those."""
        try:
            if changes:
                action(changes)
            return changes
        except (GitFailed, OSError, Obstacle) as error:
            changes = [each for each in changes if each.state == ChangeState.WAITING]
            if half := len(changes) // 2:
                return self._attempt(changes[:half], action) + self._attempt(changes[half:], action)
            for change in changes:
                obstacle = Obstacle.of(error)
                change.why, change.held = obstacle.why, obstacle.held
                self._record.save(change)
            return []

    def _in_each_checkout(
        self, changes: list[RecordedChange], action: Callable[[Checkout, list[RecordedChange]], None]
    ) -> None:
        """Import the commits of some changes, act on them, and give a ref to each that still waits."""
        by_path = defaultdict(list)
        for change in changes:
            by_path[change.path].append(change)
        for path, group in by_path.items():
            imported = self._attempt(group, partial(self._import, path))
            if imported and (checkout := Checkout.find(self._host, path)):
                self._attempt(imported, partial(action, checkout))
                waiting = {each.id for each in self._record.find(ChangeState.WAITING, path=path)}
                self._attempt([each for each in imported if each.id in waiting], partial(self._park, checkout))

    def _import(self, path: str, changes: list[RecordedChange]) -> None:
        if not (checkout := Checkout.find(self._host, path)):
            raise Obstacle(Why.ITS_REPOSITORY)
        if tips := set(filter(None, map(_tip, changes))):
            known = {ref.commit for ref in checkout.refs().values()}
            if tips - known:
                git_objects.import_from(self._store(checkout, changes[0]), checkout, tips - known, known)

    def _park(self, checkout: Checkout, changes: list[RecordedChange]) -> None:
        refs, wanted = checkout.refs(), {self.waits_at(change): _tip(change) for change in changes}
        steps = [f"update {name} {tip}" for name, tip in wanted.items() if tip and refs.get(name, Ref()).commit != tip]
        git_writes.update_refs(checkout, steps)

    def _store(self, checkout: Checkout, change: RecordedChange) -> Path:
        return git_objects.store_of(self._record, change.store, checkout.object_format, checkout)

    # Branches and tags.

    def _follow(self, check: ChangeFilter, asked: bool, checkout: Checkout, changes: list[RecordedChange]) -> None:
        refs = defaultdict(Ref, checkout.refs())
        commits = checkout.peel({each.after for each in changes if each.after}, "commit")
        replaced = {each.before for each in changes if each.before and each.before == refs[each.name].commit}
        holds = check.judge_commits(checkout, set(commits.values()), replaced)
        plain: list[RecordedChange] = []

        def follow_one(batch: list[RecordedChange]) -> None:
            change, ref = batch[0], refs[batch[0].name]
            if change.after and change.after not in commits:
                raise Obstacle(Why.NO_COMMIT)
            if self._is_settled(checkout, change, ref):
                return
            _require_none(holds.get(commits.get(change.after, "")))
            self._require_users_consent(checkout, change, ref.commit, asked)
            if ref.commit and change.after:
                _require_none(check.judge_move(checkout, ref.commit, change.after))
            if ref.commit or change.name == checkout.head():
                self._moves.follow(checkout, change, ref)
            else:
                plain.append(change)

        for change in sorted(changes, key=lambda each: bool(each.after)):  # A deletion may make room for a name.
            self._attempt([change], follow_one)
        self._attempt(plain, partial(self._moves.create, checkout))

    def _is_settled(self, checkout: Checkout, change: RecordedChange, ref: Ref) -> bool:
        """Let go of a change that the user's ref has already, as when they have merged it."""
        if ref.commit == change.after and change.why == Why.CUT_SHORT:
            change.why = ""
            self._record.note_applied(change)
            return True
        has_moved = change.name.startswith(BRANCHES) and ref.commit != change.before
        if ref.commit == change.after or (has_moved and checkout.reaches(ref.commit, change.after)):
            self._record.drop(change)
            return True
        return False

    def _require_users_consent(self, checkout: Checkout, change: RecordedChange, old: str, asked: bool) -> None:
        """Raise if the move would undo one of the user's, or is one that they must ask for."""
        new, is_branch = change.after, change.name.startswith(BRANCHES)
        if old != change.before:  # A sandbox that has taken in the user's new commits loses none of them.
            if not is_branch or checkout.reaches(change.before, old) or not checkout.reaches(new, old):
                raise Obstacle(Why.MOVED)
        elif old and not asked and not self._moves.has_made(change.path, change.name, old):
            if not new:
                raise Obstacle(Why.REMOVAL)
            if not is_branch:
                raise Obstacle(Why.TAG)
            if not checkout.merge_base(old, new):
                raise Obstacle(Why.UNRELATED)

    # Switches.

    def _switch(self, check: ChangeFilter, asked: bool, checkout: Checkout, changes: list[RecordedChange]) -> None:
        (change,), head = changes, checkout.head()
        if head == change.after:
            self._is_settled(checkout, change, Ref(head))
            return
        mine, theirs = checkout.commit(), checkout.commit(change.after)
        if _tip(change) not in ("", theirs):
            raise Obstacle(Why.NO_COMMIT)
        holds = check.judge_commits(checkout, [theirs], ()) if _tip(change) else {}  # This notes what it supplies.
        if change.why == Why.UNFINISHED:
            return
        _require_none(holds.get(theirs))
        if change.before not in (head, ""):
            raise Obstacle(Why.BUSY if checkout.is_busy else Why.MOVED)
        if self._target(checkout, change) != theirs and not checkout.refs().get(change.after):
            raise Obstacle(Why.ITS_BRANCH)
        if mine and not asked and not (theirs and checkout.merge_base(mine, theirs)):
            is_users_branch = (
                theirs and not _tip(change) and not self._moves.has_made(change.store, change.after, theirs)
            )
            if not is_users_branch:
                raise Obstacle(Why.UNRELATED)
        self._moves.switch(checkout, change)

    def _target(self, checkout: Checkout, change: RecordedChange) -> str:
        """Return the commit that the sandbox has checked out, or that it has moved a branch to."""
        waiting = self._record.find(ChangeState.WAITING, ChangeKind.REF, path=change.store)
        moved = (each.after for each in waiting if each.name == change.after)
        return _tip(change) or next(moved, "") or checkout.commit(change.after)

    def _files_of(self, checkout: Checkout, change: RecordedChange) -> set[str]:
        """Return the files that a switch, or a move of a branch that is checked out, would change."""
        if change.kind == ChangeKind.REF:
            with suppress(Obstacle):
                checkout = (
                    self._moves.user_of(checkout, change.name, checkout.refs().get(change.name, Ref())) or checkout
                )
            if checkout.head() != change.name and not checkout.is_rebasing(change.name):
                return set()
        mine, theirs = (
            change.before if change.kind == ChangeKind.REF else checkout.commit(),
            self._target(checkout, change),
        )
        if not (mine and theirs):
            return set()
        top = "/".join(checkout.tree.relative_to(self._host.root).parts)
        return {join(top, name) for name in git.diff_tree(self._store(checkout, change), "--name-only", mine, theirs)}

    # Repositories that the sandbox made.

    def _rebuild(self, change: RecordedChange, check: ChangeFilter) -> None:
        host, path = self._host, change.path
        if path:
            _require_none(check.judge(path, is_folder=True))
        checkout = Checkout.find(host, path)
        if host.status(join(path, ".git")) and not (checkout and self._record.latest(ChangeState.APPLIED, change)):
            self._record.drop(change)  # The user has made one there, so the refs are offered to that.
        elif not change.after:
            self._moves.remove_repository(change)
        else:
            self._make(change, check, is_new=checkout is None)
            change.why = ""
            self._record.note_applied(change)

    def _make(self, change: RecordedChange, check: ChangeFilter, *, is_new: bool) -> None:
        wanted = msgspec.convert(json.loads(change.after), Description)
        main = None if wanted.worktree_of is None else Checkout.find(self._host, wanted.worktree_of)
        if wanted.worktree_of is not None and not main:
            raise Obstacle(Why.ITS_REPOSITORY)
        if is_new:
            _require_none(check.judge_new_repository(change.path, main.config if main else git.config(None)))
        if not main:
            git_writes.make_repository(self._host, change.path, wanted)
        elif is_new:
            git_writes.link_worktree(self._host, change.path, main, change.id)


def _tip(change: RecordedChange) -> str:
    """Return the object that a change names, if it is neither a deletion nor a switch to a branch."""
    return "" if change.after.startswith("refs/") else change.after


def _require_none(hold: Hold | None) -> None:
    if hold:
        raise Obstacle(hold.reason, hold.path)
