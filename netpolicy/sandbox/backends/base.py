"""The interface of a back end: a module whose `start` turns a `Plan` into a `Box`."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from importlib import import_module
from pathlib import Path, PurePosixPath
from typing import Protocol, cast

from msgspec import Struct, field

from egressgate.netpolicy.clients.kit import Kit
from egressgate.netpolicy.docker.deployment import Deployment
from egressgate.netpolicy.docker.users import User
from egressgate.netpolicy.sandbox.backends.commands import Command, Process, Spawner
from egressgate.netpolicy.sandbox.homes import Home
from egressgate.netpolicy.sandbox.identity import Applicant, Identity
from egressgate.netpolicy.sandbox.kept_taints import Custody
from egressgate.netpolicy.sandbox.workspace.mounts import Guest, Mount, SharedFolder
from egressgate.netpolicy.sandbox.workspace.tree import Tree
from egressgate.proxy.common.errors import SetupError

BACKENDS = ("docker", "process")
DEFAULT_IMAGE = "python:3.13-slim"
HOME = "/home/sandbox"
SCRATCH = "/var/tmp"
"""The sandbox's TMPDIR. Unlike /tmp it may hold programs, which compilers and installers put there."""
BASE_VARIABLES = {
    "HOME": HOME,
    "USER": "sandbox",
    "LOGNAME": "sandbox",
    "TMPDIR": SCRATCH,
    # The search for leaks needs ptrace, so it would fail every program that is built with -fsanitize=address.
    "LSAN_OPTIONS": "detect_leaks=0",
}
_SEALED = ("/proc", "/sys", "/dev", "/run", "/var/run", "/etc", "/bin", "/sbin", "/usr/bin", "/usr/sbin")
"""No folder may be mounted at, above or below these."""
_NEEDED = (HOME, SCRATCH, "/tmp", "/lib", "/lib64", "/usr/lib")
"""No folder may be mounted at or above these."""
_SHARES = {HOME: 6, SCRATCH: 5, "/tmp": 4, "/dev/shm": 1}
_SHARE_OF_ANOTHER = 1
_MIN_ROOM = 40 * 2**20


class ResourceLimits(Struct, frozen=True):
    cpus: float = 2
    memory: int = 2 * 2**30
    """The limit in bytes. It includes the home and the temporary folders, which are in memory."""
    pids: int = 512
    seconds: float = 1800

    def folder_sizes(self, *others: str, has_lasting_home: bool = False) -> dict[str, int]:
        """Share the memory among the folders that are in it, so that `rm` can still run when all of them are full."""
        shares = dict.fromkeys(others, _SHARE_OF_ANOTHER) | _SHARES
        if has_lasting_home:
            del shares[HOME]
        room = min(max(self.memory // 8, _MIN_ROOM), self.memory * 3 // 4)
        unit = max((self.memory - room) // sum(shares.values()), 1)  # A size of 0 would mean no limit.
        return {place: unit * share for place, share in shares.items()}


class Plan(Struct, frozen=True, kw_only=True):
    """A sandbox's settings, once they have been checked."""

    name: str
    """A name that no other sandbox has."""
    agent: str
    principal: str
    user: User
    deployment: Deployment
    networked: bool
    folders: Sequence[SharedFolder]
    limits: ResourceLimits
    asked: frozenset[str]
    """Which of `cpus`, `memory` and `pids` the user gave. If one of those cannot be enforced, nothing starts."""
    image: str | None
    """The image, if the user named one."""
    runtime: str | None
    custody: Custody = field(default_factory=Custody)
    only_hosts: Sequence[str] = ()
    home: Home | None = None
    """The lasting home, which is ready for `user`. With none, the home is in memory."""
    host_tools: bool = False
    programs: Sequence[Path] = ()
    given_name: str | None = None
    progress: Callable[[str], None] = lambda _: None
    """This is told how a long start is getting on."""
    despite_drift: bool = False
    """Whether it starts on a network that is not fenced, as `verify` needs in order to say what is open."""

    @property
    def id(self) -> str:
        return self.name.removeprefix("egressgate-")

    @property
    def applicant(self) -> Applicant:
        return Applicant(self.agent, self.principal, self.name, self.limits.seconds, self.only_hosts, self.custody)

    @property
    def home_mounts(self) -> list[Mount]:
        return [Mount(HOME, self.home.folder, writable=True)] if self.home else []

    def with_locked_index(self, kit: Kit) -> Kit:
        """Spell the kit's index as a folder's `uv.lock` does. To uv, a last slash makes it another index."""
        if index := kit.needs.indexes.get("pypi"):
            for share in self.folders:
                with Tree(share.folder) as tree:
                    if f'registry = "{index}"'.encode() in tree.read("uv.lock"):
                        return replace(kit, uv_index=index)
        return kit

    def guest(self, *readable: str) -> Guest:
        """Describe the sandbox to the folders that it is given. It can read these places, beside the programs."""
        return Guest(
            id=self.id, name=self.given_name or self.id, user=self.user, readable=readable, progress=self.progress
        )


class Main(Struct, frozen=True):
    """The command of a sandbox that lasts for one command only."""

    command: Command
    starting: Callable[[list[str]], object]
    """The back end calls this with its warnings once the sandbox is ready, just before it starts the command."""


class Box(Spawner, Protocol):
    """A sandbox that has started. Its owner keeps the time limit."""

    @property
    def identity(self) -> Identity | None:
        """Who it is to the proxy, unless it has no network."""

    @property
    def main(self) -> Process | None:
        """The command that was given to `start`, if one was."""

    @property
    def python(self) -> Sequence[str] | None:
        """The words that start a Python in the sandbox, if the back end puts one there."""


class Backend(Protocol):
    def start(self, plan: Plan, main: Main | None = None) -> AbstractContextManager[Box]:
        """Start a sandbox, which is removed with its token when the block ends or its owner dies.

        The sandbox is dead before its copies' last changes are taken.
        A back end may be able to start a sandbox faster if it is given `main`.
        Every command has `BASE_VARIABLES`, a PATH that starts in the home, and the kit's and the sharing's variables.
        """


def is_free(target: PurePosixPath) -> bool:
    """Return whether a sandbox can do without its own files at this place."""
    covers = any(PurePosixPath(place).is_relative_to(target) for place in (*_SEALED, *_NEEDED))
    return not (covers or any(target.is_relative_to(place) for place in _SEALED))


def backend(name: str) -> Backend:
    """Import a back end. Each is imported only when it is used, since Docker's client library is slow to load."""
    if name not in BACKENDS:
        raise SetupError(f"There is no back end {name!r}. Choose {' or '.join(BACKENDS)}.")
    return cast(Backend, import_module(f"{__package__}.{name}.box"))
