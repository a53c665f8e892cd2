"""Checking that a resolved address may be dialled under a decision."""

from collections.abc import Sequence
from ipaddress import IPv4Network

from msgspec import Struct
from msgspec.structs import replace

from egressgate.proxy.policy.addresses import AddressKind, Network, classify, leads_into, within
from egressgate.proxy.policy.decision import Decision, Reason, Verdict
from egressgate.proxy.policy.destination import Address, Destination


class NetworkContext(Struct, frozen=True):
    """What a running proxy knows about its own network. Offline, nothing is known."""

    own: frozenset[Destination] = frozenset()
    """Address-and-port pairs that lead back to the proxy."""
    sandboxes: tuple[Network, ...] = ()
    host_gateway: tuple[Address, ...] = ()
    fake_addresses: tuple[Network, ...] = ()
    """The ranges from which a VPN's resolver answers every name. Such an address only stands for the name."""


OFFLINE = NetworkContext()
FAKE_IP_RANGE = IPv4Network("198.18.0.0/15")
"""This range is reserved for benchmarks, so VPNs take their fake addresses from it."""


def vet(decision: Decision, addresses: Sequence[Address], port: int, context: NetworkContext) -> Decision:
    """Return a refusal if any of the addresses may not be dialled, and the same decision if all may."""
    refusals = [refusal for address in addresses if (refusal := _vet_one(decision, address, port, context))]
    if not refusals:
        return decision
    # The refusal's advice must be enough. So it covers every address, and is not given if one can never be allowed.
    if final := [refusal for refusal in refusals if refusal.reason is not Reason.PRIVATE_ADDRESS]:
        return final[0]
    unlisted = tuple(str(refusal.address) for refusal in refusals)
    more = f" The name has {len(unlisted)} such addresses." if len(unlisted) > 1 else ""
    return replace(refusals[0], unlisted=unlisted, detail=refusals[0].detail + more)


def _vet_one(decision: Decision, address: Address, port: int, context: NetworkContext) -> Decision | None:
    kind, rule = classify(address), decision.matched
    if kind is AddressKind.METADATA:
        reason, why = (
            Reason.METADATA_ADDRESS,
            "is a link-local or cloud metadata address. No rule can allow it.",
        )
    elif kind is AddressKind.NOT_A_HOST:
        reason, why = Reason.FORBIDDEN_ADDRESS, "is not the address of one host. No rule can allow it."
    elif context.own and Destination(address, port) in context.own:
        reason, why = Reason.FORBIDDEN_ADDRESS, f"with port {port} is the proxy itself. No rule can allow it."
    elif context.sandboxes and leads_into(address, context.sandboxes):
        reason, why = Reason.FORBIDDEN_ADDRESS, "is on a sandbox network. No rule can allow it."
    elif (
        kind is AddressKind.PUBLIC
        or decision.verdict is Verdict.DENY
        or (context.fake_addresses and within(address, context.fake_addresses) and decision.host != str(address))
    ):
        return None
    elif rule is None and decision.host == str(address):
        reason, why = Reason.PRIVATE_ADDRESS, "is not public, so it needs a rule under `allow`."
    elif rule is None or rule.public:
        reason, why = (
            Reason.PRIVATE_ADDRESS,
            "is not public. Allow the name, with that address in `resolves_to`.",
        )
    elif rule.names(address) or (rule.host_gateway and address in context.host_gateway):
        return None
    else:
        reason = Reason.PRIVATE_ADDRESS
        why = f"is not public. If that is expected, add it or its range to `resolves_to` in rule {rule.id}."
    if reason is Reason.PRIVATE_ADDRESS and address in FAKE_IP_RANGE and decision.host != str(address):
        why += f" If a VPN answers every name from this range, start the proxy with --fake-ip-range {FAKE_IP_RANGE}."
    return decision.overruled(reason, f"{address} {why}", address=str(address))
