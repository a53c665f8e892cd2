"""Finding secrets in a stream of bytes, as they are and in base64, hex, percent-encoding and gzip.

Hyperscan looks for the shapes' anchors, in every one of those spellings, in a single pass. Only the text around a hit
is decoded and held to the shape's whole pattern. Each block is scanned with the end of the one before it, so it makes
no difference where the stream is cut.

The shapes are public. The proxy's own secrets have no anchors, since what followed from a hit would tell a sandbox that
its guess begins one: `secret_search.py` finds them only whole.
"""

import binascii
import itertools
import re
import zlib
from base64 import b64encode
from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Sequence
from contextlib import suppress
from enum import Enum, auto
from functools import cache
from typing import Any, NamedTuple

import hyperscan
from msgspec import Struct

from egressgate.proxy.content.errors import ContentTooLarge
from egressgate.proxy.content.escapes import as_shown
from egressgate.proxy.content.secret_search import SecretSearch
from egressgate.proxy.content.secret_shapes import CUT, WELL_KNOWN, Shape
from egressgate.proxy.policy.terms import SecretKind

MAX_EXPANSION = 200
_SHORTEST = 8
"""A shorter secret would be found by chance."""
_BLOCK = 2**16
_BEFORE, _AFTER = 256, 1024
"""How far a match, in its longest spelling, reaches on each side of its anchor."""
_ANCHOR = 6
_LINE_BREAKS = (b"\n", b"\r\n", b"\\n")
_GZIP = b"\x1f\x8b\x08"
_COULD_GO_ON = re.compile(rb"[!#-~\r\n]*")
_OTHER_ESCAPES = {byte: (b"\\%c" % byte,) for byte in b'/"\\'} | {ord(" "): (b"+",)}
_FROM_URL_SAFE = bytes.maketrans(b"-_", b"+/")
_NOT_BASE64 = re.compile(rb"[^\w+/-]+")
_NOT_HEX = re.compile(rb"[^0-9a-fA-F]+")


class Spelling(Enum):
    TEXT = auto()
    BASE64 = auto()
    HEX = auto()


class Shapes:
    """Some shapes, compiled, and perhaps the proxy's own secrets. Only one thread may search with them."""

    def __init__(self, shapes: Iterable[Shape], secrets: SecretSearch | None = None) -> None:
        self.secrets = secrets
        self.meanings: list[tuple[Shape, Spelling] | None] = [None]
        """What each literal stands for, by its id. The first is the start of a gzip file."""
        literals, flags = [_GZIP], [0]
        for shape in shapes:
            for literal, spelling, any_case in {each for anchor in shape.anchors for each in _spellings(anchor)}:
                self.meanings.append((shape, spelling))
                literals.append(literal)
                flags.append(hyperscan.HS_FLAG_CASELESS * any_case)
        self._database = hyperscan.Database(mode=hyperscan.HS_MODE_BLOCK)
        self._database.compile(literals, ids=list(range(len(literals))), flags=flags, literal=True)

    def hits(self, text: bytes) -> list[tuple[int, int]]:
        """Return the id and the end of each literal in the text."""
        found: list[tuple[int, int]] = []
        self._database.scan(text, lambda id, start, end, flags, context: found.append((id, end)))
        return found


@cache
def well_known() -> Shapes:
    return Shapes(WELL_KNOWN)


def compile_secrets(secrets: Iterable[str]) -> Shapes:
    sought = [secret for secret in secrets if len(secret) >= _SHORTEST]
    return Shapes((), SecretSearch(sought, joins_lines=True) if sought else None)


class Place(Struct, frozen=True):
    """A stretch of a text that has anchors in one spelling, and the shapes whose anchors they are."""

    start: int
    end: int
    spelling: Spelling
    suspects: Collection[Shape]

    @property
    def cost(self) -> int:
        return _BLOCK * len(self.suspects)

    def shapes_in(self, text: bytes) -> list[Shape]:
        """Return the suspects of which there is a key here."""
        window = CUT * (self.start > 0) + text[self.start : self.end]
        plain = as_shown(window).text
        views = {window, plain} if self.spelling is Spelling.TEXT else decoded(plain, self.spelling)
        return [shape for shape in self.suspects if any(any(shape.keys_in(view)) for view in views)]


class Anchors(NamedTuple):
    places: list[Place]
    gzip_files: list[int]
    """Where such files may start."""
    last: int
    """Where the last anchor ends, or 0."""


def anchors_in(text: bytes, compiled: Sequence[Shapes], exempt: Collection[SecretKind]) -> Anchors:
    cells: dict[tuple[int, Spelling], list[tuple[int, Shape]]] = {}
    files, last = [], 0
    for shapes in compiled:
        for id, end in shapes.hits(text):
            if (meaning := shapes.meanings[id]) is None:
                files.append(end - len(_GZIP))
            elif meaning[0].kind not in exempt:
                cells.setdefault((end // _AFTER, meaning[1]), []).append((end, meaning[0]))
                last = max(last, end)
    places = []
    for (_, spelling), hits in cells.items():
        ends, suspects = zip(*hits, strict=True)
        places.append(Place(max(min(ends) - _BEFORE, 0), max(ends) + _AFTER, spelling, dict.fromkeys(suspects)))
    return Anchors(places, files, last)


class _GzipFile(Struct, frozen=True):
    library: Any
    search: "StreamScan"


class StreamScan:
    """One stream. `on_find` hears the kind of each secret, perhaps more than once, and may raise."""

    def __init__(
        self,
        shapes: Sequence[Shapes],
        exempt: Collection[SecretKind],
        on_find: Callable[[SecretKind], object],
        *,
        opens_gzip: bool = True,
    ) -> None:
        self.size = 0
        """How many bytes have been scanned, with those that came out of gzip files."""
        self._shapes, self._exempt, self._on_find, self._opens_gzip = shapes, exempt, on_find, opens_gzip
        self._secrets = next((each.secrets for each in shapes if each.secrets), None)
        self._tail = self._open_end = b""
        self._is_unsettled = False
        self._file: _GzipFile | None = None

    @property
    def reach(self) -> int:
        """How many of the last bytes could always be the first part of one of the proxy's own secrets."""
        return self._secrets.reach if self._secrets else 0

    @property
    def is_unsettled(self) -> bool:
        """Whether the last bytes begin as a well-known key does, and so should not be passed on yet."""
        return self._is_unsettled or (self._file is not None and self._file.search.is_unsettled)

    def feed(self, data: bytes) -> Iterator[int]:
        """Scan the data. After each step, yield its cost as the number of plain bytes that would take as long."""
        for start in range(0, len(data), _BLOCK):
            text, known = self._tail + data[start : start + _BLOCK], len(self._tail)
            self._tail = text if len(text) <= _BEFORE + _AFTER else CUT + text[-_BEFORE - _AFTER :]
            self.size += len(text) - known
            yield self._look_for_secrets(text[known:])
            files = yield from self._look(text)
            if self._opens_gzip:
                yield from self._open_files(text, known, files)

    def finish(self) -> None:
        if self._file:
            self._file.search.finish()
        if self._is_unsettled:
            list(self._look(self._tail + b"\n"))
        self._is_unsettled, self._file = False, None

    def scan_whole(self, text: bytes) -> None:
        """Scan a short text that stands alone, such as a head."""
        self._look_for_secrets(text)
        list(self._look(text + b"\n"))

    def _look_for_secrets(self, data: bytes) -> int:
        """Return the cost."""
        if not self._secrets or SecretKind.PROXY_SECRET in self._exempt:
            return 0
        spans, work = self._secrets.find(text := self._open_end + data)
        if spans:
            self._on_find(SecretKind.PROXY_SECRET)
        self._open_end = self._secrets.open_end(text)
        return work + len(text) - len(data)

    def _look(self, text: bytes) -> Generator[int, None, list[int]]:
        """Return where gzip files may start."""
        places, files, last = anchors_in(text, self._shapes, self._exempt)
        yield len(text)
        for place in places:
            for shape in place.shapes_in(text):
                if shape.kind not in self._exempt:
                    self._on_find(shape.kind)
            yield place.cost
        self._is_unsettled = bool(last and last + _AFTER > len(text) and _COULD_GO_ON.fullmatch(text, last))
        return files

    def _open_files(self, text: bytes, at: int, starts: list[int]) -> Iterator[int]:
        """Scan the gzip files in the text, which is new from `at`. What only looked like one soon fails."""
        done = 0
        if self._file:
            done = yield from self._inflate(self._file, text, at)
        for start in sorted(set(starts)):
            if not self._file and start >= done and start + len(_GZIP) > at:
                search = StreamScan(self._shapes, self._exempt, self._on_find, opens_gzip=False)
                self._file = _GzipFile(zlib.decompressobj(zlib.MAX_WBITS + 16), search)
                done = yield from self._inflate(self._file, text, start)

    def _inflate(self, file: _GzipFile, text: bytes, at: int) -> Generator[int, None, int]:
        """Return where the next file may start. This one is dropped if it has ended or failed."""
        rest = text[at:]
        yield _BLOCK
        with suppress(zlib.error):
            while not file.library.eof and (piece := file.library.decompress(rest, _BLOCK)):
                self.size += len(piece)
                yield from file.search.feed(piece)
                rest = file.library.unconsumed_tail
            if not file.library.eof:
                return len(text)
            at = len(text) - len(file.library.unused_data)
        file.search.finish()
        self._file = None
        return at


def find(text: bytes, shapes: Sequence[Shapes]) -> SecretKind | None:
    """Return the kind of the first secret in a short text."""
    found: list[SecretKind] = []
    StreamScan(shapes, (), found.append).scan_whole(text)
    return found[0] if found else None


def check_expansion(received: int, scanned: int, free: int) -> None:
    if scanned > free + MAX_EXPANSION * received:
        raise ContentTooLarge(f"it expands to more than {MAX_EXPANSION} times its size")


def _spellings(anchor: bytes) -> Iterator[tuple[bytes, Spelling, bool]]:
    """Yield each literal that an anchor may become, with its spelling and whether its case may differ."""
    anchor = anchor[:_ANCHOR]
    yield anchor, Spelling.TEXT, False
    forms = [(bytes([byte]), b"%%%02x" % byte, *_OTHER_ESCAPES.get(byte, ())) for byte in anchor]
    for count in range(1, len(anchor) + 1):  # The first byte that is escaped, and enough on each side to be rare.
        for escaped, *following in itertools.product(forms[count - 1][1:], *forms[count : max(count + 1, 3)]):
            yield anchor[: count - 1] + escaped + b"".join(following), Spelling.TEXT, True
    yield from ((literal, Spelling.HEX, True) for literal in _wrapped(anchor[:4].hex().encode(), step=2))
    for shift in range(3):
        # Only the characters that depend on the anchor alone, and not on its neighbours.
        letters = b64encode(bytes(shift) + anchor)[-(-shift * 4 // 3) : (shift + len(anchor)) * 4 // 3]
        for alphabet in (letters, letters.replace(b"+", b"-").replace(b"/", b"_")):
            yield from ((literal, Spelling.BASE64, False) for literal in _wrapped(alphabet, step=1))


def _wrapped(literal: bytes, step: int) -> Iterator[bytes]:
    """Yield the literal, and what it becomes if a line ends inside it."""
    yield literal
    for at, line_break in itertools.product(range(step, len(literal), step), _LINE_BREAKS):
        yield literal[:at] + line_break + literal[at:]


def decoded(plain: bytes, spelling: Spelling) -> list[bytes]:
    """Return each way to decode base64 or hex. Where a run starts is not known, so every alignment is tried."""
    joined = plain.translate(None, b"\r\n") + b" "  # What parts two runs becomes zeros, which part two words.
    if spelling is Spelling.HEX:
        digits = _NOT_HEX.sub(b"00", joined)
        return [binascii.a2b_hex(digits[at : len(digits) - (len(digits) - at) % 2]) for at in range(2)]
    letters = _NOT_BASE64.sub(b"AAAA", joined).translate(_FROM_URL_SAFE)
    return [binascii.a2b_base64(letters[at : len(letters) - (len(letters) - at) % 4]) for at in range(4)]
