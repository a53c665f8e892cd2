"""Keeping the firewall's unit on the engine's host, by a short-lived container, so that `up` needs no root."""

from pathlib import Path

import docker
import docker.errors
from docker.types import Mount

from egressgate.netpolicy.docker import engine
from egressgate.netpolicy.docker.image import IMAGE
from egressgate.netpolicy.firewall.backend import Tables
from egressgate.netpolicy.firewall.rules import Fence
from egressgate.netpolicy.firewall.systemd_unit import render_unit
from egressgate.proxy.common.errors import SetupError
from egressgate.proxy.common.text import printable

_UNITS = "/etc/systemd/system"
_WRITE = """
printf %s "$1" > ".$0"; sync ".$0"; mv ".$0" "$0"
mkdir -p docker.service.requires; ln -sf "../$0" docker.service.requires/; sync -f .
"""
_REMOVE = 'rm -f "docker.service.requires/$0" "$0"'
_NEEDED = ("ip", "iptables-restore", "ip6tables-restore")


def install_unit(client: docker.DockerClient, fence: Fence) -> None:
    """Have the rules restored before Docker starts. A host without systemd is left alone."""
    if not _has_systemd(client):
        return
    for program in _NEEDED:  # A unit that cannot run would keep Docker from starting.
        if not any(engine.has_path(client, Path(place, program)) for place in ("/usr/sbin", "/usr/bin", "/sbin")):
            raise SetupError(f"The host has no {program}, which must restore the firewall at boot. Install it.")
    _in_units_folder(client, _WRITE, fence.bridge, render_unit(fence, Tables.AUTO))


def remove_unit(client: docker.DockerClient, bridge: str) -> None:
    if _has_systemd(client):
        _in_units_folder(client, _REMOVE, bridge)


def _has_systemd(client: docker.DockerClient) -> bool:
    return engine.has_path(client, Path("/run/systemd/system"))


def _in_units_folder(client: docker.DockerClient, script: str, bridge: str, *arguments: str) -> None:
    try:
        client.containers.run(
            IMAGE,
            ["-ec", script, f"egressgate-firewall-{bridge}.service", *arguments],
            entrypoint=["sh"],
            user="0:0",
            network_mode="none",
            cap_drop=["ALL"],
            security_opt=["label=disable"],
            mounts=[Mount("/units", _UNITS, "bind")],
            working_dir="/units",
            remove=True,
        )
    except docker.errors.ContainerError as error:
        raise SetupError(
            f"Cannot write in {_UNITS}, so a reboot would leave sandboxes unfenced: {printable(str(error.stderr))}. "
            "Make it writable, or run `up --no-boot-unit` and install the output of `egressgate net unit` yourself."
        ) from None
