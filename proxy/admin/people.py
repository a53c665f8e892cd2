"""People who use the admin API with a token from a listed issuer, and the console's way of getting one.

The browser keeps the state of a sign-in, so it makes no difference which replica it comes back to.
"""

import time
from collections.abc import Callable
from typing import Annotated

import msgspec
from msgspec import Meta, Struct
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from egressgate.proxy.access.federation import Discovery, Federation, NotTrusted
from egressgate.proxy.access.issuers import Issuer, fill
from egressgate.proxy.access.store.store import Admin
from egressgate.proxy.admin.auth import is_cross_site
from egressgate.proxy.common.rates import RateLimit
from egressgate.proxy.common.text import printable
from egressgate.proxy.common.workers import Busy, Workers
from egressgate.proxy.net.client import CallFailed, client_login
from egressgate.proxy.policy.destination import parse_issuer_url

_MAX_BODY = 2**14

type _Text = Annotated[str, Meta(min_length=1, max_length=4096)]


class _Code(Struct, forbid_unknown_fields=True):
    code: _Text
    verifier: _Text
    nonce: _Text
    redirect_uri: _Text


class _Tokens(Struct):
    id_token: str


class People:
    def __init__(self, federation: Federation) -> None:
        self._federation = federation
        self._thread, self._rate = Workers("signing in", threads=2, backlog=8), RateLimit(20, 1)
        self.routes = [Route("/sign-in", self._sign_in, methods=["GET", "POST"])]

    async def find(self, token: str, nonce: str | None = None) -> Callable[[], Admin | None]:
        """Check a token, and return what gives its person for as long as it and its issuer's entry hold."""
        try:
            entry, claims = await self._federation.verify(token, as_person=True)
            if nonce and claims.get("nonce") != nonce:
                raise NotTrusted("it is from another sign-in")
            person = Admin(printable(fill(entry.name, claims), 200), entry.scopes_for(claims))
        except ValueError as error:
            raise HTTPException(401, f"The token is not accepted: {error}.", {"WWW-Authenticate": "Bearer"}) from None
        except CallFailed as error:
            raise HTTPException(503, f"The token cannot be checked: {error}.") from None
        return lambda: person if time.time() < claims["exp"] and entry in self._federation.issuers else None

    async def _sign_in(self, request: Request) -> Response:
        try:
            answer = await (self._describe() if request.method == "GET" else self._redeem(request))
        except HTTPException as error:
            return JSONResponse({"error": error.detail}, error.status_code)
        except (CallFailed, Busy, OSError, ValueError) as error:
            return JSONResponse({"error": f"Signing in failed: {str(error).rstrip('.')}."}, 502)
        return JSONResponse(answer, headers={"Cache-Control": "no-store"})

    async def _describe(self) -> dict[str, str]:
        if not (found := await self._provider()):
            return {}
        entry, discovery = found
        assert entry.sign_in
        url = parse_issuer_url(discovery.authorization_endpoint)
        return {"issuer": entry.keys.issuer, "url": url, "client_id": entry.audience, "scope": entry.sign_in.scope}

    async def _redeem(self, request: Request) -> dict[str, str]:
        length = 0 if "Transfer-Encoding" in request.headers else int(request.headers.get("Content-Length", 0))
        if is_cross_site(request.headers) or not 0 < length <= _MAX_BODY:
            raise HTTPException(403, "Only the console signs in here.")
        if not self._rate.allows(request.client and request.client.host):
            raise HTTPException(429, "There have been too many sign-ins from this address. Try again in a moment.")
        try:
            given = msgspec.json.decode(await request.body(), type=_Code)
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise HTTPException(400, f"Bad request body: {error}.") from None
        if not (found := await self._provider()):
            raise HTTPException(404, "No issuer has `sign_in`.")
        token = await self._thread.run(self._trade, given, *found)
        await self.find(token, given.nonce)
        return {"token": token}

    def _trade(self, given: _Code, entry: Issuer, discovery: Discovery) -> str:
        form = {"grant_type": "authorization_code", "code": given.code, "code_verifier": given.verifier}
        form["redirect_uri"] = given.redirect_uri
        file = entry.sign_in and entry.sign_in.client_secret_file
        headers = client_login(entry.audience, file.read_text("utf-8-sig").strip()) if file else {}
        if not headers:  # Okta refuses a client that names itself in both places.
            form["client_id"] = entry.audience
        url = parse_issuer_url(discovery.token_endpoint)
        return self._federation.calls.json(url, _Tokens, form=form, headers=headers, ca=entry.keys.ca).id_token

    async def _provider(self) -> tuple[Issuer, Discovery] | None:
        if not (entry := next((each for each in self._federation.issuers if each.sign_in), None)):
            return None
        keys = self._federation.keys[entry.keys]
        await keys.find(None, entry.algorithms[0])
        if not keys.discovery:
            raise CallFailed("`sign_in` needs the issuer's discovery document. Remove `keys_url` and `keys_file`")
        return entry, keys.discovery
