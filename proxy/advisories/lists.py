"""Lists of advisories, compiled so that one look takes the same time however long the list is.

A compiled list is a hash table whose buckets are bytes. With no object for each record it is small, costs the garbage
collector nothing, and can come from another process with no work to decode it.
"""

import zlib
from collections import Counter
from collections.abc import Iterable
from functools import lru_cache, partial
from pathlib import Path

import msgspec
from msgspec import Struct

from egressgate.proxy.advisories.files import BadList, ListReader
from egressgate.proxy.advisories.osv import AffectedPackage, Listed, NotOsv, entries_of, listed_name, read_records
from egressgate.proxy.common.errors import EgressError
from egressgate.proxy.common.text import escape_controls, plural, printable
from egressgate.proxy.common.units import format_size
from egressgate.proxy.policy.ecosystems import Ecosystem
from egressgate.proxy.policy.packages import PackagesRule
from egressgate.proxy.policy.rules import Rule

MAX_COMPILED = 128 * 2**20
_MAX_BUCKET = 2**20
_BUCKETS = 8192
_END = b"\t"
"""It follows each entry of a bucket. Compact JSON has no tab."""

_decode_entry = msgspec.json.Decoder(AffectedPackage).decode


class ListUnavailable(EgressError):
    """A rule's list is not loaded, so nothing may pass under the rule. The text is safe to show to a sandbox."""


class ListProblem(Struct, frozen=True):
    """Why a list cannot be read."""

    cause: str
    place: str = ""
    """The file in the folder or the archive, if the cause lies in one."""

    def describe(self, path: str) -> str:
        subject = f"In the list of advisories {path}, {self.place}" if self.place else f"The list of advisories {path}"
        return escape_controls(f"{subject} {self.cause}.")


class CompiledList:
    """One compiled list."""

    def __init__(self, buckets: list[bytes], summary: str) -> None:
        self.buckets, self.summary = buckets, summary
        self.listed = lru_cache(maxsize=256)(partial(_look_up, buckets))
        """Returns what is listed of a package. An index asks about each of its versions in turn."""

    def find(self, ecosystem: Ecosystem, name: str, version: str | None) -> str | None:
        listed = self.listed(ecosystem, name)
        return listed.find(version) if listed else None


def _prefix(ecosystem: Ecosystem, name: str) -> bytes:
    """Return the bytes that a package's entries start with."""
    return msgspec.json.encode((ecosystem, name))[:-1]


def _look_up(buckets: list[bytes], ecosystem: Ecosystem, name: str) -> Listed | None:
    """A mirror of npm may ignore letter case. But a listed `ESLint` is a decoy, and says nothing of `eslint`."""
    entries: list[bytes] = []
    for spelling in dict.fromkeys((listed_name(ecosystem, name), name.lower())):
        prefix = _prefix(ecosystem, spelling)
        if prefix in (bucket := buckets[zlib.crc32(prefix) % _BUCKETS]):
            entries += (entry for entry in bucket.split(_END) if entry.startswith(prefix))
    return Listed(ecosystem, map(_decode_entry, entries)) if entries else None


def merged(earlier: bytes, later: bytes) -> bytes:
    """Return a bucket with the entries of two versions of it."""
    if earlier == later:
        return later
    return b"".join(entry + _END for entry in dict.fromkeys((later + earlier).split(_END)) if entry)


def compile_list(path: str) -> CompiledList | ListProblem:
    """Read a whole list. This takes seconds for a long one, and holds the interpreter meanwhile."""
    reader, builder, is_blank = ListReader(Path(path)), _Builder(), True
    try:
        for document in reader.documents():
            for record in read_records(document):
                builder.add(entries_of(record))
            is_blank = False
    except (BadList, NotOsv) as error:
        # A stranger's policy may name any folder of the user's, so its files are named only once it is known as a list.
        return ListProblem(str(error), reader.place and ("the first file" if is_blank else printable(reader.place)))
    return ListProblem("has no .json file in it") if is_blank else builder.table()


class _Builder:
    def __init__(self) -> None:
        self._buckets = [bytearray() for _ in range(_BUCKETS)]
        self._counts = Counter[Ecosystem]()
        self._size = self._ordinary = self._others = 0

    def add(self, entries: list[AffectedPackage] | None) -> None:
        """Add the entries of one record."""
        self._ordinary += entries is None
        self._others += entries == []
        for ecosystem in {entry.ecosystem for entry in entries or ()}:
            self._counts[ecosystem] += 1
        for entry in entries or ():
            bucket = self._buckets[zlib.crc32(_prefix(entry.ecosystem, entry.name)) % _BUCKETS]
            encoded = msgspec.json.encode(entry) + _END
            bucket += encoded
            self._size += len(encoded)
            if len(bucket) > _MAX_BUCKET:
                raise BadList(f"lists more than {format_size(_MAX_BUCKET)} of versions for one package")
            if self._size > MAX_COMPILED:
                raise BadList(f"takes the list past {format_size(MAX_COMPILED)} of names and versions")

    def table(self) -> CompiledList:
        by_ecosystem = ", ".join(f"{count:,} for {ecosystem}" for ecosystem, count in sorted(self._counts.items()))
        parts = [f"{plural(self._counts.total(), 'record')} of malware" + (by_ecosystem and f" ({by_ecosystem})")]
        if self._ordinary:
            parts.append(f"ignored as ordinary vulnerabilities: {self._ordinary:,}")
        if self._others:
            parts.append(f"withdrawn, for other ecosystems or with no valid name: {self._others:,}")
        return CompiledList([bytes(bucket) for bucket in self._buckets], "; ".join(parts))


class Lists:
    """The lists that some rules name, by their paths. One that has a problem may still have an earlier table."""

    def __init__(self, policy: Path) -> None:
        self._policy = policy
        self._tables: dict[str, CompiledList] = {}
        self._problems: dict[str, ListProblem] = {}

    @property
    def problems(self) -> list[str]:
        return [problem.describe(path) for path, problem in self._problems.items()]

    @property
    def summaries(self) -> list[str]:
        return [escape_controls(f"{path}: {table.summary}") for path, table in self._tables.items()]

    def put(self, path: str, result: CompiledList | ListProblem) -> None:
        if isinstance(result, CompiledList):
            self._tables[path] = result
            self._problems.pop(path, None)
        else:
            self._problems[path] = result

    def find(self, rule: PackagesRule, name: str, version: str | None) -> str | None:
        """Return the id of an advisory that covers a release, or every release if there is no version.

        The name is a normalised one. Raise `ListUnavailable` if the answer needs a list that is not loaded.
        """
        for path in paths_of(rule.advisories, self._policy):
            if found := self._table(path).find(rule.ecosystem, name, version):
                return found
        return None

    def mentions(self, rule: PackagesRule, name: str) -> bool:
        """Return whether `find` could give an id for any version of a package."""
        return any(self._table(path).listed(rule.ecosystem, name) for path in paths_of(rule.advisories, self._policy))

    def _table(self, path: str) -> CompiledList:
        if table := self._tables.get(path):
            return table
        problem = self._problems.get(path, ListProblem("is still being loaded"))
        told = ListProblem(problem.cause, problem.place and "a file").describe(Path(path).name)
        raise ListUnavailable(f"{told} No package passes under this rule until that list is loaded.")


def load_advisories(rules: Iterable[Rule], policy: Path) -> Lists:
    """Load the lists of these rules once, for a command that needs no proxy."""
    lists = Lists(policy)
    for path in lists_of(rules, policy):
        lists.put(path, compile_list(path))
    return lists


def lists_of(rules: Iterable[Rule], policy: Path) -> list[str]:
    """Return the paths of the lists that these rules name. `policy` is the path of the main file."""
    contents = (rule.content for rule in rules if isinstance(rule.content, PackagesRule))
    return list(dict.fromkeys(path for content in contents for path in paths_of(content.advisories, policy)))


@lru_cache(maxsize=1024)
def paths_of(names: tuple[str, ...], policy: Path) -> list[str]:
    return [str(policy.parent / name) for name in names]
