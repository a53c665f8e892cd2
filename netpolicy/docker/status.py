"""Checking a bridge's firewall for drift. Root reads the rules itself, and others rely on the guard's last report."""

from contextlib import suppress

import docker
import msgspec

from egressgate.netpolicy.admin_client import AdminClient
from egressgate.netpolicy.docker.members import leaking_neighbours
from egressgate.netpolicy.docker.network import Network
from egressgate.netpolicy.firewall import tools
from egressgate.netpolicy.firewall.backend import Tables, choose_backend
from egressgate.netpolicy.firewall.bridge import find_bridge
from egressgate.netpolicy.firewall.firewall import Firewall
from egressgate.netpolicy.firewall.rules import Fence
from egressgate.netpolicy.firewall.transparent_ports import with_transparent_ports
from egressgate.proxy.common.errors import SetupError
from egressgate.proxy.common.guard_reports import MAX_AGE, MOST_SIGHTINGS, Drift, DriftKind, ReceivedReport, Sightings


def firewall_drift(fence: Fence, admin: AdminClient, tables: Tables = Tables.AUTO) -> list[Drift]:
    # Root may not see the bridge either, as from inside a dev container.
    if not tools.is_privileged() or not find_bridge(fence.bridge):
        return reported_drift(fence, admin)
    seen = Firewall(with_transparent_ports(fence, admin), choose_backend(tables)).survey().drift
    if seen and all(
        drift.kind is DriftKind.UNKNOWN for drift in seen
    ):  # The guard's iptables may be able to show more.
        reported = reported_drift(fence, admin)
        return seen + reported if reported else []
    return seen


def reported_drift(fence: Fence, admin: AdminClient) -> list[Drift]:
    """Return the drift in the guard's last report. If there is no fresh report, that is drift too."""
    try:
        received = msgspec.convert(admin.get("firewall")["guards"], list[ReceivedReport])
    except SetupError as error:
        return [
            Drift(
                DriftKind.UNKNOWN,
                f"the rules for {fence.bridge} cannot be seen from here, and no guard vouches for them. {error}",
            )
        ]
    for guard in received:
        if (guard.report.bridge, guard.report.proxy) == (fence.bridge, fence.proxy) and guard.age < MAX_AGE:
            return guard.report.drift
    return [Drift(DriftKind.UNKNOWN, f"no guard has reported on {fence.bridge} in the last {MAX_AGE:g} s")]


def network_drift(network: Network, admin: AdminClient, tables: Tables = Tables.AUTO) -> list[Drift]:
    """Return the drift of both the Docker network and its firewall."""
    return network.drift + firewall_drift(network.fence, admin, tables)


def require_contained_neighbours(client: docker.DockerClient, network: Network, admin: AdminClient) -> None:
    """Refuse to join a container that could take a sandbox's traffic, or carry it out. The guard cannot see those."""
    if drift := leaking_neighbours(client, network):
        with suppress(SetupError):
            admin.call("POST", "firewall/sightings", Sightings(network.bridge, drift[:MOST_SIGHTINGS]))
        raise SetupError(f"The network {network.name} is not fenced: {'; '.join(each.detail for each in drift)}.")
