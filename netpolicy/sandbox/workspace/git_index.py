"""Changing the user's index, or a copy of it. Git works on a draft, in a repository that has nobody's settings."""

import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from egressgate.netpolicy.sandbox.workspace import git, storage
from egressgate.netpolicy.sandbox.workspace.git import Checkout
from egressgate.netpolicy.sandbox.workspace.tree import Tree, stamp_of
from egressgate.proxy.common.git import GitFailed

PATTERNS = "info/sparse-checkout"


def for_the_copy(checkout: Checkout, left_out: Sequence[str]) -> bytes | None:
    """Return the user's index, in which what was left out is marked so that git does not take it for deleted."""
    if not (checkout.folder / "index").exists():
        return None
    if not (left_out or any(checkout.folder.glob("sharedindex.*"))):
        return (checkout.folder / "index").read_bytes()
    with _draft(checkout) as draft:
        names = git.lines(left_out, "\0")
        _edit(draft, "update-index", "--force-write-index", "--skip-worktree", "-z", "--stdin", stdin=names)
        return (draft / "index").read_bytes()


def move(checkout: Checkout, old: str, new: str) -> bool:
    """Take the index from one commit to another, keeping what is staged. Return False if that cannot be done.

    It is locked only for as long as it takes to write it, since a command of the user's that meets the lock fails.
    """
    if old == new:
        return True
    with Tree.of_user(checkout.folder) as folder, suppress(GitFailed, FileExistsError):
        seen = folder.status("index")
        with git.replacing(folder, "index", _moved(checkout, old, new)):
            if stamp_of(folder.status("index")) != stamp_of(seen):
                raise FileExistsError
            if seen:  # Git distrusts what it has noted of files as new as the index, and must go on doing so.
                os.utime(checkout.folder / "index.lock", ns=(seen.st_atime_ns, seen.st_mtime_ns))
        return True
    return False


def _moved(checkout: Checkout, old: str, new: str) -> bytes:
    with _draft(checkout) as draft:
        _edit(draft, "read-tree", "-m", "-i", checkout.tree_of(old), checkout.tree_of(new))
        if dict(checkout.own_config).get("core.sparsecheckout") == "true" and (checkout.folder / PATTERNS).is_file():
            (draft / "info").mkdir()
            shutil.copyfile(checkout.folder / PATTERNS, draft / PATTERNS)
            _edit(draft, "-c", "core.sparseCheckout=true", "sparse-checkout", "reapply")
        return (draft / "index").read_bytes()


@contextmanager
def _draft(checkout: Checkout) -> Iterator[Path]:
    with git.scratch(checkout, storage.home("drafts")) as draft:
        (draft / "tree").mkdir()
        for file in (*checkout.folder.glob("index"), *checkout.folder.glob("sharedindex.*")):
            shutil.copyfile(file, draft / file.name)
        yield draft


def _edit(draft: Path, *arguments: str, stdin: bytes = b"") -> None:
    git.run(
        draft,
        *("-c", "core.splitIndex=false", *arguments),
        stdin=stdin,
        cwd=draft / "tree",
        GIT_WORK_TREE=".",
        GIT_CONFIG_GLOBAL=os.devnull,
        GIT_CONFIG_SYSTEM=os.devnull,
    )
