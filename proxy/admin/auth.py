"""Who is calling the API, and what they may do. Whoever starts sandboxes need not be able to approve their requests."""

from collections.abc import Mapping

from starlette.exceptions import HTTPException
from starlette.requests import Request

from proxy.policy.agents import matches, parse_agent_pattern
from proxy.store.store import Admin, Store
from proxy.store.tokens import key_of

READ, APPROVE, ISSUE, REPORT, ALL = "read", "approve", "issue:", "report", "all"
ROOT = Admin("admin", (ALL,))
"""Whoever has the token in the state folder."""
GUARD = Admin("guard", (REPORT,))
"""Whoever has the guard's token, which is in the state folder too."""


def parse_scope(text: str) -> str:
    if text.startswith(ISSUE):
        return ISSUE + parse_agent_pattern(text.removeprefix(ISSUE))
    if text not in (READ, APPROVE, REPORT, ALL):
        raise ValueError(f"a scope is {READ}, {APPROVE}, {ISSUE}PATTERN, {REPORT} or {ALL}")
    return text


def authenticate(authorization: str, built_in: Mapping[str, Admin], store: Store) -> Admin | None:
    """Return who this header names. `built_in` holds the tokens that are in files, by their keys."""
    scheme, _, token = authorization.partition(" ")
    if scheme.lower() != "bearer":
        return None
    key = key_of(token.strip())
    return built_in.get(key) or store.admins.get(key)


def caller(request: Request) -> Admin:
    admin: Admin = request.scope["admin"]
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
