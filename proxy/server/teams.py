"""No team chooses where a secret goes: a team's rule may use only a secret that has `hosts`."""

from collections.abc import Mapping

from msgspec.structs import replace

from egressgate.proxy.access.secrets.sources import Source
from egressgate.proxy.policy.load.problems import Problem, summarise
from egressgate.proxy.policy.policy import Policy
from egressgate.proxy.policy.teams import Team, why_unbound


def unbound_uses(team: Team, sources: Mapping[str, Source]) -> dict[str, Problem]:
    """Map each secret that the team's rules use, and that has no `hosts`, to a problem at the first such rule."""
    return {
        name: Problem.at(rules[0].source, f"{why_unbound(rules[0], name)}.")
        for name, rules in team.allows.by_secret.items()
        if name in sources and not sources[name].hosts
    }


def with_secrets(policy: Policy, sources: Mapping[str, Source]) -> Policy:
    """Return the policy that holds beside a secrets file.

    A rule with an unbound secret allows nothing. It still governs its host, so that no wider rule takes its place.
    """
    changed = {
        name: replace(team, unbound_secrets=tuple(uses), problems=(*team.problems, *summarise([*uses.values()])))
        for name, team in policy.teams.items()
        if (uses := unbound_uses(team, sources))
    }
    return policy.with_teams((policy.teams | changed).values()) if changed else policy
