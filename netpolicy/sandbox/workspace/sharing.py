"""Sharing the host's folders with a sandbox for as long as it runs: in place, or through a private copy."""

import os
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from egressgate.netpolicy.docker.users import User
from egressgate.netpolicy.sandbox.workspace import git, git_folder, storage, upkeep
from egressgate.netpolicy.sandbox.workspace.credentials import holds_a_token
from egressgate.netpolicy.sandbox.workspace.git import Checkout, GitFailed
from egressgate.netpolicy.sandbox.workspace.mounts import (
    WORKSPACE,
    Guest,
    Mode,
    Mount,
    SharedFolder,
    require_safe_location,
    unsafe_location,
)
from egressgate.netpolicy.sandbox.workspace.protection import Protection
from egressgate.netpolicy.sandbox.workspace.reserved import ReservedPlaces
from egressgate.netpolicy.sandbox.workspace.screen import Screen
from egressgate.netpolicy.sandbox.workspace.storage import Origin
from egressgate.netpolicy.sandbox.workspace.sync import Sync
from egressgate.netpolicy.sandbox.workspace.tree import join
from egressgate.proxy.common.errors import SetupError
from egressgate.proxy.common.governing import inode_of
from egressgate.proxy.common.text import escape_controls

_PROGRAMS = ("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/libx32", "/opt")
"""Every sandbox can read these places, though on Docker they are its image's."""

_GIT_SETTINGS = "/.git-settings"
_EMPTY_FILE = Path(os.devnull)
_MAX_LISTED = 5


@dataclass
class Sharing:
    protection: Protection
    mounts: list[Mount] = field(default_factory=list)
    """What a back end must mount, in this order."""
    variables: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    copies: list[Sync] = field(default_factory=list)

    @property
    def warnings(self) -> list[str]:
        """Sentences for the user. More may be added until the sharing has ended."""
        return [*map(escape_controls, self.notes), *(warning for copy in self.copies for warning in copy.warnings)]

    def step(self) -> None:
        """Bring the copies and their folders into step now."""
        for copy in self.copies:
            copy.step()


@contextmanager
def shared(folders: Sequence[SharedFolder], guest: Guest, learn: Callable[[], Protection]) -> Iterator[Sharing]:
    """Check the folders and yield their mounts. The block ends after the sandbox has."""
    sharing, reserved = Sharing(learn()), ReservedPlaces()
    for share in folders:
        _require_shareable(share, sharing.protection, reserved)
    with ExitStack() as stack:
        for share in folders:
            try:
                screen = Screen(share, sharing.protection, learn)
                mounts = (
                    None if share.mode in (Mode.RW, Mode.REVIEW) else _in_place(share, screen, guest.user, reserved)
                )
                mounts = mounts or _through_a_copy(share, screen, guest, folders, sharing, stack)
            except OSError as error:
                raise _refusal(f"Cannot share {share.folder}: {error.filename or 'it'}: {error.strerror}.") from None
            except GitFailed as error:
                raise _refusal(f"Cannot share {share.folder}, because of a repository in it: {error}.") from None
            sharing.mounts += mounts
            sharing.notes += _left_out_notes(share, screen)
        for copy in sharing.copies:
            copy.keep_in_step()
        yield sharing


def _require_shareable(share: SharedFolder, protection: Protection, reserved: ReservedPlaces) -> None:
    folder, writable = share.folder, share.mode is not Mode.READ_ONLY
    require_safe_location(folder, protection.engine_socket)
    reserved.require_outside(folder, writable)
    if not folder.is_dir():
        raise SetupError(f"{folder} is not a folder.")
    inodes = [inode_of(part.stat()) for part in (folder, *folder.parents)]
    if protection.states.intersection(inodes):
        raise unsafe_location(folder, "a proxy's state folder")
    reserved.require_none_within(folder, writable, {folder / path for path in share.hidden}, True)
    if writable and protection.doubts:
        raise SetupError(
            f"{folder} cannot be mounted writable, because it is not known which files govern sandboxes. "
            f"{protection.doubts[0]}"
        )
    for governing in filter(None, (*map(protection.sealed.get, inodes), protection.unprotectable.get(inodes[0]))):
        if writable:
            raise _could_change(folder, governing, "Mount it read-only")


def _in_place(share: SharedFolder, screen: Screen, user: User, reserved: ReservedPlaces) -> list[Mount] | None:
    """Return the mounts of the folder itself, or None if only a copy can keep back what a reader may not have.

    A mount over a file is gone as soon as the user saves that file, as editors do, by renaming another over it.
    """
    folder, is_direct, found = share.folder, share.mode is Mode.DIRECT, screen.scan()
    reserved.require_no_second_name(folder, is_direct, found.linked)
    checkouts = [checkout for tree in found.trees if (checkout := Checkout.at(folder / tree, folder))]
    commons = {each.common for each in checkouts}
    outside = sorted(common for common in commons if not common.is_relative_to(folder))
    files = sorted(path for path in screen.left_out if not (folder / path).is_dir())
    if not is_direct and (files or outside):
        return None
    read_only = {join(tree, ".git") for tree in found.trees} | {
        str(each.relative_to(folder)) for each in commons - {*outside}
    }
    if is_direct:
        _require_fit_for_direct(share, screen, user, read_only, outside)
    mounts = [Mount(str(common), common) for common in outside]
    for top in share.places:
        mounts.append(Mount(top, folder, writable=is_direct))
        mounts += [
            Mount(f"{top}/{path}", folder / path) for path in sorted(read_only - screen.left_out.keys()) if is_direct
        ]
        mounts += [Mount(f"{top}/{path}", _EMPTY_FILE if path in files else None) for path in sorted(screen.left_out)]
    return mounts


def _require_fit_for_direct(
    share: SharedFolder, screen: Screen, user: User, read_only: set[str], outside: list[Path]
) -> None:
    folder, status = share.folder, share.folder.stat()
    governing = screen.governing | {
        path for path, what in screen.left_out.items() if what in (Screen.STATE, Screen.SECRET)
    }
    if governing:
        first = min(governing, key=lambda path: (not os.path.lexists(folder / path), path))
        raise _could_change(folder, str(folder / first), "Use :rw in place of :direct, or move that out")
    dangers = {path: what for path, what in screen.left_out.items() if what not in (Screen.HIDDEN, Screen.MOUNTED)}
    dangers |= {str(each / "config"): Screen.CREDENTIAL for each in outside if holds_a_token(str(each / "config"))}
    dangers |= {path: "a link that no mount can protect" for path in read_only if (folder / path).is_symlink()}
    if dangers:
        named = _listed(f"{path} ({what})" for path, what in sorted(dangers.items()))
        raise _refusal(
            f"{folder} holds what a sandbox must not have: {named}. Use :rw in place of :direct, move it away, or add "
            "--hide PATH. If it holds no secret, add --harmless PATH."
        )
    if not status.st_mode & (0o200 if status.st_uid == user.uid else 0o020 if status.st_gid == user.gid else 0o002):
        raise SetupError(f"The sandbox runs as {user} and could not write {folder}. Run: chown -R {user} {folder}")


def _through_a_copy(
    share: SharedFolder,
    screen: Screen,
    guest: Guest,
    folders: Sequence[SharedFolder],
    sharing: Sharing,
    stack: ExitStack,
) -> list[Mount]:
    folder = share.folder
    for name in upkeep.recover(storage.copies_of(folder)):
        sharing.notes.append(
            f"{name} was ended before its last changes came out. See `egressgate changes show {name}`."
        )
    place, lock = storage.take_a_copy(folder)
    stack.callback(upkeep.prune)
    stack.enter_context(lock)
    origin = Origin(
        id=guest.id,
        name=guest.name,
        name_for_refs=upkeep.name_for_refs(guest.name, guest.id),
        folder=str(folder),
        seen_at=list(share.places),
        started_in=os.path.realpath("."),
        started=time.time(),
        mode=share.mode,
        readable=[*_PROGRAMS, *guest.readable, *(each.target for each in folders)],
    )
    copy = stack.enter_context(closing(Sync(origin, place, screen, guest.user if os.geteuid() == 0 else None)))
    copy.start(guest.progress)
    stack.callback(copy.finish)
    if screen.unasked and share.mode is not Mode.READ_ONLY:
        what = f"the policy of the proxy that uses {screen.unasked[0]}, which was not asked"
        raise _could_change(folder, what, "Name that proxy with --admin")
    sharing.copies.append(copy)
    repositories = copy.repositories
    tracked = [join(tree, path) for tree in repositories.checkouts for path in repositories.tracked_but_left_out(tree)]
    if tracked:
        sharing.notes.append(f"git tracks {_listed(tracked)}, so the sandbox can still read that from the history.")
    mounts = [Mount(top, place / "files", writable=share.mode is not Mode.READ_ONLY) for top in share.places]
    if not sharing.variables:
        mounts.append(Mount(_GIT_SETTINGS, _write_git_settings(place / "settings")))
        sharing.variables["GIT_CONFIG_SYSTEM"] = f"{_GIT_SETTINGS}/config"
    return mounts


def _write_git_settings(folder: Path) -> Path:
    """Give git in the sandbox the user's name and ignore list, also for the repositories that it makes."""
    users: git.Config = []
    with suppress(GitFailed):
        users = git.config(None, "--includes")
    usual = Path(os.environ.get("XDG_CONFIG_HOME") or "~/.config", "git/ignore")
    ignored = b""
    with suppress(OSError):
        ignored = Path(os.path.expanduser(dict(users).get("core.excludesfile", usual))).read_bytes()  # noqa: PTH111
    ours = {
        "include.path": "/etc/gitconfig",
        "core.excludesfile": f"{_GIT_SETTINGS}/ignore",
        "init.defaultrefformat": "files",  # The host reads refs only in this form.
    }
    folder.mkdir(exist_ok=True)
    folder.chmod(0o755)
    for name, content in {
        "config": git_folder.config_text([*ours.items(), *git_folder.personal(users)]),
        "ignore": ignored,
    }.items():
        (folder / name).write_bytes(content)
        (folder / name).chmod(0o644)
    return folder


def _left_out_notes(share: SharedFolder, screen: Screen) -> Iterator[str]:
    unasked = {
        path: what
        for path, what in screen.left_out.items()
        if what not in (Screen.HIDDEN, Screen.STATE, Screen.SPECIAL)
    }
    if unasked:
        where = "" if share.target == WORKSPACE else f" of {share.folder}"
        fix = " To let in one that holds no secret, add --harmless PATH." * (Screen.CREDENTIAL in unasked.values())
        yield f"left out{where}: {_listed(f'{path} ({what})' for path, what in sorted(unasked.items()))}.{fix}"
    if share.target == WORKSPACE and not os.path.lexists(share.folder / ".git"):
        for around in git.checkouts_around(share.folder)[:1]:
            inner = share.folder.relative_to(around.tree)
            yield (
                f"git will not work in the sandbox, because the workspace is only a part of the repository "
                f"{around.tree}. To use git, make that the workspace, and `cd {inner}` inside."
            )


def _listed(items: Iterable[str]) -> str:
    every = list(items)
    return ", ".join(every[:_MAX_LISTED]) + f" and {len(every) - _MAX_LISTED:,} more" * (len(every) > _MAX_LISTED)


def _could_change(folder: Path, what: str, fix: str) -> SetupError:
    return _refusal(
        f"A sandbox that can write {folder} could change {what}, and so its own limits. "
        f"{fix}, or give the sandbox a folder that holds none of the proxy's files."
    )


def _refusal(message: str) -> SetupError:
    return SetupError(escape_controls(message))  # An earlier sandbox may have chosen the names in it.
