"""egressgate's Python API. `__all__` is all of it."""

import time
from collections.abc import Iterable
from importlib import import_module
from typing import TYPE_CHECKING

from egressgate.proxy.common.errors import EgressError
from egressgate.proxy.policy.decision import Decision
from egressgate.proxy.policy.load.loader import load_policy
from egressgate.proxy.policy.load.problems import PolicyError
from egressgate.proxy.policy.policy import Policy

__version__ = "0.2.0"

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

# These are imported at first use, so that working on a policy does not wait for Docker's client library.
_LAZY = {
    "Refusal": "egressgate.netpolicy.sandbox.refusals",
    "Sandbox": "egressgate.netpolicy.sandbox.sandbox",
    "SandboxResult": "egressgate.netpolicy.sandbox.sandbox",
}

if TYPE_CHECKING:
    from egressgate.netpolicy.sandbox.refusals import Refusal
    from egressgate.netpolicy.sandbox.sandbox import Sandbox, SandboxResult
else:  # A type checker that saw __getattr__ would accept any misspelt name.

    def __getattr__(name: str) -> type:
        if name not in _LAZY:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(_LAZY[name]), name)

    def __dir__() -> list[str]:
        return [*globals(), *_LAZY]


def explain(
    policy: Policy, target: str, *, addresses: Iterable[str] = (), agent: str | None = None, method: str | None = None
) -> Decision:
    """Decide on `host:port` or a URL, now and with no DNS. `addresses` are what the name resolves to."""
    return policy.explain(target, time.time(), addresses, agent=agent, method=method)
