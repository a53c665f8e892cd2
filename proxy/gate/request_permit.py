"""Permission for one request, and what the gate decides about it as its content passes."""

from collections.abc import Collection, Sequence
from functools import partial
from itertools import filterfalse

from msgspec.structs import replace

from egressgate.proxy.access.secrets.cache import KnownSecrets
from egressgate.proxy.audit.chain import Record
from egressgate.proxy.common.text import printable
from egressgate.proxy.gate import denials
from egressgate.proxy.gate.admission import Admission, Services
from egressgate.proxy.gate.connection import Connection
from egressgate.proxy.gate.denials import Denial
from egressgate.proxy.gate.ledger import Account
from egressgate.proxy.gate.permit import Attempt, Permit, ResolvedTarget, State
from egressgate.proxy.policy.decision import Decision, Reason, Refused, Verdict
from egressgate.proxy.policy.destination import Url
from egressgate.proxy.policy.operations import Operation
from egressgate.proxy.policy.request_rules import HttpRequest
from egressgate.proxy.policy.terms import SecretKind

_NOT_REDACTED = " where it cannot be overwritten, as in the URL, a header, an attachment or a model's signed reasoning"


class RequestPermit(Permit, kw_only=True, eq=False):
    services: Services
    connection: Connection
    number: int
    """Which of its connection's requests this is, counted from 1."""
    status: int | None = None
    """That of the final response, once its head has gone to the client."""
    _notes: Record | None = None
    _account: Account | None = None

    @property
    def http(self) -> HttpRequest:
        assert self.attempt.http
        return self.attempt.http

    @property
    def account(self) -> Account:
        """Where all that the request makes the proxy hold or do is counted."""
        if self._account is None:
            self._account = Account(self.services.ledger.share_of((self.connection.client, self.connection.agent)))
        return self._account

    @property
    def known_secrets(self) -> KnownSecrets:
        return self.services.known_secrets

    @property
    def only_reports(self) -> bool:
        """Whether content that its rule refuses passes all the same, and is only recorded."""
        judge = self.services.judge
        return judge.policy.reports(self.decision, judge.subject(self.connection.token))

    # Its content.

    async def authorize_operations(self, operations: Sequence[Operation] = (), tokens: int = 0) -> None:
        """Take the decision that has waited for the content, and reserve a model's tokens. Raise `Refused`."""
        assert self.state is State.AWAITING_CONTENT
        self.attempt = replace(self.attempt, http=self.http.with_operations(operations))
        await Admission(self.services, self.connection, self).resume(tokens)
        self.recorder.metrics.count_operations(self.decision, operations)

    def would_allow(self, operation: Operation) -> bool:
        """Return whether a like request could ask for this, if need be with an approval. Nothing is recorded."""
        request = self.http.with_operations((operation,))
        decision = self.services.judge.decide(self.connection, self.route, request, None, vet=False)
        return decision.verdict is not Verdict.DENY

    def decide_on(self, url: Url, sent_by: str | None = None) -> Decision:
        """Return what the same client would be told of a GET of this URL, from its head. Nothing is recorded."""
        route, request = (
            ResolvedTarget(url.destination, self.route.context),
            HttpRequest("GET", url.path, sent_by=sent_by),
        )
        return self.services.judge.decide(self.connection, route, request, None, vet=False)

    def reconsider(self, changed: Attempt) -> None:
        """Raise `Refused` unless a request that was changed after its admission is still allowed by the same rule."""
        decision = self.services.judge.decide(self.connection, self.route, changed.http, self.approval, vet=True)
        is_same_place = changed.destination == self.destination and not any(
            denials.check_authority(decision, self.destination, authority) for authority in changed.authorities
        )
        was, now, is_awaiting = self.http, changed.http, self.state is State.AWAITING_CONTENT
        assert now
        needs_same_request = self.approval or is_awaiting or now.asks_for_echo
        is_same_request = (was.method, was.target, was.overrides) == (now.method, now.target, now.overrides)
        may_pass = decision.verdict is not Verdict.DENY if is_awaiting else decision.passes
        holds = may_pass and decision.matched == self.decision.matched
        if not (is_same_place and holds and (is_same_request or not needs_same_request)):
            raise self.refuse(denials.WIDENED)

    async def remember_ids(self, ids: Collection[str]) -> None:
        """Note that the origin has given these ids to this agent."""
        store = self.services.judge.store
        store.given_ids.add(self.connection.agent, str(self.destination), ids)
        await store.catch_up()  # The client's next request may go to another replica.

    async def foreign_ids(self, ids: Collection[str]) -> set[str]:
        """Return those that the origin has not given to this agent."""
        store = self.services.judge.store
        was_given = partial(store.given_ids.use, self.connection.agent, str(self.destination))
        if unknown := set(filterfalse(was_given, ids)):
            await store.catch_up()
        return set(filterfalse(was_given, unknown))

    def settle_tokens(self, used: int, *, is_estimate: bool = False) -> None:
        """Record the tokens that were used, in place of any that were reserved."""
        if self.tokens:
            reservation, self.tokens = self.tokens, None
            reservation.settle(used)
        self.note("tokens", used)
        if is_estimate:
            self.note("tokens_estimated", True)
        self.recorder.metrics.model_tokens[(self.decision.rule or "",)] += used

    # Secrets.

    def secret_rejected(self, name: str) -> None:
        """Hear that the origin has answered 401, so that a minted token is not used again."""
        self.services.secrets.rejected(name, self.secrets[name])

    def report_secret(self, kind: SecretKind) -> None:
        """Record that a scan found a secret. Raise `Refused`, unless that is only to be reported."""
        rule, is_ours = self.decision.matched, kind is SecretKind.PROXY_SECRET
        fix = "Take it out." if is_ours else f"Take it out, or add {kind} to the rule's `scan_except`."
        where = _NOT_REDACTED if rule and rule.scan and rule.scan.redacts else ""
        detail = f"Rule {self.decision.rule} scans for secrets, and this request holds a {kind}{where}. {fix}"
        decision = replace(self.decision.overruled(Reason.SECRET_DETECTED, detail), secret_kind=kind)
        self.recorder.metrics.count_secret(kind, decision)
        if is_ours or not self.only_reports:
            raise self.refuse(decision)
        self.report(replace(decision, verdict=Verdict.WOULD_DENY))

    def report_redaction(self, kinds: Collection[SecretKind]) -> None:
        self.note("redacted", ", ".join(sorted(kinds)))
        for kind in kinds:
            self.recorder.metrics.secrets_redacted[kind, self.decision.rule or ""] += 1

    # Its records.

    def note(self, field: str, value: object) -> None:
        """Add a field to the closing record."""
        self._notes = (self._notes or {}) | {field: value}

    def describe(self) -> Record:
        record: Record = {"request_number": self.number}
        if self.via:
            record["via"] = self.via
        http = self.http
        if http.operations and (repository := http.operations[0].repository):
            record["repository"] = self.recorder.conceal(printable(repository))
        return self.recorder.add_request(record, http.method, http.target)

    def refuse(self, why: Denial | Decision) -> Refused:
        self.connection.note_refusal()
        return super().refuse(why)

    def report(self, decision: Decision, **more: object) -> None:
        super().report(decision, **more)
        if decision.verdict is not Verdict.ASK:
            self.recorder.tallies.note_refusal(self.client, decision, self.http)

    def _subject(self) -> Record:
        record = super()._subject()
        record["request_number"] = self.number
        return record

    def close(self, reason: Reason) -> None:
        """Closing it again does nothing."""
        requests, tunnel = self.connection.requests, self.connection.tunnel
        if self not in requests:
            return
        requests.remove(self)
        if self._account:
            self._account.close()
        if self.state is State.AWAITING_CONTENT:
            self.refuse(Denial(Reason.RESET if reason is Reason.DONE else reason, denials.WITHDRAWN.detail))
        if self.state is State.ALLOWED:
            record = self._subject()
            record["reason"] = self.failure or reason
            self.recorder.add_request(record, self.http.method, self.http.target)["status"] = self.status
            if self.decision.operation:
                record["operation"] = self.recorder.conceal(self.decision.operation)
            self._add_totals(record)
            self.recorder.write_soon("request", record | self._notes if self._notes else record)
            if tunnel:
                tunnel.include(self)
