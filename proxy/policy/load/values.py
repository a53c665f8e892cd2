"""Readers for the kinds of value that a policy's keys take. Each reads what was meant or says how to write it."""

import re
import unicodedata
from collections.abc import Callable, Collection, Mapping
from datetime import UTC, datetime, timedelta
from difflib import get_close_matches
from functools import partial

from egressgate.proxy.policy import keys
from egressgate.proxy.policy.agents import Audience, parse_agent_pattern
from egressgate.proxy.policy.aws_requests import NEVER_SIGNED
from egressgate.proxy.policy.destination import Malformed, parse_port
from egressgate.proxy.policy.keys import MAX_OWNER, Key
from egressgate.proxy.policy.load.document import MappingEntry, Node
from egressgate.proxy.policy.load.problems import ParseError, quoted
from egressgate.proxy.policy.request_rules import RequestPattern, parse_request_pattern
from egressgate.proxy.policy.stripping import fold_name
from egressgate.proxy.policy.taints import parse_taint_name
from egressgate.proxy.policy.terms import Credential, Limits, parse_rate

_SYNONYMS = {
    "deny": "deny_explicit",
    "denies": "deny_explicit",
    "denylist": "deny_explicit",
    "block": "deny_explicit",
    "blocklist": "deny_explicit",
    "explicit_deny": "deny_explicit",
    "allowlist": "allow",
    "domain": "host",
    "paths": "requests",
    "methods": "requests",
    "domains": "hosts",
    "contact": "owner",
    "cidr": "host",
    "ip": "host",
    "name": "id",
    "comment": "purpose",
    "description": "purpose",
    "reason": "purpose",
}
BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_DATE = re.compile(r"[0-9]{4}-[0-9]{2}-[0-9]{2}")

SECRET_NAME = re.compile(r"[a-z0-9][a-z0-9_.-]{0,63}")
_HEADER = re.compile(r"[A-Za-z0-9_-]{1,64}")
_FRAMING = ("host", "content-length", "transfer-encoding", "connection", "upgrade", "expect", "te", "trailer")
_KEPT_NAME = re.compile(r"(?=.*[A-Za-z0-9])[A-Za-z0-9$_.-]{1,64}")
_VARIABLE = re.compile(r"[A-Za-z_][A-Za-z0-9_]{0,127}")


def read_mapping(node: Node, what: str, keys: Collection[str]) -> dict[str, Node]:
    if not isinstance(node.value, dict):
        subject = f"{what} is empty. It" if node.value is None else what
        raise ParseError(node.line, f"{subject} must be `key: value` lines, with the keys {_listed(keys)}.")
    for key, entry in node.value.items():
        if key not in keys:
            raise ParseError(entry.line, _why_unknown(key, entry, what, keys))
    return {key: entry.node for key, entry in node.value.items()}


def missing_keys(fields: Collection[str], keys: Mapping[str, Key]) -> list[str]:
    return [name for name, key in keys.items() if key.required and name not in fields]


def read_list(node: Node | None) -> list[Node]:
    """Read a list. A missing value is an empty list, and a single value is a list of one.

    An alias of a list stands for its items, so `[*group, "web-*"]` is one list.
    """
    if node is None or node.value is None:
        return []
    if not isinstance(node.value, list):
        return [node]
    return [each for item in node.value for each in (read_list(item) if _is_spliced(item) else [item])]


def _is_spliced(item: Node) -> bool:
    return item.is_alias and isinstance(item.value, list)


def read_text(node: Node, key: str) -> str:
    if isinstance(node.value, list | dict):
        raise ParseError(node.line, f"`{key}` takes one value. If it has brackets or a colon, put it in quotes.")
    if not node.value:
        raise ParseError(node.line, f"`{key}` has no value. Give it one, or remove it.")
    return node.value


def read_file_name(node: Node, key: str) -> str:
    if not (name := read_text(node, key)).isprintable():
        raise ParseError(node.line, "this file name has a control character in it. Remove it.")
    return name


def read_prose(node: Node | None, key: str, most: int | None = None) -> str | None:
    """Read text for people, as one line. It may be missing or empty."""
    if not node or not node.value:
        return None
    text = unicodedata.normalize("NFC", " ".join(read_text(node, key).split()))
    if most and len(text) > most:
        raise ParseError(node.line, f"`{key}` is longer than {most} characters. Shorten it.")
    return text


def read_owner(node: Node | None) -> str | None:
    if node and node.value is None:
        raise ParseError(node.line, '`owner` has no value. One that starts with # needs quotes: "#ml-platform".')
    return read_prose(node, "owner", MAX_OWNER)


def read_choice(node: Node, key: str, choices: Collection[str]) -> str:
    text = read_text(node, key).lower()
    if text not in choices:
        raise ParseError(node.line, f"`{key}` cannot be {quoted(text)}. Write {_listed(choices, 'or')}.")
    return text


def read_switch(node: Node, key: str) -> bool:
    text = read_text(node, key).lower()
    if text not in BOOLEANS:
        raise ParseError(node.line, f"`{key}` cannot be {quoted(text)}. Write true or false.")
    return BOOLEANS[text]


def read_ports(node: Node, key: str) -> tuple[int, ...]:
    ports = set()
    for item in read_list(node):
        text = read_text(item, key)
        try:
            ports.add(parse_port(text))
        except Malformed as error:
            raise ParseError(item.line, f"{quoted(text)}: {error}. For several, write ports: [80, 443].") from None
    if not ports:
        raise ParseError(node.line, f"`{key}` is empty. List a port, or remove it.")
    return tuple(sorted(ports))


def read_expiry(node: Node) -> datetime:
    """Return when a rule expires. A date lasts to the end of that UTC day, and a time with no zone is UTC."""
    text = read_text(node, "expires")
    try:
        if not _DATE.match(text):
            raise ValueError(text)
        moment = datetime.fromisoformat(text.upper())
        moment = moment.astimezone(UTC) if moment.tzinfo else moment.replace(tzinfo=UTC)
        if not _DATE.fullmatch(text):
            return moment
        return moment + timedelta(days=1) if moment.date() < moment.date().max else moment
    except (ValueError, OverflowError):
        fix = "Write a date as 2027-03-31, or a time as 2027-03-31T18:00:00Z."
        raise ParseError(node.line, f"`expires` cannot be {quoted(text)}. {fix}") from None


def _why_unknown(key: str, entry: MappingEntry, what: str, keys: Collection[str]) -> str:
    if "host" in keys and isinstance(port := entry.node.value, str) and port.isdecimal() and "." in key:
        return f'the space after the colon makes {quoted(key)} a key. Write "{key}:{port}", in quotes.'
    if ":" in key and key.partition(":")[0] in keys:
        return f"{quoted(key)} needs a space after its colon."
    guesses = [_SYNONYMS[key]] if _SYNONYMS.get(key) in keys else get_close_matches(key, keys, n=1)
    fix = f"Did you mean `{guesses[0]}`?" if guesses else f"The keys are {_listed(keys)}; check the indentation."
    return f"unknown key {quoted(key)} in {what}. {fix}"


def _listed(words: Collection[str], joint: str = "and") -> str:
    *others, last = (f"`{word}`" for word in words)
    return f"{', '.join(others)} {joint} {last}" if others else last


def read_parsed[T](node: Node, key: str, parse: Callable[[str], T]) -> T:
    text = read_text(node, key)
    try:
        return parse(text)
    except ValueError as error:
        raise ParseError(node.line, f"`{key}` cannot be {quoted(text)}: {error}.") from None


def read_audience(node: Node | None) -> Audience:
    return () if node is None else (tuple(sorted(set(_read_non_empty(node, "agents", parse_agent_pattern)))),)


def read_requests(node: Node | None) -> tuple[RequestPattern, ...]:
    return () if node is None else tuple(_read_non_empty(node, "requests", parse_request_pattern))


def read_set(node: Node | None, key: str, parse: Callable[[str], str]) -> tuple[str, ...]:
    """Read a list in which order and repeats mean nothing."""
    return tuple(sorted({read_parsed(item, key, parse) for item in read_list(node)}))


def read_taints(node: Node | None, key: str) -> tuple[str, ...]:
    return read_set(node, key, parse_taint_name)


def read_limits(node: Node | None) -> Limits | None:
    if node is None:
        return None
    fields = read_mapping(node, "`limits`", keys.LIMITS)
    if not fields:
        raise ParseError(node.line, "`limits` is empty. Give `requests`, `upload` or `tokens`, or remove it.")
    return Limits(
        **{key: read_parsed(rate, key, partial(parse_rate, as_size=key == "upload")) for key, rate in fields.items()}
    )


def read_credentials(node: Node | None) -> tuple[Credential, ...]:
    """Read a rule's `credential`, which is one or a list."""
    if node is None:
        return ()
    credentials = tuple(map(_read_credential, read_list(node) or [node]))
    if len({(bool(each.query), fold_name(each.place)) for each in credentials}) < len(credentials):
        raise ParseError(
            node.line, "two of these credentials go in the same place. Give each its own `header` or `query`."
        )
    if any(each.sigv4 for each in credentials) and any(each.keep for each in credentials):
        raise ParseError(node.line, "a rule that signs keeps none of the sandbox's own credentials. Remove `keep`.")
    return credentials


def _read_credential(node: Node) -> Credential:
    """No error quotes a value, since the author may have pasted the secret itself."""
    fields = read_mapping(node, "`credential`", keys.CREDENTIAL)
    keep = tuple(read_text(item, "keep") for item in read_list(fields.get("keep")))
    texts = {key: read_text(value, key) for key, value in fields.items() if key not in ("keep", "sigv4")}
    services = _read_services(fields["sigv4"]) if "sigv4" in fields else ()
    texts["secret"] = texts.get("secret", "").lower()
    header, value, user = texts.get("header", "x"), texts.get("value", "{secret}"), texts.get("basic", "x")
    problems = {
        "secret": not SECRET_NAME.fullmatch(texts["secret"])
        and "needs `secret`, the name of an entry in the --secrets file",
        "header": (not _HEADER.fullmatch(header) or header.lower() in _FRAMING or header.lower().startswith("proxy-"))
        and "needs a `header` that is a plain name, such as Authorization or X-Api-Key",
        "value": not ("{secret}" in value and value.isascii() and value.isprintable())
        and 'needs a `value` of one ASCII line with {secret} in it, such as "Bearer {secret}"',
        "basic": "basic" in texts
        and (":" in user or bool(texts.keys() & {"header", "value"}))
        and "takes in `basic` a user name with no colon, and then no `header` or `value`",
        "query": "query" in texts
        and (not _KEPT_NAME.fullmatch(texts["query"]) or bool(texts.keys() & {"header", "basic"}))
        and "takes in `query` a parameter's name, such as key, and then no `header` or `basic`",
        "sigv4": bool(services and texts.keys() & {"header", "value", "basic", "query"})
        and "signs with `sigv4`, and so takes no `header`, `value`, `basic` or `query`",
        "placeholder": not _VARIABLE.fullmatch(texts.get("placeholder", "x"))
        and "needs a `placeholder` that is a variable's name, such as GH_TOKEN",
        "keep": not all(map(_KEPT_NAME.fullmatch, keep))
        and "takes in `keep` a list of whole names of headers or query parameters, such as [Authorization, key]",
    }
    for key, problem in problems.items():
        if problem:
            raise ParseError(fields.get(key, node).line, f"this credential {problem}.")
    if "query" in texts or (header.lower() != "authorization" and "header" in texts):
        texts.setdefault("value", "{secret}")
    return Credential(**texts, keep=keep, sigv4=services)


def _read_services(node: Node) -> tuple[str, ...]:
    services = read_set(read_mapping(node, "`sigv4`", keys.SIGV4).get("services"), "services", _parse_service)
    if not services:
        raise ParseError(node.line, "`sigv4` needs `services`, such as services: [s3].")
    return services


def _parse_service(text: str) -> str:
    if text.lower() in NEVER_SIGNED:
        raise ValueError("its answers hold real keys, so it is never signed for")
    if not re.fullmatch(r"[a-z0-9.-]{1,64}", text.lower()):
        raise ValueError("write one service's signing name, such as s3")
    return text.lower()


def _read_non_empty[T](node: Node, key: str, parse: Callable[[str], T]) -> list[T]:
    """Read a list with at least one item. An empty list could mean all or none, so it is an error."""
    if not (items := read_list(node)):
        raise ParseError(node.line, f"`{key}` is empty. List at least one, or remove the key to mean all.")
    return [read_parsed(item, key, parse) for item in items]
