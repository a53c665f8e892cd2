"""The route by which the owner of a sandbox with no network has the proxy listen inside it."""

import time
from collections.abc import Callable
from pathlib import Path

from msgspec import Struct
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from egressgate.proxy.admin import auth
from egressgate.proxy.admin.actions import checked, read_body
from egressgate.proxy.common.namespaced import NAMESPACED_CLIENTS
from egressgate.proxy.gate.gate import Gate
from egressgate.proxy.policy.destination import parse_address


class Handover(Struct, forbid_unknown_fields=True):
    token: str
    """The id of the sandbox's token."""
    client: str


def handover_route(gate: Gate, expect: Callable[[str], Path]) -> Route:
    async def handover(request: Request) -> Response:
        asked = await read_body(request, Handover)
        token = next(iter(gate.store.tokens.select(asked.token, None, time.time()).values()), None)
        auth.require(request, auth.ISSUE, agent=token.agent if token else None)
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
