"""What goes on record, and in what words. Every decision is counted in the metrics here too."""

import asyncio
import logging
import re
from collections.abc import Callable, Iterable

from egressgate.proxy.access.approvals import Pending
from egressgate.proxy.audit.chain import Record
from egressgate.proxy.audit.journal import Journal, LogLimiter
from egressgate.proxy.audit.log import AuditLog
from egressgate.proxy.audit.shares import Shares
from egressgate.proxy.audit.tallies import Tallies
from egressgate.proxy.common.text import plural, printable
from egressgate.proxy.policy.decision import Decision, Reason, sentence
from egressgate.proxy.policy.policy import Policy
from egressgate.proxy.policy.suggestion import MOST_ADDRESSES, rule_change
from egressgate.proxy.policy.taints import Taint
from egressgate.proxy.policy.teams import Team
from egressgate.proxy.telemetry.metrics import Metrics

logger = logging.getLogger(__name__)

_MAX_PATH = 1024
_WORTH_PROGRESS = 2**20
_END_OF_PATH = re.compile(r"[?#;]")


class Recorder(Journal):
    def __init__(self, log: AuditLog, metrics: Metrics, *, paths: bool, refusal_burst: int) -> None:
        super().__init__(log, metrics)
        self._paths = paths
        self.shares = shares = Shares(log.capacity)
        shares.recall(log.path)
        self.tallies = Tallies()
        log.listeners += [shares.note, self.tallies.note]
        metrics.slowed_clients.set_function(lambda: len(shares.exceeded))
        self._limiter = LogLimiter(refusal_burst, lambda client: client in shares.exceeded)
        self.refusal_listeners: list[Callable[[Record], None]] = []
        """Each hears of every refusal, ask and DNS query, including those that a flood turns into counts."""
        self.conceal: Callable[[str], str] = str
        """While any rule scans for secrets, this keeps them out of the names and paths that a sandbox chose."""

    async def allowed(self, client: Record, decision: Decision, more: Record) -> bool:
        """Record an allow, in one write with the rest of this turn of the loop. If that fails, nothing may pass."""
        batch = self.write_next("decision", self._describe(client, decision, more))
        try:
            await asyncio.sleep(0)
        finally:
            if batch.written:
                self.metrics.count(decision, self.team_of(client))
        return batch.written

    def refused(self, client: Record, decision: Decision, more: Record | None = None) -> None:
        """Record a refusal or a wait for approval. A sandbox can repeat either cheaply, so a flood becomes counts."""
        self.metrics.count(decision, self.team_of(client))
        record = self._describe(client, decision, more or {})
        self._write_or_count("decision", decision, record)

    def queried(self, client: Record, decision: Decision, kind: str | None) -> None:
        self.metrics.count_query(decision)
        record = {**decision.to_dict(), "type": kind, **client}
        self._write_or_count("dns", decision, record)

    def tainted(self, agent: str, taint: Taint) -> None:
        self.metrics.taints[(taint.name,)] += 1
        self.write("taint", self.describe_taint(agent, taint, "tainted"))

    def describe_taint(self, agent: str, taint: Taint, action: str) -> Record:
        about = {"taint_team": taint.team, "read": taint.read, "rule": taint.rule}
        about |= {"inherited_from": taint.inherited_from, "detail": sentence(taint.cause)}
        return {"action": action, "agent": agent, "taint": taint.name} | {k: v for k, v in about.items() if v}

    def wants_progress(self, client: Record, moved: int) -> bool:
        """Return whether to report these bytes now. Past its share, a client's trickles wait for a later record."""
        return moved >= _WORTH_PROGRESS or (client["client"], client["agent"]) not in self.shares.exceeded

    def add_request(self, record: Record, method: str | None, target: str | None) -> Record:
        """Add the method to a record, and as much of the target as the operator wants written down."""
        if method:
            record["method"] = method
        if target and self._paths:  # The query, the fragment and path parameters are where tokens travel.
            record["path"] = printable(self.conceal(_END_OF_PATH.split(target, maxsplit=1)[0]), _MAX_PATH)
        return record

    def for_the_record(self, record: Record) -> Record:
        """Return what an approver is shown, without what only an approver may see."""
        copy = {key: value for key, value in record.items() if key not in ("path", "arguments")}
        if "operation" in copy:
            copy["operation"] = self.conceal(copy["operation"])
        return self.add_request(self._with_team(copy), None, record.get("path"))

    def describe_approval(self, entry: Pending, action: str) -> Record:
        return {"action": action, "approval": entry.id, **self.for_the_record(entry.about)}

    def policy_loaded(self, policy: Policy) -> None:
        earlier = self._policy.teams if self._policy else {}
        self._policy = policy
        self.metrics.show(policy)
        rules = {"allows": len(policy.allows), "denies": len(policy.denies)}
        self.write("policy", {"action": "loaded", "mode": policy.mode, "identity": policy.identity, **rules})
        for name, team in policy.teams.items():
            if team.problem != (earlier[name].problem if name in earlier else None):
                self._team_changed(team)

    def policy_rejected(self, why: str) -> None:
        self.metrics.reload_failures.inc()
        self.write("policy", {"action": "rejected", "detail": printable(why, 2000)})

    def tick(self) -> None:
        """Call once a second."""
        self._log.follow_path()
        self.flush()
        self.recover()
        self.shares.review()
        self._write_counts(self._limiter.tick())

    def write_counts_of(self, address: str) -> None:
        """Write what a flood from this address has been turned into so far, for a reader that wants all of it."""
        self._write_counts(self._limiter.take_counts(lambda client: client[0] == address))

    def close(self) -> None:
        self._write_counts(self._limiter.take_counts(lambda client: True))
        super().close()

    def _write_counts(self, counts: Iterable[Record]) -> None:
        for summary in counts:
            self._add(summary.pop("event"), summary)
        self.flush()

    def _team_changed(self, team: Team) -> None:
        if team.problem:
            rules = f"{plural(len(team.allows), 'allow rule')} and {plural(len(team.denies), 'deny rule')}"
            what = "A RULE" if team.unbound_secrets else "THE FILE"
            logger.error("%s OF TEAM %s IS NOT LOADED. The team keeps %s.\n%s", what, team.name, rules, team.problem)
            self.write("team", {"action": "rejected", "team": team.name, "detail": printable(team.problem, 2000)})
        else:
            logger.info("The file of team %s is in force again.", team.name)
            self.write("team", {"action": "loaded", "team": team.name})

    def _write_or_count(self, event: str, decision: Decision, record: Record) -> None:
        # A client whose WebSocket is declined goes on over plain HTTP, so its user has nothing to do either.
        if (decision.matched and decision.matched.quiet) or decision.reason is Reason.WEBSOCKET_DECLINED:
            record["quiet"] = True
        for listener in self.refusal_listeners:
            listener(self._with_team(record))
        if not self._limiter.absorbs(event, record):
            self.write(event, record)

    def _describe(self, client: Record, decision: Decision, more: Record) -> Record:
        record = {**decision.to_dict(), **client, **more}
        if decision.operation and (shown := self.conceal(decision.operation)) != decision.operation:
            record["operation"], record["detail"] = shown, decision.explanation.replace(decision.operation, shown)
        if purpose := decision.purpose:
            record["purpose"] = purpose
        if decision.unlisted:
            record["unlisted"] = decision.unlisted[:MOST_ADDRESSES]
            if advice := rule_change(decision.matched, decision.unlisted):
                record["advice"] = advice
        return record
