"""Checking the compose files of a project that the user has not reviewed. Whoever writes one can be root on this host.

Teams commit these files, so they are used with no review as long as they add nothing to the stack that we ship.
"""

import re
from collections.abc import Iterable
from pathlib import Path

import yaml

from egressgate.netpolicy.docker.compose_files import COMPOSE_FILE, Stack
from egressgate.netpolicy.docker.network import default_bridge
from egressgate.proxy.common.errors import SetupError, trying_to
from egressgate.proxy.common.trust import Project
from egressgate.proxy.net.endpoints import parse_endpoint
from egressgate.proxy.policy.destination import parse_address
from egressgate.proxy.policy.load.document import SAFE_LOADER

PROJECT_FILES = ("compose.yaml", "compose.yml", "docker-compose.yaml", "docker-compose.yml")
VARIABLES_FILE = ".env"
_AUTHORS_USER = re.compile(rb"(?<=\$\{EGRESSGATE_USER:-)[1-9]\d*:\d+(?=\})")
_STEERING_VARIABLE = re.compile(rb"\b(?:EGRESSGATE|COMPOSE|DOCKER)_\w+(?=\s*[=:])")
_HARMLESS_VARIABLES = {b"EGRESSGATE_USER", b"EGRESSGATE_NETWORK", b"COMPOSE_PROJECT_NAME"}


def require_ordinary_stack(file: Path, stack: Stack) -> None:
    """Raise if the file would send the admin token off this machine, or aim the firewall at another's bridge."""
    if not parse_address(parse_endpoint(stack.admin).host).is_loopback:
        raise _needs_review(file, "names an admin address that is not on loopback")
    if stack.bridge != default_bridge(stack.network):
        raise _needs_review(file, "names a bridge that is not its network's usual one")


def require_nothing_added(shipped: str, others: Iterable[Path]) -> None:
    """Raise unless Compose would start just the `shipped` stack, from the project's copy of it and these `others`."""
    expected = _parse(_AUTHORS_USER.sub(b"", shipped.encode()))
    if _parse(_AUTHORS_USER.sub(b"", _read(Path(COMPOSE_FILE)))) != expected:
        raise _needs_review(Path(COMPOSE_FILE), "differs from what `egressgate init --compose` writes")
    for file in others:
        if _changes(_parse(_read(file)), expected):
            raise _needs_review(file, "may change the stack's own services or networks")
    if (file := Path(VARIABLES_FILE)).is_file() and (
        names := set(_STEERING_VARIABLE.findall(_read(file))) - _HARMLESS_VARIABLES
    ):
        raise _needs_review(file, f"sets {min(names).decode()}")


def _changes(document: object, stack: object) -> bool:
    """Return whether Compose may merge something of this document into the stack. What we cannot read, it may."""
    if not (isinstance(document, dict) and isinstance(stack, dict)) or "include" in document:
        return True
    for section in ("services", "networks"):
        entries = document.get(section) or {}
        if not isinstance(entries, dict) or any("$" in str(name) or name in stack[section] for name in entries):
            return True
    return False


def _read(file: Path) -> bytes:
    if Project(Path()).leads_out(file):
        raise _needs_review(file, "is a link to a file outside this folder")
    with trying_to(f"read {file}"):
        return file.read_bytes()


def _parse(data: bytes) -> object:
    try:
        return yaml.load(data, SAFE_LOADER)
    except (yaml.YAMLError, ValueError):
        return None


def _needs_review(file: Path, why: str) -> SetupError:
    return SetupError(
        f"{file.absolute()} {why}, and a compose file can do anything on this machine. "
        "Read it, and if you accept it, run `egressgate trust` in this folder."
    )
