"""One queue of approvals across replicas: each shows every entry, and an answer at any of them ends it at all."""

import time

from msgspec.structs import replace

from egressgate.proxy.approvals.queue import ApprovalKey, Approvals, Pending
from egressgate.proxy.policy.decision import Reason
from egressgate.proxy.store.shared import ReplicaWaiters, SharedApproval, SharedStore


class SharedApprovals(Approvals):
    def __init__(self, store: SharedStore, timeout: float, most_per_agent: int) -> None:
        super().__init__(store, timeout, most_per_agent)
        self._asked, self._waiting, self._replica = store.asked, store.waiting, store.replica
        self._asked.listeners.append(lambda key, old, new: self._adopt(new) if new else None)
        store.before_trade = self._publish
        for _, asked in self._asked.items():
            self._adopt(asked)

    def pending(self) -> list[Pending]:
        entries = {entry.id: entry for entry in super().pending()}
        for entry in entries.values():
            entry.elsewhere = (0, 0)
        for key, there in self._waiting.items() if entries else ():
            if (known := entries.get(there.id)) and not key.endswith(self._replica):
                known.elsewhere = (known.elsewhere[0] + there.attempts, known.elsewhere[1] + there.waiting)
        return super().pending()

    def _publish(self) -> None:
        """Tell the others who waits here."""
        for entry in self._pending.values():
            key, here = (
                f"{entry.id} {self._replica}",
                ReplicaWaiters(entry.id, entry.attempts, len(entry.waiters), entry.expires),
            )
            if entry.attempts and self._waiting.get(key) != here:
                self._waiting.close(key, here)

    def _begin(self, entry: Pending) -> None:
        super()._begin(entry)
        self._asked.close(entry.key.once, _shared(entry))

    def _end(self, entry: Pending, refusal: Reason | None) -> None:
        super()._end(entry, refusal)
        if refusal is not Reason.APPROVAL_TIMEOUT:  # Each replica has a clock of its own for that.
            self._asked.close(entry.key.once, replace(_shared(entry), about={}, answered=True, refusal=refusal))

    def _adopt(self, asked: SharedApproval) -> None:
        key = ApprovalKey(*asked.question, asked.path)
        entry = self._pending.get(key)
        if asked.answered:
            if entry:
                super()._end(entry, Reason(asked.refusal) if asked.refusal else None)
        elif entry:  # Two replicas asked at once, and the later one's entry stands for both.
            self._by_id[asked.id] = self._by_id.pop(entry.id)
            entry.id, entry.expires = asked.id, asked.expires
            self._set_timer(entry)
        elif time.time() < asked.expires:
            self._add(Pending(key, asked.about, asked.expires, asked.id))


def _shared(entry: Pending) -> SharedApproval:
    key = entry.key
    return SharedApproval(entry.id, (key.subject, key.target, key.request), entry.about, entry.expires, path=key.path)
