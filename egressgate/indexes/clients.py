"""Asking the user's own package managers which index they use. No registry's address is written in this program.

A project's settings may be a stranger's, and its programs may be a sandbox's. So a client runs in an empty folder,
with no variable and no entry of PATH that leads into a project. It is asked in a way that sends nothing. What it prints
may hold a login, so no error quotes that.
"""

import os
import re
import shutil
import subprocess
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from msgspec import Struct, field

from egressgate.netpolicy.sandbox.private import home, private_folder
from egressgate.proxy.common.errors import SetupError
from egressgate.proxy.common.governing import trace
from egressgate.proxy.common.trust import recorded_projects, users_state_folder
from egressgate.proxy.policy.destination import Destination, Malformed, parse_url
from egressgate.proxy.policy.ecosystems import Ecosystem

LOCK_FILES = {
    Ecosystem.PYPI: ("uv.lock", "poetry.lock", "pylock.toml", "Pipfile.lock", "pdm.lock", "requirements.txt"),
    Ecosystem.NPM: ("package-lock.json", "npm-shrinkwrap.json", "pnpm-lock.yaml", "yarn.lock"),
    Ecosystem.CARGO: ("Cargo.lock",),
    Ecosystem.GO: ("go.sum",),
}
_TIMEOUT = 15
_LOGIN = re.compile(r"(?<=://)[^/]*@")
_PLAIN_PATH = re.compile(r"[A-Za-z0-9/._~@:+=%-]*")
_CRATE = '[package]\nname = "a"\nversion = "0.0.0"\n[lib]\npath = "a.rs"\n[dependencies]\nb = "1"\n[workspace]\n'


class ConfiguredIndex(Struct, frozen=True):
    url: str
    """It has no login, and only characters that are plain text in a policy and in a shell."""
    had_login: bool = False

    @property
    def destination(self) -> Destination:
        return parse_url(self.url).destination


class ClientAnswer(NamedTuple):
    client: str
    main: ConfiguredIndex
    others: Sequence[ConfiguredIndex]
    """The indexes that it uses as well."""


class _Client(Struct, frozen=True):
    program: str
    arguments: Sequence[str]
    pattern: str
    """What finds the answers in its output."""
    variables: Mapping[str, str] = field(default_factory=dict)
    fails: bool = False
    """Whether the answer is in its error."""


# pip's help shows the index that is in effect. `pip config` would not show the built-in one.
_PIP_HELP = (("install", "--help"), r"--index-url <url> .*?\(default:? (\S+)\)", {"COLUMNS": "5000"})
_CLIENTS = {
    Ecosystem.PYPI: (
        _Client("pip", *_PIP_HELP),
        _Client("pip3", *_PIP_HELP),
        _Client("uv", ("pip", "compile", "--offline", "--no-header", "--emit-index-url", "-"), r"index-url (\S+)"),
    ),
    Ecosystem.NPM: (_Client("npm", ("config", "get", "registry", "--no-update-notifier"), r"\S+"),),
    Ecosystem.CARGO: (
        # `cargo config` is unstable, and lacks the built-in index. With a proxy of no known kind, cargo opens no
        # connection, and names the file that it wanted.
        _Client(
            "cargo",
            ("generate-lockfile", "--manifest-path", "{folder}/Cargo.toml"),
            r"(https?://\S+/)config\.json",
            {"CARGO_HTTP_PROXY": "none://none", "no_proxy": "", "NO_PROXY": "", "CARGO_NET_RETRY": "0"}
            | {"CARGO_NET_GIT_FETCH_WITH_CLI": "true", "GIT_ALLOW_PROTOCOL": "none", "RUSTUP_AUTO_INSTALL": "0"},
            fails=True,
        ),
    ),
    Ecosystem.GO: (_Client("go", ("env", "GOPROXY"), r"https?://[^,|\s]+", {"GOTOOLCHAIN": "local"}),),
}
_CHECKSUMS = _Client("go", ("env", "GOSUMDB"), r"\S+", {"GOTOOLCHAIN": "local"})
_SETTINGS_VARIABLES = ("PIP_", "UV_", "NPM_CONFIG_", "CARGO_", "GOPROXY", "GOENV")


def parse_index(text: str) -> ConfiguredIndex:
    """Read an index's URL, and drop any login. Raise `ValueError`, which does not quote the URL."""
    text, logins = _LOGIN.subn("", text.strip().removeprefix("sparse+"), count=1)
    try:
        url = parse_url(text)
    except Malformed:
        raise ValueError("it is not an https:// or http:// URL with a plain host") from None
    if not _PLAIN_PATH.fullmatch(url.path):
        raise ValueError("it has a query, or a character that needs a percent-escape")
    return ConfiguredIndex(f"{url.scheme}://{url.authority}{url.path}", bool(logins))


def lock_file_of(ecosystem: Ecosystem, project: Path) -> str | None:
    return next((name for name in LOCK_FILES[ecosystem] if os.path.lexists(project / name)), None)


class Clients:
    """The user's package managers. `writable` are folders, beside the projects, that a sandbox could write."""

    def __init__(self, project: Path, writable: Iterable[str] = ()) -> None:
        self._prefers_uv = os.path.lexists(project / "uv.lock")
        folders = [project, Path(), users_state_folder(), *map(Path, writable)]
        folders += (each.folder for each in recorded_projects())
        # No sandbox is given the home folder, or one above it.
        self._untrusted = {os.path.realpath(folder) for folder in folders} - set(_steps(str(home())))
        self._variables = {name: value for name, value in os.environ.items() if self._is_own(value)}
        self._variables["PATH"] = ":".join(filter(self._is_own, filter(os.path.isabs, os.get_exec_path())))

    def index(self, ecosystem: Ecosystem, *, as_in_a_sandbox: bool = False) -> ClientAnswer:
        """Return the answer of the first client that has one, or raise `SetupError`.

        `as_in_a_sandbox` leaves out the user's settings, since a sandbox lacks them.
        """
        problem = f"There is no {' or '.join(each.program for each in _CLIENTS[ecosystem])} to ask for the index."
        for client in self._installed(ecosystem):
            try:
                index, *others = map(parse_index, self._ask(client, as_in_a_sandbox))
                return ClientAnswer(client.program, index, others)
            except ValueError:
                problem = f"{client.program} did not name an index that a rule can cover."
        raise SetupError(f"{problem} Give the index with --index URL, and leave any login out.")

    def _installed(self, ecosystem: Ecosystem) -> list[_Client]:
        clients = sorted(_CLIENTS[ecosystem], key=lambda each: (each.program == "uv") != self._prefers_uv)
        return [client for client in clients if self._find(client)]

    def checksum_database(self) -> list[str]:
        """Return the words of Go's GOSUMDB, which are a name or `off`, and perhaps a URL. There are none without Go."""
        return self._ask(_CHECKSUMS, as_in_a_sandbox=False) if self._find(_CHECKSUMS) else []

    def _find(self, client: _Client) -> str | None:
        program = shutil.which(client.program, path=self._variables["PATH"])
        return program if program and self._is_own(program) else None

    def _is_own(self, value: str) -> bool:
        """Return whether none of the paths in a text leads through a folder that a sandbox could write."""
        is_named = any(f"{folder}/" in f"{value}/" for folder in self._untrusted if " " in folder)
        paths = re.findall(r"/[^:\s\"']*", re.sub(r"https?://\S+", "", value))
        return not is_named and all(self._untrusted.isdisjoint(_steps(path)) for path in paths)

    def _ask(self, client: _Client, as_in_a_sandbox: bool) -> list[str]:
        with private_folder(".egressgate-ask-") as folder:
            variables = self._variables
            if as_in_a_sandbox:
                (nothing := folder / "nothing").touch()
                variables = {k: v for k, v in variables.items() if not k.upper().startswith(_SETTINGS_VARIABLES)}
                variables |= dict.fromkeys(("XDG_CONFIG_HOME", "CARGO_HOME"), str(folder))
                variables |= dict.fromkeys(("PIP_CONFIG_FILE", "NPM_CONFIG_USERCONFIG"), str(nothing))
            if client.program == "cargo":
                (folder / "Cargo.toml").write_text(_CRATE)
            try:
                done = subprocess.run(
                    [str(self._find(client)), *(word.format(folder=folder) for word in client.arguments)],
                    cwd="/" if as_in_a_sandbox else folder,  # Clients also read settings in the folders above.
                    env={**variables, **client.variables},
                    stdin=subprocess.DEVNULL,
                    capture_output=True,
                    timeout=_TIMEOUT,
                    check=False,
                )
            except (OSError, subprocess.TimeoutExpired):
                return []
        return re.findall(client.pattern, (done.stderr if client.fails else done.stdout).decode(errors="replace"))


def _steps(path: str) -> list[str]:
    return [step.path for step in trace(Path(path)).steps]
