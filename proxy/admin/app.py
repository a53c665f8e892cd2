"""The open routes, and the HTTP server that carries them, the console and the API."""

import asyncio
import socket
from collections.abc import Collection, Iterator
from contextlib import contextmanager

import uvicorn
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from starlette.applications import Starlette
from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.responses import JSONResponse, PlainTextResponse, Response
from starlette.routing import Mount, Route
from starlette.types import ASGIApp, Receive, Scope, Send

from egressgate.proxy.admin.api import Api
from egressgate.proxy.admin.auth import is_browser, is_own_host
from egressgate.proxy.admin.console.routes import page_routes
from egressgate.proxy.admin.people import People
from egressgate.proxy.gate.gate import Gate
from egressgate.proxy.policy.addresses import within
from egressgate.proxy.policy.destination import Host, parse_address

_FOREIGN_HOST = "Browsers are served only at an IP address, at localhost, or at a name that --admin-host lists."


def make_app(api: Api, people: People, gate: Gate, hosts: Collection[Host]) -> ASGIApp:
    async def scrape(request: Request) -> Response:
        gate.meter()
        return Response(generate_latest(gate.metrics.registry), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    async def alive(request: Request) -> Response:
        return PlainTextResponse("ok\n")

    async def ready(request: Request) -> Response:
        if gate.connections.leaving or gate.connections.draining:
            return PlainTextResponse("shutting down\n", 503)
        if gate.recorder.failing:
            return PlainTextResponse("the audit log cannot be written\n", 503)
        if gate.store.at_risk:
            return PlainTextResponse("the store cannot save what is in force\n", 503)
        return PlainTextResponse("ok\n")

    page = [*page_routes(), *people.routes]
    page_paths = {route.path for route in page}
    routes = [
        *page,
        Route("/metrics", scrape),
        Route("/healthz", alive),
        Route("/readyz", ready),
        Mount("/api/v1", api),
    ]
    app = Starlette(routes=routes)

    def refusal(scope: Scope) -> Response | None:
        # The firewall keeps sandboxes from this port. This holds while its rules are being repaired.
        if within(parse_address(scope["client"][0].partition("%")[0]), gate.services.local_addresses.context.sandboxes):
            return PlainTextResponse("not for sandboxes\n", 403)
        headers = Headers(scope=scope)
        if (scope["path"] in page_paths or is_browser(headers)) and not is_own_host(headers, hosts):
            return JSONResponse({"error": _FOREIGN_HOST}, 403)
        return None

    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        await (refusal(scope) or app)(scope, receive, send)

    return guarded


class AdminServer(uvicorn.Server):
    def __init__(self, app: ASGIApp, listener: socket.socket) -> None:
        super().__init__(
            uvicorn.Config(
                app,
                lifespan="off",
                ws="none",
                log_config=None,
                log_level="error",
                access_log=False,
                server_header=False,
                proxy_headers=False,
                timeout_graceful_shutdown=1,
            )
        )
        # Connections inherit this. Without it, a response's body waits 40 ms for its head to be acknowledged.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._task = asyncio.create_task(self.serve([listener]))

    async def stop(self) -> None:
        """uvicorn's own shutdown sleeps for up to 0.2 s, so it is used only if there is something to wait for."""
        state = self.server_state
        if not self.started or state.tasks or any(each.transport.get_write_buffer_size() for each in state.connections):
            self.should_exit = True
            await self._task
            return
        self._task.cancel()
        for server in self.servers:
            server.close()
        for connection in list(state.connections):
            connection.shutdown()

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Signals are the proxy's to handle."""
        yield
