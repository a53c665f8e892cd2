"""All that a listener or the HTTP layer's handler may ask of the gate."""

import socket
from typing import Protocol

from egressgate.proxy.common.limits import ConnectionLimits
from egressgate.proxy.gate.connection import Connection, Request
from egressgate.proxy.gate.denials import Denial
from egressgate.proxy.gate.permit import Permit
from egressgate.proxy.policy.decision import Decision
from egressgate.proxy.policy.destination import Destination
from egressgate.proxy.policy.policy import Policy
from egressgate.proxy.policy.refused import Refused


class Gatekeeper(Protocol):
    """The methods that return `Refused` have recorded it, and leave it to their caller to raise."""

    limits: ConnectionLimits

    @property
    def policy(self) -> Policy: ...

    @property
    def is_draining(self) -> bool: ...

    def enter(self, connection: Connection) -> None:
        """Count a new connection, or raise `Refused` if there is no room for it."""

    async def admit(self, connection: Connection, request: Request) -> Permit:
        """Decide on a tunnel or a request, and put the decision on record. Raise `Refused` unless it may pass."""

    def reconsider(self, connection: Connection, permit: Permit, request: Request) -> None:
        """Raise `Refused` unless a request that was changed after its admission is still allowed by the same rule."""

    async def dial(self, permit: Permit, *, plain_http: bool = False) -> socket.socket:
        """Connect along a permit's route. With `plain_http` and an upstream proxy, the socket is to that proxy."""

    def leave(self, connection: Connection) -> None:
        """Close the connection's permits."""

    def refuse(self, connection: Connection, decision: Decision) -> Refused:
        """Refuse a whole connection."""

    def reject(self, connection: Connection, denial: Denial, destination: Destination | None = None) -> Refused:
        """Refuse the way that a client speaks, in the name of `destination`, or else of its tunnel if it has one."""

    def crashed(self, connection: Connection, error: BaseException, destination: Destination | None = None) -> Refused:
        """Report a bug of ours, and refuse the connection for it."""
