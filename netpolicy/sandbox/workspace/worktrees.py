"""A linked worktree, whose objects and refs lie in another folder: the git folder of its main repository."""

import os
from pathlib import Path
from typing import NamedTuple

from egressgate.netpolicy.sandbox.workspace import git


class Worktree(NamedTuple):
    repository: git.Repository
    common_target: str
    """Where git, in the sandbox, looks for the main repository's git folder."""


def linked_worktree(tree: Path, target: str) -> Worktree | None:
    """Return the worktree that is to be mounted at `target`, if its main repository agrees that it is one.

    An earlier sandbox may have written the `.git` file, and so that file alone must get no folder mounted. The main
    repository's record of the worktree names it in return, and only someone who could write there can have made that.
    """
    repository = git.repository_at(tree)
    if repository is None or repository.common.is_relative_to(tree):
        return None
    folder, named = repository.folder, git.named_folder(tree)
    if (
        folder.parent == repository.common / "worktrees"
        and Path(os.path.normpath(tree / named)) == folder
        and Path(os.path.realpath(folder / git.pointer(folder / "gitdir"))) == tree / ".git"
        and git.is_git_folder(repository.common)
    ):
        return Worktree(repository, str(Path(os.path.normpath(Path(target, named))).parent.parent))
    return None
