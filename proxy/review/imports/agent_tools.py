"""Reading the network settings of two tools that run agents: Codex's config.toml, and a gh-aw workflow."""

import re
import tomllib
from collections.abc import Iterator
from typing import Any

import yaml

from egressgate.proxy.policy.load.problems import ParseError, quoted
from egressgate.proxy.review.draft import Note
from egressgate.proxy.review.imports.settings import texts_in
from egressgate.proxy.review.imports.translate import ImportedEntry, ImportedRule

FRONT_MATTER = r"\A\s*---[ \t]*\n(.*?)^---[ \t]*$"
_NETWORK_TABLES = ("network", "network_proxy", "experimental_network")
_SCHEME_PORTS = {"https": 443, "http": 80}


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
