"""An operation: one thing that a request's content asks an origin to do, such as to push a ref or to call a tool."""

import math
import re
from collections.abc import Sequence
from contextlib import suppress
from enum import StrEnum, auto

from msgspec import Struct

from egressgate.proxy.common.text import printable
from egressgate.proxy.common.units import parse_duration
from egressgate.proxy.policy.destination import Malformed, parse_host, parse_url

MAX_SHOWN = 255
_PLAIN_URL = re.compile(r"https?://[A-Za-z0-9.:\[\]_-]+(?:[/?#][^\x00-\x1f\x7f\\]*)?", re.IGNORECASE)


class OperationKind(StrEnum):
    FETCH = auto()
    PUSH = auto()
    DELETE = auto()
    PUSH_OPTION = auto()
    QUERY = auto()
    MUTATION = auto()
    SUBSCRIPTION = auto()
    OWN_MUTATION = auto()
    """A mutation of something that this agent created. Its name is MUTATION.ARGUMENT, where the argument is the id."""
    FIELD = auto()
    """A field of GraphQL, at any depth."""
    TOOL = auto()
    RESOURCE = auto()
    PROMPT = auto()
    METHOD = auto()
    """A method of MCP that no list can allow."""
    MODEL = auto()
    HOSTED_TOOL = auto()
    URL = auto()
    """A URL that a model's provider would fetch. Its name is only the host and the port."""
    DOMAIN = auto()
    """A domain in which, and below which, a model's provider may fetch any URL."""
    STORED_ID = auto()
    """The id of a file, a response or the like at a model's provider, which this agent was not given."""
    PACKAGE = auto()
    """A release, as NAME@VERSION, or a package's page in a registry's index, as NAME."""


class Operation(Struct, frozen=True):
    kind: OperationKind
    name: str
    repository: str | None = None
    """The repository that is pushed to, if that is known."""
    path: str = "/"
    """A URL's path and query. They are judged and never recorded."""
    arguments: str | None = ""
    """A tool's arguments as JSON, which only an approver sees. None means that they are too long to show."""

    @property
    def spelling(self) -> str:
        """Return it as `parse_operation` reads it."""
        return f"{self.kind}:{self.name}"

    def __str__(self) -> str:
        # A resource is a URI, whose query may hold anything.
        return self.spelling.partition("?")[0] if self.kind is OperationKind.RESOURCE else self.spelling


def summarise(operations: Sequence[Operation]) -> str | None:
    """Name the operations for a record, escaped and cut short."""
    return printable(", ".join(dict.fromkeys(map(str, operations[:MAX_SHOWN]))), MAX_SHOWN) or None


def fetch_of(url: str) -> Operation:
    """Return a provider's fetch of a URL. Raise `Malformed` unless every parser would find the same host in it."""
    if not _PLAIN_URL.fullmatch(url):
        raise Malformed("a URL must be plain http or https, with an ASCII host and no user name or backslash")
    parsed = parse_url(url)
    return Operation(OperationKind.URL, str(parsed.destination), path=parsed.path.partition("#")[0])


def split_age(name: str) -> tuple[str, float]:
    """Split a package that a person asks about from its age in seconds. With none given, it is as old as can be."""
    package, _, rest = name.partition(" ")
    key, _, age = rest.strip().partition("=")
    with suppress(ValueError):
        if not rest or (key == "age" and age[-1:].isalpha()):
            return package, parse_duration(age) if rest else math.inf
    raise Malformed('write package:NAME or package:NAME@VERSION, and give an age as in "package:left@1.0.0 age=2h"')


def parse_operation(text: str) -> Operation:
    kind, _, name = text.partition(":")
    kind, name = kind.strip().lower(), name.strip()
    if kind not in OperationKind or not name:
        raise Malformed(f"write KIND:NAME, such as push:refs/heads/main. The kinds are {', '.join(OperationKind)}")
    if kind in (OperationKind.PUSH, OperationKind.DELETE) and not name.startswith("refs/"):
        raise Malformed(f"write the whole ref, such as {kind}:refs/heads/main")
    if kind == OperationKind.PACKAGE:
        split_age(name)
    if kind == OperationKind.URL:
        return fetch_of(name if "://" in name else f"https://{name}")
    return Operation(OperationKind(kind), str(parse_host(name)) if kind == OperationKind.DOMAIN else name)
