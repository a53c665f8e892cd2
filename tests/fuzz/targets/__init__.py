"""Importing a module here registers its targets."""

from tests.fuzz.target import TARGETS
from tests.fuzz.targets import content, http, listeners, names, packages, policies, records, redaction, sessions, units

__all__ = [
    "TARGETS",
    "content",
    "http",
    "listeners",
    "names",
    "packages",
    "policies",
    "records",
    "redaction",
    "sessions",
    "units",
]
