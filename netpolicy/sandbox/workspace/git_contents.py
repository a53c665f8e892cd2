"""What commits hold, for the filter to judge. They are read from the user's repository, after git has checked them."""

import hashlib
import stat
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from functools import cached_property
from itertools import batched
from typing import NamedTuple

from egressgate.netpolicy.sandbox.workspace import git
from egressgate.netpolicy.sandbox.workspace.git import BRANCHES, Checkout

_LINK_MODE, _SUBMODULE_MODE, _NO_FILE = "120000", "160000", "000000"
_COMMITS_AT_ONCE = 2000


class Blob(NamedTuple):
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


type Edit = tuple[str, Blob | None]
"""A path from the repository's top, and what is put there. None is a removal."""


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


def edits_in(checkout: Checkout, commits: Collection[str]) -> list[tuple[str, Edit]]:
    """Return each commit with each thing that it changes. A merge changes what none of its parents has."""
    batches = map(git.lines, batched(commits, _COMMITS_AT_ONCE))
    outputs = (git.diff_tree(checkout.folder, "--stdin", "-c", "--root", stdin=batch) for batch in batches)
    return [each for output in outputs for each in _edits(output)]


def edits_between(checkout: Checkout, old: str, new: str) -> list[Edit]:
    return [edit for _, edit in _edits(git.diff_tree(checkout.folder, old, new, "--"))]


def _edits(output: Sequence[str]) -> Iterator[tuple[str, Edit]]:
    fields, commit = iter(output), ""
    for field in fields:
        if ":" not in field:
            commit = field
            continue
        words = field.rpartition(":")[2].split()  # The modes, then as many ids, and then a letter.
        mode = words[len(words) // 2 - 1]
        yield commit, (next(fields), None if mode == _NO_FILE else Blob(mode, words[-2]))
