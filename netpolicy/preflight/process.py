"""Checks of whether this machine can run sandboxes with no Docker."""

from egressgate.netpolicy.findings import CheckWarning
from egressgate.netpolicy.sandbox.backends.process import bubblewrap, limits


def check_sandbox() -> str:
    return f"{bubblewrap.check()} can make a sandbox for --backend process"


def check_limits() -> str:
    if lacking := limits.unenforceable():
        raise CheckWarning(f"Sandboxes will have {limits.describe(lacking)}")
    return "the limits on CPU, memory and processes can be enforced"
