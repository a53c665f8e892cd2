"""The tar streams in which folders travel into and out of a sandbox. One that comes out is hostile."""

import errno
import os
import secrets
import shutil
import stat
import tarfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from itertools import takewhile
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO

from egressgate.netpolicy.sandbox.private import if_orphaned
from egressgate.proxy.common.errors import EgressError, SetupError
from egressgate.proxy.common.text import escape_controls
from egressgate.proxy.common.units import format_size

ENTRY_COST = 4096
"""Each entry counts as at least this many bytes, so that the limit bounds the number of files too."""
MAX_DEPTH = 100

_MAX_HEAD = 2**20
_END_OF_ARCHIVE = 2 * tarfile.BLOCKSIZE
_OPEN_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
_COPY = "copy"


class TooLarge(EgressError):
    """A file or folder in a sandbox is over the limit for reading or copying it. Nothing of it was kept."""

    def __init__(self, path: str, limit: int) -> None:
        super().__init__(path, limit)
        self.path, self.limit = path, limit

    def __str__(self) -> str:
        return f"{escape_controls(self.path)} is larger than the limit of {format_size(self.limit)}. Raise the limit."


def pack(folder: Path, file: Any) -> None:
    """Write a folder's files, folders and links to `file`. A link is sent as a link, and never followed."""

    def plain(entry: tarfile.TarInfo) -> tarfile.TarInfo | None:
        entry.mode, entry.uid, entry.gid, entry.uname, entry.gname = entry.mode & 0o777, 0, 0, "", ""
        return None if entry.isdev() else entry

    with tarfile.open(fileobj=file, mode="w|", bufsize=2**16, format=tarfile.GNU_FORMAT) as archive:
        for path in sorted(folder.iterdir()):
            archive.add(path, f"./{path.name}", filter=plain)


def unpack(
    stream: BinaryIO, path: str, target: Path, limit: int, writable: Sequence[Path], confirm: Callable[[], None]
) -> list[str]:
    """Make `target` from an archive of the sandbox's `path`, and return the names that were left out.

    `writable` are the folders in which the sandbox may have put links. `confirm` raises if the sender failed.

    What leaves is hostile, and the sandbox may be able to change the target's folder meanwhile. So every step starts
    from an open folder and follows no link, which `tarfile`'s own extraction cannot promise. A copy appears whole or
    not at all.
    """
    source = _Metered(stream)
    try:
        with tarfile.open(fileobj=source, mode="r|", bufsize=2**16) as archive, ExitStack() as stack:  # type: ignore[call-overload]
            if (root := archive.next()) is None:  # tar sends an empty archive for a path that it cannot read.
                source.drain()
                confirm()
            if root is None or not (root.isdir() or root.isfile()):
                raise SetupError(f"{escape_controls(path)} is not a file or a folder. A link is never followed.")
            if root.isfile() and target.is_dir() and not target.is_symlink():
                target /= PurePosixPath(path).name
            parent = stack.enter_context(_open_parent(target, writable))
            in_place = _require_room(parent, target, root.isdir())
            if in_place:  # It may be the working folder or a mount point, which cannot be replaced.
                parent = stack.enter_context(_opened(target.name or ".", parent))
            staging = stack.enter_context(_staging(parent))
            tree = _Tree(archive, source, staging, TooLarge(path, limit))
            tree.add(root, [])
            end = archive.offset
            while root.isdir() and (entry := archive.next()):
                tree.add(entry, _parts(entry.name))
                end = archive.offset
            source.drain()
            confirm()
            if source.taken < end + _END_OF_ARCHIVE:
                raise tarfile.ReadError("it was cut short")
            if root.isdir() and source.end_of_data > end:  # tarfile takes a damaged header for the archive's end.
                raise tarfile.ReadError("it has a damaged entry")
            if in_place:
                with _opened(_COPY, staging) as copy:
                    for name in os.listdir(copy):  # noqa: PTH208 - It is a descriptor.
                        os.rename(name, name, src_dir_fd=copy, dst_dir_fd=parent)
            else:
                os.rename(_COPY, target.name, src_dir_fd=staging, dst_dir_fd=parent)
            return tree.left_out
    except (tarfile.TarError, RecursionError, ValueError, OverflowError) as error:
        if source.ended:
            confirm()
        raise SetupError(
            f"The copy of {escape_controls(f'{path} is unreadable: {error}')}. Nothing was kept."
        ) from None


class _Metered:
    """A stream that gives only what has been allowed, since `tarfile` holds a header of any size in memory."""

    def __init__(self, stream: BinaryIO) -> None:
        self._stream, self._allowed = stream, _MAX_HEAD
        self.taken, self.ended = 0, False
        self.end_of_data = 0
        """The offset after the last byte that was not zero."""

    def allow(self, size: int) -> None:
        self._allowed = self.taken + size + _MAX_HEAD

    def read(self, size: int) -> bytes:
        data = self._stream.read(size)
        if length := len(data.rstrip(b"\0")):
            self.end_of_data = self.taken + length
        self.taken, self.ended = self.taken + len(data), len(data) < size
        if self.taken > self._allowed:
            raise tarfile.ReadError("it holds too much that is not a file")
        return data

    def drain(self) -> None:
        while self.read(2**16):
            pass


class _Tree:
    """The copy, as it grows in the staging folder."""

    def __init__(self, archive: tarfile.TarFile, source: _Metered, staging: int, too_large: TooLarge) -> None:
        self._archive, self._source, self._staging, self._too_large = archive, source, staging, too_large
        self._size = 0
        self.left_out: list[str] = []

    def add(self, entry: tarfile.TarInfo, parts: list[str]) -> None:
        self._archive.members.clear()  # type: ignore[attr-defined]
        self._size += max(entry.size, ENTRY_COST if parts else 0)
        if self._size > self._too_large.limit:
            raise self._too_large
        self._source.allow(entry.size if entry.isfile() else 0)
        try:
            with self._folder_of(parts) as (folder, name):
                if entry.isdir():
                    os.mkdir(name, dir_fd=folder)
                elif entry.isfile():
                    self._write(entry, folder, name)
                elif entry.issym() and _stays_inside(entry.linkname, len(parts) - 1):
                    os.symlink(entry.linkname, name, dir_fd=folder)
                elif not (entry.islnk() and self._link(_parts(entry.linkname), folder, name)):
                    self.left_out.append("/".join(parts))
        except OSError as error:
            if error.errno in (errno.EEXIST, errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ENAMETOOLONG):
                raise tarfile.ReadError(f"{entry.name} has no place of its own in it") from None
            raise

    def _write(self, entry: tarfile.TarInfo, folder: int, name: str) -> None:
        mode = 0o777 if entry.mode & stat.S_IXUSR else 0o666
        with os.fdopen(os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode, dir_fd=folder), "wb") as file:
            shutil.copyfileobj(self._archive.extractfile(entry), file)  # type: ignore[arg-type]

    def _link(self, original: list[str], folder: int, name: str) -> bool:
        """Give a copied file a second name. A symbolic link gets none, as it would lead elsewhere from there."""
        with suppress(FileNotFoundError), self._folder_of(original) as (its_folder, its_name):
            if stat.S_ISREG(os.lstat(its_name, dir_fd=its_folder).st_mode):
                os.link(its_name, name, src_dir_fd=its_folder, dst_dir_fd=folder, follow_symlinks=False)
                return True
        return False

    @contextmanager
    def _folder_of(self, parts: list[str]) -> Iterator[tuple[int, str]]:
        *folders, name = _COPY, *parts
        with ExitStack() as stack:
            folder = self._staging
            for each in folders:
                folder = stack.enter_context(_opened(each, folder))
            yield folder, name


def _parts(name: str) -> list[str]:
    parts = list(PurePosixPath(name).parts)
    if not 0 < len(parts) <= MAX_DEPTH or name.startswith("/") or ".." in parts:
        raise tarfile.ReadError(f"{name[:200]} is outside it, or more than {MAX_DEPTH} folders deep")
    return parts


def _stays_inside(link: str, depth: int) -> bool:
    """Return whether a link leads to a place in the copy. After a name, `..` could go back through another link."""
    parts = PurePosixPath(link).parts
    upwards = len(list(takewhile("..".__eq__, parts)))
    return bool(link) and not link.startswith("/") and upwards <= depth and ".." not in parts[upwards:]


def _require_room(parent: int, target: Path, for_folder: bool) -> bool:
    """Raise unless the copy may take this name. Return whether that is an empty folder, which is then filled."""
    try:
        mode = os.lstat(target.name or ".", dir_fd=parent).st_mode
    except FileNotFoundError:
        return False
    if stat.S_ISLNK(mode):
        raise SetupError(f"{target} is a symbolic link, which is never followed. Remove it, or choose another target.")
    if for_folder and stat.S_ISDIR(mode):
        with _opened(target.name or ".", parent) as folder:
            if not os.listdir(folder):  # noqa: PTH208 - It is a descriptor.
                return True
    if for_folder or not stat.S_ISREG(mode):
        raise FileExistsError(errno.EEXIST, "A copy needs a new name, or an empty folder", str(target))
    return False


@contextmanager
def _open_parent(target: Path, writable: Sequence[Path]) -> Iterator[int]:
    """Open the folder that holds `target`. The host's own links are followed, and none that the sandbox could make."""
    with ExitStack() as stack:
        place = Path("/")
        pending = list(target.absolute().parent.parts if target.name else target.absolute().parts)
        while pending and not any(place.is_relative_to(folder) for folder in writable):
            if (place / pending[0]).is_symlink():
                (place / pending[0]).stat()  # This raises for a loop.
                pending[:1] = (place / pending[0]).readlink().parts
            else:
                place = Path(os.path.normpath(place / pending.pop(0)))
        place.mkdir(parents=True, exist_ok=True)
        folder = stack.enter_context(_opened(str(place), None))
        for name in pending:
            with suppress(FileExistsError):
                os.mkdir(name, dir_fd=folder)
            if stat.S_ISLNK(os.lstat(name, dir_fd=folder).st_mode):
                raise SetupError(
                    f"{name}, on the way to {target}, is a link that the sandbox may have made. Remove it."
                )
            folder = stack.enter_context(_opened(name, folder))
        yield folder


@contextmanager
def _staging(parent: int) -> Iterator[int]:
    name = f".egressgate-copy-{secrets.token_hex(6)}"
    with if_orphaned(remove_staging, name, str(parent), holding=[parent]):
        try:
            os.mkdir(name, 0o700, dir_fd=parent)
            with _opened(name, parent) as folder:
                yield folder
        finally:
            remove_staging(name, parent)


def remove_staging(name: str, parent: int | str) -> None:
    shutil.rmtree(name, dir_fd=int(parent), ignore_errors=True)


@contextmanager
def _opened(name: str, parent: int | None) -> Iterator[int]:
    descriptor = os.open(name, _OPEN_FOLDER, dir_fd=parent)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
