"""What goes on record, and in what words. Every decision is counted in the metrics here too."""

import asyncio
import re
import time

from egressgate.proxy.audit.chain import Record
from egressgate.proxy.audit.journal import Journal
from egressgate.proxy.audit.limiter import LogLimiter
from egressgate.proxy.audit.log import AuditLog
from egressgate.proxy.common.text import printable
from egressgate.proxy.gate.connection import Connection, Permit, Route, who
from egressgate.proxy.policy.decision import Decision, Reason
from egressgate.proxy.policy.destination import format_address
from egressgate.proxy.policy.policy import Policy
from egressgate.proxy.policy.stripping import Stripper
from egressgate.proxy.telemetry.metrics import Metrics

_MAX_PATH = 1024


class Recorder(Journal):
    def __init__(self, log: AuditLog, metrics: Metrics, *, paths: bool, refusal_burst: int) -> None:
        super().__init__(log, metrics)
        self._paths = paths
        self._flood = LogLimiter(refusal_burst)

    def describe(self, connection: Connection, permit: Permit, method: str | None, path: str | None) -> Record:
        """The record of an allow."""
        record, passage = self._decision(connection, permit.decision, method, path), permit.passage
        if passage.addresses:
            record["address"] = passage.address or format_address(passage.addresses[0])
        if passage.upstream:
            record["upstream"] = passage.upstream
        if permit.approval:
            record["approval"] = permit.approval.id
        credential = permit.decision.matched and permit.decision.matched.credential
        if permit.secret and permit.call and credential and Stripper(credential).adds_secret(permit.call.headers):
            record["credential"] = credential.secret
        return record

    def allowed(self, decision: Decision, record: Record) -> bool:
        """Whether the record is written. If it is not, the traffic may not pass."""
        if written := self.write("decision", record):
            self._metrics.count(decision)
        return written

    async def allowed_with_others(self, decision: Decision, record: Record) -> bool:
        """The same, in one write with the rest of this turn of the loop."""
        batch = self.write_soon("decision", record)
        try:
            await asyncio.sleep(0)
        finally:
            if batch.written:
                self._metrics.count(decision)
        return batch.written

    def refused(
        self, connection: Connection, decision: Decision, method: str | None, path: str | None, **more: str
    ) -> None:
        """Or held for approval, which a sandbox can repeat as cheaply."""
        self._metrics.count(decision)
        record = self._decision(connection, decision, method, path) | more
        if not self._flood.absorbs("decision", record):
            self.write("decision", record)

    def without_unwanted_path(self, record: Record) -> Record:
        """A copy that has as much of its `path` as the operator wants written down."""
        fields = {key: value for key, value in record.items() if key != "path"}
        return fields | {"path": _recordable_path(record["path"])} if self._paths and "path" in record else fields

    def queried(self, who: Record, decision: Decision, kind: str | None) -> None:
        self._metrics.count_query(decision)
        record = {**decision.to_dict(), "type": kind, **who}
        if not self._flood.absorbs("dns", record):
            self.write("dns", record)

    def closed(self, connection: Connection, passage: Route, reason: Reason) -> None:
        self._metrics.meter(passage)
        self._metrics.closes[(reason,)] += 1
        decision = passage.latest.decision
        self.write_soon(
            "close",
            {
                "id": connection.id,
                "reason": reason,
                "rule": decision.rule,
                "host": decision.host,
                "port": decision.port,
                **who(connection.client, connection.token),
                "address": passage.address,
                "bytes_up": passage.bytes_up,
                "bytes_down": passage.bytes_down,
                "seconds": int((time.monotonic() - passage.opened_at) * 1000) / 1000,
            },
        )

    def policy_loaded(self, policy: Policy) -> None:
        self._digest = policy.digest
        self._metrics.show(policy)
        rules = {"allows": len(policy.allows), "denies": len(policy.denies)}
        self.write("policy", {"action": "loaded", "mode": policy.mode, **rules})

    def policy_rejected(self, why: str) -> None:
        self._metrics.reload_failures.inc()
        self.write("policy", {"action": "rejected", "detail": printable(why, 2000)})

    def tick(self) -> None:
        """Call once a second, and last of all."""
        self._log.follow_path()
        self.flush()
        self.recover()
        for summary in self._flood.tick():
            self.write(summary.pop("event"), summary)

    def _decision(self, connection: Connection, decision: Decision, method: str | None, path: str | None) -> Record:
        record: Record = {"id": connection.id, **decision.to_dict(), **connection.who}
        if connection.via:
            record["via"] = connection.via
        if decision.purpose:
            record["purpose"] = decision.purpose
        if method:
            record["method"] = method
        if path and self._paths:
            record["path"] = _recordable_path(path)
        return record


def _recordable_path(target: str) -> str:
    """The query, the fragment and path parameters are where tokens travel."""
    return printable(re.split(r"[?#;]", target, maxsplit=1)[0], _MAX_PATH)
