"""Reading a log file in blocks, and passing over those that hold nothing recent.

A clock can be set back, so no record's time says anything about its neighbours. Each block is searched once for its
newest time, which is far cheaper than parsing it. A log only grows, so the process remembers the answer.
"""

import io
import os
import re
from collections.abc import Iterator
from typing import BinaryIO

from egressgate.proxy.audit.chain import MAX_LINE

_BLOCK = 2**19
_FINGERPRINT = 2**12
_MAX_CACHED = 2**16
_TIME = re.compile(rb'time": *"([^"]*)')

_newest: dict[tuple[int, int], bytes] = {}
"""Each block's newest time, by its offset and the hash of its last bytes, whose seal covers all that came before."""


def lines_since(file: BinaryIO, end: int, since: str, *, backwards: bool = False) -> Iterator[bytes]:
    """Yield the lines before the offset `end`. Some of those that are dated before `since` are left out."""
    step = -1 if backwards else 1
    for start in range(0, end, _BLOCK)[::step]:
        if not since or start + _BLOCK + MAX_LINE > end or _newest_time(file, start, end) >= since.encode():
            yield from io.BytesIO(_read_block(file, start, end)).readlines()[::step]


def _newest_time(file: BinaryIO, start: int, end: int) -> bytes:
    key = (start, hash(os.pread(file.fileno(), _FINGERPRINT, start + _BLOCK - _FINGERPRINT)))
    if (newest := _newest.get(key)) is None:
        if len(_newest) >= _MAX_CACHED:
            _newest.clear()
        newest = _newest[key] = max(_TIME.findall(_read_block(file, start, end)), default=b"")[:32]
    return newest


def _read_block(file: BinaryIO, start: int, end: int) -> bytes:
    """Return the lines that begin in this block. One that is longer than any record is cut short."""
    file.seek(max(start - 1, 0))
    if start:
        file.readline(_BLOCK + 1)
    data = file.read(max(min(start + _BLOCK, end) - file.tell(), 0))
    return data + file.readline(min(MAX_LINE, end - file.tell())) if data and not data.endswith(b"\n") else data
