"""The seccomp profile that Docker is given, compiled by libseccomp into the programs that bubblewrap loads."""

import ctypes
import errno
import os
import termios
from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any, NamedTuple

import msgspec

from egressgate.netpolicy.findings import CheckFailed
from egressgate.netpolicy.package_data import data_path

_LIBRARY = "libseccomp.so.2"
_ALLOW, _ERRNO = 0x7FFF0000, 0x00050000
_ACTIONS = {"SCMP_ACT_ALLOW": _ALLOW, "SCMP_ACT_ERRNO": _ERRNO}
_OPERATORS = {"SCMP_CMP_EQ": 4, "SCMP_CMP_MASKED_EQ": 7}
_END_OF_NATIVE_CALLS = 512


class _Comparison(ctypes.Structure):
    _fields_ = (("index", ctypes.c_uint), ("op", ctypes.c_int), ("a", ctypes.c_uint64), ("b", ctypes.c_uint64))


class _Rule(NamedTuple):
    action: int
    call: int
    comparisons: tuple[_Comparison, ...] = ()


@cache
def programs() -> tuple[bytes, bytes]:
    """Return the profile, and a second filter that refuses typing into a terminal. A call must pass both."""
    profile = msgspec.json.decode(data_path("compose/seccomp.json").read_bytes())
    rules = list(_rules(profile))
    # As under runc, calls newer than the profile seem not to exist, so that the C library falls back to older ones.
    newest = max(rule.call for rule in rules)
    rules += [_Rule(_ERRNO | errno.ENOSYS, call) for call in range(newest + 1, _END_OF_NATIVE_CALLS)]
    # The kernel ignores the upper half of a request, so the comparison must too.
    typing = [
        _Rule(_ERRNO | errno.EPERM, _number("ioctl"), (_Comparison(1, _OPERATORS["SCMP_CMP_MASKED_EQ"], 2**32 - 1, n),))
        for n in (termios.TIOCSTI, termios.TIOCLINUX)
    ]
    return _compile(_action(profile["defaultAction"]), rules), _compile(_ALLOW, typing)


def _rules(profile: dict[str, Any]) -> Iterator[_Rule]:
    for entry in profile["syscalls"]:
        action = _action(entry["action"], entry.get("errnoRet", errno.EPERM))
        comparisons = tuple(
            _Comparison(each["index"], _OPERATORS[each["op"]], each["value"], each.get("valueTwo", 0))
            for each in entry.get("args", ())
        )
        # A call has no number if this processor lacks it, or if it is newer than the library.
        yield from (_Rule(action, call, comparisons) for call in map(_number, entry["names"]) if call >= 0)


def _action(name: str, error: int = errno.EPERM) -> int:
    return _ALLOW if _ACTIONS[name] == _ALLOW else _ERRNO | error


def _number(name: str) -> int:
    return int(_library().seccomp_syscall_resolve_name(name.encode()))


def _compile(default: int, rules: Iterable[_Rule]) -> bytes:
    library = _library()
    context = ctypes.c_void_p(library.seccomp_init(default))
    try:
        for action, call, comparisons in rules:
            array = (_Comparison * len(comparisons))(*comparisons)
            _require(library.seccomp_rule_add_array(context, action, call, len(array), array))
        reading, writing = os.pipe()  # A program has at most 4096 instructions of 8 bytes, which a pipe can hold.
        with os.fdopen(reading, "rb") as program:
            with os.fdopen(writing, "wb"):
                _require(library.seccomp_export_bpf(context, writing))
            return program.read()
    finally:
        library.seccomp_release(context)


def _require(result: int) -> None:
    if result < 0:
        raise CheckFailed(f"libseccomp cannot compile the sandbox's filter: {os.strerror(-result)}.")


@cache
def _library() -> ctypes.PyDLL:
    try:
        library = ctypes.PyDLL(_LIBRARY)
    except OSError:
        raise CheckFailed("libseccomp is not installed.", "sudo apt install libseccomp2") from None
    library.seccomp_init.restype = ctypes.c_void_p
    return library
