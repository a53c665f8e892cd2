"""Checking a sandbox's settings, which programs give as numbers or as people write them."""

import os
import posixpath
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path, PurePosixPath

from msgspec import structs

from egressgate.netpolicy.sandbox.backends.base import HOME, is_free
from egressgate.netpolicy.sandbox.workspace.mounts import SharedFolder, ShareMode, split_mode
from egressgate.proxy.common.errors import SetupError
from egressgate.proxy.common.units import parse_duration, parse_size
from egressgate.proxy.policy.restrictions import parse_only_host
from egressgate.proxy.policy.taints import parse_taint_name

type StrPath = str | os.PathLike[str]

_MAX_SECONDS = 10**7
_MOUNT = re.compile(r"(?P<folder>.+):(?P<target>/[^:\0]*)", re.DOTALL)
_PORTS = re.compile(r"(?:([0-9]{1,5}):)?([0-9]{1,5})")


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


def checked_taints(given: str | Sequence[str]) -> list[str]:
    try:
        return [*map(parse_taint_name, listed(given))]
    except ValueError as error:
        raise SetupError(f"Bad taint: {error}.") from None


def checked_hosts(given: str | Sequence[str] | None) -> list[str]:
    if given is not None and not given:  # A list that a program has filtered down to nothing must not mean all.
        raise SetupError('only_hosts is empty. For no host, give network="none"; for all that are allowed, None.')
    try:
        return [*map(parse_only_host, listed(given or ()))]
    except ValueError as error:
        raise SetupError(f"Bad --only-host: {error}.") from None


def parse_mount(text: str) -> SharedFolder:
    place, mode = split_mode(text, ShareMode.READ_ONLY)
    if not (match := _MOUNT.fullmatch(place)):
        raise SetupError(
            f"Bad mount {text!r}: write DIR:TARGET, such as data:/data, and perhaps :rw, :review or :direct."
        )
    target = PurePosixPath("/", posixpath.normpath(match["target"]).lstrip("/"))
    if not is_free(target):
        raise SetupError(f"The sandbox needs its own {target}. Mount {match['folder']} elsewhere, such as at /data.")
    return SharedFolder(Path(match["folder"]).expanduser().resolve(), str(target), mode)


def checked_mode(given: str | None, is_writable: bool) -> ShareMode:
    if given and given not in ShareMode:
        raise SetupError(f"There is no workspace mode {given!r}. Choose one of {', '.join(ShareMode)}.")
    if is_writable and given and given != ShareMode.RW:
        raise SetupError(f"writable_workspace=True means the mode rw, not {given}. Give only workspace_mode.")
    return ShareMode(given or (ShareMode.RW if is_writable else ShareMode.READ_ONLY))


def may_be_at_own_path(folder: Path, others: Sequence[SharedFolder]) -> bool:
    """Return whether a sandbox has room for a folder at the path that the host has it at."""
    targets = [PurePosixPath(each.target) for each in others]
    return is_free(PurePosixPath(folder)) and not any(
        folder.is_relative_to(each) or each.is_relative_to(folder) for each in targets
    )


def with_named_paths(
    folders: Sequence[SharedFolder], hide: Iterable[str], harmless: Iterable[str]
) -> list[SharedFolder]:
    """Give each folder the paths that `--hide` and `--harmless` name in it. Several folders may hold one path.

    A name that could mean several paths hides them all, and declares only the first to be harmless.
    """
    hidden_places = [place for name in hide for place in _meanings("--hide", name, folders)]
    harmless_places = [_meanings("--harmless", name, folders)[0] for name in harmless]
    return [
        structs.replace(share, hidden=_inside(share, hidden_places), harmless=_inside(share, harmless_places))
        for share in folders
    ]


def _meanings(flag: str, name: str, folders: Sequence[SharedFolder]) -> list[Path]:
    """Read a name from each folder's top, from here, and as a path in the sandbox. A link means what it leads to."""
    path = Path(name)
    readings = [*(share.folder / path for share in folders), path]
    readings += [
        share.folder / path.relative_to(share.target) for share in folders if path.is_relative_to(share.target)
    ]
    places = [Path(os.path.realpath(each)) for each in readings if os.path.lexists(each)]
    if meanings := [place for place in places if any(share.folder in place.parents for share in folders)]:
        return meanings
    where = " or ".join(str(share.folder) for share in folders) or "a shared folder"
    raise SetupError(f"{flag} {name}: there is no such path inside {where}.")


def _inside(share: SharedFolder, places: Iterable[Path]) -> list[str]:
    return sorted({str(place.relative_to(share.folder)) for place in places if share.folder in place.parents})


def require_apart(folders: Sequence[SharedFolder]) -> None:
    """Refuse one mount inside another, where it could cover a protection, or follow a link that a sandbox made."""
    for inner in folders:
        for outer in folders:
            if inner is not outer and PurePosixPath(inner.target).is_relative_to(outer.target):
                raise SetupError(f"{inner.target} and {outer.target} overlap. Give each folder a target of its own.")


def require_outside_home(folders: Sequence[SharedFolder]) -> None:
    """Refuse a mount inside a lasting home, where the way to it could follow a link that a sandbox left."""
    for share in folders:
        if PurePosixPath(share.target).is_relative_to(HOME):
            raise SetupError(f"Nothing can be mounted inside a lasting home. Choose another place for {share.target}.")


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
