"""The one walk through a shared folder, which finds everything that has to be refused, hidden or protected."""

import os
import stat
from collections.abc import Set
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from egressgate.netpolicy.sandbox.workspace import git
from egressgate.netpolicy.sandbox.workspace.credentials import danger_of
from egressgate.netpolicy.sandbox.workspace.protection import Protection
from egressgate.proxy.common.governing import Inode, inode_of
from egressgate.proxy.common.state import ADMIN_TOKEN


@dataclass
class Findings:
    dangers: list[tuple[Path, str]] = field(default_factory=list)
    """What a sandbox must not have, and what each is."""
    states: set[Path] = field(default_factory=set)
    """The state folders, which a sandbox never sees."""
    governing: dict[Path, str] = field(default_factory=dict)
    """Governing files and the names that lead to them, missing ones too, each with the file that it leads to."""
    unprotectable: dict[Path, str] = field(default_factory=dict)
    """The folders in which it is not known what governs."""
    trees: list[Path] = field(default_factory=list)
    """The folders that have a `.git`."""
    git_folders: list[Path] = field(default_factory=list)
    linked: dict[Inode, str] = field(default_factory=dict)
    """The files that have more than one name."""


def scan(folder: Path, hidden: Set[Path], harmless: Set[Path], protection: Protection) -> Findings:
    found = Findings()
    pending = [(str(folder), inode_of(folder.stat()))]
    skipped, allowed = set(map(str, hidden)), set(map(str, harmless))
    while pending:
        current, current_inode = pending.pop()
        try:
            with os.scandir(current) as listing:
                entries = {entry.name: entry for entry in listing}
            if ADMIN_TOKEN in entries or current_inode in protection.states:
                found.states.add(Path(current))
                continue
            if governing := protection.sealed.get(current_inode) or protection.unprotectable.get(current_inode):
                found.unprotectable[Path(current)] = governing
            for name, governing in protection.entries.get(current_inode, {}).items():
                found.governing[Path(current, name)] = governing
            if ".git" in entries:
                found.trees.append(Path(current))
            if "HEAD" in entries and git.is_git_folder(Path(current)):
                found.git_folders.append(Path(current))
            for entry in entries.values():
                if entry.path in skipped:
                    continue
                with suppress(FileNotFoundError):
                    status = entry.stat(follow_symlinks=False)
                    inode = status.st_dev, status.st_ino
                    if inode in protection.passed:
                        found.governing[Path(entry.path)] = protection.passed[inode]
                    if inode in protection.secrets:
                        found.dangers.append((Path(entry.path), "a secret of the proxy's"))
                    elif what := danger_of(entry, entry.path in allowed):
                        found.dangers.append((Path(entry.path), what))
                    elif stat.S_ISDIR(status.st_mode):
                        pending.append((entry.path, inode))
                    elif status.st_nlink > 1:
                        found.linked[inode] = entry.path
        except FileNotFoundError:
            continue
        except OSError:
            found.dangers.append((Path(current), "a folder that cannot be checked"))
    return found
