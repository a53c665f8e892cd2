"""What a sandbox may not do to the paths in its folders, and the mounts that hold it to that.

A *frozen* path is mounted read-only over itself, and a *hidden* one is covered by an empty mount. Every folder on the
way to either is *pinned*: it is mounted over itself, writable, because a mount point cannot be renamed or removed.
Paths are the host's, so a restriction holds in every mount through which the path can be reached.
"""

import os
from collections.abc import Iterable, Iterator, Set
from dataclasses import dataclass, field
from pathlib import Path

from egressgate.netpolicy.sandbox.workspace.mounts import Mount
from egressgate.netpolicy.sandbox.workspace.placeholders import is_placeholder
from egressgate.proxy.common.governing import trace

EMPTY_FILE = Path(os.devnull)
"""It covers a hidden file. Git refuses to record a device, and would record an empty file as a change."""


@dataclass
class Restrictions:
    writable: list[Path]
    """The folders that are shared writable."""
    hidden: set[Path] = field(default_factory=set)
    frozen: dict[Path, bytes | None] = field(default_factory=dict)
    """Each has the content of its placeholder, in case it is missing. With none, the placeholder is a folder."""
    pinned: set[Path] = field(default_factory=set)
    links: dict[Path, Path] = field(default_factory=dict)
    """The symbolic links on the way to a frozen path, each with that path. Nothing can be mounted over a link."""

    def can_reach(self, path: Path) -> bool:
        """Return whether the path is an entry of a writable folder, at any depth."""
        return any(path != folder and path.is_relative_to(folder) for folder in self.writable)

    def freeze(self, path: Path, placeholder: bytes | None = None) -> Path:
        """Freeze what the path leads to, or else the first name on the way that is missing. Return which that is."""
        found = trace(path)
        steps = [Path(step.path) for step in found.steps]
        end = Path(found.missing) if found.missing else steps[-1]
        for step in filter(self.can_reach, steps):
            if step.is_symlink():
                self.links[step] = path
            elif step != end:
                self.pass_through(step)
        if end not in self.links:
            is_last = found.exists or end.name == path.name
            self.frozen.setdefault(end, placeholder if is_last else None)
        return end

    def pass_through(self, folder: Path) -> None:
        """Pin a folder. If it is another sandbox's placeholder, it stands for a missing path, and is frozen."""
        if is_placeholder(folder):
            self.frozen.setdefault(folder, None)
        else:
            self.pinned.add(folder)

    def is_exposed(self, path: Path) -> bool:
        """Return whether the sandbox can write the folder that holds the path."""
        return any(
            path != folder and path.is_relative_to(folder) and not self._is_covered(path, folder)
            for folder in self.writable
        )

    def exposed(self, paths: Iterable[Path]) -> list[Path]:
        return sorted(filter(self.is_exposed, paths))

    def pins(self) -> list[Path]:
        ends = self.exposed({*self.frozen, *self.hidden, *self.pinned, *self.links})
        on_the_way = {folder for path in ends for folder in path.parents} | self.pinned
        return self.exposed(on_the_way - self.frozen.keys() - self.hidden)

    def mounts_in(self, share: Mount) -> Iterator[Mount]:
        """Yield the mounts that restrict a shared folder."""
        folder = share.source
        assert folder

        def below(paths: Iterable[Path]) -> Iterator[tuple[str, Path]]:
            for path in paths:
                if path != folder and path.is_relative_to(folder):
                    yield f"{share.target}/{path.relative_to(folder)}", path

        for target, path in below(self.hidden):
            if not _is_below(path, self.hidden, folder):
                yield Mount(target, None if path.is_dir() else EMPTY_FILE)
        if share.writable:
            for paths, writable in ((self.frozen.keys() - self.hidden, False), (self.pins(), True)):
                for target, path in below(paths):
                    if not self._is_covered(path, folder) and os.path.lexists(path):
                        yield Mount(target, path, writable)

    def _is_covered(self, path: Path, folder: Path) -> bool:
        return _is_below(path, self.hidden, folder) or _is_below(path, self.frozen.keys(), folder)


def _is_below(path: Path, covers: Set[Path], folder: Path) -> bool:
    """Return whether one of `covers` lies between the folder and the path."""
    return any(above in covers for above in path.parents[: len(path.parts) - len(folder.parts) - 1])
