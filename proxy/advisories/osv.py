"""OSV's records: which of them name malware, and which versions each one covers. Nothing here does I/O.

Where a record leaves room for doubt, it covers more. No error quotes a record, since a stranger's policy may name any
of the user's files as a list.
"""

import json
import re
from collections.abc import Iterable, Iterator
from itertools import groupby
from operator import itemgetter
from typing import Any, NamedTuple

import msgspec
from msgspec import Raw, Struct

from egressgate.proxy.policy.ecosystems import Ecosystem, VersionKey, go_repository, normalise, version_key

_ECOSYSTEMS = {each.value: each for each in Ecosystem} | {"crates": Ecosystem.CARGO}
"""By the first word of OSV's name, in lower case."""
_FIRST_WORD = re.compile("[a-z]*")
_ID = re.compile(r"[A-Za-z0-9][A-Za-z0-9._:-]{0,99}")
_MALICIOUS_CWES = tuple(f"CWE-{number}" for number in (*range(506, 513), 912))
"""Embedded malicious code, its kinds, and hidden functionality."""


class NotOsv(ValueError):
    """A document is something other than OSV records."""


class _Labels(Struct, gc=False):
    """What GitHub and RustSec put in `database_specific`. Other databases may give these keys any type."""

    cwe_ids: Any = None
    severity: Any = None
    categories: Any = None
    informational: Any = None

    @property
    def kinds(self) -> list[Any]:
        return [kind for kinds in (self.cwe_ids, self.categories) if isinstance(kinds, list) for kind in kinds]


class _Event(Struct):
    introduced: str | None = None
    fixed: str | None = None
    last_affected: str | None = None
    limit: str | None = None


class _Range(Struct):
    events: list[_Event]
    type: str = "ECOSYSTEM"


class _Package(Struct):
    ecosystem: str
    name: str


class _Affected(Struct):
    package: _Package | None = None
    versions: list[str] | None = None
    ranges: list[_Range] | None = None
    database_specific: _Labels | None = None


class OsvRecord(Struct, gc=False):
    id: str
    modified: str | None = None
    withdrawn: str | None = None
    aliases: tuple[str, ...] | None = None
    affected: Raw = Raw()
    """It is decoded later, one record at a time, so that a large document takes little more memory than its bytes."""
    database_specific: _Labels | None = None


class VersionSpan(NamedTuple):
    """The versions from `start` to `end`. None is no bound."""

    start: str | None = None
    end: str | None = None
    includes_end: bool = False


class AffectedPackage(NamedTuple):
    """What one record says of one package."""

    ecosystem: Ecosystem
    name: str
    id: str
    versions: list[str]
    spans: list[VersionSpan]


_decode_documents = msgspec.json.Decoder(OsvRecord | list[OsvRecord]).decode_lines
_decode_affected = msgspec.json.Decoder(list[_Affected] | None).decode


def read_records(data: bytes) -> list[OsvRecord]:
    """Read one record, an array of them, or several of either in a row."""
    try:
        encoding = json.detect_encoding(data)
        documents = _decode_documents(data if encoding == "utf-8" else data.decode(encoding))
    except msgspec.ValidationError as error:
        raise NotOsv(f"is not an OSV record, or an array of them ({error})") from None
    except (msgspec.DecodeError, RecursionError) as error:
        raise NotOsv(f"is not JSON, or is only partly written ({error})") from None
    except UnicodeError:
        raise NotOsv("is not Unicode text") from None
    if not documents:
        raise NotOsv("is empty (a list with no records is `[]`)")
    return [record for each in documents for record in (each if isinstance(each, list) else [each])]


def entries_of(record: OsvRecord) -> list[AffectedPackage] | None:
    """Return what a record refuses in our ecosystems, or None if it is an ordinary vulnerability."""
    if record.withdrawn:
        return []
    if not (_ID.fullmatch(record.id) and (record.affected or record.modified)):
        raise NotOsv("has a record that lacks `affected`, or whose `id` is not like MAL-2027-1")
    try:
        affected = _decode_affected(record.affected or b"null") or []
    except (msgspec.DecodeError, UnicodeError) as error:
        why = error if isinstance(error, msgspec.DecodeError) else "it is not UTF-8"
        raise NotOsv(f"has a record whose `affected` is not as OSV's schema says ({why})") from None
    if _is_ordinary(record, affected):
        return None
    return [entry for each in affected if (entry := _entry(record, each))]


def _is_ordinary(record: OsvRecord, affected: list[_Affected]) -> bool:
    """Return whether a record is marked as a flaw, and not as malware. Some malware has no mark at all."""
    ids = (record.id, *(record.aliases or ()))
    if any(each.startswith("MAL-") for each in ids):
        return False
    labels = list(filter(None, (record.database_specific, *(each.database_specific for each in affected))))
    kinds = [kind for each in labels for kind in each.kinds]
    if any(kind == "malicious" or kind in _MALICIOUS_CWES for kind in kinds):
        return False
    is_mild = any(each.informational or each.severity in ("LOW", "MODERATE") for each in labels)
    return bool(kinds) or is_mild or any(each.startswith("CVE-") for each in ids)


def _entry(record: OsvRecord, affected: _Affected) -> AffectedPackage | None:
    if not (package := affected.package):
        return None
    if not package.ecosystem.isascii():
        raise NotOsv("has a record whose `ecosystem` is not in ASCII letters")
    word = _FIRST_WORD.match(package.ecosystem.strip().lower())
    if not (ecosystem := word and _ECOSYSTEMS.get(word[0])):
        return None
    try:
        name = listed_name(ecosystem, normalise(ecosystem, package.name.strip()))
    except ValueError:  # No request can name it either.
        return None
    ranges = [each for each in affected.ranges or () if each.type != "GIT"]
    spans = [span for each in ranges for span in _spans(ecosystem, each.events)]
    if not (affected.versions or affected.ranges) or VersionSpan() in spans:
        return AffectedPackage(ecosystem, name, record.id, [], [VersionSpan()])
    return AffectedPackage(ecosystem, name, record.id, [each.strip() for each in affected.versions or ()], spans)


def listed_name(ecosystem: Ecosystem, name: str) -> str:
    """Return what a normalised name is listed under."""
    return go_repository(name) if ecosystem is Ecosystem.GO else name


def _spans(ecosystem: Ecosystem, events: list[_Event]) -> list[VersionSpan]:
    """Turn a range's events into spans. A range that cannot be put in order covers every version."""
    starts = [event.introduced for event in events if event.introduced]
    written = [
        *((start, "introduced") for start in starts if start != "0"),
        *((event.fixed, "fixed") for event in events if event.fixed),
        *((event.last_affected, "last_affected") for event in events if event.last_affected),
    ]
    limits = [event.limit for event in events if event.limit]
    if any("*" in limit for limit in limits):
        limits = []
    keys: dict[str, VersionKey] = {
        text: version_key(ecosystem, text) for text in (*(text for text, _ in written), *limits)
    }
    if any(key is None for key in keys.values()):
        return [VersionSpan()]
    points = sorted(((keys[text], text, kind) for text, kind in written), key=itemgetter(0))
    spans = list(_pair_up(points, is_open="0" in starts or not starts))
    if not limits:
        return spans
    limit = max(limits, key=keys.__getitem__)
    return [span if span.end and keys[span.end] < keys[limit] else VersionSpan(span.start, limit) for span in spans]


def _pair_up(points: list[tuple[VersionKey, str, str]], *, is_open: bool) -> Iterator[VersionSpan]:
    start: str | None = None
    for _, same in groupby(points, itemgetter(0)):
        _, (version, *_), kinds = zip(*same, strict=True)
        if "introduced" in kinds:
            if is_open:  # If a span ends here too, the next one goes on from it.
                continue
            start, is_open = version, True
        if is_open and ("fixed" in kinds or "last_affected" in kinds):
            yield VersionSpan(start, version, "last_affected" in kinds)
            is_open = False
    if is_open:
        yield VersionSpan(start)


class Listed:
    """The versions of one package that a list covers."""

    def __init__(self, ecosystem: Ecosystem, entries: Iterable[AffectedPackage]) -> None:
        self._ecosystem = ecosystem
        self._whole: str | None = None
        self._versions: dict[object, str] = {}
        self._spans: list[tuple[VersionKey, VersionKey, bool, str]] = []
        for entry in entries:
            for version in entry.versions:
                self._versions.setdefault(version_key(ecosystem, version) or version, entry.id)
            for start, end, includes_end in entry.spans:
                if not (start or end):
                    self._whole = self._whole or entry.id
                bounds = start and version_key(ecosystem, start), end and version_key(ecosystem, end)
                self._spans.append((*bounds, includes_end, entry.id))

    def find(self, version: str | None) -> str | None:
        """Return the id of a record that covers the version. With no version, the record must cover them all."""
        if self._whole or version is None:
            return self._whole
        key = version_key(self._ecosystem, version)
        if found := self._versions.get(key or version):
            return found
        if self._ecosystem is Ecosystem.PYPI and key and key.local:  # To pip, 2.0+cpu is a 2.0.
            return self._in_spans(key) or self.find(key.public)
        return self._in_spans(key)

    def _in_spans(self, key: VersionKey | None) -> str | None:
        for start, end, includes_end, found in self._spans:
            if key is None:  # It cannot be shown to be outside.
                return found
            if (start is None or start <= key) and (end is None or key < end or (includes_end and key == end)):
                return found
        return None
