"""Writing a kit in the format of the program that will read it."""

import json
import shlex
from enum import StrEnum, auto
from pathlib import Path

import yaml

from egressgate.netpolicy.clients.kit import APT_FILE, APT_MOUNT_POINT, Kit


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
