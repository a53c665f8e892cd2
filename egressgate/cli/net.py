"""`net`: the Docker network and its firewall; or, with --bridge and --proxy, the firewall on any bridge."""

import signal
import threading
from ipaddress import IPv4Address
from pathlib import Path
from typing import Annotated

import msgspec
import typer

from egressgate.cli import options
from egressgate.cli.options import Json, Subnet, parsed, takes
from egressgate.cli.output import log_to_stderr, say, say_json
from egressgate.netpolicy.docker.deployment import Deployment
from egressgate.netpolicy.docker.network import parse_subnet
from egressgate.netpolicy.firewall import guests
from egressgate.netpolicy.firewall.backend import Tables
from egressgate.netpolicy.firewall.firewall import Firewall, render_unit
from egressgate.netpolicy.firewall.guard import Guard
from egressgate.netpolicy.targets import BareBridge, DockerNetwork, Target
from egressgate.proxy.net.endpoints import parse_endpoint

app = typer.Typer(help="The sandboxes' Docker network and its firewall.", no_args_is_help=True)


@takes(options.deployment)
def _target(
    deployment: Deployment,
    subnet: Subnet = None,
    bridge: Annotated[
        str | None, typer.Option(metavar="NAME", help="The bridge. Without --network, Docker is not used.")
    ] = None,
    proxy: Annotated[str | None, typer.Option(metavar="ADDR:PORT", help="Where sandboxes reach the proxy.")] = None,
    dns: Annotated[bool, typer.Option("--dns", help="With --bridge: open port 53 too, for the DNS stub.")] = False,
    port: Annotated[
        list[int] | None,
        typer.Option(min=1, max=65535, help="With --bridge: keep this TCP port of the proxy open too."),
    ] = None,
    tables: Annotated[Tables, typer.Option(help="Which iptables tables to use.")] = Tables.AUTO,
) -> Target:
    endpoint = parsed("--proxy", parse_endpoint, proxy)
    if bridge is not None and not deployment.given_network and not subnet:
        return BareBridge(deployment, tables, endpoint, bridge, dns, port or ())
    return DockerNetwork(deployment, tables, endpoint, bridge, parsed("--subnet", parse_subnet, subnet))


@app.command()
@takes(_target)
def plan(target: Target, as_json: Json = False) -> None:
    """Print what `install` would change."""
    changes = target.plan()
    if as_json:
        say_json({"changes": changes})
    else:
        _list(changes, "Nothing to change.")


@app.command()
@takes(_target)
def install(
    target: Target, early: Annotated[bool, typer.Option("--early", help="The bridge may not exist yet.")] = False
) -> None:
    """Create or adopt the network, and apply the firewall. Needs root."""
    backend, changes = target.backend(), target.plan()
    target.install(early=early)
    _list(changes, "Nothing to change.")
    fence = target.fence()
    say(("OK ", "green"), f"{fence.bridge} reaches only {fence.proxy}, by {backend.name}.")


@app.command()
@takes(_target)
def attach(
    target: Target,
    tap: Annotated[str, typer.Argument(help="The name of the new tap device.")],
    address: Annotated[IPv4Address, typer.Option(parser=IPv4Address, metavar="IP", help="The guest's one address.")],
    user: Annotated[str | None, typer.Option(metavar="NAME", help="Who runs the hypervisor. Default: root.")] = None,
) -> None:
    """Make a tap device for one virtual machine, and print the MAC address that it must have. Needs root."""
    target.attach(tap, address, user)
    print(guests.mac_of(address))


@app.command()
@takes(_target)
def status(target: Target, as_json: Json = False) -> None:
    """Exit 1 if the network, the rules or a sandbox has drifted."""
    drift = target.drift()
    if as_json:
        say_json({"ok": not drift, "drift": msgspec.to_builtins(drift)})
    elif not drift:
        say(("OK ", "green"), "No drift.")
    else:
        for item in drift:
            say(("DRIFT ", "bold red"), f"{item.detail} ({item.kind})")
    raise typer.Exit(1 if drift else 0)


@app.command()
@takes(_target)
def guard(
    target: Target,
    heartbeat: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Keep here the Unix time until which all is known to be well.")
    ] = None,
) -> None:
    """Keep the rules in place, and report drift and dropped packets to the proxy. Needs root."""
    log_to_stderr()
    stop = threading.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: stop.set())
    firewall = Firewall(target.fence(), target.backend())
    Guard(firewall, target.deployment.reporter, target.sandbox_drift, heartbeat).run(stop)


@app.command()
@takes(_target)
def remove(target: Target) -> None:
    """Take away our rules, and the network if we made it. Needs root."""
    target.remove()
    say("Removed.")


@app.command()
@takes(_target)
def unit(target: Target) -> None:
    """Print a systemd unit that restores the rules before Docker starts."""
    print(render_unit(target.fence(), target.tables), end="")


def _list(changes: list[str], otherwise: str) -> None:
    for line in "\n".join(f"+ {change}" for change in changes).splitlines() or [otherwise]:
        say(line)
