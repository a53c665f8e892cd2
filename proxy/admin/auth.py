"""Who is calling the API, and what they may do. Whoever starts sandboxes need not be able to approve their requests.

Another site's page never has the token. But by pointing its own name at this listener (DNS rebinding) it could read the
open routes, and /metrics names the rules in use. Programs may use any name, so only browsers are held to listed ones.
"""

import re
from collections.abc import Callable, Collection

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import Request

from egressgate.proxy.access.scopes import ALL, ISSUE, REPORT, Reach, reach_of
from egressgate.proxy.access.store.store import Admin
from egressgate.proxy.access.store.tokens import key_of
from egressgate.proxy.policy.agents import ANONYMOUS
from egressgate.proxy.policy.destination import Host, Malformed, parse_host, split_authority

ROOT = Admin("admin", (ALL,))
"""Whoever has the token in the state folder."""
GUARD = Admin("guard", (REPORT,))
"""Whoever has the guard's token, which is in the state folder too."""

# Not "Mozilla", which PowerShell and many monitors also claim to be.
_ENGINE = re.compile(r"AppleWebKit/|Gecko/")


def key_in(authorization: str) -> str:
    """Return the key under which this header's token is stored, if it is one of ours."""
    scheme, _, token = authorization.partition(" ")
    return key_of(token.strip()) if scheme.lower() == "bearer" else ""


def caller(request: Request) -> Admin:
    """Look the token up each time, so that its removal stops even a request that has begun."""
    find: Callable[[], Admin | None] = request.scope["admin"]
    if (admin := find()) is None:
        error = "Send an admin token as `Authorization: Bearer TOKEN`. One is in the state folder, in admin-token."
        raise HTTPException(401, error, {"WWW-Authenticate": "Bearer"})
    return admin


def only_reports(admin: Admin) -> bool:
    return set(admin.scopes) == {REPORT}


def reach_if_any(request: Request, *actions: str) -> Reach | None:
    return reach_of(caller(request).scopes, actions, request.scope["teams"]())


def reach(request: Request, *actions: str) -> Reach:
    """Return the agents for which the caller may do any of these things. Refuse a caller with no scope for them."""
    if (found := reach_if_any(request, *actions)) is None:
        raise _forbidden(request, [f"{ISSUE}:PATTERN" if action == ISSUE else action for action in actions])
    return found


def require(request: Request, *actions: str, agent: str | None = None) -> str:
    """Return the caller's name, if it may do one of these things for the agent, or with none named, for everyone.

    With no action, it must have the scope `all`.
    """
    if not ((found := reach_if_any(request, *actions)) and found.has(agent)):
        is_named = agent not in (None, ANONYMOUS, "*")
        raise _forbidden(request, [f"{action}:{agent}" if is_named else action for action in actions])
    return caller(request).name


def _forbidden(request: Request, scopes: list[str]) -> HTTPException:
    needed = " or ".join(scope for scope in scopes if scope != ISSUE) or ALL
    return HTTPException(403, f"The admin token {caller(request).name} may not do this: it needs the scope {needed}.")


def is_browser(headers: Headers) -> bool:
    """A rebinding page's GET is same-origin and over plain HTTP, so it has neither Origin nor Sec-Fetch-Site."""
    return "Origin" in headers or "Sec-Fetch-Site" in headers or bool(_ENGINE.search(headers.get("User-Agent", "")))


def is_own_host(headers: Headers, listed: Collection[Host]) -> bool:
    """Whether the request came under a host that no stranger's DNS can lead here."""
    try:
        host = parse_host(split_authority(headers.get("Host", ""))[0])
    except Malformed:
        return False
    return not isinstance(host, str) or host == "localhost" or host in listed


def is_cross_site(headers: Headers) -> bool:
    """Another port of the same host is another site here: a sandbox's preview may well be served on one."""
    if site := headers.get("Sec-Fetch-Site"):
        return site not in ("same-origin", "none")
    origin = headers.get("Origin")
    return origin is not None and origin.partition("://")[2].lower() != headers.get("Host", "").lower()
