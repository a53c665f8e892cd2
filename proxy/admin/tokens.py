"""The routes for agents' tokens, for named admin tokens, and for having the proxy listen inside a sandbox."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import batched
from pathlib import Path
from typing import Annotated

from msgspec import Meta, Struct, to_builtins
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from egressgate.proxy.access import scopes
from egressgate.proxy.access.scopes import parse_scope, team_in
from egressgate.proxy.access.store import tokens
from egressgate.proxy.access.store.store import BARRED_FOR, Admin, Bar
from egressgate.proxy.access.store.tokens import Token
from egressgate.proxy.access.store.writer import StoreError, WriteConflict
from egressgate.proxy.admin import auth
from egressgate.proxy.admin.actions import Actions, UrgentRoute, checked, read_body
from egressgate.proxy.admin.controls import give_taints
from egressgate.proxy.audit.chain import Record
from egressgate.proxy.common.messages import NAMESPACED_CLIENTS
from egressgate.proxy.common.units import format_time
from egressgate.proxy.gate.gate import Gate
from egressgate.proxy.policy.agents import parse_agent
from egressgate.proxy.policy.destination import join_authority, parse_address
from egressgate.proxy.policy.restrictions import parse_only_host
from egressgate.proxy.policy.taints import Taint, parse_taint_name

_ADMIN_PREFIX = "ega_"
_LISTED_AT_ONCE = 256
_LONGEST_TTL = 30 * 86400
_COULD_LEAVE_IT_OUT = (
    "A client that leaves this token out may use every rule that is for everyone. Give the policy `identity: required`."
)

type Label = Annotated[str, Meta(min_length=1, max_length=200)]

type Folders = Annotated[tuple[Annotated[str, Meta(min_length=32, max_length=8192)], ...], Meta(max_length=1000)]


class Issue(Struct, forbid_unknown_fields=True):
    agent: str
    principal: Label
    ttl: Annotated[float, Meta(gt=0, le=_LONGEST_TTL)] = 900
    rules: Annotated[frozenset[str], Meta(min_length=1, max_length=1000)] | None = None
    address: str | None = None
    container: Label | None = None
    only_hosts: Annotated[list[str], Meta(min_length=1, max_length=1000)] | None = None
    taints: Annotated[list[str], Meta(max_length=100)] = []
    reads: Folders = ()
    writes: Folders = ()


class Revoke(Struct, forbid_unknown_fields=True):
    token: str | None = None
    """The token itself, or its id."""
    agent: str | None = None
    release: bool = False


class NewAdmin(Struct, forbid_unknown_fields=True):
    name: str
    scopes: Annotated[tuple[str, ...], Meta(min_length=1, max_length=1000)]


class TokenRoutes:
    def __init__(self, gate: Gate, actions: Actions) -> None:
        self._gate = gate
        self._actions = actions
        self._tokens = gate.store.tokens
        self._admins = gate.store.admins
        self.routes = [
            Route("/tokens", self.list_tokens),
            Route("/tokens", self.issue, methods=["POST"]),
            UrgentRoute("/tokens/revoke", self.revoke, methods=["POST"]),
            Route("/tokens/{id}/traffic", self.traffic),
            Route("/admins", self.list_admins),
            Route("/admins", self.add_admin, methods=["POST"]),
            UrgentRoute("/admins/{name}", self.remove_admin, methods=["DELETE"]),
        ]

    async def list_tokens(self, request: Request) -> Response:
        reach, listed = auth.reach_if_any(request, scopes.READ, scopes.ISSUE), []
        for some in batched(self._tokens.live(time.time()), _LISTED_AT_ONCE):
            listed += [_describe(token) for token in some if reach and reach.has(token.agent)]
            await asyncio.sleep(0)
        return JSONResponse({"tokens": listed})

    async def issue(self, request: Request) -> Response:
        asked = await read_body(request, Issue)
        actor = auth.require(request, scopes.ISSUE, agent=checked("agent", parse_agent, asked.agent))
        if not (asked.principal + (asked.container or "")).isprintable():
            raise HTTPException(400, "`principal` and `container` may not hold control characters.")
        if asked.rules and (unknown := asked.rules - {rule.id for rule in self._gate.policy.allows}):
            raise HTTPException(
                400, f"The policy has no allow with the id {min(unknown)!r}. `explain` shows a rule's id."
            )
        address = None if asked.address is None else str(checked("address", parse_address, asked.address))
        if address and self._gate.store.shared:
            raise HTTPException(422, "Replicas know nobody by address, which a load balancer hides. Leave it out.")
        holder = self._tokens.bound_to(address, time.time()) if address else None
        if holder and not (holder.revoked and auth.reach(request, scopes.ISSUE).has(holder.agent)):
            raise HTTPException(409, f"{address} is bound to the token {holder.id}. Revoke that first.")
        hosts = [checked("only_hosts", parse_only_host, text) for text in asked.only_hosts or ()]
        taints = [Taint(checked("taints", parse_taint_name, name)) for name in asked.taints]
        await give_taints(self._gate, asked.agent, taints)
        secret, key = tokens.new_secret(tokens.PREFIX)
        token = Token(
            id=key[:12],
            agent=asked.agent,
            principal=asked.principal,
            expires=time.time() + asked.ttl,
            rules=asked.rules,
            address=address,
            container=asked.container,
            only_hosts=frozenset(hosts) or None,
            reads=asked.reads,
            writes=asked.writes,
        )
        record = {"action": "issued", **_record(token), "actor": actor}
        await self._actions.open("token", record, ("address", address or key), partial(self._tokens.issue, key, token))
        issued = {**_describe(token), "token": secret, "now": time.time()}
        could_hide = hosts and not (address or self._gate.policy.requires_identity)
        return JSONResponse(issued | {"warning": _COULD_LEAVE_IT_OUT} if could_hide else issued, 201)

    async def traffic(self, request: Request) -> Response:
        """Sum up a sandbox's traffic. It has paths, so it is only for those who may start that agent's sandboxes."""
        auth.reach(request, scopes.ISSUE)
        token = next(iter(self._tokens.select(request.path_params["id"], None, time.time()).values()), None)
        if token is None:
            raise HTTPException(404, "There is no such token, or it has expired.")
        auth.require(request, scopes.ISSUE, agent=token.agent)
        gate, recorder, label = self._gate, self._gate.recorder, request.query_params.get("label") or None
        recorder.flush()
        connections = (each for each in gate.connections.with_token(token) if label in (None, each.label))
        permits = (permit for connection in connections for permit in connection.permits)
        open_hosts = (permit.decision.host for permit in permits if permit.bytes_up or permit.bytes_down)
        traffic = recorder.tallies.traffic(token.id, label, open_hosts, recorder.conceal)
        for entry in gate.services.approvals.pending():
            if entry.about.get("token") == token.id:
                traffic.approvals[entry.id] = join_authority(entry.about["host"], entry.about["port"])
        return JSONResponse(to_builtins(traffic))

    async def revoke(self, request: Request) -> Response:
        asked = await read_body(request, Revoke)
        if (asked.token is None) == (asked.agent is None):
            raise HTTPException(400, "Name either a token, or its id, or an agent.")
        found = await self._revoke(request, asked, {})
        if self._gate.store.shared:  # Only now has this replica heard of the tokens that others have just issued.
            found |= await self._revoke(request, asked, found)
        if found and asked.release:
            try:
                with suppress(WriteConflict):  # Then they have expired, or someone else has released them.
                    await self._tokens.release(found)
            except StoreError as error:
                raise HTTPException(503, f"This is revoked, but its address is not released. {error}") from None
        agents = {asked.agent, *(token.agent for token in found.values())} if asked.release else set()
        released = [agent for agent in agents if agent and await self._lift_bar(request, agent)]
        return JSONResponse(
            {"revoked": [token.id for token in found.values()]} | ({"released": released} if released else {})
        )

    async def _lift_bar(self, request: Request, agent: str) -> bool:
        store = self._gate.store
        if is_barred := store.is_barred(agent):
            record = {"action": "released", "agent": agent, "actor": auth.require(request, scopes.ISSUE, agent=agent)}
            await self._actions.open("token", record, ("bar", agent), partial(store.bars.open, {agent: None}))
        return is_barred

    async def _revoke(self, request: Request, asked: Revoke, done: dict[str, Token]) -> dict[str, Token]:
        selected = self._tokens.select(asked.token, asked.agent, time.time())
        found = {key: token for key, token in selected.items() if key not in done}
        actions = (scopes.ISSUE,) if asked.release else (scopes.ISSUE, scopes.HALT)  # To release is to open access.
        actor = auth.require(request, *actions, agent=next(iter(found.values())).agent) if found else ""
        for key, token in found.items():
            if token.issuer:
                self._gate.store.bars.close(token.agent, Bar(time.time() + BARRED_FOR))
            self._tokens.revoke(key)
        if found or not done:
            records = ({"action": "revoked", **_record(token), "actor": actor} for token in found.values())
            await self._actions.close("token", records)
        return found

    async def list_admins(self, request: Request) -> Response:
        auth.require(request)
        return JSONResponse(
            {"admins": [{"name": admin.name, "scopes": admin.scopes} for _, admin in self._admins.items()]}
        )

    async def add_admin(self, request: Request) -> Response:
        actor, asked = auth.require(request), await read_body(request, NewAdmin)
        admin = Admin(
            checked("name", parse_agent, asked.name),
            tuple(checked("scopes", parse_scope, s) for s in asked.scopes),
        )
        for name in filter(None, map(team_in, admin.scopes)):
            checked("scopes", self._gate.policy.team, name)
        if admin.name == auth.ROOT.name or self._gate.store.admins_by_name.find(admin.name):
            raise HTTPException(409, f"There is already an admin token named {admin.name}. Choose another name.")
        secret, key = tokens.new_secret(_ADMIN_PREFIX)
        record = {"action": "admin_added", "name": admin.name, "scopes": admin.scopes, "actor": actor}
        await self._actions.open("token", record, ("admin", admin.name), partial(self._admins.open, {key: admin}))
        return JSONResponse({"name": admin.name, "scopes": admin.scopes, "token": secret}, 201)

    async def remove_admin(self, request: Request) -> Response:
        actor, name = auth.require(request), request.path_params["name"]
        by_name = self._gate.store.admins_by_name
        if not by_name.find(name):
            await self._gate.store.catch_up()  # It may have been added at another replica a moment ago.
        if not (keys := list(by_name.find(name))):
            if failure := self._gate.store.writer.failure:  # An earlier removal may still be unsaved.
                raise HTTPException(503, f"No admin token of that name is in force here. {failure}")
            raise HTTPException(404, "There is no admin token of that name. `egressgate admin list` shows them.")
        for key in keys:
            self._admins.close(key, None)
        await self._actions.close("token", [{"action": "admin_removed", "name": name, "actor": actor}])
        return JSONResponse({"removed": name})


def _describe(token: Token) -> Record:
    return {
        "id": token.id,
        "agent": token.agent,
        "principal": token.principal,
        "expires": format_time(token.expires),
        "rules": None if token.rules is None else sorted(token.rules),
        "only_hosts": None if token.only_hosts is None else sorted(token.only_hosts),
        "address": token.address,
        "container": token.container,
        "issuer": token.issuer,
        "revoked": token.revoked,
    }


def _record(token: Token) -> Record:
    return {"token": token.id} | {
        key: value for key, value in _describe(token).items() if value and key not in ("id", "revoked")
    }


class Handover(Struct, forbid_unknown_fields=True):
    token: str
    """The id of the sandbox's token."""
    client: str


def handover_route(gate: Gate, expect: Callable[[str], Path]) -> Route:
    async def handover(request: Request) -> Response:
        asked = await read_body(request, Handover)
        token = next(iter(gate.store.tokens.select(asked.token, None, time.time()).values()), None)
        auth.require(request, scopes.ISSUE, agent=token.agent if token else None)
        if token is None:
            raise HTTPException(409, "There is no such token. Issue one first.")
        client = checked("client", parse_address, asked.client)
        # An address is an identity, so nobody may choose one that a real client or another token has.
        if client not in NAMESPACED_CLIENTS or not (gate.store.shared or token.address == str(client)):
            raise HTTPException(400, f"`client` must be in {NAMESPACED_CLIENTS}, and be the token's own address.")
        gate.store.halts.note_address(token.agent, str(client))
        try:
            return JSONResponse({"socket": str(expect(str(client)))}, 201)
        except OSError as error:
            raise HTTPException(422, f"The proxy cannot make a socket in its state folder: {error.strerror}.") from None

    return Route("/handovers", handover, methods=["POST"])
