"""Adding rules to a policy's file. Text is only inserted, so every comment and the layout stay as they were.

The result is loaded and its tests are run before anything is written.
"""

import json
import textwrap
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import yaml
from msgspec.structs import replace

from egressgate.proxy.common.errors import SetupError
from egressgate.proxy.policy import agents
from egressgate.proxy.policy.decision import Verdict
from egressgate.proxy.policy.load.document import ValueCounter, parse_document
from egressgate.proxy.policy.load.encoding import decode_text
from egressgate.proxy.policy.load.entries import read_allow
from egressgate.proxy.policy.load.files import MAX_VALUES, Files
from egressgate.proxy.policy.load.problems import ParseError, PolicyError
from egressgate.proxy.policy.load.values import read_list
from egressgate.proxy.policy.policy import Policy
from egressgate.proxy.policy.rules import Rule
from egressgate.proxy.policy.teams import Team
from egressgate.proxy.review.host_rules import without_prose
from egressgate.proxy.review.obstacles import missing_grant, top_level_obstacle
from egressgate.proxy.review.overlaps import Overlaps

_TEST_AGENT = "any-agent"


class Addition(NamedTuple):
    rules: list[str]
    """Entries for `allow`, each with the comments above it."""
    tests: list[str]
    """Entries for `tests`, each on one line."""
    secrets: tuple[tuple[str, str], ...] = ()
    """The secrets that the rules add, each with the variable that it usually comes from."""


class Edit(NamedTuple):
    data: bytes
    rules: list[Rule]
    """The rules that are new. With none, `data` is the file as it was."""
    existing: list[Rule]
    """The rules that already did what was asked."""


class _Edited(Files):
    def __init__(self, path: Path, data: bytes) -> None:
        self._path, self._data = self.identity(path), data

    def read(self, path: Path, max_bytes: int) -> bytes:
        return self._data[:max_bytes] if self.identity(path) == self._path else super().read(path, max_bytes)


def add(
    addition: Addition, path: Path, data: bytes, load: Callable[[Files], Policy], now: float, team: Team | None = None
) -> Edit:
    """Return the file with the addition. It is the file of `team`, or else the top-level one.

    Raise `EgressError` if it would not load, would newly fail a test, or is beyond what the team may decide.
    """
    old = load(_Edited(path, data))
    wanted = {text: _rule_in(text, team) for text in addition.rules}
    had = {text: found for text, rule in wanted.items() if (found := _same_as(rule, old, team))}
    if not (new := {text: rule for text, rule in wanted.items() if text not in had}):
        return Edit(data, [], list(had.values()))
    for rule in new.values():
        if team and (why := top_level_obstacle(Overlaps(old), rule) or missing_grant(team, rule)):
            raise SetupError(f"{path} is left as it is, because {why}")
    needs_agent = old.requires_identity and not team  # A team's tests ask as one of its agents by default.
    tests = [f"{test[:-1]}, agent: {_TEST_AGENT}}}" if needs_agent else test for test in addition.tests]
    failing = {str(failure) for failure in old.failures(now)}
    problems = []
    # Among rules for one host the first that fits decides, so the new ones may have to come before the others.
    for at_start in (False, True):
        with_rules = _insert(data, "allow", list(new), at_start=at_start)
        try:
            policy = load(_Edited(path, with_rules))
            kept = [test for test in tests if not _is_only_reported(test, policy, now, team)]
            edited = _insert(with_rules, "tests", [f"- {test}\n" for test in kept], at_start=False)
            policy = load(_Edited(path, edited))
        except PolicyError as error:
            raise SetupError(f"{path} is left as it is, because it would no longer load:\n{error}") from None
        if {rule.key for rule in policy.allows} != {rule.key for rule in (*old.allows, *new.values())}:
            raise _by_hand("allow", list(new))
        problems.append([text for failure in policy.failures(now) if (text := str(failure)) not in failing])
        if not problems[-1]:
            return Edit(edited, list(new.values()), list(had.values()))
    raise SetupError(f"{path} is left as it is, because its rules and the new ones disagree: {problems[0][0]}")


def _same_as(rule: Rule, policy: Policy, team: Team | None) -> Rule | None:
    """Return a rule that already does what this one would, such as one with `hosts` or with more ports.

    For a team, that is one of the rules that decide for its agents, which may be a top-level one.
    """

    def meaning(each: Rule) -> Rule:
        return replace(without_prose(each), id="", host=rule.host, ports=None, agents=(), team=None)

    def is_for_all(each: Rule) -> bool:
        return all(team and all(agents.covers(listed, own) for own in team.agents) for listed in each.agents)

    overlaps = Overlaps(policy)
    if team and any(not deny.team for deny in overlaps.denies_of(rule, rule.host)):
        return None
    governing = [each for rules in overlaps.top_level_over(rule).values() for each in rules]
    written = (each for each in policy.allows if each.team == rule.team and each.host == rule.host)
    rivals = (each for each in governing or written if all(map(each.fits, rule.ports or ())))
    return next((each for each in rivals if is_for_all(each) and meaning(each) == meaning(rule)), None)


def _rule_in(text: str, team: Team | None) -> Rule:
    try:
        rule = read_allow(read_list(parse_document(text, ValueCounter(MAX_VALUES)))[0], "")
    except ParseError as error:
        raise SetupError(f"That cannot be a rule: {error}") from None
    return replace(rule, id=f"{team.name}/{rule.id}", team=team.name, agents=(team.agents,)) if team else rule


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
    encoding = json.detect_encoding(data)
    original = data.decode(encoding)
    lines, newline = original.splitlines(keepends=True), "\r\n" if "\r\n" in original else "\n"
    document: Any = yaml.compose(decode_text(data))
    is_bare = document.value[0][0].value.strip().lower() != "egress"  # A team's file may leave that line out.
    section = document if is_bare else document.value[0][1]
    keys = [name for name, _ in section.value]
    name: Any
    value: Any
    name, value = next((pair for pair in section.value if pair[0].value.strip().lower() == key), (None, None))
    is_empty = value is None or value.tag.endswith(":null") or value.value == []
    if not is_empty and not isinstance(value, yaml.SequenceNode):
        raise _by_hand(key, entries)

    def splice(start: yaml.Mark, end: yaml.Mark, text: str, skip: int = 0) -> None:
        before, after = lines[start.line][: start.column + skip], lines[end.line][end.column + skip :]
        lines[start.line : end.line + 1] = [before + text + after, *[""] * (end.line - start.line)]

    if section.flow_style or (not is_empty and value.flow_style):
        flow = ", ".join(json.dumps(yaml.safe_load(entry)[0]) for entry in entries)
        if value is None:
            splice(section.start_mark, section.start_mark, f'"{key}": [{flow}]' + ", " * bool(keys), skip=1)
        elif is_empty:
            splice(value.start_mark, value.end_mark, f" [{flow}]")
        else:
            place = value.value[0].start_mark if at_start else value.value[-1].end_mark
            splice(place, place, f"{flow}, " if at_start else f", {flow}")
        return "".join(lines).encode(encoding)

    column, last = keys[0].start_mark.column, section.end_mark.line + bool(section.end_mark.column)
    step = 2 if is_bare else column - document.start_mark.column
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
    start = "" if lines[at - 1].endswith(("\n", "\r")) or not lines[at - 1] else "\n"
    lines.insert(at, (start + text).replace("\n", newline))
    return "".join(lines).encode(encoding)


def _end_of_entry(lines: Sequence[str], following: int, column: int) -> int:
    """Step back from the line of the next key, over blank lines and the comments that belong to that key."""
    at = min(following, len(lines))
    while not (text := lines[at - 1].strip()) or (text[0] == "#" and lines[at - 1].index("#") <= column):
        at -= 1
    return at


def _by_hand(key: str, entries: Sequence[str]) -> SetupError:
    return SetupError(f"`{key}` is not written as a plain list, so the file is left as it is. Add:\n{''.join(entries)}")
