"""Of equally specific rules the first that fits decides, so a plain twin can undo a careful one without a word."""

from collections.abc import Iterator

from egressgate.proxy.policy.agents import may_overlap
from egressgate.proxy.policy.rules import Rule, RuleIndex


def cancellations(index: RuleIndex) -> Iterator[tuple[Rule, Rule]]:
    """Each unrestricted rule that cancels the restrictions of a twin, with that twin."""
    found: set[tuple[str, str]] = set()
    for tier in index.all_tiers():
        for at, careful in enumerate(tier):
            for other_at, plain in enumerate(tier) if careful.restricted else ():
                if _cancels(plain, careful, first=other_at < at) and (plain.id, careful.id) not in found:
                    found.add((plain.id, careful.id))
                    yield plain, careful


def _cancels(plain: Rule, careful: Rule, *, first: bool) -> bool:
    if (
        plain.restricted
        or not any(map(careful.fits, plain.ports or ()))
        or not may_overlap(plain.agents, careful.agents)
    ):
        return False
    # A later rule for more agents only takes what the earlier one does not fit.
    return first or bool(careful.requests) or plain.agents == careful.agents
