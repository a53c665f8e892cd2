"""Keeping all the git folders of a copy in step with the user's repositories.

What the sandbox does to refs and to HEAD is proposed to the record, and `history.py` decides. What the user does is
brought in by `git_copy.py`.
"""

import json
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

import msgspec

from egressgate.netpolicy.sandbox.workspace import git, git_objects
from egressgate.netpolicy.sandbox.workspace.entry import FOLDER_STAMP
from egressgate.netpolicy.sandbox.workspace.git import BRANCHES, TAGS, Checkout
from egressgate.netpolicy.sandbox.workspace.git_copy import Mirror
from egressgate.netpolicy.sandbox.workspace.git_copy import Pair as Pair
from egressgate.netpolicy.sandbox.workspace.git_folder import Description, GitFolder
from egressgate.netpolicy.sandbox.workspace.git_moves import Why
from egressgate.netpolicy.sandbox.workspace.record import ChangeKind, ChangeRecord, ChangeState, RecordedChange
from egressgate.netpolicy.sandbox.workspace.tree import Tree, is_within, join
from egressgate.proxy.common.git import GitFailed


class Repositories:
    def __init__(
        self,
        host: Tree,
        copy: Tree,
        seen_at: Sequence[str],
        left_out: Collection[str],
        watch: Callable[[int, str], None],
        warn: Callable[[str], None],
    ) -> None:
        """`watch` takes an open git folder, with the path of the pair that it belongs to."""
        self._host, self._copy, self._seen_at, self._left_out = host, copy, seen_at, left_out
        self._watch, self._warn = watch, warn
        self.pairs: dict[str, Pair] = {}
        self.checkouts: dict[str, Checkout] = {}
        self.dirty: set[str] = set()
        """The work trees to look at in the next pass."""
        self.on_hold: set[str] = set()
        """The work trees that take no files from the host now, because they would upset a rebase."""

    def build(self, trees: Iterable[str], earlier: dict[str, Pair]) -> None:
        """Give the copy a git folder for each of the user's work trees. The sandbox is not running."""
        trees = list(trees)
        self.find_checkouts(trees)
        for path in self._mains_first(self.checkouts):
            try:
                self._build(path, earlier.get(path))
            except OSError:  # An earlier sandbox may have left anything in the way.
                self._build(path, None)
        for path in set(trees) - self.pairs.keys():
            self._copy.remove(join(path, ".git"))
            self._warn(
                f"Git will not work in {self._host.root / path}, whose .git names no repository that knows of it. "
                "If it is a worktree that was moved, run `git worktree repair` in it."
            )

    def find_checkouts(self, paths: Iterable[str]) -> None:
        for path in paths:
            self.checkouts.pop(path, None)
            if found := Checkout.find(self._host, path):
                self.checkouts[path] = found

    def is_busy(self, path: str) -> bool:
        inner = self._locate(path)
        return inner is not None and inner.is_busy

    def wait_for_locks(self) -> None:
        """Let a git command that is changing files finish, so that they are judged together with its HEAD."""

        def locks() -> Iterator[os.stat_result]:
            for path in self.dirty:
                if inner := self._locate(path):
                    yield from inner.locks()
                if checkout := self.checkouts.get(path):
                    yield from checkout.locks()

        git.wait_for(locks)

    def take_dirty(self) -> list[str]:
        """Return the work trees of this pass: those that are dirty, and those that share a repository with one."""
        mains = {self.pairs[path].main if path in self.pairs else path for path in self.dirty}
        paths, self.dirty = self.dirty | {path for path, pair in self.pairs.items() if pair.main in mains}, set()
        return sorted(paths)

    def _locate(self, path: str) -> GitFolder | None:
        return GitFolder.at(self._copy, path, self._seen_at)

    def _watch_git(self, tree: Tree, folder: str, common: str, path: str) -> None:
        pending = [join(common, "refs"), join(common, "reftable")]
        for each in (folder, common):
            self._watch(tree.folder(each), path)
        while pending:
            if tree.has_folder(each := pending.pop()):
                self._watch(tree.folder(each), path)
                pending += [f"{each}/{name}" for name, stamp in tree.listing(each).items() if stamp == FOLDER_STAMP]

    # Out of the copy.

    def collect(self, paths: Sequence[str], record: Callable[[], ChangeRecord]) -> list[Callable[[], None]]:
        """Propose what the sandbox has done in these work trees. Call what is returned once the record is saved."""
        self.find_checkouts(paths)
        found = {path: inner for path in paths if (inner := self._locate(path))}
        notes: list[Callable[[], None]] = []
        for path, inner in sorted(found.items(), key=lambda each: each[1].is_linked):
            with suppress(FileNotFoundError, NotADirectoryError):  # The sandbox is removing it.
                self._watch_git(self._copy, inner.folder, inner.common, path)
                if path not in self.pairs or self.pairs[path].main not in self.pairs:
                    self.pairs[path] = Pair(path, self._main_in_copy(inner, path))
                notes.append(self._propose(self.pairs[path], inner, record))
        for path in sorted(set(paths) - found.keys(), reverse=True):
            if (pair := self.pairs.get(path)) and pair.description:
                record().propose(RecordedChange(ChangeKind.REPOSITORY, path, "", pair.description, ""))
                notes.append(partial(self._forget, path))
            elif self._copy.has_folder(join(path, ".git/reftable")):
                self._warn(f"Commits in {self._host.root / path} cannot come out: the sandbox uses a reftable there.")
            elif self._copy.status(join(path, ".git")):
                self.dirty.add(path)  # It may not be whole yet.
        return notes

    def _forget(self, path: str) -> None:
        del self.pairs[path]

    def _main_in_copy(self, inner: GitFolder, path: str) -> str:
        if inner.is_linked:
            for each, pair in self.pairs.items():
                if pair.main == each and (other := self._locate(each)) and other.common == inner.common:
                    return each
        return path

    def _propose(self, pair: Pair, inner: GitFolder, record: Callable[[], ChangeRecord]) -> Callable[[], None]:
        path, head, is_busy = pair.path, inner.head() or pair.head, inner.is_busy
        refs = inner.refs() if pair.main == path else {}
        changes = [
            RecordedChange(ChangeKind.REF, path, name, pair.refs.get(name, ""), refs.get(name, ""))
            for name in sorted(refs.keys() | pair.refs.keys())
            if name.startswith((BRANCHES, TAGS)) and refs.get(name) != pair.refs.get(name)
        ]
        description = self._description(pair, inner)
        if description != pair.description:
            changes.insert(0, RecordedChange(ChangeKind.REPOSITORY, path, "", pair.description, description))
        if head != pair.head:
            changes.append(RecordedChange(ChangeKind.HEAD, path, pair.main, pair.head, head))
        if changes:
            main = self.pairs[pair.main]
            _count_commits(changes, self._export(main, inner, record()), set(main.users_refs.values()))
        for change in changes:
            record().propose(change)
        if changes or pair.was_busy != is_busy:
            for change in record().find(ChangeState.WAITING, ChangeKind.HEAD, path=path):
                change.why = Why.UNFINISHED if is_busy else ""
                record().save(change)

        def note() -> None:
            pair.head, pair.refs, pair.description, pair.was_busy = head, refs, description, is_busy

        return note

    def _description(self, pair: Pair, inner: GitFolder) -> str:
        """Return that of a repository which the sandbox made, and "" for one of the user's."""
        if not pair.description and (pair.head or pair.path in self.checkouts):
            return ""
        described = inner.description() if pair.main == pair.path else Description(worktree_of=pair.main)
        return json.dumps(msgspec.to_builtins(described))

    def _export(self, main: Pair, inner: GitFolder, record: ChangeRecord) -> Path:
        """Put the objects that the sandbox has made in the record's store, and return that."""
        if checkout := self.checkouts.get(main.path):
            store = git_objects.store_of(record, main.path, checkout.object_format, checkout)
        else:
            described = inner.description()
            store = git_objects.store_of(record, main.path, described.format, None)
            (store / "shallow").write_bytes(git.lines(described.shallow))
        git_objects.copy_out(inner, store, main.objects if checkout else ())
        return store

    # Into the copy.

    def bring_in(self, paths: Sequence[str], waiting: Sequence[RecordedChange], just_moved: Collection[str]) -> None:
        """Bring the user's refs, HEAD and index into the copy, where the sandbox's own do not wait."""
        for path in self._mains_first(paths):
            try:
                self._bring_in(path, waiting, just_moved)
            except (OSError, GitFailed):  # One side is in the middle of something.
                self.dirty.add(path)
        self.dirty |= {each.path for each in waiting if each.why == Why.BUSY}  # A command may end without a trace.

    def _bring_in(self, path: str, waiting: Sequence[RecordedChange], just_moved: Collection[str]) -> None:
        self.on_hold.discard(path)
        self.find_checkouts([path])
        pair, own = self.pairs.get(path), join(path, ".git")
        if path in self.checkouts:
            if not pair and not self._copy.status(own):
                self._build(path, None)
            elif pair and pair.main in self.pairs and (inner := self._locate(path)):
                self._update(pair, inner, waiting, just_moved=path in just_moved or pair.main in just_moved)
        elif self._host.status(own):
            self.dirty.add(path)  # It may not be whole yet.
        elif pair and pair.index_key:  # The user has taken it away.
            self._copy.remove(own)
            self._forget(path)

    def _mains_first(self, paths: Iterable[str]) -> list[str]:
        return sorted(paths, key=lambda path: (path in self.checkouts and self.checkouts[path].is_linked, path))

    def _mirror(self, pair: Pair, inner: GitFolder) -> Mirror:
        checkout, path = self.checkouts[pair.path], pair.path
        with Tree(checkout.common) as common:
            self._watch_git(common, "/".join(checkout.folder.relative_to(checkout.common).parts), "", path)
        left_out = sorted(each[len(path) :].lstrip("/") for each in self._left_out if is_within(each, path))
        main = pair if pair.main == path else self.pairs[pair.main]
        return Mirror(pair, main, checkout, inner, list(filter(None, left_out)))

    def _build(self, path: str, earlier: Pair | None) -> None:
        checkout, own = self.checkouts[path], join(path, ".git")
        sharing = (each for each, other in self.checkouts.items() if other.common == checkout.common)
        main = next((each for each in sharing if each in self.pairs and self.pairs[each].main == each), path)
        pair = earlier if earlier and earlier.main == main else Pair(path, main)
        try:
            if main == path:
                inner = GitFolder(self._copy, own, own)
                self._mirror(pair, inner).build()
            else:
                common = join(main, ".git")
                inner = GitFolder(self._copy, f"{common}/worktrees/{checkout.folder.name}", common)
                self._mirror(pair, inner).link(self._seen_at[0])
        except (OSError, GitFailed):
            self._copy.remove(own)
            raise
        self.pairs[path] = pair
        self._watch_git(self._copy, inner.folder, inner.common, path)

    def _update(self, pair: Pair, inner: GitFolder, waiting: Sequence[RecordedChange], *, just_moved: bool) -> None:
        mirror = self._mirror(pair, inner)
        if inner.is_busy and not mirror.has_the_same_head:
            self.on_hold.add(pair.path)
        if inner.is_busy or self.checkouts[pair.path].is_busy:
            return
        refs = {each.name for each in waiting if each.kind == ChangeKind.REF and each.path == pair.main}
        has_switched = any(each.kind == ChangeKind.HEAD and each.path == pair.path for each in waiting)
        follows = not has_switched and mirror.head not in refs
        others = [each for each in self.pairs.values() if each.main == pair.main and not (each is pair and follows)]
        in_use = {each.head for each in others}  # A branch that is checked out moves only with its index.
        if any(each.was_busy for each in others):
            in_use |= self.pairs[pair.main].refs.keys() - {pair.head}
        mirror.update(refs, in_use, follows=follows, just_moved=just_moved)


def _count_commits(changes: Sequence[RecordedChange], store: Path, known: Collection[str]) -> None:
    """Note how many commits each branch has that the user has not."""
    counts = dict.fromkeys((*known, ""), 0)
    for change in changes:
        if change.kind == ChangeKind.REF and change.name.startswith(BRANCHES):
            with suppress(GitFailed):
                if change.after not in counts:
                    asked = git.lines([change.after, *(f"^{commit}" for commit in known)])
                    listed = git.run(store, "rev-list", "--count", "--ignore-missing", "--stdin", stdin=asked)
                    counts[change.after] = int(listed)
                change.commits = counts[change.after]
