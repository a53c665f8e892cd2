"""Trust stores for the programs that read no PEM: Java's PKCS #12 file (RFC 7292), and Chromium's NSS database."""

import hashlib
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing
from enum import IntEnum

INTEGER, OCTETS, OID, BMP_STRING, SEQUENCE, SET, EXPLICIT = 0x02, 0x04, 0x06, 0x1E, 0x30, 0x31, 0xA0
_LONG = 0x80
"""A length byte with this bit set says how many bytes the length takes."""

_DATA = bytes.fromhex("2a864886f70d010701")  # 1.2.840.113549.1.7.1
_CERTIFICATE_BAG = bytes.fromhex("2a864886f70d010c0a0103")  # 1.2.840.113549.1.12.10.1.3
_X509_BAG = bytes.fromhex("2a864886f70d01091601")  # 1.2.840.113549.1.9.22.1
_FRIENDLY_NAME = bytes.fromhex("2a864886f70d010914")  # 1.2.840.113549.1.9.20
_TRUSTED_FOR = bytes.fromhex("6086480186f966adca7b0101")  # 2.16.840.1.113894.746875.1.1, which Java requires of a root
_ANY_USAGE = bytes.fromhex("551d2500")  # 2.5.29.37.0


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


def trust_store(roots: Iterable[bytes]) -> bytes:
    """Return a store that trusts these certificates, which are in DER form.

    It is put together here because `cryptography` would first parse every root. See `common/certificates.py`.
    """
    bags = encode(SEQUENCE, *(_bag(f"root-{number}", root) for number, root in enumerate(roots)))
    return encode(SEQUENCE, encode(INTEGER, b"\3"), _typed(_DATA, encode(SEQUENCE, _typed(_DATA, bags))))


def _bag(name: str, certificate: bytes) -> bytes:
    values = {_FRIENDLY_NAME: encode(BMP_STRING, name.encode("utf-16-be")), _TRUSTED_FOR: encode(OID, _ANY_USAGE)}
    attributes = sorted(encode(SEQUENCE, encode(OID, oid), encode(SET, value)) for oid, value in values.items())
    return encode(
        SEQUENCE,
        encode(OID, _CERTIFICATE_BAG),
        encode(EXPLICIT, _typed(_X509_BAG, certificate)),
        encode(SET, *attributes),
    )


def _typed(oid: bytes, content: bytes) -> bytes:
    return encode(SEQUENCE, encode(OID, oid), encode(EXPLICIT, encode(OCTETS, content)))


class _Attribute(IntEnum):
    CLASS = 0x0
    TOKEN = 0x1
    PRIVATE = 0x2
    LABEL = 0x3
    VALUE = 0x11
    CERTIFICATE_TYPE = 0x80
    ISSUER = 0x81
    SERIAL_NUMBER = 0x82
    SUBJECT = 0x101
    ID = 0x102
    TRUST_SERVER_AUTH = 0xCE536358
    CERTIFICATE_SHA1 = 0xCE5363B4


_CERTIFICATE, _X509 = (1).to_bytes(4), (0).to_bytes(4)
_TRUST, _TRUSTED_DELEGATOR = bytes.fromhex("ce534353"), bytes.fromhex("ce534352")


def certificate_database(roots: Iterable[bytes]) -> bytes:
    """Return a `cert9.db` that trusts these certificates, which are in DER form, to vouch for servers.

    The database is SQLite. Each row is a PKCS #11 object, and each column is an attribute, named `a` and its number in
    hex.
    """
    objects = [each for number, root in enumerate(roots) for each in _objects(f"root-{number}", root)]
    with closing(sqlite3.connect(":memory:", autocommit=True)) as database:
        database.execute(f"CREATE TABLE nssPublic (id PRIMARY KEY, {', '.join(f'a{each:x}' for each in _Attribute)})")
        database.executemany(
            f"INSERT INTO nssPublic VALUES (?{', ?' * len(_Attribute)})",
            [(number, *map(each.get, _Attribute)) for number, each in enumerate(objects, 1)],
        )
        return database.serialize()


def _objects(label: str, root: bytes) -> list[dict[_Attribute, bytes]]:
    """Return the certificate and the trust in it, which NSS matches by issuer and serial number."""
    signed = next(members(root))
    serial, _, issuer, _, subject, *_ = (field for field in members(signed) if field[0] != EXPLICIT)
    digest = hashlib.sha1(root, usedforsecurity=False).digest()
    common = {
        _Attribute.TOKEN: b"\1",
        _Attribute.PRIVATE: b"\0",
        _Attribute.LABEL: label.encode(),
        _Attribute.ISSUER: issuer,
        _Attribute.SERIAL_NUMBER: serial,
    }
    certificate = {
        _Attribute.CLASS: _CERTIFICATE,
        _Attribute.CERTIFICATE_TYPE: _X509,
        _Attribute.VALUE: root,
        _Attribute.SUBJECT: subject,
        _Attribute.ID: digest,
    }
    trust = {
        _Attribute.CLASS: _TRUST,
        _Attribute.CERTIFICATE_SHA1: digest,
        _Attribute.TRUST_SERVER_AUTH: _TRUSTED_DELEGATOR,
    }
    return [common | certificate, common | trust]
