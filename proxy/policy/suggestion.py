"""What to tell an operator about a refusal: the command or the entry that allows it, or else which rule to change.

A sandbox chose the host and the path, and someone will paste the advice into a shell or a policy. So it names exactly
one host, and paths that hold no wildcard, in words that neither a shell nor YAML can take for anything else.
"""

import json
import re
import shlex
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from egressgate.proxy.policy.addresses import METADATA_NAMES, AddressKind, classify
from egressgate.proxy.policy.content_rules import GitRule
from egressgate.proxy.policy.decision import Decision, Reason
from egressgate.proxy.policy.destination import Malformed, join_authority, parse_host
from egressgate.proxy.policy.packages import PackagesRule
from egressgate.proxy.policy.patterns import only_host
from egressgate.proxy.policy.request_rules import HttpRequest, allows, parse_request_pattern
from egressgate.proxy.policy.rules import Rule

MOST_ADDRESSES = 16
"""How many of a name's addresses are recorded and suggested. Whoever owns the name chooses how many it has."""
MAX_ROUTE = 255
USE_HTTPS = "This host has a `git` rule, which SSH would go round. Use the repository's HTTPS address."
_UNANSWERED = (Reason.APPROVAL_TIMEOUT, Reason.TOO_MANY_APPROVALS, Reason.RESET)
"""With no rule, these are the ways in which a wait under `default: ask` ends without an answer."""
_PLAIN_ROUTE = re.compile(r"[A-Z]+ /[A-Za-z0-9/._~@:+,=%-]*")
_CA_NOT_TRUSTED = (
    "The proxy inspects this host, and the program broke off the TLS handshake, so it probably does not trust the "
    "proxy's CA. Point it at the file that SSL_CERT_FILE names. If it pins certificates, its rule must not inspect."
)
_OWN_LOOKUP = "The program looked this name up itself. It has to use the proxy that HTTPS_PROXY names."
_OTHER_PORTS = "The program looked this name up itself, so for a port other than 443 or 80 its rule needs `listen`."


def allow_command(host: str, port: int | None, team: str | None = None, flags: Iterable[str] = ()) -> str | None:
    """Return the command that allows this destination, with these flags. Some hosts get none."""
    if host.startswith("-") or not _may_be_allowed(host):  # The first would be read as a flag.
        return None
    return shlex.join(["egressgate", "allow", join_authority(host, port), *flags, *(["--team", team] if team else [])])


def route_flags(routes: Iterable[str], *, with_credential: bool) -> list[str]:
    """Return the flags for routes that `may_allow_route` has passed. Without its rule's secret, a route would fail."""
    return [word for route in routes for word in ("--request", route)] + ["--with-credential"] * with_credential


def how_to_allow(host: str, port: int | None, team: str | None, flags: Iterable[str] = ()) -> str:
    """Return a sentence for the client. It may be a model, which can only pass the command on to a person."""
    command = allow_command(host, port, team, flags)
    if command is None:
        return "No command allows this host."
    where = f"in the file of team {team}" if team else "in the policy"
    return f"If it is needed, a person outside the sandbox can allow it {where} with `{command}`."


def command_for(record: Mapping[str, Any], flags: Sequence[str] = ()) -> str | None:
    """Return the command that allows a recorded refusal. `flags` name its routes, which a record lacks."""
    host, port, rule, team = record["host"], record["port"], record.get("rule"), record.get("team")
    if rule and not rule.startswith(f"{team}/"):  # No team's file can overrule a top-level rule.
        team = None
    if flags:
        return allow_command(host, port, team, flags)
    reason, addresses = record.get("cause", record["reason"]), record.get("unlisted", ())
    if reason == Reason.PRIVATE_ADDRESS and addresses and all(map(_may_be_allowed, addresses)):
        flags = [word for address in addresses if address != host for word in ("--resolves-to", address)]
        return allow_command(host, port, team, flags)
    lacks_a_rule = reason in (Reason.DEFAULT_DENY, *_UNANSWERED) and _takes_a_rule(record)
    return allow_command(host, port, team) if lacks_a_rule else None


def may_allow_route(decision: Decision, route: str) -> bool:
    """Return whether a new rule for just this method and path would let the refused request through."""
    rule = decision.matched
    if decision.reason is not Reason.REQUEST_NOT_ALLOWED or rule is None:
        return False
    # A rule for a route would go round the checks of refs, of packages, and of what else a signed request touches.
    if isinstance(rule.content, GitRule | PackagesRule) or rule.signs_for:
        return False
    if len(route) > MAX_ROUTE or not _PLAIN_ROUTE.fullmatch(route):
        return False
    method, path = route.split(" ")
    try:
        pattern = parse_request_pattern(route)
        return "*" not in pattern.path and allows([pattern], HttpRequest(method, path).readings())
    except ValueError:
        return False


def suggestion(record: Mapping[str, Any]) -> str | None:
    """Return an entry for `allow` as YAML, or None if no new entry would help."""
    host, port = record["host"], record["port"]
    if not _takes_a_rule(record):
        return None
    if record.get("cause") == Reason.DEFAULT_DENY:  # A DNS query, which does not say for which port.
        return json.dumps(host)
    if not port or record["reason"] not in (Reason.DEFAULT_DENY, Reason.PRIVATE_ADDRESS):
        return None
    target = json.dumps(join_authority(host, port))
    if record["reason"] == Reason.DEFAULT_DENY or not isinstance(parse_host(host), str):
        return target
    addresses = record.get("unlisted") or [record.get("address", "")]
    return f"{{host: {target}, resolves_to: {json.dumps(addresses)}}}" if all(map(_may_be_allowed, addresses)) else None


def explanation(record: Mapping[str, Any]) -> str:
    detail = str(record.get("advice") or record.get("detail", ""))
    match record["reason"]:
        case Reason.CA_NOT_TRUSTED:
            return _CA_NOT_TRUSTED
        case Reason.DIRECT_DNS if "cause" not in record:
            return _OWN_LOOKUP
        case Reason.DIRECT_DNS if record["cause"] == Reason.DEFAULT_DENY:
            return f"{detail} {_OTHER_PORTS}".lstrip()
        case Reason.PRIVATE_ADDRESS if record.get("rule") and not detail:  # A flood is recorded only as counts.
            return f"Its address is not public. If that is expected, add it to `resolves_to` in rule {record['rule']}."
    return detail


def rule_change(rule: Rule | None, addresses: Sequence[str]) -> str | None:
    """Say how to change a rule so that it allows these non-public addresses.

    This is for the operator. It shows the policy's path and the rule's other ranges, which no sandbox is told.
    """
    if rule is None or rule.public or not addresses:
        return None
    addresses = addresses[:MOST_ADDRESSES]
    ranges = json.dumps([*map(str, rule.resolves_to), *["host-gateway"] * rule.host_gateway, *addresses])
    which = f"rule {rule.id} at {rule.source}"
    if _is_only_a_host(rule):
        change = f"replace {which} with: {{host: {json.dumps(rule.id)}, resolves_to: {ranges}}}"
    else:
        change = f"change {which} to have: resolves_to: {ranges}"
    reach = "" if only_host(rule.host) else f" for any name that {rule.host} matches"
    return f"It resolves to {', '.join(addresses)}, which is not public. If that is expected{reach}, {change}"


def _takes_a_rule(record: Mapping[str, Any]) -> bool:
    # Beside the rule that governs a host, a second would not load, or would take the host out of its restrictions.
    return not record.get("rule") and _may_be_allowed(record["host"]) and USE_HTTPS not in record.get("detail", "")


def _is_only_a_host(rule: Rule) -> bool:
    """Return whether the rule could have been written as one string, to which no key can be added."""
    if rule.ports is None or len(rule.ports) > 1:
        return False
    text = join_authority(str(rule.host), rule.ports[0])
    return rule == Rule(id=text, host=rule.host, ports=rule.ports, source=rule.source)


def _may_be_allowed(text: str) -> bool:
    try:
        host = parse_host(text)
    except Malformed:
        return False
    return (
        host not in METADATA_NAMES
        if isinstance(host, str)
        else classify(host) in (AddressKind.PUBLIC, AddressKind.PRIVATE)
    )
