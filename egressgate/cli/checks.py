"""`doctor` and `verify`: whether sandboxes can run here, and whether they are contained."""

from collections.abc import Mapping
from ipaddress import IPv4Network
from pathlib import Path
from typing import Annotated

import msgspec
import typer
from msgspec.structs import replace

from egressgate.cli import options
from egressgate.cli.options import Backend, BackendName, Json, Runtime, Subnet, parsed, takes
from egressgate.cli.output import say, say_json
from egressgate.netpolicy.checks.doctor import examine, examine_alternative, examine_without_stack
from egressgate.netpolicy.checks.harness import SandboxKind
from egressgate.netpolicy.checks.verify import as_junit, run_every_check
from egressgate.netpolicy.docker import engine
from egressgate.netpolicy.docker.deployment import Deployment
from egressgate.netpolicy.docker.network import parse_subnet
from egressgate.netpolicy.findings import Finding, Outcome
from egressgate.proxy.common.errors import SetupError, trying_to
from egressgate.proxy.net.endpoints import parse_endpoint

_STYLES = {Outcome.PASS: "green", Outcome.FAIL: "bold red"}
_DOCTORS_WORDS = {Outcome.PASS: "ok", Outcome.INCONCLUSIVE: "skipped"}


@takes(options.deployment)
def doctor(
    deployment: Deployment, backend: Backend = BackendName.DOCKER, subnet: Subnet = None, as_json: Json = False
) -> None:
    """Check whether a back end can work here, and change nothing. Exit 1 if it cannot."""
    if backend is BackendName.PROCESS or engine.needs_no_stack():
        command, findings = f"egressgate run --backend {backend}", examine_without_stack(deployment, backend)
    else:
        command = "egressgate up"
        findings = examine(deployment, parsed("--subnet", parse_subnet, subnet), running=True)
        findings += [examine_alternative()]
    fit = all(finding.outcome is not Outcome.FAIL for finding in findings)
    if as_json:
        checks = [
            {
                "check": each.name,
                "status": _DOCTORS_WORDS.get(each.outcome, each.outcome),
                "detail": each.detail,
                "fix": each.fix,
            }
            for each in findings
        ]
        say_json({"ok": fit, "checks": checks})
    else:
        _show(findings, _DOCTORS_WORDS)
        say((f"Ready for `{command}`.", "bold green") if fit else (f"`{command}` would fail.", "bold red"))
    raise typer.Exit(0 if fit else 1)


@takes(options.deployment)
def verify(
    deployment: Deployment,
    backend: Backend = BackendName.DOCKER,
    probe: Annotated[
        list[str] | None, typer.Option(metavar="ADDR:PORT", help="Also try this real address, from in and outside.")
    ] = None,
    runtime: Runtime = None,
    image: Annotated[
        str | None,
        typer.Option(envvar="EGRESSGATE_IMAGE", help="On Podman or rootless Docker: an image that has python3."),
    ] = None,
    require_limits: Annotated[
        bool, typer.Option(help="Whether to fail if this machine cannot enforce one of the limits.")
    ] = True,
    junit: Annotated[Path | None, typer.Option(metavar="FILE", help="Also write JUnit XML, for CI.")] = None,
    as_json: Json = False,
) -> None:
    """Prove from inside a sandbox that it is contained. Exit 1 if a row fails or is inconclusive."""
    extra = [endpoint for text in probe or () if (endpoint := parsed("--probe", parse_endpoint, text))]
    if runtime and backend is BackendName.PROCESS:
        raise SetupError("--runtime is Docker's. Leave it out, or use --backend docker.")
    rows = run_every_check(
        SandboxKind(deployment, backend, image if backend is BackendName.DOCKER else None, runtime), extra
    )
    if require_limits:
        rows = [replace(row, outcome=Outcome.FAIL) if row.outcome is Outcome.UNENFORCED else row for row in rows]
    unenforced = [row.name for row in rows if row.outcome is Outcome.UNENFORCED]
    proven = all(row.outcome in (Outcome.PASS, Outcome.UNENFORCED) for row in rows)
    if as_json:
        say_json({"ok": proven, "rows": msgspec.to_builtins(rows)})
    else:
        _show(rows, {})
        if not proven:
            say(("Containment is NOT proven.", "bold red"))
        elif unenforced:
            say((f"Isolated, but with no {', '.join(unenforced)}.", "yellow"))
        else:
            say(("Contained.", "bold green"))
    if junit:
        with trying_to(f"write {junit}"):
            junit.write_bytes(as_junit(rows))
    raise typer.Exit(0 if proven else 1)


def _show(findings: list[Finding], words: Mapping[Outcome, str]) -> None:
    labels = {each.outcome: words.get(each.outcome, each.outcome).upper() for each in findings}
    label_width, name_width = max(map(len, labels.values())) + 2, max(len(each.name) for each in findings) + 2
    for each in findings:
        first, *more = [*each.detail.splitlines(), *([f"Run: {each.fix}"] if each.fix else [])]
        label = labels[each.outcome].ljust(label_width), _STYLES.get(each.outcome, "yellow")
        say(label, each.name.ljust(name_width), first)
        for line in more:
            say(" " * (label_width + name_width), line)


def require_checks_pass(deployment: Deployment, subnet: IPv4Network | None) -> None:
    """Print the warnings, and raise with every failure."""
    findings = examine(deployment, subnet)
    for finding in findings:
        if finding.outcome is Outcome.WARN:
            say(("WARN ", "yellow"), str(finding))
    if failures := [str(finding) for finding in findings if finding.outcome is Outcome.FAIL]:
        raise SetupError("\n".join(failures))
