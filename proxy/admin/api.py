"""/api/v1/, and those of its routes that only read. Any admin token may see the policy's and the firewall's state."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Protocol

import msgspec
from starlette.applications import Starlette
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Match, Route
from starlette.types import Receive, Scope, Send

from egressgate.proxy.access import scopes
from egressgate.proxy.access.store.store import Admin
from egressgate.proxy.admin import auth
from egressgate.proxy.admin.actions import Actions, UrgentRoute, checked, read_body
from egressgate.proxy.admin.auth import is_cross_site
from egressgate.proxy.admin.controls import ApprovalRoutes, HaltRoutes, TaintRoutes
from egressgate.proxy.admin.people import People
from egressgate.proxy.admin.tokens import TokenRoutes
from egressgate.proxy.audit.chain import Record, parse_record
from egressgate.proxy.common.governing import Governing
from egressgate.proxy.common.messages import MAX_AGE, DriftEvent, DriftKind, GuardReport, ReceivedReport, Sightings
from egressgate.proxy.common.text import printable
from egressgate.proxy.common.units import format_time
from egressgate.proxy.common.version import __version__
from egressgate.proxy.common.workers import Busy, Workers
from egressgate.proxy.gate.gate import Gate
from egressgate.proxy.gate.recorder import Recorder
from egressgate.proxy.net.endpoints import Endpoint
from egressgate.proxy.policy.destination import Malformed
from egressgate.proxy.policy.needs import ClientNeeds
from egressgate.proxy.policy.operations import parse_operation
from egressgate.proxy.policy.taints import parse_taint_name
from egressgate.proxy.policy.teams import Team
from egressgate.proxy.telemetry.drops import Dropped
from egressgate.proxy.telemetry.metrics import Metrics

_BACKLOG = 1000

_MOST_BRIDGES = 256
"""A bridge's name is a label of the metrics. Beyond this many, the one that has been silent longest is forgotten."""

_HEARTBEAT = 15
_PROBLEM_WITHHELD = "The file on disk is not in force. An admin whose scope is not limited can see why."
_ABILITIES = {
    "read": [scopes.READ],
    "approve": [scopes.APPROVE],
    "halt": [scopes.HALT],
    "revoke": [scopes.ISSUE, scopes.HALT],
    "clear": [scopes.CLEAR],
}


class Feed:
    def __init__(self, on_drop: Callable[[], None]) -> None:
        self._on_drop = on_drop
        self._subscribers: dict[asyncio.Queue[bytes], str] = {}

    def offer(self, record: Record, line: bytes) -> None:
        if self._subscribers and record["event"] == "decision":
            self._publish(line)

    @contextmanager
    def subscribe(self, reader: str) -> Iterator[asyncio.Queue[bytes]]:
        """Yield a queue of new lines, ended by an empty one. A reader that falls behind loses the oldest."""
        lines: asyncio.Queue[bytes] = asyncio.Queue(_BACKLOG)
        self._subscribers[lines] = reader
        try:
            yield lines
        finally:
            self._subscribers.pop(lines, None)

    def cut_off(self, reader: str) -> None:
        """End this reader's queues at once, without the lines that it has not taken yet."""
        for lines in [lines for lines, owner in self._subscribers.items() if owner == reader]:
            del self._subscribers[lines]
            while not lines.empty():
                lines.get_nowait()
            lines.put_nowait(b"")

    def close(self) -> None:
        self._publish(b"")

    def _publish(self, line: bytes) -> None:
        for lines in self._subscribers:
            if lines.full():
                lines.get_nowait()
                self._on_drop()
            lines.put_nowait(line)


class FirewallReports:
    def __init__(self, recorder: Recorder, metrics: Metrics) -> None:
        self._recorder = recorder
        self._metrics = metrics
        self._latest: dict[str, tuple[float, GuardReport]] = {}

    def receive(self, report: GuardReport) -> None:
        bridge = report.bridge
        if bridge not in self._latest and len(self._latest) >= _MOST_BRIDGES:
            self._forget(min(self._latest, key=lambda name: self._latest[name][0]))
        self._latest[bridge] = (time.monotonic(), report)
        self._metrics.firewall_ok.labels(bridge).set_function(lambda: self._is_ok(bridge))
        self._metrics.firewall_dropped.labels(bridge).inc(report.dropped)
        self._metrics.firewall_repairs.labels(bridge).inc(sum(sighting.repaired for sighting in report.sightings))
        for sighting in report.sightings:
            self._record(bridge, sighting)

    def take_note(self, seen: Sightings) -> None:
        """This can only raise an alarm, and only for a bridge that has a guard, so that it makes no new labels."""
        for drift in seen.drift if seen.bridge in self._latest else ():
            self._record(seen.bridge, DriftEvent(drift, repaired=False, time=format_time(time.time())))

    def latest(self) -> list[ReceivedReport]:
        return [ReceivedReport(report, time.monotonic() - heard) for heard, report in self._latest.values()]

    def _record(self, bridge: str, sighting: DriftEvent) -> None:
        self._metrics.firewall_drift.labels(bridge, sighting.drift.kind).inc()
        fields = {"bridge": bridge, "kind": sighting.drift.kind, "detail": printable(sighting.drift.detail, 2000)}
        action = "repaired" if sighting.repaired else "drifted"
        self._recorder.write("firewall", {"action": action, **fields, "seen": printable(sighting.time)})

    def _forget(self, bridge: str) -> None:
        metrics = self._metrics
        for metric in (metrics.firewall_ok, metrics.firewall_dropped, metrics.firewall_repairs):
            metric.remove(bridge)
        for kind in DriftKind:
            metrics.firewall_drift.remove(bridge, kind)
        del self._latest[bridge]

    def _is_ok(self, bridge: str) -> bool:
        heard, report = self._latest[bridge]
        return not report.drift and time.monotonic() - heard < MAX_AGE


class FilesInForce(Protocol):
    def problems(self) -> dict[str, str | None]:
        """Say why the policy's files and the secrets file are not in force, while they are not."""

    def describe(self) -> Governing: ...


class Api:
    """An ASGI application. The token is checked before routing; each route checks its scope."""

    def __init__(
        self,
        built_in: Mapping[str, Admin],
        gate: Gate,
        files: FilesInForce,
        feed: Feed,
        needs: Callable[[str | None], ClientNeeds],
        doors: Callable[[], list[Endpoint]],
        people: People,
        more_routes: Sequence[Route],
    ) -> None:
        """`built_in` holds the admin tokens that are in files, by their keys."""
        self._built_in = built_in
        self._people = people
        self._gate = gate
        self._files = files
        self._feed = feed
        self._needs = needs
        self._doors = doors
        self._firewall = FirewallReports(gate.recorder, gate.metrics)
        self._file_readers = Workers("the look at the governing files", backlog=200)
        gate.store.admins.listeners.append(lambda key, old, new: feed.cut_off(key))
        actions = Actions(gate.store, gate.recorder)
        routes = [
            Route("/whoami", self.whoami),
            Route("/explain", self.explain),
            Route("/policy", self.policy),
            Route("/sandbox", self.sandbox),
            Route("/governing", self.governing),
            Route("/secrets/{name}", self.secret),
            Route("/decisions/live", self.live_decisions),
            UrgentRoute("/firewall", self.firewall, methods=["GET", "POST"]),
            Route("/firewall/sightings", self.sightings, methods=["POST"]),
            *TokenRoutes(gate, actions).routes,
            *ApprovalRoutes(gate, actions).routes,
            *HaltRoutes(gate, actions).routes,
            *TaintRoutes(gate, actions).routes,
            *more_routes,
        ]
        self._urgent = [route for route in routes if isinstance(route, UrgentRoute)]
        self._app = Starlette(routes=routes, exception_handlers={HTTPException: _as_json, Busy: self._when_busy})

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        key = auth.key_in(authorization := Headers(scope=scope).get("Authorization", ""))
        scope = {**scope, "admin": lambda: self._built_in.get(key) or self._gate.store.admins.get(key)}
        scope["teams"] = lambda: self._gate.policy.teams
        request = Request(scope)
        try:
            if key and authorization.count(".") == 2 and not scope["admin"]():  # This is how a JSON Web Token looks.
                scope["admin"] = await self._people.find(authorization.split()[-1])
            await self._let_in(request)
        except HTTPException as error:
            return await (await _as_json(request, error))(scope, receive, send)
        return await self._app(scope, receive, send)

    async def _let_in(self, request: Request) -> None:
        scope, store = request.scope, self._gate.store
        if is_cross_site(request.headers):
            raise HTTPException(403, "The API takes no requests from other sites.")
        is_urgent = scope["admin"]() and any(route.matches(scope)[0] is Match.FULL for route in self._urgent)
        if not is_urgent and not (store.failing and request.method == "GET"):
            await store.catch_up()  # So that it makes no difference which replica is asked.
        if auth.only_reports(admin := auth.caller(request)) and scope["path"] != scope["root_path"] + "/firewall":
            raise HTTPException(403, f"The admin token {admin.name} may only report on a firewall. Use another.")

    async def _when_busy(self, request: Request, error: Exception) -> Response:
        self._gate.metrics.drops.counter(Dropped.ADMIN_QUERY)()
        return JSONResponse({"error": str(error)}, 503, {"Retry-After": "1"})

    async def whoami(self, request: Request) -> Response:
        admin = auth.caller(request)
        reach = {name: _patterns(auth.reach_if_any(request, *actions)) for name, actions in _ABILITIES.items()}
        return JSONResponse({"name": admin.name, "scopes": admin.scopes, "reach": reach, "version": __version__})

    async def explain(self, request: Request) -> Response:
        query, site = request.query_params, self._gate.services.local_addresses.context
        auth.require(request, scopes.READ, agent=query.get("agent"))
        if not (target := query.get("target")):
            raise HTTPException(400, "Give `target`: host:port or a URL.")
        if operation := query.get("operation"):
            checked("operation", parse_operation, operation)
        try:
            decision = self._gate.policy.explain(
                target,
                time.time(),
                query.getlist("address"),
                site,
                agent=query.get("agent"),
                method=query.get("method"),
                operation=operation,
                taints=[checked("taint", parse_taint_name, name) for name in query.getlist("taint")],
            )
        except Malformed as error:
            raise HTTPException(400, f"Bad `address`: {error}.") from None
        return JSONResponse(decision.to_dict())

    async def sandbox(self, request: Request) -> Response:
        agent = request.query_params.get("agent")
        auth.require(request, scopes.READ, scopes.ISSUE, agent=agent)
        return JSONResponse(msgspec.to_builtins(self._needs(agent)))

    async def governing(self, request: Request) -> Response:
        auth.require(request, scopes.READ, scopes.ISSUE, agent=request.query_params.get("agent"))
        return JSONResponse(msgspec.to_builtins(await self._file_readers.run(self._files.describe)))

    async def secret(self, request: Request) -> Response:
        auth.require(request)
        return JSONResponse({"problem": await self._gate.services.secrets.problem(request.path_params["name"])})

    async def policy(self, request: Request) -> Response:
        policy, reach = (
            self._gate.policy,
            auth.reach_if_any(request, scopes.READ, scopes.APPROVE, scopes.HALT, scopes.ISSUE),
        )
        teams = [_describe(team) for team in policy.teams.values() if reach and all(map(reach.has, team.agents))]
        problems, people = self._files.problems(), auth.reach_if_any(request, scopes.READ, scopes.APPROVE, scopes.HALT)
        if people and people.patterns is not None:  # A message may quote another team's entry.
            problems = {name: problem and _PROBLEM_WITHHELD for name, problem in problems.items()}
        return JSONResponse({**policy.to_dict(), **problems, "teams": teams})

    async def live_decisions(self, request: Request) -> Response:
        auth.reach(request, scopes.READ)
        events = self._events(request)
        return StreamingResponse(events, media_type="text/event-stream", headers={"Cache-Control": "no-store"})

    async def firewall(self, request: Request) -> Response:
        if request.method == "POST":
            auth.require(request, scopes.REPORT)
            self._firewall.receive(await read_body(request, GuardReport))
        guards = msgspec.to_builtins(self._firewall.latest())
        return JSONResponse({"guards": guards, "doors": [str(door) for door in self._doors()]})

    async def sightings(self, request: Request) -> Response:
        auth.reach(request, scopes.ISSUE)
        self._firewall.take_note(await read_body(request, Sightings))
        return JSONResponse({})

    async def _events(self, request: Request) -> AsyncIterator[bytes]:
        with self._feed.subscribe(auth.key_in(request.headers["Authorization"])) as lines:
            yield b": connected\n\n"
            while request.scope["admin"]():
                try:
                    line = await asyncio.wait_for(lines.get(), _HEARTBEAT)
                except TimeoutError:
                    yield b": still here\n\n"
                    continue
                if not (line and request.scope["admin"]()):
                    return
                if _may_see(auth.reach(request, scopes.READ), line):
                    yield b"data: %s\n" % line


def _may_see(reach: scopes.Reach, line: bytes) -> bool:
    return reach.patterns is None or reach.has((parse_record(line) or {}).get("agent"))


def _patterns(reach: scopes.Reach | None) -> Sequence[str]:
    return () if reach is None else ["*"] if reach.patterns is None else reach.patterns


def _describe(team: Team) -> Record:
    entry = {"name": team.name, "owner": team.owner, "mode": team.mode, "agents": team.agents}
    return entry | {"allows": len(team.allows), "denies": len(team.denies), "problem": team.problem}


async def _as_json(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    return JSONResponse({"error": error.detail}, error.status_code, error.headers)
