"""Reading the first thing that a client says, within the limits on its size and time."""

import struct
import time
from collections.abc import Callable

from egressgate.proxy.gate import denials
from egressgate.proxy.gate.connection import Connection
from egressgate.proxy.gate.gate import Gate
from egressgate.proxy.listeners.client import Client
from egressgate.proxy.policy.decision import Refused
from egressgate.proxy.policy.destination import Destination, Malformed, could_be_http, has_first_line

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

type Enough = Callable[[bytearray], object]


def could_be_tls(start: bytes | bytearray) -> bool:
    return _START.startswith(start[:2])


class HelloReader:
    """Puts a hello together from records, and records from packets, in time linear in their size.

    Whatever an origin could read differently is malformed: a second name, a second SNI extension, lengths that do not
    add up, or anything after the hello in its last record.
    """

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


class ClientClosed(Exception):
    """The client closed its side, or left an inspected tunnel unused, before it said anything."""


class PrefaceReader:
    """One deadline, from now, for however many steps it takes to read a head or a ClientHello."""

    __slots__ = ("_client", "_connection", "_deadline", "_gate", "_soon", "destination")

    def __init__(self, gate: Gate, connection: Connection, client: Client, *, soon: bool = True) -> None:
        """Without `soon`, the client has only just been told to speak."""
        self._soon = soon
        self._gate = gate
        self._connection = connection
        self._client = client
        self._deadline = time.monotonic() + gate.limits.head_timeout
        self.destination: Destination | None = None
        """Set once it is known, so that a refusal from then on records it."""

    async def begin(self) -> None:
        """Until it has said anything."""
        if not self._client.received:
            await self._read_more()

    async def until_line(self) -> None:
        """Until a request line is complete, or it is plain that none is coming."""
        await self.until_head(lambda data: has_first_line(data) or not could_be_http(data))

    async def until_head(self, enough: Enough) -> None:
        if not await self._until(enough, self._gate.limits.max_head):
            raise self._reject(denials.head_too_large(self._gate.limits))

    async def take(self, count: int) -> bytes:
        """The next bytes of an opening that has begun."""
        try:
            await self.until_head(lambda data: len(data) >= count)
        except ClientClosed:
            raise self._reject(denials.CUT_SHORT) from None
        data = bytes(self._client.received[:count])
        del self._client.received[:count]
        return data

    async def starts_tls(self) -> bool:
        received = self._client.received
        while len(received) < 2 and could_be_tls(received):
            await self._read_more()
        return could_be_tls(received)

    async def server_name(self) -> str | None:
        """From the ClientHello, which stays unread for whoever comes next."""
        self._client.refusal_format = _tls_alert
        reader, received = HelloReader(), self._client.received
        try:
            if len(received) > self._gate.limits.max_client_hello or not reader.complete(received):
                await self.until_hello(reader.complete)
        except Malformed as error:
            raise self._reject(denials.malformed(error)) from None
        return reader.server_name

    async def until_hello(self, enough: Enough) -> None:
        if not await self._until(enough, self._gate.limits.max_client_hello):
            raise self._reject(denials.hello_too_large(self._gate.limits))

    async def _until(self, enough: Enough, limit: int) -> bool:
        received = self._client.received
        while not enough(received if len(received) <= limit else received[:limit]):
            if len(received) >= limit:
                return False
            await self._read_more()
        return True

    async def _read_more(self) -> None:
        try:
            if self._client.received and time.monotonic() > self._deadline:
                raise TimeoutError
            more = await self._client.read_more(self._deadline, soon=self._soon)
        except TimeoutError:
            tunnel = self._connection.tunnel
            if tunnel and tunnel.decision.inspect and not self._client.received:
                raise ClientClosed from None  # Browsers open connections ahead of need.
            raise self._reject(denials.head_timeout(self._gate.limits)) from None
        except ConnectionError:
            more = False
        if not more:
            raise self._reject(denials.CUT_SHORT) if self._client.received else ClientClosed

    def _reject(self, denial: denials.Denial) -> Refused:
        return self._gate.refuse(self._connection, denial, self.destination)


def _tls_alert(refusal: object) -> bytes:
    return ACCESS_DENIED
