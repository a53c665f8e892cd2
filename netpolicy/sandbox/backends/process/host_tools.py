"""Showing a sandbox the user's own toolchains and programs, read-only and at the paths that the host has them at.

Only the parts of a toolchain that hold programs are named, so its caches and logins stay behind. Nothing is searched,
since a toolchain has too many files for a quick start. A path that leads through a shared folder is never followed,
because a project's files must not choose what is mounted.
"""

import os
import sys
import sysconfig
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath

from msgspec import Struct, field

from egressgate.netpolicy.sandbox.backends.base import HOME, Plan, is_free
from egressgate.netpolicy.sandbox.backends.process.private_files import is_secret_file
from egressgate.netpolicy.sandbox.private import home
from egressgate.netpolicy.sandbox.workspace.mounts import Mount, unsafe_location, users_homes
from egressgate.proxy.common.errors import escaped_error
from egressgate.proxy.common.governing import trace
from egressgate.proxy.common.trust import users_state_folder

OURS = "/run/egressgate"
_PREFIX = f"{OURS}/python"
_CODE = f"{OURS}/code"
_FLAGS = ("-I", "-S", "-X", "utf8")
_INIT = f"import sys; sys.path.append({_CODE!r}); from backends.process.inside import init; init.main()"

_OWN_PROGRAMS = (f"{HOME}/.local/bin", f"{HOME}/.cargo/bin", f"{HOME}/go/bin")
"""Where pip, uv, cargo and Go put what the sandbox installs."""
_TERMINFO = f"{OURS}/terminfo"
_NPM_SETTINGS = (".npmrc", "etc/npmrc", "lib/node_modules/npm/npmrc", "node_modules/npm/npmrc", "npm/npmrc")
_SETTINGS = ("pip.conf", "uv-receipt.toml", "go.env", *_NPM_SETTINGS)
"""The files inside an installed version that may hold a registry's password."""


class Interpreter(Struct, frozen=True):
    argv: list[str]
    mounts: list[Mount]

    @property
    def init(self) -> list[str]:
        return [*self.argv, "-c", _INIT]


def interpreter() -> Interpreter:
    """Return the Python that runs this, less its virtual environment and its packages."""
    program, prefix = Path(sys._base_executable).resolve(), Path(sys.base_prefix).resolve()  # type: ignore[attr-defined]
    code = Mount(f"{_CODE}/backends", Path(__file__).resolve().parents[1])
    if prefix in (Path("/usr"), Path("/usr/local")) and program.is_relative_to(prefix):
        return Interpreter([str(program), *_FLAGS], [code])
    # A Python finds its modules beside its program, but may look for its shared library where it was installed.
    argv = ["/usr/bin/env", f"LD_LIBRARY_PATH={_PREFIX}/lib", f"{_PREFIX}/bin/python", *_FLAGS]
    return Interpreter(argv, [code, Mount(f"{_PREFIX}/bin/python", program), *_libraries(prefix)])


def _libraries(prefix: Path) -> Iterator[Mount]:
    """Yield no more of the prefix than Python needs, since it may be as much as ~/.local."""
    for name in sorted({"lib", sys.platlibdir}):
        if (prefix / name).is_dir():
            yield Mount(f"{_PREFIX}/{name}", prefix / name)
            if (prefix / (packages := f"{name}/python{sysconfig.get_python_version()}/site-packages")).is_dir():
                yield Mount(f"{_PREFIX}/{packages}", None)


class _Toolchain(Struct, frozen=True):
    variable: str
    """The variable that moves its folder."""
    usual: Path
    parts: Sequence[str] = ("",)
    """What the sandbox gets of the folder."""
    installs: Sequence[str] = ()
    """Patterns for the installed versions in the folder."""
    is_pointed_to: bool = True
    """Whether the sandbox gets the variable. If not, the tool keeps its caches in the sandbox's home."""

    @property
    def folder(self) -> Path:
        return _named_by(self.variable, self.usual)


class HostTools(Struct):
    places: list[Path] = field(default_factory=list)
    """The files and folders to mount. There is no link in their paths."""
    links: dict[Path, Path] = field(default_factory=dict)
    """The links on the way to them, each with the place that it ends at."""
    private: set[Path] = field(default_factory=set)
    files: dict[str, bytes] = field(default_factory=dict)
    variables: dict[str, str] = field(default_factory=dict)
    path: list[str] = field(default_factory=list)
    """The folders that come first in PATH."""


def host_tools(plan: Plan) -> HostTools:
    """Return what the plan's `host_tools` and `programs` ask for."""
    if not (plan.host_tools or plan.programs):
        return HostTools()
    finder = _Finder(plan)
    for program in plan.programs:
        if not os.path.exists(program):  # noqa: PTH110 - `Path.exists` may raise.
            raise escaped_error(f"The sandbox cannot be given the program {program}: there is no such file or folder.")
        finder.show(program)
        finder.hide_settings(program)
    if plan.host_tools:
        finder.show_toolchains()
    return finder.tools


class _Finder:
    def __init__(self, plan: Plan) -> None:
        self.tools = HostTools(private={users_state_folder()})
        self._homes = {each.resolve() for each in users_homes()}
        self._untrusted = {str(users_state_folder().resolve()), *(str(share.folder) for share in plan.folders)}
        self._taken = [HOME, *(share.target for share in plan.folders)]

    def show_toolchains(self) -> None:
        tools = self.tools
        search_path = list(dict.fromkeys(filter(os.path.isabs, os.get_exec_path())))
        tools.path = [*_OWN_PROGRAMS, *search_path]
        for toolchain in _toolchains():
            folder = toolchain.folder
            shown = [part for part in toolchain.parts if self.show(folder / part)]
            if shown and toolchain.is_pointed_to:
                tools.variables[toolchain.variable] = str(folder)
            for install in (install for pattern in toolchain.installs for install in folder.glob(pattern)):
                self.show(install)  # It may be a link to a version that is elsewhere.
                self.hide_settings(install)
        for program in (Path(folder, name) for folder in search_path for name in ("uv", "uvx", "go")):
            if self.show(program) and program.name == "go":
                root = program.resolve().parent.parent
                if (root / "pkg/tool").is_dir() and (root / "VERSION").is_file() and self.show(root):
                    self.hide_settings(root)
        # uv links its Pythons and its tools from here. The folder's other programs are no toolchain's.
        for link in _named_by("XDG_BIN_HOME", home() / ".local/bin").glob("*"):
            if link.is_symlink() and self._is_shown(Path(os.path.realpath(link))):
                self.show(link)
        if entry := next(filter(self._steps, _terminal_entries()), None):
            tools.files[f"{_TERMINFO}/{entry.name[0]}/{entry.name}"] = entry.read_bytes()
            tools.variables["TERMINFO"] = _TERMINFO

    def show(self, path: Path) -> bool:
        """Have a path mean in the sandbox what it does on the host. Return whether it does."""
        if not (steps := self._steps(path)):
            return False
        place = Path(steps[-1])
        if any(each.is_relative_to(place) for each in self._homes):
            raise unsafe_location(path, "a home folder")
        if not self._is_shown(place) and self._has_room(place):
            self.tools.places.append(place)
        # The sandbox has a /home of its own. If the host's is a link, the user's folder in it becomes one.
        for link in (*filter(os.path.islink, steps), str(home())):
            end = os.path.realpath(link)
            if end != link and self._has_room(Path(link)):
                self.tools.links[Path(link)] = Path(end)
        return True

    def hide_settings(self, install: Path) -> None:
        for file in (f"{install}/{name}" for name in _SETTINGS):
            if os.access(file, os.R_OK) and os.path.isfile(file) and is_secret_file(Path(file)):  # noqa: PTH113
                self.tools.private.add(Path(file))

    def _steps(self, path: Path) -> list[str]:
        """Return the way to a path, or nothing if it is missing, or if a sandbox could have chosen where it leads."""
        steps = [step.path for step in trace(path).steps] if os.access(path, os.R_OK) else []
        return steps if self._untrusted.isdisjoint(steps) else []

    def _is_shown(self, place: Path) -> bool:
        return not {place, *place.parents}.isdisjoint(self.tools.places)

    def _has_room(self, place: Path) -> bool:
        return is_free(PurePosixPath(place)) and not any(map(place.is_relative_to, self._taken))


def _toolchains() -> list[_Toolchain]:
    top = home()
    uv = _named_by("XDG_DATA_HOME", top / ".local/share") / "uv"
    go = Path(os.environ.get("GOPATH", "").partition(":")[0] or top / "go")
    pyenv = ("bin", "libexec", "shims", "versions", "version", "plugins", "pyenv.d", "completions")
    toolchains = [
        _Toolchain("PYENV_ROOT", top / ".pyenv", pyenv, ["versions/*"]),
        _Toolchain("UV_PYTHON_INSTALL_DIR", uv / "python", installs=["*-*"]),
        _Toolchain("UV_TOOL_DIR", uv / "tools", installs=["*/"], is_pointed_to=False),
        _Toolchain("NVM_DIR", top / ".nvm", ("nvm.sh", "nvm-exec", "versions", "alias"), ["versions/*/*"]),
        _Toolchain("RUSTUP_HOME", top / ".rustup", ("toolchains", "update-hashes", "settings.toml"), ["toolchains/*"]),
        _Toolchain("CARGO_HOME", top / ".cargo", ["bin"], is_pointed_to=False),
        _Toolchain("GOBIN", go / "bin", is_pointed_to=False),
    ]
    # Some people have Go install among their own scripts, which may hold anything.
    return [each for each in toolchains if each.folder not in (top / "bin", top / ".local/bin")]


def _terminal_entries() -> Iterator[Path]:
    """Yield the files outside the system's own that describe the user's terminal, in the order that ncurses tries."""
    name = os.environ.get("TERM", "")
    folders = [os.environ.get("TERMINFO", ""), f"{home()}/.terminfo", *os.environ.get("TERMINFO_DIRS", "").split(":")]
    if name and "/" not in name and not name.startswith("."):
        entries = (Path(folder, name[0], name) for folder in folders if folder.startswith("/"))
        yield from filter(os.path.isfile, entries)


def _named_by(variable: str, usual: Path) -> Path:
    chosen = Path(os.environ.get(variable, ""))
    return chosen if chosen.is_absolute() else usual
