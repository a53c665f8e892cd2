"""The compose files of one stack. They are the shipped files, with the stack's settings filled in."""

import json
import re
from ipaddress import IPv4Network
from pathlib import Path
from typing import Any

import msgspec
import yaml
from msgspec import Struct

from egressgate.netpolicy.docker import network
from egressgate.netpolicy.docker.network import parse_name
from egressgate.netpolicy.firewall.rules import parse_bridge
from egressgate.netpolicy.package_data import data_path
from egressgate.proxy.common.errors import SetupError
from egressgate.proxy.net.endpoints import parse_endpoint
from egressgate.proxy.policy.load.document import SAFE_LOADER

COMPOSE_FILE = "egressgate.compose.yaml"
SETTINGS_FILE = "proxy.env"
PROXY = "egressgate-proxy"
GUARD = "egressgate-guard"
_SANDBOX_FILE = "egressgate.sandbox.yaml"
_SECCOMP_FILE = "egressgate.seccomp.json"
FILES = {COMPOSE_FILE: "compose.yaml", _SANDBOX_FILE: "sandbox.yaml", _SECCOMP_FILE: "seccomp.json"}
_VARIABLE = re.compile(r"\$\{EGRESSGATE_(\w+):-[^}]*\}")


class Stack(Struct, frozen=True):
    """The compose file's `x-egressgate` section, by which later commands find the stack."""

    network: str
    bridge: str
    subnet: str
    outside_subnet: str
    admin: str

    def __post_init__(self) -> None:
        parse_name(self.network)
        parse_bridge(self.bridge)
        network.parse_subnet(self.subnet)
        network.parse_subnet(self.outside_subnet)
        parse_endpoint(self.admin)


def find_compose_file(project: Path, state_dir: Path) -> Path | None:
    """Return the project's own file from `init --compose`, or else the one that `up` keeps in the state folder."""
    return next((path for path in (project / COMPOSE_FILE, state_dir / COMPOSE_FILE) if path.is_file()), None)


def read_stack(path: Path) -> Stack:
    try:
        document = yaml.load(path.read_bytes(), SAFE_LOADER)
        return msgspec.convert(document.get("x-egressgate", {}) if isinstance(document, dict) else {}, Stack)
    except (OSError, yaml.YAMLError, msgspec.ValidationError, SetupError) as error:
        raise SetupError(
            f"The x-egressgate section of {path} cannot be read ({' '.join(str(error).split())}). "
            "Mend it, or delete the file and make it again."
        ) from None


def read_services(path: Path) -> dict[str, Any]:
    """Return the services by name, from a file that `read_stack` has accepted."""
    return dict(yaml.load(path.read_bytes(), SAFE_LOADER).get("services") or {})


def render_files(
    folder: Path, stack: Stack, *, policy_dir: str, policy: str, state_dir: str, user: str, portable: bool
) -> dict[str, str]:
    """Return the text of each file, by name.

    With `portable` the files may be committed: a teammate can set EGRESSGATE_USER to their own.
    """
    values = {
        "NETWORK": stack.network,
        "BRIDGE": stack.bridge,
        "SUBNET": stack.subnet,
        "OUTSIDE_SUBNET": stack.outside_subnet,
        "PROXY_ADDRESS": str(network.proxy_of(IPv4Network(stack.subnet))),
        "OUTSIDE_ADDRESS": str(network.proxy_of(IPv4Network(stack.outside_subnet))),
        "ADMIN": stack.admin,
        "POLICY_DIR": policy_dir,
        "POLICY_FILE": policy,
        "STATE_DIR": state_dir,
        "SETTINGS_FILE": f"{state_dir}/{SETTINGS_FILE}",
        "USER": user,
        "SANDBOX_FILE": _SANDBOX_FILE,
        "SECCOMP_FILE": _SECCOMP_FILE if portable else str(folder.absolute() / _SECCOMP_FILE),
    }

    def fill(match: re.Match[str]) -> str:
        if match[1] not in values:
            return match[0]
        value = json.dumps(values[match[1]], ensure_ascii=False)[1:-1].replace("$", "$$")  # Each stands inside quotes.
        return f"${{EGRESSGATE_USER:-{value}}}" if portable and match[1] == "USER" else value

    return {name: _VARIABLE.sub(fill, data_path(f"compose/{source}").read_text()) for name, source in FILES.items()}
