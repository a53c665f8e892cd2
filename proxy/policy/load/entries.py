"""Reading one entry of `allow`, `deny_explicit` or `tests`."""

import re
from collections.abc import Collection

from msgspec.structs import replace

from egressgate.proxy.policy import keys
from egressgate.proxy.policy.addresses import Network
from egressgate.proxy.policy.agents import ANONYMOUS, Audience, parse_agent
from egressgate.proxy.policy.content_rules import GitRule, ModelRule
from egressgate.proxy.policy.destination import (
    Malformed,
    parse_address,
    parse_port,
    parse_target,
    recordable_host,
    split_authority,
)
from egressgate.proxy.policy.examples import Expectation
from egressgate.proxy.policy.keys import MAX_MESSAGE, VERDICTS
from egressgate.proxy.policy.load.content import place_credentials, read_content, read_scan
from egressgate.proxy.policy.load.document import Node
from egressgate.proxy.policy.load.problems import ParseError, quoted
from egressgate.proxy.policy.load.values import (
    read_audience,
    read_choice,
    read_credentials,
    read_expiry,
    read_limits,
    read_list,
    read_mapping,
    read_owner,
    read_parsed,
    read_ports,
    read_prose,
    read_requests,
    read_switch,
    read_taints,
    read_text,
)
from egressgate.proxy.policy.operations import parse_operation
from egressgate.proxy.policy.patterns import (
    Everything,
    NamePattern,
    Pattern,
    RangePattern,
    only_host,
    parse_network,
    parse_pattern,
)
from egressgate.proxy.policy.request_rules import lower_case
from egressgate.proxy.policy.rules import Protocol, Rule, default_id
from egressgate.proxy.policy.taints import parse_taint_name

_NOT_FOR_THE_PUBLIC = ("credential", "resolves_to", "listen", "git", "graphql", "mcp", "model", "packages")
_TAKEN_PORTS = (53, 80, 443)
_HOST_GATEWAY = "host-gateway"
_ID = re.compile(r"[!-~]{1,128}")
_PATH = re.compile(r"://|[?#@]|/(?![0-9]+\]?(?::|$))")
_CURLY = re.compile("[\u2018\u2019\u201c\u201d]")


def read_denies(node: Node, file: str) -> list[Rule]:
    """Read an entry of `deny_explicit`, which gives one rule for each of its hosts."""
    if isinstance(node.value, dict) and (expiry := node.value.get("expires")):
        raise ParseError(expiry.line, "only allows expire. Remove `expires`, and the deny when it has served.")
    return [_deny(fields, f"{file}:{node.line}") for fields in _for_each_host(node, "a deny", keys.DENY)]


def read_allows(node: Node, file: str, audience: Audience = ()) -> list[Rule]:
    """Read an entry of `allow`. `audience` holds the agents that the includes above the entry limit it to."""
    hosts = _for_each_host(node, "an allow", keys.ALLOW)
    rules, fields = [_allow(each, f"{file}:{node.line}", audience) for each in hosts], hosts[0]
    if "packages" in fields:
        rules = place_credentials(rules, fields)
    if any(rule.credential and only_host(rule.host) is None for rule in rules):
        raise ParseError(fields["credential"].line, "a credential goes to one exact host. Write a rule for each.")
    return rules


def _deny(fields: dict[str, Node], source: str) -> Rule:
    host, ports = _host_and_ports(fields)
    return Rule(
        id=_id(fields, host, ports),
        host=host,
        ports=ports,
        purpose=read_prose(fields.get("purpose"), "purpose"),
        owner=read_owner(fields.get("owner")),
        message=read_prose(fields.get("message"), "message", MAX_MESSAGE),
        agents=read_audience(fields.get("agents")),
        quiet="quiet" in fields and read_switch(fields["quiet"], "quiet"),
        accept=_accept(fields),
        source=source,
    )


def _allow(fields: dict[str, Node], source: str, audience: Audience) -> Rule:
    host, ports = _host_and_ports(fields)
    is_public = "public" in fields and read_switch(fields["public"], "public")
    if is_public:
        _check_public(host, fields)
    else:
        _refuse_too_wide(host, fields["host"].line)
    ports = ports or (443,)
    resolves_to, host_gateway = read_resolves_to(fields.get("resolves_to"))
    if (resolves_to or host_gateway) and isinstance(host, RangePattern):
        line = read_list(fields["resolves_to"])[0].line
        raise ParseError(line, "`resolves_to` is for names, and this host is an address. Remove it.")
    requests, credentials = read_requests(fields.get("requests")), read_credentials(fields.get("credential"))
    content, scan, limits = read_content(fields), read_scan(fields), read_limits(fields.get("limits"))
    if limits and limits.tokens and not isinstance(content, ModelRule):
        raise ParseError(fields["limits"].line, "`tokens` are counted by a `model` rule. Add one, or remove the limit.")
    ignore_case = "ignore_case" in fields and read_switch(fields["ignore_case"], "ignore_case")
    if ignore_case:
        if not (requests or isinstance(content, GitRule)):
            raise ParseError(
                fields["ignore_case"].line, "`ignore_case` is about `requests` or `git`. Add one, or remove it."
            )
        requests = tuple(each.in_lower_case() for each in requests)
        if isinstance(content, GitRule):
            content = replace(content, repos=tuple(sorted(set(map(lower_case, content.repos)))))
    reading = [key for key in ("requests", "credential", *keys.CONTENT) if key in fields]
    inspect = read_switch(fields["inspect"], "inspect") if "inspect" in fields else bool(reading)
    if reading and not inspect:
        raise ParseError(fields["inspect"].line, f"rules with `{reading[0]}` need inspection. Remove `inspect`.")
    protocol = None
    if "protocol" in fields:
        protocol = Protocol(read_choice(fields["protocol"], "protocol", keys.ALLOW["protocol"].choices))
        if inspect and protocol is Protocol.TCP:
            raise ParseError(fields["protocol"].line, "only HTTP can be inspected. Remove `protocol: tcp`.")
    return Rule(
        id=_id(fields, host, ports),
        host=host,
        ports=ports,
        purpose=read_prose(fields.get("purpose"), "purpose"),
        owner=read_owner(fields.get("owner")),
        message=read_prose(fields.get("message"), "message", MAX_MESSAGE),
        resolves_to=resolves_to,
        host_gateway=host_gateway,
        expires=read_expiry(fields["expires"]) if "expires" in fields else None,
        protocol=protocol,
        inspect=inspect,
        agents=(*audience, *read_audience(fields.get("agents"))),
        requests=requests or (content.own_requests() if content else ()),
        ignore_case=ignore_case,
        content=content,
        scan=scan,
        credential=credentials[0] if credentials else None,
        more_credentials=credentials[1:],
        approval="approval" in fields
        and bool(read_choice(fields["approval"], "approval", keys.ALLOW["approval"].choices)),
        limits=limits,
        accept=_accept(fields),
        listen=_listen(fields.get("listen"), host, ports),
        source=source,
        public=is_public,
        taint=read_parsed(fields["taint"], "taint", parse_taint_name) if "taint" in fields else None,
        tolerates=read_taints(fields.get("tolerates"), "tolerates"),
    )


def _for_each_host(node: Node, what: str, known: Collection[str]) -> list[dict[str, Node]]:
    """Return an entry's fields, once for each of its hosts."""
    if isinstance(node.value, list):
        raise ParseError(node.line, 'this is a list inside a list. An IPv6 address needs quotes: "[2001:db8::1]".')
    if not node.value:
        raise ParseError(node.line, "this entry is empty. Give it a host, or remove the dash.")
    if isinstance(node.value, str):
        return [{"host": node}]
    fields = read_mapping(node, what, known)
    if "hosts" not in fields:
        if "host" not in fields:
            raise ParseError(node.line, "this rule has no `host`. If it continues the rule above, remove its dash.")
        if isinstance(hosts := fields["host"].value, list) and len(hosts) > 1:
            raise ParseError(fields["host"].line, "`host` takes one value. For a list, write `hosts`.")
        return [fields]
    if "host" in fields:
        raise ParseError(fields["host"].line, "this rule has both `host` and `hosts`. List them all under `hosts`.")
    if not (hosts := read_list(fields["hosts"])):
        raise ParseError(fields["hosts"].line, "`hosts` is empty. List at least one, or remove the rule.")
    return [fields | {"host": host} for host in hosts]


def _host_and_ports(fields: dict[str, Node]) -> tuple[Pattern, tuple[int, ...] | None]:
    node = fields["host"]
    text = read_text(node, "host")
    if _CURLY.search(text):
        raise ParseError(node.line, f'{text} has curly quotes, which are not quotes to YAML. Use straight ones: ".')
    if _PATH.search(text):  # Dropping the path would allow more than was written. A URL may hold a password.
        host = quoted(recordable_host(text))
        raise ParseError(node.line, f"a rule takes a host and a port, not a URL or a path. For all of it write {host}.")
    if re.search(r"[\s,]", text):
        raise ParseError(node.line, f'{quoted(text)} is not one host. Give each its own line, starting with "- ".')
    try:
        host, port = split_authority(text)
        pattern = parse_pattern(host)
    except Malformed as error:
        raise ParseError(node.line, f"{quoted(text)} is not a host: {error}.") from None
    given = {read_ports(fields[key], key) for key in ("port", "ports") if key in fields}
    if port:
        given.add((port,))
    if len(given) > 1:
        raise ParseError(node.line, "this rule gives its ports twice. List them once, as in ports: [80, 443].")
    return pattern, given.pop() if given else None


def _listen(node: Node | None, host: Pattern, ports: tuple[int, ...]) -> int | None:
    if node is None:
        return None
    if only_host(host) is None or len(ports) > 1:
        raise ParseError(node.line, "`listen` leads to one exact host and one port. Write a rule for each.")
    if (port := read_parsed(node, "listen", parse_port)) in _TAKEN_PORTS:
        raise ParseError(
            node.line, f"port {port} is the proxy's own, for DNS or direct clients. Choose another, or none."
        )
    return port


def _check_public(host: Pattern, fields: dict[str, Node]) -> None:
    if not isinstance(host, Everything):
        raise ParseError(fields["public"].line, 'a public rule has host: "*". For this one host, remove `public`.')
    for key in _NOT_FOR_THE_PUBLIC:
        if key in fields:
            raise ParseError(fields[key].line, f"a public rule cannot have `{key}`. Give that to a rule for one host.")


def _refuse_too_wide(host: Pattern, line: int) -> None:
    match host:
        case NamePattern(name, below=True) if "." not in name:
            what = "a whole top-level domain"
        case RangePattern(network) if network.prefixlen == 0:
            what = "every address"
        case Everything():
            what = "everything"
        case _:
            return
    fix = "List the hosts that are needed; `mode: report` helps to find them."
    fix += " To read the public web, use `egressgate allow --preset web`." * isinstance(host, Everything)
    raise ParseError(line, f"{quoted(str(host))} would allow {what}. {fix}")


def read_resolves_to(node: Node | None) -> tuple[tuple[Network, ...], bool]:
    """Return the ranges that are listed, and whether `host-gateway` is."""
    networks, host_gateway = set(), False
    for item in read_list(node):
        text = read_text(item, "resolves_to")
        if text.lower() == _HOST_GATEWAY:
            host_gateway = True
            continue
        try:
            network = parse_network(text)
        except Malformed as error:
            raise ParseError(
                item.line, f"{quoted(text)} is not an address, a range or {_HOST_GATEWAY}: {error}."
            ) from None
        if network.prefixlen == 0:
            raise ParseError(item.line, f"{network} would open every private address. Name the range that is needed.")
        networks.add(network)
    return tuple(sorted(networks, key=str)), host_gateway


def _id(fields: dict[str, Node], host: Pattern, ports: tuple[int, ...] | None) -> str:
    if "id" not in fields:
        return default_id(host, ports)
    text = read_text(fields["id"], "id")
    if not _ID.fullmatch(text):
        raise ParseError(fields["id"].line, "an `id` is up to 128 ASCII characters with no spaces, such as docs-read.")
    return text


def _accept(fields: dict[str, Node]) -> tuple[str, ...]:
    return tuple(read_text(item, "accept").lower() for item in read_list(fields.get("accept")))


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
