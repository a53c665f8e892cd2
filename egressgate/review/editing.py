"""Adding rules to a policy's file. Text is only inserted, so every comment and the layout stay as they were.

The result is loaded and its tests are run before anything is written.
"""

import itertools
import json
import textwrap
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import yaml
from msgspec import Struct
from msgspec.structs import replace

from egressgate.proxy.common.errors import SetupError
from egressgate.proxy.policy import agents
from egressgate.proxy.policy.decision import Verdict
from egressgate.proxy.policy.diff.diff import diff
from egressgate.proxy.policy.diff.host_rules import without_prose
from egressgate.proxy.policy.load.document import Node, ValueCounter, decode_text, parse_document
from egressgate.proxy.policy.load.entries import read_allows, read_denies
from egressgate.proxy.policy.load.files import MAX_VALUES, Edited, Files
from egressgate.proxy.policy.load.problems import ParseError, PolicyError
from egressgate.proxy.policy.load.values import read_list
from egressgate.proxy.policy.policy import Policy
from egressgate.proxy.policy.request_rules import RequestPattern
from egressgate.proxy.policy.rules import Rule
from egressgate.proxy.policy.teams import Team
from egressgate.review.overlaps import Overlaps, top_level_obstacle

_TEST_AGENT = "any-agent"
_TOLERATES = "  tolerates: [private]\n"


class Addition(NamedTuple):
    rules: list[str]
    """Entries for `allow`, each with the comments above it."""
    tests: list[str]
    """Entries for `tests`, each on one line."""
    secrets: tuple[tuple[str, str], ...] = ()
    """The secrets that the rules add, each with the variable that it usually comes from."""
    denies: Sequence[str] = ()
    """Entries for `deny_explicit`. One that names a host which the user has allowed is left out."""
    existing: tuple[Rule, ...] = ()
    """The rules that the host already has. Whatever they allow, they must go on deciding."""
    addresses: tuple[str, ...] = ()
    """What to add to `resolves_to` in those rules."""


class Edit(Struct, frozen=True):
    data: bytes
    rules: list[Rule]
    """The allows and denies that are new or changed. With none, `data` is the file as it was."""
    existing: list[Rule]
    """The rules that already did what was asked."""


class _Text:
    """A policy's file as lines, which keep their encoding and their ends, and as YAML's nodes, which say where."""

    def __init__(self, data: bytes) -> None:
        self._encoding = json.detect_encoding(data)
        original = data.decode(self._encoding)
        self.lines, self._newline = original.splitlines(keepends=True), "\r\n" if "\r\n" in original else "\n"
        documents = yaml.compose_all(decode_text(data))  # The loader passes over those that are empty.
        self.document: Any = next((each for each in documents if isinstance(each, yaml.MappingNode)), None)
        self.section: Any = _pair(self.document, "egress")[1] or self.document  # A team's file may be bare.

    @property
    def data(self) -> bytes:
        return "".join(self.lines).encode(self._encoding)

    def splice(self, start: yaml.Mark, end: yaml.Mark, text: str, skip: int = 0) -> None:
        before, after = self.lines[start.line][: start.column + skip], self.lines[end.line][end.column + skip :]
        self.lines[start.line : end.line + 1] = [before + text + after, *[""] * (end.line - start.line)]

    def add_lines(self, at: int, text: str) -> None:
        start = "" if self.lines[at - 1].endswith(("\n", "\r")) or not self.lines[at - 1] else "\n"
        self.lines.insert(at, (start + text).replace("\n", self._newline))


def add(
    addition: Addition, path: Path, data: bytes, load: Callable[[Files], Policy], now: float, team: Team | None = None
) -> Edit:
    """Return the file with the addition. It is the file of `team`, or else the top-level one.

    Raise `EgressError` if it would not load, would newly fail a test, or is beyond what the team may decide.
    """
    old = load(Edited(path, data))
    if addition.addresses:
        return _add_addresses(addition, path, data, old, load)
    texts = addition.rules if addition.existing else [_within_grants(text, team) for text in addition.rules]
    wanted = {text: rules_in(text, team) for text in texts}

    by_id = {(rule.id, rule.host): rule for rule in old.allows}

    def done_by(rule: Rule, text: str) -> Rule | None:
        if addition.existing:
            return None
        # A preset's rule stays as the user has it, narrowed or from an earlier release. The preset's tests still apply.
        own_version = by_id.get((rule.id, rule.host)) if "id" in yaml.safe_load(text)[0] else None
        return own_version or _same_as(rule, old, team) or _already_allowing(rule, old, now)

    same = {text: [done_by(rule, text) for rule in rules] for text, rules in wanted.items()}
    had = [*addition.existing, *(rule for rules in same.values() for rule in rules if rule)]
    new = {text: rules for text, rules in wanted.items() if not all(same[text])}
    denies = {text: rules for text in addition.denies if _is_wanted(rules := rules_in(text, team, read_denies), old)}
    if not (new or denies):
        return Edit(data, [], had)
    allows = [rule for rules in new.values() for rule in rules]
    for rule in allows:
        if team and (why := top_level_obstacle(Overlaps(old), rule) or team.missing_grant(rule)):
            raise SetupError(f"{path} is left as it is, because {why}")
    tests = [test for test in addition.tests if not (team and "agent" in yaml.safe_load(test))]
    if old.requires_identity and not team:  # A team's tests ask as one of its agents by default.
        tests = [test if "agent" in yaml.safe_load(test) else f"{test[:-1]}, agent: {_TEST_AGENT}}}" for test in tests]
    failing = {str(failure) for failure in old.failures(now)}
    problems = []
    # Among rules for one host the first that fits decides, so the new ones may have to come before the others.
    # One that is for only some agents always does, unless it is meant to follow the host's rules.
    for_some = [text for text, rules in new.items() if rules[0].agents[bool(team) :] and not addition.existing]
    with_denies = _insert(data, "deny_explicit", list(denies), at_start=False)
    for first in (for_some, [*for_some, *(text for text in new if text not in for_some)]):
        with_rules = _insert(with_denies, "allow", [text for text in new if text not in first], at_start=False)
        with_rules = _insert(with_rules, "allow", first, at_start=True)
        try:
            policy = load(Edited(path, with_rules))
            kept = [test for test in tests if not _is_only_reported(test, policy, now, team)]
            edited = _insert(with_rules, "tests", [f"- {test}\n" for test in kept], at_start=False)
            policy = load(Edited(path, edited))
        except PolicyError as error:
            raise SetupError(f"{path} is left as it is, because it would no longer load:\n{error}") from None
        if {rule.key for rule in policy.allows} != {rule.key for rule in (*old.allows, *allows)}:
            raise _by_hand("allow", list(new))
        if addition.existing:
            _require_same_for_the_rest(old, policy, now, list(new))
        problems.append([text for failure in policy.failures(now) if (text := str(failure)) not in failing])
        if not problems[-1]:
            return Edit(edited, [*allows, *(rule for rules in denies.values() for rule in rules)], had)
        if addition.existing:
            break
    raise SetupError(f"{path} is left as it is, because its rules and the new ones disagree: {problems[0][0]}")


def rules_in(text: str, team: Team | None, read: Callable[[Node, str], list[Rule]] = read_allows) -> list[Rule]:
    """Return the rules of one entry, as they would be in the team's file or else in the top-level one."""
    try:
        rules = read(read_list(parse_document(text, ValueCounter(MAX_VALUES)))[0], "")
    except ParseError as error:
        raise SetupError(f"That cannot be a rule: {error}") from None
    return [*map(team.adopt, rules)] if team else rules


def free_ids(stem: str, policy: Policy) -> Iterator[str]:
    """Yield the ids that no rule has, of `stem`, `stem-2` and so on."""
    taken = {rule.id.removeprefix(f"{rule.team}/") if rule.team else rule.id for rule in policy.allows}
    ids = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
    return (each for each in ids if each not in taken)


def _within_grants(text: str, team: Team | None) -> str:
    """A team that may not tolerate a preset's taint still gets the preset."""
    return text.replace(_TOLERATES, "") if team and "private" not in team.tolerates else text


def is_allowed(wanted: RequestPattern, rules: Sequence[Rule]) -> bool:
    """Return whether these rules plainly allow every request that fits the pattern."""

    def covers(pattern: RequestPattern, method: str) -> bool:
        if "*" not in wanted.path:
            return pattern.covers(method, wanted.segments)
        return pattern.segments in (wanted.segments, ("**",)) and (not pattern.methods or method in pattern.methods)

    patterns = [pattern for rule in rules for pattern in rule.requests or [RequestPattern((), ("**",))]]
    return all(any(covers(pattern, method) for pattern in patterns) for method in wanted.methods or ("*",))


def _already_allowing(rule: Rule, policy: Policy, now: float) -> Rule | None:
    """For a rule that has nothing but `requests`, return one that allows them today. It would hide or cancel that."""
    bare = Rule(id=rule.id, host=rule.host, ports=rule.ports, inspect=True, requests=rule.requests)
    if replace(without_prose(rule), tolerates=()) != bare or not (destination := rule.only_destination):
        return None
    rules = [each for each in policy.governing(destination) if not (each.agents or each.expired(now))]
    return rules[0] if rules and all(is_allowed(pattern, rules) for pattern in rule.requests) else None


def _is_wanted(denies: Sequence[Rule], policy: Policy) -> bool:
    """Return whether these denies add something, and take away no host that the user has allowed by name."""
    had = {(rule.host, rule.ports, rule.agents) for rule in policy.denies}
    hosts = {deny.host for deny in denies}
    is_new = any((deny.host, deny.ports, deny.agents) not in had for deny in denies)
    return is_new and not any(rule.host in hosts for rule in policy.allows)


def _require_same_for_the_rest(old: Policy, new: Policy, now: float, entries: Sequence[str]) -> None:
    """Raise if a request that a rule already allowed would be treated otherwise, as when that rule is in an include."""
    for change in diff(old, new, now):
        if not (example := change.example) or change.shift.kind == "addresses":
            continue
        is_for_any_token = example.probe.evaluate(new, now, None).matched is example.after.matched
        if (rule := example.before.matched) and example.before.verdict.openness and is_for_any_token:
            raise SetupError(
                f"Nothing is changed, because a new rule would take requests from rule {rule.id} at {rule.source}, "
                f"and then the host {change.shift.summary}. Edit that rule, or add after it:\n{''.join(entries)}"
            )


def _add_addresses(addition: Addition, path: Path, data: bytes, old: Policy, load: Callable[[Files], Policy]) -> Edit:
    """Add to `resolves_to` in the host's rules. A second rule would not help, since the first that fits decides."""
    edited, rules = data, addition.existing
    for line in sorted({int(rule.source.rpartition(":")[2]) for rule in rules}, reverse=True):
        edited = _with_addresses(edited, line, addition.addresses)
    try:
        policy = load(Edited(path, edited))
    except PolicyError as error:
        raise SetupError(f"{path} is left as it is, because it would no longer load:\n{error}") from None
    before = {replace(rule, source="") for rule in old.allows}
    changed = [rule for rule in policy.allows if replace(rule, source="") not in before]
    if {rule.key for rule in changed} != {rule.key for rule in rules}:
        raise SetupError(
            f"Rule {rules[0].id} at {rules[0].source} is in another file, or shares its entry with other hosts, so "
            f"{path} is left as it is. Add {', '.join(addition.addresses)} to that rule's `resolves_to`."
        )
    return Edit(edited, changed, [])


def _with_addresses(data: bytes, line: int, addresses: Sequence[str]) -> bytes:
    """Return the file with these addresses in the allow that starts on this line, if there is just one."""
    text = _Text(data)
    _, allows = _pair(text.section, "allow")
    entries = allows.value if isinstance(allows, yaml.SequenceNode) else []
    if len(found := [entry for entry in entries if entry.start_mark.line + 1 == line]) != 1:
        return data
    entry, items = found[0], ", ".join(map(json.dumps, addresses))
    if isinstance(entry, yaml.ScalarNode):
        text.splice(entry.start_mark, entry.end_mark, f"{{host: {json.dumps(entry.value)}, resolves_to: [{items}]}}")
        return text.data
    _, listed = _pair(entry, "resolves_to")
    key, host = _pair(entry, "host")
    if isinstance(listed, yaml.SequenceNode) and listed.value and not listed.flow_style:
        dash = " " * listed.start_mark.column + "- "
        text.add_lines(listed.value[-1].end_mark.line + 1, "".join(f"{dash}{json.dumps(a)}\n" for a in addresses))
    elif isinstance(listed, yaml.SequenceNode) and listed.value:
        text.splice(listed.value[-1].end_mark, listed.value[-1].end_mark, f", {items}")
    elif isinstance(listed, yaml.SequenceNode):
        text.splice(listed.end_mark, listed.end_mark, items, skip=-1)
    elif listed:
        kept = f"{json.dumps(listed.value)}, " if listed.value and not listed.tag.endswith(":null") else ""
        text.splice(listed.start_mark, listed.end_mark, f"{' ' * (listed.value == '')}[{kept}{items}]")
    elif host and entry.flow_style:
        text.splice(host.end_mark, host.end_mark, f', "resolves_to": [{items}]')
    elif host:
        text.add_lines(host.end_mark.line + 1, f"{' ' * key.start_mark.column}resolves_to: [{items}]\n")
    return text.data


def _same_as(rule: Rule, policy: Policy, team: Team | None) -> Rule | None:
    """Return a rule that already does what this one would, such as one with `hosts` or with more ports.

    For a team, that is one of the rules that decide for its agents, which may be a top-level one.
    """

    def meaning(each: Rule) -> Rule:
        return replace(without_prose(each), id="", host=rule.host, ports=None, agents=(), team=None, tolerates=())

    def is_for_all(each: Rule) -> bool:
        for_team = (team and all(agents.covers(listed, own) for own in team.agents) for listed in each.agents)
        return each.agents == rule.agents or (all(for_team) and not rule.agents[bool(team) :])

    overlaps = Overlaps(policy)
    if team and any(not deny.team for deny in overlaps.denies_of(rule, rule.host)):
        return None
    governing = [each for rules in overlaps.top_level_over(rule).values() for each in rules]
    written = (each for each in policy.allows if each.team == rule.team and each.host == rule.host)
    overlapping = (each for each in governing or written if all(map(each.fits, rule.ports or ())))
    return next((each for each in overlapping if is_for_all(each) and meaning(each) == meaning(rule)), None)


def _is_only_reported(test: str, policy: Policy, now: float, team: Team | None) -> bool:
    """Return whether the test expects a refusal that report mode lets by. The proxy would then reject the policy."""
    fields = yaml.safe_load(test) | ({"agent": team.example_agent} if team else {})
    if "deny" not in fields:
        return False
    return policy.explain(fields.pop("deny"), now, **fields).verdict is Verdict.WOULD_DENY


def _insert(data: bytes, key: str, entries: Sequence[str], *, at_start: bool) -> bytes:
    """Add entries to one of the file's lists, in the file's own encoding, line ends and indentation."""
    if not entries:
        return data
    file = _Text(data)
    lines, section, splice = file.lines, file.section, file.splice
    keys = [name for name, _ in section.value]
    name, value = _pair(section, key)
    is_empty = value is None or value.tag.endswith(":null") or value.value == []
    if not is_empty and value.id != "sequence":
        raise _by_hand(key, entries)

    may_hold_comments = is_empty and value and value.value == [] and value.start_mark.line < value.end_mark.line
    if section.flow_style or may_hold_comments or (not is_empty and value.flow_style):
        flow = ", ".join(json.dumps(yaml.safe_load(entry)[0]) for entry in entries)
        if name is None:
            splice(section.start_mark, section.start_mark, f'"{key}": [{flow}]' + ", " * bool(keys), skip=1)
        elif may_hold_comments:
            splice(value.end_mark, value.end_mark, flow, skip=-1)
        elif is_empty:
            splice(value.start_mark, value.end_mark, f" [{flow}]")
        else:
            place = value.value[0].start_mark if at_start else value.value[-1].end_mark
            splice(place, place, f"{flow}, " if at_start else f", {flow}")
        return file.data

    column, last = keys[0].start_mark.column, section.end_mark.line + bool(section.end_mark.column)
    step = 2 if section is file.document else column - file.document.start_mark.column
    indent = column + step if is_empty else value.start_mark.column
    text = textwrap.indent("".join(entries), " " * indent)
    if name is None:
        at, text = _end_of_entry(lines, last, column), f"\n{' ' * column}{key}:\n{text}"
    elif at_start and not is_empty:
        at = name.start_mark.line + 1
    else:
        following = keys[keys.index(name) + 1 :]
        at = _end_of_entry(lines, following[0].start_mark.line if following else last, column)
        if is_empty and value.end_mark.index > value.start_mark.index:
            splice(name.end_mark, value.end_mark, ":")
    file.add_lines(at, text)
    return file.data


def _pair(mapping: Any, key: str) -> tuple[Any, Any]:
    """Return the nodes of a key and of its value, or None for each."""
    return next((pair for pair in mapping.value if pair[0].value.strip().lower() == key), (None, None))


def _end_of_entry(lines: Sequence[str], following: int, column: int) -> int:
    """Step back from the line of the next key, over blank lines and the comments that belong to that key."""
    at = min(following, len(lines))
    while not (text := lines[at - 1].strip()) or (text[0] == "#" and lines[at - 1].index("#") <= column):
        at -= 1
    return at


def _by_hand(key: str, entries: Sequence[str]) -> SetupError:
    return SetupError(f"`{key}` is not written as a plain list, so the file is left as it is. Add:\n{''.join(entries)}")
