"""The one filter between a sandbox's copy and the user's folder. It judges files, and the commits that hold them."""

import hashlib
import os
import re
import stat
import unicodedata
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from enum import StrEnum
from functools import cache
from itertools import dropwhile
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from egressgate.netpolicy.docker.compose_files import FILES
from egressgate.netpolicy.sandbox.workspace import git
from egressgate.netpolicy.sandbox.workspace.git import Checkout
from egressgate.netpolicy.sandbox.workspace.mounts import users_homes
from egressgate.netpolicy.sandbox.workspace.storage import Origin, Supplied
from egressgate.netpolicy.sandbox.workspace.tree import Tree, is_within, join, lineage
from egressgate.proxy.common.governing import trace
from egressgate.proxy.common.state import ADMIN_TOKEN
from egressgate.proxy.common.trust import STATE_FOLDER

RUN_ON_HOST = (
    *(".agents", ".aider.conf.yml", ".claude", ".codex", ".continue", ".cursor", ".gemini", ".kiro", ".mcp.json"),
    *(".opencode", "opencode.json", ".roo", ".windsurf"),
    *(".devcontainer", ".devcontainer.json", ".dir-locals.el", ".exrc", ".idea", ".nvim.lua", ".vscode", ".zed"),
    *(".gitconfig", ".githooks", ".gitmodules", ".husky", ".pre-commit-config.yaml"),
    *(".lefthook.yml", "lefthook.yml", "lefthook-local.yml"),
    *(".bash_profile", ".bashrc", ".envrc", ".mise.toml", "mise.toml", ".profile", ".zprofile", ".zshrc"),
)
"""Agents, editors, git and shells run what they find under these names, with no sandbox around them."""
GOVERNING = ("egress.yaml", STATE_FOLDER, ADMIN_TOKEN, *FILES)
"""These would govern the sandboxes that are started beside them."""

MAX_VOUCHED = 2**24
"""A larger file is never taken for the user's own."""

_IGNORED_IN_NAMES = re.compile("[\u200c-\u200f\u202a-\u202e\u206a-\u206f\ufeff]|[. ]+(?=/|$)")
_LINK_MODE, _NO_FILE = "120000", "000000"


class Reason(StrEnum):
    """Why a change waits."""

    GOVERNS = "governs sandboxes"
    RUNS = "would run code on the host"
    GIT = "is part of a git folder"
    LEFT_OUT = "was left out of the copy"
    LINK = "links out of the folder"
    CONFLICT = "you changed it too"
    SWITCH = "belongs to a switch of branch that waits"
    REVIEW = "waits for review"


EXCUSED = (Reason.RUNS, Reason.LINK, Reason.GIT)
"""These do not hold back what a branch of the user's has."""
_BY_NAME = dict.fromkeys(RUN_ON_HOST, Reason.RUNS) | dict.fromkeys(GOVERNING, Reason.GOVERNS)
_BY_NAME |= {".git": Reason.GIT, "git~1": Reason.GIT}


class Hold(NamedTuple):
    path: str
    """The outermost path that is held back, which is the one to name with --include."""
    reason: Reason


class Filter:
    """The filter for one batch of changes. It looks at the user's folder as that is now."""

    def __init__(
        self,
        origin: Origin,
        host: Tree,
        links: Collection[str],
        checkouts: Sequence[Checkout],
        included: Sequence[str] = (),
    ) -> None:
        """`links` are the folder's links. `checkouts` are the repositories in it and around it."""
        self._origin, self._host, self._checkouts, self._included = origin, host, checkouts, included
        self._supplied = Supplied(origin.folder)
        self._held: dict[str, Reason] = dict.fromkeys(map(_fold, origin.left_out), Reason.LEFT_OUT)
        self._on_the_way: dict[str, Reason] = {}
        """The folders and links that lead to a held path. Only a real folder may be put there."""
        self._names: dict[str, set[str]] = {}
        self._is_git_folder, self._tips = cache(self._would_be_git_folder), cache(_tips)
        for path in origin.governing:
            self._hold(host.root / path, Reason.GOVERNS)
        in_homes = (home / name for home in users_homes() for name in RUN_ON_HOST if os.path.lexists(home / name))
        for each in (*in_homes, *(path for checkout in checkouts for path in checkout.paths_that_run())):
            self._hold(each, Reason.RUNS)
        unfollowed = set(links)
        while held := {
            link: hold for link in unfollowed if (hold := self._by_path(link)) and hold.reason is not Reason.LEFT_OUT
        }:
            unfollowed -= held.keys()
            for link, hold in held.items():
                self._hold(host.root / link, hold.reason)

    def expect(self, paths: Iterable[str]) -> None:
        """Note paths that may be about to exist, since several together can make a git folder."""
        for step in {step for path in paths for step in lineage(path)}:
            folder, _, name = step.rpartition("/")
            self._names.setdefault(folder, set()).add(_fold(name))
        self._is_git_folder.cache_clear()

    def includes(self, path: str, hold: Hold) -> bool:
        """Return whether the user has named a path that is held back. To name a folder above it is not enough."""
        return any(is_within(path, each) and is_within(each, hold.path) for each in self._included)

    def judge(self, path: str, *, is_folder: bool = False, link: str | None = None) -> Hold | None:
        """Return why nothing may be put at a path or taken from it, if there is a reason."""
        hold = self._by_path(path)
        if not hold and not is_folder and (reason := self._on_the_way.get(_fold(path))):
            hold = Hold(path, reason)
        if not hold and link is not None and not self._may_link(path, link):
            hold = Hold(path, Reason.LINK)
        return None if hold and self.includes(path, hold) else hold

    def is_users_own(self, path: str, mode: int, content: bytes | None) -> bool:
        """Return whether a branch of the user's has this file at this path, as after a switch. None is a removal."""
        if not (found := self._checkout_of(path)):
            return False
        checkout, inner = found
        with suppress(git.GitFailed):
            present = self._blob_at(checkout, path)
            if content is None:
                is_tracked = bool(checkout.commit() and checkout.git("ls-tree", "HEAD", "--", inner))
                return not is_tracked and present in self._versions(checkout, inner)
            return self._vouches(checkout, inner, _blob(checkout, mode, content), present)
        return False

    def judge_commits(self, checkout: Checkout, tips: Sequence[str], old_tip: str = "") -> Hold | None:
        """Return the first thing that is held back in the commits that no branch of the user's has yet."""
        top = "/".join(checkout.tree.relative_to(self._host.root).parts)
        changed = set(self._changes_in(checkout, tips))
        self.expect(join(top, inner) for inner, _, _ in changed)
        holds = []
        for inner, mode, blob in sorted(changed):
            path = join(top, inner)
            link = checkout.git("cat-file", "blob", blob) if mode == _LINK_MODE else None
            if not (hold := self.judge(path, link=link)):
                continue
            present = self._blob_at(checkout, path)
            old = checkout.git("ls-tree", old_tip, "--", inner).split()[:3:2] if old_tip else None
            if mode == _NO_FILE:  # The user's own change may have been rebased, or committed for them.
                is_own = present is None or old == []
            else:
                is_own = (mode, blob) in (present, tuple(old or ()))
                is_own = is_own or (self._vouches(checkout, inner, (mode, blob), present) and hold.reason in EXCUSED)
            holds += [] if is_own else [hold]
        return next(iter(holds), None)

    def _by_path(self, path: str) -> Hold | None:
        for step, folded in zip(lineage(path), lineage(_fold(path)), strict=False):
            if reason := self._held.get(folded) or _BY_NAME.get(folded.rpartition("/")[2]):
                governing = (each for each in lineage(_fold(path)) if self._governs(each))
                return Hold(step, Reason.GOVERNS if any(governing) else reason)
            if self._names and self._is_git_folder(above := step.rpartition("/")[0]):
                return Hold(above, Reason.GIT)
        return None

    def _governs(self, folded: str) -> bool:
        return Reason.GOVERNS in (self._held.get(folded), _BY_NAME.get(folded.rpartition("/")[2]))

    def _hold(self, path: Path, reason: Reason) -> None:
        """Hold back what a path leads to, and keep each step of the way there from being replaced."""
        end = Path(os.path.realpath(path))
        for step in (*(Path(step.path) for step in trace(path).steps), *end.parents, end):
            if self._host.root in step.parents:
                inner = _fold(str(step.relative_to(self._host.root)))
                (self._held if step == end or step.is_symlink() else self._on_the_way).setdefault(inner, reason)

    def _would_be_git_folder(self, folder: str) -> bool:
        def has(name: str) -> bool:
            return name.lower() in self._names.get(folder, ()) or self._host.status(join(folder, name)) is not None

        return has("HEAD") and (has("commondir") or (has("objects") and has("refs")))

    def _may_link(self, path: str, link: str) -> bool:
        """A link may lead to an ordinary place in the folder, or to what the sandbox could read anyway."""
        if "\0" in link or ".." in dropwhile("..".__eq__, PurePosixPath(link).parts):
            return False  # After a name, `..` could go back through a link that is made later.
        root = self._host.root
        target = Path(os.path.realpath((root / path).parent / link))
        if target.is_relative_to(root):
            return target == root or not self._by_path(str(target.relative_to(root)))
        if not any(target.is_relative_to(place) for place in self._origin.readable):
            return False
        with suppress(FileNotFoundError):
            return target.is_file() and all(each.stat().st_mode & stat.S_IROTH for each in (target, *target.parents))
        return not os.path.lexists(target)

    def _checkout_of(self, path: str) -> tuple[Checkout, str] | None:
        place = self._host.root / path
        around = (each for each in self._checkouts if each.tree in place.parents)
        checkout = max(around, key=lambda each: each.tree, default=None)
        return (checkout, str(place.relative_to(checkout.tree))) if checkout else None

    def _blob_at(self, checkout: Checkout, path: str) -> tuple[str, str] | None:
        if not (status := self._host.status(path)):
            return None
        is_link = stat.S_ISLNK(status.st_mode)
        content = os.fsencode(self._host.entry(path).link()) if is_link else self._host.read(path, MAX_VOUCHED)
        return _blob(checkout, status.st_mode, content)

    def _vouches(self, checkout: Checkout, inner: str, blob: tuple[str, str], present: tuple[str, str] | None) -> bool:
        """Return whether a file is the user's. What a sandbox offered first is not, until the user takes it."""
        if present:
            self._supplied.discard(present[1])
        if blob not in self._versions(checkout, inner):
            self._supplied.add(blob[1])
        return blob[1] not in self._supplied

    def _versions(self, checkout: Checkout, inner: str) -> set[tuple[str, str]]:
        """Return the mode and the id of what each of the user's branches has at a path."""
        rows = checkout.git("diff-tree", "--stdin", "-r", "-z", "--", inner, stdin=git.lines(self._tips(checkout)))
        return {(mode, blob) for path, mode, blob in _entries(rows) if path == inner}

    def _changes_in(self, checkout: Checkout, tips: Sequence[str]) -> Iterator[tuple[str, str, str]]:
        if checkout.git("for-each-ref", "--count=1", git.BRANCHES) or checkout.commit():
            commits = checkout.git("rev-list", "--stdin", "--not", "--branches", stdin=git.lines(tips))
        else:  # All of a new repository is a stranger's, as any clone is. What counts is what it checks out.
            commits = "".join(f"{each}\n" for each in _against_nothing(checkout, tips))
        words = ("diff-tree", "--stdin", "-r", "-z", "-c", "--root", "--no-renames", "--ignore-submodules=none")
        return _entries(checkout.git(*words, stdin=commits.encode()))


def _tips(checkout: Checkout) -> list[str]:
    """Return the user's branches, with the upstreams that they pull from, for `diff-tree` to list."""
    refs = checkout.refs()
    names = {each for name, ref in refs.items() if name.startswith(git.BRANCHES) for each in (name, ref.upstream)}
    return _against_nothing(checkout, [refs[name].commit for name in names & refs.keys()])


def _against_nothing(checkout: Checkout, commits: Iterable[str]) -> list[str]:
    trees = checkout.git(
        "cat-file", "--batch-check=%(objectname)", stdin=git.lines(f"{each}^{{tree}}" for each in commits)
    )
    return [f"{checkout.tree_of('')} {tree}" for tree in {line for line in trees.splitlines() if " " not in line}]


def _entries(raw: str) -> Iterator[tuple[str, str, str]]:
    """Yield the path, the new mode and the new id of each entry of `diff-tree -z`, also of a merge's."""
    fields = iter(raw.split("\0"))
    for field in fields:
        if ":" in field:  # Any other field names a commit.
            words = field[field.index(":") :].lstrip(":").split()
            yield next(fields), words[len(words) // 2 - 1], words[-2]


def _blob(checkout: Checkout, mode: int, content: bytes) -> tuple[str, str]:
    """Return the mode and the id that git would give a file."""
    git_mode = _LINK_MODE if stat.S_ISLNK(mode) else "100755" if mode & stat.S_IXUSR else "100644"
    return git_mode, hashlib.new(checkout.object_format, b"blob %d\0%s" % (len(content), content)).hexdigest()


def _fold(path: str) -> str:
    """Return a path as a file system that ignores letter case, or the ends of names, may read it."""
    return _IGNORED_IN_NAMES.sub("", unicodedata.normalize("NFD", path).casefold())
