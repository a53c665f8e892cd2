"""`up` and `down`, for the whole stack on Docker, and `verify`."""

from pathlib import Path
from typing import Annotated

import msgspec
import typer

from egressgate.cli import options
from egressgate.cli.doctor import require_checks_pass
from egressgate.cli.options import Backend, BackendName, Json, Runtime, Subnet, parsed, takes
from egressgate.cli.output import say, say_json
from egressgate.netpolicy import stack
from egressgate.netpolicy.docker import dashboards, engine
from egressgate.netpolicy.docker.deployment import Deployment
from egressgate.netpolicy.docker.image import DEFAULT_BASE
from egressgate.netpolicy.docker.subnets import parse_subnet
from egressgate.netpolicy.verify import verify as proof
from egressgate.netpolicy.verify.process import verify as process_proof
from egressgate.netpolicy.verify.process.launch import Kind
from egressgate.netpolicy.verify.rows import Outcome, Row, as_junit
from egressgate.proxy.common.errors import SetupError
from egressgate.proxy.net.endpoints import Endpoint, parse_endpoint

_STYLES = {
    Outcome.PASS: "green",
    Outcome.FAIL: "bold red",
    Outcome.INCONCLUSIVE: "yellow",
    Outcome.UNENFORCED: "yellow",
}


@takes(options.deployment)
def up(
    deployment: Deployment,
    subnet: Subnet = None,
    base_image: Annotated[
        str, typer.Option(metavar="IMAGE", envvar="EGRESSGATE_BASE_IMAGE", show_envvar=False, help="What to build on.")
    ] = DEFAULT_BASE,
    monitoring: Annotated[
        bool, typer.Option("--monitoring", help="Also start Prometheus and Grafana, with a dashboard and alerts.")
    ] = False,
    boot_unit: Annotated[
        bool, typer.Option(help="Whether to give the host a systemd unit that restores the firewall at boot.")
    ] = True,
) -> None:
    """Start the sandboxes' Docker network, the proxy and the firewall guard."""
    wanted = parsed("--subnet", parse_subnet, subnet)
    if monitoring:
        dashboards.require_services(deployment)
    require_checks_pass(deployment, wanted)
    running = stack.up(
        deployment, wanted, base_image, lambda step: say((step, "dim")), monitoring=monitoring, boot_unit=boot_unit
    )
    say(("OK ", "green"), f"The Docker network {running.network} ({running.subnet}) reaches only the proxy.")
    urls = stack.monitoring_urls(running)
    if grafana := urls.get(dashboards.GRAFANA):
        password = dashboards.password_file(deployment.state)
        say(f"The dashboard is at {grafana}. Sign in as admin, with the password in {password}.")
    if prometheus := urls.get(dashboards.PROMETHEUS):
        say(f"Alerts are at {prometheus}/alerts.")
    say(f"Metrics are at http://{running.admin}/metrics. Next: `egressgate verify`, then `egressgate run -- CMD`.")


@takes(options.deployment)
def down(deployment: Deployment) -> None:
    """Stop the stack, and remove its networks and rules. The state folder stays."""
    if left := stack.down(deployment):
        say(f"The proxy and the guard are gone. The networks and the rules stay for: {', '.join(left)}.")
        raise typer.Exit(1)
    say("The stack is down.")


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
    rows = _rows(Kind(backend, image, runtime), deployment, extra)
    if require_limits:
        rows = [Row(row.name, Outcome.FAIL, row.detail) if row.outcome is Outcome.UNENFORCED else row for row in rows]
    unenforced = [row.name for row in rows if row.outcome is Outcome.UNENFORCED]
    proven = all(row.outcome in (Outcome.PASS, Outcome.UNENFORCED) for row in rows)
    if as_json:
        say_json({"ok": proven, "rows": msgspec.to_builtins(rows)})
    else:
        width = max(len(row.name) for row in rows)
        for row in rows:
            say((f"{row.outcome.upper():<14}", _STYLES[row.outcome]), f"{row.name:<{width}}  ", (row.detail, "dim"))
        if not proven:
            say(("Containment is NOT proven.", "bold red"))
        elif unenforced:
            say((f"Isolated, but with no {', '.join(unenforced)}.", "yellow"))
        else:
            say(("Contained.", "bold green"))
    if junit:
        try:
            junit.write_bytes(as_junit(rows))
        except OSError as error:
            raise SetupError(f"Cannot write {junit}: {error.strerror}.") from None
    raise typer.Exit(0 if proven else 1)


def _rows(kind: Kind, deployment: Deployment, extra: list[Endpoint]) -> list[Row]:
    if kind.backend == BackendName.DOCKER:
        if engine.needs_no_stack():
            return process_proof.verify(deployment, kind, extra)
        return proof.verify(deployment, kind.runtime, extra)
    if kind.runtime:
        raise SetupError("--runtime is Docker's. Leave it out, or use --backend docker.")
    return process_proof.verify(deployment, Kind(), extra)
