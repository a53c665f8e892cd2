"""egressgate's Python API. `__all__` is all of it."""

import time
from collections.abc import Iterable
from importlib import import_module

from egressgate.proxy.common.errors import EgressError
from egressgate.proxy.common.version import __version__ as __version__

TYPE_CHECKING = False  # Importing `typing` would add a tenth to the time of `sandbox exec`.

__all__ = [
    "AsyncSandbox",
    "Change",
    "Changes",
    "Decision",
    "EgressError",
    "OutputLost",
    "Policy",
    "PolicyError",
    "Refusal",
    "RunningCommand",
    "RunningSandbox",
    "Sandbox",
    "SandboxResult",
    "TooLarge",
    "explain",
    "load_policy",
]

# These are imported at first use, so that work on a policy does not wait for the sandboxes, nor they for it.
_LAZY = {
    "AsyncSandbox": "egressgate.netpolicy.sandbox.asynchronous",
    "Change": "egressgate.netpolicy.sandbox.change_report",
    "Changes": "egressgate.netpolicy.sandbox.changes",
    "Decision": "egressgate.proxy.policy.decision",
    "OutputLost": "egressgate.netpolicy.sandbox.command",
    "Policy": "egressgate.proxy.policy.policy",
    "PolicyError": "egressgate.proxy.policy.load.problems",
    "Refusal": "egressgate.netpolicy.sandbox.refusals",
    "RunningCommand": "egressgate.netpolicy.sandbox.command",
    "RunningSandbox": "egressgate.netpolicy.sandbox.running",
    "Sandbox": "egressgate.netpolicy.sandbox.sandbox",
    "SandboxResult": "egressgate.netpolicy.sandbox.command",
    "TooLarge": "egressgate.netpolicy.sandbox.archives",
    "load_policy": "egressgate.proxy.policy.load.loader",
}

if TYPE_CHECKING:
    from egressgate.netpolicy.sandbox.archives import TooLarge
    from egressgate.netpolicy.sandbox.asynchronous import AsyncSandbox
    from egressgate.netpolicy.sandbox.change_report import Change
    from egressgate.netpolicy.sandbox.changes import Changes
    from egressgate.netpolicy.sandbox.command import OutputLost, RunningCommand, SandboxResult
    from egressgate.netpolicy.sandbox.refusals import Refusal
    from egressgate.netpolicy.sandbox.running import RunningSandbox
    from egressgate.netpolicy.sandbox.sandbox import Sandbox
    from egressgate.proxy.policy.decision import Decision
    from egressgate.proxy.policy.load.loader import load_policy
    from egressgate.proxy.policy.load.problems import PolicyError
    from egressgate.proxy.policy.policy import Policy
else:  # A type checker that saw __getattr__ would accept any misspelt name.

    def __getattr__(name: str) -> object:
        if name not in _LAZY:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(_LAZY[name]), name)

    def __dir__() -> list[str]:
        return [*globals(), *_LAZY]


def explain(
    policy: "Policy",
    target: str,
    *,
    addresses: Iterable[str] = (),
    agent: str | None = None,
    method: str | None = None,
    operation: str | None = None,
    taints: Iterable[str] = (),
) -> "Decision":
    """Decide on `host:port` or a URL, now and with no DNS.

    `addresses` are what the name resolves to, and `operation` is what the content asks for, as in "tool:deploy".
    """
    return policy.explain(
        target, time.time(), addresses, agent=agent, method=method, operation=operation, taints=taints
    )
