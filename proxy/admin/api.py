"""/api/v1/, and those of its routes that only read. Any admin token may see the policy's and the firewall's state."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Mapping, Sequence

import msgspec
from starlette.applications import Starlette
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from proxy.admin import auth
from proxy.admin.actions import checked, read_body, read_limit
from proxy.admin.browsers import is_cross_site
from proxy.admin.control import ControlRoutes
from proxy.admin.firewall import FirewallReports
from proxy.admin.tokens import TokenRoutes
from proxy.audit.feed import Feed
from proxy.audit.tail import Filter, parse_since, tail
from proxy.gate.gate import Gate
from proxy.gate.reload import Reloader
from proxy.governing import Governing
from proxy.policy.destination import Malformed
from proxy.policy.needs import Needs
from proxy.reports import GuardReport
from proxy.settings import Endpoint
from proxy.store.store import Admin

_HEARTBEAT = 15


class Api:
    """An ASGI application. The token is checked before routing; each route checks its scope."""

    def __init__(
        self,
        built_in: Mapping[str, Admin],
        gate: Gate,
        reloader: Reloader,
        feed: Feed,
        needs: Callable[[str | None], Needs],
        governing: Callable[[], Governing],
        doors: Callable[[], list[Endpoint]] = list,
        more_routes: Sequence[Route] = (),
    ) -> None:
        self._built_in = built_in
        self._gate = gate
        self._reloader = reloader
        self._feed = feed
        self._needs = needs
        self._governing = governing
        self._doors = doors
        self._firewall = FirewallReports(gate.recorder, gate.metrics)
        routes = [
            Route("/whoami", self.whoami),
            Route("/explain", self.explain),
            Route("/policy", self.policy),
            Route("/sandbox", self.sandbox),
            Route("/governing", self.governing),
            Route("/decisions", self.decisions),
            Route("/decisions/live", self.live_decisions),
            Route("/records", self.records),
            Route("/firewall", self.firewall, methods=["GET", "POST"]),
            *TokenRoutes(gate).routes,
            *ControlRoutes(gate).routes,
            *more_routes,
        ]
        self._app = Starlette(routes=routes, exception_handlers={HTTPException: _as_json})

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if is_cross_site(headers := Headers(scope=scope)):
            return await JSONResponse({"error": "The API takes no requests from other sites."}, 403)(
                scope, receive, send
            )
        if not self._gate.store.stale:
            await self._gate.store.catch_up()  # So that it makes no difference which replica is asked.
        if admin := auth.authenticate(headers.get("Authorization", ""), self._built_in, self._gate.store):
            if auth.only_reports(admin) and scope["path"] != scope["root_path"] + "/firewall":
                error = f"The admin token {admin.name} may only report on a firewall. Use another."
                return await JSONResponse({"error": error}, 403)(scope, receive, send)
            return await self._app({**scope, "admin": admin}, receive, send)
        error = "Send an admin token as `Authorization: Bearer TOKEN`. One is in the state folder, in admin-token."
        return await JSONResponse({"error": error}, 401, {"WWW-Authenticate": "Bearer"})(scope, receive, send)

    async def whoami(self, request: Request) -> Response:
        admin = auth.caller(request)
        return JSONResponse({"name": admin.name, "scopes": admin.scopes})

    async def explain(self, request: Request) -> Response:
        auth.require(request, auth.READ)
        query, site = request.query_params, self._gate.surroundings.site
        if not (target := query.get("target")):
            raise HTTPException(400, "Give `target`: host:port or a URL.")
        try:
            decision = self._gate.policy.explain(
                target,
                time.time(),
                query.getlist("address"),
                site,
                agent=query.get("agent"),
                method=query.get("method"),
            )
        except Malformed as error:
            raise HTTPException(400, f"Bad `address`: {error}.") from None
        return JSONResponse(decision.to_dict())

    async def sandbox(self, request: Request) -> Response:
        agent = request.query_params.get("agent")
        auth.require(request, auth.READ, agent=agent)
        return JSONResponse(msgspec.to_builtins(self._needs(agent)))

    def governing(self, request: Request) -> Response:
        """Not a coroutine, so that the files are looked at in a thread."""
        auth.require(request, auth.READ, agent=request.query_params.get("agent"))
        return JSONResponse(msgspec.to_builtins(self._governing()))

    async def policy(self, request: Request) -> Response:
        return JSONResponse({**self._gate.policy.to_dict(), "reload_error": self._reloader.problem})

    async def decisions(self, request: Request) -> Response:
        auth.require(request, auth.READ)
        records = b",".join(line.rstrip() for line in self._feed.recent(read_limit(request)))
        return Response(b'{"decisions":[%s]}' % records, media_type="application/json")

    async def live_decisions(self, request: Request) -> Response:
        auth.require(request, auth.READ)
        return StreamingResponse(self._events(), media_type="text/event-stream", headers={"Cache-Control": "no-store"})

    def records(self, request: Request) -> Response:
        """Not a coroutine, so that the log is read in a thread."""
        query = request.query_params
        auth.require(request, auth.READ, agent=query.get("agent"))
        since = checked("since", parse_since, query.get("since", "1h"))
        wanted = Filter(query.get("agent"), query.get("reason"), query.get("verdict"), since, query.get("client"))
        found = tail(self._gate.settings.audit_path, wanted, read_limit(request), follow=False, on_foreign=lambda: None)
        return JSONResponse({"records": list(found)})

    async def firewall(self, request: Request) -> Response:
        if request.method == "POST":
            auth.require(request, auth.REPORT)
            self._firewall.receive(await read_body(request, GuardReport))
        guards = msgspec.to_builtins(self._firewall.latest())
        return JSONResponse({"guards": guards, "doors": [str(door) for door in self._doors()]})

    async def _events(self) -> AsyncIterator[bytes]:
        with self._feed.subscribe() as lines:
            yield b": connected\n\n"
            while True:
                try:
                    line = await asyncio.wait_for(lines.get(), _HEARTBEAT)
                except TimeoutError:
                    yield b": still here\n\n"
                    continue
                if not line:
                    return
                yield b"data: %s\n" % line


async def _as_json(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    return JSONResponse({"error": error.detail}, error.status_code, error.headers)
