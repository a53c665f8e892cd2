"""The ports that a running proxy has opened for clients that know no proxy. The firewall opens just those."""

from collections.abc import Mapping
from typing import Any

from egressgate.netpolicy.admin_client import AdminClient
from egressgate.netpolicy.firewall.rules import Fence
from egressgate.proxy.common.errors import SetupError
from egressgate.proxy.net.endpoints import parse_endpoint
from egressgate.proxy.policy.destination import parse_address


def with_reported_ports(fence: Fence, answer: Mapping[str, Any]) -> Fence:
    """`answer` is from the admin API's `firewall` route."""
    doors = ((parse_address(host), port) for host, port in map(parse_endpoint, answer.get("doors", ())))
    return fence.with_doors(port for address, port in doors if address == fence.address or address.is_unspecified)


def with_transparent_ports(fence: Fence, admin: AdminClient) -> Fence:
    """With no proxy to ask, there are none."""
    try:
        return with_reported_ports(fence, admin.get("firewall"))
    except SetupError:
        return fence
