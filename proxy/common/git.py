"""Running git on a repository that may be a stranger's.

An archive brings its own `.git`, whose configuration can name programs. Callers give only commands that use the index,
the refs or the objects, and each way in which those start another program is turned off.
"""

import os
import re
import subprocess
import unicodedata
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import IO

from egressgate.proxy.common.errors import SetupError
from egressgate.proxy.common.governing import trace
from egressgate.proxy.common.paths import find_program

_FLAGS = ("--no-pager", "-c", "core.fsmonitor=", "-c", f"core.hooksPath={os.devnull}")
# A partial clone fetches what it lacks, with a program of its own choice. Older versions know only the second variable.
_NO_FETCHING = {"GIT_NO_LAZY_FETCH": "1", "GIT_ALLOW_PROTOCOL": ""}


class GitFailed(SetupError):
    """Git is not installed, or could not do what it was asked."""


def run_git(
    folder: Path,
    *arguments: str,
    input: bytes | IO[bytes] = b"",
    output: IO[bytes] | None = None,
    statuses: Collection[int] = (0,),
    variables: Mapping[str, str] | None = None,
    user: tuple[int, int] | None = None,
    timeout: float = 30,
) -> bytes:
    """Run git in the folder, and return its output. The variables that git sets for a hook do not redirect it."""
    if not (git := find_program("git")):
        raise GitFailed("git is not installed")
    kept = {name: value for name, value in os.environ.items() if not re.match("GIT_(?!CONFIG_)", name)}
    try:
        done = subprocess.run(
            [git, *_FLAGS, *arguments],
            cwd=folder,
            env={**kept, **_NO_FETCHING, **(variables or {})},
            input=input if isinstance(input, bytes) else None,
            stdin=None if isinstance(input, bytes) else input,
            stdout=output or subprocess.PIPE,
            stderr=subprocess.PIPE,
            timeout=timeout,
            process_group=0,  # Ctrl-C must not stop it between two steps of a change.
            user=user[0] if user else None,
            group=user[1] if user else None,
            extra_groups=[] if user else None,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise GitFailed(str(error)) from None
    if done.returncode not in statuses:
        raise GitFailed(os.fsdecode(done.stderr).strip() or f"git ended with status {done.returncode}")
    return done.stdout or b""


def find_tracked(folder: Path) -> list[Path]:
    """Return what git tracks of the folder: the folder itself, files in it, or a link on the way to it.

    Every repository around it is asked, since an outer one can track files inside an inner one. A tracked path counts
    even while it is missing, because what is written there would be staged.
    """
    for path, tree in _places(folder):
        # With the git folder named, git does not refuse a repository of another user's, as it would under sudo.
        listing = os.fsdecode(run_git(tree, "--git-dir=.git", "--work-tree=.", "ls-files", "-z"))
        start = "" if path == tree else _folded(f"{path.relative_to(tree)}/")
        if start.removesuffix("/") in (folded := _folded(listing)):  # This spares a large repository the loop.
            names = zip(listing.split("\0"), folded.split("\0"), strict=True)
            if tracked := [tree / name for name, spelling in names if name and f"{spelling}/".startswith(start)]:
                return tracked
    return []


def may_track(tree: Path, start: str) -> bool:
    """Return, without running git, whether it is writing a work tree's index, or a path in that starts so."""
    named = re.search(b"(?<!/)" + re.escape(start.encode()), (tree / ".git/index").read_bytes(), re.IGNORECASE)
    return named is not None or (tree / ".git/index.lock").exists()


def checkout_in_progress(file: Path) -> Path | None:
    """Return git's lock, if git may have just written this file. It writes a checkout's files before its index."""
    for _, tree in _places(file.parent):
        name = run_git(tree, "--git-dir=.git", "rev-parse", "--git-path", "index.lock").rstrip(b"\n")
        lock = tree / os.fsdecode(name)
        with suppress(OSError):
            if lock.stat().st_mtime_ns <= file.lstat().st_ctime_ns:
                return lock
    return None


def _places(folder: Path) -> Iterator[tuple[Path, Path]]:
    """Yield each link on the way to the folder, and then the folder, with each work tree that holds it."""
    links = [Path(step.path) for step in trace(folder).steps if os.path.islink(step.path)]  # noqa: PTH114
    real = Path(os.path.realpath(folder))
    for path in (*links, real):
        trees = (real, *real.parents) if path == real else path.parents
        yield from ((path, tree) for tree in trees if _is_work_tree(tree))


def _is_work_tree(folder: Path) -> bool:
    return os.path.isfile(folder / ".git") or os.path.lexists(folder / ".git/HEAD")  # noqa: PTH113


def _folded(text: str) -> str:
    """Spell names alike if some file system takes them for the same."""
    return unicodedata.normalize("NFD", text).casefold()
