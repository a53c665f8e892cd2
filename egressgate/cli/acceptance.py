"""Having the user accept a policy before it governs a sandbox of theirs, and telling them of a change that waits."""

import atexit
import os
import shlex
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated

import typer

from egressgate.netpolicy.docker.deployment import Deployment
from egressgate.netpolicy.sandbox.backends.own_proxy import would_start_proxy
from egressgate.proxy.common.errors import EgressError, SetupError
from egressgate.proxy.common.state import is_locked
from egressgate.proxy.common.text import escape_controls
from egressgate.proxy.common.units import format_duration
from egressgate.proxy.policy.addresses import is_public
from egressgate.proxy.policy.content_rules import GitRule
from egressgate.proxy.policy.packages import PackagesRule
from egressgate.proxy.policy.patterns import RangePattern
from egressgate.proxy.policy.terms import Mode
from egressgate.proxy.server.acceptance import Acceptance, Review
from egressgate.proxy.server.settings import Settings
from egressgate.proxy.server.state_folder import open_trusted_state
from egressgate.proxy.server.watched_files import Unsettled, WatchedFiles

if TYPE_CHECKING:
    from egressgate.netpolicy.sandbox.sandbox import Sandbox
    from egressgate.proxy.policy.policy import Policy
    from egressgate.proxy.policy.rules import Rule

Yes = Annotated[bool, typer.Option("--yes", help="Accept the policy as it is, without asking.")]

_POLL = 0.2
_TIME_TO_RELOAD = 15


def require_accepted(settings: Settings, *, yes: bool, watch: bool = True) -> "Policy":
    """Return the policy once the user has accepted it, asking them if need be, or raise `SetupError`.

    Until this process ends, the folder's proxy then loads nothing wider unless they accept that too. With `watch`, a
    thread tells them when such a change waits.
    """
    acceptance = Acceptance(settings)
    review = acceptance.review()
    if not review.is_accepted:
        open_trusted_state(settings)  # Nobody is asked about a policy that could not be used anyway.
        _ask(settings, review, yes)
        acceptance.accept(review.files)
    acceptance.require()
    if is_locked(settings.state_dir):
        await_in_force(Deployment(settings), review.policy)
    if watch:
        threading.Thread(target=_tell_of_changes, args=(settings,), daemon=True).start()
        atexit.register(_tell_at_exit, settings, review)
    return review.policy


def ask_if_at_terminal(sandbox: "Sandbox", *, yes: bool, watch: bool = True) -> None:
    """Have the policy accepted if a person is there to answer, and this sandbox would start its own proxy."""
    if (yes or _is_at_terminal()) and sandbox.network != "none" and _may_start_proxy(sandbox):
        from egressgate.netpolicy.sandbox.sandbox import deployment_of  # `allow` and `trust` start no sandbox.

        deployment = deployment_of(sandbox)
        if would_start_proxy(deployment):
            require_accepted(deployment.settings, yes=yes, watch=watch)


def _may_start_proxy(sandbox: "Sandbox") -> bool:
    if sandbox.backend == "process":
        return True
    from egressgate.netpolicy.docker import engine  # Docker's client library is slow to import.

    return engine.needs_no_stack()


def await_in_force(deployment: Deployment, policy: "Policy") -> None:
    """Wait until the proxy that is running has this policy. It may have started with one that nobody saw."""
    settings, admin, deadline = deployment.settings, deployment.own_admin(), time.monotonic() + _TIME_TO_RELOAD
    if not admin or any(team.problems for team in policy.teams.values()):  # The proxy's digest then differs.
        return
    while deployment.given_admin or is_locked(settings.state_dir):  # It may end with its last sandbox.
        try:
            if (theirs := admin.get("policy"))["digest"] == policy.digest:
                return
            why = theirs.get("reload_error") or "Give the same --policy as it has, or another --state-dir."
        except SetupError as error:
            why = str(error)
        if time.monotonic() > deadline:
            raise SetupError(f"The proxy that is running does not enforce {settings.policy}. {why}")
        time.sleep(_POLL / 4)


def summary(review: Review) -> Iterator[str]:
    """Say all that a policy opens. Nothing is left out for length, since that is where a stranger would put it."""
    policy, (main, *others) = review.policy, review.files.paths
    yield str(policy)
    for file in (main, *others) if main.is_symlink() else others:
        yield f"reads {file}, a link to {file.readlink()}" if file.is_symlink() else f"reads {file}"
    by_host = defaultdict[str, list["Rule"]](list)
    for rule in policy.allows:
        by_host[_destination(rule)].append(rule)
    for host, rules in by_host.items():
        scope = "; ".join(dict.fromkeys(_scope(rules)))
        yield f"allows {host}" + (f" ({scope})" if all(rule.requests for rule in rules) else "")
    # What matters most comes last, next to the question.
    yield from dict.fromkeys(line for rule in policy.allows for line in _powers(rule))
    yield from _settings(policy)
    for change in review.widenings or ():
        subject = f"rule {change.rule.id}: " if change.rule else ""
        example = f", as in {change.example.probe.destination}" if change.example and change.rule else ""
        yield f"NEW since you accepted it: {subject}{change.shift.summary}{example}"


def trust_command(settings: Settings) -> str:
    return "egressgate trust" + f" --policy {shlex.quote(str(settings.policy))}" * settings.is_named("policy")


def _ask(settings: Settings, review: Review, yes: bool) -> None:
    why = "You have not accepted" if review.widenings is None else "Access has widened since you accepted"
    for line in (f"{why} the policy {settings.policy}:", *(f"  {line}" for line in summary(review))):
        print(escape_controls(line), file=sys.stderr)
    if yes:
        return
    if not _is_at_terminal():
        raise SetupError(f"There is no terminal to ask on. To accept it, run `{trust_command(settings)}` or add --yes.")
    with suppress(typer.Abort):
        if typer.confirm("Accept this policy?", err=True):
            return
    raise SetupError("The policy is not accepted, so nothing was started. Edit it, or give your own with --policy.")


def _is_at_terminal() -> bool:
    return os.isatty(0) and os.isatty(2)


def _destination(rule: "Rule") -> str:
    ports = rule.ports or ()
    host = "ANY public host" if rule.public else str(rule.host)
    return host if ports == (443,) else f"{host} on port {', '.join(map(str, ports))}"


def _scope(rules: "list[Rule]") -> Iterator[str]:
    """Say in a few words which requests a host's rules allow."""
    for content in (rule.content for rule in rules if rule.content):
        if isinstance(content, PackagesRule):
            yield _packages(content)
        elif isinstance(content, GitRule) and content.push:
            yield f"git, pushing to {', '.join(content.push)}"
        else:
            yield content.protocol
    if patterns := [pattern for rule in rules if not rule.content for pattern in rule.requests]:
        methods = {method for pattern in patterns for method in pattern.methods or ("any method",)}
        yield "read-only" if methods <= {"GET", "HEAD"} else ", ".join(sorted(methods))


def _packages(rule: PackagesRule) -> str:
    names = "any package" if "*" in rule.names else ", ".join(rule.names)
    age = f"at least {format_duration(rule.min_age)} old" if rule.min_age else "of any age"
    exempt = f" except {', '.join(rule.min_age_except)}" * bool(rule.min_age_except)
    return f"from {rule.protocol}: {names}, {age}{exempt}{', and `npm audit`' * rule.audit}"


def _powers(rule: "Rule") -> Iterator[str]:
    yield from (f"sends the secret {each.secret} to {_destination(rule)}" for each in rule.credentials)
    if isinstance(rule.host, RangePattern) and not is_public(rule.host.network):
        yield f"reaches the private address {_destination(rule)}"
    for network in (each for each in rule.resolves_to if not is_public(each)):
        yield f"reaches the private address {RangePattern(network)}, as {_destination(rule)}"
    if isinstance(rule.content, PackagesRule):
        yield from (f"reads advisories from {path}" for path in rule.content.advisories)
    if rule.tolerated:
        yield f"lets an agent with the taint {' or '.join(rule.tolerated)} use {_destination(rule)}"
    if rule.host_gateway:
        yield f"reaches this machine, as {_destination(rule)}"
    if rule.listen:
        yield f"listens on port {rule.listen}, for {_destination(rule)}"


def _settings(policy: "Policy") -> Iterator[str]:
    if policy.mode is Mode.REPORT:
        yield "lets EVERY unlisted name through (mode: report)"
    if policy.asks_by_default:
        yield "lets any unlisted host be approved (default: ask)"
    if policy.asks_when_tainted:
        yield "lets a tainted agent's requests be approved (when_tainted: ask)"
    for team in policy.teams.values():
        if team.mode is Mode.REPORT:
            yield f"lets EVERY unlisted name through for {', '.join(team.agents)} (team {team.name}, mode: report)"
        grants = [f"the secret {name}" for name in team.secrets]
        grants += [*(str(RangePattern(each)) for each in team.resolves_to), *["this machine"] * team.host_gateway]
        grants += [f"the advisories in {path}" for path in team.advisories]
        grants += [f"data with the taint {name}" for name in team.tolerates]
        if grants:
            yield f"lets team {team.name} use {', '.join(grants)}"
        if team.problems:
            yield f"has no rules for team {team.name}, whose file does not load"
    if quiet := [str(rule.host) for rule in policy.denies if rule.quiet]:
        yield f"refuses without telling you: {', '.join(dict.fromkeys(quiet))}"


def _tell_of_changes(settings: Settings) -> None:
    """Say so each time that the files come to hold a policy that has to wait."""
    acceptance, files = Acceptance(settings), WatchedFiles(settings.max_policy_size)
    files.load_again()
    while True:
        time.sleep(_POLL)
        with suppress(EgressError, Unsettled):
            if files.poll() and not files.load(acceptance.review, at_once=False).is_accepted:
                _tell_of_waiting(settings)


def _tell_at_exit(settings: Settings, at_start: Review) -> None:
    """Say it once more, since a program that draws the whole screen will have drawn over it."""
    with suppress(EgressError):
        if not at_start.files.is_on_disk() and not Acceptance(settings).review().is_accepted:
            _tell_of_waiting(settings)


def _tell_of_waiting(settings: Settings) -> None:
    text = escape_controls(
        f"egressgate: a change to {settings.policy} widens access, so none of it is in force. "
        f"To see and accept it, run `{trust_command(settings)}`."
    )
    with suppress(OSError):  # The terminal may be raw.
        os.write(2, os.fsencode(f"\a\r\n{text}\r\n" if os.isatty(2) else f"{text}\n"))
