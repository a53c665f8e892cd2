"""A team: a group of agents with a file of rules of its own, and what the top-level policy grants to that file.

The authors of a team's file are not trusted. Whatever they write applies only to the team's own agents.
"""

import re
from typing import Self

from msgspec import Struct
from msgspec.structs import replace

from egressgate.proxy.policy.addresses import Network, is_public
from egressgate.proxy.policy.agents import ANONYMOUS, matches
from egressgate.proxy.policy.decision import Decision, Reason, Verdict, sentence
from egressgate.proxy.policy.destination import Destination
from egressgate.proxy.policy.examples import Expectation
from egressgate.proxy.policy.packages import PackagesRule
from egressgate.proxy.policy.patterns import RangePattern, covers
from egressgate.proxy.policy.rule_set import RuleSet
from egressgate.proxy.policy.rules import Rule
from egressgate.proxy.policy.terms import Mode

_NAME = re.compile(r"[a-z][a-z0-9_-]{0,31}")
_NO_RULES = RuleSet()


class Team(Struct, frozen=True, kw_only=True):
    name: str
    agents: tuple[str, ...]
    file: str
    mode: Mode
    owner: str | None = None
    secrets: tuple[str, ...] = ()
    resolves_to: tuple[Network, ...] = ()
    host_gateway: bool = False
    advisories: tuple[str, ...] = ()
    """The lists that its `packages` rules may name. The proxy opens no other path for a team."""
    tolerates: tuple[str, ...] = ()
    """The taints from outside the team that its rules may tolerate."""
    source: str = ""
    """Where its entry is, as file:line. The fields below come from its own file."""
    allows: RuleSet = _NO_RULES
    denies: RuleSet = _NO_RULES
    tests: tuple[Expectation, ...] = ()
    problems: tuple[str, ...] = ()
    """Why its file is not in force, if it is not. The rules are then earlier ones, or none."""
    is_suspended: bool = False
    """Whether all of its agents' traffic is refused, because what its file denies is not known."""
    unbound_secrets: tuple[str, ...] = ()
    """The secrets that its rules use, and that have no `hosts`. Those rules allow nothing."""

    @property
    def example_agent(self) -> str:
        """Return the name of an agent in the team, for a question that names none."""
        return self.agents[0].replace("*", "x")

    @property
    def problem(self) -> str | None:
        return "\n".join(self.problems) or None

    def has(self, agent: str | None) -> bool:
        return agent != ANONYMOUS and any(matches(agent, pattern) for pattern in self.agents)

    def adopt(self, rule: Rule) -> Rule:
        """Return a rule as it holds in this team's file."""
        agents, owner = (self.agents, *rule.agents), rule.owner or self.owner
        return replace(rule, id=f"{self.name}/{rule.id}", team=self.name, agents=agents, owner=owner)

    def not_granted(self, key: str, value: str) -> str:
        ask = f"Ask whoever keeps the team's entry at {self.source} to add it to `{key}`."
        return f"team {self.name} is not granted {value}. {ask}"

    def missing_grant(self, rule: Rule) -> str | None:
        """Say what the team's entry would need for this allow, if it lacks anything."""
        for credential in rule.credentials:
            if credential.secret not in self.secrets:
                return self.not_granted("secrets", credential.secret)
        for path in rule.content.advisories if isinstance(rule.content, PackagesRule) else ():
            if path not in self.advisories:
                return self.not_granted("advisories", path)
        # An address under `host` opens a private network just as one under `resolves_to` does.
        networks = [rule.host.network] if isinstance(rule.host, RangePattern) else rule.resolves_to
        for network in networks:
            is_granted = any(covers(RangePattern(each), RangePattern(network)) for each in self.resolves_to)
            if not (is_granted or is_public(network)):
                return self.not_granted("resolves_to", str(RangePattern(network)))
        if rule.host_gateway and not self.host_gateway:
            return self.not_granted("resolves_to", "host-gateway")
        return None

    def keeps_all_of(self, other: Self) -> bool:
        """Return whether this entry has the same agents as another version, and at least its grants."""
        return (
            self.agents == other.agents
            and {*self.secrets, *self.resolves_to} >= {*other.secrets, *other.resolves_to}
            and set(self.advisories) >= set(other.advisories)
            and set(self.tolerates) >= set(other.tolerates)
            and self.host_gateway >= other.host_gateway
        )

    def reads_as(self, other: Self) -> bool:
        """Return whether a file that loaded under another version of the entry gives the same rules under this one."""
        return self.keeps_all_of(other) and (self.file, self.owner) == (other.file, other.owner)

    def with_rules_of(self, other: Self) -> Self:
        """Return this entry with the rules of another version of the team, as far as it still grants them."""
        if self.keeps_all_of(other):
            return replace(self, allows=other.allows, denies=other.denies, tests=other.tests)

        def adopted(rule: Rule) -> Rule:
            return replace(rule, agents=(self.agents, *rule.agents[1:]))

        allows = RuleSet(adopted(rule) for rule in other.allows if not self.missing_grant(rule))
        return replace(self, allows=allows, denies=RuleSet(map(adopted, other.denies)), tests=other.tests)

    def suspended(self) -> Self:
        consequence = f"Until its file loads, the agents of team {self.name} are refused."
        return replace(self, is_suspended=True, problems=(*self.problems, consequence))

    def overrule(self, decision: Decision, destination: Destination) -> Decision:
        """Return the decision for one of the team's agents, or a refusal if it rests on rules that did not load."""
        if self.is_suspended:
            detail = (
                f"The file of team {self.name} has not loaded, so its agents are refused until it does. "
                f"`egressgate check --team {self.name}` says what is wrong with it."
            )
            return replace(Decision.refusal(Reason.TEAM_NOT_LOADED, detail, destination), team_owner=self.owner)
        rule = decision.matched
        if self.unbound_secrets and rule and rule.team and decision.verdict is not Verdict.DENY:
            for credential in rule.credentials:
                if credential.secret in self.unbound_secrets:
                    return decision.overruled(Reason.SECRET_UNAVAILABLE, sentence(why_unbound(rule, credential.secret)))
        return decision


def why_unbound(rule: Rule, secret: str) -> str:
    return (
        f"rule {rule.id} does not load, because the secret {secret} has no `hosts`, and a team could send it anywhere. "
        f"In the secrets file, list the hosts that may have it, as in `hosts: [{rule.host}]`"
    )


def parse_team_name(text: str) -> str:
    if not _NAME.fullmatch(text):
        raise ValueError(
            "a team's name starts with a letter, and is up to 32 lower-case letters, digits, hyphens and underscores"
        )
    return text
