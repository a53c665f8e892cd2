"""Reading the entries of `teams`, and each team's own file.

A bad entry is a problem of the whole policy. Whatever is wrong in a team's file is a problem of that team alone.
"""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from msgspec.structs import replace

from egressgate.proxy.common.units import format_size
from egressgate.proxy.policy import keys
from egressgate.proxy.policy.agents import may_overlap
from egressgate.proxy.policy.load.content import read_advisories
from egressgate.proxy.policy.load.document import Node, ValueCounter
from egressgate.proxy.policy.load.entries import read_resolves_to
from egressgate.proxy.policy.load.problems import ParseError, Problem
from egressgate.proxy.policy.load.sections import Allows, ParsedFile, cancellations, parse_file
from egressgate.proxy.policy.load.values import (
    SECRET_NAME,
    missing_keys,
    read_audience,
    read_choice,
    read_file_name,
    read_list,
    read_mapping,
    read_owner,
    read_parsed,
    read_set,
    read_taints,
)
from egressgate.proxy.policy.packages import PackagesRule
from egressgate.proxy.policy.rule_set import RuleSet
from egressgate.proxy.policy.rules import Rule, RuleIndex
from egressgate.proxy.policy.teams import Team, parse_team_name
from egressgate.proxy.policy.terms import Mode

_SHARE_OF_ONE_HOST = 200
"""A team's rules for one host may have this fraction of --max-policy-values, which is 10,000 by default."""


def read_team(node: Node, parent: Path, mode: Mode, earlier: Sequence[Team]) -> Team:
    """Read an entry of `teams` in the file `parent`. `mode` is the top-level one, which a team has by default."""
    fields = read_mapping(node, "a team", keys.TEAM)
    if missing := missing_keys(fields, keys.TEAM):
        example = '{name: ml, agents: ["ml-*"], file: teams/ml.yaml}'
        raise ParseError(node.line, f"this team has no `{missing[0]}`. Write it as {example}.")
    if not read_list(fields["agents"]):
        raise ParseError(fields["agents"].line, 'this team has no agents. List their patterns, such as ["ml-*"].')
    resolves_to, host_gateway = read_resolves_to(fields.get("resolves_to"))
    team = Team(
        name=read_parsed(fields["name"], "name", parse_team_name),
        agents=read_audience(fields["agents"])[0],
        file=str(parent.parent / read_file_name(fields["file"], "file")),
        mode=Mode(read_choice(fields["mode"], "mode", keys.TEAM["mode"].choices)) if "mode" in fields else mode,
        owner=read_owner(fields.get("owner")),
        secrets=read_set(fields.get("secrets"), "secrets", _parse_secret),
        resolves_to=resolves_to,
        host_gateway=host_gateway,
        advisories=read_advisories(fields.get("advisories")),
        tolerates=read_taints(fields.get("tolerates"), "tolerates"),
        source=f"{parent}:{node.line}",
    )
    for other in earlier:
        if clash := _clash(team, other):
            raise ParseError(node.line, clash)
    return team


def _parse_secret(text: str) -> str:
    if not SECRET_NAME.fullmatch(text.lower()):
        raise ValueError("write the name of one entry of the secrets file")
    return text.lower()


def _clash(team: Team, other: Team) -> str | None:
    if team.name == other.name:
        return f"the team at {other.source} is also named {team.name}. Merge the two, or rename one."
    if os.path.normpath(team.file) == os.path.normpath(other.file):
        return f"team {other.name} has the same file. Give each team its own, and put shared rules at the top level."
    if may_overlap((team.agents,), (other.agents,)):
        both = f"{', '.join(team.agents)} and team {other.name}'s {', '.join(other.agents)}"
        return f"an agent can be in only one team, and some name matches both {both}. Narrow one of them."
    return None


def read_team_file(team: Team, data: bytes, max_size: int, max_values: int) -> tuple[Team, list[Problem]]:
    """Return the team with its file's rules, or else as it came, with what is wrong.

    Each team's file has the limits to itself, so that a huge one takes no room from another.
    """
    try:
        if len(data) > max_size:
            raise ParseError(
                None, f"it is larger than {format_size(max_size)}. Shorten it, or raise --max-policy-size."
            )
        parsed = parse_file(team.file, data, (), True, ValueCounter(max_values), work=ValueCounter(max_values))
    except ParseError as error:
        return team, [Problem(team.file, error.line, str(error))]
    if crowded := [*_crowded_hosts(parsed, max(max_values // _SHARE_OF_ONE_HOST, 1))]:
        return team, crowded
    allows = Allows()
    problems = [*parsed.problems, *_oversteps(team, parsed), *allows.extend(parsed.allows)]
    loaded = replace(
        team,
        allows=RuleSet(map(team.adopt, allows)),
        denies=RuleSet(map(team.adopt, parsed.denies)),
        tests=tuple(replace(test, agent=test.agent or team.example_agent, team=team.name) for test in parsed.tests),
    )
    problems += cancellations(loaded.allows.by_host)
    return (team, problems) if problems else (loaded, [])


def _crowded_hosts(parsed: ParsedFile, limit: int) -> Iterator[Problem]:
    """Yield a problem for each host with so many rules that a decision on it would delay other teams' traffic."""
    for rules in (parsed.allows, parsed.denies):
        for tier in RuleIndex(rules).all_tiers():
            if sum(map(_terms, tier)) > limit:
                what = f"the rules for {tier[0].host} have more than {limit:,} ports, agents, requests and addresses"
                fix = "Merge them with wildcards, or ask the proxy's operator to raise --max-policy-values."
                yield Problem.at(tier[0].source, f"{what}. {fix}")


def _terms(rule: Rule) -> int:
    """Count what a decision may have to compare under one rule. Every port counts as one."""
    content = rule.content
    listed = (*content.names, *content.deny, *content.min_age_except) if isinstance(content, PackagesRule) else ()
    globs = [pattern for pattern in listed if "*" in pattern]
    return sum(map(len, (rule.ports or [None], *rule.agents, rule.requests, rule.resolves_to, rule.tolerates, globs)))


def _oversteps(team: Team, parsed: ParsedFile) -> Iterator[Problem]:
    """Yield each thing in a team's file that only the top-level policy may say or grant."""
    ask = f"Ask whoever keeps the team's entry at {team.source}"
    for key, node in parsed.settings.items():
        if (key, str(node.value).lower()) != ("default", "deny"):
            yield Problem(team.file, node.line, f"a team's file cannot set `{key}`. {ask} to set it there.")
    for node in (*parsed.includes, *parsed.teams):
        yield Problem(team.file, node.line, "a team's file cannot have `include` or `teams`. Write the rules in it.")
    may_tolerate = {*team.tolerates, *(rule.taint for rule in parsed.allows)}
    for rule in parsed.allows:
        for name in (name for name in rule.tolerates if name not in may_tolerate):
            yield Problem.at(rule.source, team.not_granted("tolerates", name))
        if rule.listen:
            yield Problem.at(rule.source, f"`listen` opens a port for every team. {ask} for a top-level rule.")
        if missing := team.missing_grant(rule):
            yield Problem.at(rule.source, missing)
    for test in parsed.tests:
        if test.agent and not team.has(test.agent):
            fix = f"Name one that matches {', '.join(team.agents)}, or leave `agent` out."
            yield Problem.at(test.source, f"the agent {test.agent} is not in team {team.name}. {fix}")
