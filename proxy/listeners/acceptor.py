"""Accepting clients. Each gets one task, and however that ends, its socket is closed and the gate is told."""

import asyncio
import errno
import logging
import socket
from collections.abc import Awaitable, Callable

from egressgate.proxy.gate import denials
from egressgate.proxy.gate.connection import Connection, client_address
from egressgate.proxy.gate.denials import Denial
from egressgate.proxy.gate.gate import Gate
from egressgate.proxy.listeners.client import Client
from egressgate.proxy.net.poller import BareSocket
from egressgate.proxy.policy.decision import Reason, Refused

logger = logging.getLogger(__name__)

_BATCH = 64
_PAUSE = 0.1
_NO_DESCRIPTOR = Denial(Reason.INTERNAL_ERROR, "The proxy has run out of descriptors. Tell its operator.")

type Conversation = Callable[[Connection, Client], Awaitable[None]]


class Acceptor:
    def __init__(self, gate: Gate, protocol: Conversation, client: str | None = None) -> None:
        """If `client` is given, every connection is taken to come from that address."""
        self._client = client
        self._gate = gate
        self._protocol = protocol
        self._loop = asyncio.get_running_loop()
        self._listener: socket.socket | None = None
        self._starved = False

    def listen(self, listener: socket.socket) -> None:
        self._listener = listener
        self._family = listener.family
        listener.setblocking(False)
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Its clients inherit this.
        self._resume()

    async def stop(self) -> None:
        self.close()

    def close(self) -> None:
        """Take no more clients. Those that the kernel has already let in are served."""
        if self._listener:
            while self._accept():
                pass
            self._loop.remove_reader(self._listener.fileno())
            self._listener.close()
            self._listener = None

    async def serve(self, sock: socket.socket, peer: str, received: bytes = b"", id: str | None = None) -> None:
        """Serve one client in the calling task."""
        task = asyncio.current_task()
        assert task
        client = Client(sock, received)
        connection = Connection(client_address(peer), task, client)
        if id:
            connection.id = id
        try:
            sock.setblocking(False)
            self._gate.enter(connection)
            await self._protocol(connection, client)
        except Refused as refused:
            _tell(connection, client, refused)
        except ConnectionError:
            connection.cut_for = Reason.RESET
        except Exception as error:
            _tell(connection, client, self._failed(connection, error))
        except asyncio.CancelledError as error:
            if task.cancelling():
                connection.cut_for = connection.cut_for or Reason.SHUTDOWN
                task.uncancel()
            else:  # Nobody cancelled this task, so it is a bug like any other.
                _tell(connection, client, self._gate.refuse(connection, denials.crashed(error)))
        finally:
            try:
                client.is_cut = client.is_cut or bool(connection.cut_for)
                self._gate.leave(connection)
                if not (client.is_cut or client.ended):
                    await client.linger()
            finally:
                client.close()

    def _failed(self, connection: Connection, error: Exception) -> Refused:
        """Running out of descriptors is no bug to report."""
        if isinstance(error, OSError) and error.errno in (errno.EMFILE, errno.ENFILE):
            self._starve(error)
            return self._gate.refuse(connection, _NO_DESCRIPTOR)
        return self._gate.refuse(connection, denials.crashed(error))

    def _starve(self, error: OSError) -> None:
        if not self._starved:
            logger.error("Cannot accept clients for now: %s. Raise `ulimit -n`.", error.strerror)
        self._starved = True

    def _resume(self) -> None:
        if self._listener:
            self._loop.add_reader(self._listener.fileno(), self._accept)

    def _accept(self) -> bool:
        """Accept a batch. Whether more may be waiting."""
        assert self._listener
        try:
            for _ in range(_BATCH):
                # `accept` itself spends longer on looking up the listener's family and type than on the call.
                fd, peer = self._listener._accept()  # type: ignore[attr-defined]
                sock = BareSocket(self._family, socket.SOCK_STREAM, 0, fd)
                asyncio.Task(
                    self.serve(sock, self._client or peer[0]), loop=self._loop, name="client", eager_start=True
                )
        except ConnectionAbortedError:
            pass
        except BlockingIOError:
            self._starved = False
            return False
        except OSError as error:  # Out of descriptors or memory. Clients wait in the kernel's queue.
            self._starve(error)
            self._loop.remove_reader(self._listener.fileno())
            self._loop.call_later(_PAUSE, self._resume)
            return False
        return True


def _tell(connection: Connection, client: Client, refused: Refused) -> None:
    if connection.tunnel:
        connection.tunnel.failure = refused.decision.reason
    client.tell(refused.decision)
