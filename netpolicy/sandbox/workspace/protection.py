"""The files that a sandbox must not change or read. They are known by inode, so another name does not evade this."""

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from egressgate.proxy.common.governing import FileKind, Inode, Trace, inode_of


class Conflict(NamedTuple):
    """Whoever can write `place` can change `governing`."""

    place: Path
    governing: str


@dataclass
class Protection:
    """The protected inodes. Each mapping gives the governing file that an inode protects, for use in messages."""

    passed: dict[Inode, str] = field(default_factory=dict)
    """Governing files, and the folders and links that lead to them."""
    sealed: dict[Inode, str] = field(default_factory=dict)
    """The folders in which any file may be a governing file."""
    states: set[Inode] = field(default_factory=set)
    secrets: set[Inode] = field(default_factory=set)
    doubts: list[str] = field(default_factory=list)
    """The reasons why these sets may be incomplete."""
    private_paths: set[Path] = field(default_factory=set)
    """Where the state folders and the secret files are on this host, with no link in the way."""
    engine_socket: Path | None = None

    def add(self, traces: Iterable[Trace]) -> None:
        for trace in traces:
            for inode in (*(step.inode for step in trace.steps), *trace.former_folders):
                self.passed.setdefault(inode, trace.path)
            if trace.kind is not FileKind.FILE and _is_here(trace):
                self.private_paths.add(Path(trace.steps[-1].path))
            if trace.exists and trace.kind is FileKind.SECRET:
                self.secrets.add(trace.steps[-1].inode)
            if trace.exists and trace.kind is FileKind.STATE:
                self.states.add(trace.steps[-1].inode)
                self.seal(trace, trace.path)

    def seal(self, folder: Trace, governing: str) -> None:
        self.sealed[folder.steps[-1].inode] = governing

    def conflicts(self, folder: Path) -> Iterator[Conflict]:
        """Yield each place through which a writable mount of this resolved folder could change a governing file.

        Hidden paths count too, since a sandbox could rename the folder above one and put its own in that place.
        """
        for above in folder.parents:
            if governing := self.sealed.get(inode_of(above.stat())):
                yield Conflict(folder, governing)
        for path, inode in _tree(folder):
            if governing := self.passed.get(inode):
                yield Conflict(Path(path), governing)


def _is_here(trace: Trace) -> bool:
    """Return whether the trace's file has the same path on this host. A proxy in a container has other names."""
    with suppress(OSError):
        return trace.exists and inode_of(os.lstat(trace.steps[-1].path)) == trace.steps[-1].inode
    return False


def _tree(folder: Path) -> Iterator[tuple[str, Inode]]:
    yield str(folder), inode_of(folder.stat())
    for parent, folders, files in os.walk(folder):
        for name in (*folders, *files):
            with suppress(OSError):
                yield f"{parent}/{name}", inode_of(os.lstat(f"{parent}/{name}"))
