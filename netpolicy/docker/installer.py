"""Installing and removing containment, as root.

The rules go in before the network exists and come out after it is gone, so no container ever runs unfenced. An
install that fails takes back what it added.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress

import docker

from egressgate.netpolicy.docker.members import members
from egressgate.netpolicy.docker.network import Network, create_network, remove_if_ours
from egressgate.netpolicy.firewall.backend import Backend
from egressgate.netpolicy.firewall.firewall import Firewall, Survey, families, remove_rules
from egressgate.netpolicy.firewall.rules import Family, Fence, chain_name, hook
from egressgate.proxy.common.errors import SetupError


def changes(fence: Fence, survey: Survey | None, network: Network | None) -> Iterator[str]:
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
    client: docker.DockerClient, network: Network, firewall: Firewall, prove: Callable[[], object]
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


def remove_network(client: docker.DockerClient, network: Network, backend: Backend) -> None:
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


def _describe_rules(fence: Fence, family: Family) -> str:
    rules = [
        f"-I PREROUTING 1 {hook(fence.bridge)}",
        *(f"-A {chain_name(fence.bridge)} {rule}" for rule in fence.rules(family)),
    ]
    return "\n    ".join([f"write the {family} rules in the mangle table:", *rules])
