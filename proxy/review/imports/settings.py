"""Reading the settings of Claude Code and of sandbox-runtime: lists of domains, and `WebFetch` permissions."""

import json
import re
from collections import Counter
from collections.abc import Iterator

from egressgate.proxy.common.text import plural
from egressgate.proxy.policy.load.problems import ParseError, quoted
from egressgate.proxy.review.draft import Note
from egressgate.proxy.review.imports.translate import ImportedEntry, ImportedRule

_ALLOWED = re.compile(r"(sandbox\.)?(network\.)?allowedDomains")
_DENIED = re.compile(r"(denied|deny|blocked|disallowed)[_-]?(domains|hosts)", re.IGNORECASE)
_PERMISSIONS = re.compile(r"(.+\.)?permissions\.(?P<list>allow|ask|deny)", re.IGNORECASE)
_ABOUT_THE_NETWORK = re.compile(r"(sandbox\.)?network\..*|.*(domains|hosts)", re.IGNORECASE)
_WEB_FETCH = re.compile(r"WebFetch\s*(?:\(\s*(?P<kind>domain\s*:)?(?P<host>.*?)\)?)?", re.IGNORECASE | re.DOTALL)
_STRING = r'"(?:[^"\\\n]|\\.)*+"?'
_COMMENT = re.compile(rf"({_STRING})|(?://|#)[^\n]*|/\*.*?(?:\*/|\Z)", re.DOTALL)
_LAST_COMMA = re.compile(rf"({_STRING})|,(?=\s*+[\]}}])")


def plain_json(text: str) -> str:
    """Return JSON without the comments and final commas that editors allow. Every line keeps its number."""
    return _LAST_COMMA.sub(r"\1", _COMMENT.sub(lambda found: found[1] or "\n" * found[0].count("\n"), text))


def read_settings(text: str) -> Iterator[ImportedEntry]:
    """Read a deny wherever it stands, and an allow only where those tools would read it."""
    for where, value in _leaves(json.loads(plain_json(text), object_pairs_hook=_without_repeats), ""):
        key = where.rpartition(".")[2]
        if _ALLOWED.fullmatch(where) or _DENIED.fullmatch(key):
            yield from (ImportedRule(host, where, deny=key != "allowedDomains") for host in texts_in(value, where))
        elif permissions := _PERMISSIONS.fullmatch(where):
            yield from _permissions(texts_in(value, where), where, permissions["list"].lower())
        elif value and (_ABOUT_THE_NETWORK.fullmatch(where) or "WebFetch(" in str(value)):
            yield Note(where, "dropped: this setting has no equivalent")


def _permissions(rules: list[str], where: str, action: str) -> Iterator[ImportedEntry]:
    others = Counter[str]()
    for rule in rules:
        if not (fetch := _WEB_FETCH.fullmatch(rule)):
            others[rule.partition("(")[0]] += 1  # The rest may be a command line with a password in it.
        elif not fetch["host"]:
            yield Note(f"{where}, {rule}", "dropped: it is about the whole tool, and names no host")
        elif fetch["kind"] or action == "deny":
            yield ImportedRule(fetch["host"].strip(), where, deny=action == "deny", asks=action == "ask")
        else:
            yield Note(str(ImportedRule(fetch["host"], where)), "dropped: it is not written as WebFetch(domain:HOST)")
    if others:
        what = f"{where}, {plural(others.total(), 'rule')} for {', '.join(others)}"
        yield Note(what, "dropped: only WebFetch rules name hosts")


def _leaves(value: object, where: str) -> Iterator[tuple[str, object]]:
    """Yield each setting with its dotted name."""
    is_list = _DENIED.fullmatch(where.rpartition(".")[2]) or _PERMISSIONS.fullmatch(where)
    if isinstance(value, dict) and not is_list:
        for key, inner in value.items():
            yield from _leaves(inner, f"{where}.{key}".removeprefix("."))
    elif isinstance(value, list) and value and not is_list and all(isinstance(each, dict) for each in value):
        for number, inner in enumerate(value):
            yield from _leaves(inner, f"{where}[{number}]")
    else:
        yield where, value


def texts_in(value: object, where: str) -> list[str]:
    entries = [] if value is None else value if isinstance(value, list) else [value]
    if not all(isinstance(entry, str) for entry in entries):
        raise ParseError(None, f"{quoted(where)} has an entry that is not text. Write each as a string in quotes.")
    return [str(entry).strip() for entry in entries]


def _without_repeats(pairs: list[tuple[str, object]]) -> dict[str, object]:
    for key, count in Counter(key for key, _ in pairs).items():
        if count > 1:
            raise ParseError(None, f"{quoted(key)} is repeated, so one of its values would be lost. Merge the two.")
    return dict(pairs)
