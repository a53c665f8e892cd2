"""What can befall the code that keeps a copy in step: a kill at a chosen moment, a full disk, a poor file system."""

import ctypes
import errno
import multiprocessing
import os
import signal
import stat
import subprocess
import sys
import traceback
import warnings
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace

from egressgate.netpolicy.sandbox.workspace import trade
from egressgate.netpolicy.sandbox.workspace.sync import Sync
from egressgate.proxy.common.errors import EgressError
from tests.lab.sharing import inside, sharing

_HARMLESS = ("fspath", "close", "urandom")


class Killed(Exception):
    pass


class Worker:
    """A process that shares a folder, or makes other calls. It syncs only when it is told to, so runs repeat."""

    def __init__(self):
        self._pipe, theirs = multiprocessing.Pipe()
        self._process = multiprocessing.get_context("fork").Process(target=_serve, args=[theirs], daemon=True)
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            self._process.start()
        theirs.close()

    def call(self, work, *arguments, kill_at=None):
        """`kill_at` is a file's name and a number: SIGKILL comes at that system call since the file first ran."""
        self._pipe.send((work, arguments, kill_at))
        try:
            result, error = self._pipe.recv()
        except EOFError:
            self.kill()
            raise Killed from None
        if error:
            raise error
        return result

    def kill(self):
        self._process.kill()
        self._process.join()
        self._pipe.close()


_held = SimpleNamespace(stack=None, given=None)


def start(folder, mode, name=None):
    """Share a folder, and return where its copy is."""
    _held.stack = ExitStack()
    _held.given = _held.stack.enter_context(sharing(folder, mode=mode, name=name))
    return inside(_held.given)


def step():
    _held.given.step()
    return _held.given.warnings


def stop():
    _held.stack.close()
    return _held.given.warnings


def _serve(pipe):
    Sync.keep_in_step = lambda _: None
    while True:
        work, arguments, kill_at = pipe.recv()
        sys.setprofile(kill_at and _killer(*kill_at))
        try:
            answer = work(*arguments), None
        except EgressError as error:
            answer = None, error
        except Exception:
            answer = None, AssertionError(traceback.format_exc())
        sys.setprofile(None)
        pipe.send(answer)


def _killer(file, calls):
    has_begun = False

    def count(frame, event, function):
        nonlocal calls, has_begun
        caller = frame.f_code.co_filename
        has_begun |= caller.endswith(file)
        if not (has_begun and event == "c_call" and "/workspace/" in caller):
            return
        if function.__name__ == "commit" or (function.__module__ == "posix" and function.__name__ not in _HARMLESS):
            calls -= 1
            if calls < 0:
                os.kill(os.getpid(), signal.SIGKILL)

    return count


@contextmanager
def small_disk(place, size="16m"):
    place.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={size}", "small", place], check=True)
    try:
        yield place
    finally:
        subprocess.run(["umount", "--lazy", place], check=True)


@contextmanager
def filled(disk, room=0):
    """Leave only `room` bytes free on a small disk."""
    assert disk.is_mount()
    free = os.statvfs(disk)
    with (disk / "filler").open("wb") as filler, suppress(OSError):
        os.posix_fallocate(filler.fileno(), 0, free.f_bavail * free.f_frsize - room)
    try:
        yield
    finally:
        (disk / "filler").unlink()


def without_exchange(patch):
    """Answer `renameat2` as NFS does."""

    def refuse(*_):
        ctypes.set_errno(errno.EINVAL)
        return -1

    patch.setattr(trade, "_libc", SimpleNamespace(renameat2=refuse))


def contents(top):
    """Return what is at each path outside `.git`: None for a folder, a link's target, or a file's bytes and mode."""
    found, pending = {}, [Path(top)]
    while pending:
        for path in pending.pop().iterdir():
            name, mode = str(path.relative_to(top)), path.lstat().st_mode
            if path.name == ".git":
                continue
            if stat.S_ISDIR(mode):
                found[name] = None
                pending.append(path)
            elif stat.S_ISLNK(mode):
                found[name] = str(path.readlink())
            elif stat.S_ISREG(mode):
                found[name] = path.read_bytes(), stat.S_IMODE(mode)
    return found
