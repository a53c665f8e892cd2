"""The kernel's reports of what happens to the entries of some folders. Only Linux makes them."""

import ctypes
import os
import struct
from collections.abc import Iterable, Iterator
from contextlib import suppress
from enum import IntFlag
from pathlib import Path
from typing import NamedTuple

_HEADER = struct.Struct("iIII")
_libc = ctypes.CDLL(None)


class Change(IntFlag):
    MODIFY = 0x2
    CLOSE_WRITE = 0x8
    MOVED_FROM = 0x40
    MOVED_TO = 0x80
    CREATE = 0x100
    DELETE = 0x200
    OVERFLOW = 0x4000


class Event(NamedTuple):
    path: str
    change: int
    cookie: int
    """The two halves of a rename have the same cookie."""


class Inotify:
    def __init__(self, descriptor: int, folders: dict[int, Path]) -> None:
        self._descriptor, self._folders = descriptor, folders

    @classmethod
    def of(cls, folders: Iterable[Path]) -> "Inotify | None":
        """Watch the folders. Return None if the system cannot, or if the user has used up their watches."""
        if not hasattr(_libc, "inotify_init1"):
            return None
        if (descriptor := _libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)) < 0:
            return None
        mask = sum(Change) - Change.OVERFLOW
        watches = {_libc.inotify_add_watch(descriptor, os.fsencode(folder), mask): folder for folder in folders}
        if -1 in watches:
            os.close(descriptor)
            return None
        return cls(descriptor, watches)

    def fileno(self) -> int:
        return self._descriptor

    def close(self) -> None:
        os.close(self._descriptor)

    def read(self) -> Iterator[Event]:
        """Yield some of the events that are waiting, or none if there are none."""
        data, offset = b"", 0
        with suppress(BlockingIOError):
            data = os.read(self._descriptor, 2**16)
        while offset < len(data):
            watch, change, cookie, length = _HEADER.unpack_from(data, offset)
            offset += _HEADER.size + length
            name = os.fsdecode(data[offset - length : offset].rstrip(b"\0"))
            yield Event(f"{self._folders.get(watch)}/{name}", change, cookie)
