"""Limits on CPU, memory and processes, by cgroups where this user may make them. No limit is dropped in silence."""

import os
import re
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from egressgate.netpolicy.sandbox.backends.base import ResourceLimits
from egressgate.netpolicy.sandbox.backends.process.inside import shepherd
from egressgate.netpolicy.sandbox.mount_table import mount_table
from egressgate.netpolicy.sandbox.reaper import if_orphaned
from egressgate.proxy.common.errors import SetupError

_CONTROLLERS = {"cpus": "cpu", "memory": "memory", "pids": "pids"}
_MEMBERSHIP = Path("/proc/self/cgroup")
_PERIOD = 100_000
_MAX_PIDS = 2**22
_COUNTS_TASKS_BY_NAMESPACE = (5, 14)
_PATIENCE = 10
FIX = "With systemd, put `systemd-run --user --scope -p Delegate=yes` before the command."


class _Parent(NamedTuple):
    """A cgroup below which this user may make others."""

    folder: Path
    unified: bool


@dataclass
class Enforcement:
    cgroups: list[int] = field(default_factory=list)
    """Open files, to each of which a process writes 0 to join a cgroup."""
    max_tasks: int | None = None
    """The value for RLIMIT_NPROC, if there is no cgroup for processes."""
    warnings: list[str] = field(default_factory=list)
    memory_events: Path | None = None

    def oom_kills(self) -> int:
        """Return how many processes have been killed for lack of memory, as far as is known."""
        with suppress(OSError):
            if self.memory_events and (found := re.search(r"^oom_kill (\d+)", self.memory_events.read_text(), re.M)):
                return int(found[1])
        return 0


def unenforceable() -> dict[str, str]:
    """Map each of `cpus`, `memory` and `pids` that cannot be enforced for this user to the reason."""
    return _lacking(_parents())


def cgroups_of(name: str) -> dict[str, Path]:
    """Map each limit that a cgroup can keep to the folder of that cgroup for the sandbox of this name."""
    return {limit: parent.folder / name for limit, parent in _parents().items()}


@contextmanager
def enforced(name: str, limits: ResourceLimits, asked: frozenset[str]) -> Iterator[Enforcement]:
    """Make the sandbox's cgroups, and remove them when the block ends or this process dies."""
    parents, enforcement = _parents(), Enforcement()
    lacking = _lacking(parents)
    if limits.cpus >= (os.cpu_count() or 1):  # The machine itself keeps this limit.
        parents.pop("cpus", None)
        lacking.pop("cpus", None)
    if refused := [limit for limit in lacking if limit in asked]:
        flags = " and ".join(f"--{limit}" for limit in refused)
        raise SetupError(f"{flags} cannot be enforced: {lacking[refused[0]]}. Leave that out, or get a cgroup. {FIX}")
    if lacking:
        reason = next(iter(lacking.values()))
        enforcement.warnings.append(f"This sandbox has no limit on {' or '.join(lacking)}: {reason}. {FIX}")
    if "pids" not in parents and "pids" not in lacking:
        enforcement.max_tasks = limits.pids + 1 + shepherd.TASKS

    folders = {parent: parent.folder / name for parent in parents.values()}
    with ExitStack() as stack:
        if folders:
            stack.enter_context(if_orphaned(remove, *map(str, folders.values())))
            stack.callback(remove, *map(str, folders.values()))
        try:
            for parent, folder in folders.items():
                folder.mkdir()
                # A process that moves only its own thread spares the kernel a slow, machine-wide lock.
                members = (folder / ("cgroup.procs" if parent.unified else "tasks")).open("wb")
                enforcement.cgroups.append(stack.enter_context(members).fileno())
            for limit, parent in parents.items():
                for file, value in _settings(limit, limits, folders[parent], parent.unified).items():
                    (folders[parent] / file).write_text(f"{value}\n")
        except OSError as error:
            raise SetupError(f"Cannot set the sandbox's limits in {error.filename}: {error.strerror}.") from None
        if memory := parents.get("memory"):
            enforcement.memory_events = folders[memory] / ("memory.events" if memory.unified else "memory.oom_control")
        yield enforcement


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


def _lacking(parents: dict[str, _Parent]) -> dict[str, str]:
    kernel = tuple(map(int, re.findall(r"\d+", os.uname().release)[:2]))
    # Root's sandboxes have no user namespace, so RLIMIT_NPROC would count their user's processes outside too.
    by_rlimit = {"pids"} if os.geteuid() != 0 and kernel >= _COUNTS_TASKS_BY_NAMESPACE else set()
    reason = "there is no cgroup for it that this user may write"
    return {limit: reason for limit in _CONTROLLERS if limit not in {*parents, *by_rlimit}}


def _parents() -> dict[str, _Parent]:
    """Map each limit to where its cgroup can be made, if anywhere."""
    parents: dict[str, _Parent] = {}
    for controllers, own, top in _own_cgroups():
        parent = _Parent(own, unified=not controllers)
        if parent.unified:
            # A cgroup that holds processes can pass on no controller, so the nearest one above that does is used.
            above = [folder for folder in (own, *own.parents) if folder.is_relative_to(top)]
            parent = _Parent(next(filter(_passed_on, above), own), unified=True)
            controllers = _passed_on(parent.folder)
        if all(os.access(path, os.W_OK) for path in (parent.folder, parent.folder / "cgroup.procs")):
            parents |= {limit: parent for limit, controller in _CONTROLLERS.items() if controller in controllers}
    return parents


def _passed_on(folder: Path) -> set[str]:
    with suppress(OSError):
        return set((folder / "cgroup.subtree_control").read_text().split()) & set(_CONTROLLERS.values())
    return set()


def _own_cgroups() -> Iterator[tuple[set[str], Path, Path]]:
    """Yield each hierarchy's controllers (none for version 2), this process's folder in it, and its top."""
    table = mount_table()
    for line in _MEMBERSHIP.read_text().splitlines() if _MEMBERSHIP.exists() else ():
        _, names, path = line.split(":", 2)
        controllers = set(filter(None, names.split(",")))
        for mounted in table:
            fits = mounted.kind == ("cgroup" if controllers else "cgroup2") and controllers <= set(mounted.options)
            if fits and Path(path).is_relative_to(mounted.root) and ".." not in Path(path).parts:
                yield controllers, mounted.place / Path(path).relative_to(mounted.root), mounted.place
