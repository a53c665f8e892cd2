"""The open routes, and the HTTP server that carries them and the API."""

import asyncio
import socket
from collections.abc import Iterator
from contextlib import contextmanager

import uvicorn
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Mount, Route
from starlette.types import ASGIApp, Receive, Scope, Send

from proxy.admin.api import Api
from proxy.gate.gate import Gate
from proxy.policy.addresses import within
from proxy.policy.destination import parse_address


def make_app(api: Api, gate: Gate) -> ASGIApp:
    async def scrape(request: Request) -> Response:
        gate.meter()
        return Response(generate_latest(gate.metrics.registry), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    async def alive(request: Request) -> Response:
        return PlainTextResponse("ok\n")

    async def ready(request: Request) -> Response:
        if gate.connections.draining:
            return PlainTextResponse("shutting down\n", 503)
        if gate.recorder.failing:
            return PlainTextResponse("the audit log cannot be written\n", 503)
        return PlainTextResponse("ok\n")

    routes = [
        Route("/metrics", scrape),
        Route("/healthz", alive),
        Route("/readyz", ready),
        Mount("/api/v1", api),
    ]
    app = Starlette(routes=routes)

    async def not_for_sandboxes(scope: Scope, receive: Receive, send: Send) -> None:
        """The firewall keeps them from this port. This holds while its rules are being repaired."""
        is_sandbox = within(parse_address(scope["client"][0].partition("%")[0]), gate.settings.sandbox_subnet)
        await (PlainTextResponse("not for sandboxes\n", 403) if is_sandbox else app)(scope, receive, send)

    return not_for_sandboxes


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
        self._task = asyncio.create_task(self.serve([listener]))

    async def stop(self) -> None:
        self.should_exit = True
        await self._task

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Signals are the proxy's to handle."""
        yield
