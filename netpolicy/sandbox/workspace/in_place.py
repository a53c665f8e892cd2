"""Sharing a folder itself, with no copy in between: read-only, or `:direct`.

Here only a mount can cover what a sandbox must not have, and a mount is gone as soon as the user replaces what it
covers, as an editor does when it saves. So no secret of ours ever depends on one.
"""

import os
from collections.abc import Collection
from pathlib import Path

from egressgate.netpolicy.docker.users import User
from egressgate.netpolicy.sandbox.workspace.credentials import holds_a_token
from egressgate.netpolicy.sandbox.workspace.git import Checkout
from egressgate.netpolicy.sandbox.workspace.mounts import Mount, SharedFolder, could_change, refusal, some_of
from egressgate.netpolicy.sandbox.workspace.reserved import ReservedPlaces
from egressgate.netpolicy.sandbox.workspace.screen import Findings, Screen
from egressgate.netpolicy.sandbox.workspace.tree import join, lineage

_EMPTY_FILE = Path(os.devnull)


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
    """Return the mounts of a folder that a sandbox writes with no filter, or raise if that would not be safe."""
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
        raise refusal(
            f"A sandbox that can write {folder} could make {governing[0]}, and so choose its own limits. Use :rw in "
            "place of :direct. Or name a policy and a state folder elsewhere, and run `egressgate trust --revoke`."
        )


def _require_no_danger(folder: Path, screen: Screen, read_only: Collection[str], outside: Collection[Path]) -> None:
    dangers = {path: what for path, what in _exposed_without_a_cover(folder, screen).items() if what != Screen.HIDDEN}
    dangers |= {f"{each}/config": Screen.CREDENTIAL for each in outside if holds_a_token(f"{each}/config")}
    dangers |= {path: "a link that no mount can protect" for path in read_only if (folder / path).is_symlink()}
    if dangers:
        named = some_of(f"{path} ({what})" for path, what in sorted(dangers.items()))
        raise refusal(
            f"{folder} holds what a sandbox must not have: {named}. Use :rw in place of :direct, or move that out. "
            "If it only looks like a credential, add --harmless PATH."
        )


def _require_writable(folder: Path, user: User) -> None:
    status = folder.stat()
    bit = 0o200 if status.st_uid == user.uid else 0o020 if status.st_gid == user.gid else 0o002
    if not status.st_mode & bit:
        raise refusal(f"The sandbox runs as {user} and could not write {folder}. Run: chown -R {user} {folder}")
