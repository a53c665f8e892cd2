"""Running git on the host: in the user's repositories and in our own, and never in a sandbox's copy.

Only plumbing is run, with no work tree, hook, monitor or transport. So even a repository that came in a stranger's
archive, with a configuration of its own, runs nothing.
"""

import os
import re
import shutil
import subprocess
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import IO, NamedTuple

from egressgate.netpolicy.sandbox.workspace.tree import owner_of, read_small
from egressgate.proxy.common.errors import SetupError

type Config = list[tuple[str, str]]
"""Keys and values, in order. A key's section and name are in lower case."""

BRANCHES, TAGS = "refs/heads/", "refs/tags/"
OPERATIONS = ("rebase-merge", "rebase-apply", "sequencer", "MERGE_HEAD", "CHERRY_PICK_HEAD", "REVERT_HEAD")
"""A git folder has one of these while a command has stopped half way."""

_TIMEOUT = 600
_SETTINGS = ("core.hooksPath=/dev/null", "core.fsmonitor=false", "core.splitIndex=false", "core.quotePath=false")
_VARIABLES = {
    "GIT_WORK_TREE": "/proc/self/fdinfo",  # It holds no file of any project's, so no filter is ever called.
    "GIT_ALLOW_PROTOCOL": "none",
    "GIT_NO_REPLACE_OBJECTS": "1",
    "GIT_LITERAL_PATHSPECS": "1",
    "LC_ALL": "C",
}
_INCLUDE = re.compile(r"include\.path|includeif\..*\.path", re.DOTALL)


class GitFailed(SetupError):
    """Git is not installed, or could not do what it was asked."""


def run(
    folder: Path | None,
    *words: str,
    stdin: bytes | IO[bytes] = b"",
    stdout: IO[bytes] | None = None,
    statuses: Iterable[int] = (0,),
    cwd: Path = Path("/"),
    **variables: str,
) -> str:
    """Run git in a git folder, or in none. Root runs it as the folder's owner, who then owns what it writes."""
    inherited = {name: value for name, value in os.environ.items() if not re.match(r"GIT_(?!CONFIG_|COMMITTER_)", name)}
    settings = [word for setting in _SETTINGS for word in ("-c", setting)] * (words[0] != "config")
    try:
        owner = owner_of(folder.stat()) if folder else None
        if owner and owner.uid:  # Root's own settings are not theirs to read.
            variables = {"HOME": os.devnull, "XDG_CONFIG_HOME": os.devnull} | variables
        environment = inherited | _VARIABLES | {"GIT_DIR": str(folder or os.devnull)} | variables
        done = subprocess.run(
            ["git", *settings, *words],
            env={name: value for name, value in environment.items() if value},
            cwd=cwd,
            stdout=stdout or subprocess.PIPE,
            stderr=subprocess.PIPE,
            timeout=_TIMEOUT,
            process_group=0,  # Ctrl-C is for the sandbox, and would leave a lock behind.
            **({"input": stdin} if isinstance(stdin, bytes) else {"stdin": stdin}),  # type: ignore[call-overload]
            **({"user": owner.uid, "group": owner.gid, "extra_groups": []} if owner and owner.uid else {}),
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise GitFailed(f"git could not be run: {error}") from None
    if done.returncode not in statuses:
        raise GitFailed(os.fsdecode(done.stderr).strip().partition("\n")[0][:300] or f"git {words[0]} failed")
    return os.fsdecode(done.stdout or b"")


def lines(items: Iterable[str], end: str = "\n") -> bytes:
    return os.fsencode("".join(item + end for item in items))


def config(folder: Path | None, *words: str, stdin: bytes = b"") -> Config:
    entries = run(folder, "config", "--list", "--null", *words, stdin=stdin).split("\0")[:-1]
    return [(key, value if given else "true") for key, given, value in (entry.partition("\n") for entry in entries)]


class Ref(NamedTuple):
    commit: str
    """The id that it holds, which for a tag may be the tag's own."""
    target: str
    """The ref that it stands for, if it is symbolic."""
    upstream: str
    checked_out_at: str


@dataclass(frozen=True)
class Checkout:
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
        named = tree / ".git" if (tree / ".git").is_dir() else tree / _pointer(tree / ".git").removeprefix("gitdir: ")
        folder = Path(os.path.realpath(named))
        found = cls(tree, folder, Path(os.path.realpath(folder / _pointer(folder / "commondir"))))
        if not (
            (folder / "HEAD").is_file() and (found.common / "objects").is_dir() and (found.common / "refs").is_dir()
        ):
            return None
        if folder.is_relative_to(within) and found.common.is_relative_to(within):
            return found
        if folder.parent == found.common / "worktrees":
            back = Path(os.path.realpath(folder / _pointer(folder / "gitdir"))).parent
        else:
            back = Path(os.path.realpath(folder / dict(found.own_config).get("core.worktree", "")))
        return found if back == tree and found.common in (folder, folder.parent.parent) else None

    def git(self, *words: str, stdin: bytes | IO[bytes] = b"", **variables: str) -> str:
        return run(self.folder, *words, stdin=stdin, stdout=None, statuses=(0,), cwd=Path("/"), **variables)

    @cached_property
    def _scoped_config(self) -> list[tuple[str, Path, str, str]]:
        """Return the scope, the file, the key and the value of each setting."""
        fields = iter(run(self.folder, "config", "--list", "--null", "--show-scope", "--show-origin").split("\0")[:-1])
        entries = (
            (scope, origin, *entry.partition("\n")) for scope, origin, entry in zip(fields, fields, fields, strict=True)
        )
        return [
            (scope, Path(origin.removeprefix("file:")), key, value if given else "true")
            for scope, origin, key, given, value in entries
        ]

    @property
    def own_config(self) -> Config:
        """Return what the repository's own files set, without the files that they include, which may be any."""
        own = (self.common / "config", self.folder / "config.worktree")
        return [(key, value) for _, file, key, value in self._scoped_config if file in own]

    @property
    def users_config(self) -> Config:
        """Return what the user's and the system's files set for this repository."""
        return [(key, value) for scope, _, key, value in self._scoped_config if scope in ("system", "global")]

    @property
    def object_format(self) -> str:
        return dict(self.own_config).get("extensions.objectformat", "sha1")

    def paths_that_run(self) -> Iterator[Path]:
        """Yield the hooks, the monitor and the further settings that git would use here, whether or not they exist."""
        yield from _with_links(self.common / "hooks")
        with suppress(GitFailed):  # Then git cannot use the settings either.
            for _, file, key, value in self._scoped_config:
                path = os.path.expanduser(value)  # noqa: PTH111 - Path's own raises for an unknown user.
                if value and (key == "core.hookspath" or (key == "core.fsmonitor" and value not in ("true", "false"))):
                    yield from _with_links(self.tree / path)
                elif value and _INCLUDE.fullmatch(key):
                    yield file.parent / path

    def refs(self) -> dict[str, Ref]:
        fields = "%(refname)%00%(objectname)%00%(symref)%00%(upstream)%00%(worktreepath)%00"
        rows = (row.split("\0") for row in self.git("for-each-ref", f"--format={fields}").split("\0\n")[:-1])
        return {name: Ref(*rest) for name, *rest in rows}

    def head(self) -> str:
        """Return the name of the branch that is checked out, or else the commit."""
        return (run(self.folder, "symbolic-ref", "-q", "HEAD", statuses=(0, 1)) or self.commit()).strip()

    def commit(self, name: str = "HEAD") -> str:
        """Return the commit that a name leads to, or "" if a branch has none yet."""
        return run(self.folder, "rev-parse", "-q", "--verify", f"{name}^{{commit}}", statuses=(0, 1)).strip()

    def tree_of(self, commit: str) -> str:
        """Return the commit, or the empty tree in place of none."""
        return commit or self.git("hash-object", "-t", "tree", "--stdin").strip()

    def staged(self, commit: str) -> str:
        """Return how the index differs from a commit."""
        return self.git("diff-index", "--cached", "-z", "--ignore-submodules=none", self.tree_of(commit))

    def reaches(self, commit: str, ancestor: str) -> bool:
        return not self.git("rev-list", "-1", ancestor, f"^{commit}")

    @property
    def is_busy(self) -> bool:
        return any(os.path.lexists(self.folder / name) for name in (*OPERATIONS, "index.lock", "HEAD.lock"))


def checkouts_around(folder: Path) -> list[Checkout]:
    """Return the repositories that a folder lies in. Their settings may name hooks within it."""
    found = (Checkout.at(above, Path("/")) for above in folder.parents if os.path.lexists(above / ".git"))
    return [checkout for checkout in found if checkout]


def bare(folder: Path, object_format: str, lender: Checkout | None) -> Path:
    """Return a bare repository of our own, which is made if need be. It can read the objects of `lender`."""
    for name in ("objects/info", "objects/pack", "refs"):
        (folder / name).mkdir(parents=True, exist_ok=True)
    (folder / "HEAD").write_text("ref: refs/heads/main\n")
    (folder / "config").write_text(
        f"[core]\nrepositoryformatversion = 1\n[extensions]\nobjectformat = {object_format}\n"
    )
    if lender:
        (folder / "objects/info/alternates").write_bytes(lines([str(lender.common / "objects")]))
        with suppress(FileNotFoundError):
            shutil.copyfile(lender.common / "shallow", folder / "shallow")
    return folder


def _pointer(path: Path) -> str:
    """Return the path that a one-line file such as `.git` or `commondir` gives, or "" if there is none."""
    return os.fsdecode(read_small(path)[:4096].partition(b"\0")[0].rstrip(b"\r\n"))


def _with_links(path: Path) -> Iterator[Path]:
    """Yield a path. If it is a folder, yield its links as well: a hook is often one."""
    yield path
    with suppress(OSError):
        yield from filter(Path.is_symlink, path.iterdir())
