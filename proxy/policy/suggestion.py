"""What to tell an operator about a recorded refusal, and the entry for `allow` that would end it.

A sandbox chose the host, and someone will paste the entry into a policy. So it names exactly one host, in quotes.
"""

import json
from collections.abc import Mapping
from typing import Any

from egressgate.proxy.policy.addresses import METADATA_NAMES, AddressKind, classify
from egressgate.proxy.policy.decision import Reason
from egressgate.proxy.policy.destination import Malformed, join_authority, parse_host


def suggestion(record: Mapping[str, Any]) -> str | None:
    """Return an entry for `allow` as YAML, or None if no entry would help."""
    host, port = record["host"], record["port"]
    if not _may_be_allowed(host):
        return None
    if record.get("cause") == Reason.DEFAULT_DENY:  # A DNS query, which does not say for which port.
        return json.dumps(host)
    if not port:
        return None
    if record["reason"] == Reason.DEFAULT_DENY:
        return json.dumps(join_authority(host, port))
    if record["reason"] == Reason.PRIVATE_ADDRESS and _may_be_allowed(record.get("address", "")):
        return f"{{host: {json.dumps(host)}, port: {port}, resolves_to: [{json.dumps(record['address'])}]}}"
    return None


def explanation(record: Mapping[str, Any]) -> str:
    if record["reason"] == Reason.DIRECT_DNS and "cause" not in record:
        return "The program looked this name up itself. It has to use the proxy that HTTPS_PROXY names."
    return str(record.get("detail", ""))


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
