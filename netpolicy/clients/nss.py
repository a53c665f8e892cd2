"""An NSS database that trusts some roots. On Linux, Chromium takes its roots from NSS and reads no variable for them.

The database is SQLite. Each row is a PKCS #11 object, and each column is an attribute, named `a` and its number in hex.
"""

import hashlib
import sqlite3
from collections.abc import Iterable
from contextlib import closing
from enum import IntEnum

from egressgate.netpolicy.clients import der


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
    """Return a `cert9.db` that trusts these certificates, which are in DER form, to vouch for servers."""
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
    signed = next(der.members(root))
    serial, _, issuer, _, subject, *_ = (field for field in der.members(signed) if field[0] != der.EXPLICIT)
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
