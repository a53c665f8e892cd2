"""A git folder in a sandbox's copy. It is hostile, so it is used as plain files, and git is never run in it."""

import hashlib
import os
import posixpath
import re
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import PurePosixPath

from msgspec import Struct

from egressgate.netpolicy.sandbox.workspace import git
from egressgate.netpolicy.sandbox.workspace.tree import Tree, join

_ID = re.compile(r"(?!0+$)[0-9a-f]{40}(?:[0-9a-f]{24})?")
_REF_NAME = re.compile(
    r"(?!.*(?:\.\.|@\{|\.lock/|\.lock$|\.$))(?!refs/(?:heads|tags)/(?:-|HEAD$))(?=.{,1000}$)"
    r"refs(?:/(?!\.)[^\0- \x7f~^:?*\[\\/]+)+"
)
"""What `git branch` and `git tag` accept."""
_MAX_REFS, _MAX_INDEX, _MAX_REMOTES = 2**25, 2**30, 100

_NOT_PASSED_ON = re.compile(
    r"core\.(worktree|bare|fsmonitor)|extensions\.(refstorage|worktreeconfig)|.*\.(proxy|gpgsign)"  # The host's own.
    r"|credential\..*|.*\.(extraheader|cookiefile|sslcert)|.*(token|pass|password|passphrase|secret|key|auth)"
    r"|.*://[^/]*@.*",
    re.DOTALL,
)
_LOGIN = re.compile(r"(?<=://)(?<!ssh://)[^/\s]*@|(?<=ssh://)[^/\s:]*:[^/\s]*@|\?[\w-]+=\S*")
"""A URL's user and password, and its query. The name of a user of SSH is no secret."""
_PERSONAL = re.compile(r"user\.(name|email)|core\.(autocrlf|eol)|init\.defaultbranch|filter\.lfs\..*")


def without_logins(text: str) -> str:
    return _LOGIN.sub("", text) if "://" in text else text


def without_credentials(config: git.Config) -> git.Config:
    return [(key, without_logins(value)) for key, value in config if not _NOT_PASSED_ON.fullmatch(key)]


def personal(config: git.Config) -> git.Config:
    """Return those of the user's own settings without which a commit would differ from one made on the host."""
    return [(key, value) for key, value in config if _PERSONAL.fullmatch(key)]


def config_text(config: git.Config) -> bytes:
    def quoted(text: str) -> str:
        return '"' + text.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n") + '"'

    rows, current = [], None
    for key, value in config:
        place, _, name = key.rpartition(".")
        section, dot, subsection = place.partition(".")
        if place != current:
            rows.append(f"[{section} {quoted(subsection)}]" if dot else f"[{section}]")
        rows.append(f"\t{name} = {quoted(value)}")
        current = place
    return git.lines(rows)


def is_ref_name(name: str) -> bool:
    return bool(_REF_NAME.fullmatch(name))


def packed_refs(refs: Mapping[str, str]) -> bytes:
    return git.lines(f"{refs[name]} {name}" for name in sorted(refs) if refs[name])


def head_text(head: str) -> bytes:
    return git.lines([f"ref: {head}" if head.startswith("refs/") else head])


class Description(Struct):
    """All that a repository which a sandbox made takes with it, when it is rebuilt on the host."""

    format: str = "sha1"
    remotes: dict[str, str] = {}
    shallow: list[str] = []
    worktree_of: str | None = None


class GitFolder(Struct, frozen=True):
    copy: Tree
    folder: str
    """The path of the folder with HEAD and the index."""
    common: str
    """The path of the folder with the objects, the refs and the configuration."""

    @classmethod
    def at(cls, copy: Tree, tree: str, seen_at: Sequence[str]) -> "GitFolder | None":
        """Return a work tree's git folder, if it has a whole one. The sandbox has the copy at the paths `seen_at`."""

        def follow(start: str, pointer: str) -> str:
            named = os.fsdecode(copy.read(join(start, pointer), 4096)).removeprefix("gitdir: ").rstrip("\r\n")
            end = PurePosixPath(posixpath.normpath(posixpath.join(seen_at[0], start, named)))
            return next(str(end.relative_to(top)) for top in seen_at if PurePosixPath(top) in end.parents)

        with suppress(OSError, ValueError, StopIteration):
            folder = join(tree, ".git") if copy.has_folder(join(tree, ".git")) else follow(tree, ".git")
            found = cls(copy, folder, follow(folder, "commondir"))
            if found.head() and all(copy.has_folder(f"{found.common}/{name}") for name in ("objects", "refs")):
                return found
        return None

    @property
    def is_linked(self) -> bool:
        return self.folder != self.common

    def head(self) -> str:
        """Return the branch that is checked out, or else the commit, or "" if HEAD names neither."""
        text = os.fsdecode(self.copy.read(f"{self.folder}/HEAD", 4096)).rstrip("\r\n")
        name = text.removeprefix("ref: ")
        return name if _ID.fullmatch(text) or (name.startswith(git.BRANCHES) and is_ref_name(name)) else ""

    def refs(self) -> dict[str, str]:
        """Return the id in each ref. Loose ones are read first, as git does, since packing may be moving them."""
        names = [f"refs/{name}" for name, _ in self.copy.files(f"{self.common}/refs")]
        loose = {name: os.fsdecode(self.copy.read(f"{self.common}/{name}", 100)).strip() for name in names}
        every = self._packed_refs() | {name: value for name, value in loose.items() if _ID.fullmatch(value)}
        return {name: value for name, value in every.items() if _ID.fullmatch(value) and is_ref_name(name)}

    @property
    def is_busy(self) -> bool:
        return any(self.copy.status(f"{self.folder}/{name}") for name in git.OPERATIONS)

    def locks(self) -> list[os.stat_result]:
        return [status for name in git.LOCKS if (status := self.copy.status(f"{self.folder}/{name}"))]

    def has_a_whole_index(self) -> bool:
        data = self.copy.read(f"{self.folder}/index", _MAX_INDEX)
        sums = (hashlib.sha1(data[:-20]).digest(), bytes(20))
        return data.startswith(b"DIRC") and (data.endswith(sums) or data.endswith(hashlib.sha256(data[:-32]).digest()))

    def description(self) -> Description:
        settings: dict[str, str] = {}
        with suppress(git.GitFailed):
            text = self.copy.read(f"{self.common}/config")
            settings = dict(without_credentials(git.config(None, "--file=-", "--no-includes", stdin=text)))
        remotes = [
            (match[1], url)
            for key, url in settings.items()
            if (match := re.fullmatch(r"remote\.(\w[\w-]*)\.url", key)) and url.isprintable()
        ]
        shallow = os.fsdecode(self.copy.read(f"{self.common}/shallow")).split()
        return Description(
            format="sha256" if settings.get("extensions.objectformat") == "sha256" else "sha1",
            remotes=dict(remotes[:_MAX_REMOTES]),
            shallow=list(filter(_ID.fullmatch, shallow)),
        )

    def move_refs(self, moves: Mapping[str, str], expected: Mapping[str, str]) -> None:
        """Set each ref, or delete it if its value is empty. Raise `FileExistsError` if the sandbox is moving one."""
        packed = self._packed_refs()
        with ExitStack() as locks:
            for name in moves:
                if (name.startswith(git.BRANCHES) and name in expected) or self.copy.read(f"{self.common}/{name}"):
                    locks.enter_context(git.replacing(self.copy, f"{self.common}/{name}", None))
            with git.replacing(self.copy, f"{self.common}/packed-refs", packed_refs({**packed, **moves})):
                if self.refs() != expected or self._packed_refs() != packed:
                    raise FileExistsError

    def _packed_refs(self) -> dict[str, str]:
        rows = os.fsdecode(self.copy.read(f"{self.common}/packed-refs", _MAX_REFS)).split("\n")
        return {name: value for value, _, name in (row.partition(" ") for row in rows) if name.startswith("refs/")}
