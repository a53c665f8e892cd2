"""Which rules a running proxy gives a team whose file does not load, makes a test too open, or is still being read.

That team goes back to its last good rules, and the rest of the policy loads. So no team can hold up another's deny.
A team with no good rules is suspended, because what its file denies is not known.
"""

from collections.abc import Iterable, Sequence

from msgspec import Struct
from msgspec.structs import replace

from egressgate.proxy.policy.examples import Expectation, Failure
from egressgate.proxy.policy.load.problems import PolicyError, Problem, summarise
from egressgate.proxy.policy.policy import Policy
from egressgate.proxy.policy.rule_set import RuleSet
from egressgate.proxy.policy.teams import Team

_FEW_RULES = 2000
"""Up to this many of a team's rules can be fitted to its changed entry while a reload waits."""


class TeamVersion(Struct, frozen=True):
    """The version of a team to enforce, with those of its own tests that fail under it."""

    team: Team
    failures: Sequence[Failure] = ()


class TeamFallback:
    def __init__(self) -> None:
        self._last_good: dict[str, Team] = {}

    def settle(self, policy: Policy, now: float) -> tuple[Policy, list[Failure]]:
        """Choose the version of each team, and accept them."""
        return self.accept(policy, [self.choose(policy, team, now) for team in policy.teams.values()], now)

    def choose(self, policy: Policy, team: Team, now: float) -> TeamVersion:
        """Return the version of a team to enforce under a policy's top level. Any thread may call this.

        If the team makes a test too open, that is its last good rules if they do better, or else its denies alone.
        """
        last_good = self._last_good.get(team.name)
        if team.problems:
            team = team.with_rules_of(last_good) if last_good else team.suspended()
        best, failures = team, _failures(policy, team, team.tests, now)
        if too_open := [*map(_problem, _too_open(failures))]:
            blamed = replace(team, problems=(*team.problems, *summarise(too_open)))
            earlier = [blamed.with_rules_of(last_good)] if last_good else []
            for version in (*earlier, replace(blamed, allows=RuleSet())):
                left = _failures(policy, version, version.tests, now)
                if _gravity(left) < _gravity(failures):
                    best, failures = version, left
        best.allows.prepare()
        best.denies.prepare()
        return TeamVersion(best, [each for each in failures if each.test.team])

    def accept(self, policy: Policy, teams: Sequence[TeamVersion], now: float) -> tuple[Policy, list[Failure]]:
        """Return the policy to enforce, and the tests that fail under it but only warn.

        Raise `PolicyError` if a top-level test finds it too open.
        """
        policy = policy.with_teams(each.team for each in teams)
        failures = list(policy.failures(now, policy.top_level_tests))
        if fatal := _too_open(failures):
            raise PolicyError(map(_problem, fatal))
        known = self._last_good | {name: team for name, team in policy.teams.items() if not team.problems}
        self._last_good = {name: known[name] for name in policy.teams if name in known}
        return policy, [*failures, *(failure for each in teams for failure in each.failures)]


def meanwhile(policy: Policy, entry: Team, earlier: Team | None, now: float) -> TeamVersion:
    """Return what holds for a team until its file has been read and tested. This takes little time, whatever its size.

    That is the version that was last chosen, as far as today's entry and top-level tests permit.
    """
    if earlier is None or not (entry.keeps_all_of(earlier) or len(earlier.allows) + len(earlier.denies) <= _FEW_RULES):
        return TeamVersion(replace(entry, problems=(f"{entry.file} is still being read.",)).suspended())
    team = replace(entry.with_rules_of(earlier), problems=earlier.problems, is_suspended=earlier.is_suspended)
    if too_open := [*map(_problem, _too_open(_failures(policy, team, (), now)))]:
        team = replace(team, allows=RuleSet(), problems=summarise(too_open))
    return TeamVersion(team)


def _failures(policy: Policy, team: Team, own_tests: Iterable[Expectation], now: float) -> list[Failure]:
    """Run the top-level tests about a team's agents, and then `own_tests`."""
    tests = [*(test for test in policy.top_level_tests if team.has(test.agent)), *own_tests]
    return list(policy.with_teams([team]).failures(now, tests))


def _too_open(failures: Iterable[Failure]) -> list[Failure]:
    return [each for each in failures if each.too_open]


def _gravity(failures: Iterable[Failure]) -> tuple[int, int]:
    """Rank a team's failures. A top-level test counts for more than any number of the team's own."""
    too_open = _too_open(failures)
    return sum(not each.test.team for each in too_open), len(too_open)


def _problem(failure: Failure) -> Problem:
    return Problem.at(failure.test.source, str(failure))
