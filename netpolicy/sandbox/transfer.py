"""Moving files into and out of a sandbox.

Commands in the sandbox do the reading and writing there, as its own user. So a link that it has made leads only to what
it could reach anyway, on every back end.
"""

import errno
import io
import os
import posixpath
import secrets
import stat
import threading
from collections.abc import Buffer, Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from functools import partial
from pathlib import Path, PurePosixPath

from egressgate.netpolicy.sandbox.archives import TooLarge, pack, unpack
from egressgate.netpolicy.sandbox.backends.commands import STDOUT, Process
from egressgate.proxy.common.errors import SetupError
from egressgate.proxy.common.text import escape_controls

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
