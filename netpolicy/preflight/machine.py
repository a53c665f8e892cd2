"""Checks of the engine, its kernel and the host. Each returns what it found, or raises what is wrong."""

import errno
import os
import platform
import shlex
import socket
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import docker
from docker.utils import version_lt

from egressgate.netpolicy.docker import engine
from egressgate.netpolicy.findings import CheckFailed, CheckWarning
from egressgate.netpolicy.firewall import tools
from egressgate.netpolicy.firewall.backend import Tables, choose_backend
from egressgate.netpolicy.firewall.bridge import HOST_WIDE, LOAD_MODULE
from egressgate.proxy.common.errors import SetupError
from egressgate.proxy.net.endpoints import Endpoint

_OLDEST_API = "1.41"  # Docker 20.10, the first with host-gateway.
_SELINUX_MODE = Path("/sys/fs/selinux/enforce")
_CONTAINER_LABELS = (":container_file_t:", ":svirt_sandbox_file_t:")
_INSTALL_DOCKER = "Install Docker Engine from Docker's or your distribution's packages"


def check_engine(version: dict[str, Any], info: dict[str, Any]) -> str:
    number = version.get("Version")
    if str(info.get("DockerRootDir")).startswith("/var/snap/"):
        raise CheckFailed(
            "This Docker engine is a snap. Its confinement stops every container that has no-new-privileges, as all "
            "of ours do. Replace it with the Debian package, which will not have the snap's images and volumes.",
            "sudo snap remove docker && sudo apt-get install docker.io docker-compose-v2",
        )
    if info.get("OSType") == "windows":
        raise CheckFailed("This Docker engine runs Windows containers. Switch it to Linux containers.")
    if _has_security_option(info, "userns"):
        raise CheckFailed(
            "This Docker engine remaps users, so the guard could not change the host's firewall. "
            "Remove userns-remap from /etc/docker/daemon.json, and restart Docker."
        )
    if version_lt(version["ApiVersion"], _OLDEST_API):
        raise CheckFailed(f"Docker {number} is too old: the stack needs 20.10 or later. {_INSTALL_DOCKER}.")
    return f"Docker {number} (API {version['ApiVersion']}) at {engine.address()}"


def check_engine_without_stack() -> str:
    with engine.any_engine() as client:
        engine.require_limits(client)
        kind = ("rootless " * engine.is_rootless(client)) + ("Podman" if engine.is_podman(client) else "Docker")
        return f"{kind} {engine.facts_of(client).get('ServerVersion')} at {engine.address()}, which needs no stack"


def check_kernel(client: docker.DockerClient, info: dict[str, Any]) -> str:
    where = "" if _shares_our_kernel(info) else " Load it in the engine's virtual machine."
    if not engine.has_path(client, HOST_WIDE):
        # Docker Desktop translates paths, so its answer may be about another machine. There the guard will tell.
        raise (CheckWarning if engine.is_desktop(client) else CheckFailed)(
            "The kernel module br_netfilter is not loaded, so no rule would see traffic between two sandboxes. "
            f"Loading it turns filtering on for every bridge of the host, so that is left to you.{where}",
            LOAD_MODULE,
        )
    if not engine.has_path(client, Path("/dev/net/tun")):
        raise CheckWarning(
            f"There is no /dev/net/tun, so some rows of `verify` will be inconclusive.{where}", "sudo modprobe tun"
        )
    return f"Linux {info.get('KernelVersion')} has br_netfilter and tun"


def check_firewall(info: dict[str, Any]) -> str:
    dockers = f"Docker uses {(info.get('FirewallBackend') or {}).get('Driver', 'iptables')}"
    if not tools.is_privileged():
        return f"{dockers}; the guard writes the rules, and commands take its word"
    try:
        tools.run("ip", "-Version")
        return f"{dockers}; root's commands read the rules with {choose_backend(Tables.AUTO).name}"
    except SetupError as error:
        raise CheckWarning(f"`up` works, but root's `run` and `verify` read the rules themselves: {error}") from None


def check_mounts(client: docker.DockerClient, info: dict[str, Any], paths: Iterable[Path]) -> str:
    """Check that the engine sees these paths, and that containers may use them. One may be yet to be made."""
    existing = list(dict.fromkeys(_nearest_existing(path) for path in paths))
    for path in existing:
        if not engine.has_path(client, path):
            raise CheckFailed(
                f"The Docker engine cannot see {path}. It is in a virtual machine or a container that does not share "
                "that folder. Share the folder with it, or move to one that is shared, such as your home folder."
            )
    folders = list(dict.fromkeys(path if path.is_dir() else path.parent for path in existing))
    if _has_security_option(info, "selinux") and not _selinux_is_permissive():
        _check_labels(folders)
    return f"the engine can mount {' and '.join(map(str, folders))}"


def require_free_port(admin: Endpoint) -> None:
    family = socket.AF_INET6 if ":" in admin.host else socket.AF_INET
    try:
        socket.create_server(admin, family=family).close()
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise CheckFailed(
                f"The admin port {admin} is taken, perhaps by `egressgate serve` or by another stack. "
                "Stop that, or choose another with --admin."
            ) from None


def _check_labels(folders: list[Path]) -> None:
    unlabelled = [folder for folder in folders if not any(label in _label_of(folder) for label in _CONTAINER_LABELS)]
    if not unlabelled:
        raise CheckWarning(
            "SELinux confines containers: a folder that you give to `run` needs the label container_file_t too."
        )
    detail = f"SELinux keeps containers from reading {' and '.join(map(str, unlabelled))}."
    if any(Path.home().is_relative_to(folder) for folder in unlabelled):  # Relabelling a home folder breaks logins.
        raise CheckFailed(f"{detail} Move the policy to a folder of its own, which can be labelled for containers.")
    raise CheckFailed(detail, shlex.join(["sudo", "chcon", "-R", "-t", "container_file_t", *map(str, unlabelled)]))


def _label_of(path: Path) -> str:
    """Return a path's SELinux label. A file system with no labels cannot be relabelled, so it counts as labelled."""
    try:
        return os.getxattr(path, "security.selinux").decode(errors="replace")
    except (OSError, AttributeError):
        return _CONTAINER_LABELS[0]


def _selinux_is_permissive() -> bool:
    return _SELINUX_MODE.exists() and _SELINUX_MODE.read_text().strip() == "0"


def _nearest_existing(path: Path) -> Path:
    return next(step for step in (path, *path.parents) if os.path.exists(step))  # noqa: PTH110


def _has_security_option(info: dict[str, Any], name: str) -> bool:
    return any(f"name={name}" in option.split(",") for option in info.get("SecurityOptions") or ())


def _shares_our_kernel(info: dict[str, Any]) -> bool:
    return info.get("KernelVersion") == platform.release()
