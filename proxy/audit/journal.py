"""Getting records into the log, in order, and keeping count of those that it did not take.

A write costs far more than its bytes, so under load the records of one turn of the event loop share one.
"""

import asyncio
import logging
from collections import Counter
from pathlib import Path

from msgspec import Struct, field

from egressgate.proxy.audit.chain import Record
from egressgate.proxy.audit.log import AuditLog
from egressgate.proxy.policy.decision import Decision, Reason, Verdict
from egressgate.proxy.telemetry.metrics import Metrics

logger = logging.getLogger(__name__)

_MOST_AT_ONCE = 64


class Batch(Struct):
    entries: list[tuple[str, Record]] = field(default_factory=list)
    written: bool = False


class Journal:
    def __init__(self, log: AuditLog, metrics: Metrics) -> None:
        self._log = log
        self.metrics = metrics
        self._digest = ""
        self._batch = Batch()
        self._lost: Counter[str] = Counter()
        """Records, by event, that the log did not take since it last took one."""
        metrics.audit_disk.folder = log.path.resolve().parent

    @property
    def path(self) -> Path:
        return self._log.path

    @property
    def failing(self) -> bool:
        return bool(self._lost)

    def write(self, event: str, record: Record) -> bool:
        """Now, after whatever waits. Whether the log took it."""
        batch = self._add(event, record)
        self.flush()
        return batch.written

    def write_soon(self, event: str, record: Record) -> Batch:
        """By the loop's next turn, before any task that yields after this call goes on."""
        if not self._batch.entries:
            asyncio.get_running_loop().call_soon(self.flush)
        return self._add(event, record)

    def flush(self) -> None:
        if not (batch := self._batch).entries:
            return
        self._batch = Batch()
        try:
            if self.recover():
                self._log.extend(batch.entries)
                batch.written = True
                return
        except OSError as error:
            logger.error(
                "Cannot write %s: %s. All new traffic is refused until it can.", self._log.path, error.strerror
            )
        self.metrics.audit_failures.inc(len(batch.entries))
        for event, record in batch.entries:
            self._lost[event] += 0 if _is_allow(event, record) else record.get("count", 1)

    def recover(self) -> bool:
        """Whether the log takes records. After a failure, the first that it takes says what was lost."""
        if self._lost:
            gap = Decision(verdict=Verdict.DENY, reason=Reason.AUDIT_FAILED).to_dict()
            lost = {event: count for event, count in self._lost.items() if count}
            try:
                self._log.append("decision", {**gap, "count": lost.get("decision", 0), "lost": lost})
            except OSError:
                return False
            self._lost.clear()
            logger.warning("The audit log takes records again, so traffic flows again.")
        return True

    def _add(self, event: str, record: Record) -> Batch:
        record["policy"], batch = self._digest, self._batch
        batch.entries.append((event, record))
        if len(batch.entries) >= _MOST_AT_ONCE:
            self.flush()
        return batch


def _is_allow(event: str, record: Record) -> bool:
    """One that is not written is not lost: it turns into a refusal, which is counted."""
    return event == "decision" and record["verdict"] in (Verdict.ALLOW, Verdict.WOULD_DENY)
