"""What the proxy has learnt from package registries, for all its clients: dates, redirects, and what is being read.

A page is known by its address and by the rule and the credential that fetched it. So an agent gets only what it could
have fetched itself. Nothing here comes from a request whose headers a sandbox chose.
"""

import asyncio
import hashlib
import re
import time
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Hashable, Mapping
from typing import Protocol
from urllib.parse import unquote

from msgspec import Struct
from msgspec.structs import replace

from egressgate.proxy.content.packages.index import IndexPage
from egressgate.proxy.gate.connection import Connection
from egressgate.proxy.gate.permit import Attempt
from egressgate.proxy.gate.request_permit import RequestPermit
from egressgate.proxy.http.messages import Headers, Response
from egressgate.proxy.policy.destination import Url
from egressgate.proxy.policy.package_routes import PackageRoute
from egressgate.proxy.policy.rules import Rule

type Dates = Mapping[str, float | None]
"""When each file that a page lists was published, if the page says."""
type Reader[T] = Callable[[RequestPermit, Response], Awaitable[T]]

_ROOM_FOR_DATES = 2**26
_FOR_A_PAGE, _FOR_A_DATE = 2**10, 110
"""Bytes of memory, beside the text."""
_LOOK_AGAIN = 5
"""Seconds. A file that its page lacked causes a fresh look only this long after the last."""
_MOST_REDIRECTS = 2**14
_ESCAPE, _DELIMITERS = re.compile("%[0-9A-Fa-f]{2}"), "%/?&=;#+"


class Fetch(Protocol):
    async def __call__[T](self, asker: Connection, url: Url, headers: Headers, read: Reader[T]) -> T:
        """GET a URL in a client's name, and return what `read` makes of the response. Raise `Refused`."""


class Page(Struct, frozen=True):
    url: Url
    accept: str
    audience: Hashable
    """It is equal for those to whom the registry would give the same page."""

    @classmethod
    def under(cls, rule: Rule, agent: str, url: Url, accept: str) -> "Page":
        return cls(url, accept, (rule.team, rule.id, rule.credentials, rule.approval and agent))


class ListedFile(Struct, frozen=True):
    """What a page says of one file."""

    is_listed: bool
    published: float | None

    @classmethod
    def of(cls, key: str, dates: Dates) -> "ListedFile":
        return cls(key in dates, dates.get(key))


class _Kept(Struct, frozen=True):
    dates: Dates
    weight: int
    read_at: float


class PageFetch(Struct, frozen=True):
    """One client's fetch of a page, for which others may wait."""

    page: Page
    client: Hashable
    result: asyncio.Future[IndexPage | None]


class Indexes:
    def __init__(self, fetch: Fetch) -> None:
        self.fetch = fetch
        self.readings: dict[Page, PageFetch] = {}
        self._kept: OrderedDict[Page, _Kept] = OrderedDict()
        self._weight = 0
        self._redirects: OrderedDict[bytes, tuple[str, PackageRoute]] = OrderedDict()

    # Dates. They never change, so they go only to make room, those that were used longest ago first.

    def listing(self, page: Page, key: str, *, needs_date: bool) -> ListedFile | None:
        """Return what is kept of a file, or None if its page should be read."""
        if (kept := self._kept.get(page)) is None:
            return None
        self._kept.move_to_end(page)
        listing = ListedFile.of(key, kept.dates)
        is_known = listing.published is not None if needs_date else listing.is_listed
        return listing if is_known or time.monotonic() < kept.read_at + _LOOK_AGAIN else None

    def keep(self, page: Page, dates: Dates) -> None:
        weight = _FOR_A_PAGE + len(page.url.path) + _FOR_A_DATE * len(dates) + sum(map(len, dates))
        if earlier := self._kept.pop(page, None):
            self._weight -= earlier.weight
        if weight <= _ROOM_FOR_DATES:
            self._kept[page] = _Kept(dates, weight, time.monotonic())
            self._weight += weight
        while self._weight > _ROOM_FOR_DATES:
            self._weight -= self._kept.popitem(last=False)[1].weight

    # Pages that are being read.

    def begin_reading(self, page: Page, client: Hashable) -> PageFetch:
        reading = self.readings[page] = PageFetch(page, client, asyncio.get_running_loop().create_future())
        return reading

    def end_reading(self, reading: PageFetch, index: IndexPage | None) -> None:
        reading.result.set_result(index)
        if self.readings.get(reading.page) is reading:
            del self.readings[reading.page]

    # Redirects. A registry may send a client to an address that does not say which file it is.

    def note_redirect(self, connection: Connection, index: str, url: Url, route: PackageRoute) -> None:
        key = _redirect_key(connection, url)
        self._redirects[key] = index, route
        self._redirects.move_to_end(key)
        if len(self._redirects) > _MOST_REDIRECTS:
            self._redirects.popitem(last=False)

    def redirected(self, connection: Connection, index: str, url: Url) -> PackageRoute | None:
        """Return the route of the request that the registry answered by sending this client to this URL."""
        noted = self._redirects.get(_redirect_key(connection, url)) if self._redirects else None
        return noted[1] if noted and noted[0] == index else None

    def with_sender(self, connection: Connection, attempt: Attempt) -> Attempt:
        """Add which registry has sent this client here, since several may keep their files on one host."""
        if not (self._redirects and attempt.http):
            return attempt
        url = Url("https" if attempt.secure else "http", attempt.destination, attempt.http.target)
        noted = self._redirects.get(_redirect_key(connection, url))
        return replace(attempt, http=replace(attempt.http, sent_by=noted[0])) if noted else attempt


def _redirect_key(connection: Connection, url: Url) -> bytes:
    """Clients differ in which characters of a Location they escape, but an escaped delimiter makes another URL.

    A signed URL is long, so only a digest is kept.
    """
    path = _ESCAPE.sub(_in_one_spelling, url.path)
    parts = (connection.client, connection.agent, url.scheme, str(url.destination), path)
    return hashlib.sha256(ascii(parts).encode()).digest()


def _in_one_spelling(escape: re.Match[str]) -> str:
    character = unquote(escape[0], "latin-1")
    return escape[0].upper() if character in _DELIMITERS else character
