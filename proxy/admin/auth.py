"""Who is calling the API, and what they may do. Whoever starts sandboxes need not be able to approve their requests."""

from collections.abc import Callable

from starlette.exceptions import HTTPException
from starlette.requests import Request

from egressgate.proxy.identity.scopes import ALL, APPROVE, ISSUE, READ, REPORT, parse_scope
from egressgate.proxy.policy.agents import matches
from egressgate.proxy.store.store import Admin
from egressgate.proxy.store.tokens import key_of

__all__ = ["APPROVE", "READ", "REPORT", "parse_scope"]

ROOT = Admin("admin", (ALL,))
"""Whoever has the token in the state folder."""
GUARD = Admin("guard", (REPORT,))
"""Whoever has the guard's token, which is in the state folder too."""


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


def may(admin: Admin, *scopes: str, agent: str | None = None) -> bool:
    """Whether it has any of these scopes, or may issue tokens for `agent`."""
    issuing = (scope.removeprefix(ISSUE) for scope in admin.scopes if scope.startswith(ISSUE))
    return bool({ALL, *scopes} & set(admin.scopes)) or any(matches(agent, pattern) for pattern in issuing)


def only_reports(admin: Admin) -> bool:
    return set(admin.scopes) == {REPORT}


def require(request: Request, *scopes: str, agent: str | None = None) -> str:
    """The caller's name, which is the `actor` of what it does."""
    if not may(admin := caller(request), *scopes, agent=agent):
        needed = " or ".join([*scopes, *([f"{ISSUE}{agent}"] if agent else [])]) or ALL
        raise HTTPException(403, f"The admin token {admin.name} may not do this: it needs the scope {needed}.")
    return admin.name
