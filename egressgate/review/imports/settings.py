"""Reading the hosts in other tools' JSON and TOML: the settings of agents and their sandboxes, and lock files."""

import json
import re
import tomllib
from collections import Counter
from collections.abc import Iterator
from typing import Any
from urllib.parse import urlsplit

import yaml

from egressgate.proxy.common.text import plural
from egressgate.proxy.policy.destination import join_authority
from egressgate.proxy.policy.load.problems import ParseError, quoted
from egressgate.review.draft import Note
from egressgate.review.imports.translate import ImportedEntry, ImportedRule

_ALLOWED = re.compile(r"(sandbox\.)?(network\.)?allowedDomains")
_DENIED = re.compile(r"(denied|deny|blocked|disallowed)[_-]?(domains|hosts)", re.IGNORECASE)
_PERMISSIONS = re.compile(r"(.+\.)?permissions\.(?P<list>allow|ask|deny)", re.IGNORECASE)
_ABOUT_THE_NETWORK = re.compile(r"(sandbox\.)?network\..*|.*(domains|hosts)", re.IGNORECASE)
_WEB_FETCH = re.compile(r"WebFetch\s*(?:\(\s*(?P<kind>domain\s*:)?(?P<host>.*?)\)?)?", re.IGNORECASE | re.DOTALL)
_STRING = r'"(?:[^"\\\n]|\\.)*+"?'
_COMMENT = re.compile(rf"({_STRING})|(?://|#)[^\n]*|/\*.*?(?:\*/|\Z)", re.DOTALL)
_LAST_COMMA = re.compile(rf"({_STRING})|,(?=\s*+[\]}}])")

FRONT_MATTER = r"\A\s*---[ \t]*\n(.*?)^---[ \t]*$"
_NETWORK_TABLES = ("network", "network_proxy", "experimental_network")
_SCHEME_PORTS = {"https": 443, "http": 80}

_PORTS = {"https": 443, "http": 80, "ssh": 22, "git": 9418}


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


def read_codex(text: str) -> Iterator[ImportedEntry]:
    """Read the allows of the profile in use, and the denies of every profile, since one may extend another."""
    config = tomllib.loads(text)
    tables = dict(_network_tables(config, ()))
    profiles = {path: path[1] for path in tables if path[0] in ("permissions", "profiles") and len(path) > 2}
    chosen = {str(config[key]) for key in ("default_permissions", "profile") if key in config} or {*profiles.values()}
    default = str(config.get("default_permissions", ":"))  # Codex's own profiles start with a colon.
    if not default.startswith(":") and not any(default == path[1] for path in profiles):
        raise ParseError(
            None, f"`default_permissions` is {quoted(default)}, and no profile of that name has a `network`."
        )
    if len(chosen & {*profiles.values()}) > 1:
        raise ParseError(None, "it has several profiles with a `network`. Name one in `default_permissions`.")
    if not tables:
        raise ParseError(None, "it has no `network` table, so it lists no host. `network_access` is all or nothing.")
    for path, table in tables.items():
        where = ".".join(path)
        is_used = table.get("enabled") is not False and (path not in profiles or profiles[path] in chosen)
        for host, action in _domains(table, where):
            name = re.sub(r"^\*\*\.", ".", host)  # It covers the domain and what is below it.
            rule = ImportedRule(
                name, where, action == "deny", dots=name != host, reads_only=table.get("mode") == "limited"
            )
            if rule.deny or (is_used and action == "allow"):
                yield rule
            else:
                yield Note(str(rule), "dropped: it is not allowed" if is_used else "dropped: this table is not in use")


def _network_tables(table: dict[str, Any], path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], dict[str, Any]]]:
    for key, inner in table.items():
        if isinstance(inner, dict) and key in _NETWORK_TABLES:
            yield (*path, key), inner
        elif isinstance(inner, dict):
            yield from _network_tables(inner, (*path, key))


def _domains(table: dict[str, Any], where: str) -> Iterator[tuple[str, str]]:
    """Yield each host with its action. Earlier versions have two lists, which may be under `policy`."""
    domains = table.get("domains", {})
    if not isinstance(domains, dict) or not all(isinstance(action, str) for action in domains.values()):
        raise ParseError(None, f'under {quoted(where)}, write each domain in quotes, as in "a.example" = "allow".')
    for host, action in domains.items():
        if action.lower() not in ("allow", "deny", "none"):
            raise ParseError(None, f'under {quoted(where)}, {quoted(action)} is neither "allow" nor "deny".')
        yield host, action.lower()
    for key, action in (("allowed_domains", "allow"), ("denied_domains", "deny")):
        yield from ((host, action) for host in texts_in(table.get(key), f"{where}.{key}"))
    if isinstance(table.get("policy"), dict):
        yield from _domains(table["policy"], where)


def read_agentic_workflow(text: str) -> Iterator[ImportedEntry]:
    """Read `network` in a workflow's front matter. The rest of the file is a prompt."""
    if not (front := re.search(FRONT_MATTER, text, re.MULTILINE | re.DOTALL)):
        raise ParseError(None, "it has no front matter between two --- lines. Import the workflow's .md file.")
    settings = yaml.safe_load("\n" * text.count("\n", 0, front.start(1)) + front[1])
    network = settings.get("network", "defaults") if isinstance(settings, dict) else "defaults"
    lists = network if isinstance(network, dict) else {"allowed": network}
    for key in ("allowed", "blocked"):
        for entry in texts_in(lists.get(key), where := f"network.{key}"):
            yield _workflow_entry(entry, where, deny=key == "blocked")
    if isinstance(settings, dict) and "imports" in settings:
        yield Note("imports", "dropped: the hosts of imported files are not in this one. Import those too")


def _workflow_entry(entry: str, where: str, *, deny: bool) -> ImportedEntry:
    """There, a name covers the names below it too. A deny must do so here, and an allow only with a wildcard."""
    scheme, _, host = entry.rpartition("://")
    if "." not in host and deny:
        why = f"{quoted(entry)} blocks a set of hosts that only gh-aw knows, and may not be dropped"
        raise ParseError(None, f"{why}. List its hosts in its place.")
    if "." not in host:
        return Note(f"{where}, {entry}", "dropped: it names a set of hosts that only gh-aw knows. Add those by hand")
    if deny or host.startswith("*."):
        host = f".{host.removeprefix('*.')}"
    port = None if deny else _SCHEME_PORTS.get(scheme)
    return ImportedRule(f"{host}:{port}" if port else host, where, deny, dots=True)


def read_uv(text: str) -> Iterator[ImportedEntry]:
    return _hosts(_values(tomllib.loads(text), ("registry", "url", "git")))


def read_npm(text: str) -> Iterator[ImportedEntry]:
    return _hosts(_values(json.loads(plain_json(text)), ("resolved",)))


def _values(data: object, keys: tuple[str, ...]) -> Iterator[str]:
    for key, value in data.items() if isinstance(data, dict) else enumerate(data) if isinstance(data, list) else ():
        if key in keys and isinstance(value, str):
            yield value
        else:
            yield from _values(value, keys)


def _hosts(urls: Iterator[str]) -> Iterator[ImportedEntry]:
    places, unread = Counter[str](), 0
    for url in urls:
        if url.startswith("file:") or ":" not in url:
            continue
        try:
            parts = urlsplit(url)
            scheme = parts.scheme.removeprefix("git+")
            if not parts.hostname or scheme not in _PORTS:
                raise ValueError
            # npm writes git+ssh://git@host:owner/repo, where what follows the colon is no port.
            port = parts.netloc.rpartition(":")[2].isdecimal() and parts.port if scheme == "ssh" else parts.port
            places[join_authority(parts.hostname, port or _PORTS[scheme])] += 1
        except ValueError:
            unread += 1
    yield from (ImportedRule(place, plural(count, "URL")) for place, count in places.items())
    if unread:
        yield Note(plural(unread, "source"), "dropped: not an http, https, ssh or git URL with a plain host")
