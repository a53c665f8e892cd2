"""The routes that the console polls. Their answers are bounded, so neither a flood nor a huge policy reaches it.

Each takes `team`, and each answers only about the agents that the caller may read about.
"""

import time
from collections import Counter

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from egressgate.proxy.admin import auth
from egressgate.proxy.admin.actions import checked, read_limit
from egressgate.proxy.admin.console.activity import BARS, LONGEST_SPAN, TICK, Activity, Tally
from egressgate.proxy.admin.console.rules import Order, RuleBook
from egressgate.proxy.admin.console.selection import EVERYONE, Selection
from egressgate.proxy.audit.chain import Record
from egressgate.proxy.common.units import format_time, parse_duration
from egressgate.proxy.common.workers import Workers
from egressgate.proxy.gate.gate import Gate
from egressgate.proxy.policy.decision import Decision, Reason, Verdict
from egressgate.proxy.policy.destination import join_authority
from egressgate.proxy.policy.suggestion import command_for, explanation, suggestion

_MAX_WORDS = 10


class ConsoleRoutes:
    def __init__(self, gate: Gate, activity: Activity) -> None:
        self._gate = gate
        self._activity = activity
        self._book: RuleBook | None = None
        self._thread = Workers("the console's queries", backlog=40)
        self.routes = [
            Route("/activity", self.activity),
            Route("/traffic", self.traffic),
            Route("/refused", self.refused),
            Route("/rules", self.rules),
        ]

    async def activity(self, request: Request) -> Response:
        selection = self._selection(request)
        verdicts = {checked("verdict", Verdict, text) for text in request.query_params.getlist("verdict") if text}
        teams = [] if selection == EVERYONE else self._teams_in(selection)
        records = self._activity.latest.find(
            verdicts or Verdict, _words(request), read_limit(request), selection, teams
        )
        return JSONResponse({"records": records})

    async def traffic(self, request: Request) -> Response:
        selection = self._selection(request)
        span = checked("span", parse_duration, request.query_params.get("span", "5m"))
        if span > LONGEST_SPAN or span % (BARS * TICK):
            raise HTTPException(400, "Bad `span`: write a multiple of 5m, up to 1h.")
        traffic, step, now = self._activity.traffic, int(span // BARS), time.time()
        is_cut_short = selection != EVERYONE and traffic.by_agent_from > now - span
        return JSONResponse(
            {
                "step": step,
                "bars": await self._thread.run(traffic.bars, step, now, selection),
                "counted_from": format_time(traffic.by_agent_from) if is_cut_short else None,
                "open_connections": self._open_connections(selection),
                "covers": {"instance": self._activity.instance, "others": self._gate.store.shared},
            }
        )

    async def refused(self, request: Request) -> Response:
        selection = self._selection(request)
        refusals = self._activity.refusals if selection.readable is None else self._activity.refusals_by_agent
        return JSONResponse({"refused": list(map(self._describe, refusals.top(read_limit(request), selection)))})

    async def rules(self, request: Request) -> Response:
        """Return a page of rules. The search runs in a thread, so that a large policy does not hold up traffic."""
        selection = self._selection(request)
        order = checked("order", Order, request.query_params.get("order", Order.MOST_USED))
        if (book := self._book) is None or book.policy is not self._gate.policy:
            book = self._book = await self._thread.run(RuleBook, self._gate.policy)
        self._gate.meter()
        registry, words, limit = self._gate.metrics.registry, _words(request), read_limit(request)
        return JSONResponse(await self._thread.run(book.page, selection, registry, words, order, limit, time.time()))

    def _selection(self, request: Request) -> Selection:
        readable = Selection(auth.reach(request, auth.READ).patterns)
        if not (name := request.query_params.get("team")):
            return readable
        if name not in self._teams_in(readable):
            raise HTTPException(400, "Bad `team`: the policy has no team of that name which this token may see.")
        return Selection(readable.readable, self._gate.policy.teams[name].agents)

    def _teams_in(self, selection: Selection) -> list[str]:
        return [name for name, team in self._gate.policy.teams.items() if selection.has_some((team.agents,))]

    def _open_connections(self, selection: Selection) -> int:
        if selection == EVERYONE:
            return len(self._gate.connections)
        by_agent = Counter(connection.agent for connection in self._gate.connections)
        return sum(count for agent, count in by_agent.items() if selection.has(agent))

    def _describe(self, tally: Tally) -> Record:
        record = tally.record
        changed, team = self._changed(record), self._gate.policy.teams.get(record.get("team", ""))
        return {
            **{field: record.get(field) for field in ("host", "port", "verdict", "reason", "cause", "rule", "agent")},
            "operation": record.get("operation"),
            "team": record.get("team"),
            "file": team and team.file,
            "count": tally.count,
            "last": tally.last,
            "detail": explanation(record),
            "now": changed and changed.to_dict(),
            "suggestion": None if changed else suggestion(record),
            "command": None if changed else command_for(record),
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
