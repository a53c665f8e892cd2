"""Reading a policy's own `tests`."""

from egressgate.proxy.policy import keys
from egressgate.proxy.policy.agents import ANONYMOUS, parse_agent
from egressgate.proxy.policy.destination import Malformed, parse_address
from egressgate.proxy.policy.expectations import Expectation
from egressgate.proxy.policy.keys import VERDICTS
from egressgate.proxy.policy.load.document import Node
from egressgate.proxy.policy.load.governance import read_parsed, read_taints
from egressgate.proxy.policy.load.problems import ParseError
from egressgate.proxy.policy.load.values import read_list, read_mapping, read_text
from egressgate.proxy.policy.operations import parse_operation
from egressgate.proxy.policy.targets import parse_target


def read_test(node: Node, file: str) -> Expectation:
    fields = read_mapping(node, "a test", keys.TEST)
    if len(verdicts := [verdict for verdict in VERDICTS if verdict in fields]) != 1:
        raise ParseError(node.line, "a test has one of `allow`, `deny` and `ask`, as in deny: files.example.org:443.")
    target = read_text(fields[verdicts[0]], verdicts[0])
    try:
        parse_target(target)
    except Malformed as error:  # It would be refused, and so a `deny` test would pass whatever the rules say.
        raise ParseError(node.line, f"a test takes one host:port or URL, with no wildcard: {error}.") from None
    named = "agent" in fields and read_text(fields["agent"], "agent") != ANONYMOUS
    return Expectation(
        verdicts[0],
        target,
        read_parsed(fields["agent"], "agent", parse_agent) if named else None,
        read_parsed(fields["method"], "method", _parse_method) if "method" in fields else None,
        tuple(str(read_parsed(item, "address", parse_address)) for item in read_list(fields.get("address"))),
        f"{file}:{node.line}",
        read_parsed(fields["operation"], "operation", _checked_operation) if "operation" in fields else None,
        taints=read_taints(fields.get("taint"), "taint"),
    )


def _checked_operation(text: str) -> str:
    parse_operation(text)
    return text


def _parse_method(text: str) -> str:
    if not (text.isascii() and text.replace("-", "").isalpha()):
        raise ValueError("write one method, such as GET")
    return text.upper()
