"""Finding the kit for this folder's proxy, running or not, and writing it in the format of whatever will read it."""

import json
import shlex
from contextlib import suppress
from enum import StrEnum, auto
from ipaddress import IPv4Network
from pathlib import Path

import yaml

from egressgate.netpolicy.admin_client import NoAnswer
from egressgate.netpolicy.clients.kit import APT_FILE, APT_MOUNT_POINT, Kit, ask_needs
from egressgate.netpolicy.docker import network
from egressgate.netpolicy.docker.compose_files import Stack
from egressgate.netpolicy.docker.deployment import Deployment
from egressgate.netpolicy.docker.network import PROXY_PORT
from egressgate.proxy.common.certificates import OPERATORS_ROOTS
from egressgate.proxy.common.errors import SetupError
from egressgate.proxy.common.state import StateDir, write_public
from egressgate.proxy.net.endpoints import Endpoint, parse_endpoint
from egressgate.proxy.policy.destination import parse_address
from egressgate.proxy.policy.needs import ClientNeeds, needs_of

_COMPOSE_VARIABLES = "sandbox.env"


class KitFormat(StrEnum):
    SHELL = auto()
    DOTENV = auto()
    COMPOSE = auto()
    JSON = auto()
    APT = auto()
    SSH = auto()
    NSS = auto()


def render(kit: Kit, form: KitFormat, folder: Path) -> str:
    """Return the kit as text. `folder` is where the kit's files are on this machine."""
    match form:
        case KitFormat.SHELL:
            return "".join(f"export {name}={shlex.quote(value)}\n" for name, value in kit.variables.items())
        case KitFormat.DOTENV:  # Values are not quoted, because `docker run --env-file` would keep the quotes.
            return "".join(f"{name}={value}\n" for name, value in kit.variables.items())
        case KitFormat.COMPOSE:
            mounts = {folder.absolute(): kit.folder, folder.absolute() / APT_FILE: APT_MOUNT_POINT}
            volumes = [
                {"type": "bind", "source": str(source).replace("$", "$$"), "target": str(target), "read_only": True}
                for source, target in mounts.items()
            ]
            return yaml.safe_dump({"environment": kit.variables, "volumes": volumes}, sort_keys=False, width=1000)
        case KitFormat.JSON:
            return json.dumps(kit.variables) + "\n"
        case KitFormat.APT:
            return kit.apt_conf
        case KitFormat.SSH:
            return kit.ssh_config
        case KitFormat.NSS:
            return kit.nss_module


def kit_folder(state: StateDir, agent: str | None = None) -> Path:
    """Return the folder for an agent's kit. Each agent has its own, since apt's file holds the token."""
    return state.path / (f"client-{agent}" if agent else "client")


def find_proxy(deployment: Deployment) -> Endpoint:
    if running := deployment.state.runtime_info():
        listening = parse_endpoint(running.listen)
        return Endpoint("127.0.0.1", listening.port) if parse_address(listening.host).is_unspecified else listening
    return _proxy_of(deployment.stack) if deployment.stack else deployment.settings.listen


def find_needs(deployment: Deployment, agent: str | None) -> ClientNeeds:
    """Return what the agent needs under the running proxy's policy, or else under the policy in this folder."""
    with suppress(NoAnswer):
        return ask_needs(deployment.admin, agent)
    if not deployment.settings.policy.exists():
        return ClientNeeds()
    bundle = roots = ""
    with suppress(OSError):
        bundle = deployment.state.ca_bundle.read_text()
        roots = deployment.state.origin_roots.read_text()
    needs = needs_of(deployment.settings.load_policy(), agent, bundle, roots if OPERATORS_ROOTS in roots else None)
    if needs.ca_bundle == "":
        raise SetupError("A rule inspects, so clients need the proxy's CA, which its first start makes. Start it.")
    return needs


def write_for_compose(state: StateDir, stack: Stack, needs: ClientNeeds | None = None) -> None:
    """Write the kit that `sandbox.yaml` reads. Compose needs it before the proxy runs, so `needs` may come later."""
    folder, kit = kit_folder(state), Kit(_proxy_of(stack), needs or ClientNeeds())
    if needs or not (folder / _COMPOSE_VARIABLES).exists():
        kit.write(folder)
        write_public(folder / _COMPOSE_VARIABLES, render(kit, KitFormat.DOTENV, folder).encode())


def _proxy_of(stack: Stack) -> Endpoint:
    return Endpoint(str(network.proxy_of(IPv4Network(stack.subnet))), PROXY_PORT)
