"""Moving the user's refs and HEAD, together with their index, in such a way that each move can be taken back."""

from enum import StrEnum
from pathlib import Path
from typing import Self

from egressgate.netpolicy.sandbox.workspace import git, git_writes
from egressgate.netpolicy.sandbox.workspace.git import BRANCHES, Checkout, Ref
from egressgate.netpolicy.sandbox.workspace.record import ChangeKind, ChangeRecord, ChangeState, RecordedChange
from egressgate.netpolicy.sandbox.workspace.tree import Tree
from egressgate.proxy.common.git import GitFailed

WAITING_REFS, UNDO_REFS = "refs/egressgate/", "refs/egressgate-undo/"
REWRITTEN = "rewritten"


class Why(StrEnum):
    """Why a change to a repository waits or is not undone, if nothing in it is held back."""

    MOVED = "you have moved it too"
    BUSY = "you have staged changes, or a git command in progress"
    UNFINISHED = "the sandbox has a git command in progress"
    CHECKED_OUT = "you have it checked out"
    ELSEWHERE = "it is checked out in another worktree"
    UNRELATED = "it has no commit in common with yours"
    NO_COMMIT = "it names no commit"
    REMOVAL = "it would be deleted"
    TAG = "the tag would change"
    ITS_BRANCH = "its branch waits"
    ITS_REPOSITORY = "its repository is not in the folder"
    CUT_SHORT = "egressgate was stopped while it moved it"
    MOVED_SINCE = "you have moved it since"
    USED_SINCE = "you have worked in it since"


class Obstacle(Exception):
    """A change cannot be applied or undone now."""

    def __init__(self, why: str, held: str = "") -> None:
        self.why, self.held = why, held

    @classmethod
    def of(cls, error: Exception) -> Self:
        return error if isinstance(error, cls) else cls(f"git refused it: {str(error).partition('\n')[0][:300]}")


class Moves:
    def __init__(self, record: ChangeRecord, host: Tree) -> None:
        self._record, self._host = record, host
        self._reason = f"egressgate: from the sandbox {record.origin.name}"

    def has_made(self, path: str, name: str, commit: str) -> bool:
        """Return whether a ref is the sandbox's own, and is still where the sandbox put it."""
        applied = self._record.latest(ChangeState.APPLIED, RecordedChange(ChangeKind.REF, path, name, "", ""))
        return applied is not None and (applied.before, applied.after) == ("", commit)

    def user_of(self, checkout: Checkout, name: str, ref: Ref) -> Checkout | None:
        """Return the work tree that has a branch checked out. Raise if that is outside the folder."""
        place = Path(ref.checked_out_at)
        if place.is_relative_to(self._host.root) and (found := Checkout.at(place, self._host.root)):
            return found
        if checkout.head() == name:
            return checkout
        if ref.checked_out_at or ref.target:
            raise Obstacle(Why.ELSEWHERE)
        return None

    def create(self, checkout: Checkout, changes: list[RecordedChange]) -> None:
        """Make refs that no work tree has checked out."""
        if _stays_busy(checkout):
            raise Obstacle(Why.BUSY)
        self._begin(*changes)
        git_writes.update_refs(checkout, [git_writes.step(each.name, "", each.after) for each in changes], self._reason)
        for change in changes:
            self._end(change, "")

    def follow(self, checkout: Checkout, change: RecordedChange, ref: Ref) -> None:
        if not change.after and self.user_of(checkout, change.name, ref):
            raise Obstacle(Why.CHECKED_OUT)
        is_rewrite = bool(ref.commit) and not checkout.reaches(change.after, ref.commit)
        self._begin(change)
        self._move(checkout, change.name, ref, change.after, loses_commits=is_rewrite, needs_clean=is_rewrite)
        self._end(change, ref.commit, REWRITTEN if is_rewrite and change.after else "")

    def switch(self, checkout: Checkout, change: RecordedChange) -> None:
        head = checkout.head()
        self._begin(change)
        self._set_head(checkout, change.after, needs_clean=True)
        self._end(change, head)

    def remove_repository(self, change: RecordedChange) -> None:
        """Take away a repository that the sandbox made and has now removed, as if it had never been."""
        self._set_aside(change)
        for state in (ChangeState.APPLIED, ChangeState.WAITING):
            for each in self._record.find(
                state, ChangeKind.REPOSITORY, ChangeKind.REF, ChangeKind.HEAD, path=change.path
            ):
                self._record.drop(each)

    def undo(self) -> list[RecordedChange]:
        """Move back what the user has not moved since, and return the rest."""
        heads, refs, made = (
            self._record.find(ChangeState.APPLIED, kind)[::-1]
            for kind in (ChangeKind.HEAD, ChangeKind.REF, ChangeKind.REPOSITORY)
        )
        gone: set[str] = set()
        deleted, moved = [each for each in refs if not each.after], [each for each in refs if each.after]
        for change in (*made, *deleted, *heads, *moved):  # A branch must be back before HEAD can return to it.
            try:
                if change.kind == ChangeKind.REPOSITORY:
                    self._set_aside(change)
                    gone.add(change.path)
                elif change.path not in gone and (checkout := Checkout.find(self._host, change.path)):
                    undo = self._undo_switch if change.kind == ChangeKind.HEAD else self._undo_ref
                    undo(checkout, change)
                change.state = ChangeState.UNDONE
                self._record.save(change)
            except (GitFailed, OSError, Obstacle) as error:
                change.why = Obstacle.of(error).why
        return [change for change in (*made, *heads, *refs) if change.state != ChangeState.UNDONE]

    def _begin(self, *changes: RecordedChange) -> None:
        """Leave a mark by which, after a crash, our own move can be told from one of the user's."""
        for change in changes:
            change.why = Why.CUT_SHORT
            self._record.save(change)
        self._record.commit()

    def _end(self, change: RecordedChange, before: str, why: str = "") -> None:
        change.before, change.why = before, why
        self._record.note_applied(change)

    def _keeping(self, commit: str) -> str:
        return f"update {UNDO_REFS}{self._record.origin.name_for_refs}/{commit} {commit}"

    def _move(
        self, checkout: Checkout, name: str, ref: Ref, new: str, *, loses_commits: bool, needs_clean: bool
    ) -> None:
        """Move a ref, with the index of the work tree that has it checked out."""
        old, user = ref.commit, self.user_of(checkout, name, ref)
        if checkout.is_rebasing(name) or (not user and _stays_busy(checkout)):
            raise Obstacle(Why.BUSY)
        if user:
            _move_index(user, old, new, needs_clean=needs_clean)
        steps = [git_writes.step(name, old, new)]
        if loses_commits:
            steps.append(self._keeping(old))
        try:
            git_writes.update_refs(user or checkout, steps, self._reason)
        except GitFailed:
            if user:
                git_writes.move(user, new, user.commit())
            raise

    def _set_head(self, checkout: Checkout, new: str, *, needs_clean: bool) -> None:
        ref = checkout.refs().get(new, Ref())
        if ref.checked_out_at or checkout.is_rebasing(new):
            raise Obstacle(Why.BUSY if checkout.is_busy else Why.ELSEWHERE)
        old, mine, theirs = checkout.head(), checkout.commit(), checkout.commit(new)
        _move_index(checkout, mine, theirs, needs_clean=needs_clean)
        try:
            if old == mine and not checkout.git("for-each-ref", "--count=1", "--contains", mine, BRANCHES):
                git_writes.update_refs(checkout, [self._keeping(mine)])
            if new == theirs:
                checkout.git("update-ref", "-m", self._reason, "--no-deref", "HEAD", new)
            else:
                checkout.git("symbolic-ref", "-m", self._reason, "HEAD", new)
        except GitFailed:
            git_writes.move(checkout, theirs, checkout.commit())
            raise

    def _undo_switch(self, checkout: Checkout, change: RecordedChange) -> None:
        if (head := checkout.head()) == change.before:
            return
        branch = self._record.latest(ChangeState.APPLIED, RecordedChange(ChangeKind.REF, change.store, head, "", ""))
        if head != change.after or (branch and branch.after != checkout.commit()):
            raise Obstacle(Why.MOVED_SINCE)
        self._set_head(checkout, change.before, needs_clean=False)

    def _undo_ref(self, checkout: Checkout, change: RecordedChange) -> None:
        refs = checkout.refs()
        if (ref := refs.get(change.name, Ref())).commit == change.before:
            return
        if ref.commit != change.after:
            raise Obstacle(Why.MOVED_SINCE)
        if not change.before and self.user_of(checkout, change.name, ref):
            branches = (name for name in refs if name.startswith(BRANCHES))
            if not all(self.has_made(change.path, name, refs[name].commit) for name in branches):
                raise Obstacle(Why.CHECKED_OUT)  # Only a repository that had no commit goes back to having none.
        self._move(checkout, change.name, ref, change.before, loses_commits=bool(ref.commit), needs_clean=False)

    def _set_aside(self, change: RecordedChange) -> None:
        """Take away a repository that the sandbox made, unless it holds commits of the user's."""
        if not (checkout := Checkout.find(self._host, change.path)):
            return
        own = {
            each.after for state in ChangeState for each in self._record.find(state, ChangeKind.REF, ChangeKind.HEAD)
        }
        found = {checkout.head()} if checkout.commit() else set()
        if not checkout.is_linked:
            refs = checkout.refs()
            found -= refs.keys()
            found |= {ref.commit for name, ref in refs.items() if not name.startswith((WAITING_REFS, UNDO_REFS))}
        if found - own:
            raise Obstacle(Why.USED_SINCE)
        git_writes.set_aside(self._host, change.path, checkout, self._record.place / "git" / change.id)


def _stays_busy(checkout: Checkout) -> bool:
    git.wait_for(checkout.locks)
    return checkout.is_busy


def _move_index(checkout: Checkout, old: str, new: str, *, needs_clean: bool) -> None:
    """Raise if the user is at work. An index that is at the new commit already is one that we were moving."""
    has_staged = needs_clean and checkout.staged(old) and (old == new or checkout.staged(new))
    if has_staged or not git_writes.is_idle(checkout) or not git_writes.move(checkout, old, new):
        raise Obstacle(Why.BUSY)
