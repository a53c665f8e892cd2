"""A taint: a label that an agent gets by reading something private, and that closes every rule not made for it."""

import re
from collections.abc import Iterable, Sequence

from msgspec import Struct

_NAME = re.compile(r"[a-z][a-z0-9_-]{0,31}")
_MOST_LISTED = 8


class Taint(Struct, frozen=True, omit_defaults=True):
    name: str
    team: str | None = None
    """The team whose own rule gave it. That team's rules need no grant to tolerate it."""
    since: float = 0
    read: str | None = None
    """The host and port whose reading caused it. With none, it was declared."""
    rule: str | None = None
    inherited_from: str | None = None
    """The tainted agent whose files this one was given."""

    @property
    def key(self) -> str:
        """What tells an agent's taints apart."""
        return f"{self.team}/{self.name}" if self.team else self.name

    @property
    def cause(self) -> str:
        """Words that follow "because"."""
        what = f"read {self.read} under rule {self.rule}" if self.read else "was declared to hold private data"
        if self.inherited_from:
            return f"it has files from the agent {self.inherited_from}, and an agent that wrote them {what}"
        return f"it {what}"


def parse_taint_name(text: str) -> str:
    if not _NAME.fullmatch(name := text.lower()):
        raise ValueError("a taint's name is a letter, and then up to 31 letters, digits, hyphens and underscores")
    return name


def why_closed(agent: str | None, taints: Sequence[Taint], open_hosts: Iterable[str]) -> str:
    """Explain a refusal to a model, which has to understand that no retry and no other way round will help."""
    causes = "; and ".join(f"`{taint.name}`, because {taint.cause}" for taint in taints[:_MOST_LISTED])
    hosts = list(dict.fromkeys(open_hosts))
    more = f", and {len(hosts) - _MOST_LISTED:,} more" * (len(hosts) > _MOST_LISTED)
    return (
        f"This agent has the taint {causes}. This request could carry that data out, so it is closed. "
        f"Still open: {', '.join(hosts[:_MOST_LISTED]) or 'nothing'}{more}. Only a person outside the sandbox can "
        f"clear a taint, with `egressgate taint clear --agent {agent or 'NAME'}`."
    )
