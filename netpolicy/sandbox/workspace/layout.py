"""Deciding, from what is in the shared folders, what is refused, hidden and frozen. Nothing here changes a file."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path, PurePosixPath

from egressgate.netpolicy.docker.compose_files import COMPOSE_FILE
from egressgate.netpolicy.docker.users import User
from egressgate.netpolicy.sandbox.workspace import git, run_on_host
from egressgate.netpolicy.sandbox.workspace.left_alone import RECORD
from egressgate.netpolicy.sandbox.workspace.mounts import (
    OUTPUT,
    WORKSPACE,
    Mount,
    SharedFolder,
    require_safe_location,
    unsafe_location,
)
from egressgate.netpolicy.sandbox.workspace.placeholders import LINKS, is_placeholder
from egressgate.netpolicy.sandbox.workspace.protection import Protection
from egressgate.netpolicy.sandbox.workspace.reserved import ReservedPlaces
from egressgate.netpolicy.sandbox.workspace.restrictions import Restrictions
from egressgate.netpolicy.sandbox.workspace.scan import Findings, scan
from egressgate.netpolicy.sandbox.workspace.worktrees import Worktree, linked_worktree
from egressgate.proxy.common.errors import SetupError
from egressgate.proxy.common.governing import inode_of
from egressgate.proxy.common.state import StateDir
from egressgate.proxy.common.text import escape_controls

_MAX_LISTED = 5


class Layout:
    """The shared folders and their restrictions. Making one raises `SetupError` if a folder cannot be shared safely."""

    def __init__(self, folders: Sequence[SharedFolder], user: User, protection: Protection) -> None:
        self._user, self._protection = user, protection
        self._reserved = ReservedPlaces()
        self._found: dict[Mount, Findings] = {}
        self._harmless: set[Path] = set()
        self._projects: dict[Path, bool] = {}
        """The top of each project, and whether missing names get placeholders there."""
        self.restrictions = Restrictions([])
        self.shares: list[Mount] = []
        self.worktrees: list[Worktree] = []
        self.repositories: list[git.Repository] = []
        self.git_folders: set[Path] = set()
        self.users_config: git.Config = []
        self.left_alone: dict[git.Repository, list[Path]] = {}
        """The hidden and frozen paths in each work tree."""
        self.linked: dict[Path, list[Path]] = {}
        """The frozen files that get a second name, by the placeholder that holds those names."""
        self.unwatched: set[Path] = set()
        """Frozen paths that git on the host replaces in its ordinary work, and that run nothing."""
        self.warnings: list[str] = []

        for share in folders:
            self._add(share)
        self._require_mount_points()
        if self.restrictions.writable:
            self._protect_governing_files()
            self._protect_the_host()
            self._require_protection_to_hold()
            self._plan_for_git_and_editors()

    def mounts(self) -> list[Mount]:
        """Return every mount, each after those that it lies in. The placeholders must exist by now."""
        mounts: dict[PurePosixPath, Mount] = {}
        for share in sorted(self.shares, key=lambda share: (share.target, share.writable)):
            place = PurePosixPath(share.target)
            mounts = {target: mount for target, mount in mounts.items() if not target.is_relative_to(place)}
            for mount in (share, *self.restrictions.mounts_in(share), *self._excludes_in(share)):
                mounts[PurePosixPath(mount.target)] = mount
        return [mounts[target] for target in sorted(mounts)]

    def absent(self) -> list[Path]:
        """Return the paths that the host would run, and that a sandbox is not kept from making."""
        paths = (tree / name for tree in self._projects for name in run_on_host.KNOWN)
        frozen = self.restrictions.frozen
        return self.restrictions.exposed(path for path in paths if path not in frozen and not os.path.lexists(path))

    def _add(self, share: SharedFolder) -> None:
        folder = share.folder.resolve()
        self._require_shareable(folder, share.writable)
        worktree = linked_worktree(folder, share.target)
        within = [folder, *([worktree.repository.common] if worktree else [])]
        self.restrictions.hidden |= {_named(within, name, "--hide") for name in share.hidden}
        self._harmless |= {_named(within, name, "--harmless") for name in share.harmless}
        self._scan(Mount(share.target, folder, share.writable), takes_flags=share.target == WORKSPACE)
        # An empty workspace stays empty, so that a repository can be cloned into it.
        is_project = os.path.lexists(folder / ".git") or (share.target == WORKSPACE and any(folder.iterdir()))
        if is_project or share.target != OUTPUT:
            self._projects[folder] = is_project or self._projects.get(folder, False)
        if worktree:
            self._add_main_repository(worktree, share)
        elif (folder / ".git").is_file() and not (folder / git.named_folder(folder)).resolve().is_relative_to(folder):
            self.warnings.append(
                f"Git will not work in {share.target}: {folder}/.git names a folder outside it, which does not know it "
                "as a linked worktree. If it is one that was moved, run `git worktree repair` in it."
            )

    def _add_main_repository(self, worktree: Worktree, share: SharedFolder) -> None:
        _, own, common = worktree.repository
        self.worktrees.append(worktree)
        self._require_shareable(common, share.writable)
        if (common / "modules").is_dir() and not (common / "modules").is_symlink():
            self.restrictions.hidden.add(common / "modules")
        self._scan(Mount(worktree.common_target, common, share.writable), takes_flags=share.target == WORKSPACE)
        if share.writable:
            self.shares.append(Mount(f"{worktree.common_target}/worktrees/{own.name}", own, writable=True))
            self.restrictions.writable.append(own)
            self.unwatched |= {self.restrictions.freeze(path) for path in _existing(common, "HEAD", "index")}

    def _require_shareable(self, folder: Path, writable: bool) -> None:
        protection = self._protection
        require_safe_location(folder, protection.engine_socket)
        self._reserved.require_outside(folder, writable)
        if not folder.is_dir():
            raise SetupError(f"{folder} is not a folder.")
        inodes = [inode_of(part.stat()) for part in (folder, *folder.parents)]
        if protection.states.intersection(inodes):
            raise unsafe_location(folder, "a proxy's state folder")
        if not writable:
            return
        if protection.doubts:
            raise SetupError(
                f"{folder} cannot be mounted writable, because it is not known which files govern sandboxes. "
                f"{protection.doubts[0]}"
            )
        for governing in filter(None, map(protection.sealed.get, inodes)):
            raise _could_change(folder, governing)

    def _require_writable(self, folder: Path) -> None:
        user, status = self._user, folder.stat()
        if not status.st_mode & (0o200 if status.st_uid == user.uid else 0o020 if status.st_gid == user.gid else 0o002):
            raise SetupError(f"The sandbox runs as {user} and could not write {folder}. Run: chown -R {user} {folder}")

    def _scan(self, share: Mount, *, takes_flags: bool) -> None:
        folder = share.source
        assert folder
        self._reserved.require_none_within(folder, share.writable, self.restrictions.hidden, takes_flags)
        if share.writable:
            self._require_writable(folder)
        found = self._found[share] = scan(folder, self.restrictions.hidden, self._harmless, self._protection)
        if dangers := sorted(found.dangers):
            base = folder if share.target == WORKSPACE else None  # The flags take paths from the workspace's top.
            listed = (f"{path.relative_to(base) if base else path} ({what})" for path, what in dangers[:_MAX_LISTED])
            named = ", ".join(listed)
            more = f" and {len(dangers) - _MAX_LISTED} more" * (len(dangers) > _MAX_LISTED)
            flags = ", or add --hide PATH. If it holds no secret, add --harmless PATH" * takes_flags
            raise _refusal(f"{folder} holds what a sandbox must not have: {named}{more}. Move it away{flags}.")
        self._reserved.require_no_second_name(folder, share.writable, found.linked)
        self.restrictions.hidden |= found.states
        self.shares.append(share)
        if share.writable:
            self.restrictions.writable.append(folder)

    def _require_mount_points(self) -> None:
        """Check each mount that lies in another. A back end would make a missing mount point, perhaps as root."""
        for inner in self.shares:
            around = [share for share in self.shares if inner.target.startswith(f"{share.target}/")]
            if outer := max(around, key=lambda share: share.target, default=None):
                assert outer.source
                point = outer.source / PurePosixPath(inner.target).relative_to(outer.target)
                if not point.is_dir() or point.resolve() != point:
                    raise _refusal(f"To mount a folder at {inner.target}, first make {point} a folder, and no link.")
                self.restrictions.pinned.add(point)

    def _protect_governing_files(self) -> None:
        restrictions, protection = self.restrictions, self._protection
        governing: dict[Path, str] = {}
        for share, found in self._found.items():
            if not share.writable or not share.source:
                continue
            for place, file in found.unprotectable.items():
                raise _could_change(share.source, file + f" (by way of {place})" * (place != share.source))
            for state in found.states:
                if inode_of(state.stat()) not in protection.states and StateDir(state).runtime_info():
                    raise _could_change(share.source, f"the policy of the proxy that uses {state}, which was not asked")
                restrictions.freeze(state.with_name(COMPOSE_FILE))  # The next `up` there would prefer it to its own.
            governing |= found.governing
        for path, file in governing.items():
            if path.is_symlink():
                restrictions.links[path] = Path(file)
            elif file in protection.state_paths and path.name == Path(file).name and not _is_filled(path):
                restrictions.hidden.add(restrictions.freeze(path))  # A proxy may start to use it meanwhile.
            elif path.is_dir():
                restrictions.pass_through(path)
            else:
                restrictions.freeze(path)
        for folder in {path.parent for path in governing if path.is_file()}:
            if restrictions.can_reach(folder) and _holds_only(folder, governing):
                restrictions.freeze(folder)  # Then its files can be saved in any way, with no race.
        for link in restrictions.exposed(restrictions.links):
            what = f"{restrictions.links[link]} by replacing the symbolic link {link}, which no mount can protect"
            raise _could_change(next(each for each in restrictions.writable if link.is_relative_to(each)), what)

    def _protect_the_host(self) -> None:
        restrictions = self.restrictions
        trees = {tree for found in self._found.values() for tree in found.trees}
        self.git_folders = {folder for found in self._found.values() for folder in found.git_folders}
        # The configuration of a repository around a shared folder may name hooks within it.
        around = {above for each in restrictions.writable for above in each.parents if os.path.lexists(above / ".git")}
        self.repositories = [found for tree in sorted(trees | around) if (found := git.repository_at(tree))]
        bare = self.git_folders - {repository.folder for repository in self.repositories}
        self._projects = dict.fromkeys(trees, False) | self._projects
        for tree, reserve in self._projects.items():
            run_on_host.protect_project(restrictions, tree, reserve=reserve)
        for folder in self.git_folders:
            run_on_host.protect_git_folder(restrictions, folder)
        if self.repositories:
            with suppress(git.GitFailed):
                self.users_config = git.users_config()
        for repository in (*self.repositories, *(git.Repository(None, each, each) for each in bare)):
            run_on_host.protect_configured(restrictions, repository, self.users_config)

    def _require_protection_to_hold(self) -> None:
        restrictions = self.restrictions
        for link in restrictions.exposed(restrictions.links.keys() - self._harmless):
            raise _refusal(
                f"A program on the host runs what {restrictions.links[link]} says, and the sandbox could replace the "
                f"symbolic link {link}, which no mount can protect. Put the real file or folder in its place, or add "
                f"--harmless {link} to have the sandbox stopped if it does."
            )
        own = {worktree.repository.folder for worktree in self.worktrees}
        shared = [share.source for share in self.shares if share.source]
        for folder in set(restrictions.writable) - own:
            for path in restrictions.frozen.keys() & {folder, *folder.parents}:
                if any(map(path.is_relative_to, shared)):
                    raise _refusal(
                        f"{folder} cannot be mounted writable, because a program on the host runs what {path} says."
                    )

    def _plan_for_git_and_editors(self) -> None:
        restrictions = self.restrictions
        covered = restrictions.exposed(restrictions.frozen.keys() | restrictions.hidden)
        in_trees = [path for path in covered if path.name != ".git" and self.git_folders.isdisjoint(path.parents)]
        # Git passes by a placeholder that is a folder, but not one that has to be a file.
        real = [path for path in in_trees if _is_filled(path) or restrictions.frozen.get(path)]
        for repository in self.repositories:
            if repository.folder in self.git_folders and restrictions.is_exposed(repository.folder / RECORD):
                if paths := [path for path in real if repository.tree in path.parents]:
                    self.left_alone[repository] = paths
                if paths or os.path.lexists(repository.folder / RECORD):
                    self.left_alone.setdefault(repository, [])
                    restrictions.freeze(repository.folder / RECORD, b"")
        for path in real:
            if path.is_file() and _is_filled(path) and path not in restrictions.hidden:
                top = min(folder for folder in restrictions.writable if path.is_relative_to(folder))
                self.linked.setdefault(top / LINKS, []).append(path)
        for links in self.linked:
            restrictions.freeze(links)
        for link in restrictions.exposed(restrictions.links.keys() - self._harmless):
            raise _refusal(f"{link} is a name that egressgate uses, and must not be a symbolic link. Remove it.")

    def _excludes_in(self, share: Mount) -> Iterator[Mount]:
        for repository in self.left_alone:
            exclude = repository.common / "info/exclude"
            if share.source in exclude.parents and exclude.is_file() and exclude.resolve() == exclude:
                assert share.source
                yield Mount(f"{share.target}/{exclude.relative_to(share.source)}", repository.folder / RECORD)


def _named(folders: Sequence[Path], name: str, flag: str) -> Path:
    """Return the path that a flag names. `--hide` hides what a link leads to, and `--harmless` names the link."""
    given = folders[0] / name
    path = given.parent.resolve() / given.name if flag == "--harmless" and given.is_symlink() else given.resolve()
    if not os.path.lexists(path) or not any(folder in path.parents for folder in folders):
        raise SetupError(f"{flag} {name}: there is no such path inside {folders[0]}.")
    return path


def _existing(folder: Path, *names: str) -> list[Path]:
    return [folder / name for name in names if (folder / name).is_file()]


def _is_filled(path: Path) -> bool:
    """Return whether something is at the path, other than a placeholder."""
    return os.path.lexists(path) and not is_placeholder(path)


def _holds_only(folder: Path, governing: dict[Path, str]) -> bool:
    """Return whether the folder holds no other folder, and no other file than an editor's or a hidden one."""
    return all(
        not entry.is_dir() and (entry in governing or entry.name.startswith(".") or entry.name.endswith("~"))
        for entry in folder.iterdir()
    )


def _could_change(folder: Path, what: str) -> SetupError:
    return _refusal(
        f"A sandbox that can write {folder} could change {what}, and so its own limits. "
        "Mount it read-only, or give the sandbox a folder that holds none of the proxy's files."
    )


def _refusal(message: str) -> SetupError:
    return SetupError(escape_controls(message))  # An earlier sandbox may have chosen the names in it.
