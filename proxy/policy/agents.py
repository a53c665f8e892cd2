"""Agents' names, and the patterns that say which agents a rule is for."""

import re
from collections.abc import Iterable
from fnmatch import fnmatchcase

from msgspec import Struct

from egressgate.proxy.policy.taints import Taint

ANONYMOUS = "anonymous"
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,199}")
"""There is room for a service account's name with a pod's, and it still fits a file's name and a SOCKS login."""
_PATTERN = re.compile(r"[A-Za-z0-9._*-]{1,200}")

type Audience = tuple[tuple[str, ...], ...]
"""Lists of patterns, from a rule and from each include above it. An agent must match each list, if there are any."""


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
