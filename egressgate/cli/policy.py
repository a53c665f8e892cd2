"""`init` and `explain`: working on a policy with no proxy and no network."""

import time
from contextlib import suppress
from functools import partial
from importlib.resources import files
from pathlib import Path
from typing import Annotated

import typer
from msgspec.structs import replace

from egressgate.cli import options
from egressgate.cli.options import (
    Json,
    Subnet,
    parsed,
    takes,
)
from egressgate.cli.output import VERDICT_STYLES, say, say_json
from egressgate.cli.teams import ChosenTeam, secrets_of_teams, team_option
from egressgate.netpolicy.docker.compose_files import COMPOSE_FILE
from egressgate.netpolicy.docker.deployment import Deployment
from egressgate.netpolicy.docker.network import parse_subnet
from egressgate.proxy.advisories.lists import load_advisories
from egressgate.proxy.common.errors import SetupError
from egressgate.proxy.common.trust import Project
from egressgate.proxy.common.units import parse_time
from egressgate.proxy.policy.decision import Decision, Reason
from egressgate.proxy.policy.destination import Malformed, parse_target
from egressgate.proxy.policy.operations import parse_operation
from egressgate.proxy.policy.packages import PackagesRule
from egressgate.proxy.policy.policy import Policy
from egressgate.proxy.policy.taints import parse_taint_name
from egressgate.proxy.server.acceptance import Acceptance, Snapshot
from egressgate.proxy.server.settings import Settings
from egressgate.proxy.server.teams import with_secrets


@takes(options.deployment)
def init(
    deployment: Deployment,
    compose: Annotated[
        bool, typer.Option("--compose", help="Also add the stack to this folder's compose project.")
    ] = False,
    subnet: Subnet = None,
) -> None:
    """Start a policy that allows nothing yet."""
    deployment = replace(deployment, settings=deployment.settings.for_project(Path()))
    path = deployment.settings.policy
    if not (compose and path.exists()):
        start_policy(deployment.settings)
        say(f"Wrote {path}. It allows nothing yet. Add hosts with `egressgate allow`, then use `run`, `up` or `serve`.")
    if compose:
        from egressgate.netpolicy.stack import (
            init_compose,  # Imported late, so that other commands do not load Docker's library.
        )

        say(f"Wrote {', '.join(init_compose(deployment, parsed('--subnet', parse_subnet, subnet)))}.")
        Project(Path()).record_if_own(reviewed=True)
        say(f"Give each sandbox the `extends` and `depends_on` of egressgate-example in {COMPOSE_FILE}. Then run:")
        say(f"  egressgate up && docker compose -f compose.yaml -f {COMPOSE_FILE} up")


def start_policy(settings: Settings) -> None:
    """Write a policy that allows nothing, as the user's own and accepted."""
    path, starter = settings.policy, files("egressgate").joinpath("starter.yaml").read_bytes()
    try:
        with path.open("xb") as file:
            file.write(starter)
    except FileExistsError:
        raise SetupError(f"{path} is already there, and is left as it is. Edit it, or give another --policy.") from None
    except OSError as error:
        raise SetupError(f"Cannot write {path}: {error.strerror}.") from None
    Project(settings.project).record_if_own()
    with suppress(SetupError):  # A proxy needs no home folder.
        Acceptance(settings).accept(Snapshot(path).with_file(path, starter))


@takes(options.policy_settings)
def explain(
    settings: Settings,
    target: Annotated[str, typer.Argument(metavar="TARGET", help="host:port or a URL. A host alone means port 443.")],
    address: Annotated[list[str] | None, typer.Option(metavar="IP", help="What the name resolves to.")] = None,
    agent: Annotated[str | None, typer.Option(metavar="NAME", help="Who asks. Default: anonymous.")] = None,
    team_name: Annotated[str | None, team_option("Ask as one of this team's agents.")] = None,
    method: Annotated[str | None, typer.Option(metavar="VERB", help="Default, for a URL: GET.")] = None,
    operation: Annotated[
        str | None, typer.Option(metavar="KIND:NAME", help="What its content asks for, as in push:refs/heads/main.")
    ] = None,
    taint: Annotated[list[str] | None, typer.Option(metavar="NAME", help="A taint that the agent has.")] = None,
    at: Annotated[str | None, typer.Option(metavar="TIME", help="A date or a time. Default: now.")] = None,
    state_dir: options.StateFolder = None,
    as_json: Json = False,
) -> None:
    """Say whether a destination is allowed, and why. Sends no DNS query."""
    moment = parsed("--at", parse_time, at) or time.time()
    parsed("--operation", parse_operation, operation)
    taints = [str(parsed("--taint", parse_taint_name, name)) for name in taint or ()]
    selection = ChosenTeam.of(settings, team_name)
    policy, agent = _load_for(selection, agent)
    if team := policy.team_of(agent):
        policy = with_secrets(policy, secrets_of_teams(policy, state_dir))
    find = partial(_find_advisory, policy, selection.settings.policy)
    try:
        decision = policy.explain(
            target,
            moment,
            address or (),
            agent=agent,
            method=method,
            operation=operation,
            taints=taints,
            find_advisory=find,
        )
    except Malformed as error:
        raise SetupError(f"Bad value for --address: {error}.") from None
    if as_json:
        more = {"team": team and team.name, "agent": team and agent, **_contacts(decision)}
        say_json(decision.to_dict() | {key: value for key, value in more.items() if value})
    else:
        _describe(decision, f"{team.name}, mode {team.mode}, asked as {agent}" if team else None)
        if not (agent or decision.matched) and (others := _teams_with_a_rule(policy, decision)):
            say(f"The answer differs by team, so add --agent or --team. Teams with a rule for it: {', '.join(others)}.")
    raise typer.Exit(0 if decision.passes else 2 if decision.reason is Reason.MALFORMED else 1)


def _load_for(selection: ChosenTeam, agent: str | None) -> tuple[Policy, str | None]:
    """Return the policy and the agent who asks. Of the teams' files, only that agent's has to load."""
    policy = selection.load()
    if team := selection.team_in(policy):
        if agent and not team.has(agent):
            raise SetupError(f"The agent {agent} is not in team {team.name}, which has {', '.join(team.agents)}.")
        return policy, agent or team.example_agent
    if (team := policy.team_of(agent)) and team.problems:
        return ChosenTeam(selection.settings, team.name).load(), agent
    return policy, agent


def _find_advisory(policy: Policy, path: Path, content: PackagesRule, name: str, version: str | None) -> str | None:
    """Read only this rule's lists, since a long one takes seconds."""
    lists = load_advisories((rule for rule in policy.allows if rule.content is content), path)
    if lists.problems:
        raise SetupError("\n".join(lists.problems))
    return lists.find(content, name, version)


def _teams_with_a_rule(policy: Policy, decision: Decision) -> list[str]:
    if decision.reason is Reason.MALFORMED:
        return []
    destination = parse_target(decision.target)
    governing = (policy.governing(destination, team.example_agent) for team in policy.teams.values())
    return [rules[0].team for rules in governing if rules and rules[0].team]


def _contacts(decision: Decision) -> dict[str, str | None]:
    """Return the owner and the message. A decision has them only if it refuses, and a rule has them always."""
    rule = decision.matched
    return {"owner": rule.owner if rule else decision.owner, "message": rule.message if rule else None}


def _describe(decision: Decision, team: str | None) -> None:
    what = f"{decision.operation} on {decision.target}" if decision.operation else decision.target
    say((decision.verdict, VERDICT_STYLES[decision.verdict]), f" {what} ({decision.reason})")
    rule = decision.matched
    rows = {
        "team": team,
        "rule": rule and f"{rule.id}, at {rule.source}",
        "purpose": decision.purpose,
        "carries": decision.passes and f"{decision.protocol}{', inspected' * decision.inspect}",
        "expires": decision.passes and rule and rule.expires and f"{rule.expires:%Y-%m-%d %H:%M} UTC",
        "requests": decision.passes and rule and ", ".join(map(str, rule.written_requests)),
        "content": rule and rule.content and str(rule.content),
        "scans": decision.passes and rule and rule.scan and str(rule.scan),
        "secret": decision.passes and rule and ", ".join(each.secret for each in rule.credentials),
        "keeps": decision.passes and rule and ", ".join(name for each in rule.credentials for name in each.keep),
        "limits": decision.passes and rule and rule.limits and str(rule.limits),
        "taints": decision.passes and rule and rule.taint,
        "despite": decision.passes and rule and ", ".join(rule.tolerates),
        "why": decision.detail,
        **_contacts(decision),
    }
    for label, text in rows.items():
        if text:
            say((f"  {label:<9}", "dim"), text)
