"""Whether an address may be dialled under a decision."""

from ipaddress import IPv4Network

from msgspec import Struct

from egressgate.proxy.policy.addresses import Kind, Network, address_forms, classify, within
from egressgate.proxy.policy.decision import Decision, Reason, Verdict
from egressgate.proxy.policy.destination import Address, Destination


class NetworkContext(Struct, frozen=True):
    """What a running proxy knows about where it stands. Offline, nothing is known."""

    own: frozenset[Destination] = frozenset()
    """Address-and-port pairs that lead back to the proxy."""
    sandboxes: tuple[Network, ...] = ()
    host_gateway: tuple[Address, ...] = ()
    fake_addresses: tuple[Network, ...] = ()
    """Where a VPN's resolver puts every name. Such an address stands for the name, and is no place of its own."""


OFFLINE = NetworkContext()
FAKE_IP_RANGE = IPv4Network("198.18.0.0/15")
"""Reserved for benchmarks, and so what VPNs take their stand-in addresses from."""


def vet(decision: Decision, address: Address, port: int, site: NetworkContext) -> Decision | None:
    """The refusal that this address earns, if any."""
    kind, rule = classify(address), decision.matched
    if kind is Kind.METADATA:
        reason, why = (
            Reason.METADATA_ADDRESS,
            "is a link-local or cloud metadata address. No rule can allow it.",
        )
    elif kind is Kind.NOT_A_HOST:
        reason, why = Reason.FORBIDDEN_ADDRESS, "is not the address of one host. No rule can allow it."
    elif site.own and Destination(address, port) in site.own:
        reason, why = Reason.FORBIDDEN_ADDRESS, f"with port {port} is the proxy itself. No rule can allow it."
    elif site.sandboxes and any(within(face, site.sandboxes) for face in address_forms(address)):
        reason, why = Reason.FORBIDDEN_ADDRESS, "is on a sandbox network. No rule can allow it."
    elif (
        kind is Kind.PUBLIC
        or decision.verdict is Verdict.DENY
        or (within(address, site.fake_addresses) and decision.host != str(address))
    ):
        return None
    elif rule is None:
        reason, why = (
            Reason.PRIVATE_ADDRESS,
            "is not public. Allow the name, with that address in `resolves_to`.",
        )
    elif rule.names(address) or (rule.host_gateway and address in site.host_gateway):
        return None
    else:
        reason = Reason.PRIVATE_ADDRESS
        why = f"is not public. If that is expected, add it or its range to `resolves_to` in rule {rule.id}."
    if reason is Reason.PRIVATE_ADDRESS and address in FAKE_IP_RANGE and decision.host != str(address):
        why += f" If a VPN answers every name from this range, start the proxy with --fake-ip-range {FAKE_IP_RANGE}."
    return decision.overruled(reason, f"{address} {why}", address=str(address))
