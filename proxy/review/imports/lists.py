"""Plain and Squid lists, settings with `allowedDomains`, and harden-runner's endpoints."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress

import yaml

from egressgate.proxy.policy.agents import parse_agent
from egressgate.proxy.policy.destination import Malformed
from egressgate.proxy.policy.load.problems import ParseError
from egressgate.proxy.policy.targets import parse_url
from egressgate.proxy.review.draft import Note
from egressgate.proxy.review.imports.translate import ImportedEntry, ImportedRule


def read_list(text: str) -> Iterator[ImportedEntry]:
    for number, line in enumerate(text.split("\n"), start=1):
        if re.match(r"\s*(acl|http_access)\s", line):
            raise ParseError(number, "this is Squid's configuration, whose lists may allow or deny. Import one list.")
        entry = re.sub(r"(^|\s)#.*", "", line).strip().rstrip(",;").strip("\"'")
        with suppress(Malformed):
            if "://" in entry and (url := parse_url(entry)).path == "/":
                entry = str(url.destination)
        if entry:
            yield ImportedRule(entry.removeprefix("!").strip(), f"line {number}", deny=entry.startswith("!"), dots=True)


def read_settings(text: str) -> Iterator[ImportedEntry]:
    sections = [("", json.loads(text))]
    for name in ("sandbox", "network"):
        sections += [(f"{at}{name}.", part[name]) for at, part in sections if isinstance(part, dict) and name in part]
    for at, section in sections:
        for key in ("allowedDomains", "deniedDomains") if isinstance(section, dict) else ():
            entries = section.get(key) or []
            for entry in entries if isinstance(entries, list) else [entries]:
                yield ImportedRule(str(entry).strip(), at + key, deny=key == "deniedDomains")


def read_workflow(text: str) -> Iterator[ImportedEntry]:
    """Read a workflow's endpoints. Jobs with different lists become agents, since one list for all would widen each."""
    workflow, lines = yaml.compose(text, yaml.SafeLoader), text.split("\n")
    holders = {
        job: [_child(step, "with") for step in getattr(_child(body, "steps"), "value", ())]
        for job, body in _children(_child(workflow, "jobs")).items()
    } or {"": [workflow, _child(workflow, "with")]}
    lists = {
        job: [entry for node in nodes for entry in _endpoints(_child(node, "allowed-endpoints"), lines)]
        for job, nodes in holders.items()
    }
    differ = len({frozenset(entry for _, entry in entries) for entries in lists.values() if entries}) > 1
    for job, entries in lists.items():
        try:
            agent = parse_agent(job) if differ else None
        except ValueError as error:
            yield Note(f"job {job}", f"dropped: {error}")
            continue
        if agent and entries:
            yield Note(f"job {job}", "narrowed to the agent of that name, since the jobs' lists differ")
        yield from (ImportedRule(entry, f"line {number}", agent=agent) for number, entry in entries)


def _endpoints(node: yaml.Node | None, lines: list[str]) -> Iterator[tuple[int, str]]:
    """Yield each endpoint with its line number. This reads the file's lines, as YAML folds comments into the value."""
    if not isinstance(node, yaml.ScalarNode):
        return
    first, end = node.start_mark.line, node.end_mark.line
    if node.style in (">", "|"):
        source = enumerate(lines[first + 1 : end + bool(lines[end][: node.end_mark.column].strip())], start=first + 2)
    else:
        source = enumerate([node.value], start=first + 1)
    for number, line in source:
        yield from ((number, entry) for entry in re.sub(r"#.*", "", line).split())


def _children(node: object) -> dict[str, yaml.Node]:
    return {str(key.value): value for key, value in node.value} if isinstance(node, yaml.MappingNode) else {}


def _child(node: object, key: str) -> yaml.Node | None:
    return _children(node).get(key)
