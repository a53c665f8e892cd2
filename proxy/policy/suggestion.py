"""What to tell an operator about a recorded refusal: a new entry for `allow`, or else which rule to change and how.

A sandbox chose the host, and someone will paste the entry into a policy. So it names exactly one host, in quotes.
"""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from egressgate.proxy.policy.addresses import METADATA_NAMES, AddressKind, classify
from egressgate.proxy.policy.decision import Reason
from egressgate.proxy.policy.destination import Malformed, join_authority, parse_host
from egressgate.proxy.policy.patterns import only_host
from egressgate.proxy.policy.rules import Rule

MOST_ADDRESSES = 16
"""How many of a name's addresses are recorded and suggested. Whoever owns the name chooses how many it has."""
_CA_NOT_TRUSTED = (
    "The proxy inspects this host, and the program broke off the TLS handshake, so it probably does not trust the "
    "proxy's CA. Point it at the file that SSL_CERT_FILE names. If it pins certificates, its rule must not inspect."
)
_OWN_LOOKUP = "The program looked this name up itself. It has to use the proxy that HTTPS_PROXY names."
_OTHER_PORTS = "The program looked this name up itself, so for a port other than 443 or 80 its rule needs `listen`."


def suggestion(record: Mapping[str, Any]) -> str | None:
    """Return an entry for `allow` as YAML, or None if no new entry would help."""
    host, port = record["host"], record["port"]
    # Beside the rule that governs a host, a second would not load, or would take the host out of its restrictions.
    if record.get("rule") or not _may_be_allowed(host):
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
    if rule is None or not addresses:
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
