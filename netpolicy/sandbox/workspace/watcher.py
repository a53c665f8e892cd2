"""The kernel's reports of which entries of some folders have changed, so that an idle sandbox needs no scans."""

import ctypes
import errno
import fcntl
import os
import select
import struct
import sys
import termios
from collections.abc import Iterator

_EVENT = struct.Struct("iIII")
_CHANGES = 0x2 | 0x4 | 0x8 | 0x40 | 0x80 | 0x100 | 0x200
"""inotify's MODIFY, ATTRIB, CLOSE_WRITE, MOVED_FROM, MOVED_TO, CREATE and DELETE."""
_OVERFLOW, _WATCH_ENDED = 0x4000, 0x8000
_libc = ctypes.CDLL(None, use_errno=True)


class Watcher[Key]:
    def __init__(self) -> None:
        self._inotify = _libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
        self._alarm = os.eventfd(0)
        self._keys: dict[int, Key] = {}
        self.is_working = self._inotify >= 0
        """False once the user's allowance of watches has run out. Then only a scan finds a change."""

    def watch(self, folder: int, key: Key) -> None:
        """Report the changes in an open folder under `key`, which replaces any that it had."""
        if not self.is_working:
            return
        watch = _libc.inotify_add_watch(self._inotify, b"/proc/self/fd/%d" % folder, _CHANGES)
        if watch >= 0:
            self._keys[watch] = key
        elif ctypes.get_errno() != errno.EACCES:  # A folder that is locked is reported by its parent once it is not.
            self.is_working = False
            while self._keys:  # The user's editor needs them more.
                _libc.inotify_rm_watch(self._inotify, self._keys.popitem()[0])

    def changes(self) -> Iterator[tuple[Key, str] | None]:
        """Yield the key and the name of each change since the last call, and None if some went unreported."""
        if not self.is_working:
            yield None
            return
        size = int.from_bytes(fcntl.ioctl(self._inotify, termios.FIONREAD, bytes(4)), sys.byteorder)
        data, offset = os.read(self._inotify, size) if size else b"", 0
        while offset < len(data):
            watch, mask, _, length = _EVENT.unpack_from(data, offset)
            offset += _EVENT.size + length
            if mask & _OVERFLOW:
                yield None
            elif mask & _WATCH_ENDED:
                self._keys.pop(watch, None)
            elif length and watch in self._keys:
                yield self._keys[watch], os.fsdecode(data[offset - length : offset].rstrip(b"\0"))

    def wait(self, seconds: float) -> None:
        """Return when there is a change, when the time is up, or once `interrupt` has been called."""
        waiting = select.poll()
        waiting.register(self._alarm, select.POLLIN)
        if self.is_working:
            waiting.register(self._inotify, select.POLLIN)
        waiting.poll(max(seconds, 0) * 1000)

    def interrupt(self) -> None:
        os.eventfd_write(self._alarm, 1)

    def close(self) -> None:
        os.close(self._alarm)
        if self._inotify >= 0:
            os.close(self._inotify)
