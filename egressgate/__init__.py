"""egressgate's Python API. `__all__` is all of it."""

import time
from collections.abc import Iterable

from netpolicy.sandbox.refusals import Refusal
from netpolicy.sandbox.sandbox import Sandbox, SandboxResult
from proxy.errors import EgressError
from proxy.policy.decision import Decision
from proxy.policy.loader import load_policy
from proxy.policy.policy import Policy
from proxy.policy.problems import PolicyError

__all__ = [
    "Decision",
    "EgressError",
    "Policy",
    "PolicyError",
    "Refusal",
    "Sandbox",
    "SandboxResult",
    "explain",
    "load_policy",
]


def explain(
    policy: Policy, target: str, *, addresses: Iterable[str] = (), agent: str | None = None, method: str | None = None
) -> Decision:
    """Decide on `host:port` or a URL, now and with no DNS. `addresses` are what the name resolves to."""
    return policy.explain(target, time.time(), addresses, agent=agent, method=method)
