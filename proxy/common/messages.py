"""What the proxy and its callers tell each other: a sandbox's traffic, a guard's reports, and a token's exchange."""

from enum import StrEnum, auto
from ipaddress import IPv6Network
from typing import Annotated

from msgspec import Meta, Struct

EXCHANGE_PATH = "/.well-known/egressgate/token"
RENEW_HEADER = "Egressgate-Renew"

NAMESPACED_CLIENTS = IPv6Network("100::/64")
"""Packets to this prefix are discarded (RFC 6666), so no real client can connect from it."""

MOST_HOSTS = 100
MOST_HIDDEN = 100
MOST_ROUTES = 5
"""This many routes are kept for one destination and reason."""

MAX_AGE = 5.0
"""The number of seconds for which a report is valid. The guard sends two a second."""

MOST_SIGHTINGS = 20

type BridgeName = Annotated[str, Meta(pattern=r"\A[A-Za-z0-9_.-]{1,15}\Z")]
type PacketCount = Annotated[int, Meta(ge=0, lt=2**63 - 1)]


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


class DriftKind(StrEnum):
    RULES_MISSING = auto()
    RULES_ALTERED = auto()
    NOT_FIRST = auto()
    BRIDGE_FILTERING_OFF = auto()
    BRIDGE_MISSING = auto()
    NETWORK_OPEN = auto()
    SECOND_NETWORK = auto()
    CAPABILITY = auto()
    RESOLVER = auto()
    UNBOUND_GUEST = auto()
    UNKNOWN = auto()


class Drift(Struct, frozen=True):
    """One way in which containment is not as it should be."""

    kind: DriftKind
    detail: Annotated[str, Meta(max_length=2000)]


class DriftEvent(Struct, frozen=True):
    drift: Drift
    repaired: bool
    time: Annotated[str, Meta(max_length=40)]


class GuardReport(Struct, frozen=True):
    bridge: BridgeName
    proxy: Annotated[str, Meta(max_length=300)]
    drift: list[Drift]
    """What is wrong now, after any repair."""
    sightings: list[DriftEvent]
    """The drift that was found since the last report that arrived."""
    dropped: PacketCount
    """The number of packets dropped since that report."""


class Sightings(Struct, frozen=True):
    """The drift that someone found while starting a sandbox."""

    bridge: BridgeName
    drift: Annotated[list[Drift], Meta(max_length=MOST_SIGHTINGS)]


class ReceivedReport(Struct, frozen=True):
    report: GuardReport
    age: float
