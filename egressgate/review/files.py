"""Which policy a review reads: as it was in a git commit, or the one that a team's file belongs to."""

import errno
import os
import shlex
from contextlib import suppress
from pathlib import Path

from egressgate.proxy.common.errors import SetupError
from egressgate.proxy.common.git import GitFailed, run_git
from egressgate.proxy.common.text import escape_controls
from egressgate.proxy.policy.load.document import ValueCounter
from egressgate.proxy.policy.load.files import MAX_SIZE, MAX_VALUES, ON_DISK, Files
from egressgate.proxy.policy.load.loader import PolicyLoader
from egressgate.proxy.policy.load.problems import ParseError, PolicyError, Problem
from egressgate.proxy.policy.load.sections import parse_file
from egressgate.proxy.policy.load.teams import read_team
from egressgate.proxy.policy.policy import Policy
from egressgate.proxy.policy.teams import Team
from egressgate.proxy.policy.terms import Mode

_USUAL_NAME = "egress.yaml"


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


def load_for_team(loader: PolicyLoader, name: str | None, files: Files = ON_DISK) -> Policy:
    """Load a policy, and raise `PolicyError` only if the top level or this team's file has a problem.

    Any other team whose file does not load comes with its `problems`, and no rules.
    """
    policy = loader.load(files, lambda path: None)
    if name and (team := policy.teams.get(name)) and team.problems:
        try:
            return loader.load(files, lambda path: None, strict=True)
        except PolicyError as error:
            raise PolicyError(each for each in error.problems if _is_of(team, each)) from None
    return policy


def _is_of(team: Team, problem: Problem) -> bool:
    """A file that cannot be read is reported at the team's entry, which may share its line with another's."""
    return problem.message.startswith(f"in team {team.name}, ")


def owner_of(file: Path, usual: Path) -> tuple[Path, str] | None:
    """Return the policy that lists this file as a team's, and that team's name.

    The policy is looked for at `usual`, and then in the file's folder and each folder above it.
    """
    identity = ON_DISK.identity(file)
    for policy in (usual, *(folder / _USUAL_NAME for folder in Path(identity).parents)):
        if ON_DISK.identity(policy) == identity:
            continue
        with suppress(OSError, ParseError):
            parsed = parse_file(str(policy), ON_DISK.read(policy, MAX_SIZE), (), False, ValueCounter(MAX_VALUES))
            for team in (read_team(node, policy, Mode.ENFORCE, ()) for node in parsed.teams):
                if ON_DISK.identity(Path(team.file)) == identity:
                    return policy, team.name
    return None
