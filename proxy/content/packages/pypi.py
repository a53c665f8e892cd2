"""PyPI's pages: the simple API in JSON and in HTML, and the JSON API that Poetry reads.

Each file has its own date, since an owner can add a wheel to an old version. A file is known by its address, as its
download will be, whatever the page calls it.
"""

import html
import re
from collections.abc import Iterable, Mapping
from functools import cached_property
from urllib.parse import unquote, urljoin

from msgspec import Raw, Struct, field

from egressgate.proxy.content.errors import Unreadable
from egressgate.proxy.content.packages.index import (
    Filtered,
    IndexPage,
    PagePart,
    decode,
    encoded,
    json_array,
    json_object,
    member,
    members,
    quality,
    read_time,
)
from egressgate.proxy.policy.ecosystems import Ecosystem, version_key
from egressgate.proxy.policy.package_routes import PackageRoute
from egressgate.proxy.policy.packages import Package

SIMPLE_JSON, SIMPLE_HTML = "application/vnd.pypi.simple.v1+json", "application/vnd.pypi.simple.v1+html"
_JSON_TYPES = (SIMPLE_JSON, "application/vnd.pypi.simple.latest+json")
_HTML_TYPES = (SIMPLE_HTML, "application/vnd.pypi.simple.latest+html")
_TAG = re.compile(
    rb"""<!--.*?(?:-->|\Z)|<(a|base|meta)\s((?:[^>=]+|=\s*"[^"]*"?|=\s*'[^']*'?|=)*+)""", re.DOTALL | re.IGNORECASE
)
"""Whatever it starts on it matches, so no text is searched twice."""
_ATTRIBUTE = re.compile(r"""([^\s=/]+)(?:\s*=\s*(?:"([^"]*)"?|'([^']*)'?|(\S*)))?""")
_KEPT_ATTRIBUTE = re.compile(r"href|name|content|data-[a-z-]+")
_REFERENCE = re.compile(r"&#?\w{1,32};")
_MAX_TAG = 2**16


class _File(Struct):
    """What the filter reads of a file's entry, in either API."""

    url: str
    upload_time: str | None = field(default=None, name="upload-time")
    upload_time_iso_8601: str | None = None


class _Link(Struct, rename="kebab"):
    """What the HTML form says of a file."""

    url: str
    hashes: dict[str, str] | None = None
    requires_python: str | None = None
    yanked: bool | str | None = None
    core_metadata: bool | dict[str, str] | None = None
    dist_info_metadata: bool | dict[str, str] | None = None
    upload_time: str | None = None
    provenance: str | None = None

    def attributes(self) -> dict[str, str]:
        metadata = self.core_metadata or self.dist_info_metadata
        digest = _digest(metadata) if isinstance(metadata, dict) else None
        fragment = None if "#" in self.url else _digest(self.hashes or {})
        attributes = {
            "href": f"{self.url}#{fragment}" if fragment else self.url,
            "data-requires-python": self.requires_python,
            "data-yanked": "" if self.yanked is True else self.yanked or None,
            "data-core-metadata": (digest or "true") if metadata else None,
            "data-dist-info-metadata": (digest or "true") if metadata else None,
            "data-upload-time": self.upload_time,
            "data-provenance": self.provenance,
        }
        return {name: value for name, value in attributes.items() if value is not None}


class _Files(IndexPage):
    def _add_file(self, url: str, upload_time: str | None) -> bool:
        """Return whether the link is to a file of this package, and so became an entry."""
        # Under folders that have no route, a file may still be allowed by another rule. Its name then says what it is.
        route = self._route_of_link(url)
        named = route or self._route_of_link(_file_name(url))
        if named and named.version:
            self._add(named.version, read_time(upload_time), [named.file, route.key if route else None])
        return named is not None

    def _add_json(self, entry: Raw) -> bool:
        file = decode(entry, _File)
        return self._add_file(file.url, file.upload_time or file.upload_time_iso_8601)

    def _versions_of(self, kept: Iterable[int]) -> set[object]:
        spellings = {self._packages[number].version for number in kept}
        return {version_key(Ecosystem.PYPI, version) for version in spellings if version}

    def _html(self, accept: str, head: Iterable[bytes], links: Iterable[bytes], hidden: list[Package]) -> Filtered:
        is_typed = quality(accept, *_HTML_TYPES) > quality(accept, "text/html")
        title = f'<!DOCTYPE html>\n<html><head><meta charset="utf-8"><title>Links for {self._name}</title>\n'
        parts: list[PagePart] = [title.encode(), *head, b"</head><body>\n", *links, b"</body></html>\n"]
        return Filtered(f"{SIMPLE_HTML if is_typed else 'text/html'}; charset=utf-8", parts, hidden)


class JsonPage(_Files):
    def _read(self, body: bytes) -> None:
        self._members = members(body)
        self._files = list(filter(self._add_json, member(self._members, "files", list[Raw])))
        versions = member(self._members, "versions", list[str]) if "versions" in self._members else []
        self._versions = {version: version_key(Ecosystem.PYPI, version) for version in versions}

    def _answer(self, route: PackageRoute, accept: str, kept: list[int], hidden: list[Package]) -> Filtered:
        wish = quality(accept, *_JSON_TYPES)
        if not wish or wish < quality(accept, *_HTML_TYPES, "text/html"):
            return self._html(accept, (), map(self._links.__getitem__, kept), hidden)
        changes = {"files": json_array(self._files[number] for number in kept)}
        if self._versions:
            left = self._versions_of(kept)
            changes["versions"] = encoded([version for version, key in self._versions.items() if key in left])
        return Filtered(SIMPLE_JSON, json_object((self._members | changes).items()), hidden)

    @cached_property
    def _links(self) -> list[bytes]:
        return [_anchor(decode(entry, _Link).attributes()) for entry in self._files]


class HtmlPage(_Files):
    """The page is written afresh from the links that were read, so no client can find a link that was not judged."""

    def _read(self, body: bytes) -> None:
        self._head: list[bytes] = []
        self._links: list[bytes] = []
        has_base = False
        for tag in _TAG.finditer(body):
            name = (tag[1] or b"").lower()
            attributes = _attributes(tag[2]) if name else {}
            if name == b"a" and "href" in attributes:
                if self._add_file(attributes["href"], attributes.get("data-upload-time")):
                    self._links.append(_anchor(attributes))
            elif name == b"meta" and attributes.get("name", "").startswith("pypi:") and not self._links:
                self._head.append(f"<meta{_written(attributes)}>\n".encode())
            elif name == b"base" and "href" in attributes and not (has_base or self._links):
                has_base = True
                self._head.append(f"<base{_written(attributes)}>\n".encode())
                try:
                    self._url = urljoin(self._url, attributes["href"])
                except ValueError:
                    raise Unreadable("its base is not a URL") from None

    def _answer(self, route: PackageRoute, accept: str, kept: list[int], hidden: list[Package]) -> Filtered:
        return self._html(accept, self._head, map(self._links.__getitem__, kept), hidden)


class ProjectJson(_Files):
    """`info` and `urls` are about one version. A project's page has the files of every version too, as `releases`."""

    def _read(self, body: bytes) -> None:
        self._members = members(body)
        self._info = member(self._members, "info", dict[str, Raw])
        self._version = member(self._info, "version", str)
        if "releases" in self._members:
            releases = member(self._members, "releases", dict[str, list[Raw]])
        else:
            releases = {self._version: member(self._members, "urls", list[Raw])}
        self._files = [(release, file) for release, files in releases.items() for file in filter(self._add_json, files)]
        self._is_for_one_version = not self._url.endswith(f"/pypi/{self._name}/json")

    def _answer(self, route: PackageRoute, accept: str, kept: list[int], hidden: list[Package]) -> Filtered:
        releases: dict[str, list[Raw]] = {}
        for release, file in map(self._files.__getitem__, kept):
            releases.setdefault(release, []).append(file)
        version, changes = self._version, {}
        if version not in releases:
            newest = None if self._is_for_one_version else _newest(releases)
            if newest is None:
                own = [package for package in hidden if package.version == version]
                return Filtered("application/json", [], own if self._is_for_one_version else hidden, is_gone=True)
            # What the hidden version needs says nothing of this one. A null sends clients to the file's own metadata.
            version, unknown = newest, {"requires_dist": None, "requires_python": None}
            changes["info"] = encoded(self._info | unknown | {"version": version})
        changes["urls"] = json_array(releases[version])
        if "releases" in self._members:
            changes["releases"] = json_object((release, json_array(files)) for release, files in releases.items())
        return Filtered("application/json", json_object((self._members | changes).items()), hidden)


def _newest(versions: Iterable[str]) -> str | None:
    """Return the highest final release, or else the highest of all."""
    keys = {version: version_key(Ecosystem.PYPI, version) for version in versions}
    ranks = {version: (not key.is_prerelease, key) for version, key in keys.items() if key is not None}
    return max(ranks, key=ranks.__getitem__, default=None)


def _file_name(url: str) -> str:
    return url.partition("#")[0].partition("?")[0].rpartition("/")[2]


def _digest(hashes: Mapping[str, str]) -> str | None:
    name = "sha256" if "sha256" in hashes else next(iter(hashes), None)
    return f"{name}={hashes[name]}" if name else None


def _attributes(tag: bytes) -> dict[str, str]:
    if len(tag) > _MAX_TAG:
        raise Unreadable("one of its tags does not end")
    attributes: dict[str, str] = {}
    for name, *spellings in _ATTRIBUTE.findall(tag.decode(errors="replace")):
        if _KEPT_ATTRIBUTE.fullmatch(name.lower()):
            # In an attribute, a reference needs its semicolon: `&copy=1` is part of a query.
            value = _REFERENCE.sub(lambda reference: html.unescape(reference[0]), "".join(spellings))
            attributes.setdefault(name.lower(), value)
    return attributes


def _written(attributes: Mapping[str, str]) -> str:
    return "".join(f' {name}="{html.escape(value)}"' for name, value in attributes.items())


def _anchor(attributes: Mapping[str, str]) -> bytes:
    return f"<a{_written(attributes)}>{html.escape(unquote(_file_name(attributes['href'])))}</a><br>\n".encode()
