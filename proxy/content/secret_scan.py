"""Finding secrets in a stream of bytes, as they are and in base64, hex, percent-encoding and gzip.

Hyperscan looks for the shapes' anchors, in every one of those spellings, in a single pass. Only the text around a hit is
decoded and held to the shape's whole pattern. Each block is scanned with the end of the one before it, so it makes no
difference where the stream is cut.
"""

import binascii
import itertools
import re
import zlib
from base64 import b64encode
from collections.abc import Collection, Generator, Iterable, Iterator, Sequence
from enum import Enum, auto
from functools import cache
from urllib.parse import unquote_to_bytes

import hyperscan

from egressgate.proxy.content.errors import TooLarge
from egressgate.proxy.content.secret_shapes import PLACEHOLDER, SHORTEST, WELL_KNOWN, Shape, shape_of
from egressgate.proxy.policy.content_rules import SecretKind

MAX_EXPANSION = 200
_BLOCK = 2**16
_BEFORE, _AFTER = 256, 1024
"""How far a match, in its longest spelling, reaches on each side of its anchor."""
_ANCHOR = 6
_LINE_BREAKS = (b"\n", b"\r\n", b"\\n")
_GZIP = b"\x1f\x8b\x08"
_CUT = b"0"
"""This goes where a text was cut, which is not the start of a word."""
_COULD_GO_ON = re.compile(rb"[!#-~\r\n]*")
_ESCAPES = ((b"\\n", b"\n"), (b"\\r", b"\r"), (b"\\t", b"\t"), (b"\\/", b"/"), (b'\\"', b'"'), (b"\\\\", b"\\"))
_FROM_URL_SAFE = bytes.maketrans(b"-_", b"+/")
_NOT_BASE64 = re.compile(rb"[^\w+/-]+")
_NOT_HEX = re.compile(rb"[^0-9a-fA-F]+")


class Spelling(Enum):
    TEXT = auto()
    BASE64 = auto()
    HEX = auto()


class SecretFound(Exception):
    def __init__(self, kind: SecretKind) -> None:
        super().__init__(kind)
        self.kind = kind


class Shapes:
    """Some shapes, compiled. Only one thread may search with them."""

    def __init__(self, shapes: Iterable[Shape]) -> None:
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
    return Shapes(shape_of(secret) for secret in secrets if len(secret) >= SHORTEST)


class Search:
    """One stream. `feed` and `finish` raise `SecretFound`."""

    def __init__(self, shapes: Sequence[Shapes], exempt: Collection[SecretKind], *, opens_gzip: bool = True) -> None:
        self._shapes, self._exempt, self._opens_gzip = shapes, exempt, opens_gzip
        self._tail = b""
        self._is_unsettled = False
        self._file: _GzipFile | None = None

    @property
    def is_unsettled(self) -> bool:
        """Whether the last bytes could be the first part of a secret, and so should not be passed on yet."""
        return self._is_unsettled or (self._file is not None and self._file.search.is_unsettled)

    def feed(self, data: bytes) -> Iterator[int]:
        """Scan the data. After each step, yield its cost as the number of plain bytes that would take as long."""
        for start in range(0, len(data), _BLOCK):
            text, known = self._tail + data[start : start + _BLOCK], len(self._tail)
            self._tail = text if len(text) <= _BEFORE + _AFTER else _CUT + text[-_BEFORE - _AFTER :]
            files = yield from self._look(text)
            if self._opens_gzip:
                yield from self._open_files(text, known, files)

    def finish(self) -> None:
        if self._file:
            self._file.search.finish()
        if self._is_unsettled:
            _run(self._look(self._tail + b"\n"))
        self._is_unsettled, self._file = False, None

    def _look(self, text: bytes) -> Generator[int, None, list[int]]:
        """Return where gzip files may start."""
        places: dict[tuple[int, Spelling], set[Shape]] = {}
        files, last = [], 0
        for shapes in self._shapes:
            for id, end in shapes.hits(text):
                if (meaning := shapes.meanings[id]) is None:
                    files.append(end - len(_GZIP))
                elif meaning[0].kind not in self._exempt:
                    places.setdefault((end // _AFTER, meaning[1]), set()).add(meaning[0])
                    last = max(last, end)
        yield len(text)
        for (cell, spelling), suspects in places.items():
            start = cell * _AFTER - _BEFORE
            views = _decoded(_CUT * (start > 0) + text[max(start, 0) : (cell + 2) * _AFTER], spelling)
            for shape, view in itertools.product(suspects, views):
                if any(_is_real(shape, match[0]) for match in shape.pattern.finditer(view)):
                    raise SecretFound(shape.kind)
            yield _BLOCK * len(suspects)
        self._is_unsettled = bool(last and last + _AFTER > len(text) and _COULD_GO_ON.fullmatch(text, last))
        return files

    def _open_files(self, text: bytes, at: int, starts: list[int]) -> Iterator[int]:
        """Scan the gzip files in the text, which is new from `at`. What only looked like one soon fails, and is left."""
        pending = iter(sorted({start for start in starts if start + len(_GZIP) > at}))
        done = 0
        while True:
            if not self._file:
                if (at := next((start for start in pending if start >= done), -1)) < 0:
                    return
                self._file = _GzipFile(Search(self._shapes, self._exempt, opens_gzip=False))
            if (unused := (yield from self._file.feed(text[at:]))) is None:
                return
            self._file.search.finish()
            self._file, done = None, len(text) - unused


class _GzipFile:
    def __init__(self, search: Search) -> None:
        self.search = search
        self._library = zlib.decompressobj(zlib.MAX_WBITS + 16)

    def feed(self, data: bytes) -> Generator[int, None, int | None]:
        """Return None while the file goes on, and then how many of these bytes were not a part of it."""
        rest = data
        try:
            while piece := self._library.decompress(rest, _BLOCK):
                yield _BLOCK
                yield from self.search.feed(piece)
                rest = self._library.unconsumed_tail
                if self._library.eof:
                    break
        except zlib.error:
            yield _BLOCK
            return len(data)
        return len(self._library.unused_data) if self._library.eof else None


def find(text: bytes, shapes: Sequence[Shapes], exempt: Collection[SecretKind] = ()) -> SecretKind | None:
    """Return the kind of the first secret in a short text."""
    search = Search(shapes, exempt, opens_gzip=False)
    try:
        _run(search.feed(text + b"\n"))
    except SecretFound as found:
        return found.kind
    return None


def _run(steps: Iterable[int]) -> None:
    for _ in steps:
        pass


def _is_real(shape: Shape, match: bytes) -> bool:
    return shape.kind in (SecretKind.PROXY_SECRET, SecretKind.PRIVATE_KEY) or not PLACEHOLDER.search(match)


def _spellings(anchor: bytes) -> Iterator[tuple[bytes, Spelling, bool]]:
    """Yield each literal that an anchor may become, with its spelling and whether its case may differ."""
    anchor = anchor[:_ANCHOR]
    yield anchor, Spelling.TEXT, False
    forms = [(bytes([byte]), b"%%%02x" % byte, *[b"\\%c" % byte] * (byte in b'/"\\')) for byte in anchor]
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


def _decoded(text: bytes, spelling: Spelling) -> Collection[bytes]:
    """Return each way to decode a text. Where an encoded run starts is not known, so every alignment is tried."""
    unescaped = text
    for escape, meaning in _ESCAPES if b"\\" in text else ():
        unescaped = unescaped.replace(escape, meaning)
    plain = unquote_to_bytes(unescaped)
    if spelling is Spelling.TEXT:
        return {text, unescaped, plain}
    joined = plain.translate(None, b"\r\n") + b" "  # What parts two runs becomes zeros, which part two words.
    if spelling is Spelling.HEX:
        digits = _NOT_HEX.sub(b"00", joined)
        return [binascii.a2b_hex(digits[at : len(digits) - (len(digits) - at) % 2]) for at in range(2)]
    letters = _NOT_BASE64.sub(b"AAAA", joined).translate(_FROM_URL_SAFE)
    return [binascii.a2b_base64(letters[at : len(letters) - (len(letters) - at) % 4]) for at in range(4)]
