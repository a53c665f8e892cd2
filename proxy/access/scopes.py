"""The scopes of the admin API, and the agents that each reaches.

A scope is an action, which may be limited to some agents: `read`, `read:ml-*` or `read:team=ml`.
"""

from collections.abc import Collection, Iterable, Mapping

from msgspec import Struct

from egressgate.proxy.policy.agents import ANONYMOUS, covers, parse_agent_pattern
from egressgate.proxy.policy.teams import Team, parse_team_name

READ, APPROVE, HALT, CLEAR, ISSUE, REPORT, ALL = "read", "approve", "halt", "clear", "issue", "report", "all"
SYNTAX = "read, approve, halt or clear, alone or with :PATTERN or :team=NAME; issue with one of those; report; or all"
_TEAM = "team="


class Reach(Struct, frozen=True):
    """The agents for which an admin may do something."""

    patterns: tuple[str, ...] | None
    """None means everything, including anonymous clients and what concerns no agent."""

    def has(self, agent: str | None) -> bool:
        """Return whether it includes this agent, or every agent that this pattern matches."""
        return self.patterns is None or (agent is not None and agent != ANONYMOUS and covers(self.patterns, agent))


def parse_scope(text: str) -> str:
    action, colon, limit = text.partition(":")
    if action not in (READ, APPROVE, HALT, CLEAR, *((ISSUE,) if colon else (REPORT, ALL))):
        raise ValueError(f"a scope is {SYNTAX}")
    if limit.startswith(_TEAM):
        parse_team_name(limit.removeprefix(_TEAM))
    elif colon:
        parse_agent_pattern(limit)
    return text


def team_in(scope: str) -> str | None:
    limit = scope.partition(":")[2]
    return limit.removeprefix(_TEAM) if limit.startswith(_TEAM) else None


def reach_of(scopes: Iterable[str], actions: Collection[str], teams: Mapping[str, Team]) -> Reach | None:
    """Return how far these scopes reach for any of the actions, or None if no scope is for one of them.

    A team stands for its agents in the policy that is in force, and for none if the policy has no such team.
    """
    held = [scope for scope in scopes if scope == ALL or scope.partition(":")[0] in actions]
    patterns: list[str] = []
    for scope in held:
        action, _, limit = scope.partition(":")
        if not limit or (limit == "*" and action != ISSUE):
            return Reach(None)
        if (name := team_in(scope)) is None:
            patterns.append(limit)
        elif name in teams:
            patterns += teams[name].agents
    return Reach(tuple(dict.fromkeys(patterns))) if held else None
