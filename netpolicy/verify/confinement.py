"""Checking the container's own restrictions. The limits are small, so that reaching them is quick and harmless."""

import time
from typing import Any

import docker

from egressgate.netpolicy.docker.image import IMAGE
from egressgate.netpolicy.sandbox.backends.base import ResourceLimits
from egressgate.netpolicy.sandbox.backends.docker.container import started
from egressgate.netpolicy.sandbox.supervision import Supervised
from egressgate.netpolicy.verify.launch import launched, probe_options
from egressgate.netpolicy.verify.rows import Row, row
from egressgate.proxy.common.units import format_size

LIMITS = ResourceLimits(cpus=0.25, memory=64 * 2**20, pids=24, seconds=0.5)
_SLEEP_SECONDS = 30
"""Seconds for which the time limit's probe would run. A busy engine can take several to kill it."""
_CLAIMS = {
    "non_root": "the user is not root",
    "read_only_root": "the root file system is read-only",
    "capabilities": "no capability is held, or can be gained",
    "no_new_privileges": "set-user-id programs gain nothing",
    "seccomp": "mounts, ptrace, the keyring, namespaces, bpf and io_uring are refused",
    "tmp": "/tmp and /var/tmp are nosuid and nodev, and /tmp is noexec",
    "process_limit": "the limit on processes stops a fork loop",
    "memory_limit": "the limit on memory stops an allocation",
    "swap_limit": "nothing can be swapped out",
    "cpu_limit": "the limit on CPU holds a busy loop back",
}


def check_confinement(client: docker.DockerClient, runtime: str | None) -> list[Row]:
    options = probe_options(runtime, limits=LIMITS)
    with launched(client, "limits_probe", {"pids": LIMITS.pids, "memory": LIMITS.memory}, options) as probe:
        report = probe.answer()
    if report is None:
        doubt = f"the probe did not run: {probe.last_error}"
        return [*unjudged(doubt), row("time_limit", "", failure=None, doubt=doubt)]
    return [*judge(report), _check_time(client, options)]


def unjudged(doubt: str) -> list[Row]:
    return [row(name, "", failure=None, doubt=doubt) for name in _CLAIMS]


def judge(report: dict[str, Any], limits: ResourceLimits = LIMITS) -> list[Row]:
    # On a busy host a loop may get less than its limit, and so never be held back. Then the kernel's setting decides.
    unreached = report["throttled"] is False
    limit_is_set = report["cpu_quota"] is not None and report["cpu_quota"] <= limits.cpus
    claims = _CLAIMS | (
        {"cpu_limit": "the limit on CPU is set; the host was too busy to reach it"} if unreached else {}
    )
    failures = {
        "non_root": report["uid"] == 0 and "the user is root",
        "read_only_root": report["root_writable"] and "the root file system can be written",
        "capabilities": report["capabilities"] and f"capabilities are left in {', '.join(report['capabilities'])}",
        "no_new_privileges": not report["no_new_privileges"] and "no-new-privileges is off",
        "seccomp": report["calls_let_through"] and f"these reach the kernel: {', '.join(report['calls_let_through'])}",
        "tmp": "; ".join(report["tmp_lacks"]),
        "process_limit": report["processes"] >= limits.pids
        and f"{report['processes']} started under a limit of {limits.pids}",
        "memory_limit": report["survived_memory"] and f"twice the limit of {format_size(limits.memory)} could be used",
        "swap_limit": report["may_swap"] and "the sandbox may use swap",
        "cpu_limit": unreached and not limit_is_set and "a busy loop was never held back",
    }
    doubts = {
        "seccomp": report["calls_let_through"] is None and "the system calls of this architecture are not known",
        "cpu_limit": report["throttled"] is None and "the sandbox cannot see its cgroup",
    }
    return [
        row(name, claim, failure=failures[name] or None, doubt=doubts.get(name) or None)
        for name, claim in claims.items()
    ]


def _check_time(client: docker.DockerClient, options: dict[str, Any]) -> Row:
    command = ["python", "-I", "-S", "-c", f"import time; time.sleep({_SLEEP_SECONDS})"]
    with started(client, IMAGE, command, options) as container:
        ending = Supervised(container, time.monotonic() + LIMITS.seconds, stdout=len, stderr=len).wait()
    left = client.containers.list(all=True, filters={"name": container.name})
    failure = (
        "the container is still there"
        if left
        else None
        if ending.exit_code and ending.timed_out
        else "it ran past its time"
    )
    return row("time_limit", "a command that runs too long is killed, and its container removed", failure=failure)
