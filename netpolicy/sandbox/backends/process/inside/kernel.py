"""The system calls that Python lacks. Builds that were made for old kernels, as conda's are, have no pidfds."""

import ctypes
import os
from pathlib import Path

SET_DUMPABLE, SET_NAME, DROP_FROM_BOUNDING_SET, SET_CHILD_SUBREAPER = 4, 15, 24, 36
_PIDFD_SEND_SIGNAL, _PIDFD_OPEN = 424, 434
_CAPABILITY_VERSION = 0x20080522
_libc = ctypes.CDLL(None, use_errno=True)


def prctl(option: int, value: int | bytes) -> None:
    _checked(_libc.prctl(option, value if isinstance(value, bytes) else ctypes.c_ulong(value), None, None, None))


def drop_capabilities() -> None:
    """Empty every set. A change of user leaves the inheritable one."""
    _checked(_libc.capset((ctypes.c_uint32 * 2)(_CAPABILITY_VERSION, 0), (ctypes.c_uint32 * 6)()))


def own_pidfd() -> int:
    """Return a descriptor that stands for this process in any namespace, and becomes readable once it has ended."""
    return _checked(_libc.syscall(_PIDFD_OPEN, os.getpid(), 0))


def pid_of(pidfd: int) -> int:
    """Return the id that the process has in the caller's namespace."""
    return int(Path(f"/proc/self/fdinfo/{pidfd}").read_text().partition("\nPid:")[2].split()[0])


def send_signal(pidfd: int, number: int) -> None:
    _checked(_libc.syscall(_PIDFD_SEND_SIGNAL, pidfd, number, None, 0))


def _checked(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result
