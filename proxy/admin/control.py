"""The routes by which people answer approvals and halt traffic."""

import time
from typing import Annotated

from msgspec import Meta, Struct
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from proxy.admin import auth
from proxy.admin.actions import checked, closing, opening, read_body, save
from proxy.gate.approvals import Pending
from proxy.gate.gate import Gate
from proxy.policy.agents import parse_agent_pattern
from proxy.store.store import EVERYONE, Halt
from proxy.units import format_time


class Approve(Struct, forbid_unknown_fields=True):
    seconds: Annotated[float, Meta(gt=0, le=30 * 86400)] | None = None


class Halting(Struct, forbid_unknown_fields=True):
    agent: str = EVERYONE


class ControlRoutes:
    def __init__(self, gate: Gate) -> None:
        self._gate = gate
        self._halts = gate.store.halts
        self.routes = [
            Route("/approvals", self.list_approvals),
            Route("/approvals/{id}/approve", self.approve, methods=["POST"]),
            Route("/approvals/{id}/deny", self.deny, methods=["POST"]),
            Route("/halts", self.list_halts),
            Route("/halts", self.halt, methods=["POST"]),
            Route("/halts/lift", self.lift, methods=["POST"]),
        ]

    async def list_approvals(self, request: Request) -> Response:
        auth.require(request, auth.READ, auth.APPROVE)
        return JSONResponse({"approvals": [entry.to_dict() for entry in self._gate.approvals.pending()]})

    async def approve(self, request: Request) -> Response:
        actor, asked = auth.require(request, auth.APPROVE), await read_body(request, Approve)
        entry = self._entry(request)
        if self._gate.store.database.failing or not self._gate.approvals.approve(entry, actor, asked.seconds):
            raise HTTPException(503, "The store or the audit log cannot be written, so this was not done.")
        await save(self._gate)
        return JSONResponse(entry.to_dict())

    async def deny(self, request: Request) -> Response:
        actor = auth.require(request, auth.APPROVE)
        self._gate.approvals.deny(entry := self._entry(request), actor)
        return JSONResponse(entry.to_dict())

    async def list_halts(self, request: Request) -> Response:
        auth.require(request, auth.READ)
        return self._in_force()

    async def halt(self, request: Request) -> Response:
        actor, pattern = auth.require(request), await _pattern(request)
        self._halts.put(pattern, Halt(actor, time.time()))
        await closing(self._gate, "halt", [{"action": "halted", "agent": pattern, "actor": actor}])
        return self._in_force()

    async def lift(self, request: Request) -> Response:
        actor, pattern = auth.require(request), await _pattern(request)
        if (halt := self._halts.get(pattern)) is None:
            others = ", ".join(other for other, _ in self._halts.items()) or "none"
            raise HTTPException(404, f"There is no halt of {pattern} to lift. In force: {others}.")
        record = {"action": "lifted", "agent": pattern, "actor": actor}
        await opening(
            self._gate, "halt", record, lambda: self._halts.remove(pattern), lambda: self._halts.put(pattern, halt)
        )
        return self._in_force()

    def _in_force(self) -> Response:
        halts = [
            {"agent": agent, "actor": halt.actor, "since": format_time(halt.since)}
            for agent, halt in self._halts.items()
        ]
        return JSONResponse({"halts": halts})

    def _entry(self, request: Request) -> Pending:
        for entry in self._gate.approvals.pending():
            if entry.id == request.path_params["id"]:
                return entry
        raise HTTPException(404, "No request with that id is waiting: it was answered, or it timed out.")


async def _pattern(request: Request) -> str:
    return checked("agent", parse_agent_pattern, (await read_body(request, Halting)).agent)
