"""Checking a sandbox's settings, which programs give as numbers or as people write them."""

import os
import posixpath
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path, PurePosixPath

from egressgate.netpolicy.sandbox.backends.base import HOME, SCRATCH
from egressgate.netpolicy.sandbox.workspace.mounts import Mode, SharedFolder, split_mode
from egressgate.proxy.common.errors import SetupError
from egressgate.proxy.common.units import parse_duration, parse_size

type StrPath = str | os.PathLike[str]

_MAX_SECONDS = 10**7
_MOUNT = re.compile(r"(?P<folder>.+):(?P<target>/[^:\0]*)", re.DOTALL)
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
    place, mode = split_mode(text, Mode.READ_ONLY)
    if not (match := _MOUNT.fullmatch(place)):
        raise SetupError(
            f"Bad mount {text!r}: write DIR:TARGET, such as data:/data, and perhaps :rw, :review or :direct."
        )
    target = PurePosixPath("/", posixpath.normpath(match["target"]).lstrip("/"))
    if not _is_free(target):
        raise SetupError(f"The sandbox needs its own {target}. Mount {match['folder']} elsewhere, such as at /data.")
    return SharedFolder(Path(match["folder"]).expanduser().resolve(), str(target), mode)


def checked_mode(given: str) -> Mode:
    if given not in Mode:
        raise SetupError(f"There is no workspace mode {given!r}. Choose one of {', '.join(Mode)}.")
    return Mode(given)


def may_be_at_own_path(folder: Path, others: Sequence[SharedFolder]) -> bool:
    """Return whether a sandbox has room for a folder at the path that the host has it at."""
    targets = [PurePosixPath(each.target) for each in others]
    return _is_free(PurePosixPath(folder)) and not any(
        folder.is_relative_to(each) or each.is_relative_to(folder) for each in targets
    )


def paths_named(names: Iterable[str], flag: str, folders: Sequence[SharedFolder]) -> list[list[str]]:
    """Return, for each folder, the paths in it that `--hide` or `--harmless` names.

    A name starts from a folder's top or from here, or is the path in the sandbox. It hides all that it could mean, and
    declares harmless only the first. What is named by a link is what the link leads to.
    """
    found: list[list[str]] = [[] for _ in folders]
    for name in names:
        meanings = []
        for paths, share in zip(found, folders, strict=True):
            inside = PurePosixPath(name)
            places = [share.folder / name, Path(name)]
            places += [share.folder / inside.relative_to(share.target)] if inside.is_relative_to(share.target) else []
            real = (Path(os.path.realpath(place)) for place in places)
            meanings += [
                (paths, each.relative_to(share.folder))
                for each in real
                if share.folder in each.parents and os.path.lexists(each)
            ]
        if not meanings:
            where = " or ".join(str(share.folder) for share in folders) or "a shared folder"
            raise SetupError(f"{flag} {name}: there is no such path inside {where}.")
        for paths, path in meanings if flag == "--hide" else meanings[:1]:
            paths.append(str(path))
    return found


def _is_free(target: PurePosixPath) -> bool:
    covers = any(PurePosixPath(place).is_relative_to(target) for place in (*_SEALED, *_NEEDED))
    return not (covers or any(target.is_relative_to(place) for place in _SEALED))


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
