"""Checking a sandbox's settings, which programs give as numbers or as people write them."""

import os
import posixpath
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path, PurePosixPath

from egressgate.netpolicy.sandbox.backends.base import HOME, SCRATCH
from egressgate.netpolicy.sandbox.workspace.mounts import SharedFolder
from egressgate.proxy.common.errors import SetupError
from egressgate.proxy.common.units import parse_duration, parse_size

type StrPath = str | os.PathLike[str]

_MAX_SECONDS = 10**7
_MOUNT = re.compile(r"(?P<folder>.+):(?P<target>/[^:\0]*)(?::(?P<mode>rw|ro))?", re.DOTALL)
_PORTS = re.compile(r"(?:([0-9]{1,5}):)?([0-9]{1,5})")
_SEALED = ("/proc", "/sys", "/dev", "/run", "/var/run", "/etc", "/bin", "/sbin", "/usr/bin", "/usr/sbin")
"""No folder may be mounted at, above or below these."""
_NEEDED = (HOME, SCRATCH, "/tmp", "/lib", "/lib64", "/usr/lib")
"""No folder may be mounted at or above these."""


def listed(given: StrPath | int | Iterable[StrPath | int]) -> list[str]:
    """Return the items of a setting that takes several. A lone string is one item, and not a list of letters."""
    return [str(given)] if isinstance(given, str | os.PathLike | int) else [str(item) for item in given]


def checked_time(given: float | str) -> float:
    try:
        seconds = parse_duration(given) if isinstance(given, str) else given
    except ValueError as error:
        raise SetupError(f"Bad timeout: {error}.") from None
    if not 0 < seconds < _MAX_SECONDS:
        raise SetupError(f"A timeout must be above zero and under {_MAX_SECONDS // 86400} days.")
    return seconds


def checked_size(what: str, given: int | str) -> int:
    try:
        return parse_size(str(given))
    except ValueError as error:
        raise SetupError(f"Bad {what}: {error}.") from None


def checked_variables(given: Mapping[str, str]) -> dict[str, str]:
    variables = {name: str(value) for name, value in given.items()}
    for name, value in variables.items():
        if not name or "=" in name or "\0" in name + value:
            raise SetupError(f"{name!r} cannot be a variable: a name has no '=', and neither it nor its value a NUL.")
    return variables


def parse_mount(text: str) -> SharedFolder:
    if not (match := _MOUNT.fullmatch(text)):
        raise SetupError(f"Bad mount {text!r}: write DIR:TARGET or DIR:TARGET:rw, such as data:/data.")
    target = PurePosixPath("/", posixpath.normpath(match["target"]).lstrip("/"))
    covers = any(PurePosixPath(place).is_relative_to(target) for place in (*_SEALED, *_NEEDED))
    if covers or any(target.is_relative_to(place) for place in _SEALED):
        raise SetupError(f"The sandbox needs its own {target}. Mount {match['folder']} elsewhere, such as at /data.")
    return SharedFolder(Path(match["folder"]).expanduser(), str(target), match["mode"] == "rw")


def require_apart(folders: Sequence[SharedFolder]) -> None:
    """Refuse one mount inside another, where it could cover a protection, or follow a link that a sandbox made."""
    for inner in folders:
        for outer in folders:
            if inner is not outer and PurePosixPath(inner.target).is_relative_to(outer.target):
                raise SetupError(f"{inner.target} and {outer.target} overlap. Give each folder a target of its own.")


def parse_ports(given: Sequence[str]) -> dict[int, int]:
    """Map each port inside to the host's port for it, which is 0 if any free one will do."""
    ports: dict[int, int] = {}
    for each in given:
        match = _PORTS.fullmatch(each)
        inside, host = (int(match[2]), int(match[1] or match[2])) if match else (0, 0)
        if not 0 < inside < 2**16 or host >= 2**16:
            raise SetupError(f"Cannot publish {each!r}: write PORT or HOSTPORT:PORT. It is always on 127.0.0.1.")
        if ports.setdefault(inside, host) != host:
            raise SetupError(f"Port {inside} is published twice. Choose one port of the host for it.")
    return ports
