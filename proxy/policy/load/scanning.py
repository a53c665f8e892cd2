"""The reader of a rule's `scan` and `scan_except`."""

from collections.abc import Mapping

from egressgate.proxy.policy import keys
from egressgate.proxy.policy.keys import EXEMPTABLE
from egressgate.proxy.policy.load.document import Node
from egressgate.proxy.policy.load.problems import ParseError
from egressgate.proxy.policy.load.values import read_choice, read_list
from egressgate.proxy.policy.scanning import Scan, SecretKind


def read_scan(fields: Mapping[str, Node]) -> Scan | None:
    if "scan" not in fields:
        if "scan_except" in fields:
            message = "`scan_except` needs `scan: secrets` or `scan: redact`. Add one, or remove it."
            raise ParseError(fields["scan_except"].line, message)
        return None
    action = read_choice(fields["scan"], "scan", keys.CONTENT["scan"].choices)
    exempt = {read_choice(item, "scan_except", EXEMPTABLE) for item in read_list(fields.get("scan_except"))}
    return Scan(tuple(sorted(map(SecretKind, exempt))), redacts=action == "redact")
