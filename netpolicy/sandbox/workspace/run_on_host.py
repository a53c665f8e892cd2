"""The files whose content a program on the host would run later, with no sandbox around it."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from egressgate.netpolicy.sandbox.workspace import files, git
from egressgate.netpolicy.sandbox.workspace.placeholders import LINKS, NOTE, THIS_FOLDER
from egressgate.netpolicy.sandbox.workspace.restrictions import Restrictions

RESERVED = (
    *(".claude", ".codex", ".cursor", ".gemini", ".mcp.json"),
    *(".devcontainer", ".idea", ".vscode"),
    *(".envrc", ".gitmodules"),
)
"""At the top of a project, these are frozen even if they are missing."""
KNOWN = (
    *RESERVED,
    *(".agents", ".aider.conf.yml", ".continue", ".kiro", ".opencode", "opencode.json", ".roo", ".windsurf"),
    *(".devcontainer.json", ".dir-locals.el", ".exrc", ".nvim.lua", ".zed"),
    *(".githooks", ".husky", ".lefthook.yml", "lefthook.yml", "lefthook-local.yml", ".pre-commit-config.yaml"),
    *(".bash_profile", ".bashrc", ".gitconfig", ".profile", ".zprofile", ".zshrc", ".mise.toml", "mise.toml"),
)
"""These are frozen where they exist, at the top of a project or of a repository within it."""
CONFIG_LOCK = "config.lock"

_IN_EVERY_GIT_FOLDER = {"commondir": THIS_FOLDER, "config.worktree": NOTE}
# With the lock held, git on the host cannot replace the configuration, which would undo its mount.
_IN_A_COMMON_FOLDER = {"config": NOTE, CONFIG_LOCK: NOTE, "hooks": None, "info/attributes": NOTE}
_MAY_NAME_A_PATH = re.compile(rb"(?i)hookspath|include|fsmonitor")
_INCLUDE = re.compile(r"include\.path|includeif\..*\.path", re.DOTALL)
_MAX_INCLUDES = 100


def protect_project(restrictions: Restrictions, tree: Path, *, reserve: bool) -> None:
    for name in (*KNOWN, LINKS):
        if (reserve and name in RESERVED) or os.path.lexists(tree / name):
            _freeze_with_links(restrictions, tree / name)
    if (tree / ".git").is_file() or (tree / ".git").is_symlink():
        restrictions.freeze(tree / ".git")


def protect_git_folder(restrictions: Restrictions, folder: Path) -> None:
    is_common = git.common_folder(folder) == folder
    for name, placeholder in (_IN_EVERY_GIT_FOLDER | (_IN_A_COMMON_FOLDER if is_common else {})).items():
        _freeze_with_links(restrictions, folder / name, placeholder)
    if not is_common:
        # Git would prune the record of a worktree that is not where the record says, unless it is locked.
        restrictions.freeze(folder / "locked", NOTE)
        restrictions.freeze(folder / "gitdir", NOTE)
    elif os.path.lexists(folder / "worktrees"):
        restrictions.freeze(folder / "worktrees")


def protect_configured(restrictions: Restrictions, repository: git.Repository, users: git.Config) -> None:
    """Freeze the hooks, the monitor and the further files that the repository's or the user's configuration names."""
    base = repository.tree or repository.folder
    for key, value in (*users, *_settings(restrictions, repository)):
        path = base / os.path.expanduser(value)  # noqa: PTH111 - Path's own raises for an unknown user.
        if value and (key == "core.hookspath" or (key == "core.fsmonitor" and os.path.isfile(path))):  # noqa: PTH113
            _freeze_with_links(restrictions, path)


def _settings(restrictions: Restrictions, repository: git.Repository) -> Iterator[tuple[str, str]]:
    """Yield the repository's settings, and freeze each file that it includes, whatever the include's condition."""
    pending = [repository.common / "config", repository.folder / "config.worktree"]
    for _ in range(_MAX_INCLUDES):
        if not pending:
            return
        file = pending.pop()
        text = files.read_or_empty(Path(os.path.realpath(file)))
        with suppress(git.GitFailed):  # Then git on the host cannot use it either.
            for key, value in git.parse_config(text) if _MAY_NAME_A_PATH.search(text) else ():
                yield key, value
                if value and _INCLUDE.fullmatch(key):
                    pending.append(file.parent / os.path.expanduser(value))  # noqa: PTH111
                    restrictions.freeze(pending[-1], NOTE)  # Git fails if an included path is a folder.


def _freeze_with_links(restrictions: Restrictions, path: Path, placeholder: bytes | None = None) -> None:
    """Freeze the path. If it is a folder, freeze what its links lead to as well: a hook is often one."""
    end = restrictions.freeze(path, placeholder)
    with suppress(OSError):
        for entry in filter(Path.is_symlink, list(end.iterdir())):
            if not end.is_relative_to(os.path.realpath(entry)):
                restrictions.freeze(entry)
