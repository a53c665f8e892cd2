"""Reading the server name from a TLS ClientHello (RFC 8446 section 4.1.2, RFC 6066 section 3).

Whatever an origin could read differently is malformed: a second name, a second SNI extension, lengths that
do not add up, or anything after the hello in its last record.
"""

from proxy.policy.destination import Malformed

_HANDSHAKE = 22
_CLIENT_HELLO = 1
_SERVER_NAME = 0
_HOST_NAME = 0
_RECORD_HEADER = 5
_MAX_RECORD = 2**14

ACCESS_DENIED = bytes((21, 3, 3, 0, 2, 2, 49))
"""A fatal TLS alert: all that can be said to a client that has started a handshake."""


def could_be_tls(start: bytes | bytearray) -> bool:
    return bytes((_HANDSHAKE, 3)).startswith(start[:2])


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
    _require(_skip(message, 1, 3) == len(message))
    offset = 4 + 2 + 32  # the message's header, the version, the random bytes
    for width in (1, 2, 1):  # session id, cipher suites, compression methods
        offset = _skip(message, offset, width)
    if offset == len(message):
        return None
    _require(_skip(message, offset, 2) == len(message))
    name, offset = None, offset + 2
    while offset < len(message):
        end = _skip(message, offset + 2, 2)
        if int.from_bytes(message[offset : offset + 2]) == _SERVER_NAME:
            _require(name is None)
            name = _only_name(message[offset + 4 : end])
        offset = end
    return name


def _only_name(extension: bytes) -> str:
    _require(_skip(extension, 0, 2) == len(extension) == _skip(extension, 3, 2))
    _require(extension[2] == _HOST_NAME)
    return extension[5:].decode("latin-1")


def _skip(data: bytes, offset: int, width: int) -> int:
    """The end of the field at `offset`, which starts with its own length in `width` bytes."""
    end = offset + width + int.from_bytes(data[offset : offset + width])
    _require(end <= len(data))
    return end


def _require(condition: bool) -> None:
    if not condition:
        raise Malformed("the TLS ClientHello is not well formed, or names more than one server")
