"""Knowing which destinations lead back to it, to the sandboxes or to the Docker host."""

import errno
import socket
from collections.abc import Sequence
from contextlib import suppress

from msgspec.structs import replace

from egressgate.proxy.net.dialer import family_of
from egressgate.proxy.net.endpoints import Endpoint
from egressgate.proxy.net.resolver import ResolveError, Resolver
from egressgate.proxy.policy.decision import Decision
from egressgate.proxy.policy.destination import Address, Destination, Host, parse_address
from egressgate.proxy.policy.vetting import NetworkContext


class LocalAddresses:
    def __init__(self, resolver: Resolver, host_gateway: Host, context: NetworkContext) -> None:
        self._resolver = resolver
        self._host_gateway = host_gateway
        self._listening: dict[int, set[Address]] = {}
        self.context = context
        """What holds for every destination."""

    def listening_on(self, endpoint: Endpoint) -> None:
        self._listening.setdefault(endpoint.port, set()).add(parse_address(endpoint.host))

    def no_longer_on(self, endpoint: Endpoint) -> None:
        self._listening.get(endpoint.port, set()).discard(parse_address(endpoint.host))

    def bears_on(self, decision: Decision) -> bool:
        """Return whether a destination needs more than what holds for every one."""
        return decision.port in self._listening or (decision.matched is not None and decision.matched.host_gateway)

    async def context_for(self, decision: Decision, addresses: Sequence[Address]) -> NetworkContext:
        """Return what the policy must know to vet these addresses."""
        if not self.bears_on(decision):
            return self.context
        port = decision.port or 0
        gateway = await self._gateway() if decision.matched and decision.matched.host_gateway else ()
        bound = self._listening.get(port, set())
        everywhere = any(address.is_unspecified for address in bound)
        # A port that a container publishes is also reached at the host's address.
        own = (a for a in addresses if a in bound or (everywhere and (a in gateway or _is_local(a))))
        return replace(self.context, own=frozenset(Destination(address, port) for address in own), host_gateway=gateway)

    async def _gateway(self) -> tuple[Address, ...]:
        if not isinstance(self._host_gateway, str):
            return (self._host_gateway,)
        with suppress(ResolveError):
            return await self._resolver.resolve(self._host_gateway)
        return ()


def _is_local(address: Address) -> bool:
    """Only an address of this machine can be bound. In doubt the answer is yes, which refuses."""
    try:
        with socket.socket(family_of(address), socket.SOCK_DGRAM) as probe:
            probe.bind((str(address), 0))
    except OSError as error:
        return error.errno not in (errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT)
    return True
