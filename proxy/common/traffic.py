"""The sum of one sandbox's traffic, as the admin API gives it to whoever started the sandbox."""

from msgspec import Struct

MOST_HOSTS = 100
MOST_HIDDEN = 100
MOST_ROUTES = 5
"""This many routes are kept for one destination and reason."""


class RefusedRoute(Struct, kw_only=True):
    host: str
    port: int | None
    reason: str
    route: str
    """The method and the path, as in `POST /v1/files`."""
    may_be_allowed: bool
    """Whether a rule for this route alone would let it through."""
    has_credential: bool
    """Whether the rule that refused it adds a secret."""
    label: str | None
    last: float


class Traffic(Struct, kw_only=True):
    hosts: list[str] = []
    """The hosts with which bytes were exchanged, up to `MOST_HOSTS`."""
    tokens: int = 0
    tokens_estimated: bool = False
    """Whether some response did not say how many tokens it used."""
    redacted: list[str] = []
    """The kinds of secret that were overwritten."""
    hidden: dict[str, str] = {}
    """Why each NAME@VERSION was left out of a registry's index. These are the last `MOST_HIDDEN`, the latest first."""
    refused_routes: list[RefusedRoute] = []
    approvals: dict[str, str] = {}
    """The destination of each entry that waits for a person, by its id."""
