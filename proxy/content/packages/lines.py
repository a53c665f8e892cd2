"""The indexes that have a line for each version: Cargo's sparse index, and a Go module's list."""

import io

from msgspec import Raw, Struct

from egressgate.proxy.content.errors import Unreadable
from egressgate.proxy.content.packages.index import NULL, Filtered, Index, decode, member, members, read_time, text_of
from egressgate.proxy.policy.ecosystems import Ecosystem, version_key
from egressgate.proxy.policy.package_routes import PackageRoute
from egressgate.proxy.policy.packages import Package


class _Crate(Struct):
    vers: str
    pubtime: Raw = NULL


class _Lines(Index):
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


class GoLatest(Index):
    """The one version that go falls back on when a module's list has none."""

    def _read(self, body: bytes) -> None:
        version = member(members(body), "Version", str)
        if version_key(Ecosystem.GO, version) is None:
            raise Unreadable("its version is not one of Go's")
        self._add(version, None, [version])
        self._body = body

    def _answer(self, route: PackageRoute, accept: str, kept: list[int], hidden: list[Package]) -> Filtered:
        return Filtered("application/json", [self._body] if kept else [], hidden, is_gone=not kept)
