"""The store in Redis or Valkey, through which replicas exchange their changes.

Each replica holds every entry, stamped with when it was written, and the later stamp wins. So a server that comes back
empty, or from an old snapshot, is put right by the replicas: it can neither undo a revocation nor lift a halt.

A write whose answer is lost may or may not have happened, and other replicas may act on it. So what opens access is
first prepared, where a lost answer does no harm. After that it is never taken back, and is sent until it has arrived.
"""

import secrets
import socket
import sqlite3
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.resources import files
from pathlib import Path
from typing import Any

import msgspec
import redis
from msgspec import Struct
from redis.backoff import NoBackoff
from redis.retry import Retry

from egressgate.proxy.access.store import halts, taints
from egressgate.proxy.access.store.sqlite import add_rows, read_database
from egressgate.proxy.access.store.writer import EntryId, OnChange, Rows, StoreError
from egressgate.proxy.common.errors import SetupError
from egressgate.proxy.common.workers import Busy, Workers

SCHEMA_VERSION = 1
_PREFIX = "{egressgate}:"
_TIMEOUT = 2
_LOAD_TIMEOUT = 30
"""The time limit of an exchange of every entry, in seconds."""
_MAX_ANSWER = 2**30
_PREPARED_FOR = 60
_BACKLOG = 1000
_DELETIONS_KEPT = 3600
"""Deletions are kept for this many seconds.

A replica that was away for longer sends only what closes access, since its other entries may have been deleted.
"""
_LEASE = 5
"""A replica has a lease for this many seconds from the start of each exchange that succeeds."""
_NEVER_OUTRANKED = (*halts.KINDS, taints.KIND)
CLOSING = (*_NEVER_OUTRANKED, halts.SIGHTINGS, "bar")
_OPENING = ("token", "admin", "grant")

_HANDED_OVER = "handed_over"
"""The kind of the entries that say what Redis has been given, so that a halt which is lifted there stays lifted."""


class _Version(Struct, frozen=True):
    stamp: int
    text: str | None


type EntryVersions = dict[EntryId, _Version]


class _Allowance:
    """The time and the bytes that the call under way has left. redis-py's own timeout holds for each read."""

    def __init__(self) -> None:
        self.renew(_LOAD_TIMEOUT)

    def renew(self, seconds: float) -> None:
        self._until, self._bytes = time.monotonic() + seconds, _MAX_ANSWER

    def use(self, count: int) -> None:
        self._bytes -= count
        if self._bytes < 0 or time.monotonic() > self._until:
            raise redis.ConnectionError("its answer is too slow or too large")


class _LimitedSocket:
    def __init__(self, sock: socket.socket, allowance: _Allowance) -> None:
        self._socket, self._allowance = sock, allowance

    def __getattr__(self, name: str) -> Any:
        return getattr(self._socket, name)

    def recv(self, *arguments: int) -> bytes:
        data = self._socket.recv(*arguments)
        self._allowance.use(len(data))
        return data

    def recv_into(self, buffer: bytearray) -> int:
        count = self._socket.recv_into(buffer)
        self._allowance.use(count)
        return count


def _connect(url: str, ca: Path | None, allowance: _Allowance) -> redis.Redis:
    options: dict[str, Any] = {"socket_timeout": _TIMEOUT, "socket_connect_timeout": _TIMEOUT}
    options |= {"ssl_check_hostname": True, "ssl_ca_certs": ca and str(ca)} if url.startswith("rediss") else {}
    pool = redis.ConnectionPool.from_url(url, decode_responses=True, retry=Retry(NoBackoff(), 0), **options)

    class LimitedConnection(pool.connection_class):  # type: ignore[name-defined,misc]
        def _connect(self) -> _LimitedSocket:
            return _LimitedSocket(super()._connect(), allowance)

    pool.connection_class = LimitedConnection
    return redis.Redis(connection_pool=pool)


class RedisDatabase:
    completes_saves = True

    def __init__(self, url: str, label: str, ca: Path | None) -> None:
        """Connect, and load every entry. `label` is the URL without its password, for messages."""
        self._label = label
        self.replica = secrets.token_hex(6)
        self._in_touch_at = time.monotonic()
        self.leased_until = self._in_touch_at + _LEASE
        self._acknowledged = 0
        """The latest change that every other replica with a lease has put in force, as far as the server knows."""
        self._known: EntryVersions = {}
        self._undelivered: set[EntryId] = set()
        """The entries whose known version the server may lack. Each exchange sends them, with the stamps they have."""
        self._deletions: deque[tuple[float, EntryId, _Version]] = deque()
        self._thread = Workers("the store", backlog=_BACKLOG)
        self._allowance = _Allowance()
        self._server = _connect(url, ca, self._allowance)
        self._script = self._server.register_script(files(__package__).joinpath("exchange.lua").read_text())
        try:
            self._cursor, versions = self._exchange("0", {}) or ("0", {})
        except (redis.RedisError, OSError, ValueError) as error:  # It is not known which halts are in force.
            fix = "Check the server, the password in --store and its user's ACL, and for rediss:// its --store-ca."
            raise SetupError(f"Cannot use the store {label}: {str(error).rstrip('.')}. {fix}") from None
        for name, version in versions.items():
            self._remember(name, version)
        self._compared_at = time.monotonic()

    @property
    def latest_change(self) -> int:
        return int(self._cursor)

    def is_in_force_everywhere(self, change: int, saved_at: float) -> bool:
        """Return whether each other replica has acknowledged a change, or else has no lease from before it.

        A server that has lost data has forgotten the leases too. That cannot be ruled out just after this one's start.
        """
        long_ago = time.monotonic() - _LEASE
        return self._compared_at <= long_ago and (self._acknowledged >= change or saved_at <= long_ago)

    def load[T](self, kind: str, decode: Callable[[str], T]) -> dict[str, T]:
        texts = {key: each.text for (of_kind, key), each in self._known.items() if of_kind == kind}
        try:
            return {key: decode(text) for key, text in texts.items() if text}
        except msgspec.DecodeError as error:
            raise SetupError(f"The store {self._label} holds a {kind} that cannot be read ({error}).") from None

    async def prepare(self, rows: Rows) -> None:
        key = f"{_PREFIX}prepared:{self.replica}"
        text = msgspec.json.encode({" ".join(name): value for name, value in rows.items()})
        with self._translated():
            await self._thread.run(self._call, self._server.set, key, text, _PREPARED_FOR)

    async def save(self, rows: Rows, on_change: OnChange) -> None:
        changes, started = self._stamped(rows), time.monotonic()
        with self._translated():
            answer = await self._thread.run(self._call, self._exchange, self._cursor, changes)
            self._undelivered = set() if answer else self._undelivered
            cursor, theirs = answer or await self._compare_all(changes)
        outranked: Rows = {}
        unreadable = None
        for name, version in theirs.items():
            known = self._known.get(name)
            if known is None or (version.stamp >= known.stamp and version != known):
                if name[0] in _NEVER_OUTRANKED and rows.get(name) and not version.text:
                    outranked[name] = rows[name]
                elif version.text != (known and known.text):
                    try:
                        on_change(name, version.text)
                    except StoreError as error:  # The revocations that follow it must still act.
                        unreadable = error
                        continue
                self._remember(name, version)
        if unreadable:
            raise unreadable
        self._cursor, self._in_touch_at = cursor, time.monotonic()
        self.leased_until = started + _LEASE
        self._forget_old_deletions()
        if outranked:  # A halt or a taint must not lose to an earlier deletion that a faster clock has stamped.
            await self.save(outranked, on_change)

    def save_last(self, rows: Rows) -> None:
        if rows or self._undelivered:
            with self._translated():
                self._thread.submit(self._call, self._exchange, "0", self._stamped(rows)).result(2 * _TIMEOUT)

    async def claim(self, name: str, seconds: float) -> bool:
        """Return True for only one of the replicas that ask."""
        key, lifetime = f"{_PREFIX}claim:{name}", int(seconds) + 60
        with self._translated():
            return bool(await self._thread.run(self._call, lambda: self._server.set(key, 1, lifetime, nx=True)))

    def _stamped(self, rows: Rows) -> EntryVersions:
        """Give each row its timestamp, and return all that the server may lack.

        A deletion only just outranks the version that it saw, so that a newer version still wins.
        """
        now = time.time_ns() // 1000
        for name, text in rows.items():
            least = self._known[name].stamp + 1 if name in self._known else 0
            self._remember(name, _Version(max(least, now) if text else least, text))
        self._undelivered = {name for name in (*self._undelivered, *rows) if name in self._known}
        return {name: self._known[name] for name in self._undelivered}

    async def _compare_all(self, changes: EntryVersions) -> tuple[str, EntryVersions]:
        """Put right a server that has lost data. What it still has wrong after this is left for the next exchange."""
        away = time.monotonic() - self._in_touch_at
        offer = {name: each for name, each in self._known.items() if away < _DELETIONS_KEPT or name[0] in CLOSING}
        cursor, theirs = await self._thread.run(self._call, self._exchange, "0", offer | changes) or ("0", {})
        self._compared_at = time.monotonic()
        # An entry this old that we do not know was deleted long ago, and a snapshot has brought it back.
        long_ago = (time.time() - away - _DELETIONS_KEPT / 2) * 10**6
        for name, each in theirs.items():
            if name[0] in _OPENING and name not in self._known and each.text and each.stamp < long_ago:
                self._remember(name, _Version(each.stamp + 1, None))
        self._undelivered = {name for name, each in theirs.items() if self._known.get(name, each).stamp > each.stamp}
        gone = {name: _Version(each.stamp + 1, None) for name, each in self._known.items() if name not in theirs}
        return cursor, gone | theirs

    def _remember(self, name: EntryId, version: _Version) -> None:
        self._known[name] = version
        if version.text is None:
            self._deletions.append((time.monotonic(), name, version))

    def _forget_old_deletions(self) -> None:
        oldest = time.monotonic() - _DELETIONS_KEPT
        while self._deletions and self._deletions[0][0] < oldest and not self._undelivered:
            _, name, version = self._deletions.popleft()
            if self._known.get(name) is version:
                del self._known[name]

    def _exchange(self, cursor: str, changes: EntryVersions) -> tuple[str, EntryVersions] | None:
        """Send our changes and return the others'.

        Return None if the server has lost data and needs a full comparison.
        """
        if cursor == "0":
            self._allowance.renew(_LOAD_TIMEOUT)
        keys = ("entries", "changes", "deletions", "counter", "schema", f"receipt:{self.replica}", "leases", "cursors")
        given = [part for name, each in changes.items() for part in (" ".join(name), each.stamp, each.text or "")]
        arguments = [SCHEMA_VERSION, cursor, _DELETIONS_KEPT, self.replica, _LEASE, *given]
        if not (answer := self._script([_PREFIX + key for key in keys], arguments)):
            return None
        theirs, self._acknowledged = {}, answer[1]
        for name, held in zip(answer[2::2], answer[3::2], strict=True):
            (kind, _, key), (stamp, _, text) = name.partition(" "), held.partition(" ")
            theirs[kind, key] = _Version(int(stamp), text or None)
        return answer[0], theirs

    def _call[T](self, function: Callable[..., T], *arguments: object) -> T:
        """Call the server. Reconnect after any error, since a failover may have turned it into a read-only replica."""
        self._allowance.renew(_TIMEOUT)
        try:
            return function(*arguments)
        except redis.RedisError:
            self._server.connection_pool.disconnect()
            raise

    @contextmanager
    def _translated(self) -> Iterator[None]:
        try:
            yield
        except (redis.RedisError, OSError, ValueError, Busy) as error:
            why = str(error).rstrip(".") or "it does not answer"
            raise StoreError(f"The store {self._label} cannot be reached ({why}).") from None


def hand_over_closings(own: Path, shared: RedisDatabase) -> None:
    """Give Redis whatever closes access in a proxy's own store, if it has one."""
    if not own.exists():
        return
    try:
        rows = read_database(own).rows
        marks = {name: (_HANDED_OVER, " ".join(name)) for name in rows if name[0] in CLOSING}
        if new := {name: rows[name] for name, mark in marks.items() if rows.get(mark) != rows[name]}:
            shared.save_last(new)
            add_rows(own, {marks[name]: text for name, text in new.items()})
    except (OSError, sqlite3.Error, StoreError) as error:
        why = str(error).rstrip(".")
        raise SetupError(
            f"Cannot give Redis the halts in {own}: {why}. To start without them, move it aside."
        ) from None
