"""Describing how an agent's team changes, apart from its rules.

A new grant counts as a widening even if no rule uses it yet, since the team can then use it without another review.
"""

from collections.abc import Iterator
from ipaddress import IPv4Network, IPv6Network, collapse_addresses

from egressgate.proxy.policy.addresses import Network
from egressgate.proxy.policy.patterns import RangePattern, covers
from egressgate.proxy.policy.teams import Team
from egressgate.proxy.review.verdict_changes import Direction, VerdictChange


def team_changes(was: Team | None, now: Team | None) -> Iterator[VerdictChange]:
    for team, which in ((was, "old"), (now, "new")):
        if team and team.problems:  # A running proxy keeps the team's last good rules, and those are not known here.
            summary = f"the {which} file of team {team.name} does not load and counts as empty, so review it by hand"
            yield VerdictChange(Direction.WIDER, "undecided", summary)
    if was and now and was.name != now.name:
        yield VerdictChange(Direction.NEITHER, "team", f"agents move from team {was.name} to team {now.name}")
    elif now and not was:
        yield VerdictChange(Direction.NEITHER, "team", f"agents join team {now.name}, whose file now has a say")
    elif was and not now:
        yield VerdictChange(Direction.NEITHER, "team", f"agents leave team {was.name}, and are in no team")
    if now:
        for grant in _grants_beyond(now, was):
            yield VerdictChange(Direction.WIDER, "grant", f"team {now.name} may now use {grant}")
    if was:
        for grant in _grants_beyond(was, now):
            yield VerdictChange(Direction.NARROWER, "grant", f"team {was.name} may no longer use {grant}")


def _grants_beyond(team: Team, other: Team | None) -> Iterator[str]:
    """Yield each grant of `team` that `other` lacks, in whole or in part."""
    yield from (f"the secret {name}" for name in team.secrets if not (other and name in other.secrets))
    yield from (f"the advisories in {path}" for path in team.advisories if not (other and path in other.advisories))
    yield from (f"data with the taint {name}" for name in team.tolerates if not (other and name in other.tolerates))
    networks = other.resolves_to if other else ()
    granted: list[Network] = [
        *collapse_addresses(each for each in networks if isinstance(each, IPv4Network)),
        *collapse_addresses(each for each in networks if isinstance(each, IPv6Network)),
    ]
    for network in team.resolves_to:
        if not any(covers(RangePattern(each), RangePattern(network)) for each in granted):
            yield f"the addresses {RangePattern(network)}"
    if team.host_gateway and not (other and other.host_gateway):
        yield "the Docker host"
