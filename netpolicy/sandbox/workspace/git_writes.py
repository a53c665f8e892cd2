"""The few ways in which the user's repositories are changed. None may make a git command of theirs fail."""

import os
import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from egressgate.netpolicy.sandbox.workspace import git, storage
from egressgate.netpolicy.sandbox.workspace.entry import stamp_of
from egressgate.netpolicy.sandbox.workspace.git import BRANCHES, Checkout
from egressgate.netpolicy.sandbox.workspace.git_folder import Description
from egressgate.netpolicy.sandbox.workspace.tree import Tree, join
from egressgate.proxy.common.git import GitFailed

PATTERNS = "info/sparse-checkout"

_MOVING_HEAD = {b"commit", b"pull", b"merge", b"rebase", b"switch", b"checkout", b"reset", b"stash", b"am"}
_REMOTE = re.compile(r"(?!-|.*(?:::|://-|@-))(?:(?:https?|ssh|git|file)://.+|(?!.*://).+)")
"""A URL that names no program to run, and that gives none an option."""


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


def update_refs(checkout: Checkout, steps: Sequence[str], reason: str = "egressgate") -> None:
    """Take all of some steps of `git update-ref`, or none."""
    if steps:
        checkout.git("update-ref", "-m", reason, "--stdin", stdin=git.lines(steps))


def step(name: str, old: str, new: str) -> str:
    """Return the step that takes a ref from one value to another, and fails if it does not have the first."""
    if not old:
        return f"create {name} {new}"
    return f"update {name} {new} {old}" if new else f"delete {name} {old}"


def is_idle(checkout: Checkout) -> bool:
    """Return whether no command is in progress. A commit holds no lock while a hook or the editor runs."""
    git.wait_for(checkout.locks)
    if checkout.is_busy:
        return False
    for process in filter(str.isdigit, os.listdir("/proc")):  # noqa: PTH208 - Path's own is much slower.
        with suppress(OSError):
            if os.path.samefile(f"/proc/{process}/cwd", checkout.tree):  # noqa: PTH121
                program, *arguments = Path(f"/proc/{process}/cmdline").read_bytes().split(b"\0")
                if program.rpartition(b"/")[2] == b"git" and _MOVING_HEAD.intersection(arguments):
                    return False
    return True


def make_repository(host: Tree, path: str, wanted: Description) -> None:
    """Build a repository from its description alone, or bring one that was built so up to date."""
    tree, shallow = host.root / path, join(path, ".git/shallow")
    if not host.status(join(path, ".git")):
        host.folder(path, make=True)
        making = ("init", "--quiet", "--template=", f"--object-format={wanted.format}")
        git.run(tree, *making, cwd=tree, GIT_DIR=".git", GIT_WORK_TREE="")
    for name, url in wanted.remotes.items():
        place = Path(os.path.realpath(tree / url.removeprefix("file://")))
        if _REMOTE.fullmatch(url) and not place.is_relative_to(storage.home("copies").parent):
            git.run(tree / ".git", "config", f"remote.{name}.url", url)
            git.run(tree / ".git", "config", f"remote.{name}.fetch", f"+{BRANCHES}*:refs/remotes/{name}/*")
    if wanted.shallow:  # No commit is ever taken from the list, since its parents may not have come out.
        commits = {*wanted.shallow, *os.fsdecode(host.read(shallow)).split()}
        with git.replacing(host, shallow, git.lines(sorted(commits))):
            pass


def link_worktree(host: Tree, path: str, main: Checkout, name: str) -> None:
    """Make a linked worktree, whose HEAD has no commit yet."""
    folder = f"worktrees/{name}"
    files = {"HEAD": f"ref: {BRANCHES}{name}", "commondir": "../..", "gitdir": str(host.root / path / ".git")}
    host.folder(path, make=True)
    with Tree.of_user(main.common) as common:
        for file, text in files.items():
            common.create(f"{folder}/{file}", git.lines([text]))
    host.create(join(path, ".git"), git.lines([f"gitdir: {main.common / folder}"]))


def set_aside(host: Tree, path: str, checkout: Checkout, place: Path) -> None:
    """Take away a repository that a sandbox made, and keep its git folder at `place`."""
    shutil.move(checkout.folder, place)
    host.forget()
    host.remove(join(path, ".git"))
