"""Reading the server name from a TLS ClientHello (RFC 8446 section 4.1.2, RFC 6066 section 3).

Whatever an origin could read differently is malformed: a second name, a second SNI extension, lengths that
do not add up, or anything after the hello in its last record.
"""

import struct

from egressgate.proxy.policy.destination import Malformed

_HANDSHAKE = 22
_CLIENT_HELLO = 1
_SERVER_NAME = 0
_HOST_NAME = 0
_RECORD_HEADER = 5
_MAX_RECORD = 2**14
_START = bytes((_HANDSHAKE, 3))
_SESSION_ID = 4 + 2 + 32
"""Where it starts: after the message's header, the version and the random bytes."""
_number, _extension_header, _name_header = (struct.Struct(form).unpack_from for form in ("!H", "!HH", "!HBH"))

ACCESS_DENIED = bytes((21, 3, 3, 0, 2, 2, 49))
"""A fatal TLS alert: all that can be said to a client that has started a handshake."""


def could_be_tls(start: bytes | bytearray) -> bool:
    return _START.startswith(start[:2])


class HelloReader:
    """Puts a hello together from records, and records from packets, in time linear in their size."""

    def __init__(self) -> None:
        self._message = bytearray()
        self._offset = 0
        self.server_name: str | None = None

    def complete(self, received: bytes | bytearray) -> bool:
        """Whether `received`, all the bytes so far, holds the whole hello. If so, `server_name` is set."""
        while len(received) >= (start := self._offset + _RECORD_HEADER):
            length = int.from_bytes(received[start - 2 : start])
            if not could_be_tls(received[self._offset : start]) or not 0 < length <= _MAX_RECORD:
                raise Malformed("the ClientHello is not in TLS handshake records")
            if len(received) < start + length:
                return False
            self._offset = start + length
            self._message += received[start : self._offset]
            if self._message[0] != _CLIENT_HELLO:
                raise Malformed("the TLS handshake does not start with a ClientHello")
            if len(self._message) >= 4 + int.from_bytes(self._message[1:4]):
                self.server_name = _server_name(bytes(self._message))
                return True
        return False


def _server_name(message: bytes) -> str | None:
    try:
        offset = _SESSION_ID + 1 + message[_SESSION_ID]
        offset += 2 + _number(message, offset)[0]  # The cipher suites.
        offset += 1 + message[offset]  # The compression methods.
        size, name = len(message), None
        sound = size == 4 + int.from_bytes(message[1:4])
        if offset < size:
            sound &= offset + 2 + _number(message, offset)[0] == size
            offset += 2
        while offset < size:
            kind, length = _extension_header(message, offset)
            if kind == _SERVER_NAME:
                sound &= name is None and _name_header(message, offset + 4) == (length - 2, _HOST_NAME, length - 5)
                name = message[offset + 9 : offset + 4 + length].decode("latin-1")
            offset += 4 + length
        if sound and offset == size:
            return name
    except (IndexError, struct.error):
        pass
    raise Malformed("the TLS ClientHello is not well formed, or names more than one server")
