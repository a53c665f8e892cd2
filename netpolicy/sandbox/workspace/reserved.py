"""The places on the host that are kept from sandboxes wherever they are: logins, agents' settings, and egressgate.

Each is followed as the kernel would open it, so a parent, a child, a link on the way and a second name all count.
"""

import os
import shlex
import shutil
import site
import sys
import sysconfig
from collections.abc import Iterable, Iterator, Mapping, Set
from contextlib import suppress
from enum import Enum
from functools import cached_property
from itertools import dropwhile
from pathlib import Path

from egressgate.netpolicy.package_data import PACKAGE, data_path
from egressgate.netpolicy.sandbox.workspace.mounts import users_homes
from egressgate.proxy.common.errors import SetupError, escaped_error
from egressgate.proxy.common.governing import Inode, inode_of, trace

_CREDENTIALS = ".ssh .aws .azure .gnupg .kube .netrc .git-credentials .config/gcloud .config/gh"
_AGENTS = """
    .claude .claude.json .config/claude .codex .gemini .copilot .config/github-copilot .aider .aider.conf.yml .agents
    .config/opencode .local/share/opencode .cursor .config/cursor .continue .codeium .kiro .qwen .cline .factory
    .config/goose .config/amp .local/share/amp .config/crush .config/mini-swe-agent .openhands .deepagents
"""
_AGENTS_VARIABLES = {
    "CLAUDE_CONFIG_DIR": "",
    "CODEX_HOME": "",
    "COPILOT_HOME": "",
    "GEMINI_CLI_HOME": ".gemini",
    "GEMINI_CLI_SYSTEM_SETTINGS_PATH": "",
    "OPENCODE_CONFIG": "",
    "OPENCODE_CONFIG_DIR": "",
}
"""The variables that move an agent's files, each with what the agent adds to its value."""
_OUR_CONFIG, _OUR_STATE = ".config/egressgate", ".local/state/egressgate"
_XDG = {".config": "XDG_CONFIG_HOME", ".local/share": "XDG_DATA_HOME", ".local/state": "XDG_STATE_HOME"}
_ONLY_WHAT_IT_NEEDS = "give it a folder with only what it needs"


class PlaceKind(Enum):
    """What a place is, in the words of a refusal, with the fix."""

    CREDENTIALS = "have credentials", _ONLY_WHAT_IT_NEEDS
    AGENT = "have a coding agent's credentials or settings", _ONLY_WHAT_IT_NEEDS
    HOMES = "have what other sandboxes keep in their homes", "name a home with --home"
    AGENTS_CODE = "change what a coding agent runs on the host", "mount it read-only"
    OUR_SETTINGS = "change egressgate's settings or its record of trusted projects", "mount it read-only"
    PROGRAM = "change egressgate's own program", "install egressgate outside it, as `pipx install` does, and run that"
    IMPORTED = "add to egressgate's own program", "take it off PYTHONPATH, or give egressgate an environment of its own"

    @property
    def is_secret(self) -> bool:
        return self in (PlaceKind.CREDENTIALS, PlaceKind.AGENT, PlaceKind.HOMES)


class ReservedPlace:
    def __init__(self, kind: PlaceKind, path: str | Path, *, whole: bool = True) -> None:
        """The place need not exist. Unless it is reserved `whole`, a folder inside it may be shared."""
        self.kind, self.whole = kind, whole
        self.path = Path(os.path.abspath(path))  # noqa: PTH100 - This drops "..", and keeps the links.

    @cached_property
    def real_path(self) -> Path:
        return Path(os.path.realpath(self.path))

    def contains(self, folder: Path, around: Set[Inode]) -> bool:
        """`around` has the inodes of the folder and of those above it, since a folder may have several names."""
        return self.whole and (folder.is_relative_to(self.real_path) or _inode(self.path) in around)

    def ways_in(self, folder: Path) -> list[Path]:
        """Return the paths in the folder that decide what this place is: the place itself, and links on the way."""
        inode, steps = _inode(folder), trace(self.path).steps
        names = {Path(step.path) for step in steps if step.inode == inode}
        if not names:
            return []
        ways = [*(Path(step.path) for step in steps if os.path.islink(step.path)), self.real_path]  # noqa: PTH114
        return [folder / way.relative_to(name) for name in names for way in ways if way.is_relative_to(name)]


class ReservedPlaces:
    """The reserved places as they are now. Each check takes a resolved folder, and raises `SetupError` with the fix."""

    @cached_property
    def _places(self) -> list[ReservedPlace]:
        return [*_logins_and_settings(), *_program()]

    def require_outside(self, folder: Path, writable: bool) -> None:
        """Refuse a folder that is a reserved place, or lies in one. It need not exist yet."""
        around = {inode for part in (folder, *folder.parents) if (inode := _inode(part))}
        for place in self._places:
            if (writable or place.kind.is_secret) and place.contains(folder, around):
                raise _refusal(folder, place.kind, place.path)

    def require_none_within(self, folder: Path, writable: bool, hidden: Set[Path]) -> None:
        """Refuse a folder that holds a reserved place that is not hidden, or in which the sandbox could make one."""
        exposed = {
            way: place
            for place in reversed(self._places)
            if writable or (place.kind.is_secret and _inode(place.path))
            for way in place.ways_in(folder)
            if hidden.isdisjoint((way, *way.parents)) and (writable or not way.is_symlink())
        }
        if outermost := sorted(way for way in exposed if exposed.keys().isdisjoint(way.parents)):
            first = next(filter(os.path.lexists, outermost), outermost[0])
            where = first if os.path.lexists(first) else f"{first}, which it could make"
            can_hide = all(way != folder and _inode(way) and not way.is_symlink() for way in outermost)
            flags = " ".join(f"--hide {shlex.quote(str(way.relative_to(folder)))}" for way in outermost)
            raise _refusal(folder, exposed[first].kind, where, flags if can_hide else "")

    def require_no_second_name(self, folder: Path, linked: Mapping[Inode, str]) -> None:
        """Refuse a `:direct` folder in which one of the `linked` files, which have several names, is a reserved one.

        uv and conda link every environment to one cache, so a project's environment may share files with ours.
        """
        if not linked:
            return
        for place in self._places:
            if name := linked.get(_inode(place.path) or (0, 0)):
                raise _refusal(folder, place.kind, name)
        numbers = {number for _, number in linked}
        trees = {place.real_path for place in self._places if place.kind is PlaceKind.PROGRAM and place.whole}
        for entry in _files_in(tree for tree in trees if trees.isdisjoint(tree.parents)):
            if entry.inode() in numbers and (name := linked.get(_inode(Path(entry.path)) or (0, 0))):
                raise escaped_error(
                    f"Mounting {folder} would let the sandbox change egressgate's own program, because {name} is a "
                    f"hard link to {entry.path}. Install egressgate again with pip, or with uv's --link-mode=copy."
                )


def secret_places() -> Iterator[Path]:
    return (place.path for place in _logins_and_settings() if place.kind.is_secret)


def secret_inodes() -> set[Inode]:
    """Return the inodes of the logins, by which a second name of one is known."""
    return {inode for place in secret_places() if (inode := _inode(place))}


def _logins_and_settings() -> Iterator[ReservedPlace]:
    homes = users_homes()

    def in_homes(names: Iterable[str]) -> Iterator[Path]:
        for name in names:
            yield from (home / name for home in homes)
            base, _, rest = name.rpartition("/")
            if base in _XDG and (moved := os.environ.get(_XDG[base])):
                yield Path(moved, rest)

    moved = ((os.environ.get(name), rest) for name, rest in _AGENTS_VARIABLES.items())
    for folder in (*in_homes(_AGENTS.split()), *(Path(os.path.expanduser(to), rest) for to, rest in moved if to)):  # noqa: PTH111
        yield ReservedPlace(PlaceKind.AGENT, folder)
        # Those who keep their settings in a repository link to them one by one. Instructions are only text.
        for entry in (*_entries(folder), *_entries(folder / "hooks")):
            if not entry.name.endswith(".md") and (entry.is_symlink() or entry.is_file()):
                yield ReservedPlace(PlaceKind.AGENTS_CODE if os.path.isdir(entry) else PlaceKind.AGENT, entry.path)  # noqa: PTH112
    yield from (ReservedPlace(PlaceKind.CREDENTIALS, path) for path in in_homes(_CREDENTIALS.split()))
    yield from (ReservedPlace(PlaceKind.OUR_SETTINGS, path) for path in in_homes([_OUR_CONFIG, _OUR_STATE]))
    # This file alone may be a link into a repository of the user's settings.
    yield from (ReservedPlace(PlaceKind.OUR_SETTINGS, path / "config.yaml") for path in in_homes([_OUR_CONFIG]))
    yield from (ReservedPlace(PlaceKind.HOMES, path / "homes") for path in in_homes([_OUR_STATE]))


def _program() -> Iterator[ReservedPlace]:
    """Yield what the next command would run. The folder of a script that calls us is that script's own affair."""
    launchers = (shutil.which("egressgate"), sys.argv[0] if Path(sys.argv[0]).name == "egressgate" else None)
    packages = [*site.getsitepackages(), *([site.getusersitepackages()] if site.ENABLE_USER_SITE else [])]
    library = sysconfig.get_path("stdlib")
    ours = (PACKAGE, PACKAGE / "proxy", PACKAGE / "netpolicy")
    yield from (
        ReservedPlace(PlaceKind.PROGRAM, path)
        for path in (sys.executable, *launchers, library, *packages, *ours)
        if path
    )
    around = (sys.prefix, sys.base_prefix, data_path("compose"), data_path("requirements"))
    yield from (ReservedPlace(PlaceKind.PROGRAM, path, whole=False) for path in around)
    if sys.prefix != sys.base_prefix:
        yield ReservedPlace(PlaceKind.PROGRAM, sysconfig.get_path("scripts"))
    given = os.environ.get("PYTHONPATH")
    imported = [*(given.split(os.pathsep) if given else ()), *dropwhile(library.__ne__, sys.path)]
    yield from (ReservedPlace(PlaceKind.IMPORTED, path, whole=False) for path in imported)


def _files_in(folders: Iterable[Path]) -> Iterator[os.DirEntry[str]]:
    pending: list[Path | str] = list(folders)
    while pending:
        for entry in _entries(pending.pop()):
            if entry.is_dir(follow_symlinks=False):
                pending.append(entry.path)
            else:
                yield entry


def _entries(folder: Path | str) -> list[os.DirEntry[str]]:
    with suppress(OSError):
        return list(os.scandir(folder))
    return []


def _inode(path: Path) -> Inode | None:
    with suppress(OSError):
        return inode_of(path.stat())
    return None


def _refusal(folder: Path, kind: PlaceKind, where: Path | str, flags: str = "") -> SetupError:
    harm, fix = kind.value
    advice = f"Add {flags}, or {fix}" if flags else fix[0].upper() + fix[1:]
    return escaped_error(f"Mounting {folder} would let the sandbox {harm} ({where}). {advice}.")
