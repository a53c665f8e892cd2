"""What a sandbox sees of the host's files, as arguments for bubblewrap. What is not named here is not there."""

import os
import pwd
import stat
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path, PurePath

from egressgate.netpolicy.docker.users import User
from egressgate.netpolicy.sandbox.backends.base import HOME
from egressgate.netpolicy.sandbox.backends.process.bubblewrap import HOSTNAME, Argument
from egressgate.netpolicy.sandbox.backends.process.host_tools import OURS, HostTools
from egressgate.netpolicy.sandbox.backends.process.private_files import private_files
from egressgate.netpolicy.sandbox.workspace.mounts import Mount, SharedFolder
from egressgate.netpolicy.sandbox.workspace.reserved import secret_places
from egressgate.proxy.common.errors import SetupError
from egressgate.proxy.common.mount_table import mount_table

# /run and /var are left out, because a socket works even on a read-only mount, and some there run commands.
_SYSTEM = ("/usr", "/etc", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/libx32", "/sys/devices/system/cpu")
_OPTIONAL = Path("/opt")
_UNUSABLE = (Path("/etc/ssh/ssh_config.d"),)
"""In a user namespace root's files seem to be nobody's, and ssh will not start if its settings include such a file."""
_PROFILE = Path("/etc/profile")
_NOTHING = Path(os.devnull)


def arguments(
    user: User,
    sizes: Mapping[str, int],
    files: Mapping[str, bytes],
    mounts: Sequence[Mount],
    private: Collection[Path],
    tools: HostTools,
    names: Mapping[str, str],
) -> list[Argument]:
    """Lay out temporary folders of these `sizes`, the system and `tools`, the read-only `files`, and then `mounts`.

    `names` maps host names to their addresses in the sandbox.
    """
    places = [*map(Path, _SYSTEM), *_optional_places()]
    links = [place for place in places if place.is_symlink()]
    system = [place for place in places if place.exists() and place not in links]

    words: list[Argument] = [word for link in links for word in ("--symlink", str(link.readlink()), str(link))]
    words += ["--proc", "/proc", "--dev", "/dev"]
    for place, size in sizes.items():
        words += ["--perms", "0755", "--dir", str(PurePath(place).parent)]
        words += ["--perms", "0700" if place == HOME else "1777", "--size", str(size), "--tmpfs", place]
    installed = _beyond(places, tools.places)
    for link in _beyond([*places, *installed], tools.links):
        words += [*_parents(str(link)), "--symlink", os.path.relpath(tools.links[link], link.parent), str(link)]
    shown = [Mount(str(place), place) for place in (*system, *installed)]
    shown += _masks({*private, *tools.private, *_UNUSABLE, *_homes(), *_sockets()}, [*system, *installed])
    if Path("/proc/keys").exists():  # It would name the user's keys.
        shown.append(Mount("/proc/keys", _NOTHING))
    words += _mounted(shown)
    for target, data in (_accounts(user, names) | ({} if _PROFILE in private else _profile())).items():
        if Path(target).is_file() and not Path(target).is_symlink():
            words += ["--perms", "0644", "--ro-bind-data", data, target]
    for target, data in files.items():
        words += [*_parents(target), "--perms", "0644", "--ro-bind-data", data, target]
    shared = list(_without_inner_mounts(mounts))
    words += _mounted(shared)
    for target in (*_empty_folders([*shown, *shared]), "/dev", "/"):
        words += ["--remount-ro", target]
    return words


def private_in_system(user: User, warnings: list[str]) -> set[Path]:
    """Return what must be hidden in the system's folders. The kernel's own files there need no look."""
    places = [*(Path(name) for name in _SYSTEM if not name.startswith("/sys/")), _OPTIONAL]
    roots = [place for place in places if place.is_dir() and (place == _OPTIONAL or not place.is_symlink())]
    return {*private_files([root.resolve() for root in roots], user, warnings), *secret_places()}


def _optional_places() -> list[Path]:
    """Return the entries of /opt, which are shown one by one so that there is room there for a mount."""
    with suppress(OSError):
        if _OPTIONAL.stat().st_mode & 0o005 == 0o005:
            return _entries(_OPTIONAL)
    return []


def _mounted(mounts: Iterable[Mount]) -> Iterator[str]:
    for mount in mounts:
        yield from _parents(mount.target)
        if mount.source is None:
            yield from ("--tmpfs", mount.target)
        else:
            kind = "--dev-bind" if mount.source == _NOTHING else "--bind" if mount.writable else "--ro-bind"
            yield from (kind, str(mount.source), mount.target)


def _parents(target: str) -> list[str]:
    """Make the folders that lead to a mount. Left to itself, bubblewrap makes ones that only their owner may enter."""
    return ["--dir", str(PurePath(target).parent)]


def _empty_folders(mounts: Sequence[Mount]) -> Iterator[str]:
    """Yield the empty folders that no later mount covers. They are sealed last, since mounts may be made in them."""
    for index, mount in enumerate(mounts):
        if mount.source is None and not any(_is_within(mount.target, later.target) for later in mounts[index + 1 :]):
            yield mount.target


def _without_inner_mounts(mounts: Sequence[Mount]) -> Iterator[Mount]:
    """Cover what is mounted inside each folder. bubblewrap brings that along, but only the folder was shared."""
    places = {mounted.place for mounted in mount_table()}
    for mount in mounts:
        yield mount
        if source := mount.source:
            inner = [place for place in places if place != source and place.is_relative_to(source)]
            for place in _outermost(inner):
                yield _mask(f"{mount.target}/{place.relative_to(source)}", place)


def _masks(paths: Iterable[Path], system: Sequence[Path]) -> list[Mount]:
    """Cover each of these paths that lies inside the system's folders."""
    resolved = {Path(os.path.realpath(path)) for path in paths}
    sources = {place.resolve(): place for place in system}  # /opt may be a link, as to /var/opt.
    covered = {
        str(sources[source] / path.relative_to(source)): path
        for path in resolved
        for source in sources.keys() & {path, *path.parents}
        if os.path.lexists(path)
    }
    return [_mask(str(target), covered[str(target)]) for target in _outermost(list(map(Path, covered)))]


def _mask(target: str, covered: Path) -> Mount:
    return Mount(target, None if os.path.isdir(covered) else _NOTHING)  # noqa: PTH112 - `Path.is_dir` may raise.


def _outermost(paths: Collection[Path]) -> list[Path]:
    every = set(paths)
    return sorted(path for path in every if every.isdisjoint(path.parents))


def _beyond(places: Collection[Path], paths: Collection[Path]) -> list[Path]:
    """Return the outermost of the paths, less those that the sandbox has with one of these places."""
    return [path for path in _outermost(paths) if {path, *path.parents}.isdisjoint(places)]


def _homes() -> set[Path]:
    """Return this user's home, which on some machines is in /usr or /opt. Services have homes such as /usr/sbin."""
    homes = {Path(os.environ.get("HOME") or "/")}
    with suppress(KeyError):
        homes.add(Path(pwd.getpwuid(os.geteuid()).pw_dir))
    return {home for home in homes if home.resolve() not in map(Path, (*_SYSTEM, "/usr/bin", "/usr/sbin"))}


def _sockets() -> Iterator[Path]:
    """Yield the Unix sockets that the kernel lists, since walking the whole system would take seconds."""
    rows = (line.split(None, 7) for line in Path("/proc/net/unix").read_bytes().splitlines())
    for name in {row[7] for row in rows if len(row) == 8 and row[7].startswith(b"/")}:
        with suppress(OSError):
            if stat.S_ISSOCK((path := Path(os.fsdecode(name))).stat().st_mode):
                yield path


def _accounts(user: User, names: Mapping[str, str]) -> dict[str, bytes]:
    """Return the files that name the sandbox's user and host. ssh does not run for a user who has no name."""
    hosts = "".join(f"{address} {name}\n" for name, address in names.items())
    files = {
        "/etc/passwd": f"root:x:0:0::/root:/bin/sh\nsandbox:x:{user}::{HOME}:/bin/sh\n",
        "/etc/group": f"root:x:0:\nsandbox:x:{user.gid}:\n",
        "/etc/hosts": f"127.0.0.1 localhost {HOSTNAME}\n::1 localhost\n{hosts}",
    }
    return {name: text.encode() for name, text in files.items()}


def _profile() -> dict[str, bytes]:
    """Return the script that login shells run, made to keep their PATH. Debian's sets a new one."""
    with suppress(OSError):
        script = b"kept_path=$PATH\n%s\nPATH=$kept_path:$PATH\nunset kept_path\n" % _PROFILE.read_bytes()
        return {str(_PROFILE): script}
    return {}


def require_free_targets(folders: Sequence[SharedFolder]) -> None:
    """Raise unless each folder can be mounted where it is wanted.

    The first process runs from the system's folders and ours, as root if root starts it, so nothing may replace those.
    """
    for target in (share.target for share in folders):
        taken = [*_SYSTEM, OURS, "/proc", "/dev"]
        if not os.path.isdir(target):  # noqa: PTH112 - `Path.is_dir` may raise.
            taken += map(str, _entries(_OPTIONAL))
        if clash := next((place for place in taken if _is_within(target, place) or _is_within(place, target)), None):
            raise SetupError(
                f"Nothing can be mounted at {target}, because the process back end needs {clash} as it is. "
                "Choose another place, such as /tools."
            )


def _is_within(path: str, folder: str | Path) -> bool:
    return PurePath(path).is_relative_to(folder)


def _entries(folder: Path) -> list[Path]:
    with suppress(OSError):
        return sorted(folder.iterdir())
    return []
