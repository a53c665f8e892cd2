"""The sandbox type `egressgate` for Inspect AI, which finds this package by its entry point."""

from egressgate.integrations.common import needs_extra

with needs_extra("inspect"):
    from egressgate.integrations.inspect_ai.environment import EgressgateConfig, EgressgateEnvironment

__all__ = ["EgressgateConfig", "EgressgateEnvironment"]
