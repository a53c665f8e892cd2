"""What the readers of all indexes share.

A reader cuts a page into entries, one for each file or release, and keeps each as a view of the bytes that came. An
answer is a list of those views, so it costs little time and memory however large the page is.
"""

import io
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from datetime import UTC, datetime
from typing import Any
from urllib.parse import urljoin

import msgspec
from msgspec import Raw, Struct

from egressgate.proxy.content.errors import ContentTooLarge, Unreadable
from egressgate.proxy.policy.destination import parse_destination
from egressgate.proxy.policy.ecosystems import Ecosystem, version_key
from egressgate.proxy.policy.package_routes import PackageRoute, Registry
from egressgate.proxy.policy.packages import Package

type Keep = Callable[[Package], bool]
type PagePart = bytes | memoryview | Raw

NULL = Raw(b"null")
MAX_ENTRIES = 250_000
_ENTRY_WEIGHT = 1024
_PIECE = 2**16
_BYTES_FOR_A_VALUE, _ANY_VALUES = 8, 2**17
"""JSON whose values are smaller than this on average would take many times its size in memory. Real pages have 20."""
_YEAR_2000 = 946_684_800
_URL = re.compile(r"(https?)://([^/?#]*)([^#]*)")
_SURROGATE = re.compile(rb"\\(?:\\|ud[89ab]..\\ud[c-f]..|(ud[89a-f][0-9a-f]{2}))", re.IGNORECASE)


class Filtered(Struct, frozen=True):
    """An answer for one client."""

    content_type: str
    parts: list[PagePart]
    hidden: list[Package]
    """One for each version that lost something."""
    is_gone: bool = False
    """Whether one release or tag was asked for, and there is nothing to give."""

    @property
    def length(self) -> int:
        return sum(map(len, self.parts))

    def pieces(self) -> Iterator[bytes]:
        piece = bytearray()
        for part in self.parts:
            piece += part
            if len(piece) >= _PIECE:
                yield bytes(piece)
                piece.clear()
        if piece:
            yield bytes(piece)


class IndexPage:
    """One package's page. It does not change once it is read, so threads may share it."""

    def __init__(self, registry: Registry, route: PackageRoute, media_type: str, body: bytes) -> None:
        assert route.name
        self.dates: dict[str, float | None] = {}
        """When each file that it lists was published, by the key of the file's route. None is no date."""
        self._registry, self._name, self._media_type = registry, route.name, media_type
        self._url = f"{registry.origin}{route.page}"
        self._packages: list[Package] = []
        """What is known of each entry."""
        self._read(body)
        self.weight = 2 * len(body) + _ENTRY_WEIGHT * len(self._packages)
        """About the most bytes that it holds, once it has been given in both of its forms."""

    def filtered(self, route: PackageRoute, accept: str, keep: Keep) -> Filtered:
        """Return what a client that sent this Accept header is to get."""
        kept: list[int] = []
        hidden: dict[str | None, Package] = {}
        for number, package in enumerate(self._packages):
            if keep(package):
                kept.append(number)
            else:
                hidden.setdefault(package.version, package)
        return self._answer(route, accept, kept, list(hidden.values()))

    def _read(self, body: bytes) -> None:
        """Call `_add` for each entry. Leave out those whose download would be refused as nobody's."""
        raise NotImplementedError

    def _answer(self, route: PackageRoute, accept: str, kept: list[int], hidden: list[Package]) -> Filtered:
        """`kept` has the numbers of entries, in the order in which they were added."""
        raise NotImplementedError

    def _add(self, version: str, published: float | None, keys: Iterable[str | None]) -> None:
        if len(self._packages) >= MAX_ENTRIES:
            raise ContentTooLarge(f"it lists over {MAX_ENTRIES:,} files")
        self._packages.append(Package(self._name, version, published))
        for key in filter(None, keys):
            # Where two entries name one file, the older must not vouch for the newer.
            other = self.dates.get(key, published)
            self.dates[key] = None if other is None or published is None else max(other, published)

    def _route_of_link(self, link: str) -> PackageRoute | None:
        """Return the route that the download of a link would have, if it is a file of this package."""
        try:
            url = _URL.match(link) or _URL.match(urljoin(self._url, link))
            if url is None:
                return None
            destination = parse_destination(url[2].rpartition("@")[2], 80 if url[1] == "http" else 443)
        except ValueError:
            return None
        route = self._registry.route(destination, url[3].partition("?")[0])
        return route if route and route.file and route.name == self._name else None


def read_time(text: str | None) -> float | None:
    """Return a Unix time, or None for what is no date. A mirror that has none may write the year 1 or 1970."""
    try:
        moment = datetime.fromisoformat(text or "")
        seconds = (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()
    except (ValueError, OverflowError):
        return None
    return seconds if seconds >= _YEAR_2000 else None


def quality(accept: str, *media_types: str) -> float:
    """Return how much an Accept header wants any of these types by name, from 0 to 1."""
    best = 0.0
    for offer in accept.lower().split(","):
        media_type, _, parameters = offer.partition(";")
        if media_type.strip() in media_types:
            stated = re.search(r"\bq=(\d(?:\.\d+)?)", parameters)
            best = max(best, float(stated[1]) if stated else 1.0)
    return best


# JSON, a level at a time.


def decode[T](data: bytes | Raw, shape: type[T]) -> T:
    try:
        return msgspec.json.decode(data, type=shape)
    except (ValueError, RecursionError):
        raise Unreadable("it is not the JSON of an index") from None


def members(body: bytes) -> dict[str, Raw]:
    """Return the members of a whole page, unparsed."""
    if body.count(b",") > max(len(body) // _BYTES_FOR_A_VALUE, _ANY_VALUES):
        raise ContentTooLarge("its JSON has too many values for its size")
    try:
        return decode(body, dict[str, Raw])
    except Unreadable:
        # JavaScript writes half of a surrogate pair where it has cut a description short, and msgspec refuses that.
        return decode(_SURROGATE.sub(lambda escape: rb"\ufffd" if escape[1] else escape[0], body), dict[str, Raw])


def member[T](document: Mapping[str, Raw], key: str, shape: type[T]) -> T:
    if key not in document:
        raise Unreadable(f"it has no {key}")
    return decode(document[key], shape)


def text_of(raw: Raw | None) -> str:
    """Return a JSON string, or an empty one for anything else."""
    try:
        return decode(raw or NULL, str)
    except Unreadable:
        return ""


def encoded(value: Any) -> list[PagePart]:
    return [msgspec.json.encode(value)]


def json_array(items: Iterable[PagePart]) -> list[PagePart]:
    parts: list[PagePart] = []
    for item in items:
        parts += b",", item
    return [b"[", *parts[1:], b"]"]


def json_object(items: Iterable[tuple[str, PagePart | list[PagePart]]]) -> list[PagePart]:
    parts: list[PagePart] = []
    for key, value in items:
        parts += b",", msgspec.json.encode(key) + b":", *(value if isinstance(value, list) else (value,))
    return [b"{", *parts[1:], b"}"]


class _Crate(Struct):
    vers: str
    pubtime: Raw = NULL


class _Lines(IndexPage):
    def _read(self, body: bytes) -> None:
        self._lines: list[bytes] = []
        for line in filter(bytes.strip, io.BytesIO(body)):
            version, published = self._release(line)
            if version_key(self._registry.ecosystem, version) is not None:  # The clients skip the others too.
                self._add(version, published, [version])
                self._lines.append(line)

    def _release(self, line: bytes) -> tuple[str, float | None]:
        raise NotImplementedError

    def _answer(self, route: PackageRoute, accept: str, kept: list[int], hidden: list[Package]) -> Filtered:
        return Filtered("text/plain; charset=utf-8", [self._lines[number] for number in kept], hidden)


class CargoIndex(_Lines):
    def _release(self, line: bytes) -> tuple[str, float | None]:
        crate = decode(line, _Crate)
        return crate.vers, read_time(text_of(crate.pubtime))


class GoList(_Lines):
    """A time may follow a version. It is the commit's, which its author chose, so it is not read."""

    def _release(self, line: bytes) -> tuple[str, float | None]:
        return line.split(maxsplit=1)[0].decode(errors="replace"), None


class GoLatest(IndexPage):
    """The one version that go falls back on when a module's list has none."""

    def _read(self, body: bytes) -> None:
        version = member(members(body), "Version", str)
        if version_key(Ecosystem.GO, version) is None:
            raise Unreadable("its version is not one of Go's")
        self._add(version, None, [version])
        self._body = body

    def _answer(self, route: PackageRoute, accept: str, kept: list[int], hidden: list[Package]) -> Filtered:
        return Filtered("application/json", [self._body] if kept else [], hidden, is_gone=not kept)
