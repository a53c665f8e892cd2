"""The routes by which people answer approvals and halt traffic."""

import time
from functools import partial
from typing import Annotated

from msgspec import Meta, Struct
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from egressgate.proxy.admin import auth
from egressgate.proxy.admin.actions import Actions, UrgentRoute, checked, read_body
from egressgate.proxy.approvals.queue import Pending
from egressgate.proxy.common.units import format_time
from egressgate.proxy.gate.gate import Gate
from egressgate.proxy.policy.agents import parse_agent_pattern
from egressgate.proxy.store.store import EVERYONE, Halt


class Approve(Struct, forbid_unknown_fields=True):
    seconds: Annotated[float, Meta(gt=0, le=30 * 86400)] | None = None


class Halting(Struct, forbid_unknown_fields=True):
    agent: str = EVERYONE


class ControlRoutes:
    def __init__(self, gate: Gate, actions: Actions) -> None:
        self._gate = gate
        self._actions = actions
        self._approvals = gate.services.approvals
        self._halts = gate.store.halts
        self.routes = [
            Route("/approvals", self.list_approvals),
            Route("/approvals/{id}/approve", self.approve, methods=["POST"]),
            UrgentRoute("/approvals/{id}/deny", self.deny, methods=["POST"]),
            Route("/halts", self.list_halts),
            UrgentRoute("/halts", self.halt, methods=["POST"]),
            Route("/halts/lift", self.lift, methods=["POST"]),
        ]

    async def list_approvals(self, request: Request) -> Response:
        auth.require(request, auth.READ, auth.APPROVE)
        return JSONResponse({"approvals": [entry.to_dict() for entry in self._approvals.pending()]})

    async def approve(self, request: Request) -> Response:
        actor, asked = auth.require(request, auth.APPROVE), await read_body(request, Approve)
        entry = self._entry(request)
        grant = self._approvals.grant_for(entry, asked.seconds)
        record = self._gate.recorder.describe_approval(entry, "approved") | {"actor": actor}
        record |= {"until": format_time(grant.expires)} if asked.seconds else {}
        approve = partial(self._approvals.approve, entry, grant, standing=bool(asked.seconds))
        await self._actions.open("approval", record, entry.key, approve)
        await self._gate.store.catch_up()  # So that the other replicas no longer list it.
        return JSONResponse(entry.to_dict())

    async def deny(self, request: Request) -> Response:
        actor, store = auth.require(request, auth.APPROVE), self._gate.store
        if not self._approvals.find(request.path_params["id"]):
            await store.catch_up()  # It may have been asked at another replica a moment ago.
        entry = self._entry(request)
        has_something_to_save = store.shared or entry.granting  # A restart forgets the entries of one proxy.
        self._approvals.deny(entry)
        finish = self._actions.close if has_something_to_save else self._actions.record
        await finish("approval", [self._gate.recorder.describe_approval(entry, "denied") | {"actor": actor}])
        return JSONResponse(entry.to_dict())

    async def list_halts(self, request: Request) -> Response:
        auth.require(request, auth.READ)
        return self._in_force()

    async def halt(self, request: Request) -> Response:
        actor, pattern = auth.require(request), await _pattern(request)
        self._halts.close(pattern, Halt(actor, time.time()))
        await self._actions.close("halt", [{"action": "halted", "agent": pattern, "actor": actor}])
        return self._in_force()

    async def lift(self, request: Request) -> Response:
        actor, pattern = auth.require(request), await _pattern(request)
        if self._halts.get(pattern) is None:
            others = ", ".join(other for other, _ in self._halts.items()) or "none"
            raise HTTPException(404, f"There is no halt of {pattern} to lift. In force: {others}.")
        record = {"action": "lifted", "agent": pattern, "actor": actor}
        await self._actions.open("halt", record, ("halt", pattern), partial(self._halts.open, {pattern: None}))
        return self._in_force()

    def _in_force(self) -> Response:
        halts = [
            {"agent": agent, "actor": halt.actor, "since": format_time(halt.since)}
            for agent, halt in self._halts.items()
        ]
        return JSONResponse({"halts": halts})

    def _entry(self, request: Request) -> Pending:
        if entry := self._approvals.find(request.path_params["id"]):
            return entry
        raise HTTPException(404, "No request with that id is waiting: it was answered, or it timed out.")


async def _pattern(request: Request) -> str:
    return checked("agent", parse_agent_pattern, (await read_body(request, Halting)).agent)
