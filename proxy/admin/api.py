"""The routes under /api/v1/."""

import asyncio
import hmac
import time
from collections.abc import AsyncIterator

import msgspec
from starlette.applications import Starlette
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from proxy.admin.firewall import FirewallReports
from proxy.audit.feed import KEPT, Feed
from proxy.audit.tail import Filter, parse_since, tail
from proxy.gate.gate import Gate
from proxy.gate.reload import Reloader
from proxy.policy.destination import Malformed
from proxy.reports import GuardReport
from proxy.units import parse_count

_HEARTBEAT = 15


class Api:
    """An ASGI application. The token is checked before routing, so that no route can forget to."""

    def __init__(self, token: str, gate: Gate, reloader: Reloader, feed: Feed, firewall: FirewallReports) -> None:
        self._token = token.encode()
        self._gate = gate
        self._reloader = reloader
        self._feed = feed
        self._firewall = firewall
        routes = [
            Route("/explain", self.explain),
            Route("/policy", self.policy),
            Route("/decisions", self.decisions),
            Route("/decisions/live", self.live_decisions),
            Route("/records", self.records),
            Route("/firewall", self.firewall, methods=["GET", "POST"]),
        ]
        self._app = Starlette(routes=routes, exception_handlers={HTTPException: _as_json})

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scheme, _, token = Headers(scope=scope).get("Authorization", "").partition(" ")
        if scheme.lower() == "bearer" and hmac.compare_digest(token.strip().encode(), self._token):
            return await self._app(scope, receive, send)
        error = "Send the admin token as `Authorization: Bearer TOKEN`. It is in the state folder, in admin-token."
        return await JSONResponse({"error": error}, 401, {"WWW-Authenticate": "Bearer"})(scope, receive, send)

    async def explain(self, request: Request) -> Response:
        if not (target := request.query_params.get("target")):
            raise HTTPException(400, "Give `target`: host:port or a URL.")
        addresses = request.query_params.getlist("address")
        try:
            decision = self._gate.policy.explain(target, time.time(), addresses, self._gate.surroundings.site)
        except Malformed as error:
            raise HTTPException(400, f"Bad `address`: {error}.") from None
        return JSONResponse(decision.to_dict())

    async def policy(self, request: Request) -> Response:
        return JSONResponse({**self._gate.policy.to_dict(), "reload_error": self._reloader.problem})

    async def decisions(self, request: Request) -> Response:
        records = b",".join(line.rstrip() for line in self._feed.recent(_limit(request)))
        return Response(b'{"decisions":[%s]}' % records, media_type="application/json")

    async def live_decisions(self, request: Request) -> Response:
        return StreamingResponse(self._events(), media_type="text/event-stream", headers={"Cache-Control": "no-store"})

    def records(self, request: Request) -> Response:
        """Not a coroutine, so that the log is read in a thread."""
        query = request.query_params
        try:
            since = parse_since(query.get("since", "1h"))
        except ValueError as error:
            raise HTTPException(400, f"Bad `since`: {error}.") from None
        wanted = Filter(query.get("agent"), query.get("reason"), query.get("verdict"), since, query.get("client"))
        found = tail(self._gate.settings.audit_path, wanted, _limit(request), follow=False, on_foreign=lambda: None)
        return JSONResponse({"records": list(found)})

    async def firewall(self, request: Request) -> Response:
        if request.method == "POST":
            try:
                self._firewall.receive(msgspec.json.decode(await request.body(), type=GuardReport))
            except msgspec.DecodeError as error:
                raise HTTPException(400, f"This is not a guard's report: {error}.") from None
        return JSONResponse({"guards": msgspec.to_builtins(self._firewall.latest())})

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


def _limit(request: Request) -> int:
    try:
        return min(parse_count(request.query_params.get("limit", "100")), KEPT)
    except ValueError as error:
        raise HTTPException(400, f"Bad `limit`: {error}.") from None


async def _as_json(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    return JSONResponse({"error": error.detail}, error.status_code, error.headers)
