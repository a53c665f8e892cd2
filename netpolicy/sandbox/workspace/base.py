"""The *base*: the stamp that each entry had on each side when a folder and its copy last agreed.

It is kept beside the copy, as a snapshot followed by what each pass has changed. So after a crash it is as recent as
the last pass, and the user's own edits are not taken for the sandbox's.
"""

import marshal
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from egressgate.netpolicy.sandbox.workspace import storage
from egressgate.netpolicy.sandbox.workspace.entry import FOLDER_STAMP, SIZE_MASK, UNSURE, EntryStamp
from egressgate.netpolicy.sandbox.workspace.tree import join
from egressgate.proxy.common.version import __version__

type Listing = dict[str, EntryStamp]

HOST, COPY = 0, 1

_MARSHAL_FORMAT = 2
"""It keeps no table of shared objects, which makes it the quickest."""


def folders_in(*listings: Listing) -> set[str]:
    found = set[str]()
    for listing in listings:
        if not all(listing.values()):  # Only a folder's stamp is zero, and most folders hold none.
            found.update(name for name, stamp in listing.items() if stamp == FOLDER_STAMP)
    return found


class Base:
    def __init__(self, file: Path) -> None:
        self._file = file
        self._folders: dict[str, tuple[Listing, Listing]] = {}
        self.links: set[str] = set()
        """The paths at which the folder has, or has had, a link."""
        self.apart: set[str] = set()
        """The paths at which the copy has something that the folder did not take."""
        self.size = 0
        """The bytes in the folder's files."""
        self.pairs: list[Any] = []
        """What is known of the repositories, as plain values."""
        self._unsaved: set[str] = set()
        self._room = 0
        """How many more paths may be appended to the file before it is written afresh."""

    def listings(self, folder: str) -> tuple[Listing, Listing]:
        return self._folders.get(folder) or ({}, {})

    def stamp(self, path: str, side: int) -> EntryStamp | None:
        folder, _, name = path.rpartition("/")
        return self.listings(folder)[side].get(name)

    def count(self) -> int:
        return sum(len(host) for host, _ in self._folders.values())

    def folders(self, side: int) -> Iterator[str]:
        """Yield the folders of one side, other than git's."""
        yield ""
        for folder, listings in self._folders.items():
            yield from (join(folder, name) for name in folders_in(listings[side]) - {".git"})

    def work_trees(self) -> list[str]:
        return [folder for folder, (host, _) in self._folders.items() if ".git" in host]

    def note(self, path: str, side: int, stamp: EntryStamp | None) -> None:
        self._put(path, ((side, stamp),))

    def agree(self, path: str, host: EntryStamp | None, copy: EntryStamp | None) -> None:
        """Note that the two sides have the same at a path."""
        self._put(path, ((HOST, host), (COPY, copy)))
        self.apart.discard(path)

    def set_apart(self, path: str) -> None:
        self.apart.add(path)
        self._unsaved.add(path)

    def distrust(self, path: str) -> None:
        """Make the next comparison find a difference at a path."""
        if self.stamp(path, HOST) is not None:
            self.note(path, HOST, UNSURE)
        elif self.stamp(path, COPY) is not None:
            self.note(path, COPY, UNSURE)

    def load(self, *, of_any_release: bool) -> None:
        """Read as much as was saved whole. Another release may have left out other files, so its base is not used."""
        with suppress(OSError, EOFError, ValueError, TypeError, StopIteration):
            records = _unframed(memoryview(self._file.read_bytes()))
            release, *snapshot = next(records)
            if release != __version__ and not of_any_release:
                return
            self._folders, self.links, self.apart, self.size, self.pairs = snapshot
            self._room = self.count() - sum(self._replay(*record) for record in records)
        self._unsaved.clear()

    def save(self, pairs: list[Any]) -> None:
        changed_pairs = None if pairs == self.pairs else pairs
        if not self._unsaved and changed_pairs is None:
            return
        # If the write fails, the file may end in part of a record, and nothing can be appended to it.
        room, self._room = self._room - _weight(len(self._unsaved), changed_pairs), 0
        if room > 0:
            rows = [
                (path, self.stamp(path, HOST), self.stamp(path, COPY), path in self.apart, path in self.links)
                for path in self._unsaved
            ]
            with self._file.open("ab") as file:
                file.write(_framed((rows, changed_pairs)))
        else:
            snapshot = (__version__, self._folders, self.links, self.apart, self.size, pairs)
            storage.write_whole(self._file, _framed(snapshot))
            room = self.count()
        self._room, self._unsaved = room, set()
        self.pairs = marshal.loads(marshal.dumps(pairs))  # The caller goes on changing its own.

    def _put(self, path: str, stamps: Iterable[tuple[int, EntryStamp | None]]) -> None:
        folder, _, name = path.rpartition("/")
        listings = self._folders.get(folder) or self._folders.setdefault(folder, ({}, {}))
        self.size -= listings[HOST].get(name, 0) & SIZE_MASK
        for side, stamp in stamps:
            if stamp is None:
                listings[side].pop(name, None)
            else:
                listings[side][name] = stamp
        self.size += listings[HOST].get(name, 0) & SIZE_MASK
        if not any(listings):
            del self._folders[folder]
        self._unsaved.add(path)

    def _replay(
        self, rows: list[tuple[str, EntryStamp | None, EntryStamp | None, bool, bool]], pairs: list[Any] | None
    ) -> int:
        for path, host, copy, is_apart, is_link in rows:
            self.agree(path, host, copy)
            if is_apart:
                self.apart.add(path)
            if is_link:
                self.links.add(path)
        if pairs is not None:
            self.pairs = pairs
        return _weight(len(rows), pairs)


def _weight(paths: int, pairs: list[Any] | None) -> int:
    """Return about how many paths' worth a record takes."""
    return paths + len(marshal.dumps(pairs)) // 100


def _framed(value: Any) -> bytes:
    data = marshal.dumps(value, _MARSHAL_FORMAT)
    return len(data).to_bytes(8) + data


def _unframed(data: memoryview) -> Iterator[Any]:
    while data:
        end = 8 + int.from_bytes(data[:8])
        yield marshal.loads(data[8:end])
        data = data[end:]
