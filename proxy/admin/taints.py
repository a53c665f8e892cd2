"""The routes that list taints, give them, and clear them. Whoever starts a sandbox may taint it, but not clear it."""

import asyncio
from collections.abc import Iterable
from functools import partial
from itertools import batched
from typing import Annotated

from msgspec import Meta, Struct, structs
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from egressgate.proxy.admin import auth
from egressgate.proxy.admin.actions import Actions, checked, read_body
from egressgate.proxy.audit.chain import Record
from egressgate.proxy.common.text import printable
from egressgate.proxy.common.units import format_time
from egressgate.proxy.gate.gate import Gate
from egressgate.proxy.policy.agents import matches, parse_agent, parse_agent_pattern
from egressgate.proxy.policy.taints import Taint, parse_taint_name
from egressgate.proxy.policy.teams import parse_team_name
from egressgate.proxy.store.database import StoreError

_LISTED_AT_ONCE = 256
_MAX_PLACE = 4096


class Giving(Struct, forbid_unknown_fields=True):
    agent: str
    taints: Annotated[list[Taint], Meta(min_length=1, max_length=100)]


class Kept(Struct, forbid_unknown_fields=True):
    """A taint that an agent has left on a folder of the caller's machine. Only its clearing is recorded here."""

    agent: str
    taint: str
    folder: str


class Clearing(Struct, forbid_unknown_fields=True):
    agent: str | None = None
    """A name, or a pattern."""
    taint: str | None = None
    kept: list[Kept] = []


class TaintRoutes:
    def __init__(self, gate: Gate, actions: Actions) -> None:
        self._gate, self._actions, self._taints = gate, actions, gate.store.taints
        self.routes = [
            Route("/taints", self.list_taints),
            Route("/taints", self.give, methods=["POST"]),
            Route("/taints/clear", self.clear, methods=["POST"]),
        ]

    async def list_taints(self, request: Request) -> Response:
        reach, listed = auth.reach(request, auth.READ, auth.CLEAR, auth.ISSUE), []
        held = self._taints.by_agent
        for some in batched(request.query_params.getlist("agent") or list(held), _LISTED_AT_ONCE):
            listed += [_describe(agent, taint) for agent in some if reach.has(agent) for taint in held.get(agent, ())]
            await asyncio.sleep(0)
        return JSONResponse({"taints": listed})

    async def give(self, request: Request) -> Response:
        asked = await read_body(request, Giving)
        auth.require(request, auth.ISSUE, agent=checked("agent", parse_agent, asked.agent))
        await give_taints(self._gate, asked.agent, map(_checked_taint, asked.taints))
        held = self._taints.by_agent.get(asked.agent, ())
        return JSONResponse({"taints": [_describe(asked.agent, taint) for taint in held]})

    async def clear(self, request: Request) -> Response:
        auth.reach(request, auth.CLEAR)
        asked, actor = await read_body(request, Clearing), auth.caller(request).name
        pattern = asked.agent and checked("agent", parse_agent_pattern, asked.agent)
        name = asked.taint and checked("taint", parse_taint_name, asked.taint)
        records = [_record_of(each) | {"actor": actor} for each in asked.kept]
        for agent in filter(None, (pattern, *(each.agent for each in asked.kept))):
            auth.require(request, auth.CLEAR, agent=agent)
        found = [
            pair for pair in self._taints if pattern and matches(pair[0], pattern) and name in (None, pair[1].name)
        ]
        for agent, taint in found:
            record = self._gate.recorder.describe_taint(agent, taint, "cleared") | {"actor": actor}
            await self._actions.open("taint", record, (agent, taint.key), partial(self._taints.clear, agent, taint))
        if not all(self._gate.recorder.write_ahead("taint", record) for record in records):
            raise HTTPException(503, "The audit log cannot be written, so no folder was cleared.")
        return JSONResponse({"cleared": [_describe(*pair) for pair in found]})


async def give_taints(gate: Gate, agent: str, taints: Iterable[Taint]) -> None:
    try:
        for taint in list(taints):
            await gate.store.taint(agent, taint)
    except StoreError as error:
        raise HTTPException(503, f"The taint cannot be saved. {error}") from None


def _checked_taint(taint: Taint) -> Taint:
    return Taint(
        checked("name", parse_taint_name, taint.name),
        taint.team and checked("team", parse_team_name, taint.team),
        read=taint.read and printable(taint.read, 300),
        rule=taint.rule and printable(taint.rule, 300),
        inherited_from=taint.inherited_from and checked("inherited_from", parse_agent, taint.inherited_from),
    )


def _record_of(kept: Kept) -> Record:
    agent, taint = checked("agent", parse_agent, kept.agent), checked("taint", parse_taint_name, kept.taint)
    return {"action": "folder_cleared", "agent": agent, "taint": taint, "folder": printable(kept.folder, _MAX_PLACE)}


def _describe(agent: str, taint: Taint) -> Record:
    return {"agent": agent, **structs.asdict(taint), "since": format_time(taint.since), "cause": taint.cause}
