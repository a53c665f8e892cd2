"""The rows on the sandbox's own restrictions and limits, judged as a container's are."""

import secrets
from collections.abc import Callable, Collection
from pathlib import Path

from egressgate.netpolicy.docker.deployment import Deployment
from egressgate.netpolicy.sandbox.backends.base import DEFAULT_IMAGE
from egressgate.netpolicy.sandbox.backends.process.box import ProcessBox
from egressgate.netpolicy.sandbox.sandbox import Sandbox
from egressgate.netpolicy.verify.confinement import LIMITS, judge, unjudged
from egressgate.netpolicy.verify.probes import host_probe, limits_probe
from egressgate.netpolicy.verify.process.launch import Kind, ProbedSandbox, outside, sandbox
from egressgate.netpolicy.verify.process.trial import Trial
from egressgate.netpolicy.verify.rows import Outcome, Row, row

_LIMIT_OF = {"process_limit": "pids", "memory_limit": "memory", "swap_limit": "memory", "cpu_limit": "cpus"}
_TRIED = ("seccomp", "process_limit", "memory_limit")
"""The rows that rest on a try, and so need a control. The others are the kernel's own word."""


def check_confinement(deployment: Deployment, kind: Kind) -> list[Row]:
    has_noexec = kind.backend != "process"  # bubblewrap has none.
    trial, task, lacking = Trial(), {"pids": LIMITS.pids, "memory": LIMITS.memory, "noexec": has_noexec}, {}
    with sandbox(deployment, kind, networked=False, limits=LIMITS) as inside:
        trial.run(
            lambda _: inside.run("limits_probe", task), lambda _: outside("limits_probe", task | {"control": True})
        )
        if doubt := trial.inside.doubt or trial.control.doubt:
            return unjudged(doubt)
        report = trial.inside.report
        if isinstance(inside.box, ProcessBox):
            report |= limits_probe.cgroup_report(_reader(inside.box.enforcement.folders.values()))
            lacking = inside.box.enforcement.lacking
    failing_outside = {each.name for each in judge(trial.control.report) if each.outcome is Outcome.FAIL}

    def final(each: Row) -> Row:
        if why := lacking.get(_LIMIT_OF.get(each.name, "")):
            return Row(each.name, Outcome.UNENFORCED, why)
        if each.outcome is not Outcome.PASS:
            return each
        claim = "/tmp and /var/tmp are nosuid and nodev" if each.name == "tmp" and not has_noexec else each.detail
        return trial.row(each.name, claim, None, alive=each.name in failing_outside or each.name not in _TRIED)

    return list(map(final, judge(report)))


def check_time(inside: ProbedSandbox) -> list[Row]:
    name = f"verify-{secrets.token_hex(6)}"
    command = [*inside.python, "-c", "import time; time.sleep(300)", name]
    backend, image, runtime = inside.kind
    brief = Sandbox(image or DEFAULT_IMAGE, backend=backend, runtime=runtime, network="none", timeout=LIMITS.seconds)
    result = brief.run(command)
    ended = result.timed_out and not host_probe.sees_process(name.encode())
    return [
        row("time_limit", "a command that runs too long is killed", failure=None if ended else "it ran past its time")
    ]


def _reader(folders: Collection[Path]) -> Callable[[str], str | None]:
    """Return what reads a file of the sandbox's cgroups, which the sandbox itself cannot see."""

    def read(name: str) -> str | None:
        files = (folder / Path(name).name for folder in folders)
        return next((file.read_text().strip() for file in files if file.exists()), None)

    return read
