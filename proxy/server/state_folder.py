"""Deciding whether a state folder may be used. It can name commands to run and files to send, so a stranger's must not.

One that git tracks is never used. One that was found in the current folder, and is not on record as the user's own,
may have come in an archive: only `serve` and `up` act on what it says, and other commands once its proxy is running.
"""

import os
from contextlib import suppress
from pathlib import Path

from egressgate.proxy.common import git
from egressgate.proxy.common.errors import SetupError, escaped_error
from egressgate.proxy.common.state import StateDir, is_locked
from egressgate.proxy.common.text import some_of
from egressgate.proxy.common.trust import STATE_FOLDER, Project
from egressgate.proxy.server.settings import Settings

_HOW_TO_TRUST = "If it is yours, run `egressgate trust`, which shows what is there. If not, delete it."


def open_state(settings: Settings) -> StateDir:
    """Return the state folder. Raise if git tracks it, or if it may be a stranger's and leads to other files."""
    folder = settings.state_dir
    try:
        require_untracked(folder)
    except git.GitFailed as error:
        if not is_trusted(settings):
            raise escaped_error(
                f"Cannot tell whether git tracks {folder.absolute()} ({error}). {_HOW_TO_TRUST}"
            ) from None
    if not _is_own(settings) and (link := _link_out_of(folder)):
        raise escaped_error(
            f"{link.absolute()} is a link to {link.readlink()}, and this state folder is not on record as yours. "
            f"{_HOW_TO_TRUST}"
        )
    return StateDir(folder)


def is_trusted(settings: Settings) -> bool:
    """Return whether to believe what the state folder says: it is the user's own, or they have started its proxy."""
    folder = settings.state_dir
    return _is_own(settings) or (not folder.is_symlink() and is_locked(folder))


def open_trusted_state(settings: Settings) -> StateDir:
    """Return the state folder, for a command that would run its commands or hand out its CA."""
    state = open_state(settings)
    if not is_trusted(settings):
        raise escaped_error(
            f"The state folder {state.path.absolute()} is not on record as yours, and one that came with a download "
            f"could run commands and send your files away. {_HOW_TO_TRUST}"
        )
    return state


def require_untracked(folder: Path) -> None:
    """Raise `SetupError` if git tracks the state folder, and `GitFailed` if git cannot say."""
    if tracked := git.find_tracked(folder):
        if folder.name == STATE_FOLDER:
            with suppress(SetupError):  # What a pull has put there would stay after `git rm --cached`.
                Project(folder.parent).revoke()
        raise escaped_error(
            f"The state folder {folder} is never used while it is tracked by git, since whoever can commit could make "
            f"it run commands, and committed keys are not secret. Git tracks "
            f"{some_of(map(str, tracked))}. Remove that with `git rm -rf`, and delete the rest of the folder. Or leave "
            "it, and give another --state-dir."
        )


def require_not_pulled(file: Path, project: Path) -> None:
    """Raise if git has put this file in the state folder of a proxy that is already running.

    A proxy in a container has no git, and sees the state folder apart from the `project`, which has the policy.
    """
    with suppress(OSError):
        is_apart = file.parent.resolve() != (project / STATE_FOLDER).resolve()
        if is_apart and file.parent.samefile(project / STATE_FOLDER) and git.may_track(project, f"{STATE_FOLDER}/"):
            raise escaped_error(
                f"Git tracks {STATE_FOLDER}, or is writing. See `egressgate doctor`, and then save it again."
            )
    with suppress(git.GitFailed):  # The proxy was allowed to start without an answer.
        if lock := git.checkout_in_progress(file):
            raise escaped_error(
                f"{file} changed while git held {lock}. If you changed it, save it again once that is gone."
            )
        require_untracked(file.parent)


def _is_own(settings: Settings) -> bool:
    if settings.is_named("state_dir"):
        return True
    project = Project(settings.project)
    return not project.has_state or project.is_recorded


def _link_out_of(folder: Path) -> Path | None:
    """Return a link that a command could write through, or read a token or a log through.

    Users link to their own secrets file and certificates. Nothing writes through those, and only a proxy reads them.
    """
    if folder.is_symlink():
        return folder
    real = os.path.realpath(folder)
    found = (parent / name for parent, _, names in folder.walk() for name in names)
    entries = (entry for entry in found if entry != StateDir(folder).secrets and entry != folder / f"{entry.stem}.pem")
    return next((entry for entry in entries if not Path(os.path.realpath(entry)).is_relative_to(real)), None)
