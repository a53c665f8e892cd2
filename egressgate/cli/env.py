"""`env`: a client's settings."""

from pathlib import Path, PurePath
from typing import Annotated

import typer

from egressgate.cli import options
from egressgate.cli.options import Json, parsed, takes
from egressgate.netpolicy.clients.discovery import KitFormat, find_needs, find_proxy, kit_folder, render
from egressgate.netpolicy.clients.kit import MOUNT_POINT, Kit
from egressgate.netpolicy.docker.deployment import Deployment
from egressgate.proxy.common.errors import SetupError
from egressgate.proxy.net.endpoints import Endpoint
from egressgate.proxy.policy.agents import parse_agent
from egressgate.proxy.policy.destination import parse_destination
from egressgate.proxy.server.state_folder import open_trusted_state


@takes(options.deployment)
def env(
    deployment: Deployment,
    form: Annotated[KitFormat, typer.Option("--format", help="What will read it.")] = KitFormat.SHELL,
    proxy: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="Where clients reach the proxy. Default: this folder's.")
    ] = None,
    agent: Annotated[str | None, typer.Option(metavar="NAME", help="Whose rules say what is needed.")] = None,
    token: Annotated[
        str | None, typer.Option(envvar="EGRESSGATE_TOKEN", metavar="TEXT", help="That agent's token.")
    ] = None,
    files: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Where to write the files. Default: in the state folder.")
    ] = None,
    mounted_at: Annotated[
        str | None, typer.Option(metavar="DIR", help=f"Where the client sees them. For compose: {MOUNT_POINT}.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Print the settings that send programs through the proxy, as in: eval "$(egressgate env)"."""
    agent = parsed("--agent", parse_agent, agent)
    if token and not agent:
        raise SetupError("A token belongs to an agent. Name that with --agent.")
    state = open_trusted_state(deployment.settings)
    folder = files or kit_folder(state, agent)
    kit = Kit(
        parsed("--proxy", _parse_proxy, proxy) or find_proxy(deployment),
        find_needs(deployment, agent),
        (agent, token) if agent and token else None,
        PurePath(mounted_at or (MOUNT_POINT if form is KitFormat.COMPOSE else folder.absolute())),
    )
    if not files:
        state.create()
    kit.write(folder)
    print(render(kit, KitFormat.JSON if as_json else form, folder), end="")


def _parse_proxy(text: str) -> Endpoint:
    place = parse_destination(text.removeprefix("http://").removesuffix("/"))
    return Endpoint(str(place.host), place.port)
