"""Readers for the kinds of value that a policy's keys take. Each reads what was meant or says how to write it."""

import re
import unicodedata
from collections.abc import Collection, Mapping
from datetime import UTC, datetime, timedelta
from difflib import get_close_matches

from egressgate.proxy.policy.destination import Malformed, parse_port
from egressgate.proxy.policy.keys import MAX_OWNER, Key
from egressgate.proxy.policy.load.document import Entry, Node
from egressgate.proxy.policy.load.problems import ParseError, quoted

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


def _why_unknown(key: str, entry: Entry, what: str, keys: Collection[str]) -> str:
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
