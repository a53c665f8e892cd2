"""Sharing the log among its clients, so that none can rotate the others' records of the last hour away.

While the last hour's records fill less than half of what rotation keeps, nobody is slowed. Beyond that, the half is
divided max-min fairly: a client that needs less than an equal part keeps what it needs, and the others split the rest.
Those others are past their share. They take turns, at a pace that leaves the last hour's records in the log.
"""

import asyncio
import logging
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from msgspec import Struct, field

from egressgate.proxy.audit.chain import MAX_LINE, Record, parse_record, to_milliseconds
from egressgate.proxy.audit.files import rotated_files
from egressgate.proxy.common.rates import RateLimit

logger = logging.getLogger(__name__)

type ClientKey = tuple[str | None, str | None]
"""An address and an agent. The proxy's own records have no address."""

_HOUR, _MINUTE = 3600, 60
_SHARED, _PACED = 0.5, 0.7
"""The part of the log that is divided into shares, and the part that an hour of paced traffic may fill. The rest
is for clients that come later, and has room for the whole share of a second flood."""
_BYTES_IN_A_TURN = 1024
"""About what one request or tunnel writes. If it writes more, the room shrinks, and the pace with it."""
_LONGEST_TURN, _SAVED_UP = 1.0, 10.0
"""The most seconds between two turns of one client, and for how many seconds unused turns can be saved up."""
_MOST_WAITING = 2048
_SAMPLES = 1000


class _Line(Struct):
    """The requests of one client that wait for a turn."""

    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    length: int = 0


class Shares:
    def __init__(self, capacity: int, clock: Callable[[], float] = time.monotonic) -> None:
        """`capacity` is how many bytes of the newest records rotation always keeps."""
        self._capacity, self._clock = capacity, clock
        self.exceeded: set[ClientKey] = set()
        """The clients that are past their share."""
        self.pace = float(capacity)
        """How many bytes a second those clients may write together."""
        self._fresh: defaultdict[ClientKey, int] = defaultdict(int)
        self._until_review = 0
        self._minutes: defaultdict[int, Counter[ClientKey]] = defaultdict(Counter)
        self._sizes: Counter[int] = Counter()
        self._used: Counter[ClientKey] = Counter()
        """The bytes of the last hour. `_minutes` has them by minute and client, and `_sizes` by minute."""
        self._lines: defaultdict[ClientKey, _Line] = defaultdict(_Line)
        self._next_turn, self._warnings = 0.0, RateLimit(1, _MINUTE, clock)

    def note(self, record: Record, line: bytes) -> None:
        """Charge a record that was written to its client."""
        self._fresh[record.get("client"), record.get("agent")] += len(line)
        self._until_review -= len(line)
        if self._until_review < 0:
            self.review()

    def recall(self, log: Path) -> None:
        """Estimate from a sample of the log who wrote its last hour, so that a restart gives nobody a new share."""
        step, now = self._capacity // _SAMPLES + 1, time.time()
        for path in (*rotated_files(log), log):
            with suppress(OSError), path.open("rb") as file:
                status = path.stat()
                for offset in range(step, status.st_size, step) if status.st_mtime > now - _HOUR else ():
                    file.seek(offset)
                    file.readline(MAX_LINE)
                    record = parse_record(file.readline(MAX_LINE)) or {}
                    age = now - to_milliseconds(record.get("time", "")) / 1000
                    client = record.get("client"), record.get("agent")
                    if 0 <= age < _HOUR and all(isinstance(name, str | None) for name in client):
                        self._charge(self._clock() - age, client, step)
        self.review()

    def review(self) -> None:
        """Decide anew who is past their share, and their pace. Call it once a second."""
        now = self._clock()
        while self._fresh:
            self._charge(now, *self._fresh.popitem())
        self._until_review = self._capacity // 100
        for minute in [minute for minute in self._sizes if _protected_until(minute) <= now]:
            del self._sizes[minute]
            self._used -= self._minutes.pop(minute)
        before, self.exceeded = self.exceeded, set()
        if self._sizes.total() <= (shared := _SHARED * self._capacity):
            return
        share = _fair_share(shared, self._used.values())
        self.exceeded = {client for client, used in self._used.items() if used > share and client[0]}
        self.pace = self._safe_pace(now)
        if (new := self.exceeded - before) and self._warnings.allows():
            address, agent = max(new, key=self._used.__getitem__)
            logger.warning(
                "Agent %s at %s is past its share of the audit log, and is slowed so that the last hour's records are "
                "kept. To allow more traffic, raise --audit-max-size or --audit-keep.",
                agent,
                address,
            )

    async def take_turn(self, client: ClientKey, is_withdrawn: Callable[[], object]) -> bool:
        """Wait until this client may have one more request or tunnel. Return False if too many of its own wait."""
        line = self._lines[client]
        if line.length >= _MOST_WAITING:
            return False
        line.length += 1
        try:
            async with line.lock:  # Each client books one turn at a time, so more connections earn it no more turns.
                if client in self.exceeded and not is_withdrawn():
                    await asyncio.sleep(self.book_turn())
        finally:
            line.length -= 1
            if not line.length:
                del self._lines[client]
        return True

    def book_turn(self) -> float:
        """Take the next free turn, and return in how many seconds it comes."""
        now = self._clock()
        turn = min(max(self._next_turn, now - _SAVED_UP), now + _LONGEST_TURN)
        self._next_turn = turn + _BYTES_IN_A_TURN / max(self.pace, 1)
        return max(turn - now, 0)

    def _charge(self, moment: float, client: ClientKey, size: int) -> None:
        minute = int(moment // _MINUTE)
        self._minutes[minute][client] += size
        self._sizes[minute] += size
        self._used[client] += size

    def _safe_pace(self, now: float) -> float:
        """Return the highest rate of writing at which every minute's records would last until they are an hour old."""
        room = _PACED * self._capacity
        pace = room / _HOUR
        for minute in sorted(self._sizes, reverse=True):
            room -= self._sizes[minute]
            pace = min(pace, room / (_protected_until(minute) - now))
        return pace


def _protected_until(minute: int) -> int:
    return (minute + 1) * _MINUTE + _HOUR


def _fair_share(room: float, needs: Iterable[int]) -> float:
    """Return the most that anyone gets, if each gets what it needs or else an equal part of what the others leave."""
    waiting = sorted(needs, reverse=True)
    while len(waiting) > 1 and waiting[-1] <= room / len(waiting):
        room -= waiting.pop()
    return room / len(waiting)
