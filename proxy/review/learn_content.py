"""What `learn` says of refused content. A second rule cannot widen a list, so these are notes on the rule to change."""

from collections import Counter
from collections.abc import Iterator

from egressgate.proxy.common.text import plural
from egressgate.proxy.policy.decision import Reason
from egressgate.proxy.policy.policy import Policy
from egressgate.proxy.policy.teams import Team
from egressgate.proxy.review.draft import Note
from egressgate.proxy.review.obstacles import beyond_team
from egressgate.proxy.review.traffic import Entry

_MOST_KEPT = 1000


class RefusedContent:
    def __init__(self, policy: Policy, now: float, team: Team | None = None) -> None:
        self._policy, self._now, self._team = policy, now, team
        self._rules = {rule.id: rule for rule in policy.allows if rule.content or rule.scan}
        self._counts: Counter[tuple[str, str]] = Counter()

    def passes_over(self, entry: Entry) -> bool:
        """Count the attempt if it is about content, and return whether it is not."""
        if entry.reason == Reason.WEBSOCKET_DECLINED:  # Its client went on over plain HTTP, and needs no rule.
            return False
        if entry.reason not in (Reason.CONTENT_NOT_ALLOWED, Reason.SECRET_DETECTED):
            return True
        for key in self._still_refused(entry):
            if key in self._counts or len(self._counts) < _MOST_KEPT:
                self._counts[key] += entry.count
        return False

    def notes(self) -> list[Note]:
        return [Note(f"{what} ({plural(n, 'attempt')})", why) for (what, why), n in self._counts.most_common()]

    def _still_refused(self, entry: Entry) -> Iterator[tuple[str, str]]:
        if (rule := self._rules.get(entry.rule or "")) is None or (destination := entry.destination) is None:
            return
        if entry.secret_kind:
            if rule.scan and entry.secret_kind not in rule.scan.exempt:
                why = f"rule {rule.id} at {rule.source} found it. Find out who sent it, and why"
                yield f"a {entry.secret_kind} for {destination}", why
            return
        for operation in entry.operations if rule.content else ():
            target = f"https://{destination}/{entry.repository or ''}"
            today = self._policy.explain(target, self._now, agent=entry.agent, operation=operation.spelling)
            if today.reason is Reason.CONTENT_NOT_ALLOWED and (by := today.matched) and by.content:
                why = f"rule {by.id} at {by.source} refuses it. {by.content.advice(operation)}"
                beyond = beyond_team(self._team, [by])
                yield f"{operation} on {destination}", why.removesuffix(".") + beyond if beyond else why
