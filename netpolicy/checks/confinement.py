"""Checking a sandbox's own restrictions. The limits are small, so that reaching them is quick and harmless."""

from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from egressgate.netpolicy.checks.harness import ProbedSandbox, SandboxKind, Trial, outside
from egressgate.netpolicy.checks.probes import host_probe, limits_probe
from egressgate.netpolicy.findings import Finding, Outcome, finding
from egressgate.netpolicy.sandbox.backends.base import ResourceLimits
from egressgate.netpolicy.sandbox.backends.process.box import ProcessBox
from egressgate.proxy.common.units import format_size

LIMITS = ResourceLimits(cpus=0.25, memory=64 * 2**20, pids=24, seconds=0.5)
_SLEEP_SECONDS = 30
"""Seconds for which the time limit's probe would run. A busy engine can take several to kill it."""
_LIMIT_OF = {"process_limit": "pids", "memory_limit": "memory", "swap_limit": "memory", "cpu_limit": "cpus"}
_TRIED = ("seccomp", "process_limit", "memory_limit")
"""The findings that rest on a try, and so need a control. The others are the kernel's own word."""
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


def check_confinement(kind: SandboxKind) -> list[Finding]:
    has_noexec = kind.backend != "process"  # bubblewrap has none.
    trial, task, lacking = Trial(), {"pids": LIMITS.pids, "memory": LIMITS.memory, "noexec": has_noexec}, {}
    with kind.started(LIMITS, networked=False) as inside:
        trial.run(
            lambda _: inside.run("limits_probe", task), lambda _: outside("limits_probe", task | {"control": True})
        )
        if doubt := trial.inside.doubt or trial.control.doubt:
            return [finding(name, "", failure=None, doubt=doubt) for name in _CLAIMS]
        report = trial.inside.report
        if isinstance(inside.box, ProcessBox):
            report |= limits_probe.cgroup_report(_reader(inside.box.enforcement.folders.values()))
            lacking = inside.box.enforcement.lacking
    failing_outside = {each.name for each in judge(trial.control.report) if each.outcome is Outcome.FAIL}

    def final(each: Finding) -> Finding:
        if why := lacking.get(_LIMIT_OF.get(each.name, "")):
            return Finding(each.name, Outcome.UNENFORCED, why)
        if each.outcome is not Outcome.PASS:
            return each
        claim = "/tmp and /var/tmp are nosuid and nodev" if each.name == "tmp" and not has_noexec else each.detail
        return trial.finding(each.name, claim, None, alive=each.name in failing_outside or each.name not in _TRIED)

    return list(map(final, judge(report)))


def check_time(inside: ProbedSandbox) -> list[Finding]:
    name = Trial().word("sleeper")
    argv = [*inside.python, "-c", f"import time; time.sleep({_SLEEP_SECONDS})", name]
    ending = inside.kind.run_once(inside.kind.plan(ResourceLimits(seconds=LIMITS.seconds)), argv)
    was_killed = ending.timed_out and ending.exit_code and not host_probe.sees_process(name.encode())
    claim = "a command that runs too long is killed"
    return [finding("time_limit", claim, failure=None if was_killed else "it ran past its time")]


def judge(report: dict[str, Any], limits: ResourceLimits = LIMITS) -> list[Finding]:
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
        finding(name, claim, failure=failures[name] or None, doubt=doubts.get(name) or None)
        for name, claim in claims.items()
    ]


def _reader(folders: Collection[Path]) -> Callable[[str], str | None]:
    """Return what reads a file of the sandbox's cgroups, which the sandbox itself cannot see."""

    def read(name: str) -> str | None:
        files = (folder / Path(name).name for folder in folders)
        return next((file.read_text().strip() for file in files if file.exists()), None)

    return read
