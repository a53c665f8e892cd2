"""Building the git folder of one work tree in the copy, and keeping it like the user's.

In the copy every repository has a plain `.git` folder, even a submodule, and even a worktree whose main repository is
elsewhere. Only worktrees whose repository is in the folder too are linked to it.
"""

import hashlib
import os
import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack, suppress
from itertools import batched

from msgspec import Struct, field

from egressgate.netpolicy.sandbox.workspace import git, git_folder, git_objects, git_writes
from egressgate.netpolicy.sandbox.workspace.entry import EntryStamp, stamp_of
from egressgate.netpolicy.sandbox.workspace.git import BRANCHES, TAGS, Checkout
from egressgate.netpolicy.sandbox.workspace.git_folder import GitFolder
from egressgate.netpolicy.sandbox.workspace.tree import Tree, join

USERS_BRANCHES = "refs/egressgate/user/"
"""Where the copy shows a branch of the user's while the sandbox's own differs from it."""

_STASH, _STASH_LOG = "refs/stash", "logs/refs/stash"
_WORK_UNDER_WAY = re.compile(r"index|sharedindex\.\w+|\w+_HEAD|\w+_MSG|MERGE_\w+")
_MAX_LOG = 2**26


class Pair(Struct):
    """One work tree on both sides, as it was when they were last compared. It is kept between sandboxes."""

    path: str
    main: str
    """The path of the pair that has the refs and the objects, which is this one's unless it is linked."""
    head: str = ""
    """The copy's HEAD. It is emptied to keep the next sandbox from going on with this one's work."""
    was_busy: bool = False
    refs: dict[str, str] = field(default_factory=dict)
    users_refs: dict[str, str] = field(default_factory=dict)
    objects: dict[str, EntryStamp] = field(default_factory=dict)
    """The files of objects that came from the host, with their stamps in the copy."""
    packed_tips: list[str] = field(default_factory=list)
    """The commits whose borrowed objects the copy has."""
    config: bytes = b""
    description: str = ""
    """That of a repository which the sandbox made."""
    index_key: str = ""
    """What the next two were worked out from."""
    left_out: list[str] = field(default_factory=list)
    """The files that git tracks and the copy lacks."""
    staged: str = ""
    """A digest of what the user has staged."""
    staged_in_copy: str = ""
    """What that was when the copy was last given their index."""


class Mirror:
    """The user's side of a pair as it is now, and the ways to bring that into the copy."""

    def __init__(self, pair: Pair, main: Pair, checkout: Checkout, inner: GitFolder, left_out: Sequence[str]) -> None:
        """`left_out` has the paths in this work tree that the copy lacks."""
        self._pair, self._main, self._checkout, self._inner, self._copy = pair, main, checkout, inner, inner.copy
        every = checkout.refs()
        self._symbolic = {name: ref.target for name, ref in every.items() if ref.target}
        self._refs = {name: ref.commit for name, ref in every.items() if not ref.target and _is_shown(name)}
        self.head = checkout.head()
        self._commit = _commit_at(self.head, self._refs)
        self._look_at_index(left_out)

    @property
    def has_the_same_head(self) -> bool:
        return (self._pair.head, _commit_at(self._pair.head, self._main.refs)) == (self.head, self._commit)

    def build(self) -> None:
        """Make a plain git folder. It keeps what an earlier sandbox staged, stashed or fetched, if the pair has one."""
        pair, own = self._pair, self._inner.folder
        kept = self._clear()
        index = None if "index" in kept else self._index()
        self._copy_objects()
        self._copy_settings(with_stash=_STASH not in pair.refs)
        pair.refs = _moved({_STASH: self._refs.get(_STASH, "")} | pair.refs, self._moves(staying=()))
        self._copy.create(f"{own}/packed-refs", git_folder.packed_refs(pair.refs))
        for name in ("objects/pack", BRANCHES, TAGS):
            self._copy.folder(f"{own}/{name}".rstrip("/"), make=True)
        for name, target in self._symbolic.items():
            self._copy.create(f"{own}/{name}", git_folder.head_text(target))
        self._finish(index)

    def link(self, seen_at: str) -> None:
        """Make a linked worktree's git folder. The sandbox has the copy at the path `seen_at`."""
        pointer, folder, index = join(self._pair.path, ".git"), self._inner.folder, self._index()
        self._copy_objects()
        self._copy.remove(pointer)
        self._copy.remove(folder)
        self._copy.create(pointer, git.lines([f"gitdir: {seen_at}/{folder}"]))
        self._copy.create(f"{folder}/commondir", b"../..\n")
        self._copy.create(f"{folder}/gitdir", git.lines([f"{seen_at}/{pointer}"]))
        self._finish(index)

    def update(self, waiting: Collection[str], in_use: Collection[str], *, follows: bool, just_moved: bool) -> None:
        """Move the copy's refs, but for those that are `waiting` or `in_use`. If it `follows`, move HEAD and the index.

        Raise `FileExistsError` if the sandbox has moved something since it was last looked at.
        """
        pair, main, inner = self._pair, self._main, self._inner
        moves = self._moves(staying={*waiting, *in_use}) | self._shown_beside(waiting)
        is_restaged = pair.staged_in_copy not in ("", pair.staged) and not just_moved
        needs_index = follows and (is_restaged or not self.has_the_same_head)
        index = self._index() if needs_index else None
        if moves or needs_index:
            self._copy_objects()
        with ExitStack() as locks:
            if needs_index:
                locks.enter_context(git.replacing(self._copy, f"{inner.folder}/HEAD", git_folder.head_text(self.head)))
                locks.enter_context(git.replacing(self._copy, f"{inner.folder}/index", index))
                if inner.head() != pair.head or inner.refs() != main.refs:
                    raise FileExistsError
            if moves:
                inner.move_refs(moves, main.refs)
                main.refs = _moved(main.refs, moves)
        if needs_index:
            pair.head = self.head
        pair.staged_in_copy, main.users_refs = pair.staged, self._refs
        self._update_config()

    def _finish(self, index: bytes | None) -> None:
        if index:
            self._copy.create(f"{self._inner.folder}/index", index)
        self._copy.create(f"{self._inner.folder}/HEAD", git_folder.head_text(self.head))
        self._pair.head, self._pair.staged_in_copy = self.head, self._pair.staged
        self._pair.users_refs, self._pair.description, self._pair.was_busy = self._refs, "", False

    def _moves(self, staying: Collection[str]) -> dict[str, str]:
        """Return how the copy's refs must change. Branches and tags are the user's; others move when theirs do."""
        own, users, users_before = self._main.refs, self._refs, self._main.users_refs
        return {
            name: users.get(name, "")
            for name in (own.keys() | users.keys()) - {_STASH, *staying}
            if own.get(name) != users.get(name)
            and (name.startswith((BRANCHES, TAGS)) or users.get(name) != users_before.get(name))
        }

    def _shown_beside(self, waiting: Collection[str]) -> dict[str, str]:
        """Return the moves that show the user's side of each branch that waits, and of no other."""
        own = self._main.refs
        shown = {name: "" for name in own if name.startswith(USERS_BRANCHES)}
        for name in waiting:
            if name.startswith(BRANCHES):
                shown[USERS_BRANCHES + name.removeprefix(BRANCHES)] = self._refs.get(name, "")
        return {name: commit for name, commit in shown.items() if own.get(name, "") != commit}

    def _clear(self) -> set[str]:
        """Empty the git folder but for what the next sandbox may go on with, and return the names that stay.

        Settings and hooks never stay, since they would run one sandbox's code in the next, unseen.
        """
        pair, inner, copy = self._pair, self._inner, self._copy
        if not (pair.objects and copy.has_folder(inner.folder)):
            copy.remove(inner.folder)
        refs = inner.refs()
        own_stash = {_STASH: refs[_STASH]} if refs.get(_STASH) not in (None, pair.users_refs.get(_STASH)) else {}
        kept = {"objects", "lfs"}
        if self._clear_objects(has_stash=bool(own_stash)):
            fetched = {name: commit for name, commit in refs.items() if name.startswith("refs/remotes/")}
            pair.users_refs = {name: commit for name, commit in pair.users_refs.items() if name in fetched}
            pair.refs = fetched | own_stash
            is_unmoved = (inner.head(), _commit_at(self.head, refs)) == (self.head, self._commit)
            if is_unmoved and pair.staged_in_copy == pair.staged and inner.has_a_whole_index():
                kept |= set(filter(_WORK_UNDER_WAY.fullmatch, copy.listing(inner.folder)))
        else:
            pair.refs, pair.users_refs = {}, {}
        stash_log = copy.read(f"{inner.folder}/{_STASH_LOG}", _MAX_LOG)
        for name in set(os.listdir(copy.folder(inner.folder, make=True))) - kept:  # noqa: PTH208 - It is a descriptor.
            copy.remove(f"{inner.folder}/{name}")
        if _STASH in pair.refs:
            copy.create(f"{inner.folder}/{_STASH_LOG}", stash_log)
        return kept

    def _clear_objects(self, *, has_stash: bool) -> bool:
        """Remove the files of objects that the next sandbox must not have, and return whether the last one's stay.

        They cannot once a `git gc` on either side has taken away files that they may build on. But the copy still has
        what the user's has removed, and it keeps that for as long as a stash may need it.
        """
        pair, present = self._pair, git_objects.files_in(self._copy, self._inner.common)
        with Tree(self._checkout.common) as source:
            users = git_objects.files_in(source, "")
        intact = {name for name, stamp in pair.objects.items() if present.get(name) == stamp}
        dropped = {name for name in pair.objects.keys() - users.keys() if not name.startswith(git_objects.BORROWED)}
        goes_on = bool(pair.head) and pair.objects.keys() <= present.keys() and (has_stash or not dropped)
        if any(name.startswith(git_objects.BORROWED) for name in pair.objects.keys() - intact):
            pair.packed_tips = []
        staying = set(filter(git_objects.holds_objects, present)) if goes_on else intact - dropped
        for name in present.keys() - staying:
            self._copy.remove(f"{self._inner.common}/{name}")
        pair.objects = {name: pair.objects[name] for name in intact & staying}
        return goes_on

    def _copy_objects(self) -> None:
        main = self._main
        git_objects.copy_in(self._checkout, self._inner, main.objects)
        tips = {*self._refs.values(), self._commit} - {"", *main.packed_tips}
        if tips and git_objects.borrows(self._checkout):
            git_objects.pack_in(self._checkout, self._inner, tips, main.packed_tips, main.objects)
            main.packed_tips = [*main.packed_tips, *tips]

    def _copy_settings(self, *, with_stash: bool) -> None:
        own, copy = self._inner.folder, self._copy
        self._pair.config = self._config()
        copy.create(f"{own}/config", self._pair.config)
        with Tree(self._checkout.common) as common, Tree(self._checkout.folder) as folder:
            names = [f"{place}/{name}" for place in ("hooks", "info") for name, _ in common.files(place)]
            if (self._checkout.common / "hooks").is_symlink():
                names.append("hooks")
            else:
                copy.folder(f"{own}/hooks", make=True)
            wanted = [(common, name) for name in (*names, "shallow") if not name.endswith(".sample")]
            for source, name in (*wanted, (folder, git_writes.PATTERNS)):
                with suppress(FileNotFoundError):
                    if source.status(name):
                        git_objects.put(source, name, copy, f"{own}/{name}")
            logs = {_STASH_LOG: common} if with_stash else {}
            if not git_objects.borrows(self._checkout):  # Otherwise the copy lacks the commits that only this names.
                logs["logs/HEAD"] = folder
            for name, source in logs.items():
                if log := os.fsdecode(source.read(name, _MAX_LOG)):  # It quotes the URLs that were pulled from.
                    copy.create(f"{own}/{name}", os.fsencode(git_folder.without_logins(log)))

    def _config(self) -> bytes:
        own = git_folder.without_credentials(self._checkout.own_config)
        return git_folder.config_text([*own, *git_folder.personal(self._checkout.config), ("core.bare", "false")])

    def _update_config(self) -> None:
        """Pass on a change to the user's settings, unless the sandbox has changed its own."""
        path, given = f"{self._inner.common}/config", self._pair.config
        if given and (config := self._config()) != given and self._copy.read(path) == given:
            with git.replacing(self._copy, path, config):
                self._pair.config = config

    def _look_at_index(self, left_out: Sequence[str]) -> None:
        pair, checkout = self._pair, self._checkout
        with Tree(checkout.folder) as folder:
            key = _digest(stamp_of(folder.status("index")), self._commit, left_out)
        if key != pair.index_key:
            listings = (checkout.git("ls-files", "-z", "--stage", "--", *names) for names in batched(left_out, 500))
            entries = (entry.partition("\t") for listing in listings for entry in listing.split("\0"))
            pair.left_out = [name for about, _, name in entries if about.endswith(" 0")]
            pair.staged, pair.index_key = _digest(checkout.staged(self._commit), pair.left_out), key

    def _index(self) -> bytes | None:
        return git_writes.for_the_copy(self._checkout, self._pair.left_out)


def _is_shown(name: str) -> bool:
    return git_folder.is_ref_name(name) and not name.startswith("refs/egressgate")


def _commit_at(head: str, refs: Mapping[str, str]) -> str:
    return refs.get(head, "") if head.startswith("refs/") else head


def _moved(refs: dict[str, str], moves: dict[str, str]) -> dict[str, str]:
    return {name: commit for name, commit in (refs | moves).items() if commit}


def _digest(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()
