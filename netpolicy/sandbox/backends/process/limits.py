"""Limits on CPU, memory and processes, by cgroups where this user may have them. No limit is dropped in silence."""

import errno
import os
import re
import secrets
import subprocess
import time
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import Path

from msgspec import Struct

from egressgate.netpolicy.sandbox.backends.base import ResourceLimits
from egressgate.netpolicy.sandbox.backends.process.inside import supervisor
from egressgate.netpolicy.sandbox.backends.process.inside.supervisor import Confinement
from egressgate.netpolicy.sandbox.private import if_orphaned
from egressgate.proxy.common.errors import SetupError
from egressgate.proxy.common.mount_table import mount_table
from egressgate.proxy.common.paths import find_program
from egressgate.proxy.common.text import escape_controls

CONTROLLERS = frozenset({"cpu", "memory", "pids"})
_OWNERS = "egressgate-owners"
"""A cgroup that holds processes can pass on no controller, so a unit's own processes move to this child."""
_START_UNIT = "org.freedesktop.systemd1 /org/freedesktop/systemd1 org.freedesktop.systemd1.Manager StartTransientUnit"
_SYSTEMD_TIMEOUT = 120

_CONTROLLERS = {"cpus": "cpu", "memory": "memory", "pids": "pids"}
_PERIOD = 100_000
_MAX_PIDS = 2**22
_COUNTS_TASKS_BY_NAMESPACE = (5, 14)
_REMOVAL_TIMEOUT = 10
FIX = "With systemd, run `loginctl enable-linger`, or run this in a service that has Delegate=yes."


class ParentCgroup(Struct, frozen=True):
    """A cgroup below which this user may make others."""

    folder: Path
    unified: bool


class NoScope(Exception):
    """systemd runs this machine, and gave no scope, for the reason given."""


def parents_for(pid: int, name: str) -> dict[str, ParentCgroup]:
    """Map each controller to where the process's children can get a cgroup. It may move to a scope of this name."""
    parents: dict[str, ParentCgroup] = {}
    for controllers, own, top in _cgroups_of(pid):
        parent = ParentCgroup(own, unified=not controllers)
        if parent.unified:
            parent = ParentCgroup(_unified_parent(pid, name, own, top), unified=True)
            controllers = _listed(parent.folder / "cgroup.subtree_control")
        if all(os.access(path, os.W_OK) for path in (parent.folder, parent.folder / "cgroup.procs")):
            parents |= dict.fromkeys(CONTROLLERS & controllers, parent)
    return parents


def memory_events_of(pid: int) -> Path | None:
    return next((own / "memory.events" for controllers, own, _ in _cgroups_of(pid) if not controllers), None)


def oom_kills_in(events: Path | None) -> int:
    """Return how many processes have been killed for lack of memory, as far as a cgroup's file of events tells."""
    with suppress(OSError):
        if events and (found := re.search(r"^oom_kill (\d+)", events.read_text(), re.M)):
            return int(found[1])
    return 0


def _unified_parent(pid: int, name: str, own: Path, top: Path) -> Path:
    above = [folder for folder in (own, *own.parents) if folder.is_relative_to(top)]
    unit = next((folder for folder in above if folder.suffix in (".service", ".scope")), None)
    if unit is None or not _listed(top / "cgroup.controllers"):  # There is no systemd, or it uses version 1.
        return next((folder for folder in above if _listed(folder / "cgroup.subtree_control")), own)
    if not _is_delegated(unit):
        unit = _start_scope(pid, f"{name}.scope")
    _pass_controllers_on(unit)
    return unit


def _is_delegated(unit: Path) -> bool:
    """Before version 251, systemd shows that only by giving the folder to the service's user."""
    if not os.access(unit, os.W_OK):
        return False
    return "user.delegate" in os.listxattr(unit) or unit.stat().st_uid != unit.parent.stat().st_uid


def _start_scope(pid: int, scope: str) -> Path:
    """Have systemd move the process to a new scope, which ends with the last process in it."""
    properties = f"3 PIDs au 1 {pid} Delegate b true CollectMode s inactive-or-failed"
    call = [*_START_UNIT.split(), "ssa(sv)a(sa(sv))", scope, "fail", *properties.split(), "0"]
    command = [find_program("busctl") or "/usr/bin/busctl", "--user" if os.geteuid() else "--system"]
    try:
        answer = subprocess.run(
            [*command, f"--timeout={_SYSTEMD_TIMEOUT}", "call", *call],
            env={"XDG_RUNTIME_DIR": f"/run/user/{os.geteuid()}"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
        )
    except OSError as error:
        raise NoScope(f"busctl cannot be run ({error.strerror})") from None
    if answer.returncode:
        raise NoScope(f"systemd gave it no scope ({escape_controls(answer.stderr.strip())})")
    deadline = time.monotonic() + _SYSTEMD_TIMEOUT
    while time.monotonic() < deadline:
        if moved := [own for controllers, own, _ in _cgroups_of(pid) if not controllers and own.name == scope]:
            return moved[0]
        time.sleep(0.002)
    raise NoScope(f"systemd did not move it to its scope within {_SYSTEMD_TIMEOUT} s")


def _pass_controllers_on(unit: Path) -> None:
    switches, deadline = unit / "cgroup.subtree_control", time.monotonic() + _SYSTEMD_TIMEOUT
    while missing := _listed(unit / "cgroup.controllers") - _listed(switches):
        (unit / _OWNERS).mkdir(exist_ok=True)
        for pid in (unit / "cgroup.procs").read_text().split():
            with suppress(ProcessLookupError):
                (unit / _OWNERS / "cgroup.procs").write_text(pid)
        try:
            switches.write_text(" ".join(f"+{controller}" for controller in missing))
        except OSError as error:
            if error.errno != errno.EBUSY or time.monotonic() > deadline:  # It is busy if one has forked meanwhile.
                raise


def _listed(file: Path) -> set[str]:
    with suppress(OSError):
        return set(file.read_text().split()) & CONTROLLERS
    return set()


def _cgroups_of(pid: int) -> Iterator[tuple[set[str], Path, Path]]:
    """Yield each hierarchy's controllers (none for version 2), the process's folder in it, and its top."""
    table, membership = mount_table(), Path(f"/proc/{pid}/cgroup")
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, names, path = line.split(":", 2)
        controllers = set(filter(None, names.split(",")))
        for mounted in table:
            fits = mounted.kind == ("cgroup" if controllers else "cgroup2") and controllers <= set(mounted.options)
            if fits and Path(path).is_relative_to(mounted.root) and ".." not in Path(path).parts:
                yield controllers, mounted.place / Path(path).relative_to(mounted.root), mounted.place


class Enforcement:
    """One sandbox's limits. Its cgroups are removed when `stack` is closed, or this process dies."""

    def __init__(self, name: str, limits: ResourceLimits, asked: frozenset[str], stack: ExitStack) -> None:
        self._name, self._limits, self._asked, self._stack = name, limits, asked, stack
        self.folders: dict[str, Path] = {}
        """The cgroup that keeps each limit."""
        self.lacking: dict[str, str] = {}
        """The reason for each limit that cannot be kept."""
        self._memory_events: Path | None = None

    @property
    def warnings(self) -> list[str]:
        return [f"This sandbox has {describe(self.lacking)}"] if self.lacking else []

    def confine(self, pid: int) -> Confinement:
        """Make the cgroups, which the children of this process are to join."""
        parents, self.lacking = _survey(pid, self._name)
        if self._limits.cpus >= (os.cpu_count() or 1):  # The machine itself keeps this limit.
            parents.pop("cpus", None)
            self.lacking.pop("cpus", None)
        if refused := [limit for limit in self.lacking if limit in self._asked]:
            flags, why = " and ".join(f"--{limit}" for limit in refused), self.lacking[refused[0]]
            raise SetupError(f"{flags} cannot be enforced: {why}. Leave that out, or get a cgroup. {FIX}")
        self.folders = {limit: parent.folder / self._name for limit, parent in parents.items()}
        if memory := parents.get("memory"):
            self._memory_events = self.folders["memory"] / ("memory.events" if memory.unified else "memory.oom_control")
        by_rlimit = "pids" not in parents and "pids" not in self.lacking
        try:
            return Confinement(self._make(parents), self._limits.pids + 1 + supervisor.TASKS if by_rlimit else None)
        except OSError as error:
            raise SetupError(f"Cannot set the sandbox's limits in {error.filename}: {error.strerror}.") from None

    def oom_kills(self) -> int:
        return oom_kills_in(self._memory_events)

    def _make(self, parents: dict[str, ParentCgroup]) -> list[int]:
        folders, members = {parent: parent.folder / self._name for parent in parents.values()}, []
        if folders:
            self._stack.enter_context(if_orphaned(remove, *map(str, folders.values())))
            self._stack.callback(remove, *map(str, folders.values()))
        for parent, folder in folders.items():
            folder.mkdir()
            # A process that moves only its own thread spares the kernel a slow, machine-wide lock.
            file = (folder / ("cgroup.procs" if parent.unified else "tasks")).open("wb")
            members.append(self._stack.enter_context(file).fileno())
        for limit, parent in parents.items():
            for name, value in _settings(limit, self._limits, folders[parent], parent.unified).items():
                (folders[parent] / name).write_text(f"{value}\n")
        return members


def describe(lacking: dict[str, str]) -> str:
    return f"no limit on {' or '.join(lacking)}: {next(iter(lacking.values()))}. {FIX}"


def unenforceable() -> dict[str, str]:
    """Map each of `cpus`, `memory` and `pids` that cannot be enforced for this user to the reason."""
    with subprocess.Popen(["/bin/sh", "-c", "read -r _"], stdin=subprocess.PIPE) as stand_in:
        return _survey(stand_in.pid, f"egressgate-check-{secrets.token_hex(6)}")[1]


def remove(*folders: str) -> None:
    """Remove cgroups, which can be done only once their last process has gone."""
    deadline = time.monotonic() + _REMOVAL_TIMEOUT
    for folder in map(Path, folders):
        while folder.exists() and time.monotonic() < deadline:
            try:
                folder.rmdir()
            except OSError:
                time.sleep(0.01)


def _settings(limit: str, limits: ResourceLimits, folder: Path, unified: bool) -> dict[str, object]:
    if limit == "pids":
        return {"pids.max": min(limits.pids, _MAX_PIDS)}
    if limit == "cpus":
        quota = round(limits.cpus * _PERIOD)
        return (
            {"cpu.max": f"{quota} {_PERIOD}"} if unified else {"cpu.cfs_period_us": _PERIOD, "cpu.cfs_quota_us": quota}
        )
    settings: dict[str, object] = {"memory.max" if unified else "memory.limit_in_bytes": limits.memory}
    swap, value = ("memory.swap.max", 0) if unified else ("memory.memsw.limit_in_bytes", limits.memory)
    if (folder / swap).exists():  # A kernel that does not count swap has no such file.
        settings[swap] = value
    return settings


def _survey(pid: int, name: str) -> tuple[dict[str, ParentCgroup], dict[str, str]]:
    """Return where each limit's cgroup can be made, and the reason for each limit that nothing can keep."""
    found, reason = {}, "there is no cgroup for it that this user may write"
    try:
        found = parents_for(pid, name)
    except NoScope as error:
        reason = str(error)
    except OSError as error:
        reason = f"its cgroup cannot be used ({error.strerror})"
    parents = {limit: found[controller] for limit, controller in _CONTROLLERS.items() if controller in found}
    kernel = tuple(map(int, re.findall(r"\d+", os.uname().release)[:2]))
    # Root's sandboxes have no user namespace, so RLIMIT_NPROC would count their user's processes outside too.
    by_rlimit = {"pids"} if os.geteuid() != 0 and kernel >= _COUNTS_TASKS_BY_NAMESPACE else set()
    return parents, {limit: reason for limit in _CONTROLLERS if limit not in {*parents, *by_rlimit}}
