"""A Java trust store: a PKCS #12 file (RFC 7292) that holds only certificates, and has no password.

It is put together here because `cryptography` would first parse every root. See `common/certificates.py`.
"""

from collections.abc import Iterable

_INTEGER, _OCTETS, _OID, _BMP_STRING, _SEQUENCE, _SET, _EXPLICIT = 0x02, 0x04, 0x06, 0x1E, 0x30, 0x31, 0xA0
_DATA = bytes.fromhex("2a864886f70d010701")  # 1.2.840.113549.1.7.1
_CERTIFICATE_BAG = bytes.fromhex("2a864886f70d010c0a0103")  # 1.2.840.113549.1.12.10.1.3
_X509 = bytes.fromhex("2a864886f70d01091601")  # 1.2.840.113549.1.9.22.1
_FRIENDLY_NAME = bytes.fromhex("2a864886f70d010914")  # 1.2.840.113549.1.9.20
_TRUSTED_FOR = bytes.fromhex("6086480186f966adca7b0101")  # 2.16.840.1.113894.746875.1.1, which Java requires of a root
_ANY_USAGE = bytes.fromhex("551d2500")  # 2.5.29.37.0


def trust_store(roots: Iterable[bytes]) -> bytes:
    """Return a store that trusts these certificates, which are in DER form."""
    bags = _der(_SEQUENCE, *(_bag(f"root-{number}", root) for number, root in enumerate(roots)))
    return _der(_SEQUENCE, _der(_INTEGER, b"\3"), _typed(_DATA, _der(_SEQUENCE, _typed(_DATA, bags))))


def _bag(name: str, certificate: bytes) -> bytes:
    values = {_FRIENDLY_NAME: _der(_BMP_STRING, name.encode("utf-16-be")), _TRUSTED_FOR: _der(_OID, _ANY_USAGE)}
    attributes = sorted(_der(_SEQUENCE, _der(_OID, oid), _der(_SET, value)) for oid, value in values.items())
    return _der(
        _SEQUENCE, _der(_OID, _CERTIFICATE_BAG), _der(_EXPLICIT, _typed(_X509, certificate)), _der(_SET, *attributes)
    )


def _typed(oid: bytes, content: bytes) -> bytes:
    return _der(_SEQUENCE, _der(_OID, oid), _der(_EXPLICIT, _der(_OCTETS, content)))


def _der(tag: int, *parts: bytes) -> bytes:
    content = b"".join(parts)
    if len(content) < 0x80:
        return bytes([tag, len(content)]) + content
    length = len(content).to_bytes((len(content).bit_length() + 7) // 8)
    return bytes([tag, 0x80 | len(length)]) + length + content
