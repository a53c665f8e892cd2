"""`doctor`: whether sandboxes can run here. `up` makes the same checks before it builds anything."""

import sys
from ipaddress import IPv4Network

import msgspec
import typer

from egressgate.cli import options
from egressgate.cli.options import Backend, BackendName, Json, Subnet, parsed, takes
from egressgate.cli.output import say, say_json
from egressgate.netpolicy.docker import engine
from egressgate.netpolicy.docker.deployment import Deployment
from egressgate.netpolicy.docker.subnets import parse_subnet
from egressgate.netpolicy.findings import Finding, Status
from egressgate.netpolicy.preflight.checks import examine, examine_alternative, examine_without_stack
from egressgate.proxy.common.errors import SetupError
from egressgate.proxy.secrets.sources import load_sources

_STYLES = {Status.OK: "green", Status.WARN: "yellow", Status.FAIL: "bold red", Status.SKIPPED: "dim"}
_STATUS_WIDTH = max(map(len, Status)) + 2


@takes(options.deployment)
def doctor(
    deployment: Deployment, backend: Backend = BackendName.DOCKER, subnet: Subnet = None, as_json: Json = False
) -> None:
    """Check whether a back end can work here, and change nothing. Exit 1 if it cannot."""
    if backend is BackendName.PROCESS or engine.needs_no_stack():
        command, findings = f"egressgate run --backend {backend}", examine_without_stack(deployment, backend)
    else:
        command = "egressgate up"
        findings = examine(deployment, parsed("--subnet", parse_subnet, subnet), load_sources, running=True)
        findings += [examine_alternative()] if sys.platform == "linux" else []
    fit = all(finding.status is not Status.FAIL for finding in findings)
    if as_json:
        say_json({"ok": fit, "checks": msgspec.to_builtins(findings)})
    else:
        _show(findings)
        say((f"Ready for `{command}`.", "bold green") if fit else (f"`{command}` would fail.", "bold red"))
    raise typer.Exit(0 if fit else 1)


def _show(findings: list[Finding]) -> None:
    width = max(len(finding.check) for finding in findings) + 2
    for finding in findings:
        first, *more = [*finding.detail.splitlines(), *([f"Run: {finding.fix}"] if finding.fix else [])]
        status = finding.status.upper().ljust(_STATUS_WIDTH)
        say((status, _STYLES[finding.status]), finding.check.ljust(width), first)
        for line in more:
            say(" " * (_STATUS_WIDTH + width), line)


def require_checks_pass(deployment: Deployment, subnet: IPv4Network | None) -> None:
    """Print the warnings, and raise with every failure."""
    findings = examine(deployment, subnet, load_sources)
    for finding in findings:
        if finding.status is Status.WARN:
            say(("WARN ", _STYLES[Status.WARN]), str(finding))
    if failures := [str(finding) for finding in findings if finding.status is Status.FAIL]:
        raise SetupError("\n".join(failures))
