"""Moving files into and out of a sandbox, and the tar streams in which folders travel.

Commands in the sandbox do the reading and writing there, as its own user. So a link that it has made leads only to what
it could reach anyway, on every back end.
"""

import errno
import io
import os
import posixpath
import secrets
import shutil
import stat
import tarfile
import threading
from collections.abc import Buffer, Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from itertools import takewhile
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO

from egressgate.netpolicy.sandbox.backends.commands import STDOUT, Process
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

MAX_READ = 100 * 2**20
MAX_COPY = 2**30

_MAX_COMPLAINT = 2000
# Opening a pipe would wait for ever.
_NO_PIPE = 'if [ -e "$1" ] && [ ! -f "$1" ] && [ ! -d "$1" ]; then echo Not a regular file >&2; exit 1; fi; '
_READ = _NO_PIPE + 'exec cat -- "$1"'
_MAKE_FOLDERS = '{ [ -d "${1%/*}/" ] || mkdir -p -- "${1%/*}"; }'
_WRITE = _NO_PIPE + _MAKE_FOLDERS + ' && cat >"$1"'
# A copy arrives under the name $2, and is put in its place once it is whole. A file that is there keeps its inode.
_RECEIVE_FILE = f"""
[ -d "$1" ] && set -- "$1/$4" "$2" "$3"
{_NO_PIPE} {_MAKE_FOLDERS} && draft="${{1%/*}}/$2" && cat >"$draft" || exit
if [ -e "$1" ] || [ -h "$1" ]; then cat -- "$draft" >"$1" && rm -- "$draft"; else mv -- "$draft" "$1"; fi || exit
[ -z "$3" ] || chmod +x -- "$1"
"""
_DROP = 'drop() { rm -rf -- "$1" 2>/dev/null || { chmod -R u+w -- "$1" && rm -rf -- "$1"; }; }; '
_RECEIVE_FOLDER = f"""
{_DROP}
if [ -d "$1" ]; then cd -- "$1" && mkdir "$2" && tar -x -o -f - -C "$2" && cp -RPlf "$2/." . && drop "$2"; exit; fi
[ -e "$1" ] && echo Not a directory >&2 && exit 1
{_MAKE_FOLDERS} && draft="${{1%/*}}/$2" && mkdir -- "$draft" && tar -x -o -f - -C "$draft" && mv -- "$draft" "$1"
"""
_DROP_DRAFT = _DROP + 'drop "$1/$2"; drop "${1%/*}/$2"'
_PACK = (
    'if [ -d "$1" ] && [ ! -h "$1" ]; then exec tar -c -f - -C "$1" .; fi; exec tar -c -f - -C "${1%/*}/" "./${1##*/}"'
)
# The commands' messages, in the C locale. The shell words the last two in its own way.
_ERRORS = {
    **{
        os.strerror(code): code
        for code in (
            *(errno.ENOENT, errno.EACCES, errno.EPERM, errno.EROFS, errno.EISDIR, errno.ENOTDIR),
            *(errno.ENOSPC, errno.EDQUOT, errno.ELOOP, errno.ENAMETOOLONG, errno.EBUSY),
        )
    },
    "Not a regular file": errno.EINVAL,
    "File exists": errno.ENOTDIR,
    "Directory nonexistent": errno.ENOENT,
}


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


class Transfer:
    def __init__(self, spawn: Callable[[Sequence[str]], Process]) -> None:
        self._spawn = spawn

    def read(self, path: str, limit: int) -> bytes:
        with self._helper(_READ, path) as helper:
            if len(data := io.BufferedReader(helper).read(limit + 1)) > limit:
                raise TooLarge(path, limit)
            helper.finish()
            return data

    def write(self, path: str, chunks: Iterable[bytes]) -> None:
        with self._helper(_WRITE, path) as helper:
            helper.give(lambda file: file.writelines(chunks))

    def copy_in(self, source: Path, path: str) -> None:
        if source.is_dir():
            with self._receiver(_RECEIVE_FOLDER, str(PurePosixPath(path))) as helper:
                helper.give(partial(pack, source))
            return
        with source.open("rb", buffering=0) as original:
            executable = "yes" if os.fstat(original.fileno()).st_mode & stat.S_IXUSR else ""
            path += source.name if path.endswith("/") else ""
            with self._receiver(_RECEIVE_FILE, path, executable, source.name) as helper:
                helper.give(lambda file: file.writelines(iter(partial(original.read, 2**16), b"")))

    def copy_out(self, path: str, target: Path, limit: int, writable: Sequence[Path]) -> list[str]:

        path = posixpath.normpath(path)
        with self._helper(_PACK, path) as helper:
            return unpack(io.BufferedReader(helper), path, target, limit, writable, confirm=helper.finish)

    @contextmanager
    def _receiver(self, script: str, path: str, *more: str) -> Iterator["_Helper"]:
        """Yield a helper that receives a copy. If that fails or is interrupted, what has arrived is removed."""
        draft = f".egressgate-copy-{secrets.token_hex(6)}"
        try:
            with self._helper(script, path, draft, *more) as helper:
                yield helper
        except BaseException:
            with suppress(SetupError, OSError), self._helper(_DROP_DRAFT, path, draft) as helper:
                helper.finish()
            raise

    @contextmanager
    def _helper(self, script: str, path: str, *more: str) -> Iterator["_Helper"]:
        with closing(self._spawn(["sh", "-c", script, "sh", path, *more])) as process:
            try:
                yield _Helper(process, path)
            finally:
                process.kill()


class _Helper(io.RawIOBase):
    """A command that moves a file's bytes, as a file."""

    def __init__(self, process: Process, path: str) -> None:
        self._process, self._path = process, path
        self._output = process.output()
        self._unread, self._complaint = memoryview(b""), b""

    def readable(self) -> bool:
        return True

    def writable(self) -> bool:
        return True

    def readinto(self, buffer: Buffer) -> int:
        while not self._unread and (piece := next(self._output, None)):
            if piece[0] == STDOUT:
                self._unread = memoryview(piece[1])
            else:
                self._complaint = (self._complaint + piece[1])[:_MAX_COMPLAINT]
        room = memoryview(buffer)
        taken, self._unread = self._unread[: len(room)], self._unread[len(room) :]
        room[: len(taken)] = taken
        return len(taken)

    def write(self, data: Buffer) -> int:
        try:
            self._process.write(sent := bytes(data))
        except OSError as error:
            raise _Deaf from error
        return len(sent)

    def give(self, produce: Callable[["_Helper"], object]) -> None:
        """Have `produce` write the command's input, while its complaints are read so that it cannot block on them."""
        failures: list[BaseException] = []

        def send() -> None:
            try:
                with suppress(_Deaf):
                    produce(self)
                self._process.close_input()
            except BaseException as error:
                failures.append(error)
                self._process.kill()

        threading.Thread(target=send, daemon=True).start()
        try:
            self.finish()
        finally:
            if failures:
                raise failures[0] from None

    def finish(self) -> None:
        """Wait for the command to end, and raise the error that it reported, if it failed."""
        while self.read(2**16):
            pass
        if (code := self._process.wait().code) == 0:
            return
        complaint = self._complaint.decode(errors="replace").strip()
        for line in complaint.splitlines():
            if number := next((number for text, number in _ERRORS.items() if line.endswith(text)), None):
                raise (PermissionError if number == errno.EROFS else OSError)(number, os.strerror(number), self._path)
        needs = " Moving files needs sh, cat, chmod, cp, mkdir, mv, rm and tar in the sandbox." * (code == 127)
        said = escape_controls(complaint.partition("\n")[0]) or f"its command ended with {code}"
        raise SetupError(f"{escape_controls(self._path)} could not be moved: {said}.{needs}")


class _Deaf(Exception):
    """The command takes no more input. Its exit status will say why."""
