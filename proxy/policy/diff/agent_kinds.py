"""A finite list of agents that stands for all of them, and the words that say which agents a part of that list is.

Two agents that match the same patterns are judged alike. They are of one *kind*, and one name of each kind is enough.
"""

from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache

from msgspec import Struct

from egressgate.proxy.policy.agents import ANONYMOUS, Audience, PatternIndex, covers, matches, parse_agent
from egressgate.proxy.policy.diff import samples

type AgentsLabel = tuple[str, ...]
"""The agents that match all of these patterns."""

EVERY_AGENT: AgentsLabel = ("*",)
NO_IDENTITY: AgentsLabel = (ANONYMOUS,)


class AgentKind(Struct, frozen=True, cache_hash=True):
    name: str | None
    """One agent of this kind, or None for anonymous clients."""
    patterns: frozenset[str]
    """All the patterns that it matches."""

    @property
    def label(self) -> AgentsLabel:
        """Return its narrowest patterns, which imply the others."""
        if self.name is None:
            return NO_IDENTITY
        narrowest: list[str] = []
        for pattern in sorted(self.patterns):
            if not any(covers([pattern], other) for other in narrowest):
                narrowest = [*(other for other in narrowest if not covers([other], pattern)), pattern]
        return tuple(narrowest) or EVERY_AGENT

    def is_among(self, label: AgentsLabel) -> bool:
        if self.name is None:
            return label == NO_IDENTITY
        return label == EVERY_AGENT or self.patterns.issuperset(label)


def spell(label: AgentsLabel) -> str:
    return " & ".join(label)


def patterns_in(audiences: Iterable[Audience]) -> frozenset[str]:
    return frozenset(pattern for audience in audiences for patterns in audience for pattern in patterns)


@lru_cache(maxsize=4096)
def agent_kinds(patterns: frozenset[str]) -> Sequence[AgentKind]:
    """Return each kind of agent that the patterns tell apart, the widest first. Raise `TooIntricate`.

    A pattern is compared only with those that it overlaps, so thousands of separate ones cost little.
    """
    index = PatternIndex(patterns)
    near = {pattern: index.overlapping(pattern) for pattern in patterns}
    names, done = list[str](), set[str]()
    for pattern in sorted(patterns, key=lambda each: (len(near[each]), each)):
        # Every kind that matches a pattern which is done has been found. A wider pattern tells nothing apart here.
        overlapping = {other for other in near[pattern] if other not in done and not covers([other], pattern)}
        names += _names_for(pattern, overlapping, done, index)
        done.add(pattern)
    names += _names_for("*", set(), done, index)
    kinds = {kind.patterns: kind for kind in (AgentKind(name, frozenset(index.overlapping(name))) for name in names)}
    return [AgentKind(None, frozenset()), *sorted(kinds.values(), key=lambda kind: len(kind.patterns))]


def _names_for(pattern: str, overlapping: set[str], done: set[str], index: PatternIndex) -> list[str]:
    """Return a name of each kind that matches `pattern` and nothing in `done`, as `overlapping` tell them apart."""
    if len(guesses := _guesses(pattern, overlapping, done, index)) == 2 ** len(overlapping):
        return guesses  # There can be no more kinds than that, so no search is needed.
    avoided = {ANONYMOUS}
    while True:
        found = samples.texts_for(frozenset({pattern, *overlapping, *avoided}), str.isalnum)
        names = [name for name in found if matches(name, pattern) and not any(matches(name, a) for a in avoided)]
        # A name that matches a pattern in `done` by chance may hide another of its kind that does not.
        if not (by_chance := done.intersection(each for name in names for each in index.overlapping(name))):
            return names
        avoided |= by_chance


def _guesses(pattern: str, overlapping: set[str], done: set[str], index: PatternIndex) -> list[str]:
    """Return some such names, each of another kind. They are the pattern with x, or a other, in place of its stars."""
    found: dict[frozenset[str], str] = {}
    for filling in ("other" if pattern == "*" else "x", *(other.replace("*", "x") for other in sorted(overlapping))):
        with suppress(ValueError):
            name = parse_agent(pattern.replace("*", filling))
            if done.isdisjoint(matched := index.overlapping(name)):
                found.setdefault(frozenset(overlapping.intersection(matched)), name)
    return list(found.values())


class AffectedAgents:
    """Some agents, as labels with their exceptions. Where it is not exact, it names too many and never too few."""

    def __init__(self) -> None:
        self._exceptions: dict[AgentsLabel, list[AgentKind]] = {}

    def add(self, kinds: Collection[AgentKind], every: "Kinds") -> None:
        """Add these kinds of agent. The other kinds in `every` are the exceptions."""
        added: dict[AgentsLabel, list[AgentKind]] = {}
        for kind in sorted(kinds, key=lambda each: len(each.patterns)):
            wider = (added.get(label) for label in (EVERY_AGENT, *zip(kind.patterns)) if kind.is_among(label))
            if not any(others is not None and not _is_among_any(kind, others) for others in wider):
                label = kind.label
                added[label] = _widest(each for each in every.among(label) if each not in kinds)
        for label, others in added.items():
            earlier = self._exceptions.setdefault(label, others)
            if earlier is not others:
                both = ((earlier, others), (others, earlier))
                self._exceptions[label] = _widest(k for ours, theirs in both for k in ours if _is_among_any(k, theirs))

    @property
    def labels(self) -> dict[AgentsLabel, list[AgentsLabel]]:
        """Return each label with the labels of its exceptions."""
        found = {label: [kind.label for kind in others] for label, others in sorted(self._exceptions.items())}
        if found.get(EVERY_AGENT) == []:
            return {label: [] for label in (EVERY_AGENT, NO_IDENTITY) if label in found}
        return found


class Kinds:
    """The kinds of agent that one comparison tells apart."""

    def __init__(self, kinds: Sequence[AgentKind]) -> None:
        self._kinds = kinds
        self._by_pattern: dict[str, list[AgentKind]] = {}
        for kind in kinds:
            for pattern in kind.patterns:
                self._by_pattern.setdefault(pattern, []).append(kind)

    def __iter__(self) -> Iterator[AgentKind]:
        return iter(self._kinds)

    def among(self, label: AgentsLabel) -> list[AgentKind]:
        return [kind for kind in self._by_pattern.get(label[0], self._kinds) if kind.is_among(label)]


def _is_among_any(kind: AgentKind, others: Iterable[AgentKind]) -> bool:
    return any(other.patterns <= kind.patterns for other in others)


def _widest(kinds: Iterable[AgentKind]) -> list[AgentKind]:
    widest: list[AgentKind] = []
    for kind in sorted(kinds, key=lambda each: len(each.patterns)):
        widest += [kind] * (not _is_among_any(kind, widest))
    return widest
