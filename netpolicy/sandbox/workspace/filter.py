"""The one filter between a sandbox's copy and the user's folder. It judges files, and the commits that hold them."""

import hashlib
import os
import re
import stat
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from enum import StrEnum
from functools import cache, cached_property, lru_cache
from itertools import batched, dropwhile
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from msgspec import Struct

from egressgate.netpolicy.docker.compose_files import FILES
from egressgate.netpolicy.sandbox.workspace import git
from egressgate.netpolicy.sandbox.workspace.git import BRANCHES, Checkout
from egressgate.netpolicy.sandbox.workspace.mounts import users_homes
from egressgate.netpolicy.sandbox.workspace.storage import ChangeSource, Supplied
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

_COMMITTED = "-committed"
"""Marks the id of a file that the user wrote, but that only a sandbox has put on a branch."""
_IGNORED_IN_NAMES = re.compile("[\u200c-\u200f\u202a-\u202e\u206a-\u206f\ufeff]")

_LINK_MODE, _SUBMODULE_MODE, _NO_FILE = "120000", "160000", "000000"
_COMMITS_AT_ONCE = 2000


type CommittedEdit = tuple[str, Blob | None]
"""A path from the repository's top, and what is put there. None is a removal."""


class Blob(Struct, frozen=True):
    mode: str
    id: str

    @classmethod
    def of(cls, checkout: Checkout, mode: int, content: bytes) -> "Blob":
        """Return the mode and the id that git would give a file."""
        plain = "100755" if mode & stat.S_IXUSR else "100644"
        digest = hashlib.new(checkout.object_format, b"blob %d\0%s" % (len(content), content))
        return cls(_LINK_MODE if stat.S_ISLNK(mode) else plain, digest.hexdigest())

    @property
    def is_a_submodule(self) -> bool:
        return self.mode == _SUBMODULE_MODE

    def link(self, checkout: Checkout) -> str | None:
        return checkout.git("cat-file", "blob", self.id) if self.mode == _LINK_MODE else None


_IN_NO_COMMIT = Blob(_NO_FILE, _NO_FILE)
"""This stands for a folder, or for a file that cannot be read whole."""


class HoldReason(StrEnum):
    """Why a change waits."""

    GOVERNS = "governs sandboxes"
    RUNS = "would run code on the host"
    GIT = "is part of a git folder"
    LEFT_OUT = "was left out of the copy"
    LINK = "links out of the folder"
    CONFLICT = "you changed it too"
    SWITCH = "belongs to a switch of branch that waits"
    REVIEW = "waits for review"


EXCUSED = (HoldReason.RUNS, HoldReason.LINK, HoldReason.GIT)
"""These do not hold back what a branch of the user's has."""
_BY_NAME = dict.fromkeys(RUN_ON_HOST, HoldReason.RUNS) | dict.fromkeys(GOVERNING, HoldReason.GOVERNS)
_BY_NAME |= {".git": HoldReason.GIT, "git~1": HoldReason.GIT}


class Hold(NamedTuple):
    path: str
    """The outermost path that is held back, which is the one to name with --include."""
    reason: HoldReason


class ChangeFilter:
    """The filter for one batch of changes. It looks at the user's folder as that is now."""

    def __init__(
        self,
        origin: ChangeSource,
        host: Tree,
        links: Collection[str],
        checkouts: Sequence[Checkout],
        included: Sequence[str] = (),
    ) -> None:
        """`links` are the folder's links. `checkouts` are the repositories in it and around it."""
        self._origin, self._host, self._checkouts, self._included = origin, host, checkouts, included
        self._supplied = Supplied(origin.folder)
        self._held: dict[str, HoldReason] = dict.fromkeys(map(_fold, origin.left_out), HoldReason.LEFT_OUT)
        self._on_the_way: dict[str, HoldReason] = {}
        """The folders and links that lead to a held path. Only a real folder may be put there."""
        self._expected: dict[str, set[str]] = {}
        self._is_git_folder = cache(self._would_be_git_folder)
        self._branches = cache(Snapshots.of_branches)
        self._head = cache(lambda checkout: Snapshots(checkout, ["HEAD"]))
        for path in origin.governing:
            self._hold(host.root / path, HoldReason.GOVERNS)
        in_homes = (home / name for home in users_homes() for name in RUN_ON_HOST if os.path.lexists(home / name))
        for each in {*in_homes, *(path for checkout in checkouts for path in checkout.paths_that_run())}:
            self._hold(each, HoldReason.RUNS)
        self._hold_targets(set(links))

    def expect(self, paths: Iterable[str]) -> None:
        """Note paths that may be about to exist, since several together can make a git folder."""
        for step in {step for path in paths for step in lineage(path)}:
            folder, _, name = _fold(step).rpartition("/")
            self._expected.setdefault(folder, set()).add(name)
        self._is_git_folder.cache_clear()

    def includes(self, path: str, hold: Hold) -> bool:
        """Return whether the user has named a path that is held back. To name a folder above it is not enough."""
        return any(is_within(path, each) and is_within(each, hold.path) for each in self._included)

    def judge(self, path: str, *, is_folder: bool = False, link: str | None = None) -> Hold | None:
        """Return why nothing may be put at a path or taken from it, if there is a reason."""
        hold = self._by_name(path) or self._in_a_git_folder(path)
        if not hold and not is_folder and (reason := self._on_the_way.get(_fold(path))):
            hold = Hold(path, reason)
        if not hold and link is not None and not self._may_link(path, link):
            hold = Hold(path, HoldReason.LINK)
        return None if hold and self.includes(path, hold) else hold

    def is_users_own(self, path: str, mode: int, content: bytes | None) -> bool:
        """Return whether a branch of the user's has this file at this path, as after a switch. None is a removal."""
        around = (each for each in self._checkouts if each.tree in (self._host.root / path).parents)
        if checkout := max(around, key=lambda each: each.tree, default=None):
            with suppress(git.GitFailed):
                if content is not None:
                    return self._vouches(checkout, path, Blob.of(checkout, mode, content))
                return self._has_left_with_a_branch(checkout, path)
        return False

    def judge_commits(self, checkout: Checkout, tips: Collection[str], replaced: Collection[str]) -> dict[str, Hold]:
        """Return what is held back in each commit that no branch has yet, or in those that lead to it.

        The tips may be a rebase of the `replaced` ones, and the edits that it repeats are the user's own.
        """
        commits = new_commits(checkout, tips)
        edits = edits_in(checkout, commits)
        held = self._judge_edits(checkout, {edit for _, edit in edits}, may_remove=False)
        if held and replaced:
            for _, edit in edits_in(checkout, left_behind(checkout, replaced, tips)):
                held.pop(edit, None)
        holds = {commit: held[edit] for commit, edit in reversed(edits) if edit in held}
        for commit, parents in commits.items():
            if inherited := next(filter(None, map(holds.get, parents)), None):
                holds.setdefault(commit, inherited)
        return holds

    def judge_move(self, checkout: Checkout, old: str, new: str) -> Hold | None:
        """Return what is held back between a ref's two tips. A reset or a merge needs no new file to change one."""
        held = self._judge_edits(checkout, edits_between(checkout, old, new), may_remove=True)
        return min(held.values(), default=None)

    def judge_new_repository(self, top: str, settings: git.Config) -> Hold | None:
        """Return the files that have come out as plain ones, and that would be hooks once `top` was a work tree."""
        for program in git.programs_in(settings):
            path = os.path.normpath(join(top, program))
            is_relative = not PurePosixPath(program).is_absolute()
            if is_relative and os.path.lexists(self._host.root / path) and path not in self._included:
                return Hold(path, HoldReason.RUNS)
        return None

    # Paths.

    def _hold(self, path: Path, reason: HoldReason) -> None:
        """Hold back what a path leads to, and keep each step of the way there from being replaced."""
        end, root = Path(os.path.realpath(path)), self._host.root
        if end == root:
            self._held.setdefault("", reason)
        for step in (*(Path(step.path) for step in trace(path).steps), *end.parents, end):
            if root in step.parents:
                held = self._held if step == end or step.is_symlink() else self._on_the_way
                held.setdefault(_fold(str(step.relative_to(root))), reason)

    def _hold_targets(self, links: set[str]) -> None:
        """Hold back what each link that is held back leads to. That may have links of its own."""
        while links:
            holds = ((link, self._by_name(link)) for link in links)
            found = {link: hold.reason for link, hold in holds if hold and hold.reason is not HoldReason.LEFT_OUT}
            if not found:
                return
            for link, reason in found.items():
                self._hold(self._host.root / link, reason)
            links -= found.keys()

    def _by_name(self, path: str) -> Hold | None:
        holds = []
        for step in lineage(path):
            folded = _fold(step)
            reasons = (self._held.get(folded), _BY_NAME.get(folded.rpartition("/")[2]), self._held.get(""))
            holds += [Hold(step, reason) for reason in reasons if reason]
        if not holds:
            return None
        every = {hold.reason for hold in holds}
        strictest = next((each for each in (HoldReason.GOVERNS, HoldReason.LEFT_OUT) if each in every), holds[0].reason)
        return Hold(holds[0].path, strictest)

    def _is_withheld(self, path: str) -> bool:
        steps = [*map(_fold, lineage(path))]
        return STATE_FOLDER in steps[-1].split("/") or HoldReason.LEFT_OUT in map(self._held.get, steps)

    def _in_a_git_folder(self, path: str) -> Hold | None:
        for step in lineage(path):
            if self._is_git_folder(above := step.rpartition("/")[0]):
                return Hold(above or step, HoldReason.GIT)
        return None

    def _would_be_git_folder(self, folder: str) -> bool:
        expected = self._expected.get(_fold(folder), ())

        def has(name: str) -> bool:
            return name.lower() in expected or os.path.lexists(self._host.root / folder / name)

        return has("HEAD") and (has("commondir") or (has("objects") and has("refs")))

    def _may_link(self, path: str, link: str) -> bool:
        """A link may lead to an ordinary place in the folder, or to a file that the sandbox could read anyway."""
        if "\0" in link or ".." in dropwhile("..".__eq__, PurePosixPath(link).parts):
            return False  # After a name, `..` could go back through a link that is made later.
        root = self._host.root
        target = Path(os.path.realpath((root / path).parent / link))
        if target.is_relative_to(root):
            inner = "/".join(target.relative_to(root).parts)
            return not (self._by_name(inner) or self._in_a_git_folder(join(inner, "HEAD")))
        if not any(target.is_relative_to(place) for place in self._origin.readable):
            return False
        try:
            modes = [each.stat().st_mode for each in (target, *target.parents)]
        except OSError as error:
            return isinstance(error, FileNotFoundError)  # Only the sandbox's image has it.
        return stat.S_ISREG(modes[0]) and all(mode & stat.S_IROTH for mode in modes)

    # Contents.

    def _judge_edits(
        self, checkout: Checkout, edits: Collection[CommittedEdit], *, may_remove: bool
    ) -> dict[CommittedEdit, Hold]:
        """Return the edits that are held back, but for those that the user's folder or one of their branches has."""
        top = "/".join(checkout.tree.relative_to(self._host.root).parts)
        self.expect(join(top, inner) for inner, blob in edits if blob)
        held: dict[CommittedEdit, Hold] = {}
        for inner, blob in edits:
            path = join(top, inner)
            link = blob.link(checkout) if blob else None
            hold = self.judge(path, is_folder=blob is None or blob.is_a_submodule, link=link)
            if not hold:
                continue
            if blob == self._blob_at(checkout, path):
                if not blob or blob in self._branches(checkout).at(*self._place_in(checkout, path)):
                    continue
                if self._is_withheld(path):  # It is a right guess, which would have git track a secret or the state.
                    held[inner, blob] = hold
                else:
                    self._supplied.add(blob.id + _COMMITTED)
            elif not ((blob or may_remove) and self._vouches(checkout, path, blob) and hold.reason in EXCUSED):
                held[inner, blob] = hold
        return held

    def _vouches(self, checkout: Checkout, path: str, blob: Blob | None) -> bool:
        """Return whether a branch of the user's has a version. What a sandbox offered first counts once they use it."""
        if present := self._blob_at(checkout, path):
            self._supplied.discard(present.id)
        if blob in self._branches(checkout).at(*self._place_in(checkout, path)):
            return blob is None or blob.id not in self._supplied
        if blob:
            self._supplied.add(blob.id)
        return False

    def _has_left_with_a_branch(self, checkout: Checkout, path: str) -> bool:
        """Return whether HEAD has no such file, and the user has put the one that is there on another branch."""
        place, present = self._place_in(checkout, path), self._blob_at(checkout, path)
        if present and present.id + _COMMITTED in self._supplied:
            return False
        return not any(self._head(checkout).at(*place)) and present in self._branches(checkout).at(*place)

    def _place_in(self, checkout: Checkout, path: str) -> tuple[str, str]:
        """Return a path as a repository names it, and the folder for all of which git may as well be asked."""
        place, hold = self._host.root / path, self._by_name(path)
        top = self._host.root / hold.path if hold else place
        inner = str(place.relative_to(checkout.tree))
        return inner, str(top.relative_to(checkout.tree)) if checkout.tree in top.parents else inner

    def _blob_at(self, checkout: Checkout, path: str) -> Blob | None:
        if not (status := self._host.status(path)):
            return None
        if stat.S_ISLNK(status.st_mode):
            return Blob.of(checkout, status.st_mode, os.fsencode(self._host.entry(path).link()))
        content = self._host.read(path, MAX_VOUCHED)
        is_whole = stat.S_ISREG(status.st_mode) and len(content) == status.st_size
        return Blob.of(checkout, status.st_mode, content) if is_whole else _IN_NO_COMMIT


@lru_cache(maxsize=1024)
def _fold(path: str) -> str:
    """Return a path as a file system that ignores letter case, or the ends of names, may read it."""
    names = _IGNORED_IN_NAMES.sub("", unicodedata.normalize("NFD", path).casefold()).split("/")
    return "/".join(name.rstrip(". ") or name for name in names)


class Snapshots:
    """What some commits have at each path. Git is asked once for all that is at or below a `top`."""

    def __init__(self, checkout: Checkout, names: Collection[str]) -> None:
        self._checkout, self._names = checkout, names
        self._below: dict[str, dict[str, list[Blob | None]]] = {}

    @classmethod
    def of_branches(cls, checkout: Checkout) -> "Snapshots":
        """Return those of the user's branches, and of the upstreams that they pull from."""
        branches = {name: ref for name, ref in checkout.refs().items() if name.startswith(BRANCHES)}
        return cls(checkout, {*branches, *(ref.upstream for ref in branches.values() if ref.upstream)})

    @cached_property
    def _comparisons(self) -> list[str]:
        nothing = self._checkout.tree_of("")
        return [f"{nothing} {tree}" for tree in set(self._checkout.peel(self._names, "tree").values())]

    def at(self, path: str, top: str) -> set[Blob | None]:
        """Return each version of a file, and None if a commit has none."""
        if top not in self._below:
            found = defaultdict(list)
            fields = git.diff_tree(self._checkout.folder, "--stdin", "--", top, stdin=git.lines(self._comparisons))
            for _, (each, blob) in _edits(fields):
                found[each].append(blob)
            self._below[top] = found
        versions = self._below[top].get(path, [])
        return {*versions, None} if len(versions) < len(self._comparisons) else set(versions)


def new_commits(checkout: Checkout, tips: Collection[str]) -> dict[str, list[str]]:
    """Return the parents of each commit that leads to a tip and is on no branch yet. Parents come first."""
    options = ("--parents", "--topo-order", "--reverse", "--stdin", "--not", "--branches")
    rows = map(str.split, checkout.git("rev-list", *options, stdin=git.lines(tips)).splitlines())
    return {commit: parents for commit, *parents in rows}


def left_behind(checkout: Checkout, old_tips: Collection[str], tips: Collection[str]) -> list[str]:
    """Return the commits that a rewrite would replace."""
    return checkout.git("rev-list", "--stdin", stdin=git.lines([*old_tips, *(f"^{tip}" for tip in tips)])).split()


def edits_in(checkout: Checkout, commits: Collection[str]) -> list[tuple[str, CommittedEdit]]:
    """Return each commit with each thing that it changes. A merge changes what none of its parents has."""
    batches = map(git.lines, batched(commits, _COMMITS_AT_ONCE))
    outputs = (git.diff_tree(checkout.folder, "--stdin", "-c", "--root", stdin=batch) for batch in batches)
    return [each for output in outputs for each in _edits(output)]


def edits_between(checkout: Checkout, old: str, new: str) -> list[CommittedEdit]:
    return [edit for _, edit in _edits(git.diff_tree(checkout.folder, old, new, "--"))]


def _edits(output: Sequence[str]) -> Iterator[tuple[str, CommittedEdit]]:
    fields, commit = iter(output), ""
    for field in fields:
        if ":" not in field:
            commit = field
            continue
        words = field.rpartition(":")[2].split()  # The modes, then as many ids, and then a letter.
        mode = words[len(words) // 2 - 1]
        yield commit, (next(fields), None if mode == _NO_FILE else Blob(mode, words[-2]))
