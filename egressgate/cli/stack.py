"""`up` and `down`, for the whole stack on Docker."""

from typing import Annotated

import typer

from egressgate.cli import options
from egressgate.cli.checks import require_checks_pass
from egressgate.cli.options import Subnet, parsed, takes
from egressgate.cli.output import say
from egressgate.netpolicy import stack
from egressgate.netpolicy.docker import dashboards
from egressgate.netpolicy.docker.deployment import Deployment
from egressgate.netpolicy.docker.image import DEFAULT_BASE
from egressgate.netpolicy.docker.network import parse_subnet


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
