"""The `check` and `schema` commands, which tell whether a policy is ready to merge."""

import json
import os
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import msgspec
import typer
from msgspec import to_builtins

from egressgate.cli import options
from egressgate.cli.options import Json, takes
from egressgate.cli.output import say, say_json
from egressgate.cli.teams import ChosenTeam, secrets_of_teams, team_option
from egressgate.proxy.advisories.lists import load_advisories
from egressgate.proxy.common.errors import SetupError
from egressgate.proxy.common.text import escape_controls, plural
from egressgate.proxy.policy.examples import Expectation
from egressgate.proxy.policy.load.problems import PolicyError, Problem
from egressgate.proxy.policy.policy import Policy
from egressgate.proxy.policy.teams import Team
from egressgate.proxy.server.settings import SPECS, Settings, variable
from egressgate.proxy.server.teams import unbound_uses
from egressgate.review import schema as model
from egressgate.review.flows import flows
from egressgate.review.lint import lint

if TYPE_CHECKING:
    from egressgate.cli.check_secrets import SecretsReport

_MAX_PER_KIND = 20
_IF_A_TEAMS_FILE = (
    "If this is a team's file or an include, check the policy that lists it: --policy FILE [--team NAME]."
)


@takes(options.policy_settings)
def check(
    settings: Settings,
    file: Annotated[Path | None, typer.Argument(metavar="[FILE]", help="The same as --policy.")] = None,
    team_name: Annotated[str | None, team_option("Check only this team's file, whatever the others hold.")] = None,
    strict: Annotated[bool, typer.Option("--strict", help="Fail on warnings too.")] = False,
    github: Annotated[bool, typer.Option("--github", help="Print GitHub Actions annotations.")] = False,
    secrets: Annotated[bool, typer.Option("--secrets", help="Also fetch each secret once, as `serve` would.")] = False,
    show_flows: Annotated[bool, typer.Option("--flows", help="List where a tainted agent can still send.")] = False,
    state_dir: options.StateFolder = None,
    as_json: Json = False,
) -> None:
    """Load a policy as the proxy would, run its tests, and warn of risky, dead and expiring rules."""
    selection, now = ChosenTeam.of(settings, team_name, file), time.time()
    settings = selection.settings
    try:
        policy = selection.load() if selection.name else settings.load_policy(strict=True)
        if team := selection.team_in(policy):
            policy = policy.with_teams([team])
        sources = secrets_of_teams(policy, state_dir)
        if unbound := [problem for each in policy.teams.values() for problem in unbound_uses(each, sources).values()]:
            raise PolicyError(unbound)
        lists = load_advisories(team.allows if team else policy.allows, settings.policy)
        if lists.problems:
            raise PolicyError(Problem(str(settings.policy), None, problem) for problem in lists.problems)
    except PolicyError as error:
        if as_json:
            say_json({"ok": False, "errors": msgspec.to_builtins(error.problems)})
            raise typer.Exit(2) from None
        for problem in error.problems if github else ():
            print(_annotation("error", "invalid", problem))
        if "belongs under `egress:`" in str(error) and error.problems[0].file == str(settings.policy):
            raise SetupError(f"{error}\n{_IF_A_TEAMS_FILE}") from None
        raise
    tests = [test for test in policy.tests if _concerns(test, team)]
    failures = [Problem.at(each.test.source, str(each)) for each in policy.failures(now) if _concerns(each.test, team)]
    findings = list(lint(policy, str(settings.policy), now, selection.name))
    report = _try_secrets(Policy(team.allows, ()) if team else policy, state_dir) if secrets else None
    ok = not failures and not (strict and findings) and (report is None or report.ok)
    if as_json:
        warnings = [{"code": finding.code, **msgspec.to_builtins(finding.problem)} for finding in findings]
        results = {"tests": len(tests), "failures": msgspec.to_builtins(failures), "warnings": warnings}
        if show_flows:
            results["flows"] = to_builtins(list(flows(policy)))
        subject = _team_fields(team) if team else policy.to_dict()
        say_json({"ok": ok, "errors": [], **subject, **results, **(to_builtins(report) if report else {})})
        raise typer.Exit(not ok)
    level = "error" if strict else "warning"
    remarks = [(level, each.code, each.problem) for each in findings] + [("error", "test", each) for each in failures]
    _annotate(remarks) if github else _list(remarks)
    if show_flows:
        _list_flows(policy)
    for line in lists.summaries:
        say(("reads ", "green"), line)
    for name, why in report.secrets.items() if report else ():
        say(("error ", "bold red") if why else ("works ", "green"), f"secret {name}" + f": {why}." * bool(why))
    for rule, why in report.gaps.items() if report else ():
        say(("error ", "bold red"), f"rule {rule}: {why}.")
    say(
        ("OK ", "green") if ok else ("FAILED ", "bold red"),
        _team_line(team) if team else f"{settings.policy}: {policy}",
    )
    if tests:
        say(f"Tests: {len(tests) - len(failures):,} of {len(tests):,} pass.")
    if findings:
        say(f"{plural(len(findings), 'warning')}. `accept: [CODE]` on a rule silences one.")
    raise typer.Exit(not ok)


def _concerns(test: Expectation, team: Team | None) -> bool:
    """Return whether the team's file can change a test's result. That includes top-level tests about its agents."""
    return team is None or team.has(test.agent)


def _team_fields(team: Team) -> dict[str, str | int]:
    return {"team": team.name, "mode": team.mode, "allows": len(team.allows), "denies": len(team.denies)}


def _team_line(team: Team) -> str:
    rules = f"{plural(len(team.allows), 'allow rule')}, {plural(len(team.denies), 'deny rule')}"
    return f"{team.file}: team {team.name}, {rules}, mode {team.mode}"


def _try_secrets(policy: Policy, state_dir: str | None) -> "SecretsReport":
    from egressgate.cli.check_secrets import try_secrets  # Only this reaches the network, or needs its libraries.

    given = {name: os.environ.get(variable(name)) for name in SPECS}
    return try_secrets(Settings.read(given | {"state_dir": state_dir}), policy)


def schema() -> None:
    """Print a JSON Schema of the policy, for editors."""
    print(json.dumps(model.schema(), indent=1))


def _list(remarks: list[tuple[str, str, Problem]]) -> None:
    shown: dict[str, int] = {}
    for level, code, problem in remarks:
        shown[code] = shown.get(code, 0) + 1
        if shown[code] <= _MAX_PER_KIND:
            say((f"{level} ", "bold red" if level == "error" else "yellow"), str(problem), (f" [{code}]", "dim"))
    for code, count in shown.items():
        if count > _MAX_PER_KIND:
            say((f"... and {count - _MAX_PER_KIND:,} more [{code}]; --json has them all", "dim"))


def _list_flows(policy: Policy) -> None:
    found = list(flows(policy))
    for flow in found:
        say((f"taint {flow.taint}", "bold"), f", from {', '.join(flow.given_by) or '--taint'}, can still go to:")
        for each in flow.outlets:
            say(f"  {', '.join(each.hosts)}: {each.carries}", (f" [{each.rule}, at {each.source}]", "dim"))
        if policy.asks_when_tainted:
            say("  any other allowed host: each request that a person approves", (" [when_tainted: ask]", "dim"))
    if not found:
        say("No rule has `taint` or `tolerates`, so whatever an agent reads can go to every host that it may reach.")


def _annotate(remarks: list[tuple[str, str, Problem]]) -> None:
    for remark in remarks:
        print(_annotation(*remark))


def _annotation(level: str, code: str, problem: Problem) -> str:
    """Return a GitHub annotation, escaped so that a policy's text cannot become a workflow command."""
    file, message = (escape_controls(text).replace("%", "%25") for text in (problem.file, problem.message))
    line = f",line={problem.line}" if problem.line else ""
    return f"::{level} file={file.replace(':', '%3A').replace(',', '%2C')}{line},title=egressgate {code}::{message}"
