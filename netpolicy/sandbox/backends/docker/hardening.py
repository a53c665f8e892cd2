"""The restrictions on every sandbox, as options for Docker. `compose/sandbox.yaml` has the same for Compose."""

import re
from collections.abc import Sequence
from pathlib import PurePath
from typing import Any

import docker
from docker.types import LogConfig, Ulimit

from egressgate.netpolicy.clients.kit import proxy_variables
from egressgate.netpolicy.docker import engine
from egressgate.netpolicy.docker.network import SandboxNetwork
from egressgate.netpolicy.docker.users import User
from egressgate.netpolicy.package_data import data_path
from egressgate.netpolicy.sandbox.backends.base import BASE_VARIABLES, HOME, SCRATCH, ResourceLimits

_SECCOMP = "compose/seccomp.json"
_INHERITED_BY_PODMAN = (*proxy_variables(""), "ftp_proxy", "FTP_PROXY")
"""Podman passes these on from its own environment, with any password in them."""
_OWNER = re.compile(r"mode=700,uid=\d+,gid=\d+")


def hardened(
    user: User,
    limits: ResourceLimits,
    network: SandboxNetwork | None,
    folders: Sequence[str] = (),
    *,
    has_lasting_home: bool = False,
) -> dict[str, Any]:
    """Return a container's options. `folders` are further places that are to be writable, and in memory."""
    sizes = limits.folder_sizes(*folders, has_lasting_home=has_lasting_home)
    shared_memory = sizes.pop("/dev/shm")
    environment = BASE_VARIABLES | (proxy_variables(f"http://{network.proxy}") if network else {})
    return {
        "user": str(user),
        "read_only": True,
        "cap_drop": ["ALL"],
        "security_opt": ["no-new-privileges=true", f"seccomp={data_path(_SECCOMP).read_text()}"],
        "tmpfs": {place: f"rw,{_access(place, user)},nosuid,nodev,size={size}" for place, size in sizes.items()},
        "shm_size": shared_memory,
        "nano_cpus": int(limits.cpus * 1e9),
        "mem_limit": limits.memory,
        "memswap_limit": limits.memory,  # This limits memory and swap together, so there is no swap.
        "pids_limit": limits.pids,
        "ulimits": [Ulimit(name="core", soft=0, hard=0)],
        "init": True,
        "ipc_mode": "private",
        "network": network.name if network else "none",
        "dns": [network.proxy.host if network and network.fence.dns else "127.0.0.1"],
        "dns_search": ["."],
        "environment": environment,
        "use_config_proxy": False,  # Otherwise Docker's client adds the host's own proxy and its password.
        "working_dir": HOME,
        "entrypoint": [""],
        "healthcheck": {"test": ["NONE"]},
        "log_config": LogConfig(type="none"),  # Output goes to the caller, and cannot fill the host's disk.
    }


def for_engine(client: docker.DockerClient, options: dict[str, Any]) -> dict[str, Any]:
    """Return the same restrictions in the engine's own terms. To the host's files, the sandbox is still its user."""
    if engine.is_podman(client):
        return options | {
            "userns_mode": "keep-id" if engine.is_rootless(client) else "",
            "security_opt": ["no-new-privileges=true", f"seccomp={data_path(_SECCOMP)}"],
            "tmpfs": {
                place: _OWNER.sub("mode=1777", access) + ",notmpcopyup" for place, access in options["tmpfs"].items()
            },
            "environment": dict.fromkeys(_INHERITED_BY_PODMAN, "") | options["environment"],
            "dns": None,
            "dns_search": None,
        }
    if engine.is_rootless(client):  # Only its user 0 is the caller. That has no capabilities here.
        tmpfs = {place: _OWNER.sub("mode=700", access) for place, access in options["tmpfs"].items()}
        return options | {"user": "0:0", "tmpfs": tmpfs}
    return options


def _access(place: str, user: User) -> str:
    """What is built or installed in the home and in TMPDIR must be able to load."""
    if PurePath(place).is_relative_to(HOME):
        return f"exec,mode=700,uid={user.uid},gid={user.gid}"
    return "exec,mode=1777" if place == SCRATCH else "noexec,mode=1777"
