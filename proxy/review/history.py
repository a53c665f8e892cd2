"""Reading a policy and its includes as they were in a git commit. The work tree has no effect on the result."""

import errno
import os
import shlex
from pathlib import Path

from egressgate.proxy.common.errors import SetupError
from egressgate.proxy.common.git import GitFailed, run_git
from egressgate.proxy.common.text import escape_controls
from egressgate.proxy.policy.load.files import Files


class CommittedFiles(Files):
    def __init__(self, ref: str, policy: Path) -> None:
        self._folder = policy.parent if policy.is_absolute() else Path()
        up = self._git("rev-parse", "--show-cdup").decode().strip()
        self._top = os.path.abspath(self._folder / up)  # noqa: PTH100
        self._commit = self._git("rev-parse", "--verify", "--end-of-options", f"{ref}^{{commit}}").decode().strip()

    def identity(self, path: Path) -> str:
        return os.path.abspath(path)  # noqa: PTH100

    def has(self, path: Path) -> bool:
        try:
            self.read(path, 1)
        except FileNotFoundError:
            return False
        return True

    def read(self, path: Path, max_bytes: int) -> bytes:
        inside = Path(os.path.relpath(path, self._top))
        if ".." in inside.parts:
            raise SetupError(f"{path} is outside the repository, so its past is not known. Compare two files instead.")
        query = f"{self._commit}:{inside}\n".encode()
        head, _, rest = self._git("cat-file", "--batch", "--follow-symlinks", input=query).partition(b"\n")
        if head.endswith(b" missing"):
            if self._git("ls-tree", "--full-tree", self._commit, "--", str(inside)).startswith(b"100"):
                raise SetupError(
                    f"This partial clone lacks the past of {path}. "
                    f"Fetch it with: git show {self._commit[:12]}:{shlex.quote(str(inside))}"
                )
            raise FileNotFoundError(errno.ENOENT, f"it is not in commit {self._commit[:12]}")
        if head.split()[1] != b"blob":
            raise SetupError(f"{path} is not a file in commit {self._commit[:12]}. Compare two files instead.")
        return rest[:-1][:max_bytes]

    def _git(self, *arguments: str, input: bytes = b"") -> bytes:
        try:
            return run_git(self._folder, *arguments, input=input)
        except GitFailed as error:
            raise SetupError(
                f"--base cannot be read ({escape_controls(str(error))}). "
                "Run this in the repository, with that commit fetched."
            ) from None
