"""The format of one line of the log.

A line is a JSON object whose last field seals the bytes before it: `hash` is their SHA-256, or `hmac` their HMAC-SHA256
if the log has a key. `prev`, inside those bytes, is the seal of the record before. Times are in UTC, and sort as text.
"""

import codecs
import hashlib
import hmac
import re
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from egressgate.proxy.common.errors import SetupError, trying_to
from egressgate.proxy.common.text import printable

type Record = dict[str, Any]

VERSION = 1
GENESIS = "0" * 64
MAX_LINE = 2**20
_MAX_VALUE = 2**14
_MIN_KEY = 16
_SEAL = re.compile(rb',"(hash|hmac)":"([0-9a-f]{64})"\}\r?\n?')
_SEAL_START = b',"h'
_ENCODER = msgspec.json.Encoder()

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MILLISECOND = timedelta(milliseconds=1)


class Line(Struct, frozen=True):
    """A record with its own bytes. Whatever hands records on writes these bytes, since the seal covers only them."""

    record: Record
    text: bytes

    @classmethod
    def of(cls, record: Record, line: bytes) -> "Line":
        return cls(record, line.removeprefix(codecs.BOM_UTF8).strip())


class Link(Struct, frozen=True):
    """A line that has the shape of a record. `holds` says whether it is also unaltered."""

    record: Record
    body: bytes
    seal: str
    keyed: bool

    @property
    def seq(self) -> int:
        return int(self.record["seq"])

    def holds(self, key: bytes | None) -> bool:
        return self.keyed == (key is not None) and hmac.compare_digest(self.seal, _digest(self.body, key))


def seal(record: Record, key: bytes | None) -> tuple[bytes, str]:
    """Return the line to write for a record, and its seal. A value that no line could hold is replaced in `record`."""
    if (text := _encode(record, MAX_LINE // 2)) is None:  # One such value must not cost a batch its records.
        record |= {name: _stand_in(value) for name, value in record.items() if _encode(value, _MAX_VALUE) is None}
        text = _ENCODER.encode(record)
    body = text[:-1]
    digest = _digest(body, key)
    return b'%s,"%s":"%s"}\n' % (body, b"hash" if key is None else b"hmac", digest.encode()), digest


def parse_link(line: bytes) -> Link | None:
    line = line.removeprefix(codecs.BOM_UTF8)
    start = line.rfind(_SEAL_START)
    match = _SEAL.fullmatch(line, max(start, 0))
    record = parse_record(line)
    if match is None or record is None:
        return None
    return Link(record, line[:start], match[2].decode(), keyed=match[1] == b"hmac")


def parse_record(line: bytes) -> Record | None:
    try:
        record = msgspec.json.decode(line.removeprefix(codecs.BOM_UTF8))
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return None
    shaped = isinstance(record, dict) and type(record.get("seq")) is int and isinstance(record.get("event"), str)
    return record if shaped else None


def read_key(path: Path | None) -> bytes | None:
    if path is None:
        return None
    fix = f"Make one with: (umask 077; openssl rand -hex 32 > {path})"
    with trying_to(f"read the audit key {path}", fix):
        key = path.read_bytes().strip()
    if len(key) < _MIN_KEY:
        raise SetupError(f"The audit key {path} is shorter than {_MIN_KEY} bytes. {fix}")
    return key


def _encode(value: object, limit: int) -> bytes | None:
    """Return None if the JSON is too long, or cannot be written, as a lone surrogate or an enormous number cannot."""
    try:
        text = _ENCODER.encode(value)
    except ValueError:
        return None
    return text if len(text) <= limit else None


def _stand_in(value: object) -> str | None:
    return printable(value, _MAX_VALUE // 2) if isinstance(value, str) else None


def _digest(body: bytes, key: bytes | None) -> str:
    return hashlib.sha256(body).hexdigest() if key is None else hmac.digest(key, body, "sha256").hex()


def format_moment(moment: datetime) -> str:
    return moment.replace(tzinfo=None).isoformat(timespec="milliseconds") + "Z"


def to_milliseconds(time: str) -> int:
    """Convert a record's time. One that is no time, or names no zone, counts as the start of 1970."""
    try:
        return (datetime.fromisoformat(time) - _EPOCH) // _MILLISECOND
    except (ValueError, TypeError):
        return 0


def from_milliseconds(milliseconds: int) -> str:
    return format_moment(_EPOCH + milliseconds * _MILLISECOND)
