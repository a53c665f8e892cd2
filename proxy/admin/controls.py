"""The routes by which people answer approvals, halt traffic and clear taints.

Whoever starts a sandbox may taint it, but not clear it.
"""

import asyncio
import time
from collections.abc import Iterable
from difflib import get_close_matches
from functools import partial
from itertools import batched, islice
from typing import Annotated

from msgspec import Meta, Struct, structs
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from egressgate.proxy.access import scopes
from egressgate.proxy.access.approvals import GrantScope, Pending
from egressgate.proxy.access.store.halts import Halt
from egressgate.proxy.access.store.writer import StoreError
from egressgate.proxy.admin import auth
from egressgate.proxy.admin.actions import Actions, UrgentRoute, checked, read_body
from egressgate.proxy.audit.chain import Record
from egressgate.proxy.common.text import printable
from egressgate.proxy.common.units import format_time
from egressgate.proxy.gate.gate import Gate
from egressgate.proxy.policy.agents import matches, may_overlap, parse_agent, parse_agent_pattern
from egressgate.proxy.policy.restrictions import EVERYONE, Halted, parse_halted_host
from egressgate.proxy.policy.taints import Taint, parse_taint_name
from egressgate.proxy.policy.teams import parse_team_name

_MOST_COMPARED = 200
"""The most names that a mistyped one is compared with, since traffic waits meanwhile."""

_LISTED_AT_ONCE = 256
_MAX_PLACE = 4096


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
        reach = auth.reach(request, scopes.READ, scopes.APPROVE)
        entries = [self._describe(entry) for entry in self._approvals.pending() if reach.has(entry.about["agent"])]
        return JSONResponse({"approvals": entries})

    async def approve(self, request: Request) -> Response:
        auth.reach(request, scopes.APPROVE)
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
        auth.reach(request, scopes.APPROVE)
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
        return entry, auth.require(request, scopes.APPROVE, agent=entry.about["agent"])

    def _describe(self, entry: Pending) -> Record:
        scopes = {"scopes": entry.scopes, "default_scope": entry.default_scope}
        return entry.to_dict() | {"team": self._gate.recorder.team_of(entry.about), **scopes}


class Halting(Struct, forbid_unknown_fields=True):
    agent: str | None = None
    team: str | None = None
    host: str | None = None


class HaltRoutes:
    def __init__(self, gate: Gate, actions: Actions) -> None:
        self._gate = gate
        self._actions = actions
        self._halts = gate.store.halts
        self.routes = [
            Route("/halts", self.list_halts),
            UrgentRoute("/halts", self.halt, methods=["POST"]),
            Route("/halts/lift", self.lift, methods=["POST"]),
        ]

    async def list_halts(self, request: Request) -> Response:
        return JSONResponse({"halts": self._in_force(auth.reach(request, scopes.READ, scopes.HALT))})

    async def halt(self, request: Request) -> Response:
        wanted, actor = await self._read(request), auth.caller(request).name
        is_limited = auth.reach(request, scopes.HALT).patterns is not None
        reach = auth.reach(request, scopes.READ, scopes.HALT)
        for halted in wanted:
            # To repeat a halt must not make it one that a limited scope can lift.
            earlier = self._halts.get(halted) if is_limited else None
            self._halts.begin(halted, earlier or Halt(actor, time.time(), by_limited_scope=is_limited))
        await self._actions.close("halt", [_record("halted", halted, actor) for halted in wanted])
        warning = self._unknown_agent([halted.agent for halted in wanted], reach)
        return JSONResponse({"halts": self._in_force(reach)} | ({"warning": warning} if warning else {}))

    async def lift(self, request: Request) -> Response:
        wanted, actor = await self._read(request), auth.caller(request).name
        reach = auth.reach(request, scopes.READ, scopes.HALT)
        if not (found := {halted: halt for halted in wanted if (halt := self._halts.get(halted))}):
            others = "; ".join(each["lift"] for each in self._in_force(reach))
            fix = f"These would lift what is in force: {others}" if others else "Nothing is halted."
            raise HTTPException(404, f"There is no halt of {', '.join(map(str, wanted))} to lift. {fix}")
        if auth.reach(request, scopes.HALT).patterns is not None:
            for halted, halt in found.items():
                if not halt.by_limited_scope:
                    fix = "Ask someone whose `halt` scope is not limited to some agents."
                    raise HTTPException(
                        403, f"The admin token {actor} may not lift {halt.actor}'s halt of {halted}. {fix}"
                    )
        for halted in found:
            await self._actions.open(
                "halt", _record("lifted", halted, actor), halted, partial(self._halts.lift, halted)
            )
        return JSONResponse({"halts": self._in_force(reach)})

    async def _read(self, request: Request) -> list[Halted]:
        """Return the halts that a request names, if its caller's scope covers them. A team has one for each pattern."""
        auth.reach(request, scopes.HALT)
        asked = await read_body(request, Halting)
        if asked.team is None:
            patterns = [EVERYONE if asked.agent is None else checked("agent", parse_agent_pattern, asked.agent)]
        elif asked.agent is None:
            patterns = list(checked("team", self._gate.policy.team, asked.team).agents)
        else:
            raise HTTPException(400, "Name either an agent or a team.")
        host = None if asked.host is None else checked("host", parse_halted_host, asked.host)
        for pattern in patterns:
            auth.require(request, scopes.HALT, agent=pattern)
        return [Halted(pattern, host) for pattern in patterns]

    def _in_force(self, reach: scopes.Reach) -> list[Record]:
        """Describe the halts that stop any agent within reach."""
        return [
            {**halted._asdict(), "actor": halt.actor, "since": format_time(halt.since), "lift": halted.lift_command}
            for halted, halt in self._halts.items()
            if reach.patterns is None or may_overlap((reach.patterns,), ((halted.agent,),))
        ]

    def _unknown_agent(self, patterns: list[str], reach: scopes.Reach) -> str | None:
        """Warn of a halt that stops nobody yet, since the name may be mistyped."""
        known = self._gate.store.tokens.agents()
        if any(pattern == EVERYONE or pattern in known for pattern in patterns):
            return None
        if any(matches(agent, pattern) for pattern in patterns if "*" in pattern for agent in known):
            return None
        alike = (agent for agent in known if agent[0] == patterns[0][0] and reach.has(agent))
        guess = get_close_matches(patterns[0], list(islice(alike, _MOST_COMPARED)), n=1)
        names, hint = " or ".join(patterns), f" Did you mean {guess[0]}?" if guess else ""
        return f"No such agent is known: none that matches {names} has had a token lately. It is halted anyway.{hint}"


def _record(action: str, halted: Halted, actor: str) -> Record:
    return {"action": action, "agent": halted.agent, "actor": actor} | ({"host": halted.host} if halted.host else {})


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
        reach, listed = auth.reach(request, scopes.READ, scopes.CLEAR, scopes.ISSUE), []
        held = self._taints.by_agent
        for some in batched(request.query_params.getlist("agent") or list(held), _LISTED_AT_ONCE):
            listed += [_describe(agent, taint) for agent in some if reach.has(agent) for taint in held.get(agent, ())]
            await asyncio.sleep(0)
        return JSONResponse({"taints": listed})

    async def give(self, request: Request) -> Response:
        asked = await read_body(request, Giving)
        auth.require(request, scopes.ISSUE, agent=checked("agent", parse_agent, asked.agent))
        await give_taints(self._gate, asked.agent, map(_checked_taint, asked.taints))
        held = self._taints.by_agent.get(asked.agent, ())
        return JSONResponse({"taints": [_describe(asked.agent, taint) for taint in held]})

    async def clear(self, request: Request) -> Response:
        auth.reach(request, scopes.CLEAR)
        asked, actor = await read_body(request, Clearing), auth.caller(request).name
        pattern = asked.agent and checked("agent", parse_agent_pattern, asked.agent)
        name = asked.taint and checked("taint", parse_taint_name, asked.taint)
        records = [_record_of(each) | {"actor": actor} for each in asked.kept]
        for agent in filter(None, (pattern, *(each.agent for each in asked.kept))):
            auth.require(request, scopes.CLEAR, agent=agent)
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
