"""Running git on the host: in the user's repositories and in our own, and never in a sandbox's copy.

Only plumbing is run, with no work tree, hook, monitor or transport. So even a repository that came in a stranger's
archive, with a configuration of its own, runs nothing.
"""

import os
import pwd
import re
import shutil
import stat
import tempfile
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from itertools import batched
from pathlib import Path
from typing import IO

from msgspec import Struct

from egressgate.netpolicy.docker.users import User
from egressgate.netpolicy.sandbox.workspace.entry import owner_of
from egressgate.netpolicy.sandbox.workspace.tree import Tree, join, read_small
from egressgate.proxy.common.git import GitFailed as GitFailed
from egressgate.proxy.common.git import run_git

type Config = list[tuple[str, str]]
"""Keys and values, in order. A key's section and name are in lower case."""

BRANCHES, TAGS = "refs/heads/", "refs/tags/"
OPERATIONS = ("rebase-merge", "rebase-apply", "sequencer", "MERGE_HEAD", "CHERRY_PICK_HEAD", "REVERT_HEAD")
"""A git folder has one of these while a command has stopped half way."""
LOCKS = ("index.lock", "HEAD.lock")
MAX_ALLOCATION = "5m"
"""A few small trees can name billions of files. This stops a comparison at about 500,000."""

_TIMEOUT, _LOCK_TIMEOUT = 600, 2
_VARIABLES = {
    "GIT_WORK_TREE": "/proc/self/fdinfo",  # It holds no file of any project's, so no filter is ever called.
    "GIT_NO_REPLACE_OBJECTS": "1",
    "GIT_LITERAL_PATHSPECS": "1",
}
_WRITING = ("init", "config", "update-ref", "symbolic-ref")
_INCLUDE = re.compile(r"include\.path|includeif\..*\.path", re.DOTALL)


def run(
    folder: Path | None,
    *arguments: str,
    stdin: bytes | IO[bytes] = b"",
    stdout: IO[bytes] | None = None,
    statuses: Collection[int] = (0,),
    cwd: Path = Path("/"),
    **variables: str,
) -> str:
    """Run git in a git folder, or in none. What it writes belongs to the folder's owner, even if root calls."""
    variables = _VARIABLES | {"GIT_DIR": str(folder or os.devnull)} | variables
    owner = owner_of(folder.stat()) if folder else None
    user = owner if folder and owner and owner.uid and _can_reach(owner, folder) else None
    if user:
        variables |= {"HOME": _home_of(user.uid), "XDG_CONFIG_HOME": f"{_home_of(user.uid)}/.config"}
    output = run_git(
        cwd,
        *("-c", "core.quotePath=false", *arguments),
        input=stdin,
        output=stdout,
        statuses=statuses,
        variables={name: value for name, value in variables.items() if value},
        user=user,
        timeout=_TIMEOUT,
    )
    if owner and owner.uid and not user and arguments[0] in _WRITING and "--list" not in arguments:
        _hand_over(_follow(cwd / variables["GIT_DIR"], "commondir"), owner)
    return os.fsdecode(output)


def diff_tree(folder: Path, *arguments: str, stdin: bytes = b"") -> list[str]:
    """Return the fields of a comparison."""
    options = ("-r", "-z", "--no-renames", "--ignore-submodules=none")
    return run(folder, "diff-tree", *options, *arguments, stdin=stdin, GIT_ALLOC_LIMIT=MAX_ALLOCATION).split("\0")[:-1]


def lines(items: Iterable[str], end: str = "\n") -> bytes:
    return os.fsencode("".join(item + end for item in items))


def config(folder: Path | None, *arguments: str, stdin: bytes = b"") -> Config:
    entries = run(folder, "config", "--list", "--null", *arguments, stdin=stdin).split("\0")[:-1]
    return [_key_and_value(entry) for entry in entries]


def programs_in(settings: Config) -> list[str]:
    """Return the paths of the hooks and the monitor that some settings name. They start from a work tree's top."""
    named = (value for key, value in settings if key in ("core.hookspath", "core.fsmonitor"))
    return [_expanded(value) for value in named if value not in ("", "true", "false", os.devnull)]


class Ref(Struct, frozen=True):
    commit: str = ""
    """The id that it holds, which for a tag may be the tag's own."""
    target: str = ""
    """The ref that it stands for, if it is symbolic."""
    upstream: str = ""
    checked_out_at: str = ""


class Checkout(Struct, frozen=True, dict=True):
    """A work tree of the user's. Its settings are read once, and all else whenever it is asked for."""

    tree: Path
    folder: Path
    """Its git folder, which holds HEAD and the index."""
    common: Path
    """The folder with its objects, refs, hooks and configuration. Only a linked worktree's differs from `folder`."""

    @classmethod
    def at(cls, tree: Path, within: Path) -> "Checkout | None":
        """Return the work tree's repository, if that lies `within` a shared folder or names the tree in return.

        A `.git` file alone must lead to nobody's history, since a stranger may have written it.
        """
        folder = _real(tree / ".git") if (tree / ".git").is_dir() else _follow(tree, ".git")
        found = cls(tree, folder, _follow(folder, "commondir"))
        if not ((folder / "HEAD").is_file() and all((found.common / name).is_dir() for name in ("objects", "refs"))):
            return None
        if folder.is_relative_to(within) and found.common.is_relative_to(within):
            return found
        if folder.parent == found.common / "worktrees":
            return found if _follow(folder, "gitdir").parent == tree else None
        named = _real(folder / dict(found.own_config).get("core.worktree", ""))
        return found if named == tree and not found.is_linked else None

    @classmethod
    def find(cls, host: Tree, path: str) -> "Checkout | None":
        """Return the repository whose top is at a path of a shared folder, if one can be read there."""
        with suppress(OSError, GitFailed):
            if host.status(join(path, ".git")):
                return cls.at(host.root / path, host.root)
        return None

    def git(self, *arguments: str, stdin: bytes | IO[bytes] = b"") -> str:
        return run(self.folder, *arguments, stdin=stdin)

    @property
    def is_linked(self) -> bool:
        return self.folder != self.common

    @cached_property
    def _settings(self) -> list[tuple[Path, str, str]]:
        """Return the file, the key and the value of each setting."""
        fields = self.git("config", "--list", "--null", "--show-origin").split("\0")[:-1]
        return [(Path(origin.removeprefix("file:")), *_key_and_value(entry)) for origin, entry in batched(fields, 2)]

    @property
    def config(self) -> Config:
        """Return every setting that applies here, the user's and the system's too."""
        return [(key, value) for _, key, value in self._settings]

    @property
    def own_config(self) -> Config:
        """Return what the repository's own files set, without the files that they include, which may be any."""
        own = (self.common / "config", self.folder / "config.worktree")
        return [(key, value) for file, key, value in self._settings if file in own]

    @property
    def object_format(self) -> str:
        return dict(self.own_config).get("extensions.objectformat", "sha1")

    def paths_that_run(self) -> Iterator[Path]:
        """Yield the hooks, the monitor and the files of settings that git would use here, even missing ones."""
        yield from _with_links(self.common / "hooks")
        with suppress(GitFailed):  # Then git cannot use the settings either.
            settings = list(self._settings)
            files = {file for file, _, _ in settings}
            for file, key, value in settings:
                if _INCLUDE.fullmatch(key) and (included := file.parent / _expanded(value)) not in files:
                    files.add(included)
                    if key.startswith("includeif.onbranch:") and included.is_file():  # A switch would bring it in.
                        settings += [(included, *each) for each in config(None, "--includes", f"--file={included}")]
            yield from filter(Path.is_absolute, files)
            for program in programs_in([(key, value) for _, key, value in settings]):
                yield from _with_links(self.tree / program)

    def refs(self) -> dict[str, Ref]:
        fields = "%(refname)%00%(objectname)%00%(symref)%00%(upstream)%00%(worktreepath)%00"
        rows = (row.split("\0") for row in self.git("for-each-ref", f"--format={fields}").split("\0\n")[:-1])
        return {name: Ref(*rest) for name, *rest in rows}

    def head(self) -> str:
        """Return the name of the branch that is checked out, or else the commit."""
        named = _first_line(self.folder / "HEAD").removeprefix("ref: ")
        if named and named != f"{BRANCHES}.invalid":  # That stands in for a HEAD which is kept in a reftable.
            return named
        return run(self.folder, "symbolic-ref", "-q", "HEAD", statuses=(0, 1)).rstrip("\n") or self.commit()

    def commit(self, name: str = "HEAD") -> str:
        """Return the commit that a name leads to, or "" if a branch has none yet."""
        return self.peel([name], "commit").get(name, "")

    def peel(self, names: Collection[str], kind: str) -> dict[str, str]:
        """Return the commit or the tree that each name leads to, for those that lead to one."""
        asked = lines(f"{name}^{{{kind}}}" for name in names)
        answers = self.git("cat-file", "--batch-check=%(objectname)", stdin=asked).split("\n")
        return {name: answer for name, answer in zip(names, answers, strict=False) if answer.isalnum()}

    def tree_of(self, commit: str) -> str:
        """Return the commit, or the empty tree in place of none."""
        return commit or self.git("hash-object", "-t", "tree", "--stdin").strip()

    def staged(self, commit: str) -> str:
        """Return how the index differs from a commit."""
        return self.git("diff-index", "--cached", "-z", "--ignore-submodules=none", self.tree_of(commit), "--")

    def merge_base(self, one: str, other: str) -> str:
        return run(self.folder, "merge-base", one, other, statuses=(0, 1)).strip()

    def reaches(self, commit: str, ancestor: str) -> bool:
        return bool(commit and ancestor) and not self.git("rev-list", "-1", ancestor, f"^{commit}", "--")

    def locks(self) -> list[os.stat_result]:
        found = []
        for name in LOCKS:
            with suppress(FileNotFoundError):
                found.append((self.folder / name).lstat())
        return found

    @property
    def is_busy(self) -> bool:
        return any(os.path.lexists(self.folder / name) for name in (*OPERATIONS, *LOCKS))

    def is_rebasing(self, branch: str) -> bool:
        """Return whether any work tree of the repository is rebasing a branch. Its HEAD does not say so meanwhile."""
        notes = (*self.common.glob("rebase-*/head-name"), *self.common.glob("worktrees/*/rebase-*/head-name"))
        return branch in map(_first_line, notes)


def checkouts_around(folder: Path) -> list[Checkout]:
    """Return the repositories that a folder lies in. Their settings may name hooks within it."""
    found = (Checkout.at(above, Path("/")) for above in folder.parents if os.path.lexists(above / ".git"))
    return [checkout for checkout in found if checkout]


def bare(folder: Path, object_format: str, lender: Checkout | None) -> Path:
    """Return a bare repository of our own, which is made if need be. It can read the objects of `lender`."""
    for name in ("objects/info", "objects/pack", "refs"):
        (folder / name).mkdir(parents=True, exist_ok=True)
    (folder / "HEAD").write_text("ref: refs/heads/main\n")
    settings = f"[core]\nrepositoryformatversion = 1\n[extensions]\nobjectformat = {object_format}\n"
    (folder / "config").write_text(settings)
    if lender:
        (folder / "objects/info/alternates").write_bytes(lines([str(lender.common / "objects")]))
        with suppress(FileNotFoundError):
            shutil.copyfile(lender.common / "shallow", folder / "shallow")
    return folder


@contextmanager
def scratch(checkout: Checkout, within: Path) -> Iterator[Path]:
    """Yield a repository of our own that can read the user's objects, and that has none of their settings.

    It goes `within` a folder that is never shared. TMPDIR may be shared, and a sandbox could then add settings.
    """
    with tempfile.TemporaryDirectory(dir=within) as folder:
        yield bare(Path(folder), checkout.object_format, checkout)


@contextmanager
def replacing(tree: Tree, path: str, content: bytes | None) -> Iterator[None]:
    """Hold a file's lock as git does, and replace the file when the block ends. With no content, remove it.

    Raise `FileExistsError` if another has the lock.
    """
    lock = f"{path}.lock"
    try:
        tree.create(lock, content or b"")
    except OSError as error:
        if not isinstance(error, FileExistsError):
            tree.remove(lock)
        raise
    try:
        yield
        if content is None:
            tree.remove(path)
            tree.remove(lock)
        else:
            tree.entry(lock).move_to(tree.entry(path))
    except BaseException:
        tree.remove(lock)
        raise


def wait_for(locks: Callable[[], Iterable[os.stat_result]]) -> None:
    """Give the git commands that have just taken some locks a moment to finish."""
    deadline = time.monotonic() + _LOCK_TIMEOUT
    while time.monotonic() < deadline and any(abs(time.time() - each.st_mtime) < _LOCK_TIMEOUT for each in locks()):
        time.sleep(0.01)


def _can_reach(user: User, folder: Path) -> bool:
    def may_enter(status: os.stat_result) -> int:
        if status.st_uid == user.uid:
            return status.st_mode & stat.S_IXUSR
        return status.st_mode & (stat.S_IXGRP if status.st_gid == user.gid else stat.S_IXOTH)

    return all(may_enter(above.stat()) for above in folder.parents)


def _hand_over(folder: Path, owner: User) -> None:
    """Give the owner what root's git has written in a git folder that only root can reach."""
    for _, _, names, descriptor in os.fwalk(folder):
        for name in (".", *names):
            with suppress(FileNotFoundError):
                if os.lstat(name, dir_fd=descriptor).st_uid == 0:
                    os.chown(name, *owner, dir_fd=descriptor, follow_symlinks=False)


def _home_of(uid: int) -> str:
    with suppress(KeyError):
        return pwd.getpwuid(uid).pw_dir
    return os.devnull


def _key_and_value(entry: str) -> tuple[str, str]:
    key, has_value, value = entry.partition("\n")
    return key, value if has_value else "true"


def _expanded(path: str) -> str:
    return os.path.expanduser(path)  # noqa: PTH111 - Path's own raises for an unknown user.


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))


def _first_line(file: Path) -> str:
    return os.fsdecode(read_small(file)[:4096].partition(b"\0")[0].rstrip(b"\r\n"))


def _follow(folder: Path, pointer: str) -> Path:
    """Return the place that a one-line file such as `.git` or `commondir` names, or else the folder itself."""
    return _real(folder / _first_line(folder / pointer).removeprefix("gitdir: "))


def _with_links(path: Path) -> Iterator[Path]:
    """Yield a path. If it is a folder, yield its links as well: a hook is often one."""
    yield path
    with suppress(OSError):
        yield from filter(Path.is_symlink, path.iterdir())
