"""Reading the first thing that a client says, within the limits on its size and time."""

import time
from collections.abc import Callable

from egressgate.proxy.gate import denials
from egressgate.proxy.gate.connection import Connection
from egressgate.proxy.gate.gate import Gate
from egressgate.proxy.listeners import client_hello
from egressgate.proxy.listeners.client import Client
from egressgate.proxy.policy.destination import Destination, Malformed
from egressgate.proxy.policy.refused import Refused
from egressgate.proxy.policy.targets import could_be_http, has_first_line

type Enough = Callable[[bytearray], object]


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
        while len(received) < 2 and client_hello.could_be_tls(received):
            await self._read_more()
        return client_hello.could_be_tls(received)

    async def server_name(self) -> str | None:
        """From the ClientHello, which stays unread for whoever comes next."""
        self._client.refusal_format = _tls_alert
        reader, received = client_hello.HelloReader(), self._client.received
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
    return client_hello.ACCESS_DENIED
