"""The scopes of the admin API."""

from egressgate.proxy.policy.agents import parse_agent_pattern

READ, APPROVE, ISSUE, REPORT, ALL = "read", "approve", "issue:", "report", "all"


def parse_scope(text: str) -> str:
    if text.startswith(ISSUE):
        return ISSUE + parse_agent_pattern(text.removeprefix(ISSUE))
    if text not in (READ, APPROVE, REPORT, ALL):
        raise ValueError(f"a scope is {READ}, {APPROVE}, {ISSUE}PATTERN, {REPORT} or {ALL}")
    return text
