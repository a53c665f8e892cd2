"""Agents' names, and the patterns that say which agents a rule is for."""

import re
from bisect import bisect_left
from collections.abc import Callable, Iterable, Sequence
from fnmatch import fnmatchcase
from itertools import chain

from msgspec import Struct

from egressgate.proxy.policy.taints import Taint

ANONYMOUS = "anonymous"
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,199}")
"""There is room for a service account's name with a pod's, and it still fits a file's name and a SOCKS login."""
_PATTERN = re.compile(r"[A-Za-z0-9._*-]{1,200}")

type Audience = tuple[tuple[str, ...], ...]
"""Lists of patterns, from a rule and from each include above it. An agent must match each list, if there are any."""

_FEW = 8
"""Up to this many, looking at each is quicker than building an index."""


class Subject(Struct, frozen=True):
    """The client that a decision is about."""

    agent: str | None = None
    """The agent's name. None means an anonymous client, which matches no pattern."""
    rules: frozenset[str] | None = None
    """The ids of the rules that the client's token is limited to, or None if it is not limited."""
    hosts: frozenset[str] | None = None
    """The same for the patterns of its hosts."""
    taints: tuple[Taint, ...] = ()


NOBODY = Subject()


def parse_agent(text: str) -> str:
    if not _NAME.fullmatch(text) or text.lower() == ANONYMOUS:
        raise ValueError(
            f"an agent's name is up to 200 letters, digits, dots, hyphens and underscores, and not {ANONYMOUS}"
        )
    return text


def parse_agent_pattern(text: str) -> str:
    if not _PATTERN.fullmatch(text):
        raise ValueError('an agent pattern is a name in which * stands for anything, such as "ci-*"')
    if text.lower() == ANONYMOUS:
        raise ValueError("anonymous clients match no pattern: a rule without `agents` is for them too")
    return text


def matches(agent: str | None, pattern: str) -> bool:
    return agent is not None and fnmatchcase(agent, pattern)


def includes(audience: Audience, agent: str | None) -> bool:
    return all(any(matches(agent, pattern) for pattern in patterns) for patterns in audience)


def covers(patterns: Iterable[str], pattern: str) -> bool:
    """Return whether one of `patterns` matches every name that `pattern` matches.

    Only a wildcard can match a wildcard, so it is enough to match the pattern as if it were a name.
    """
    return any(fnmatchcase(pattern, wide) for wide in patterns)


def may_overlap(one: Audience, other: Audience) -> bool:
    return all(any(_patterns_overlap(a, b) for a in ours for b in theirs) for ours in one for theirs in other)


def _patterns_overlap(a: str, b: str) -> bool:
    """Return whether some name matches both patterns."""
    if "*" not in a or "*" not in b:
        return fnmatchcase(a, b) or fnmatchcase(b, a)
    starts, ends = (sorted((pattern.split("*")[at] for pattern in (a, b)), key=len) for at in (0, -1))
    return starts[1].startswith(starts[0]) and ends[1].endswith(ends[0])


class PatternIndex:
    """Agent patterns, kept by the text before their first `*` and by the text after their last."""

    def __init__(self, patterns: Iterable[str]) -> None:
        patterns = sorted(set(patterns))
        self._sides = (_Side(patterns, _start), _Side(patterns, _end_backwards))

    def overlapping(self, pattern: str) -> list[str]:
        """Return the patterns that match some name which this one does. A name is a pattern too."""
        fewest = min((side.candidates(pattern) for side in self._sides), key=lambda groups: sum(map(len, groups)))
        return [other for other in chain(*fewest) if may_overlap(((pattern,),), ((other,),))]


class _Side:
    def __init__(self, patterns: Sequence[str], key: Callable[[str], str]) -> None:
        self._key = key
        self._patterns = sorted(patterns, key=key)
        self._keys = list(map(key, self._patterns))
        self._lengths = sorted(set(map(len, self._keys)))

    def candidates(self, pattern: str) -> list[list[str]]:
        """Return groups of the patterns whose key starts this pattern's key, or starts with it."""
        key = self._key(pattern)
        shorter = [self._between(key[:length], f"{key[:length]} ") for length in self._lengths if length < len(key)]
        return [*shorter, self._between(key, f"{key}~" if "*" in pattern else f"{key} ")]

    def _between(self, first: str, end: str) -> list[str]:
        return self._patterns[bisect_left(self._keys, first) : bisect_left(self._keys, end)]


def _start(pattern: str) -> str:
    return pattern.partition("*")[0]


def _end_backwards(pattern: str) -> str:
    return pattern.rpartition("*")[2][::-1]


class AudienceIndex:
    """A list of audiences, such as those of one host's rules. Answers are positions in that list, in order."""

    def __init__(self, audiences: Iterable[Audience]) -> None:
        self._audiences = list(audiences)
        self._for_all = [at for at, audience in enumerate(self._audiences) if not audience]
        self._places: dict[str, list[int]] = {}
        for at, audience in enumerate(self._audiences):
            for pattern in _narrowest(audience):
                self._places.setdefault(pattern, []).append(at)
        self._patterns = PatternIndex(self._places) if len(self._places) > _FEW else None

    def including(self, agent: str | None) -> list[int]:
        """Return the audiences that include this agent."""
        return [at for at in self._near((agent,) if agent else ()) if includes(self._audiences[at], agent)]

    def meeting(self, audience: Audience) -> list[int]:
        """Return the audiences that may share an agent with this one."""
        near = self._near(_narrowest(audience)) if audience else range(len(self._audiences))
        return [at for at in near if may_overlap(self._audiences[at], audience)]

    def _near(self, patterns: Iterable[str]) -> list[int]:
        found = chain(*map(self._patterns.overlapping, patterns)) if self._patterns else self._places
        return sorted({*self._for_all, *(at for pattern in found for at in self._places[pattern])})


def _narrowest(audience: Audience) -> tuple[str, ...]:
    """Return the list that is likely to match the fewest agents. Any would do, since an agent must match each."""
    return max(audience, key=lambda patterns: min(len(each.replace("*", "")) for each in patterns), default=())
