"""Undoing a Content-Encoding as the bytes arrive, in pieces of bounded size however far they expand."""

import sys
import zlib
from collections.abc import Generator, Iterator, Sequence
from typing import Any

import brotli

from egressgate.proxy.content.errors import Unreadable

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

PIECE = 2**18
_INPUT = _TABLES = 2**14
_WINDOWS = {"gzip": 2**16, "x-gzip": 2**16, "deflate": 2**16, "zstd": 2**23, "br": 2**24}
"""The most memory that each decoder may use. HTTP limits zstd's window to this."""
CODINGS = frozenset(_WINDOWS)
_NOT_CODINGS = frozenset(("", "identity", "none", "binary", "utf-8", "utf8", "aws-chunked"))
"""Object stores serve whatever their users put in this header. None of these hides a body's bytes."""


class Decoder:
    def __init__(self, coding: str) -> None:
        self._coding, self._given, self._window = coding, 0, _WINDOWS[coding]
        self._library: Any = None
        """The decompressor, while it is inside a compressed stream. A body may be several streams in a row."""

    @property
    def has_ended(self) -> bool:
        return self._library is None

    @property
    def memory(self) -> int:
        """What it holds between two calls of `feed`: its tables, and as much of its window as it has filled."""
        return 0 if self.has_ended else _TABLES + min(self._given, self._window)

    @property
    def working_memory(self) -> int:
        """What it holds by the end of its next step. Brotli may fill its whole window before it gives a piece."""
        filled = self._window if self._coding == "br" else min(self._given + PIECE, self._window)
        return _TABLES + filled + 2 * PIECE

    def feed(self, data: bytes) -> Iterator[bytes]:
        """Yield what the data adds. A piece may be empty, as the first is, so that a caller can wait before a step."""
        try:
            for start in range(0, len(data), _INPUT):
                rest = data[start : start + _INPUT]
                while rest:
                    self._library = self._library or self._begin(rest[0])
                    yield b""
                    rest = yield from (self._feed_brotli if self._coding == "br" else self._feed_stream)(rest)
        except (zlib.error, zstd.ZstdError, brotli.error):
            raise Unreadable(f"it is not valid {self._coding}") from None

    def finish(self) -> None:
        if not self.has_ended:
            raise Unreadable(f"it ends in the middle of its {self._coding} stream")

    def _begin(self, first_byte: int) -> Any:
        self._given = 0
        if self._coding == "br":  # RFC 7932 section 9.1.
            self._window = 2 ** (17 + (first_byte >> 1 & 7) if first_byte & 1 else 16)
            return brotli.Decompressor()
        if self._coding == "zstd":
            return zstd.ZstdDecompressor(options={zstd.DecompressionParameter.window_log_max: 23})
        if self._coding == "deflate":  # Some servers leave out zlib's header, and clients have learnt to accept that.
            return zlib.decompressobj(zlib.MAX_WBITS if first_byte & 0x0F == zlib.DEFLATED else -zlib.MAX_WBITS)
        return zlib.decompressobj(zlib.MAX_WBITS + 16)

    def _feed_stream(self, data: bytes) -> Generator[bytes, None, bytes]:
        """Return what follows the stream's end, if that comes."""
        library = self._library
        while True:
            piece = library.decompress(data, PIECE)
            self._given += len(piece)
            yield piece
            if library.eof:
                self._library = None
                return bytes(library.unused_data)
            if len(piece) < PIECE:
                return b""
            data = b"" if self._coding == "zstd" else library.unconsumed_tail

    def _feed_brotli(self, data: bytes) -> Generator[bytes, None, bytes]:
        library = self._library
        while piece := library.process(data, output_buffer_limit=PIECE):
            self._given += len(piece)
            yield piece
            data = b""
            if library.is_finished():
                break
        if library.is_finished():
            self._library = None
        return b""


def hides_bytes(codings: Sequence[str]) -> bool:
    return not _NOT_CODINGS.issuperset(codings)


def decoder_for(codings: Sequence[str]) -> Decoder | None:
    """Return the decoder for a Content-Encoding, or None if the body is not encoded."""
    if not (codings := [coding for coding in codings if coding not in _NOT_CODINGS]):
        return None
    if len(codings) > 1 or codings[0] not in CODINGS:
        raise Unreadable("its Content-Encoding is not one of gzip, deflate, br and zstd")
    return Decoder(codings[0])
