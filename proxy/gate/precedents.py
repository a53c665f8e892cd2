"""Tunnels that were let in a moment ago, so that the same client's next one to the same place need not be judged anew.

A precedent decides nothing. It repeats a whole admission, only one that took no approval and spent no budget, and
only while nothing that it rested on can have changed: the gate forgets them all whenever it reviews its connections.
"""

from msgspec import Struct

from egressgate.proxy.audit.chain import Record
from egressgate.proxy.gate.connection import Connection, Permit, Request, Route
from egressgate.proxy.net.resolver import Resolver
from egressgate.proxy.store.tokens import Token

_MOST = 4096


class Precedent(Struct):
    permit: Permit
    record: Record
    bound: Token | None
    """The token that the client's address had."""
    token: Token | None
    until: float

    def repeat(self) -> Permit:
        before = self.permit.passage
        passage = Route(before.destination, before.site, before.addresses, before.upstream)
        return Permit(passage, decision=self.permit.decision, is_web=self.permit.is_web)


class Precedents:
    def __init__(self, resolver: Resolver) -> None:
        self._resolver = resolver
        self._known: dict[object, Precedent] = {}
        self.forget = self._known.clear

    def keep(
        self,
        connection: Connection,
        request: Request,
        bound: Token | None,
        permit: Permit,
        record: Record,
        until: float,
    ) -> None:
        rule, passage = permit.decision.matched, permit.passage
        is_plain = request.call is None and not permit.approval and not (rule and (rule.limits or rule.inspect))
        if is_plain and len(self._known) < _MOST:
            if isinstance(host := passage.destination.host, str) and passage.addresses:
                until = min(until, self._resolver.good_until(host, passage.addresses))
            self._known[connection.client, connection.via, request] = Precedent(
                permit, record, bound, connection.token, until
            )

    def find(self, connection: Connection, request: Request, now: float) -> Precedent | None:
        if request.call is not None:
            return None
        found = self._known.get((connection.client, connection.via, request))
        holds = found and now < found.until and found.bound is connection.token
        return found if found and holds and not (found.token and found.token.revoked) else None
