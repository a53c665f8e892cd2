"""The routes by which people answer approvals."""

from functools import partial
from typing import Annotated

from msgspec import Meta, Struct
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from egressgate.proxy.admin import auth
from egressgate.proxy.admin.actions import Actions, UrgentRoute, read_body
from egressgate.proxy.approvals.queue import GrantScope, Pending
from egressgate.proxy.audit.chain import Record
from egressgate.proxy.common.units import format_time
from egressgate.proxy.gate.gate import Gate


class Approve(Struct, forbid_unknown_fields=True):
    seconds: Annotated[float, Meta(gt=0, le=30 * 86400)] | None = None
    scope: GrantScope | None = None


class ApprovalRoutes:
    def __init__(self, gate: Gate, actions: Actions) -> None:
        self._gate = gate
        self._actions = actions
        self._approvals = gate.services.approvals
        self.routes = [
            Route("/approvals", self.list_approvals),
            Route("/approvals/{id}/approve", self.approve, methods=["POST"]),
            UrgentRoute("/approvals/{id}/deny", self.deny, methods=["POST"]),
        ]

    async def list_approvals(self, request: Request) -> Response:
        reach = auth.reach(request, auth.READ, auth.APPROVE)
        entries = [self._describe(entry) for entry in self._approvals.pending() if reach.has(entry.about["agent"])]
        return JSONResponse({"approvals": entries})

    async def approve(self, request: Request) -> Response:
        auth.reach(request, auth.APPROVE)
        asked = await read_body(request, Approve)
        entry, actor = self._entry(request)
        scope = (asked.scope or entry.default_scope) if asked.seconds else None
        if asked.scope and not asked.seconds:
            raise HTTPException(400, "A `scope` needs a time for which it holds. With none, one request is approved.")
        if scope and not entry.scopes:
            raise HTTPException(400, "This agent is tainted, so only one request at a time can be approved.")
        if scope and scope not in entry.scopes:
            raise HTTPException(400, f"This can be approved only as: {'; '.join(entry.scopes.values())}.")
        grant = self._approvals.grant_for(entry, asked.seconds)
        record = self._gate.recorder.describe_approval(entry, "approved") | {"actor": actor}
        record |= {"until": format_time(grant.expires), "scope": scope} if scope else {}
        await self._actions.open("approval", record, entry.key, partial(self._approvals.approve, entry, grant, scope))
        await self._gate.store.catch_up()  # So that the other replicas no longer list it.
        return JSONResponse(self._describe(entry) | {"scope": scope})

    async def deny(self, request: Request) -> Response:
        auth.reach(request, auth.APPROVE)
        store = self._gate.store
        if not self._approvals.find(request.path_params["id"]):
            await store.catch_up()  # It may have been asked at another replica a moment ago.
        entry, actor = self._entry(request)
        has_something_to_save = store.shared or entry.granting  # A restart forgets the entries of one proxy.
        self._approvals.deny(entry)
        finish = self._actions.close if has_something_to_save else self._actions.record
        await finish("approval", [self._gate.recorder.describe_approval(entry, "denied") | {"actor": actor}])
        return JSONResponse(self._describe(entry))

    def _entry(self, request: Request) -> tuple[Pending, str]:
        """Return the entry that a request names, and the caller's name, if the caller may answer it."""
        if not (entry := self._approvals.find(request.path_params["id"])):
            raise HTTPException(404, "No request with that id is waiting: it was answered, or it timed out.")
        return entry, auth.require(request, auth.APPROVE, agent=entry.about["agent"])

    def _describe(self, entry: Pending) -> Record:
        scopes = {"scopes": entry.scopes, "default_scope": entry.default_scope}
        return entry.to_dict() | {"team": self._gate.recorder.team_of(entry.about), **scopes}
