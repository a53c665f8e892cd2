"""Running bubblewrap, and saying what to do on a machine where it cannot make a sandbox."""

import ctypes
import errno
import os
import subprocess
import termios
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import IO, Any, NamedTuple

import msgspec

from egressgate.netpolicy.findings import CheckFailed
from egressgate.netpolicy.package_data import data_path
from egressgate.proxy.common.paths import find_program
from egressgate.proxy.common.text import escape_controls

_LIBRARY = "libseccomp.so.2"
_ALLOW, _ERRNO = 0x7FFF0000, 0x00050000
_ACTIONS = {"SCMP_ACT_ALLOW": _ALLOW, "SCMP_ACT_ERRNO": _ERRNO}
_OPERATORS = {"SCMP_CMP_EQ": 4, "SCMP_CMP_MASKED_EQ": 7}
_END_OF_NATIVE_CALLS = 512

HOSTNAME = "sandbox"
_MFD_CLOEXEC = 1
_SYSCTLS = Path("/proc/sys")
_NAMESPACES = ("--unshare-net", "--unshare-pid", "--unshare-ipc", "--unshare-uts", "--unshare-cgroup")
_TO_GIVE_UP_ROOT = ("CAP_CHOWN", "CAP_SETGID", "CAP_SETUID", "CAP_SETPCAP")
_NO_NAMESPACE = ("namespace", "uid map", "gid map", "setgroups", "RTM_NEW", "make / slave", "pivot_root")
_APPARMOR_FIX = (
    "sudo apt install bubblewrap apparmor-profiles"
    " && sudo cp /usr/share/apparmor/extra-profiles/bwrap-userns-restrict /etc/apparmor.d/"
    " && sudo apparmor_parser -r /etc/apparmor.d/bwrap-userns-restrict"
)

type Argument = str | bytes
"""Bytes stand for a descriptor from which bubblewrap reads them, so they are in no file and no list of processes."""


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


def check() -> str:
    """Make an empty sandbox, and return bubblewrap's version. Raises `CheckFailed`, with the fix, if that fails."""
    program = find()
    arguments = ["--ro-bind", "/", "/", "--proc", "/proc", "--dev", "/dev", "--", program, "--version"]
    process = launch(arguments, stdout=subprocess.PIPE)
    version, complaint = process.communicate()
    if process.returncode:
        raise diagnose(complaint)
    return version.decode().strip()


def find() -> str:
    if not (program := find_program("bwrap")):
        raise CheckFailed("bubblewrap is not installed.", "sudo apt install bubblewrap")
    return str(Path(program).resolve())


def launch(
    arguments: Sequence[Argument], descriptors: Sequence[int] = (), stdout: int = subprocess.DEVNULL
) -> subprocess.Popen[bytes]:
    """Start bubblewrap with the isolation that every sandbox has. Its command is process 1."""
    words = [find(), *_NAMESPACES, "--hostname", HOSTNAME, "--as-pid-1", "--new-session", "--cap-drop", "ALL"]
    if os.geteuid() == 0:  # In a user namespace of root's, every user would be root to the host's files.
        words += [word for capability in _TO_GIVE_UP_ROOT for word in ("--cap-add", capability)]
    else:
        words += ["--unshare-user", "--disable-userns"]
    filters: list[Argument] = [word for program in programs() for word in ("--add-seccomp-fd", program)]
    files: list[IO[bytes]] = []
    try:
        for argument in (*filters, *arguments):
            if isinstance(argument, bytes):
                files.append(file := _file_in_memory())
                file.write(argument)
                file.seek(0)
                argument = str(file.fileno())
            words.append(argument)
        return subprocess.Popen(
            words,
            env={},
            cwd="/",
            stdin=subprocess.DEVNULL,
            stdout=stdout,
            stderr=subprocess.PIPE,
            pass_fds=[*descriptors, *(file.fileno() for file in files)],
            start_new_session=True,
        )
    finally:
        for each in files:
            each.close()


def diagnose(complaint: bytes) -> CheckFailed:
    """Turn what bubblewrap said when it failed into an error that names the fix."""
    said = escape_controls(complaint.decode(errors="replace").strip().rpartition("\n")[2]) or "it gave no reason"
    if "Unknown option" in said:
        return CheckFailed(f"bubblewrap is too old ({said}). Install 0.8 or later, such as conda-forge's.")
    if "mount proc" in said.lower() or "Mounting proc" in said or "max_user_namespaces: " in said:
        return CheckFailed(
            f"A sandbox cannot have a /proc of its own, because parts of this one are masked ({said}). "
            "If this is a container, start it with --security-opt systempaths=unconfined."
        )
    if not any(sign in said for sign in _NO_NAMESPACE):
        return CheckFailed(f"bubblewrap could not start the sandbox ({said}).")
    if os.geteuid() != 0:
        if _sysctl("user/max_user_namespaces") == "0":
            return CheckFailed("User namespaces are turned off.", "sudo sysctl -w user.max_user_namespaces=15000")
        if _sysctl("kernel/unprivileged_userns_clone") == "0":
            fix = "sudo sysctl -w kernel.unprivileged_userns_clone=1"
            return CheckFailed("Only root may make user namespaces here.", fix)
        if _sysctl("kernel/apparmor_restrict_unprivileged_userns") == "1":
            detail = "AppArmor forbids user namespaces to programs with no profile, and /usr/bin/bwrap needs one."
            return CheckFailed(detail, _APPARMOR_FIX)
    return CheckFailed(
        f"The namespaces of a sandbox cannot be made here ({said}). If this is a container, run as a user other than "
        "root, and start it with --security-opt for each of seccomp=unconfined, apparmor=unconfined and "
        "systempaths=unconfined."
    )


def _file_in_memory() -> IO[bytes]:
    """Pythons that are built for old systems, as conda-forge's and uv's are, have no `os.memfd_create`."""
    if (descriptor := ctypes.CDLL(None, use_errno=True).memfd_create(b"egressgate", _MFD_CLOEXEC)) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return os.fdopen(descriptor, "r+b")


def _sysctl(name: str) -> str | None:
    with suppress(OSError):
        return (_SYSCTLS / name).read_text().strip()
    return None
