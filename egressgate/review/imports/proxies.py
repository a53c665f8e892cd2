"""Reading other proxies' rules: squid.conf's `acl` and `http_access` lines, and Smokescreen's ACL."""

import re
from collections.abc import Iterator
from contextlib import suppress

from msgspec import Struct
from msgspec.structs import replace

from egressgate.proxy.policy.agents import parse_agent
from egressgate.proxy.policy.destination import Malformed, join_authority
from egressgate.proxy.policy.load.document import Node, ValueCounter, parse_document
from egressgate.proxy.policy.load.files import MAX_VALUES
from egressgate.proxy.policy.load.problems import ParseError, quoted
from egressgate.proxy.policy.load.values import read_list, read_mapping, read_text
from egressgate.proxy.policy.patterns import Everything, Pattern, covers, parse_pattern
from egressgate.review.draft import Note
from egressgate.review.imports.translate import ImportedEntry, ImportedRule, PublicRule

_OF_HOSTS = ("dstdomain", "ssl::server_name", "dst")
_OF_CLIENTS = ("src", "srcdomain", "arp", "proxy_auth", "ident", "localport", "myportname")
_BUILT_IN = {"localhost": "src", "CONNECT": "connect", "manager": "own", "to_localhost": "own", "to_linklocal": "own"}
"""`own` stands for Squid's own pages and for addresses that the proxy refuses anyway."""

_KEYS = ("version", "services", "default", "global_allow_list", "global_deny_list")
_UNDERSTOOD = ("name", "project", "action", "allowed_domains")


class _Acl(Struct):
    kind: str
    values: list[ImportedRule] = []

    @property
    def file(self) -> str | None:
        return next((each.text for each in self.values if each.text.startswith(('"', "parameters("))), None)

    def has_port(self, port: int) -> bool:
        ranges = (re.findall(r"\d{1,5}", each.text) for each in self.values)
        return any(int(ends[0]) <= port <= int(ends[-1]) for ends in ranges if ends)


class _Condition(Struct, frozen=True):
    name: str
    acl: _Acl
    holds: bool
    """False if it is written with a !."""


def read_squid(text: str) -> Iterator[ImportedEntry]:
    acls = {name: _Acl(kind) for name, kind in _BUILT_IN.items()}
    access, counter = _Access(), ValueCounter(MAX_VALUES)
    for line, words in _directives(text):
        match words:
            case ["acl", name, kind, *values]:
                acl = acls.setdefault(name, _Acl("connect" if (kind, values) == ("method", ["CONNECT"]) else kind))
                acl.values += [ImportedRule(each, f"line {line}", dots=True) for each in values if each[0] != "-"]
            case ["http_access", "deny", "all"]:
                return
            case ["http_access", "allow" | "deny" as action, *names]:
                conditions = [_condition(name, acls, line) for name in names if name != "all"]
                counter.add(sum(len(each.acl.values) for each in conditions), line)
                yield from (access.allow if action == "allow" else access.deny)(conditions, line)
            case ["include" | "ssl_bump" | "url_rewrite_program" as directive, *_]:
                yield Note(f"line {line}, {directive}", "dropped: it is not read. Check whether it forbids a host")
    if not access.is_used:
        raise ParseError(None, "no `http_access` line says whether these lists allow or deny. Import one list.")


class _Access:
    """The `http_access` lines so far."""

    def __init__(self) -> None:
        self.is_used = False
        self._required: list[_Condition] = []
        """What earlier denies, such as `deny !listed`, demand of every later allow."""
        self._clients: set[tuple[str, bool]] | None = None
        """Whom the first list of hosts is for. One draft cannot tell other clients from those."""

    def deny(self, conditions: list[_Condition], line: int) -> Iterator[ImportedEntry]:
        self.is_used = True
        rest = [each for each in conditions if each.acl.kind not in (*_OF_CLIENTS, "connect")]
        named = next((each for each in rest if each.acl.kind in _OF_HOSTS and each.holds), None)
        usable = next((each for each in rest if each.acl.kind in (*_OF_HOSTS, "port")), None)
        if any(each.acl.kind == "own" and each.holds for each in rest):
            return
        if named:
            yield from _denies(named, line)
        elif usable:
            self._required.append(replace(usable, holds=not usable.holds))
        elif rest:
            what = f"the deny of {quoted(rest[0].name)} is by {rest[0].acl.kind}, which has no equivalent"
            raise ParseError(line, f"{what}, and it may not be dropped. List its hosts with dstdomain, or remove it.")
        else:
            yield Note(f"line {line}", "dropped: it denies clients, and here a rule names them with `agents`")

    def allow(self, conditions: list[_Condition], line: int) -> Iterator[ImportedEntry]:
        self.is_used = True
        every = [*conditions, *self._required]
        lists = [each for each in every if each.acl.kind in _OF_HOSTS and each.holds]
        if why := self._obstacle(every, lists):
            yield Note(f"line {line}", f"dropped: {why}")
            return
        for each in every:
            if each.acl.kind in _OF_HOSTS and not each.holds:
                yield from _denies(each, line)
        limits = [each for each in every if each.acl.kind == "port"]
        written = (value.text for each in conditions if each in limits and each.holds for value in each.acl.values)
        named = {int(port) for port in written if re.fullmatch(r"\d{1,5}", port)}
        ports = sorted(port for port in named or [443] if all(each.acl.has_port(port) == each.holds for each in limits))
        others = [{value.text for value in each.acl.values} for each in lists[1:]]
        for host in lists[0].acl.values:
            if host.text.startswith('"'):
                yield Note(str(host), "dropped: its hosts are in that file. Import the file itself")
            elif not ports or any(host.text not in texts for texts in others):
                yield Note(str(host), f"dropped: line {line} allows it only on conditions that it may not meet")
            else:
                yield from (replace(host, text=join_authority(host.text, port)) for port in ports) if named else [host]

    def _obstacle(self, conditions: list[_Condition], lists: list[_Condition]) -> str | None:
        for each in conditions:
            if each.acl.kind not in (*_OF_HOSTS, *_OF_CLIENTS, "port", "connect"):
                return f"its condition {each.name} has no equivalent"
        if not lists:
            return "it allows every host"
        clients = {(each.name, each.holds) for each in conditions if each.acl.kind in _OF_CLIENTS}
        if clients and self._clients is None:
            self._clients = clients
        return "it is for other clients than an earlier line" if clients and clients != self._clients else None


def _denies(condition: _Condition, line: int) -> Iterator[ImportedRule]:
    if file := condition.acl.file:
        why = f"the hosts that this forbids are in {file}, and may not be dropped"
        raise ParseError(line, f"{why}. Import that file with --deny, and the rest without this line.")
    return (replace(host, deny=True) for host in condition.acl.values)


def _condition(word: str, acls: dict[str, _Acl], line: int) -> _Condition:
    if (name := word.removeprefix("!")) not in acls:
        raise ParseError(line, f"no `acl` line above defines {quoted(name)}. If another file does, copy it here.")
    return _Condition(name, acls[name], name == word)


def _directives(text: str) -> Iterator[tuple[int, list[str]]]:
    """Yield the words of each line, which a final backslash continues."""
    words: list[str] = []
    for line, row in enumerate(f"{text}\n".split("\n"), 1):
        content = re.sub(r"(?<!\S)#.*", "", row).rstrip()
        words += re.findall(r'"[^"]*"|\S+', content.removesuffix("\\"))
        if words and not content.endswith("\\"):
            yield line, words
            words = []


def read_acl(text: str) -> Iterator[ImportedEntry]:
    acl = read_mapping(parse_document(text, ValueCounter(MAX_VALUES)), "a Smokescreen ACL", _KEYS)
    for_all = list(_imported_rules(acl.get("global_allow_list")))
    yield from for_all
    yield from _imported_rules(acl.get("global_deny_list"), deny=True)
    reach: dict[str, list[Pattern]] = {}
    for node in read_list(acl.get("services")):
        service = _fields(node)
        try:
            agent = parse_agent(read_text(service.get("name", Node(node.line, None)), "name"))
        except ValueError as error:
            yield Note(f"line {node.line}, this service", f"dropped: {error}")
            continue
        own = list(_imported_rules(service.get("allowed_domains"), agent=agent))
        reach[agent] = [pattern for imported in (*own, *for_all) if (pattern := _pattern(imported))]
        yield from own
        yield from _notes(service, f"line {node.line}, service {agent}")
        if _action(service) == "open":
            reach[agent] = [Everything()]
            yield PublicRule(f"line {node.line}", agent)
    if "default" in acl and acl["default"].value:
        default = _fields(acl["default"])
        where = f"line {acl['default'].line}, the default"
        yield from _notes(default, where)
        if _action(default) == "open" and all(Everything() in patterns for patterns in reach.values()):
            yield PublicRule(where)
        elif _action(default) == "open":
            yield Note(where, "narrowed: a public rule for every client would also be for the services that have lists")
        for imported in _imported_rules(default.get("allowed_domains")):
            if _pattern(imported) is None:
                yield Note(str(imported), "dropped: it is not a name or a wildcard")
                continue
            yield imported
            # Smokescreen's default applies only to clients with no service, but our rule without `agents` is for
            # everyone.
            for agent, patterns in reach.items():
                if (wanted := _pattern(imported)) and not any(covers(pattern, wanted) for pattern in patterns):
                    yield ImportedRule(imported.text, imported.where, deny=True, agent=agent)


def _fields(node: Node) -> dict[str, Node]:
    if not isinstance(node.value, dict):
        raise ParseError(node.line, "a service has `name`, `action` and `allowed_domains`.")
    return {key: entry.node for key, entry in node.value.items()}


def _imported_rules(node: Node | None, *, deny: bool = False, agent: str | None = None) -> Iterator[ImportedRule]:
    return (ImportedRule(read_text(item, "a domain"), f"line {item.line}", deny, agent) for item in read_list(node))


def _pattern(imported: ImportedRule) -> Pattern | None:
    """Return the entry's pattern, or None if Smokescreen would match it differently or we refuse to allow it."""
    with suppress(Malformed):
        if not imported.text.startswith(".") and "/" not in imported.text and imported.text != "*":
            return parse_pattern(imported.text)
    return None


def _action(service: dict[str, Node]) -> object:
    return service["action"].value if "action" in service else "enforce"


def _notes(service: dict[str, Node], what: str) -> Iterator[Note]:
    if (action := _action(service)) not in ("enforce", "open"):
        yield Note(what, f"narrowed: `action: {action}` lets unlisted hosts through, and here only its list passes")
    for key in sorted(service.keys() - _UNDERSTOOD):
        yield Note(what, f"dropped `{key}`, which has no equivalent")
