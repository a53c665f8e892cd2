"""What narrows an agent from outside the policy file: the only hosts of its token, and halts."""

from functools import lru_cache
from typing import NamedTuple, Self

from egressgate.proxy.policy.destination import Destination, join_authority, split_authority
from egressgate.proxy.policy.patterns import parse_pattern
from egressgate.proxy.policy.rules import Rule, RuleIndex

EVERYONE = "*"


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


class Halted(NamedTuple):
    """What a halt stops: these agents' traffic to one host pattern, or else all of it."""

    agent: str = EVERYONE
    host: str | None = None

    @classmethod
    def from_key(cls, key: str) -> Self:
        return cls(*key.split(" "))

    @property
    def key(self) -> str:
        return " ".join(filter(None, self))

    @property
    def lift_command(self) -> str:
        agent = f" --agent='{self.agent}'" if self.agent != EVERYONE else ""
        return f"egressgate halt --lift{agent}" + (f" --host='{self.host}'" if self.host else "")

    def as_deny(self) -> Rule:
        host, port = split_authority(self.host or "*")
        agents = () if self.agent == EVERYONE else ((self.agent,),)
        return Rule(id=self.key, host=parse_pattern(host), ports=(port,) if port else None, agents=agents)

    def __str__(self) -> str:
        who = "all traffic" if self.agent == EVERYONE else self.agent
        return f"{who} to {self.host}" if self.host else who


def parse_halted_host(text: str) -> str:
    """Return the one spelling of a host pattern, which is written as in a deny and may have a port."""
    if split_authority(pattern := parse_only_host(text))[0] == "*":
        raise ValueError("to halt traffic to every host, name none")
    return pattern
