"""npm's document of a package, in its full and its abbreviated form.

Only the full form has dates, so the abbreviated one is made from it. A tag whose version is hidden moves down to the
nearest version of the same kind, never up and never by date, since the last one published may be another platform's.
"""

import re
from bisect import bisect
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property

import msgspec
from msgspec import Raw, Struct

from egressgate.proxy.content.errors import Unreadable
from egressgate.proxy.content.packages.index import (
    NULL,
    Filtered,
    IndexPage,
    PagePart,
    decode,
    encoded,
    json_object,
    member,
    members,
    quality,
    read_time,
    text_of,
)
from egressgate.proxy.policy.ecosystems import Ecosystem, Semver, version_key
from egressgate.proxy.policy.package_routes import ALL_TAGS, PackageRoute
from egressgate.proxy.policy.packages import Package

_FULL, _ABBREVIATED = "application/json", "application/vnd.npm.install-v1+json"
_FOR_INSTALLING = (
    *("name", "version", "deprecated", "dist", "bin", "directories", "engines", "funding", "cpu", "os", "libc"),
    *("dependencies", "optionalDependencies", "devDependencies", "peerDependencies", "peerDependenciesMeta"),
    *("acceptDependencies", "bundleDependencies", "bundledDependencies", "_hasShrinkwrap", "hasInstallScript"),
)
_INSTALL_SCRIPTS = ("preinstall", "install", "postinstall")
_OTHER_LISTS = ("stagedVersions", "policyRestrictions")
"""npm picks from these too."""
_COUNTER = re.compile(r"\A(?:\d+|g?[0-9a-f]{6,}|(alpha|beta|rc|pre|dev|next|canary)\d+)\Z")
"""A word of a prerelease that changes from one to the next: a number, a commit, or the number in `beta2`."""


class _Dist(Struct):
    tarball: str = ""


class _Manifest(Struct):
    dist: _Dist = msgspec.field(default_factory=_Dist)
    deprecated: Raw = NULL


class _Version(Struct):
    text: str
    order: Semver
    is_deprecated: bool
    manifest: Raw


class NpmDocument(IndexPage):
    def _read(self, body: bytes) -> None:
        self._members = {key: value for key, value in members(body).items() if key not in _OTHER_LISTS}
        if "versions" not in self._members and "time" not in self._members:  # An unpublished package has only `time`.
            raise Unreadable("it has no versions")
        self._times, self._tags = self._optional("time"), self._optional("dist-tags")
        self._versions: list[_Version] = []
        for text, raw in self._optional("versions").items():
            order, manifest = version_key(Ecosystem.NPM, text), _Manifest()
            if order is None:
                continue
            with suppress(Unreadable):  # One author's odd manifest must not take the other versions with it.
                manifest = decode(raw, _Manifest)
            tarball = self._route_of_link(manifest.dist.tarball)
            self._add(text, read_time(text_of(self._times.get(text))), [text, tarball.key if tarball else None])
            is_deprecated = bytes(manifest.deprecated) not in (b"null", b"false", b'""')
            self._versions.append(_Version(text, order, is_deprecated, raw))

    def _optional(self, key: str) -> dict[str, Raw]:
        return {} if self._members.get(key, NULL) == NULL else member(self._members, key, dict[str, Raw])

    def _answer(self, route: PackageRoute, accept: str, kept: list[int], hidden: list[Package]) -> Filtered:
        left = {version.text: version for version in map(self._versions.__getitem__, kept)}
        tags = self._moved_tags(left)
        if route.part == ALL_TAGS:
            return Filtered(_FULL, encoded(tags), hidden)
        if route.part in tags:
            return Filtered(_FULL, [left[tags[route.part]].manifest], hidden)
        if route.part:
            tagged = text_of(self._tags.get(route.part))
            return Filtered(_FULL, [], [package for package in hidden if package.version == tagged], is_gone=True)

        document: dict[str, PagePart | list[PagePart]] = {}
        wish = quality(accept, _ABBREVIATED)
        if wish and wish >= quality(accept, _FULL):
            modified = self._times.get("modified") or self._members.get("modified")
            document["name"] = self._members.get("name") or encoded(self._name)
            document |= {"modified": modified} if modified else {}
            manifests = json_object((self._versions[number].text, self._abbreviated[number]) for number in kept)
            content_type = _ABBREVIATED
        else:
            document |= self._members
            if self._times:
                gone = {package.version for package in hidden}
                document["time"] = json_object(item for item in self._times.items() if item[0] not in gone)
            manifests = json_object((text, version.manifest) for text, version in left.items())
            content_type = _ABBREVIATED if self._media_type == _ABBREVIATED else _FULL
        if "versions" in self._members or content_type == _ABBREVIATED:
            document |= {"dist-tags": encoded(tags), "versions": manifests}
        return Filtered(content_type, json_object(document.items()), hidden)

    @cached_property
    def _abbreviated(self) -> list[PagePart]:
        return [_abbreviate(version.manifest) for version in self._versions]

    def _moved_tags(self, left: Mapping[str, _Version]) -> dict[str, str]:
        tags = {tag: text_of(raw) for tag, raw in self._tags.items()}
        if left.keys() >= set(tags.values()):
            return tags
        lines: dict[str, list[_Version]] = {}
        for version in sorted(left.values(), key=lambda version: version.order):
            lines.setdefault(_line(version.order), []).append(version)
        moved = {
            tag: text if text in left else _nearest(tag, version_key(Ecosystem.NPM, text), lines)
            for tag, text in tags.items()
        }
        return {tag: text for tag, text in moved.items() if text}


def _nearest(tag: str, order: Semver | None, lines: Mapping[str, list[_Version]]) -> str | None:
    """Return the version that takes the place of a hidden one. Each line's versions are in rising order."""
    if order is None:
        return None
    own = _line(order)
    if tag != "latest":
        end = bisect(lines.get(own, ()), order, key=lambda version: version.order)
        return lines[own][end - 1].text if end else None
    fitting = (version for name, line in lines.items() if name == own or name.isdigit() for version in line)
    below = (version for version in fitting if version.order <= order)
    # As npm does, it passes over what is deprecated.
    best = max(below, key=lambda version: (not version.is_deprecated, version.order), default=None)
    return best.text if best else None


def _line(version: Semver) -> str:
    """Name the releases that follow one another: those of one major version, or prereleases such as `-win32-x64`."""
    if version.is_final:
        return str(version.release[0])
    words = (word for _, identifier in version.prerelease for word in str(identifier).split("-"))
    return "-" + "-".join(filter(None, (_COUNTER.sub(r"\1", word) for word in words)))


def _abbreviate(manifest: Raw) -> PagePart:
    try:
        fields = decode(manifest, dict[str, Raw])
    except Unreadable:
        return manifest
    short: dict[str, Raw | bool] = {key: fields[key] for key in _FOR_INSTALLING if key in fields}
    with suppress(Unreadable):
        scripts = member(fields, "scripts", dict[str, Raw]) if "scripts" in fields else {}
        if any(text_of(scripts[name]) for name in _INSTALL_SCRIPTS if name in scripts):
            short["hasInstallScript"] = True
    return bytes(memoryview(msgspec.json.encode(short)))  # The copy drops the encoder's spare room.
