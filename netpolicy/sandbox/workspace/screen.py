"""Telling, for each entry of a shared folder, whether a sandbox may have it and whether it governs sandboxes."""

import os
import stat
import time
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from msgspec import Struct, field

from egressgate.netpolicy.sandbox.workspace.entry import FOLDER_STAMP, EntryStamp, stamp_of
from egressgate.netpolicy.sandbox.workspace.mounts import SharedFolder, is_a_credential
from egressgate.netpolicy.sandbox.workspace.reserved import secret_inodes
from egressgate.netpolicy.sandbox.workspace.tree import join
from egressgate.proxy.common.errors import EgressError
from egressgate.proxy.common.governing import FileKind, Inode, Trace, inode_of
from egressgate.proxy.common.mount_table import mount_table
from egressgate.proxy.common.state import ADMIN_TOKEN, StateDir
from egressgate.proxy.common.trust import STATE_FOLDER, users_state_folder

_LEARN_EVERY = 5


class Protection(Struct):
    """The protected inodes. Each mapping gives the governing file that an inode protects, for use in messages."""

    passed: dict[Inode, str] = field(default_factory=dict)
    """Governing files, and the folders and links that lead to them."""
    entries: dict[Inode, dict[str, str]] = field(default_factory=dict)
    """The names that are looked up in each folder on the way. They hold for a file that is missing, or is replaced."""
    unprotectable: dict[Inode, str] = field(default_factory=dict)
    """The folders that hold governing files whose names are not known."""
    sealed: dict[Inode, str] = field(default_factory=dict)
    """The folders in which any file may be a governing file."""
    states: set[Inode] = field(default_factory=set)
    state_paths: set[str] = field(default_factory=set)
    """The paths of the state folders, as their traces give them. A folder need not exist yet."""
    secrets: set[Inode] = field(default_factory=set)
    doubts: list[str] = field(default_factory=list)
    """The reasons why these sets may be incomplete."""
    private_paths: set[Path] = field(default_factory=set)
    """Where the state folders and the secret files are on this host, with no link in the way."""
    engine_socket: Path | None = None

    def add(self, traces: Iterable[Trace]) -> None:
        for trace in traces:
            inodes = {step.path: step.inode for step in trace.steps}
            for inode in inodes.values():
                self.passed.setdefault(inode, trace.path)
            for path in filter(None, (*inodes, trace.missing)):
                folder, name = os.path.split(path)
                if name and folder in inodes:
                    self.entries.setdefault(inodes[folder], {}).setdefault(name, trace.path)
            moved = set(trace.former_folders) - set(inodes.values())
            self.unprotectable |= dict.fromkeys(moved, trace.path)
            if trace.kind is FileKind.STATE:
                self.state_paths.add(trace.path)
            if trace.kind in (FileKind.SECRET, FileKind.STATE) and _is_here(trace):
                self.private_paths.add(Path(trace.steps[-1].path))
            if trace.exists and trace.kind is FileKind.SECRET:
                self.secrets.add(trace.steps[-1].inode)
            if trace.exists and trace.kind is FileKind.STATE:
                self.states.add(trace.steps[-1].inode)
            if trace.exists and trace.kind in (FileKind.TREE, FileKind.STATE):
                self.seal(trace, trace.path)

    def seal(self, folder: Trace, governing: str) -> None:
        self.sealed[folder.steps[-1].inode] = governing


def _is_here(trace: Trace) -> bool:
    """Return whether the trace's file has the same path on this host. A proxy in a container has other names."""
    with suppress(OSError):
        return trace.exists and inode_of(os.lstat(trace.steps[-1].path)) == trace.steps[-1].inode
    return False


class Findings(Struct):
    links: list[str] = field(default_factory=list)
    trees: list[str] = field(default_factory=list)
    """The folders that have a `.git`."""
    linked: dict[Inode, str] = field(default_factory=dict)
    """The files that have more than one name."""


class Screen:
    """The judge of one shared folder. Its constants say, in the words of a message, why something is left out."""

    HIDDEN, STATE, MOUNTED = "hidden", "a state folder", "another file system"
    CREDENTIAL, SECRET = "a credential", "a secret of the proxy's"
    SPECIAL, UNREADABLE = "a socket, a pipe or a device", "unreadable"

    def __init__(self, share: SharedFolder, protection: Protection, learn: Callable[[], Protection]) -> None:
        self._folder, self._protection, self._learn = share.folder, protection, learn
        self._learnt_at, self._owner = time.monotonic(), share.folder.stat().st_uid
        self._is_root = os.geteuid() == 0
        self._secrets = protection.secrets | secret_inodes()
        self.harmless = set(share.harmless)
        self.named = dict.fromkeys(self._within(each.place for each in mount_table()), self.MOUNTED)
        """The paths that are left out whatever is there, now or later."""
        self.named |= dict.fromkeys(share.hidden, self.HIDDEN)
        self.named |= dict.fromkeys(self._within(protection.private_paths), self.SECRET)
        states = (*map(Path, protection.state_paths), Path(os.path.realpath(users_state_folder())))
        self.named |= dict.fromkeys(self._within(states), self.STATE)
        self.left_out: dict[str, str] = {}
        """What has been found that a sandbox may not have, with what each is."""
        self.governing: set[str] = set()
        """The governing files that have been found, missing ones too, and the links that lead to them."""
        self.unasked: list[Path] = []
        """The state folders of proxies that have not said which files they read."""

    def visit(self, path: str, descriptor: int, entries: Mapping[str, EntryStamp | None]) -> bool:
        """Note what governs in a folder. Return False if it is a state folder, of which a sandbox sees nothing."""
        inode, protection = inode_of(os.fstat(descriptor)), self._protection
        if ADMIN_TOKEN in entries or inode in protection.states:
            self.left_out[path] = self.STATE
            if inode not in protection.states and StateDir(self._folder / path).runtime_info():
                self.unasked.append(self._folder / path)
            return False
        if inode in protection.sealed or inode in protection.unprotectable:
            self.governing.add(path)
        for name in protection.entries.get(inode, ()):
            if entries.get(name) != FOLDER_STAMP:
                self.governing.add(join(path, name))
        return True

    def admits(self, path: str, status: os.stat_result) -> bool:
        if what := self.named.get(path) or self._danger_of(path, status):
            self.left_out[path] = what
        elif self.left_out:
            self.left_out.pop(path, None)
        return not what

    def learn_again(self, changed: Iterable[str]) -> bool:
        """Ask again what governs sandboxes, if that is due, and return whether more does, as after an `include`."""
        if time.monotonic() < self._learnt_at + _LEARN_EVERY and self.governing.isdisjoint(changed):
            return False
        with suppress(EgressError):
            before, self._protection = self._protection, self._learn()
            self._secrets = self._protection.secrets | secret_inodes()
            self._learnt_at = time.monotonic()
            return any(
                names.keys() - before.entries.get(inode, {}).keys()
                for inode, names in self._protection.entries.items()
                if inode not in self._protection.states
            )
        return False

    def scan(self) -> Findings:
        """Look at every entry, for a folder that is to be used in place."""
        found, pending = Findings(), [""]
        while pending:
            folder = pending.pop()
            try:
                entries = self._entries(folder)
            except FileNotFoundError:
                continue
            except OSError:
                self.left_out[folder] = self.UNREADABLE
                continue
            if ".git" in entries:
                found.trees.append(folder)
            for name, status in entries.items():
                path, is_folder = join(folder, name), stat.S_ISDIR(status.st_mode)
                is_admitted = self.admits(path, status)
                if is_admitted and is_folder:
                    pending.append(path)
                elif inode_of(status) in self._protection.passed:  # A folder that is left out is not looked into.
                    self.governing.add(path)
                if is_admitted and stat.S_ISLNK(status.st_mode):
                    found.links.append(path)
                elif is_admitted and not is_folder and status.st_nlink > 1:
                    found.linked[inode_of(status)] = f"{self._folder}/{path}"
        return found

    def _entries(self, folder: str) -> dict[str, os.stat_result]:
        descriptor, entries = os.open(self._folder / folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW), {}
        try:
            for name in os.listdir(descriptor):  # noqa: PTH208 - It is a descriptor.
                with suppress(FileNotFoundError):
                    entries[name] = os.lstat(name, dir_fd=descriptor)
            stamps = {name: stamp_of(status) for name, status in entries.items()}
            return entries if self.visit(folder, descriptor, stamps) else {}
        finally:
            os.close(descriptor)

    def _danger_of(self, path: str, status: os.stat_result) -> str | None:
        mode = status.st_mode
        if stat.S_ISLNK(mode):  # It is followed in the sandbox, where it leads only to what is there anyway.
            return None
        if not (stat.S_ISREG(mode) or stat.S_ISDIR(mode)):
            return self.SPECIAL
        if (status.st_dev, status.st_ino) in self._secrets:
            return self.SECRET
        if stat.S_ISDIR(mode) and path.rpartition("/")[2] == STATE_FOLDER:
            return self.STATE
        if self._is_root and status.st_uid != self._owner and not mode & stat.S_IROTH:
            return self.UNREADABLE
        if is_a_credential(self._folder, path, stat.S_ISDIR(mode), is_harmless=path in self.harmless):
            return self.CREDENTIAL
        return None

    def _within(self, paths: Iterable[Path]) -> Collection[str]:
        return [str(path.relative_to(self._folder)) for path in paths if self._folder in path.parents]
