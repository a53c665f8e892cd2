"""Limits on CPU, memory and processes, by cgroups where this user may have them. No limit is dropped in silence."""

import os
import re
import secrets
import subprocess
import time
from contextlib import ExitStack
from pathlib import Path

from egressgate.netpolicy.sandbox.backends.base import ResourceLimits
from egressgate.netpolicy.sandbox.backends.process.cgroups import NoScope, Parent, oom_kills_in, parents_for
from egressgate.netpolicy.sandbox.backends.process.inside import shepherd
from egressgate.netpolicy.sandbox.backends.process.inside.shepherd import Confinement
from egressgate.netpolicy.sandbox.reaper import if_orphaned
from egressgate.proxy.common.errors import SetupError

_CONTROLLERS = {"cpus": "cpu", "memory": "memory", "pids": "pids"}
_PERIOD = 100_000
_MAX_PIDS = 2**22
_COUNTS_TASKS_BY_NAMESPACE = (5, 14)
_PATIENCE = 10
FIX = "With systemd, run `loginctl enable-linger`, or run this in a service that has Delegate=yes."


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
            return Confinement(self._make(parents), self._limits.pids + 1 + shepherd.TASKS if by_rlimit else None)
        except OSError as error:
            raise SetupError(f"Cannot set the sandbox's limits in {error.filename}: {error.strerror}.") from None

    def oom_kills(self) -> int:
        return oom_kills_in(self._memory_events)

    def _make(self, parents: dict[str, Parent]) -> list[int]:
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
    deadline = time.monotonic() + _PATIENCE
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


def _survey(pid: int, name: str) -> tuple[dict[str, Parent], dict[str, str]]:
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
