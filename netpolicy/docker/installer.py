"""Installing and removing containment: as root, or by a short-lived container for the unit that holds it at boot.

The rules go in before the network exists and come out after it is gone, so no container ever runs unfenced. An install
that fails takes back what it added.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from pathlib import Path

import docker
import docker.errors
from docker.types import Mount

from egressgate.netpolicy.docker import engine
from egressgate.netpolicy.docker.image import IMAGE
from egressgate.netpolicy.docker.network import SandboxNetwork, create_network, remove_if_ours
from egressgate.netpolicy.docker.status import members
from egressgate.netpolicy.firewall.backend import RulesBackend, Tables
from egressgate.netpolicy.firewall.firewall import Firewall, Survey, families, remove_rules, render_unit
from egressgate.netpolicy.firewall.rules import Family, FirewallSpec, chain_name, hook
from egressgate.proxy.common.errors import SetupError
from egressgate.proxy.common.text import printable

_UNITS = "/etc/systemd/system"
_WRITE = """
printf %s "$1" > ".$0"; sync ".$0"; mv ".$0" "$0"
mkdir -p docker.service.requires; ln -sf "../$0" docker.service.requires/; sync -f .
"""
_REMOVE = 'rm -f "docker.service.requires/$0" "$0"'
_NEEDED = ("ip", "iptables-restore", "ip6tables-restore")


def changes(fence: FirewallSpec, survey: Survey | None, network: SandboxNetwork | None) -> Iterator[str]:
    """Describe what an install would change. With no survey, assume that no rule is installed."""
    for family in survey.to_write if survey else families():
        yield _describe_rules(fence, family)
    creating = network is not None and not network.exists
    if network and creating:
        yield f"create the internal Docker network {network.name}: {network.subnet} on the bridge {network.bridge}"
    if creating or survey is None or survey.lacks_flags:
        yield f"turn on filtering for the bridge {fence.bridge}"


def install_rules(firewall: Firewall, *, early: bool = False) -> None:
    """Install the rules for a bridge. With `early`, the bridge need not exist yet."""
    with ExitStack() as undo:
        survey = _apply(firewall, undo)
        if survey.bridge is None and not early:
            raise SetupError(
                f"There is no bridge {firewall.fence.bridge} here, so rules would protect nothing. "
                "Check the name, or add --early if it is made later."
            )
        _require_no_drift(survey)
        undo.pop_all()


def install_network(
    client: docker.DockerClient, network: SandboxNetwork, firewall: Firewall, prove: Callable[[], object]
) -> None:
    """Create or adopt the network, and install its rules. `prove` runs last, and everything is undone if it raises."""
    with ExitStack() as undo:
        _apply(firewall, undo)
        if not network.exists:
            create_network(client, network)
            undo.callback(remove_if_ours, client, network.name)
        survey = firewall.repair(firewall.survey())
        if survey.bridge is None:
            raise SetupError(
                "The Docker engine's bridges are not on this host (it is in a virtual machine or another namespace), "
                "so rules here would protect nothing. Use `egressgate up`, whose guard runs beside the engine."
            )
        _require_no_drift(survey)
        prove()
        undo.pop_all()


def remove_network(client: docker.DockerClient, network: SandboxNetwork, backend: RulesBackend) -> None:
    if names := sorted(container.name for container in members(client, network.name)):
        raise SetupError(f"Without the rules, these would be unfenced: {', '.join(names)}. Stop them first.")
    remove_if_ours(client, network.name)
    remove_rules(network.bridge, backend)


def _apply(firewall: Firewall, undo: ExitStack) -> Survey:
    before = firewall.survey()

    def roll_back(family: Family) -> None:
        with suppress(SetupError):
            firewall.backend.remove(firewall.fence.bridge, family)

    for family, installed in before.installed.items():
        if not installed.chain_exists:  # Rules that were there before stay, whatever happens.
            undo.callback(roll_back, family)
    return firewall.repair(before)


def _require_no_drift(survey: Survey) -> None:
    if drift := survey.drift if survey.bridge else list(survey.rule_drift.values()):
        raise SetupError(f"The firewall could not be made sound: {'; '.join(item.detail for item in drift)}.")


def _describe_rules(fence: FirewallSpec, family: Family) -> str:
    rules = [
        f"-I PREROUTING 1 {hook(fence.bridge)}",
        *(f"-A {chain_name(fence.bridge)} {rule}" for rule in fence.rules(family)),
    ]
    return "\n    ".join([f"write the {family} rules in the mangle table:", *rules])


def install_unit(client: docker.DockerClient, fence: FirewallSpec) -> None:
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
