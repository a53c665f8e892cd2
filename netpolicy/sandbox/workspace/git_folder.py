"""A git folder in a sandbox's copy. It is hostile, so it is used as plain files, and git is never run in it."""

import hashlib
import os
import posixpath
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import PurePosixPath

from egressgate.netpolicy.sandbox.workspace import git
from egressgate.netpolicy.sandbox.workspace.tree import FOLDER_STAMP, Tree, join, stamp_of

_ID = re.compile(r"[0-9a-f]{40}(?:[0-9a-f]{24})?")
_REF_NAME = re.compile(r"(?!.*(?:\.\.|@\{|\.lock/|\.lock$|\.$))refs(?:/(?![.-])[^\0- \x7f~^:?*\[\\/]{1,200})+")
_MAX_REFS = 2**25
_MAX_INDEX = 2**30
_NOT_PASSED_ON = re.compile(
    r"credential\..*|core\.(worktree|bare|fsmonitor|askpass)|extensions\.(refstorage|worktreeconfig)"
    r"|.*\.(extraheader|cookiefile|sslkey|sslcert|[^.]*(token|pass|password|passphrase|secret|apikey|api-key))"
    r"|.*://[^/]*@.*",
    re.DOTALL,
)
_LOGIN = re.compile(r"(?<=://)(?<!ssh://)[^/\s]*@|(?<=ssh://)[^/\s:]*:[^/\s]*@")
_PERSONAL = re.compile(r"user\.(name|email)|core\.(autocrlf|eol)|init\.defaultbranch|filter\.lfs\..*")


def without_credentials(config: git.Config) -> git.Config:
    return [(key, _LOGIN.sub("", value)) for key, value in config if not _NOT_PASSED_ON.fullmatch(key)]


def personal(config: git.Config) -> git.Config:
    """Return those of the user's own settings without which a commit would differ from one made on the host."""
    return [(key, value) for key, value in config if _PERSONAL.fullmatch(key)]


def config_text(config: git.Config) -> bytes:
    def quoted(text: str) -> str:
        return '"' + text.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n") + '"'

    text, current = "", None
    for key, value in config:
        place, _, name = key.rpartition(".")
        section, dot, subsection = place.partition(".")
        if place != current:
            text, current = text + (f"[{section} {quoted(subsection)}]\n" if dot else f"[{section}]\n"), place
        text += f"\t{name} = {quoted(value)}\n"
    return os.fsencode(text)


@dataclass(frozen=True)
class GitFolder:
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
            inside = (str(end.relative_to(top)) for top in seen_at if PurePosixPath(top) in end.parents)
            return next(inside, "\0")

        with suppress(OSError, ValueError):
            is_plain = stamp_of(copy.status(join(tree, ".git"))) == FOLDER_STAMP
            folder = join(tree, ".git") if is_plain else follow(tree, ".git")
            found = cls(copy, folder, follow(folder, "commondir"))
            if found.head() and all(
                stamp_of(copy.status(f"{found.common}/{name}")) == FOLDER_STAMP for name in ("objects", "refs")
            ):
                return found
        return None

    def head(self) -> str:
        """Return the branch that is checked out, or else the commit, or "" if HEAD names neither."""
        text = os.fsdecode(self.copy.read(f"{self.folder}/HEAD", 4096)).rstrip("\r\n")
        name = text.removeprefix("ref: ")
        return name if _ID.fullmatch(text) or (name.startswith(git.BRANCHES) and _REF_NAME.fullmatch(name)) else ""

    def refs(self) -> dict[str, str]:
        """Return the id in each ref. Loose ones are read first, as git does, since packing may be moving them."""
        names = [f"refs/{name}" for name, _ in self.copy.files(f"{self.common}/refs")]
        loose = {name: os.fsdecode(self.copy.read(f"{self.common}/{name}", 100)).strip() for name in names}
        every = self._packed_refs() | {name: value for name, value in loose.items() if value}
        return {name: value for name, value in every.items() if _ID.fullmatch(value) and _REF_NAME.fullmatch(name)}

    @property
    def is_busy(self) -> bool:
        return any(self.copy.status(f"{self.folder}/{name}") for name in git.OPERATIONS)

    def has_a_whole_index(self) -> bool:
        data = self.copy.read(f"{self.folder}/index", _MAX_INDEX)
        sums = (hashlib.sha1(data[:-20]).digest(), bytes(20))
        return data.startswith(b"DIRC") and (data.endswith(sums) or data.endswith(hashlib.sha256(data[:-32]).digest()))

    def description(self) -> dict[str, object]:
        """Return all that a repository takes with it when it is rebuilt on the host."""
        settings: dict[str, str] = {}
        with suppress(git.GitFailed):
            text = self.copy.read(f"{self.common}/config")
            settings = dict(without_credentials(git.config(None, "--file", "-", "--no-includes", stdin=text)))
        urls = {
            match[1]: url for key, url in settings.items() if (match := re.fullmatch(r"remote\.(\w[\w-]*)\.url", key))
        }
        shallow = os.fsdecode(self.copy.read(f"{self.common}/shallow")).split()
        return {
            "format": "sha256" if settings.get("extensions.objectformat") == "sha256" else "sha1",
            "remotes": dict(list(urls.items())[:100]),
            "shallow": [commit for commit in shallow if _ID.fullmatch(commit)],
        }

    @contextmanager
    def replacing(self, path: str, content: bytes | None) -> Iterator[None]:
        """Hold a file's lock as git does, and replace the file when the block ends. With no content, remove it."""
        self.copy.create(f"{path}.lock", content or b"")
        try:
            yield
            if content is None:
                self.copy.remove(path)
            else:
                self.copy.entry(f"{path}.lock").move_to(self.copy.entry(path))
        except BaseException:
            self.copy.remove(f"{path}.lock")
            raise
        if content is None:
            self.copy.remove(f"{path}.lock")

    def write(self, path: str, content: bytes | None) -> None:
        with self.replacing(path, content):
            pass

    def move_refs(self, moves: Mapping[str, str], expected: Mapping[str, str]) -> None:
        """Set each ref, or delete it if its value is empty. Raise `FileExistsError` if the sandbox is moving one."""
        packed = {name: value for name, value in (self._packed_refs() | dict(moves)).items() if value}
        with ExitStack() as locks:
            for name in moves:
                if (name.startswith(git.BRANCHES) and name in expected) or self.copy.status(f"{self.common}/{name}"):
                    locks.enter_context(self.replacing(f"{self.common}/{name}", None))
            with self.replacing(f"{self.common}/packed-refs", packed_refs(packed)):
                if self.refs() != expected:
                    raise FileExistsError

    def _packed_refs(self) -> dict[str, str]:
        rows = os.fsdecode(self.copy.read(f"{self.common}/packed-refs", _MAX_REFS)).split("\n")
        return {name: value for value, _, name in (row.partition(" ") for row in rows) if name.startswith("refs/")}


def packed_refs(refs: Mapping[str, str]) -> bytes:
    return git.lines(f"{refs[name]} {name}" for name in sorted(refs))


def head_text(head: str) -> bytes:
    return git.lines([f"ref: {head}" if head.startswith("refs/") else head])
