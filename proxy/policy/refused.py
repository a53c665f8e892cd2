"""The exception that carries a refusal to whoever must tell the client."""

from egressgate.proxy.common.errors import EgressError
from egressgate.proxy.policy.decision import Decision


class Refused(EgressError):
    """The traffic goes no further. Whoever catches this only tells the client: it is already on record."""

    def __init__(self, decision: Decision) -> None:
        super().__init__(decision.reason)
        self.decision = decision
