"""`diff`: what a change to the policy opens and closes."""

import time
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from egressgate.cli import options
from egressgate.cli.logs import Agent, Since, Until, attempts_in, given_filter
from egressgate.cli.options import Json, takes
from egressgate.cli.output import say, say_json
from egressgate.cli.teams import ChosenTeam, note, team_option
from egressgate.proxy.common.errors import SetupError
from egressgate.proxy.common.text import plural, some_of
from egressgate.proxy.policy.decision import Decision
from egressgate.proxy.policy.diff import diff as meaning
from egressgate.proxy.policy.diff.agent_kinds import EVERY_AGENT, NO_IDENTITY, AgentsLabel, spell
from egressgate.proxy.policy.diff.verdict_changes import Direction
from egressgate.proxy.policy.load.problems import PolicyError
from egressgate.proxy.policy.policy import Policy
from egressgate.proxy.server.settings import Settings
from egressgate.review.files import CommittedFiles, owner_of
from egressgate.review.replay import Replay, replay

_LABELS = {
    Direction.WIDER: ("WIDER     ", "bold red"),
    Direction.NARROWER: ("narrower  ", "yellow"),
    Direction.NEITHER: ("changed   ", "cyan"),
}
_INDENT = " " * 10


@takes(options.policy_settings)
def diff(
    settings: Settings,
    files: Annotated[list[Path] | None, typer.Argument(metavar="[OLD] [NEW]", help="NEW defaults to --policy.")] = None,
    base: Annotated[str | None, typer.Option(metavar="REF", help="Read the old policy from this git commit.")] = None,
    logs: Annotated[
        list[Path] | None, typer.Option("--replay", metavar="LOG", help="Also say which recorded traffic would change.")
    ] = None,
    team_name: Annotated[str | None, team_option("Only what changes for this team's agents.")] = None,
    agent: Agent = None,
    since: Since = None,
    until: Until = None,
    as_json: Json = False,
) -> None:
    """Compare what two policies mean, and say which agents gain what. Exit 1 if access widens in any way."""
    wanted = given_filter(since=since, until=until, agent=agent)
    selection, old, new = _load_both(settings, team_name, files or [], base)
    teams = [policy.teams[selection.name] for policy in (old, new) if selection.name in policy.teams]
    if not teams:
        selection.team_in(new)
    now, traffic = time.time(), None
    changes = meaning.diff(old, new, now, selection.name)
    if logs:
        with attempts_in(logs, wanted, teams) as attempts:
            traffic = replay(old, new, now, attempts)
    elif agent or since or until:
        note("--agent, --since and --until choose recorded attempts, so they have no effect without --replay.")
    widenings = sum(change.shift.direction is Direction.WIDER for change in changes)
    if as_json:
        found = {"widens": bool(widenings), "changes": [change.to_dict() for change in changes]}
        say_json(found | ({"replay": traffic.to_dict()} if traffic else {}))
        raise typer.Exit(bool(widenings))
    for change in changes:
        _show(change)
    if traffic:
        _describe(traffic)
    whom = f" for team {selection.name}" if selection.name else ""
    if widenings:
        say((f"Access widens in {plural(widenings, 'way')}{whom}.", "bold red"))
    else:
        say((f"Access does not widen{whom}." if changes else f"The two mean the same{whom}.", "green"))
    raise typer.Exit(bool(widenings))


def _load_both(
    settings: Settings, team: str | None, files: list[Path], base: str | None
) -> tuple[ChosenTeam, Policy, Policy]:
    """A team's old file need not load, or the change that repairs it could never be reviewed."""
    if len(files) not in ((0, 1) if base else (1, 2)):
        raise SetupError("Give OLD and NEW, or --base REF to compare the policy with its past in git.")
    for file in () if base else files:
        if found := owner_of(file, settings.policy):
            fix = f"Run `egressgate diff --base REF --team {found[1]}`, or compare two copies of the whole policy."
            raise SetupError(f"{file} is a team's file, which has a meaning only within {found[0]}. {fix}")
    selection = ChosenTeam.of(settings, team, files[-1] if len(files) == (1 if base else 2) else None)
    path = selection.settings.policy
    new = selection.load() if selection.name else selection.settings.load_policy(strict=True)
    if not base:
        return selection, ChosenTeam(replace(settings, policy=files[0]), None).load(), new
    if not (past := CommittedFiles(base, path)).has(path):
        return selection, Policy((), ()), new
    try:
        return selection, ChosenTeam(selection.settings, None).load(past), new
    except PolicyError as error:
        raise SetupError(f"The policy at {base} does not load. Compare with a commit where it did.\n{error}") from None


def _show(change: meaning.PolicyChange) -> None:
    subject = f"rule {change.rule.id} ({change.source}): " if change.rule else change.source and f"{change.source}: "
    say(_LABELS[change.shift.direction], subject or "", (change.shift.summary, "bold"))
    if change.agents:
        teams = f" ({'teams' if change.teams[1:] else 'team'} {some_of(change.teams)})" if change.teams else ""
        separator = "; " if any(change.agents.values()) else ", "
        say(f"{_INDENT}for {some_of([_crowd(*each) for each in change.agents.items()], separator=separator)}{teams}")
    if example := change.example:
        say((f"{_INDENT}{example.probe}   # {_answer(example.before)} -> {_answer(example.after)}", "dim"))


def _crowd(label: AgentsLabel, exceptions: list[AgentsLabel]) -> str:
    who = {EVERY_AGENT: "every agent", NO_IDENTITY: "anonymous clients"}.get(label) or spell(label)
    return f"{who} except {some_of([*map(spell, exceptions)])}" if exceptions else who


def _answer(decision: Decision) -> str:
    return decision.verdict if decision.passes else f"{decision.verdict} ({decision.reason})"


def _describe(traffic: Replay) -> None:
    say((f"Of {plural(traffic.attempts, 'recorded attempt')}{':' if traffic.effects else ', none changes.'}", "bold"))
    for effect, agents in traffic.effects.items():
        names = some_of([f"{name} x{count}" for name, count in agents.most_common()])
        say(_LABELS[effect.direction], f"{effect.target}: {effect.summary}", (f"  ({names})", "dim"))
