"""`diff`: what a change to the policy opens and closes."""

import time
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from egressgate.cli import options
from egressgate.cli.logs import reading
from egressgate.cli.options import Json, OnlyAgent, Since, parsed, takes
from egressgate.cli.output import say, say_json
from egressgate.proxy.audit.tail import Filter, parse_since
from egressgate.proxy.common.errors import SetupError
from egressgate.proxy.common.text import plural
from egressgate.proxy.policy.decision import Decision
from egressgate.proxy.policy.load.loader import load_policy
from egressgate.proxy.policy.load.problems import PolicyError
from egressgate.proxy.policy.policy import Policy
from egressgate.proxy.review import diff as meaning
from egressgate.proxy.review.history import CommittedFiles
from egressgate.proxy.review.replay import Replay, replay
from egressgate.proxy.review.verdict_changes import Direction
from egressgate.proxy.server.settings import Settings

_LABELS = {
    Direction.WIDER: ("WIDER     ", "bold red"),
    Direction.NARROWER: ("narrower  ", "yellow"),
    Direction.NEITHER: ("changed   ", "cyan"),
}
_MAX_AGENTS = 5


@takes(options.policy_settings)
def diff(
    settings: Settings,
    files: Annotated[list[Path] | None, typer.Argument(metavar="[OLD] [NEW]", help="NEW defaults to --policy.")] = None,
    base: Annotated[str | None, typer.Option(metavar="REF", help="Read the old policy from this git commit.")] = None,
    logs: Annotated[
        list[Path] | None, typer.Option("--replay", metavar="LOG", help="Also say which recorded traffic would change.")
    ] = None,
    agent: OnlyAgent = None,
    since: Since = None,
    as_json: Json = False,
) -> None:
    """Compare what two policies mean. Exit 1 if access widens in any way."""
    old, new = _load_both(settings, files or [], base)
    now, traffic = time.time(), None
    changes = meaning.diff(old, new, now)
    if logs:
        with reading(logs) as records:
            attempts = records.attempts(Filter(agent, since=parsed("--since", parse_since, since) or ""))
            traffic = replay(old, new, now, attempts)
    widenings = sum(change.shift.direction is Direction.WIDER for change in changes)
    if as_json:
        found = {"widens": bool(widenings), "changes": [change.to_dict() for change in changes]}
        say_json(found | ({"replay": traffic.to_dict()} if traffic else {}))
        raise typer.Exit(bool(widenings))
    for change in changes:
        subject = f"rule {change.rule.id} ({change.rule.source}): " if change.rule else ""
        say(_LABELS[change.shift.direction], subject, (change.shift.summary, "bold"))
        say((f"          {change.example}   # {_answer(change.before)} -> {_answer(change.after)}", "dim"))
    if traffic:
        _describe(traffic)
    if widenings:
        say((f"Access widens in {plural(widenings, 'way')}.", "bold red"))
    else:
        say(("Access does not widen." if changes else "The two mean the same.", "green"))
    raise typer.Exit(bool(widenings))


def _load_both(settings: Settings, files: list[Path], base: str | None) -> tuple[Policy, Policy]:
    if len(files) not in ((0, 1) if base else (1, 2)):
        raise SetupError("Give OLD and NEW, or --base REF to compare the policy with its past in git.")
    path = files[-1] if len(files) == (1 if base else 2) else settings.policy
    new = replace(settings, policy=path).load_policy()
    if not base:
        return replace(settings, policy=files[0]).load_policy(), new
    if not (past := CommittedFiles(base, path)).has(path):
        return Policy((), ()), new
    try:
        old = load_policy(path, max_size=settings.max_policy_size, max_values=settings.max_policy_values, files=past)
    except PolicyError as error:
        raise SetupError(f"The policy at {base} does not load. Compare with a commit where it did.\n{error}") from None
    return old, new


def _answer(decision: Decision) -> str:
    return decision.verdict if decision.passes else f"{decision.verdict} ({decision.reason})"


def _describe(traffic: Replay) -> None:
    say((f"Of {plural(traffic.attempts, 'recorded attempt')}{':' if traffic.effects else ', none changes.'}", "bold"))
    for effect, agents in traffic.effects.items():
        names = ", ".join(f"{name} x{count}" for name, count in agents.most_common(_MAX_AGENTS))
        more = f" and {len(agents) - _MAX_AGENTS} more" if len(agents) > _MAX_AGENTS else ""
        say(_LABELS[effect.direction], f"{effect.target}: {effect.summary}", (f"  ({names}{more})", "dim"))
