"""Finding the cgroups below which a sandbox's own can be made. systemd hands over only a whole service or scope."""

import errno
import os
import re
import subprocess
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from egressgate.netpolicy.sandbox.mount_table import mount_table
from egressgate.proxy.common.programs import find_program
from egressgate.proxy.common.text import escape_controls

CONTROLLERS = frozenset({"cpu", "memory", "pids"})
_OWNERS = "egressgate-owners"
"""A cgroup that holds processes can pass on no controller, so a unit's own processes move to this child."""
_START_UNIT = "org.freedesktop.systemd1 /org/freedesktop/systemd1 org.freedesktop.systemd1.Manager StartTransientUnit"
_PATIENCE = 120


class Parent(NamedTuple):
    """A cgroup below which this user may make others."""

    folder: Path
    unified: bool


class NoScope(Exception):
    """systemd runs this machine, and gave no scope, for the reason given."""


def parents_for(pid: int, name: str) -> dict[str, Parent]:
    """Map each controller to where the process's children can get a cgroup. It may move to a scope of this name."""
    parents: dict[str, Parent] = {}
    for controllers, own, top in _cgroups_of(pid):
        parent = Parent(own, unified=not controllers)
        if parent.unified:
            parent = Parent(_unified_parent(pid, name, own, top), unified=True)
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
            [*command, f"--timeout={_PATIENCE}", "call", *call],
            env={"XDG_RUNTIME_DIR": f"/run/user/{os.geteuid()}"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
        )
    except OSError as error:
        raise NoScope(f"busctl cannot be run ({error.strerror})") from None
    if answer.returncode:
        raise NoScope(f"systemd gave it no scope ({escape_controls(answer.stderr.strip())})")
    deadline = time.monotonic() + _PATIENCE
    while time.monotonic() < deadline:
        if moved := [own for controllers, own, _ in _cgroups_of(pid) if not controllers and own.name == scope]:
            return moved[0]
        time.sleep(0.002)
    raise NoScope(f"systemd did not move it to its scope within {_PATIENCE} s")


def _pass_controllers_on(unit: Path) -> None:
    switches, deadline = unit / "cgroup.subtree_control", time.monotonic() + _PATIENCE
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
