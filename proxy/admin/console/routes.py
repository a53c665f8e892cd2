"""The routes that the console polls. Their answers are bounded, so neither a flood nor a huge policy reaches it."""

import time

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from egressgate.proxy.admin import auth
from egressgate.proxy.admin.actions import checked, read_limit
from egressgate.proxy.admin.console.activity import BARS, LONGEST_SPAN, TICK, Activity, Tally
from egressgate.proxy.admin.console.rules import Order, RuleBook
from egressgate.proxy.audit.chain import Record
from egressgate.proxy.common.units import parse_duration
from egressgate.proxy.common.workers import Workers
from egressgate.proxy.gate.gate import Gate
from egressgate.proxy.policy.decision import Decision, Reason, Verdict
from egressgate.proxy.policy.destination import join_authority
from egressgate.proxy.policy.suggestion import explanation, suggestion

_MAX_WORDS = 10


class ConsoleRoutes:
    def __init__(self, gate: Gate, activity: Activity) -> None:
        self._gate = gate
        self._activity = activity
        self._book: RuleBook | None = None
        self._thread = Workers("the search of the rules", backlog=20)
        self.routes = [
            Route("/activity", self.activity),
            Route("/traffic", self.traffic),
            Route("/refused", self.refused),
            Route("/rules", self.rules),
        ]

    async def activity(self, request: Request) -> Response:
        auth.require(request, auth.READ)
        verdicts = {checked("verdict", Verdict, text) for text in request.query_params.getlist("verdict") if text}
        records = self._activity.latest.find(verdicts or Verdict, _words(request), read_limit(request))
        return JSONResponse({"records": records})

    async def traffic(self, request: Request) -> Response:
        auth.require(request, auth.READ)
        span = checked("span", parse_duration, request.query_params.get("span", "5m"))
        if span > LONGEST_SPAN or span % (BARS * TICK):
            raise HTTPException(400, "Bad `span`: write a multiple of 5m, up to 1h.")
        step = int(span // BARS)
        bars = self._activity.traffic.bars(step, time.time())
        return JSONResponse({"step": step, "bars": bars, "open_connections": len(self._gate.connections)})

    async def refused(self, request: Request) -> Response:
        auth.require(request, auth.READ)
        return JSONResponse({"refused": list(map(self._describe, self._activity.refusals.top(read_limit(request))))})

    async def rules(self, request: Request) -> Response:
        """Return a page of rules. The search runs in a thread, so that a large policy does not hold up traffic."""
        auth.require(request, auth.READ)
        order = checked("order", Order, request.query_params.get("order", Order.MOST_USED))
        if (book := self._book) is None or book.policy is not self._gate.policy:
            book = self._book = await self._thread.run(RuleBook, self._gate.policy)
        self._gate.meter()
        registry, words, limit = self._gate.metrics.registry, _words(request), read_limit(request)
        return JSONResponse(await self._thread.run(book.page, registry, words, order, limit, time.time()))

    def _describe(self, tally: Tally) -> Record:
        record = tally.record
        changed = self._changed(record)
        return {
            **{field: record.get(field) for field in ("host", "port", "verdict", "reason", "cause", "rule", "agent")},
            "operation": record.get("operation"),
            "count": tally.count,
            "last": tally.last,
            "detail": explanation(record),
            "now": changed and changed.to_dict(),
            "suggestion": None if changed else suggestion(record),
        }

    def _changed(self, record: Record) -> Decision | None:
        """Return today's decision on a destination that was refused by default, if the policy now has a rule for it."""
        reason = record.get("cause", record["reason"])
        lacked_a_rule = reason == Reason.DEFAULT_DENY or "unlisted" in record
        if not lacked_a_rule or record["policy"] == self._gate.policy.digest:
            return None
        decision = self._gate.policy.explain(
            join_authority(record["host"], record["port"] or 443),
            time.time(),
            record.get("unlisted", []),
            self._gate.services.local_addresses.context,
            agent=record.get("agent"),
        )
        return None if decision.reason == reason else decision


def _words(request: Request) -> list[str]:
    return request.query_params.get("q", "").lower().split()[:_MAX_WORDS]
