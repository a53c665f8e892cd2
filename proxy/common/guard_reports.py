"""What a firewall guard tells the proxy, over the admin API."""

from enum import StrEnum, auto
from typing import Annotated

from msgspec import Meta, Struct

MAX_AGE = 5.0
"""The number of seconds for which a report is valid. The guard sends two a second."""

MOST_SIGHTINGS = 20

type Bridge = Annotated[str, Meta(pattern=r"\A[A-Za-z0-9_.-]{1,15}\Z")]
type Count = Annotated[int, Meta(ge=0, lt=2**63 - 1)]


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
    bridge: Bridge
    proxy: Annotated[str, Meta(max_length=300)]
    drift: list[Drift]
    """What is wrong now, after any repair."""
    sightings: list[DriftEvent]
    """The drift that was found since the last report that arrived."""
    dropped: Count
    """The number of packets dropped since that report."""


class Sightings(Struct, frozen=True):
    """The drift that someone found while starting a sandbox."""

    bridge: Bridge
    drift: Annotated[list[Drift], Meta(max_length=MOST_SIGHTINGS)]


class ReceivedReport(Struct, frozen=True):
    report: GuardReport
    age: float
