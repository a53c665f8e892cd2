"""A Java trust store: a PKCS #12 file (RFC 7292) that holds only certificates, and has no password.

It is put together here because `cryptography` would first parse every root. See `common/certificates.py`.
"""

from collections.abc import Iterable

from egressgate.netpolicy.clients.der import BMP_STRING, EXPLICIT, INTEGER, OCTETS, OID, SEQUENCE, SET, encode

_DATA = bytes.fromhex("2a864886f70d010701")  # 1.2.840.113549.1.7.1
_CERTIFICATE_BAG = bytes.fromhex("2a864886f70d010c0a0103")  # 1.2.840.113549.1.12.10.1.3
_X509 = bytes.fromhex("2a864886f70d01091601")  # 1.2.840.113549.1.9.22.1
_FRIENDLY_NAME = bytes.fromhex("2a864886f70d010914")  # 1.2.840.113549.1.9.20
_TRUSTED_FOR = bytes.fromhex("6086480186f966adca7b0101")  # 2.16.840.1.113894.746875.1.1, which Java requires of a root
_ANY_USAGE = bytes.fromhex("551d2500")  # 2.5.29.37.0


def trust_store(roots: Iterable[bytes]) -> bytes:
    """Return a store that trusts these certificates, which are in DER form."""
    bags = encode(SEQUENCE, *(_bag(f"root-{number}", root) for number, root in enumerate(roots)))
    return encode(SEQUENCE, encode(INTEGER, b"\3"), _typed(_DATA, encode(SEQUENCE, _typed(_DATA, bags))))


def _bag(name: str, certificate: bytes) -> bytes:
    values = {_FRIENDLY_NAME: encode(BMP_STRING, name.encode("utf-16-be")), _TRUSTED_FOR: encode(OID, _ANY_USAGE)}
    attributes = sorted(encode(SEQUENCE, encode(OID, oid), encode(SET, value)) for oid, value in values.items())
    return encode(
        SEQUENCE, encode(OID, _CERTIFICATE_BAG), encode(EXPLICIT, _typed(_X509, certificate)), encode(SET, *attributes)
    )


def _typed(oid: bytes, content: bytes) -> bytes:
    return encode(SEQUENCE, encode(OID, oid), encode(EXPLICIT, encode(OCTETS, content)))
