"""Disarming the repositories that a sandbox made, once it has ended.

No mount can cover a folder that did not exist, and git on the host enters a new one unasked: `git status` runs in every
submodule that the index names. So a new repository keeps only settings that run nothing. Nothing is deleted.
"""

import os
import re
import stat
from collections.abc import Iterator, Set
from contextlib import suppress
from pathlib import Path

from egressgate.netpolicy.docker.users import User
from egressgate.netpolicy.sandbox.workspace import files, git
from egressgate.netpolicy.sandbox.workspace.placeholders import is_placeholder

_INERT = re.compile(
    r"core\.(repositoryformatversion|filemode|bare|logallrefupdates|ignorecase|precomposeunicode|symlinks|autocrlf|eol"
    r"|sparsecheckout|sparsecheckoutcone)"
    r"|extensions\.(objectformat|refstorage|worktreeconfig|partialclone|relativeworktrees)"
    r"|remote\..+\.(url|pushurl|fetch|push|mirror|tagopt|promisor|partialclonefilter)"
    r"|branch\..+\.(remote|pushremote|merge|rebase|description)"
    r"|submodule\.(active|.+\.(url|active|branch))"
    r"|user\.(name|email)|init\.defaultbranch|pull\.(rebase|ff)|push\.(default|autosetupremote)|index\.sparse"
    r"|commit\.gpgsign|gc\.auto|maintenance\.auto|lfs\.repositoryformatversion|advice\.\w+"
)


def sweep(folder: Path, skipped: Set[Path], known: Set[Path], owner: User) -> Iterator[str]:
    """Disarm each git folder that is not `known`, without entering what is `skipped`. Yield what was done."""
    pending, closed = [str(folder)], set(map(str, skipped))
    while pending:
        current = pending.pop()
        try:
            entries = _list(current)
            pending += (each.path for each in entries if each.is_dir(follow_symlinks=False) and each.path not in closed)
            # A file system may ignore case.
            if any(each.name.upper() == "HEAD" for each in entries) and (path := Path(current)) not in known:
                _unlock(path, stat.S_IXUSR)
                if git.is_git_folder(path):
                    yield from _disarm(path, owner)
        except FileNotFoundError:
            continue
        except OSError as error:
            yield f"{current} could not be checked for git hooks and settings: {error.strerror}."


def _list(folder: str) -> list[os.DirEntry[str]]:
    if not os.access(folder, os.R_OK | os.X_OK):  # Git can enter a folder that cannot be listed.
        _unlock(Path(folder), stat.S_IRUSR | stat.S_IXUSR)
    with os.scandir(folder) as listing:
        return list(listing)


def _unlock(folder: Path, bits: int) -> None:
    """Give back permissions that the sandbox, which is the same user, may have taken away."""
    if stat.S_ISDIR(mode := folder.lstat().st_mode) and mode & bits != bits:
        folder.chmod(stat.S_IMODE(mode) | bits)


def _disarm(folder: Path, owner: User) -> Iterator[str]:
    def set_aside(name: str) -> str:
        _unlock(folder, stat.S_IRWXU)
        return files.set_aside(folder / name).name

    if os.path.lexists(folder / "commondir") and not _has_checked_common_folder(folder):
        yield f"The new {folder}/commondir leads to no repository. It was renamed to {set_aside('commondir')}."
    if _has_hooks(folder / "hooks"):
        yield f"The new repository {folder} had hooks, which git would run. They are now in {set_aside('hooks')}."
    for name in ("config", "config.worktree"):
        if not os.path.lexists(folder / name):
            continue
        try:
            settings = git.parse_config(files.read(folder / name))
        except (OSError, git.GitFailed):
            if git.is_installed():
                yield f"The new {folder / name} could not be read. It was renamed to {set_aside(name)}."
            else:
                yield f"The new {folder / name} was not checked, because git is not installed. Read it before use."
            continue
        inert = [(key, value) for key, value in settings if _is_inert(folder, key, value)]
        if removed := sorted({key for key, _ in {*settings} - {*inert}}):
            aside = set_aside(name)
            files.create(folder / name, b"".join(_setting(key, value) for key, value in inert), owner)
            yield (
                f"Settings that may run a program were taken out of the new {folder / name}: "
                f"{', '.join(removed)[:200]}. The original is {aside}."
            )


def _has_checked_common_folder(folder: Path) -> bool:
    """Return whether `commondir` leads to a git folder, since the walk looks at no other folder's settings."""
    return bool(git.pointer(folder / "commondir")) and git.is_git_folder(git.common_folder(folder))


def _has_hooks(hooks: Path) -> bool:
    if hooks.is_symlink():
        return True
    with suppress(FileNotFoundError, NotADirectoryError):
        names = {entry.name for entry in _list(str(hooks)) if not entry.name.endswith(".sample")}
        return bool(names - ({".gitignore"} if is_placeholder(hooks) else set()))
    return False


def _is_inert(folder: Path, key: str, value: str) -> bool:
    if key == "core.worktree":  # A submodule has this. Any other value would let a checkout write anywhere.
        repository = git.repository_at(Path(os.path.realpath(folder / value)))
        return repository is not None and repository.folder == folder
    return _INERT.fullmatch(key) is not None


def _setting(key: str, value: str) -> bytes:
    section, _, rest = key.partition(".")
    subsection, _, name = rest.rpartition(".")
    heading = f"{section} {_quoted(subsection)}" if subsection else section
    return os.fsencode(f"[{heading}]\n\t{name} = {_quoted(value)}\n")


def _quoted(text: str) -> str:
    return '"' + text.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n") + '"'
