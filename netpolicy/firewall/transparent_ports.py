"""Asking a running proxy for its transparent ports, so that the firewall opens just those."""

from collections.abc import Mapping
from typing import Any

from egressgate.netpolicy.admin_client import AdminClient
from egressgate.netpolicy.firewall.rules import Fence
from egressgate.proxy.common.errors import SetupError
from egressgate.proxy.net.endpoints import parse_endpoint
from egressgate.proxy.policy.destination import parse_address


def with_reported_ports(fence: Fence, answer: Mapping[str, Any]) -> Fence:
    """Return the fence with the ports in `answer`, which comes from the admin API's `firewall` route."""
    transparent_ports = ((parse_address(host), port) for host, port in map(parse_endpoint, answer["doors"]))
    return fence.with_ports(
        port for address, port in transparent_ports if address == fence.address or address.is_unspecified
    )


def with_transparent_ports(fence: Fence, admin: AdminClient) -> Fence:
    """Return the fence with the proxy's transparent ports, or unchanged if the proxy cannot be asked."""
    try:
        return with_reported_ports(fence, admin.get("firewall"))
    except SetupError:
        return fence
