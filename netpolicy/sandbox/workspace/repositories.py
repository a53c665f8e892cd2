"""Keeping the git folders of a copy in step with the user's repositories.

In the copy every repository has a plain `.git` folder that we build, even a submodule, and even a worktree whose main
repository is elsewhere. Only worktrees whose repository is in the folder too are linked to it. What the sandbox does
to refs and to HEAD is proposed to the record, and `history.py` decides.
"""

import hashlib
import json
import os
import re
import shutil
import stat
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import batched
from pathlib import Path

from egressgate.netpolicy.sandbox.workspace import git, git_folder, storage
from egressgate.netpolicy.sandbox.workspace.git import BRANCHES, TAGS, Checkout, GitFailed
from egressgate.netpolicy.sandbox.workspace.git_folder import GitFolder
from egressgate.netpolicy.sandbox.workspace.history import Why, store_of
from egressgate.netpolicy.sandbox.workspace.record import Change, Kind, Record, State
from egressgate.netpolicy.sandbox.workspace.tree import FOLDER_STAMP, Stamp, Tree, is_within, join, stamp_of

USERS_BRANCHES = "refs/egressgate/user/"
"""Where the copy shows a branch of the user's while the sandbox's own differs from it."""

_OBJECT = re.compile(r"objects/(?:[0-9a-f]{2}/[0-9a-f]{38,62}|pack/pack-\w+\.pack)|lfs/objects/\w\w/\w\w/[0-9a-f]{64}")
_NEVER_COPIED = re.compile(r"objects/(info/|tmp|incoming|pack/(tmp|\.tmp|multi-pack)).*|.*\.(lock|keep)")
_WORK_UNDER_WAY = re.compile(r"index|sharedindex\.\w+|sequencer|\w+_HEAD|\w+_MSG|MERGE_\w+")
_LOCK_PATIENCE = 2


@dataclass
class Pair:
    """One work tree on both sides, as it was when they were last compared. It is kept between sandboxes."""

    path: str
    main: str
    """The path of the pair that has the refs and the objects, which is this one's unless it is linked."""
    head: str = ""
    """The copy's HEAD."""
    users_state: tuple[str, str, str] = ("", "", "")
    """The user's HEAD, its commit, and a digest of what they have staged."""
    refs: dict[str, str] = field(default_factory=dict)
    users_refs: dict[str, str] = field(default_factory=dict)
    objects: dict[str, Stamp] = field(default_factory=dict)
    """The files of objects that came from the host, with their stamps in the copy."""
    config: bytes = b""
    description: str = ""
    """That of a repository which the sandbox made."""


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
        self._indexed: set[tuple[Path, str]] = set()

    def build(self, trees: Iterable[str], earlier: dict[str, Pair]) -> None:
        """Give the copy a git folder for each of the user's work trees. The sandbox is not running."""
        trees = list(trees)
        self.find_checkouts(trees)
        for path in self._mains_first(self.checkouts):
            self._build(path, earlier.get(path))
        for path in set(trees) - self.pairs.keys():
            self._copy.remove(join(path, ".git"))
            self._warn(
                f"Git will not work in {self._host.root / path}, whose .git names no repository that knows of it. "
                "If it is a worktree that was moved, run `git worktree repair` in it."
            )

    def wait_for_locks(self) -> None:
        """Let a git command that is changing files finish, so that they are judged together with its HEAD."""
        deadline = time.monotonic() + _LOCK_PATIENCE
        for path in self.dirty:
            inner, checkout = self._locate(path), self.checkouts.get(path)
            while time.monotonic() < deadline:
                locks = [self._copy.status(f"{inner.folder}/index.lock")] if inner else []
                with suppress(FileNotFoundError):
                    locks += [(checkout.folder / "index.lock").lstat()] if checkout else []
                if not any(lock and abs(time.time() - lock.st_mtime) < _LOCK_PATIENCE for lock in locks):
                    break
                time.sleep(0.01)

    def take_dirty(self) -> list[str]:
        """Return the work trees of this pass: those that are dirty, and those that share a repository with one."""
        mains = {self.pairs[path].main if path in self.pairs else path for path in self.dirty}
        paths, self.dirty = self.dirty | {path for path, pair in self.pairs.items() if pair.main in mains}, set()
        return sorted(paths, key=lambda path: (path not in self.pairs or self.pairs[path].main != path, path))

    def collect(self, paths: Sequence[str], record: Callable[[], Record]) -> list[Callable[[], None]]:
        """Propose what the sandbox has done in these work trees. Call what is returned once the record is saved."""
        self.find_checkouts(paths)
        found = {path: inner for path in paths if (inner := self._locate(path))}
        notes: list[Callable[[], None]] = []
        for path in sorted(paths, key=lambda path: path in found and found[path].folder != found[path].common):
            pair = self.pairs.get(path)
            if (inner := found.get(path)) is None:
                if pair and pair.description:
                    record().propose(Change(Kind.REPOSITORY, path, "", pair.description, ""))
                    notes.append(partial(self.pairs.pop, path))  # type: ignore[arg-type]
                elif not pair and self._copy.status(join(path, ".git")):
                    self.dirty.add(path)  # It may not be whole yet.
                continue
            self._watch_git(self._copy, inner.folder, inner.common, path)
            pair = pair or self.pairs.setdefault(path, Pair(path, self._main_of(inner, path), description="{}"))
            notes.append(self._propose(pair, inner, record))
        return notes

    def bring_in(self, paths: Sequence[str], waiting: Sequence[Change], just_moved: Collection[str]) -> None:
        """Bring the user's refs, HEAD and index into the copy, where the sandbox's own do not wait."""
        self.find_checkouts(paths)
        for path in self._mains_first(paths):
            pair, checkout = self.pairs.get(path), self.checkouts.get(path)
            self.on_hold.discard(path)
            try:
                if checkout and not pair and not self._copy.status(join(path, ".git")):
                    self._build(path, None)
                elif checkout and pair and (inner := self._locate(path)):
                    self._update(pair, checkout, inner, waiting, path in just_moved)
                elif not checkout and self._host.status(join(path, ".git")):
                    self.dirty.add(path)
                elif not checkout and pair and pair.users_state[0]:  # The user has taken it away.
                    self._copy.remove(join(path, ".git"))
                    del self.pairs[path]
            except (OSError, GitFailed):  # One side is in the middle of something.
                self.dirty.add(path)

    def is_busy(self, path: str) -> bool:
        return bool((inner := self._locate(path)) and inner.is_busy)

    def _locate(self, path: str) -> GitFolder | None:
        return GitFolder.at(self._copy, path, self._seen_at)

    def find_checkouts(self, paths: Iterable[str]) -> None:
        for path in paths:
            self.checkouts.pop(path, None)
            with suppress(OSError, GitFailed):
                if self._host.status(join(path, ".git")) and (
                    found := Checkout.at(self._host.root / path, self._host.root)
                ):
                    self.checkouts[path] = found

    def _mains_first(self, paths: Iterable[str]) -> list[str]:
        return sorted(
            paths,
            key=lambda path: ((each := self.checkouts.get(path)) is not None and each.folder != each.common, path),
        )

    def _main_of(self, inner: GitFolder, path: str) -> str:
        mains = () if inner.folder == inner.common else (each for each, pair in self.pairs.items() if pair.main == each)
        return next((each for each in mains if (other := self._locate(each)) and other.common == inner.common), path)

    def _watch_git(self, tree: Tree, folder: str, common: str, path: str) -> None:
        pending = [f"{common}/{name}".lstrip("/") for name in ("refs", "reftable")]
        for each in (folder, common):
            self._watch(tree.folder(each), path)
        while pending:
            if tree.has_folder(each := pending.pop()):
                self._watch(tree.folder(each), path)
                pending += [f"{each}/{name}" for name, stamp in tree.listing(each).items() if stamp == FOLDER_STAMP]

    # Out of the copy.

    def _propose(self, pair: Pair, inner: GitFolder, record: Callable[[], Record]) -> Callable[[], None]:
        path, changes, head, description = pair.path, [], inner.head(), pair.description
        refs = inner.refs() if pair.main == path else {}
        if description and not (pair.description == "{}" and path in self.checkouts):
            wanted = inner.description() if pair.main == path else {"worktree_of": pair.main}
            if (description := json.dumps(wanted)) != pair.description:
                changes.append(Change(Kind.REPOSITORY, path, "", pair.description.removeprefix("{}"), description))
        else:
            description = ""
        for name in sorted(refs.keys() | pair.refs.keys()):
            if name.startswith((BRANCHES, TAGS)) and refs.get(name) != pair.refs.get(name):
                changes.append(Change(Kind.REF, path, name, pair.refs.get(name, ""), refs.get(name, "")))
        if head != pair.head:
            changes.append(Change(Kind.HEAD, path, pair.main, pair.head, head))
        if changes:
            store = self._export(pair.main, inner, record())
            known = git.lines(f"^{commit}" for commit in {*self.pairs[pair.main].users_refs.values()})
            for change in changes:
                if change.kind == Kind.REF and change.name.startswith(BRANCHES) and change.after:
                    with suppress(GitFailed):
                        change.commits = int(
                            git.run(store, "rev-list", "--count", "--stdin", change.after, stdin=known)
                        )
                record().propose(change)
        if head != pair.head or self._was_busy(pair, inner):
            for change in record().find(State.WAITING, Kind.HEAD, path=path):
                change.why = Why.UNFINISHED if inner.is_busy else ""
                record().save(change)

        def note() -> None:
            pair.head, pair.refs, pair.description = head, refs, description

        return note

    def _was_busy(self, pair: Pair, inner: GitFolder) -> bool:
        return pair.path in self.on_hold and not inner.is_busy

    def _export(self, main: str, inner: GitFolder, record: Record) -> Path:
        """Put the objects that the sandbox has made in the record's store, and return that."""
        checkout, pair = self.checkouts.get(main), self.pairs[main]
        described = inner.description() if pair.description or not checkout else None
        store = store_of(record, main, str(described["format"]) if described else checkout.object_format, checkout)  # type: ignore[union-attr]
        if described and described["shallow"]:
            (store / "shallow").write_bytes(git.lines(described["shallow"]))  # type: ignore[arg-type]
        with Tree(store) as target:
            for name, _ in list(_object_files(self._copy, inner.common)):
                if name in pair.objects or not _OBJECT.fullmatch(name) or (store, name) in self._indexed:
                    continue
                with suppress(FileNotFoundError, GitFailed):  # What needs a missing or a broken object is refused.
                    source = self._copy.entry(f"{inner.common}/{name}")
                    if name.endswith(".pack"):
                        with source.open() as pack:
                            git.run(store, "index-pack", "--stdin", stdin=pack)
                    elif not (place := target.entry(name.replace("lfs/objects", "lfs"), make=True)).status():
                        source.open().close()
                        source.copy_to(place, None)
                        if not stat.S_ISREG(place.status().st_mode):  # type: ignore[union-attr]
                            place.remove()
                    self._indexed.add((store, name))
        return store

    # Into the copy.

    def _build(self, path: str, earlier: Pair | None) -> None:
        checkout, copy, own = self.checkouts[path], self._copy, join(path, ".git")
        sharing = (each for each, pair in self.pairs.items() if pair.main == each and each in self.checkouts)
        main = next((each for each in sharing if self.checkouts[each].common == checkout.common), path)
        pair, refs = Pair(path, main), checkout.refs()
        pair.users_state = self._state_of(path)
        pair.head = pair.users_state[0]
        if main == path:
            inner = GitFolder(copy, own, own)
            keeps_index = self._clear(pair, inner, earlier)
            self._copy_objects(pair, checkout, inner)
            self._copy_settings(pair, checkout, inner)
            pair.users_refs = _plain(refs)
            pair.refs = pair.refs | _moves(
                pair.refs, pair.users_refs, earlier.users_refs if pair.refs and earlier else {}, ()
            )
            pair.refs = {name: commit for name, commit in pair.refs.items() if commit}
            copy.create(f"{own}/packed-refs", git_folder.packed_refs(pair.refs))
            for name in (BRANCHES, TAGS):
                copy.folder(f"{own}/{name}", make=True)
            for name, ref in refs.items():
                if ref.target:
                    copy.create(f"{own}/{name}", git_folder.head_text(ref.target))
        else:
            common, keeps_index = join(main, ".git"), False
            inner = GitFolder(copy, f"{common}/worktrees/{checkout.folder.name}", common)
            copy.remove(own)
            copy.create(own, git.lines([f"gitdir: {self._seen_at[0]}/{inner.folder}"]))
            copy.create(f"{inner.folder}/commondir", b"../..\n")
            copy.create(f"{inner.folder}/gitdir", git.lines([f"{self._seen_at[0]}/{own}"]))
        copy.create(f"{inner.folder}/HEAD", git_folder.head_text(pair.head))
        if not keeps_index:
            inner.write(f"{inner.folder}/index", self._index_of(path, inner))
        self.pairs[path] = pair
        self._watch_both(path, checkout, inner)

    def _clear(self, pair: Pair, inner: GitFolder, earlier: Pair | None) -> bool:
        """Empty a git folder but for what the next sandbox may go on with, and return whether that has the index.

        Settings and hooks are never kept, since they would run one sandbox's code in the next, unseen.
        """
        copy, found = self._copy, self._locate(pair.path)
        present = dict(_object_files(copy, inner.common)) if earlier and found == inner else {}
        pair.objects = (
            {name: stamp for name, stamp in earlier.objects.items() if present.get(name) == stamp} if earlier else {}
        )
        goes_on = bool(earlier and earlier.head and found == inner and earlier.objects.keys() <= present.keys())
        refs = inner.refs() if goes_on else {}
        pair.refs = {name: commit for name, commit in refs.items() if name.startswith(("refs/remotes/", "refs/stash"))}
        head = inner.head() if goes_on else ""
        keeps_index = bool(earlier and (head, refs.get(head, head), earlier.users_state[2]) == pair.users_state)
        keeps_index = keeps_index and inner.has_a_whole_index()
        if not present:
            copy.remove(inner.folder)
        for name in copy.listing(inner.folder):
            if not (
                name in ("objects", "lfs")
                or (name == "logs" and goes_on)
                or (keeps_index and _WORK_UNDER_WAY.fullmatch(name))
            ):
                copy.remove(f"{inner.folder}/{name}")
        for name in present.keys() - pair.objects.keys():
            if not goes_on or _NEVER_COPIED.fullmatch(name) or (earlier and name in earlier.objects):
                copy.remove(f"{inner.common}/{name}")
        return keeps_index

    def _copy_objects(self, pair: Pair, checkout: Checkout, inner: GitFolder) -> None:
        self._copy.folder(f"{inner.common}/objects/pack", make=True)
        with Tree(checkout.common) as source:
            names = [name for name, _ in _object_files(source, "") if name not in pair.objects]
            # Git takes a pack into use when it finds the index.
            for name in sorted(names, key=lambda name: (name.endswith(".idx"), name)):
                if not _NEVER_COPIED.fullmatch(name):
                    with suppress(FileNotFoundError):
                        pair.objects[name] = self._put(source, name, f"{inner.common}/{name}")
        if (checkout.common / "objects/info/alternates").exists() and not pair.config:
            self._copy_borrowed_objects(checkout, inner)

    def _copy_borrowed_objects(self, checkout: Checkout, inner: GitFolder) -> None:
        """Copy what the repository needs of another's objects, and none of the rest."""
        scratch = self._scratch(checkout)
        wanted = git.lines({ref.commit for ref in checkout.refs().values()} | {checkout.tree_of(checkout.commit())})
        name = git.run(scratch, "pack-objects", "--revs", "--quiet", f"{scratch}/pack", stdin=wanted).strip()
        with Tree(scratch) as source:
            for file in (f"pack-{name}.pack", f"pack-{name}.idx"):
                self._put(source, file, f"{inner.common}/objects/pack/{file}")

    def _copy_settings(self, pair: Pair, checkout: Checkout, inner: GitFolder) -> None:
        pair.config = _config_of(checkout)
        self._copy.create(f"{inner.common}/config", pair.config)
        with Tree(checkout.common) as source:
            has_own_stash = "refs/stash" in pair.refs
            folders = ("hooks", "info", *["logs"] * (not has_own_stash))
            names = [f"{folder}/{name}" for folder in folders for name, _ in source.files(folder)]
            for name in (*names, "shallow"):
                with suppress(FileNotFoundError):
                    if not name.endswith(".sample") and (source.status(name)):
                        self._put(source, name, f"{inner.common}/{name}")
        self._copy.folder(f"{inner.common}/hooks", make=True)

    def _put(self, source: Tree, name: str, path: str) -> Stamp:
        """Copy a file into the copy, where it appears whole, and return its stamp there."""
        target = self._copy.entry(path, make=True)
        draft = target._replace(name="tmp_egressgate")
        draft.remove()
        source.entry(name).copy_to(draft, self._copy.owner)
        draft.move_to(target)
        return stamp_of(target.status()) or 1

    def _update(
        self, pair: Pair, checkout: Checkout, inner: GitFolder, waiting: Sequence[Change], just_moved: bool
    ) -> None:
        path, state, main = pair.path, self._state_of(pair.path), self.pairs[pair.main]
        self._watch_both(path, checkout, inner)
        own_commit = main.refs.get(pair.head, "") if pair.head.startswith("refs/") else pair.head
        if inner.is_busy or checkout.is_busy:
            self.on_hold |= {path} if inner.is_busy and (pair.head, own_commit) != state[:2] else set()
            pair.users_state = pair.users_state if pair.users_state[0] else state
            return
        waits = {each.name for each in waiting if each.kind == Kind.REF and each.path == pair.main}
        follows = state[0] not in waits and not any(each.kind == Kind.HEAD and each.path == path for each in waiting)
        users_refs = _plain(checkout.refs())
        # A branch that is checked out moves only with its index.
        in_use = {
            each.head for each in self.pairs.values() if each.main == pair.main and not (each is pair and follows)
        }
        moves = _moves(main.refs, users_refs, main.users_refs, waits | in_use)
        shown = {
            USERS_BRANCHES + name.removeprefix(BRANCHES): users_refs.get(name, "")
            for name in waits
            if name.startswith(BRANCHES)
        }
        shown = {name: "" for name in main.refs if name.startswith(USERS_BRANCHES)} | shown
        moves |= {name: commit for name, commit in shown.items() if main.refs.get(name, "") != commit}
        restaged = state[2] != pair.users_state[2] and not just_moved and bool(pair.users_state[0])
        needs_index = follows and ((pair.head, own_commit) != state[:2] or restaged)
        if moves or needs_index:
            self._copy_objects(main, checkout, inner)
        with ExitStack() as locks:
            if needs_index:
                locks.enter_context(inner.replacing(f"{inner.folder}/HEAD", git_folder.head_text(state[0])))
                locks.enter_context(inner.replacing(f"{inner.folder}/index", self._index_of(path, inner)))
                if inner.head() != pair.head or inner.refs() != main.refs:
                    raise FileExistsError
            if moves:
                inner.move_refs(moves, main.refs)
                main.refs = {name: commit for name, commit in (main.refs | moves).items() if commit}
        pair.head, pair.users_state, main.users_refs = state[0] if needs_index else pair.head, state, users_refs
        if pair is main and pair.config and (config := _config_of(checkout)) != pair.config:
            if self._copy.read(f"{inner.common}/config") == pair.config:
                inner.write(f"{inner.common}/config", config)
            pair.config = config

    def _watch_both(self, path: str, checkout: Checkout, inner: GitFolder) -> None:
        self._watch_git(self._copy, inner.folder, inner.common, path)
        with Tree(checkout.common) as common:
            self._watch_git(common, "/".join(checkout.folder.relative_to(checkout.common).parts), "", path)

    def _state_of(self, path: str) -> tuple[str, str, str]:
        checkout = self.checkouts[path]
        commit = checkout.commit()
        staged = f"{checkout.staged(commit)}{self.tracked_but_left_out(path)}"
        return checkout.head(), commit, hashlib.sha256(os.fsencode(staged)).hexdigest()

    def tracked_but_left_out(self, path: str) -> list[str]:
        """Return the files that git tracks in a work tree and the copy lacks, by their paths in that tree."""
        names = sorted(
            each[len(path) :].lstrip("/") for each in self._left_out if is_within(each, path) and each != path
        )
        batches = (self.checkouts[path].git("ls-files", "-z", "--", *batch) for batch in batched(names, 500))
        return [name for listed in batches for name in listed.split("\0")[:-1]]

    def _index_of(self, path: str, inner: GitFolder) -> bytes | None:
        """Return the user's index, in which what was left out is marked so that git does not take it for deleted."""
        checkout = self.checkouts[path]
        if not (checkout.folder / "index").exists():
            return None
        index, names = (checkout.folder / "index").read_bytes(), self.tracked_but_left_out(path)
        shared = list(checkout.folder.glob("sharedindex.*"))
        if not (names or shared):
            return index
        scratch = self._scratch(checkout)
        for file in shared:
            shutil.copy(file, scratch)
        (scratch / "index").write_bytes(index)
        git.run(
            scratch,
            "update-index",
            "--no-split-index",
            "--skip-worktree",
            "-z",
            "--stdin",
            stdin=git.lines(names, "\0"),
        )
        return (scratch / "index").read_bytes()

    def _scratch(self, checkout: Checkout) -> Path:
        storage.remove(scratch := self._copy.root.with_name("scratch.git"))
        return git.bare(scratch, checkout.object_format, checkout)


def _plain(refs: dict[str, git.Ref]) -> dict[str, str]:
    return {name: ref.commit for name, ref in refs.items() if not (ref.target or name.startswith("refs/egressgate"))}


def _moves(
    own: dict[str, str], users: dict[str, str], users_before: dict[str, str], staying: Collection[str]
) -> dict[str, str]:
    """Return how the copy's refs must change. Branches and tags follow the user's, and others only when those move."""
    return {
        name: users.get(name, "")
        for name in own.keys() | users.keys()
        if own.get(name) != users.get(name)
        and name not in staying
        and (name.startswith((BRANCHES, TAGS)) or users.get(name) != users_before.get(name))
        and not (name == "refs/stash" and name in own)
    }


def _object_files(tree: Tree, common: str) -> Iterator[tuple[str, Stamp]]:
    for folder in ("objects", "lfs/objects"):
        yield from ((f"{folder}/{name}", stamp) for name, stamp in tree.files(join(common, folder)))


def _config_of(checkout: Checkout) -> bytes:
    own = git_folder.without_credentials(checkout.own_config)
    return git_folder.config_text([*git_folder.personal(checkout.users_config), *own, ("core.bare", "false")])
