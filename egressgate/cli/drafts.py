"""`learn` and `import`: drafting rules. The draft goes to standard output, and nothing is changed."""

import sys
import time
from pathlib import Path
from typing import Annotated

import msgspec
import typer

from egressgate.cli.logs import Agent, Since, Until, attempts_in, given_filter, given_logs
from egressgate.cli.options import Json, PolicyFile, read_settings, takes
from egressgate.cli.output import say_json
from egressgate.cli.teams import ChosenTeam, note, team_option
from egressgate.proxy.common.text import plural
from egressgate.proxy.policy.policy import Policy
from egressgate.review import learn as learning
from egressgate.review.draft import Draft
from egressgate.review.imports.formats import ImportFormat, import_file


@takes(given_logs)
def learn(
    logs: list[Path],
    team_name: Annotated[str | None, team_option("Draft for this team's file, from its agents' traffic.")] = None,
    agent: Agent = None,
    since: Since = None,
    until: Until = None,
    wildcards: Annotated[
        int | None, typer.Option(min=2, metavar="N", help="Merge N or more names below one domain into a wildcard.")
    ] = None,
    per_agent: Annotated[bool, typer.Option("--per-agent", help="Confine each rule to the agents that asked.")] = False,
    policy: PolicyFile = None,
    as_json: Json = False,
) -> None:
    """Draft the narrowest rules that cover what was refused, or would have been."""
    wanted = given_filter(since=since, until=until, agent=agent)
    selection = ChosenTeam.of(read_settings(policy=policy), team_name)
    current = selection.load() if policy or team_name or selection.settings.policy.exists() else Policy((), ())
    team = selection.team_in(current)
    for broken in (each for each in current.teams.values() if each.problems and not team):
        note(f"The file of team {broken.name} does not load, so its rules are left out. Run `egressgate check`.")
    with attempts_in(logs, wanted, [team] if team else [], every_finding=True) as attempts:
        draft = learning.learn(attempts, current, time.time(), wildcards=wildcards, per_agent=per_agent, team=team)
    _show(draft, "set aside", as_json)


def import_(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="Another tool's allowlist, or a lock file.")],
    kind: Annotated[ImportFormat | None, typer.Option("--format", help="Default: told from the contents.")] = None,
    deny: Annotated[bool, typer.Option("--deny", help="The file is a list of hosts to forbid.")] = False,
    as_json: Json = False,
) -> None:
    """Draft rules from another tool's file, and report each entry that was narrowed or dropped."""
    _show(import_file(file, kind, deny=deny), "narrowed or dropped", as_json)


def _show(draft: Draft, outcome: str, as_json: bool) -> None:
    if as_json:
        return say_json(msgspec.to_builtins(draft))
    print(draft, end="")
    rules = plural(len(draft.allow) + len(draft.deny_explicit), "rule")
    more = f" {len(draft.asides)} {outcome}: the draft's last lines say which." if draft.asides else ""
    return print(f"Drafted {rules}.{more}", file=sys.stderr)
