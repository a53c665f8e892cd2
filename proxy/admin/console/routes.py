"""The console's files, which hold no data and need no token, and the routes that it polls.

Each route takes `team`, answers only about the agents that the caller may read about, and has a bounded answer.
"""

import time
from collections import Counter
from importlib.resources import files
from pathlib import PurePath

from msgspec.structs import replace
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from egressgate.proxy.access import scopes
from egressgate.proxy.admin import auth
from egressgate.proxy.admin.actions import checked, read_limit
from egressgate.proxy.admin.console.rules import RULE_USE, UNLIMITED, Order, RuleBook, Viewpoint
from egressgate.proxy.admin.records import RecordRoutes
from egressgate.proxy.audit.chain import Record, from_milliseconds
from egressgate.proxy.audit.filter import RecordFilter, parse_moment
from egressgate.proxy.audit.index.queries import Latest, Ranking, Summarise
from egressgate.proxy.audit.index.tables import OUTCOMES
from egressgate.proxy.common.units import parse_duration
from egressgate.proxy.common.workers import Workers
from egressgate.proxy.gate.gate import Gate
from egressgate.proxy.policy.decision import Decision, Reason, Verdict
from egressgate.proxy.policy.destination import join_authority
from egressgate.proxy.policy.suggestion import command_for, explanation, suggestion

_MAX_WORDS = 10
_RECENT = "24h"
_BARS, _SHORTEST_SPAN, _LONGEST_SPAN = 60, 300, 3600
_REFUSED = Ranking(
    ("host", "port", "verdict", "reason", "operation", "team"), ("count",), needs="host", with_record=True
)

_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_CONTENT_POLICY = (
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "img-src 'self'",
    "connect-src 'self'",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    # With these the browser itself refuses to parse a string as HTML.
    "require-trusted-types-for 'script'",
    "trusted-types 'none'",
)
_HEADERS = {
    "Content-Security-Policy": "; ".join(_CONTENT_POLICY),
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


class ConsoleRoutes:
    def __init__(self, gate: Gate, records: RecordRoutes) -> None:
        self._gate, self._records = gate, records
        self._book: RuleBook | None = None
        self._thread = Workers("the console's queries", backlog=40)
        self.routes = [
            Route("/activity", self.activity),
            Route("/traffic", self.traffic),
            Route("/refused", self.refused),
            Route("/rules", self.rules),
        ]

    async def activity(self, request: Request) -> Response:
        wanted = self._filter(request)
        verdicts = {checked("verdict", Verdict, text) for text in request.query_params.getlist("verdict") if text}
        answer = await self._records.ask(
            Latest(wanted, read_limit(request), tuple(verdicts or Verdict), _words(request))
        )
        return Response(f'{{"records":[{answer.body}]}}', media_type="application/json")

    async def traffic(self, request: Request) -> Response:
        wanted = self._filter(request)
        span = checked("span", parse_duration, request.query_params.get("span", "5m"))
        if span > _LONGEST_SPAN or span % _SHORTEST_SPAN:
            raise HTTPException(400, "Bad `span`: write a multiple of 5m, up to 1h.")
        step = int(span * 1000) // _BARS
        end = (time.time_ns() // 10**6 // step + 1) * step
        wanted = replace(wanted, since=from_milliseconds(end - _BARS * step), until=from_milliseconds(end))
        summary = await self._records.summarise(Summarise(wanted, 0, timeline=OUTCOMES, step=step))
        return JSONResponse(
            {
                "step": step // 1000,
                "bars": list(map(_by_verdict, summary["timeline"]["bars"])),
                "open_connections": self._open_connections(self._viewpoint(request)),
                "covers": summary["covers"],
            }
        )

    async def refused(self, request: Request) -> Response:
        summary = await self._records.summarise(
            Summarise(self._filter(request), read_limit(request), {"rows": _REFUSED})
        )
        return JSONResponse({"refused": list(map(self._describe, summary["rows"]))})

    async def rules(self, request: Request) -> Response:
        """Return a page of rules. The search runs in a thread, so that a large policy does not hold up traffic."""
        viewpoint, words, limit = self._viewpoint(request), _words(request), read_limit(request)
        order = checked("order", Order, request.query_params.get("order", Order.MOST_USED))
        if (book := self._book) is None or book.policy is not self._gate.policy:
            book = self._book = await self._thread.run(RuleBook, self._gate.policy)
        use = await self._records.summarise(
            Summarise(RecordFilter(reach=viewpoint.readable), 2**31, {"rows": RULE_USE})
        )
        return JSONResponse(await self._thread.run(book.page, viewpoint, use["rows"], words, order, limit, time.time()))

    def _filter(self, request: Request) -> RecordFilter:
        readable, team = self._viewpoint(request).readable, request.query_params.get("team") or None
        return RecordFilter(since=parse_moment(_RECENT), team=team, reach=readable)

    def _viewpoint(self, request: Request) -> Viewpoint:
        readable = Viewpoint(auth.reach(request, scopes.READ).patterns)
        if not (name := request.query_params.get("team")):
            return readable
        team = self._gate.policy.teams.get(name)
        if not (team and readable.has_some((team.agents,))):
            raise HTTPException(400, "Bad `team`: the policy has no team of that name which this token may see.")
        return Viewpoint(readable.readable, team.agents)

    def _open_connections(self, viewpoint: Viewpoint) -> int:
        if viewpoint == UNLIMITED:
            return len(self._gate.connections)
        by_agent = Counter(connection.agent for connection in self._gate.connections)
        return sum(count for agent, count in by_agent.items() if viewpoint.has(agent))

    def _describe(self, row: Record) -> Record:
        record = row["record"]
        changed, team = self._changed(record), self._gate.policy.teams.get(record.get("team", ""))
        return {
            **{field: record.get(field) for field in ("host", "port", "verdict", "reason", "cause", "rule", "agent")},
            "operation": record.get("operation"),
            "team": record.get("team"),
            "file": team and team.file,
            "count": row["count"],
            "last": record["time"],
            "detail": explanation(record),
            "now": changed and changed.to_dict(),
            "suggestion": None if changed else suggestion(record),
            "command": None if changed else command_for(record),
        }

    def _changed(self, record: Record) -> Decision | None:
        """Return today's decision on a destination that was refused by default, if the policy now has a rule for it."""
        reason = record.get("cause", record["reason"])
        lacked_a_rule = reason == Reason.DEFAULT_DENY or "unlisted" in record
        if not lacked_a_rule or record.get("policy") == self._gate.policy.digest:
            return None
        decision = self._gate.policy.explain(
            join_authority(record["host"], record["port"] or 443),
            time.time(),
            record.get("unlisted", []),
            self._gate.services.local_addresses.context,
            agent=record.get("agent"),
        )
        return None if decision.reason == reason else decision


def _by_verdict(bar: Record) -> Record:
    counts = {"allow": bar["passed"] - bar["reported"], "deny": bar["refused"], "would_deny": bar["reported"]}
    return {"time": bar["time"], **counts, "ask": bar["waiting"]}


def _words(request: Request) -> tuple[str, ...]:
    return tuple(request.query_params.get("q", "").lower().split()[:_MAX_WORDS])


def page_routes() -> list[Route]:
    return [
        _route("/" if file.name == "index.html" else f"/console/{file.name}", file.read_bytes(), media_type)
        for file in (files(__package__) / "static").iterdir()
        if (media_type := _TYPES.get(PurePath(file.name).suffix))
    ]


def _route(path: str, content: bytes, media_type: str) -> Route:
    async def serve(request: Request) -> Response:
        return Response(content, headers=_HEADERS, media_type=media_type)

    return Route(path, serve)
