"""Describing how two policies' decisions on the same request differ. In doubt, a difference counts as wider."""

from collections.abc import Container, Iterable, Iterator, Sequence
from enum import StrEnum, auto
from functools import lru_cache
from ipaddress import IPv4Network, IPv6Network, collapse_addresses
from itertools import filterfalse
from typing import NamedTuple

from msgspec.structs import replace

from egressgate.proxy.common.units import format_duration
from egressgate.proxy.policy.addresses import Network
from egressgate.proxy.policy.content_rules import ModelRule
from egressgate.proxy.policy.decision import Decision, Reason, Verdict
from egressgate.proxy.policy.packages import PACKAGE_REASONS, PackagesRule
from egressgate.proxy.policy.patterns import RangePattern, covers
from egressgate.proxy.policy.rules import Protocol, Rule
from egressgate.proxy.policy.stripping import fold_name
from egressgate.proxy.policy.teams import Team
from egressgate.proxy.policy.terms import Credential, Limits, Rate, SecretKind


class Direction(StrEnum):
    WIDER = auto()
    NARROWER = auto()
    NEITHER = auto()


class VerdictChange(NamedTuple):
    direction: Direction
    kind: str
    summary: str


EVERYWHERE = ("report_mode", "default_ask", "identity")
"""These kinds of change come from a setting, and not from any one rule."""
# The reason of the stricter decision gives the kind of change, and its wording when access widens and narrows.
_CAUSES = {
    Reason.DEFAULT_DENY: ("reachable", "newly reachable", "no longer reachable"),
    Reason.EXPLICIT_DENY: ("deny", "no longer denied, and reachable", "now denied"),
    Reason.WRONG_AGENT: ("agents", "reachable by more agents", "reachable by fewer agents"),
    Reason.EXPIRED: ("expiry", "lasts longer", "ends sooner"),
    Reason.REQUEST_NOT_ALLOWED: ("requests", "allows more requests", "allows fewer requests"),
    Reason.AMBIGUOUS_REQUEST: ("requests", "allows more requests", "allows fewer requests"),
    Reason.APPROVAL_REQUIRED: ("approval", "no longer needs approval", "now needs approval"),
    Reason.IDENTITY_REQUIRED: ("identity", "anonymous clients are let in", "anonymous clients are refused"),
}
_BY_CONTENT = (Reason.CONTENT_NOT_ALLOWED, *PACKAGE_REASONS)
_ADDRESSES = ("addresses", "reaches more non-public addresses", "reaches fewer non-public addresses")
_REPORT_MODE = ("report_mode", "report mode lets unlisted names through", "unlisted names are no longer let through")
_REPORTED_CONTENT = ("content", "only reports what its lists refuse", "enforces its lists")
_PUBLIC = ("reachable", "any public host is newly reachable", "the public web is no longer reachable")
_DEFAULT_ASK = ("default_ask", "anything unlisted can be approved", "what is unlisted can no longer be approved")


def verdict_changes(before: Decision, after: Decision, known_taints: Container[str] = ()) -> Iterator[VerdictChange]:
    """`known_taints` are those that the old policy names, so that an agent may have them already."""
    was, now = before.verdict.openness, after.verdict.openness
    if was != now:
        closed, opened = (before, after) if was < now else (after, before)
        kind, *words = _CAUSES.get(closed.reason, _ADDRESSES)
        if opened.matched is None and closed.reason is Reason.DEFAULT_DENY:
            kind, *words = _DEFAULT_ASK if opened.verdict is Verdict.ASK else _REPORT_MODE
        if closed.reason in _BY_CONTENT:
            kind, words = "content", [f"now allows {closed.operation}", f"no longer allows {closed.operation}"]
            if opened.verdict is Verdict.WOULD_DENY:
                kind, *words = _REPORTED_CONTENT
        elif closed.reason is Reason.APPROVAL_REQUIRED and closed.matched and not closed.matched.approval:
            words = [f"{each} for {closed.operation}" for each in words]
        elif opened.matched and opened.matched.public and closed.reason is Reason.DEFAULT_DENY:
            kind, *words = _PUBLIC
        yield _wider_or_narrower(was < now, kind, *words)
    if was and now:
        yield from _condition_changes(before, after)
        yield from _taint_changes(before.matched, after.matched, known_taints)
    elif now and after.matched and after.matched.credential:
        yield from _credential_changes((), after.matched.credentials)
    elif was == now and (before.reason is Reason.EXPLICIT_DENY) != (after.reason is Reason.EXPLICIT_DENY):
        yield from _deny_changes(before, after)
    elif before.reason is after.reason is Reason.EXPLICIT_DENY and _is_quiet(before) != _is_quiet(after):
        summary = f"its refusals are {'no longer' if _is_quiet(after) else 'now'} listed for a sandbox's user"
        yield VerdictChange(Direction.NEITHER, "quiet", summary)


def _is_quiet(decision: Decision) -> bool:
    return bool(decision.matched and decision.matched.quiet)


def _deny_changes(before: Decision, after: Decision) -> Iterator[VerdictChange]:
    """Report a deny that changes no verdict. It still guards against later allows, and names that resolve into it."""
    if Reason.IDENTITY_REQUIRED not in (before.reason, after.reason):
        removed = before.reason is Reason.EXPLICIT_DENY
        yield _wider_or_narrower(
            removed, "deny", "no longer denied, though not allowed", "now denied, and was not allowed"
        )


def _condition_changes(before: Decision, after: Decision) -> Iterator[VerdictChange]:
    old, new = before.matched, after.matched
    if (before.reason in _BY_CONTENT) != (is_dropped := after.reason in _BY_CONTENT):
        what = f"{(after if is_dropped else before).operation}, though report mode lets it by"
        yield _wider_or_narrower(not is_dropped, "content", f"now lists {what}", f"no longer lists {what}")
    elif before.verdict is Verdict.WOULD_DENY and after.verdict is Verdict.ALLOW:
        yield VerdictChange(Direction.NEITHER, "listed", "passed in report mode, and now has a rule")
    if before.inspect != after.inspect:
        yield _wider_or_narrower(before.inspect, "inspect", "is no longer inspected", "is now inspected")
    if before.protocol != after.protocol:
        yield _wider_or_narrower(
            after.protocol is Protocol.TCP, "protocol", "carries any protocol", "carries only TLS and HTTP"
        )
    yield from _credential_changes(old.credentials if old else (), new.credentials if new else ())
    yield from _content_changes(old, new)
    if new and new.public and new.requests and old and old.requests and not old.public:
        yield VerdictChange(Direction.NEITHER, "listed", "no longer has a rule, and is left to the public one")
    for what in Limits.__struct_fields__:
        limits = [getattr(rule.limits, what) if rule and rule.limits else None for rule in (old, new)]
        if limits[0] != limits[1]:
            was, now = (rate.describe(as_size=what == "upload") if rate else "none" for rate in limits)
            summary = f"the limit on {what} goes from {was} to {now}"
            yield _wider_or_narrower(_is_looser(*limits), "limits", summary, summary)
    if (gateway := bool(new and new.host_gateway)) != bool(old and old.host_gateway):
        yield _wider_or_narrower(
            gateway, "addresses", "may reach the Docker host", "may no longer reach the Docker host"
        )
    if (port := new and new.listen) != (old and old.listen):
        yield VerdictChange(Direction.NEITHER, "listen", f"listens on {f'port {port}' if port else 'no port'}")


def _taint_changes(old: Rule | None, new: Rule | None, known: Container[str]) -> Iterator[VerdictChange]:
    was, now = (rule.taint if rule else None for rule in (old, new))
    if was and was != now:
        yield VerdictChange(Direction.WIDER, "taint", f"no longer gives the taint {was}")
    if now and was != now:
        yield VerdictChange(Direction.NARROWER, "taint", f"now gives the taint {now}")
    if was and was == now and old and new and new.team and not old.team:
        yield VerdictChange(Direction.WIDER, "taint", f"gives the taint {now} as a team's own, which it may tolerate")
    were, are = (set(rule.tolerated if rule else ()) for rule in (old, new))
    for name in sorted(were ^ are):
        if name in known or name != now:  # A new taint's own rule tolerates it, which opens nothing.
            words = f"now takes data from agents with the taint {name}", f"no longer tolerates the taint {name}"
            yield _wider_or_narrower(name in are, "tolerates", *words)
    if are and were and old and new and old.team and not new.team:
        yield VerdictChange(Direction.WIDER, "tolerates", "tolerates its taints whoever gave them, and needs no grant")


def _content_changes(old: Rule | None, new: Rule | None) -> Iterator[VerdictChange]:
    """Report a change in how content is read. A change to a list shows in the verdicts on operations."""
    was, now = (rule.content.protocol if rule and rule.content else None for rule in (old, new))
    if was and was != now:
        yield VerdictChange(Direction.WIDER, "content", f"is no longer read as {was}")
    elif now and not was:
        yield VerdictChange(Direction.NARROWER, "content", f"is now read as {now}")
    were, are = (set(SecretKind) - set(rule.scan.exempt) if rule and rule.scan else set() for rule in (old, new))
    for kinds, is_wider in ((were - are, True), (are - were, False)):
        if kinds:
            what = "secrets" if SecretKind.PROXY_SECRET in kinds else ", ".join(sorted(kinds))
            yield _wider_or_narrower(is_wider, "scan", f"is no longer scanned for {what}", f"is now scanned for {what}")
    if old and old.scan and new and new.scan and old.scan.redacts != new.scan.redacts:
        words = "forwards a request that holds a secret, with that overwritten", "refuses a request that holds a secret"
        yield _wider_or_narrower(new.scan.redacts, "scan", *words)
    earlier, later = (rule and rule.content for rule in (old, new))
    if isinstance(earlier, ModelRule) and isinstance(later, ModelRule) and earlier.shared_ids != later.shared_ids:
        what = "name stored files and responses that the agent was not given"
        yield _wider_or_narrower(later.shared_ids, "content", f"requests may {what}", f"requests may no longer {what}")
    if isinstance(earlier, PackagesRule) and isinstance(later, PackagesRule) and was == now:
        yield from _package_changes(earlier, later)


@lru_cache(maxsize=16)  # Every request that is tried on a host has the same two rules.
def _package_changes(old: PackagesRule, new: PackagesRule) -> list[VerdictChange]:
    """Compare each key by itself. The lists can hold thousands of names, which is too many to try in combination."""
    changes = []

    def note(is_wider: bool, summary: str, items: Iterable[str]) -> None:
        if listed := ", ".join(items):
            changes.append(_wider_or_narrower(is_wider, "content", *[summary.format(listed)] * 2))

    note(True, "now allows the packages {}", filterfalse(old.allowed.covers, new.names))
    note(False, "no longer allows all of the packages {}", filterfalse(new.allowed.covers, old.names))
    note(True, "no longer denies all of the packages {}", filterfalse(new.denied.covers, old.deny))
    note(False, "now denies the packages {}", filterfalse(old.denied.covers, new.deny))
    if old.min_age != new.min_age:
        ages = " to ".join(format_duration(rule.min_age) if rule.min_age else "none" for rule in (old, new))
        note((new.min_age or 0) < (old.min_age or 0), "`min_age` goes from {}", [ages])
    if old.min_age and new.min_age:
        note(True, "now exempts {} from `min_age`", filterfalse(old.exempt.covers, new.min_age_except))
        note(False, "no longer exempts all of {} from `min_age`", filterfalse(new.exempt.covers, old.min_age_except))
    note(True, "no longer refuses what is listed in {}", sorted({*old.advisories} - {*new.advisories}))
    note(False, "now refuses what is listed in {}", sorted({*new.advisories} - {*old.advisories}))
    if old.audit != new.audit:
        note(new.audit, "{} allows `npm audit`", ["now" if new.audit else "no longer"])
    return changes


def _credential_changes(old: Sequence[Credential], new: Sequence[Credential]) -> Iterator[VerdictChange]:
    before = {replace(each, keep=()) for each in old}
    for gone in (each for each in old if each.place not in {other.place for other in new}):
        if not new or gone.secret not in {each.secret for each in new}:
            yield VerdictChange(
                Direction.WIDER, "credential", f"lets the sandbox send its own in place of {gone.secret}"
            )
    if not new:
        return
    for added in (each for each in new if replace(each, keep=()) not in before):
        yield VerdictChange(
            Direction.WIDER, "credential", f"adds the secret {added.secret}{' in a new way' * bool(old)}"
        )
    were, are = ({fold_name(name): name for each in some for name in each.keep} for some in (old, new))
    for folded in sorted(were.keys() ^ are.keys()):
        own = f"its own {(were | are)[folded]}"
        yield _wider_or_narrower(
            folded in are, "keep", f"lets the sandbox send {own}", f"no longer lets the sandbox send {own}"
        )


def _is_looser(old: Rate | None, new: Rate | None) -> bool:
    """Return whether the new rate allows more, either in a burst or over time."""
    if old is None or new is None:
        return new is None
    return new.amount > old.amount or new.amount * -(-old.seconds // new.seconds) > old.amount


def _wider_or_narrower(is_wider: bool, kind: str, wider: str, narrower: str) -> VerdictChange:
    return (
        VerdictChange(Direction.WIDER, kind, wider) if is_wider else VerdictChange(Direction.NARROWER, kind, narrower)
    )


def team_changes(was: Team | None, now: Team | None) -> Iterator[VerdictChange]:
    """Describing how an agent's team changes, apart from its rules.

    A new grant counts as a widening even if no rule uses it yet, since the team can then use it without another review.
    """
    for team, which in ((was, "old"), (now, "new")):
        if team and team.problems:  # A running proxy keeps the team's last good rules, and those are not known here.
            summary = f"the {which} file of team {team.name} does not load and counts as empty, so review it by hand"
            yield VerdictChange(Direction.WIDER, "undecided", summary)
    if was and now and was.name != now.name:
        yield VerdictChange(Direction.NEITHER, "team", f"agents move from team {was.name} to team {now.name}")
    elif now and not was:
        yield VerdictChange(Direction.NEITHER, "team", f"agents join team {now.name}, whose file now has a say")
    elif was and not now:
        yield VerdictChange(Direction.NEITHER, "team", f"agents leave team {was.name}, and are in no team")
    if now:
        for grant in _grants_beyond(now, was):
            yield VerdictChange(Direction.WIDER, "grant", f"team {now.name} may now use {grant}")
    if was:
        for grant in _grants_beyond(was, now):
            yield VerdictChange(Direction.NARROWER, "grant", f"team {was.name} may no longer use {grant}")


def _grants_beyond(team: Team, other: Team | None) -> Iterator[str]:
    """Yield each grant of `team` that `other` lacks, in whole or in part."""
    yield from (f"the secret {name}" for name in team.secrets if not (other and name in other.secrets))
    yield from (f"the advisories in {path}" for path in team.advisories if not (other and path in other.advisories))
    yield from (f"data with the taint {name}" for name in team.tolerates if not (other and name in other.tolerates))
    networks = other.resolves_to if other else ()
    granted: list[Network] = [
        *collapse_addresses(each for each in networks if isinstance(each, IPv4Network)),
        *collapse_addresses(each for each in networks if isinstance(each, IPv6Network)),
    ]
    for network in team.resolves_to:
        if not any(covers(RangePattern(each), RangePattern(network)) for each in granted):
            yield f"the addresses {RangePattern(network)}"
    if team.host_gateway and not (other and other.host_gateway):
        yield "the Docker host"
