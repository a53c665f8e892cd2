"""Sharing the host's folders with a sandbox for as long as it runs."""

import os
import secrets
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from egressgate.netpolicy.docker.users import User
from egressgate.netpolicy.sandbox.workspace import files, git, left_alone, placeholders
from egressgate.netpolicy.sandbox.workspace.cleanup import Cleanup, afterwards
from egressgate.netpolicy.sandbox.workspace.layout import Layout
from egressgate.netpolicy.sandbox.workspace.mounts import Mount, SharedFolder
from egressgate.netpolicy.sandbox.workspace.protection import Protection
from egressgate.netpolicy.sandbox.workspace.restrictions import EMPTY_FILE, Restrictions
from egressgate.netpolicy.sandbox.workspace.run_on_host import CONFIG_LOCK
from egressgate.netpolicy.sandbox.workspace.watch import watching
from egressgate.proxy.common.errors import SetupError
from egressgate.proxy.common.text import escape_controls

_LOCK_PATIENCE = 1


@dataclass
class Sharing:
    mounts: list[Mount]
    """What a back end must mount, in this order."""
    variables: dict[str, str] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    """Sentences for the user. More may be added when the sharing ends."""


@contextmanager
def shared(
    folders: Sequence[SharedFolder], user: User, protection: Protection, stop: Callable[[str], None]
) -> Iterator[Sharing]:
    """Check the folders and yield their mounts. The block ends after the sandbox has.

    `stop` may be called from any thread, with the reason. It kills the sandbox, and returns once that is dead.
    """
    with ExitStack() as stack:
        try:
            sharing = _share(Layout(folders, user, protection), user, stop, stack)
        except OSError as error:
            raise SetupError(
                escape_controls(f"Cannot protect {error.filename} from the sandbox: {error.strerror}.")
            ) from None
        yield sharing


def _share(layout: Layout, user: User, stop: Callable[[str], None], stack: ExitStack) -> Sharing:
    restrictions = layout.restrictions
    sharing = Sharing([], _authorship(layout) | _housekeeping(layout), layout.warnings)
    frozen = restrictions.exposed(restrictions.frozen)
    if restrictions.writable:
        sign = f"/.egressgate-{secrets.token_hex(8)}"
        sharing.mounts.append(Mount(sign, EMPTY_FILE))
        cleanup = Cleanup(
            owner=user,
            sign=sign,
            writable=restrictions.writable,
            covered={*frozen, *restrictions.hidden},
            git_folders=layout.git_folders,
            marked=list(layout.left_alone),
            absent=layout.absent(),
        )
        stack.enter_context(afterwards(cleanup, sharing.warnings))
        frozen = [path for path in frozen if _hold(path, restrictions, user, stack)]
        for folder, paths in layout.linked.items():
            for path in paths:
                placeholders.link_into(folder, path)
        for repository, paths in layout.left_alone.items():
            _leave_alone(repository, paths, user, stack, sharing.warnings)
    links = restrictions.exposed(restrictions.links)
    watched = {*frozen, *restrictions.hidden, *restrictions.pins(), *links} - layout.unwatched
    checked = {*frozen, *links} - layout.unwatched
    stack.enter_context(watching(watched, checked, user, stop, sharing.warnings))
    sharing.mounts += layout.mounts()
    for mount in sharing.mounts:
        if mount.source and mount.source.resolve() != mount.source:  # From here on, the watch would see it happen.
            raise SetupError(escape_controls(f"{mount.source} became a symbolic link while the sandbox was starting."))
    return sharing


def _hold(path: Path, restrictions: Restrictions, user: User, stack: ExitStack) -> bool:
    """See that a frozen path exists for as long as the sandbox does. Return False if nobody can make it."""
    if path.name == CONFIG_LOCK:
        _await_lock(path)
    if path.is_file() and path.stat().st_size and not placeholders.is_placeholder(path):
        return True
    try:
        mode = 0o700 if path in restrictions.hidden else 0o755
        stack.enter_context(placeholders.held(path, restrictions.frozen[path], user, mode))
    except PermissionError as error:
        if not os.path.lexists(path) and path.parent.stat().st_uid == user.uid:  # The sandbox could chmod the folder.
            raise PermissionError(error.errno, error.strerror, str(path)) from None
    return os.path.lexists(path)


def _await_lock(lock: Path) -> None:
    deadline = time.monotonic() + _LOCK_PATIENCE
    while os.path.lexists(lock) and not placeholders.is_placeholder(lock):
        if time.monotonic() > deadline:
            raise SetupError(escape_controls(f"Git has locked its configuration. If no git is running, remove {lock}."))
        time.sleep(0.02)


def _leave_alone(
    repository: git.Repository, paths: list[Path], user: User, stack: ExitStack, warnings: list[str]
) -> None:
    assert repository.tree
    names = [str(path.relative_to(repository.tree)) for path in paths]
    stack.enter_context(left_alone.recorded(repository, names, user))
    try:
        left_alone.mark(repository, names, user)
    except (OSError, git.GitFailed) as error:
        warnings.append(
            escape_controls(f"Git may fail on the hidden and protected files that {repository.tree} tracks: {error}.")
        )


def _authorship(layout: Layout) -> dict[str, str]:
    """Return the variables with which a commit has the author that it would have on the host."""
    tops = [each for each in layout.repositories if each.tree in layout.restrictions.writable]
    if not tops or any(b"[user]" in files.read_or_empty(each.common / "config").lower() for each in tops):
        return {}
    settings = dict(layout.users_config)
    return {
        f"GIT_{role}_{part.upper()}": settings[f"user.{part}"]
        for role in ("AUTHOR", "COMMITTER")
        for part in ("name", "email")
        if f"user.{part}" in settings
    }


def _housekeeping(layout: Layout) -> dict[str, str]:
    """Return the variables that keep `git gc` from the reflogs. It would fail on those of other, frozen worktrees."""
    if not any(folder / "worktrees" in layout.restrictions.frozen for folder in layout.git_folders):
        return {}
    return {
        "GIT_CONFIG_COUNT": "2",
        "GIT_CONFIG_KEY_0": "gc.reflogExpire",
        "GIT_CONFIG_VALUE_0": "never",
        "GIT_CONFIG_KEY_1": "gc.reflogExpireUnreachable",
        "GIT_CONFIG_VALUE_1": "never",
    }
