"""Each package ecosystem's names and versions, and the lists in which a rule writes them.

Two spellings that a registry takes for one package, or for one version, are equal here. Where registries differ on
that, as on letter case in npm and Go, a list that refuses covers every spelling, and one that allows only its own.
"""

import re
from collections.abc import Iterable
from enum import StrEnum, auto
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import Any, NamedTuple

from msgspec import Struct


class Ecosystem(StrEnum):
    PYPI = auto()
    NPM = auto()
    CARGO = auto()
    GO = auto()


type VersionKey = Any
"""It is hashable, and can be compared with the other keys of its ecosystem."""

_LONGEST = 256
_NPM_PART = r"(?!\.\.?(?:/|\Z))[\w.~'!()-]+"
_GO_PART = r"(?!\.)[\w.~+-]+(?<!\.)"
_NAMES = {
    Ecosystem.PYPI: re.compile(r"(?![._-])[\w.-]+(?<![._-])", re.ASCII),
    Ecosystem.NPM: re.compile(rf"(?:@{_NPM_PART}/|(?![._]|-\Z)){_NPM_PART}", re.ASCII),
    Ecosystem.CARGO: re.compile(r"[\w-]+", re.ASCII),
    Ecosystem.GO: re.compile(rf"{_GO_PART}(?:/{_GO_PART})*", re.ASCII),
}
_GO_CAPITAL = re.compile("!([a-z])")
_IDENTIFIERS = r"[0-9A-Za-z-]+(?:\.[0-9A-Za-z-]+)*"
_SEMVER = re.compile(
    rf"[=v]*([0-9]+)(?:\.([0-9]+)(?:\.([0-9]++)(?:(?:-|(?=[A-Za-z]))({_IDENTIFIERS}))?(?:\+{_IDENTIFIERS})?)?)?"
)
"""As loose as npm is with old releases: 1.0.0beta is 1.0.0-beta, and =v01.0.0 is 1.0.0."""
_SERIES = re.compile(r"v?([0-9]{1,18}(?:\.[0-9]{1,18}){0,2})\.\*")


class Semver(NamedTuple):
    """A semantic version, in its order of precedence. Build metadata, such as Go's +incompatible, does not count."""

    release: tuple[int, ...]
    is_final: bool
    prerelease: tuple[tuple[bool, int | str], ...]


def normalise(ecosystem: Ecosystem, name: str) -> str:
    """Return the one spelling of a name by which it is compared. Raise `ValueError` if it is no name.

    npm and Go keep their letter case. Cargo's `_` becomes `-`, so a path in its index needs the name as it was sent.
    """
    plain = _unescaped(name) if ecosystem is Ecosystem.GO else name
    if len(plain) > _LONGEST or not _NAMES[ecosystem].fullmatch(plain):
        raise ValueError(f"that is not the name of a package in {ecosystem}")
    return _folded(ecosystem, plain)


def _folded(ecosystem: Ecosystem, text: str) -> str:
    if ecosystem is Ecosystem.PYPI:
        return re.sub(r"[-_.]+", "-", text).lower()  # PEP 503
    if ecosystem is Ecosystem.CARGO:
        return text.lower().replace("_", "-")
    return _unescaped(text) if ecosystem is Ecosystem.GO else text


def _unescaped(text: str) -> str:
    """The Go module proxy's paths have `!` and a small letter for each capital."""
    return _GO_CAPITAL.sub(lambda match: match[1].upper(), text)


def go_repository(name: str) -> str:
    """Go fetches one repository by several spellings of its path, in any letter case and with `.git`. Return one."""
    return re.sub(r"\.git(?=/|\Z)", "", name.lower())


def version_key(ecosystem: Ecosystem, text: str) -> VersionKey | None:
    """Return what orders a version, and is equal for all of its spellings. Return None if it is no version."""
    if len(text) > _LONGEST or not text.isascii():
        return None
    if ecosystem is Ecosystem.PYPI:
        return _python_version(text)
    if not (match := _SEMVER.fullmatch(_unescaped(text) if ecosystem is Ecosystem.GO else text)):
        return None
    *release, prerelease = match.groups()
    words = prerelease.split(".") if prerelease else ()
    identifiers = tuple((False, int(word)) if word.isdecimal() else (True, word) for word in words)
    return Semver(tuple(int(number or 0) for number in release), not prerelease, identifiers)


@lru_cache(maxsize=1024)  # An index lists each version once for each of its files.
def _python_version(text: str) -> VersionKey | None:
    from packaging.version import InvalidVersion, Version  # It would slow the start of every command.

    try:
        return Version(text)
    except InvalidVersion:
        return None


def split_version(text: str) -> tuple[str, str | None]:
    """Split NAME@VERSION. The `@` that starts one of npm's scopes is part of the name."""
    name, at, version = text[1:].partition("@")
    return text[:1] + name, version if at else None


def parse_package_pattern(ecosystem: Ecosystem, text: str) -> str:
    """Return an entry of a list in its normal form: NAME, NAME@VERSION or NAME@SERIES.*, with any * in the name."""
    name, version = split_version(text)
    if not _is_pattern(ecosystem, name):
        raise ValueError(f"write one name of a package in {ecosystem}, in which * stands for anything, or NAME@VERSION")
    name = _folded(ecosystem, name)
    if version is None or version == "*":
        return name
    if series := _SERIES.fullmatch(version):
        return f"{name}@{series[1]}.*"
    # npm and Go read 1.2 as the whole series, and so might whoever wrote it.
    is_whole = ecosystem is Ecosystem.PYPI or version.count(".") >= 2
    if not is_whole or version_key(ecosystem, version) is None:
        raise ValueError("after the @, write one whole version such as 1.2.0, or a series such as 1.2.*")
    return f"{name}@{version}"


def _is_pattern(ecosystem: Ecosystem, text: str) -> bool:
    """Return whether some name fits it. npm's `@acme*` needs a slash in place of its wildcard."""
    plain = _unescaped(text) if ecosystem is Ecosystem.GO else text
    examples = (plain.replace("*", "x/x", count).replace("*", "x") for count in (0, 1))
    return len(plain) <= _LONGEST and any(map(_NAMES[ecosystem].fullmatch, examples))


class Versions(Struct, frozen=True):
    """The versions of one package that a list has."""

    is_all: bool
    keys: frozenset[VersionKey]
    series: frozenset[tuple[int, ...]]

    @property
    def is_some(self) -> bool:
        return not self.is_all and bool(self.keys or self.series)

    def has_series_of(self, release: tuple[int, ...]) -> bool:
        return any(release[: len(each)] == each for each in self.series)


class PackageList:
    """A list of patterns in their normal form. Its exact names cost the same to look up however many there are.

    As in GOPRIVATE, a Go module's path also covers those below it, such as its /v2 and its packages.
    """

    def __init__(self, ecosystem: Ecosystem, patterns: Iterable[str], *, refuses: bool = False) -> None:
        self._ecosystem, self._refuses = ecosystem, refuses
        self._written: dict[str, list[str | None]] = {}
        for name, version in map(split_version, patterns):
            self._written.setdefault(name.lower() if refuses else name, []).append(version)
        self._globs = [name for name in self._written if "*" in name]
        self.versions_of = lru_cache(maxsize=64)(self._versions_of)

    def _versions_of(self, name: str) -> Versions:
        """Return what is listed of a normalised name."""
        forms = [name.lower() if self._refuses else name]
        if self._ecosystem is Ecosystem.GO:
            if self._refuses:
                forms.append(go_repository(name))
            forms = [form.rsplit("/", cut)[0] for form in forms for cut in range(form.count("/") + 1)]
        globs = [glob for glob in self._globs if any(fnmatchcase(form, glob) for form in forms)]
        written = {version for each in (*forms, *globs) for version in self._written.get(each, ())}
        keys = frozenset(version_key(self._ecosystem, each) for each in written if each and "*" not in each)
        return Versions(None in written, keys, frozenset(_series(each) for each in written if each and "*" in each))

    def has(self, name: str, version: str | None) -> bool:
        """Return whether it has a release. With no version, a list that refuses must have all, and another any."""
        listed = self.versions_of(name)
        if not listed.is_some:
            return listed.is_all
        if version is None:
            return not self._refuses
        if (key := version_key(self._ecosystem, version)) is None:  # A branch or a tag could be any version.
            return self._refuses
        if key in listed.keys or listed.has_series_of((*key.release, 0, 0)):
            return True
        is_local = self._ecosystem is Ecosystem.PYPI and key.local is not None  # To pip, 2.0+cpu is a 2.0.
        return self._refuses and is_local and _python_version(key.public) in listed.keys

    def covers(self, pattern: str) -> bool:
        """Return whether it has all that a pattern stands for. Only a wildcard can match the pattern's wildcards."""
        name, version = split_version(pattern)
        if version and "*" not in version:
            return self.has(name, version)
        listed = self.versions_of(name)
        return listed.is_all or (version is not None and listed.has_series_of(_series(version)))


def _series(text: str) -> tuple[int, ...]:
    return tuple(map(int, text.split(".")[:-1]))
