"""Finding rules that shadow others.

Among equally specific rules the first that fits decides, so an unrestricted rule can silently undo a restricted one.
"""

from collections.abc import Iterator

from egressgate.proxy.policy.agents import may_overlap
from egressgate.proxy.policy.rules import Rule, RuleIndex


def cancellations(index: RuleIndex) -> Iterator[tuple[Rule, Rule]]:
    """Yield each unrestricted rule that cancels the restrictions of an equally specific rule, with that rule."""
    found: set[tuple[str, str]] = set()
    for tier in index.all_tiers():
        for at, restricted in enumerate(tier):
            for other_at, unrestricted in enumerate(tier) if restricted.restricted else ():
                if (
                    _cancels(unrestricted, restricted, first=other_at < at)
                    and (unrestricted.id, restricted.id) not in found
                ):
                    found.add((unrestricted.id, restricted.id))
                    yield unrestricted, restricted


def _cancels(unrestricted: Rule, restricted: Rule, *, first: bool) -> bool:
    if (
        unrestricted.restricted
        or not any(map(restricted.fits, unrestricted.ports or ()))
        or not may_overlap(unrestricted.agents, restricted.agents)
    ):
        return False
    # A later rule for more agents only takes what the earlier one does not fit.
    return first or bool(restricted.requests) or unrestricted.agents == restricted.agents
