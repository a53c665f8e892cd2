"""The little of ASN.1's DER encoding that trust stores need."""

from collections.abc import Iterator

INTEGER, OCTETS, OID, BMP_STRING, SEQUENCE, SET, EXPLICIT = 0x02, 0x04, 0x06, 0x1E, 0x30, 0x31, 0xA0
_LONG = 0x80
"""A length byte with this bit set says how many bytes the length takes."""


def encode(tag: int, *parts: bytes) -> bytes:
    content = b"".join(parts)
    if len(content) < _LONG:
        return bytes([tag, len(content)]) + content
    length = len(content).to_bytes((len(content).bit_length() + 7) // 8)
    return bytes([tag, _LONG | len(length)]) + length + content


def members(sequence: bytes) -> Iterator[bytes]:
    """Yield each value in a sequence, with its tag and length."""
    at, end = _content(sequence, 0)
    while at < end:
        _, after = _content(sequence, at)
        yield sequence[at:after]
        at = after


def _content(data: bytes, at: int) -> tuple[int, int]:
    """Return where the content of the value at `at` starts and ends."""
    length, start = data[at + 1], at + 2
    if length & _LONG:
        start += length - _LONG
        length = int.from_bytes(data[at + 2 : start])
    return start, start + length
