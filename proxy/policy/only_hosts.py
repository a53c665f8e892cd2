"""The hosts that one token is narrowed to. They are written as in a deny, and never allow anything by themselves."""

from functools import lru_cache

from egressgate.proxy.policy.destination import Destination, join_authority, split_authority
from egressgate.proxy.policy.patterns import parse_pattern
from egressgate.proxy.policy.rules import Rule, RuleIndex


def parse_only_host(text: str) -> str:
    """Return the one spelling of a host pattern, which may have a port."""
    if "://" in text:
        raise ValueError("give a host, such as docs.example.org or .example.org, and not a URL")
    host, port = split_authority(text)
    return join_authority(str(parse_pattern(host)), port)


def is_among(destination: Destination, patterns: frozenset[str]) -> bool:
    return bool(_index_of(patterns).governing(destination.host, destination.port))


@lru_cache(maxsize=1024)
def _index_of(patterns: frozenset[str]) -> RuleIndex:
    parts = map(split_authority, patterns)
    return RuleIndex(Rule(id="", host=parse_pattern(host), ports=(port,) if port else None) for host, port in parts)
