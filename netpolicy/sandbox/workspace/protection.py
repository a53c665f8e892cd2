"""The files that a sandbox must not change or read. They are known by inode, so another name does not evade this."""

import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from egressgate.proxy.common.governing import FileKind, Inode, Trace, inode_of


@dataclass
class Protection:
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
