"""Sharing the host's folders with a sandbox for as long as it runs: in place, or through a private copy."""

import os
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from itertools import batched
from pathlib import Path

from msgspec import Struct, field

from egressgate.netpolicy.docker.users import User
from egressgate.netpolicy.sandbox.workspace import git, git_folder, storage, upkeep
from egressgate.netpolicy.sandbox.workspace.filter import RUN_ON_HOST
from egressgate.netpolicy.sandbox.workspace.git import Checkout
from egressgate.netpolicy.sandbox.workspace.mounts import (
    WORKSPACE,
    Guest,
    Mount,
    SharedFolder,
    ShareMode,
    could_change,
    holds_a_token,
    require_safe_location,
    unsafe_location,
)
from egressgate.netpolicy.sandbox.workspace.reserved import ReservedPlaces
from egressgate.netpolicy.sandbox.workspace.screen import Findings, Protection, Screen
from egressgate.netpolicy.sandbox.workspace.storage import ChangeSource
from egressgate.netpolicy.sandbox.workspace.sync import Sync
from egressgate.netpolicy.sandbox.workspace.tree import join, lineage
from egressgate.proxy.common.errors import escaped_error
from egressgate.proxy.common.git import GitFailed
from egressgate.proxy.common.governing import inode_of
from egressgate.proxy.common.text import escape_controls, some_of

_PROGRAMS = ("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/libx32", "/opt")
"""Every sandbox can read these places, though on Docker they are its image's."""

_GIT_SETTINGS = "/.git-settings"

_EMPTY_FILE = Path(os.devnull)


class Sharing(Struct):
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
        if share.mode is not ShareMode.READ_ONLY:
            _require_governing_files_known(share, sharing.protection)
            _require_outside_settings(share, folders)
    with ExitStack() as stack:
        for share in folders:
            with _explained(share.folder):
                screen, mounts = Screen(share, sharing.protection, learn), None
                if share.mode is ShareMode.DIRECT:
                    mounts = direct_mounts(share, screen, guest.user, reserved)
                elif share.mode is ShareMode.READ_ONLY:
                    mounts = read_only_mounts(share, screen)
                if mounts is None:
                    screen = Screen(share, sharing.protection, learn)
                    mounts = stack.enter_context(_copied(share, screen, _origin(share, guest, folders), guest, sharing))
                sharing.mounts += mounts
                sharing.notes += [*_left_out_notes(share, screen), *_larger_repository_notes(share)]
        for copy in sharing.copies:
            copy.keep_in_step()
        yield sharing


@contextmanager
def _explained(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise escaped_error(f"Cannot share {folder}: {error.filename or 'it'}: {error.strerror}.") from None
    except GitFailed as error:
        raise escaped_error(f"Cannot share {folder}, because of a repository in it: {error}.") from None


def _require_shareable(share: SharedFolder, protection: Protection, reserved: ReservedPlaces) -> None:
    folder, writable = share.folder, share.mode is not ShareMode.READ_ONLY
    require_safe_location(folder, protection.engine_socket)
    reserved.require_outside(folder, writable)
    if not folder.is_dir():
        modes = " A mode is one of :ro, :rw, :review and :direct." if ":" in folder.name else ""
        raise escaped_error(f"{folder} is not a folder.{modes}")
    if any(inode_of(part.stat()) in protection.states for part in (folder, *folder.parents)):
        raise unsafe_location(folder, "a proxy's state folder")
    reserved.require_none_within(folder, writable, {folder / path for path in share.hidden})


def _require_governing_files_known(share: SharedFolder, protection: Protection) -> None:
    """Refuse a writable folder in which the filter could not tell which files govern sandboxes."""
    folder = share.folder
    if protection.doubts:
        raise escaped_error(
            f"{folder} cannot be mounted writable, because it is not known which files govern sandboxes. "
            f"{protection.doubts[0]}"
        )
    inodes = [inode_of(part.stat()) for part in (folder, *folder.parents)]
    for governing in (*map(protection.sealed.get, inodes), protection.unprotectable.get(inodes[0])):
        if governing:
            raise could_change(folder, governing, "Mount it read-only")


def _require_outside_settings(share: SharedFolder, folders: Sequence[SharedFolder]) -> None:
    """Refuse a writable folder that is a way round the filter, which sees only the names below a folder's top."""
    folder = share.folder
    around = [each.folder for each in folders if each.folder in folder.parents]
    for part in (folder, *folder.parents):
        name = part.name.casefold()
        if name == ".git" or (name in RUN_ON_HOST and any(top in part.parents for top in around)):
            raise escaped_error(
                f"{folder} cannot be writable, because the host runs what {part} says. Mount it read-only."
            )


def _origin(share: SharedFolder, guest: Guest, folders: Sequence[SharedFolder]) -> ChangeSource:
    return ChangeSource(
        id=guest.id,
        name=guest.name,
        name_for_refs=upkeep.name_for_refs(guest.name, guest.id),
        folder=str(share.folder),
        seen_at=share.places,
        started_in=os.path.realpath("."),
        started=time.time(),
        mode=share.mode,
        readable=[*_PROGRAMS, *guest.readable, *(each.target for each in folders)],
    )


@contextmanager
def _copied(
    share: SharedFolder, screen: Screen, origin: ChangeSource, guest: Guest, sharing: Sharing
) -> Iterator[list[Mount]]:
    """Yield the mounts of a private copy, and take the sandbox's last changes from it when the block ends."""
    writable = share.mode is not ShareMode.READ_ONLY
    for name in upkeep.recover(storage.copies_of(share.folder), sharing.notes.append):
        sharing.notes.append(f"{name} ended before its last changes came out. See `egressgate changes show {name}`.")
    place, lock = storage.take_a_copy(share.folder)
    with ExitStack() as stack:
        stack.callback(upkeep.prune)
        stack.enter_context(lock)
        copy = stack.enter_context(closing(Sync(origin, place, screen, guest.user if os.geteuid() == 0 else None)))
        copy.start(guest.progress)
        stack.callback(copy.finish)
        if writable and screen.unasked:
            what = f"the policy of the proxy that uses {screen.unasked[0]}, which was not asked"
            raise could_change(share.folder, what, "Name that proxy with --admin")
        sharing.copies.append(copy)
        mounts = [Mount(top, place / "files", writable) for top in share.places]
        if not sharing.variables:
            mounts.append(Mount(_GIT_SETTINGS, _write_git_settings(place / "settings")))
            sharing.variables["GIT_CONFIG_SYSTEM"] = f"{_GIT_SETTINGS}/config"
        yield mounts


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
    contents = {"config": git_folder.config_text([*ours.items(), *git_folder.personal(users)]), "ignore": ignored}
    folder.mkdir(exist_ok=True)
    folder.chmod(0o755)
    for name, content in contents.items():
        (folder / name).write_bytes(content)
        (folder / name).chmod(0o644)
    return folder


def _left_out_notes(share: SharedFolder, screen: Screen) -> Iterator[str]:
    of_folder = "" if share.target == WORKSPACE else f" of {share.folder}"
    left_out = {path: what for path, what in screen.left_out.items() if what not in (Screen.STATE, Screen.SPECIAL)}
    if unasked := {path: what for path, what in sorted(left_out.items()) if path not in share.hidden}:
        has_credential = Screen.CREDENTIAL in unasked.values()
        fix = " To let in one that holds no secret, add --harmless PATH." if has_credential else ""
        yield f"left out{of_folder}: {some_of(f'{path} ({what})' for path, what in unasked.items())}.{fix}"
    if tracked := some_of(_tracked(share.folder, left_out)):
        yield f"git tracks {tracked}{of_folder}, so the sandbox can still read that from the history."
    if share.mode is ShareMode.DIRECT and share.hidden:
        yield (
            f"under :direct, {some_of(share.hidden)}{of_folder} stays hidden only until you replace it, "
            "as an editor does when it saves. :rw has no such gap."
        )


def _tracked(folder: Path, paths: Iterable[str]) -> Iterator[str]:
    """Yield the files at or below these paths that a repository in the folder tracks."""
    by_tree = defaultdict(list)
    for path in sorted(paths):
        above = ["", *lineage(path)][:-1]
        if trees := [tree for tree in above if os.path.lexists(folder / tree / ".git")]:
            by_tree[trees[-1]].append(path.removeprefix(trees[-1]).lstrip("/"))
    for tree, names in by_tree.items():
        if checkout := Checkout.at(folder / tree, folder):
            for batch in batched(names, 500):
                yield from (join(tree, name) for name in checkout.git("ls-files", "-z", "--", *batch).split("\0")[:-1])


def _larger_repository_notes(share: SharedFolder) -> Iterator[str]:
    if share.target == WORKSPACE and not os.path.lexists(share.folder / ".git"):
        for around in git.checkouts_around(share.folder)[:1]:
            yield (
                f"git will not work in the sandbox, because the workspace is only a part of the repository "
                f"{around.tree}. To use git, make that the workspace, and "
                f"`cd {share.folder.relative_to(around.tree)}` inside."
            )


def read_only_mounts(share: SharedFolder, screen: Screen) -> list[Mount] | None:
    """Return the mounts of a folder that a sandbox may read whole, or None if it needs a copy."""
    if set(screen.named.values()) - {Screen.MOUNTED}:
        return None
    found = screen.scan()
    has_history_elsewhere = any(not each.is_relative_to(share.folder) for each in _git_folders(share.folder, found))
    if has_history_elsewhere or _exposed_without_a_cover(share.folder, screen):
        return None
    return [mount for top in share.places for mount in (Mount(top, share.folder), *_covers(top, share, screen))]


def direct_mounts(share: SharedFolder, screen: Screen, user: User, reserved: ReservedPlaces) -> list[Mount]:
    """Return the mounts of a folder that a sandbox writes with no filter, or raise if that would not be safe.

    Here only a mount can cover what a sandbox must not have, and a mount is gone as soon as the user replaces what it
    covers, as an editor does when it saves. So no secret of ours ever depends on one.
    """
    folder, found = share.folder, screen.scan()
    git_folders = _git_folders(folder, found)
    outside = sorted(each for each in git_folders if not each.is_relative_to(folder))
    read_only = {join(tree, ".git") for tree in found.trees}
    read_only |= {"/".join(each.relative_to(folder).parts) for each in git_folders.difference(outside)}
    read_only -= screen.left_out.keys()

    reserved.require_no_second_name(folder, found.linked)
    _require_nothing_governing(folder, screen)
    _require_no_danger(folder, screen, read_only, outside)
    _require_writable(folder, user)

    # A mount point cannot be renamed. If these could, what they hold would be unprotected in the next sandbox.
    on_the_way = {step for path in (*read_only, *screen.left_out) for step in lineage(path) if step != path}
    pinned = {path for path in on_the_way if read_only.isdisjoint(lineage(path))}
    mounts = [Mount(str(each), each) for each in outside]
    for top in share.places:
        mounts += [
            Mount(join(top, path), folder / path, writable=path not in read_only)
            for path in sorted({"", *pinned, *read_only})
        ]
        mounts += _covers(top, share, screen)
    return mounts


def _git_folders(folder: Path, found: Findings) -> set[Path]:
    return {checkout.common for tree in found.trees if (checkout := Checkout.at(folder / tree, folder))}


def _exposed_without_a_cover(folder: Path, screen: Screen) -> dict[str, str]:
    """Return what is left out, less what stays out of reach anyway: other file systems, and the likes of lost+found."""
    return {
        path: what
        for path, what in screen.left_out.items()
        if not (what == Screen.MOUNTED or (what == Screen.UNREADABLE and path and (folder / path).is_dir()))
    }


def _covers(top: str, share: SharedFolder, screen: Screen) -> list[Mount]:
    return [
        Mount(f"{top}/{path}", None if (share.folder / path).is_dir() else _EMPTY_FILE)
        for path in sorted(screen.left_out)
    ]


def _require_nothing_governing(folder: Path, screen: Screen) -> None:
    ours = {path for path, what in (screen.left_out | screen.named).items() if what in (Screen.STATE, Screen.SECRET)}
    governing = sorted(folder / path for path in screen.governing | ours)
    if present := next(filter(os.path.lexists, governing), None):
        raise could_change(folder, str(present), "Use :rw in place of :direct, or move that out")
    if governing:
        raise escaped_error(
            f"A sandbox that can write {folder} could make {governing[0]}, and so choose its own limits. Use :rw in "
            "place of :direct. Or name a policy and a state folder elsewhere, and run `egressgate trust --revoke`."
        )


def _require_no_danger(folder: Path, screen: Screen, read_only: Collection[str], outside: Collection[Path]) -> None:
    dangers = {path: what for path, what in _exposed_without_a_cover(folder, screen).items() if what != Screen.HIDDEN}
    dangers |= {f"{each}/config": Screen.CREDENTIAL for each in outside if holds_a_token(f"{each}/config")}
    dangers |= {path: "a link that no mount can protect" for path in read_only if (folder / path).is_symlink()}
    if dangers:
        named = some_of(f"{path} ({what})" for path, what in sorted(dangers.items()))
        raise escaped_error(
            f"{folder} holds what a sandbox must not have: {named}. Use :rw in place of :direct, or move that out. "
            "If it only looks like a credential, add --harmless PATH."
        )


def _require_writable(folder: Path, user: User) -> None:
    status = folder.stat()
    bit = 0o200 if status.st_uid == user.uid else 0o020 if status.st_gid == user.gid else 0o002
    if not status.st_mode & bit:
        raise escaped_error(f"The sandbox runs as {user} and could not write {folder}. Run: chown -R {user} {folder}")
