"""`allow`: writing rules into the policy."""

import errno
import fcntl
import os
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, NamedTuple

import typer

from egressgate.cli import options
from egressgate.cli.acceptance import trust_command
from egressgate.cli.options import takes
from egressgate.cli.output import say
from egressgate.cli.teams import ChosenTeam, team_option
from egressgate.indexes.clients import Clients, ConfiguredIndex, parse_index
from egressgate.proxy.common.errors import SetupError, trying_to
from egressgate.proxy.common.text import escape_controls
from egressgate.proxy.common.trust import Project
from egressgate.proxy.policy.destination import Destination
from egressgate.proxy.policy.ecosystems import Ecosystem
from egressgate.proxy.policy.patterns import only_host
from egressgate.proxy.policy.policy import Policy
from egressgate.proxy.server.acceptance import Acceptance, Review
from egressgate.proxy.server.settings import Settings
from egressgate.review import editing, presets
from egressgate.review.editing import Addition, Edit
from egressgate.review.host_addition import READ_ONLY, Wish, addition_for
from egressgate.review.lint import Code, LintWarning, lint
from egressgate.review.presets import packages as package_rules


@takes(options.policy_settings)
def allow(
    settings: Settings,
    target: Annotated[str | None, typer.Argument(metavar="HOST", help="HOST[:PORT], or a preset's OWNER/REPO.")] = None,
    read_only: Annotated[bool, typer.Option("--read-only", help="Only GET and HEAD.")] = False,
    request: Annotated[
        list[str] | None, typer.Option(metavar="'METHOD /PATH'", help="Only this request. It may be repeated.")
    ] = None,
    with_credential: Annotated[
        bool, typer.Option("--with-credential", help="Send those requests with the secret of the host's rule.")
    ] = False,
    resolves_to: Annotated[
        list[str] | None, typer.Option(metavar="ADDR", help="A private address or range that the name may lead to.")
    ] = None,
    agent: Annotated[str | None, typer.Option(metavar="NAME", help="Only for this agent.")] = None,
    purpose: Annotated[str | None, typer.Option(metavar="TEXT", help="Why the host is needed.")] = None,
    preset: Annotated[str | None, typer.Option(metavar="NAME", help=f"{', '.join(presets.PRESETS)}.")] = None,
    packages: Annotated[
        Ecosystem | None, typer.Option(help="Installs from the index that your own package manager uses.")
    ] = None,
    index: Annotated[str | None, typer.Option(metavar="URL", help="With --packages, another index.")] = None,
    team_name: Annotated[str | None, team_option("Write into this team's file, within its grants.")] = None,
) -> None:
    """Add a rule, or a preset's rules and tests, to the policy. Its comments and layout stay."""
    if packages or index:
        if not packages or target or preset or read_only or request or with_credential or resolves_to:
            raise SetupError("Write `allow --packages ECOSYSTEM [--index URL]`, with no host and no host's flags.")
        allow_packages(settings, packages, index, agent=agent, purpose=purpose, team=team_name)
    elif preset and not (read_only or request or with_credential or resolves_to or agent or purpose):
        addition = presets.preset(preset, target)
        if _edit_and_report(ChosenTeam.of(settings, team_name), addition).rules:
            for name, variable in addition.secrets:
                say(f"The proxy adds the secret `{name}`, so sandboxes need no key. If the secrets file lacks it, add:")
                say("  secrets:")
                say(f"    {name}: {{env: {variable}}}")
    elif target and not preset:
        requests = [*[READ_ONLY] * read_only, *(request or ())]
        allow_host(settings, Wish(target, requests, resolves_to or (), purpose, agent, with_credential), team_name)
    else:
        raise SetupError(
            "Write `allow HOST`, `allow --packages ECOSYSTEM` or `allow --preset NAME`. "
            "A preset takes none of a host's flags."
        )


def allow_host(settings: Settings, wish: Wish, team: str | None) -> None:
    """Do what `allow HOST` does, and print what it prints."""
    edit = _edit_and_report(ChosenTeam.of(settings, team), wish)
    secrets = [each.secret for rule in edit.existing for each in rule.credentials]
    if edit.rules and secrets and not wish.with_credential:
        say(f"It goes without the secret {secrets[0]}. To send that too, remove the rule and add --with-credential.")


def allow_packages(
    settings: Settings,
    ecosystem: Ecosystem,
    url: str | None = None,
    *,
    agent: str | None = None,
    purpose: str | None = None,
    team: str | None = None,
    writable: Sequence[str] = (),
) -> None:
    """Do what `allow --packages` does. No program is run from the `writable` folders, which a sandbox has had."""
    from egressgate.indexes.survey import survey  # Its libraries would slow the start of every agent.

    selection, clients = ChosenTeam.of(settings, team), Clients(settings.project, writable)
    policy, now = selection.load(), time.time()
    whom = agent or (own_team.example_agent if (own_team := selection.team_in(policy)) else None)
    index = options.parsed("--index", parse_index, url) or _own_index(clients, ecosystem)
    if index.had_login:
        say("The login in its URL is left out: it is not sent, and is written nowhere.")
    if rule := package_rules.rule_for_index(ecosystem, index.url, policy, whom, now):
        say(f"The policy already has that, in rule {rule.id} at {rule.source}. Nothing is changed.")
        return
    found = survey(ecosystem, index, clients.checksum_database() if ecosystem is Ecosystem.GO else ())
    package_rules.require_no_way_round(found, policy, whom, now)
    id = next(editing.free_ids(f"{ecosystem}-packages", policy))
    if _edit_and_report(selection, package_rules.addition(ecosystem, found, id, agent, purpose)).rules:
        for line in package_rules.explanation(ecosystem, found, id):
            say(line)


def _own_index(clients: Clients, ecosystem: Ecosystem) -> ConfiguredIndex:
    client, index, others = clients.index(ecosystem)
    say(f"Your {client} uses {index.url}")
    for other in others:
        say(f"It also uses another index. For that, run: egressgate allow --packages {ecosystem} --index {other.url}")
    return index


def extend_policy(settings: Settings, addition: Addition) -> Edit:
    """Add to the top-level policy, and print nothing. An accepted policy stays accepted, and no other becomes so."""
    return _edit(ChosenTeam.of(settings, None), addition).edit


class _Outcome(NamedTuple):
    path: Path
    edit: Edit
    before: Review


def _edit_and_report(selection: ChosenTeam, wanted: Addition | Wish) -> Edit:
    path, edit, before = _edit(selection, wanted)
    if edit.rules:
        old_keys = {rule.key for rule in before.policy.allows}
        verb = "Changed in" if all(rule.key in old_keys for rule in edit.rules) else "Added to"
        say(f"{verb} {path}: {', '.join(dict.fromkeys(rule.id for rule in edit.rules))}.")
        earlier, after = _warnings(before.policy, selection, now := time.time()), selection.load()
        if lost := _taken_from_the_public(before.policy, after, edit, selection):
            say(("warning ", "yellow"), f"a public rule covers no name that has a rule, so {lost} is now refused.")
        for key, finding in _warnings(after, selection, now).items():
            if key not in earlier and finding.code is not Code.MISSING_PURPOSE:
                say(("warning ", "yellow"), str(finding.problem))
    else:
        rule = edit.existing[0]
        holder = "The top-level policy" if selection.name and not rule.team else path
        say(f"{holder} already has that, in rule {rule.id} at {rule.source}. Nothing is changed.")
    if before.widenings:
        say(f"The policy has other changes that you have not accepted. See `{trust_command(selection.settings)}`.")
    return edit


def _taken_from_the_public(old: Policy, new: Policy, edit: Edit, selection: ChosenTeam) -> str:
    agent = team.example_agent if (team := selection.team_in(old)) else None
    ports = {port for rule in old.allows if rule.public for port in rule.ports or ()}
    hosts = dict.fromkeys(filter(None, (only_host(rule.host) for rule in edit.rules)))
    places = (Destination(host, port) for host in hosts for port in sorted(ports))
    return ", ".join(str(each) for each in places if old.governing(each, agent) and not new.governing(each, agent))


def _edit(selection: ChosenTeam, wanted: Addition | Wish) -> _Outcome:
    settings, now = selection.settings, time.time()
    team, acceptance = selection.team_in(selection.load()), Acceptance(settings)
    path = Path(team.file) if team else settings.policy
    if not settings.is_named("policy"):
        _require_own_file(path, Project(settings.project))
    # It is saved in place, since replacing it would end its protection in a running sandbox.
    with trying_to(f"write {path}"), path.open("r+b", buffering=0) as file:
        fcntl.flock(file, fcntl.LOCK_EX)  # Two at once must not lose a rule.
        review = acceptance.review()
        before = review.files.read(path, settings.max_policy_size)
        if isinstance(wanted, Wish):
            wanted = addition_for(wanted, review.policy, review.files, now, team)
        edit = editing.add(wanted, path, before, selection.load, now, team)
        if file.read() != before:
            raise SetupError(f"{path} changed meanwhile, and is left as it is. Try again.")
        with acceptance.locked():
            _overwrite(file.fileno(), before, edit.data)
            if edit.rules and review.is_accepted:
                acceptance.accept(review.files.with_file(path, edit.data))
    return _Outcome(path, edit, review)


def _require_own_file(path: Path, project: Project) -> None:
    """Keep a stranger's link, or the path of a team's file, from putting the rule into another project's policy."""
    if project.leads_out(path) and not project.is_reviewed:
        raise SetupError(
            f"The rule would go into {escape_controls(str(path.resolve()))}, which is outside this folder. "
            "If you mean that, name the policy with --policy, or run `egressgate trust`."
        )


def _warnings(policy: Policy, selection: ChosenTeam, now: float) -> dict[object, LintWarning]:
    """Return the warnings about rules, each under a key that stays the same when lines move."""
    findings = lint(policy, str(selection.settings.policy), now, selection.name)
    return {(finding.code, finding.rule.key): finding for finding in findings if finding.rule}


def _overwrite(descriptor: int, before: bytes, after: bytes) -> None:
    """Save with one write. If the disk takes only a part of that, put back what was there."""
    if after == before:
        return
    if os.pwrite(descriptor, after, 0) < len(after):
        os.pwrite(descriptor, before, 0)
        os.ftruncate(descriptor, len(before))
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    os.ftruncate(descriptor, len(after))
