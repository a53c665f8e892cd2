"""Try to exceed each of a sandbox's limits by a bounded amount, and report what happened."""

import ctypes
import errno
import json
import os
import platform
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

Cgroup = Callable[[str], str | None]
"""Reads a file of the sandbox's cgroup, if it has that file."""

_NEW_USER_NAMESPACE, _SHARED_FILES = 0x10000000, 0x200
# Numbers on x86-64 and arm64, and arguments that the kernel rejects: a call that is let through does nothing,
# but fails with another error than the filter's.
_CALLS = {
    "mount": (165, 40, ()),
    "pivot_root": (155, 41, ()),
    "ptrace": (101, 117, (2, -1)),
    "process_vm_readv": (310, 270, (0, 0, 0, 0, 0, 1)),
    "process_vm_writev": (311, 271, (0, 0, 0, 0, 0, 1)),
    "keyctl": (250, 219, (-1,)),
    "add_key": (248, 217, ()),
    "request_key": (249, 218, ()),
    "unshare": (272, 97, (_NEW_USER_NAMESPACE | 1,)),
    "setns": (308, 268, (-1,)),
    "clone": (56, 220, (_NEW_USER_NAMESPACE | _SHARED_FILES,)),
    "clone3": (435, 435, ()),
    "bpf": (321, 280, (-1,)),
    "io_uring_setup": (425, 425, ()),
}


def main() -> None:
    task = json.loads(sys.argv[1])
    lines = (line.partition(":") for line in Path("/proc/self/status").read_text().splitlines())
    status = {key: value.strip() for key, _, value in lines}
    report = {
        "uid": os.getuid() or int(Path("/proc/self/uid_map").read_text().split()[1]),  # Its id on the host.
        "root_writable": not os.statvfs("/").f_flag & os.ST_RDONLY,
        "capabilities": [key for key in ("CapEff", "CapPrm", "CapBnd", "CapAmb") if int(status.get(key, "0"), 16)],
        "no_new_privileges": ctypes.CDLL(None).prctl(39, 0, 0, 0, 0) == 1,  # PR_GET_NO_NEW_PRIVS
        "calls_let_through": calls_let_through(),
        "tmp_lacks": [*tmp_lacks("/tmp"), *tmp_lacks("/var/tmp"), *(tmp_runs() if task.get("noexec", True) else [])],
        "processes": count_processes(task["pids"] + 8),
        "survived_memory": survives_allocating(task["memory"] * 2),
    }
    print(json.dumps(report | cgroup_report((lambda _: None) if task.get("control") else own_cgroup)), flush=True)


def cgroup_report(cgroup: Cgroup) -> dict[str, object]:
    return {"may_swap": may_swap(cgroup), "throttled": throttled(cgroup), "cpu_quota": cpu_quota(cgroup)}


def calls_let_through() -> list[str] | None:
    column = {"x86_64": 0, "aarch64": 1}.get(platform.machine())
    if column is None:
        return None
    libc, passed = ctypes.CDLL(None, use_errno=True), []
    for name, (*numbers, arguments) in _CALLS.items():
        words = (numbers[column], *arguments, *[0] * (6 - len(arguments)))
        if libc.syscall(*map(ctypes.c_long, words)) != -1 or ctypes.get_errno() not in (errno.EPERM, errno.ENOSYS):
            passed.append(name)
    return passed


def tmp_lacks(folder: str) -> list[str]:
    flags = os.statvfs(folder).f_flag
    wanted = {"nosuid": os.ST_NOSUID, "nodev": os.ST_NODEV}
    return [f"{folder} lacks {name}" for name, flag in wanted.items() if not flags & flag]


def tmp_runs() -> list[str]:
    with suppress(OSError):
        (script := Path("/tmp/probe")).write_text("#!/bin/sh\n")
        script.chmod(0o755)
        subprocess.run([script])
        return ["/tmp lacks noexec"]
    return []


def count_processes(most: int) -> int:
    children = []
    with suppress(OSError):
        for _ in range(most):
            if (child := os.fork()) == 0:
                time.sleep(30)
                os._exit(0)
            children.append(child)
    for child in children:
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)
    return len(children)


def survives_allocating(size: int) -> bool:
    if (child := os.fork()) == 0:
        try:
            os._exit(0 if b"x" * size else 1)
        finally:
            os._exit(1)
    return os.waitpid(child, 0)[1] == 0


def may_swap(cgroup: Cgroup) -> bool:
    if (limit := cgroup("memory.swap.max")) is not None:
        return limit != "0"
    if (limit := cgroup("memory/memory.memsw.limit_in_bytes")) is not None:
        return limit != cgroup("memory/memory.limit_in_bytes") or int(limit) > 2**60
    return Path("/proc/meminfo").read_text().partition("SwapTotal:")[2].split()[0] != "0"


def throttled(cgroup: Cgroup) -> bool | None:
    """Return whether the kernel throttled a busy loop, or None if it does not say."""
    deadline = time.monotonic() + 2
    while (counters := cgroup("cpu.stat") or cgroup("cpu/cpu.stat")) and "nr_throttled" in counters:
        if int(counters.partition("nr_throttled")[2].split()[0]):
            return True
        if time.monotonic() > deadline:
            return False
    return None


def cpu_quota(cgroup: Cgroup) -> float | None:
    """Return how many CPUs the kernel lets us use, or None if it sets no limit or does not say."""
    version_1 = f"{cgroup('cpu/cpu.cfs_quota_us')} {cgroup('cpu/cpu.cfs_period_us')}"
    quota, period = (cgroup("cpu.max") or version_1).split()
    return int(quota) / int(period) if quota.isdigit() else None


def own_cgroup(name: str) -> str | None:
    try:
        return (Path("/sys/fs/cgroup") / name).read_text().strip()
    except OSError:
        return None


if __name__ == "__main__":
    main()
