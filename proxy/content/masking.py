"""Overwriting secrets in a stream of bytes. The stream keeps its length, so what describes it stays true.

The end of what has come is held back, since the rest of a secret may follow. How much is held never depends on what
the secrets are: it is a fixed tail, or what follows the end of a line or a message. The search goes on across whatever
is released early, so that at least the rest of a secret is masked.
"""

import re
from collections import deque
from collections.abc import Iterable, Iterator

from egressgate.proxy.content.errors import Unreadable
from egressgate.proxy.content.secret_search import SecretSearch, Span
from egressgate.proxy.content.streams import Frame, MessageEnds, WebSocketReader, ends_message, is_control

REDACTED = b"REDACTED"
_BLOCK = 2**16
_MOST_FRAMES = 2**14


def merged(spans: Iterable[Span]) -> list[Span]:
    """Spans that overlap become one, or a guess that overlapped a secret would leave the secret's end showing."""
    result: list[Span] = []
    for start, end in sorted(spans):
        if result and start < result[-1][1]:
            result[-1] = result[-1][0], max(end, result[-1][1])
        else:
            result.append((start, end))
    return result


def masked(text: bytes, spans: Iterable[Span], *, keeps_length: bool = True) -> bytes:
    parts: list[bytes] = []
    at = 0
    for start, end in merged(spans):
        mask = REDACTED.ljust(end - start, b"*")[: end - start] if keeps_length else REDACTED
        parts += (text[at : max(start, 0)], mask[max(-start, 0) :])
        at = max(end, 0)
    return b"".join([*parts, text[at:]])


class Masker:
    """Holds a fixed tail. Offsets count from the start of the stream."""

    def __init__(self, search: SecretSearch, length: int | None = None) -> None:
        self.received = self.released = 0
        self.has_masked = False
        self._search, self._length = search, length
        self._open_end = b""
        self._recent = b""
        """The last bytes that were received, masked. All that are held are among them."""

    @property
    def settled(self) -> int:
        """No secret that is still to be found begins before this offset."""
        return self.received - len(self._open_end)

    @property
    def is_holding(self) -> bool:
        """Whether there is anything that `release` would give after a pause."""
        return self.released < self.received

    def feed(self, data: bytes) -> Iterable[bytes]:
        """Return the pieces that may go on now."""
        if len(data) == self._length:  # It is the whole body, so there is nothing to hold.
            self.received = self.released = self._length
            spans = self._search.find(data).spans
            return (masked(data, spans) if spans else data,)
        self._add(data)
        if self._length is None:
            until = max(self.received - self._search.reach, self._offset_of(self._recent.rfind(b"\n") + 1))
        else:
            until = self.received - self._search.reach * (self.received < self._length)
        return (self.release(until),)

    def release(self, until: int) -> bytes:
        """Return what is held before an offset."""
        start, self.released = self.released, max(self.released, until)
        return self._recent[start - self._offset_of(0) : self.released - self._offset_of(0)]

    def finish(self) -> bytes:
        return self.release(self.received)

    def _offset_of(self, index: int) -> int:
        return self.received - len(self._recent) + index

    def _add(self, data: bytes) -> None:
        held, text = self._recent[self.released - self._offset_of(0) :], self._open_end + data
        spans = self._search.find(text).spans
        self._recent = held + data
        if spans:
            shift = len(self._recent) - len(text)
            self._recent = masked(self._recent, [(start + shift, end + shift) for start, end in spans])
            self.has_masked = True
        self.received += len(data)
        self._open_end = self._search.open_end(text)


class BlockMasker(Masker):
    """For a body that was compressed. How much each read decodes to shows how well the origin could compress it.

    That in turn shows whether a guess in the body resembles a secret in the body. So the pieces end only at fixed
    offsets, and at the ends of records, such as server-sent events.
    """

    def __init__(self, search: SecretSearch, record_end: re.Pattern[bytes] | None) -> None:
        super().__init__(search)
        self._record_end = record_end

    def feed(self, data: bytes) -> Iterator[bytes]:
        self._add(data)
        matches = self._record_end.finditer(self._recent) if self._record_end else ()
        ends = [self._offset_of(match.end()) for match in matches]
        safe = max([self.received - self._search.reach, *ends[-1:]])
        blocks = range(self.released - self.released % _BLOCK + _BLOCK, safe + 1, _BLOCK)
        return map(self.release, sorted({*ends, *blocks}))


class RpcMasker(Masker):
    """For gRPC. Half of a message is of no use to a client, so a pause releases nothing."""

    def __init__(self, search: SecretSearch) -> None:
        super().__init__(search)
        self._ends = MessageEnds()

    @property
    def is_holding(self) -> bool:
        return False

    def feed(self, data: bytes) -> Iterable[bytes]:
        self._add(data)
        self._ends.feed(data)
        if self._ends.has_compressed:
            raise Unreadable("it has a compressed message, and does not name the encoding")
        return (self.release(max(self.received - self._search.reach, self._ends.last)),)


class WebSocketMasker(Masker):
    """Searches the payloads as one stream, and puts the frames' heads back between them as they were.

    Offsets count only payloads. A pause releases whole frames, and never the end of half a frame.
    """

    def __init__(self, search: SecretSearch) -> None:
        super().__init__(search)
        self._reader = WebSocketReader()
        self._heads: deque[tuple[int, bytes]] = deque()
        self._frame = Frame(b"", 0)
        self._frame_end = self._message_end = 0

    @property
    def is_holding(self) -> bool:
        return self.released < self._frame_end

    def feed(self, data: bytes) -> Iterable[bytes]:
        payloads, offset, begun = [], self.received, len(self._reader.unread[:1])
        for item in self._reader.feed(data):
            if isinstance(item, Frame):
                self._heads.append((offset, self._masked_head(item)[begun:]))
                begun = 0
                self._frame = item
            else:
                payloads.append(item.data)
                offset += len(item.data)
                if item.is_last:
                    self._frame_end = offset
                    self._message_end = offset if ends_message(self._frame) else self._message_end
        if self._reader.unread and not begun:  # A frame's first byte has only flags, and need not wait for the rest.
            self._heads.append((offset, self._reader.unread[:1]))
        self._add(b"".join(payloads))
        whole = self._frame_end if len(self._heads) > _MOST_FRAMES else self._message_end
        return (self._with_heads(max(self.received - self._search.reach, whole)),)

    def release(self, until: int) -> bytes:
        return self._with_heads(min(until, self._frame_end))

    def finish(self) -> bytes:
        return self._with_heads(self.received)

    def _masked_head(self, frame: Frame) -> bytes:
        if not is_control(frame):
            return frame.head
        return frame.head[:2] + masked(frame.head[2:], self._search.find(frame.head[2:]).spans)

    def _with_heads(self, until: int) -> bytes:
        parts: list[bytes] = []
        while self._heads and self._heads[0][0] <= max(until, self.released):
            offset, head = self._heads.popleft()
            parts += (super().release(offset), head)
        return b"".join([*parts, super().release(until)])
