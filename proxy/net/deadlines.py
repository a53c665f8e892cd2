"""A time limit for the whole of a blocking HTTP call.

urllib3's timeouts hold for each read, so a server that sends a byte now and then could keep a thread for ever. At the
deadline, the call's sockets are shut down from another thread, which ends whatever it was waiting for.
"""

import os
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any

import urllib3
from urllib3.connection import HTTPConnection, HTTPSConnection


class _Call:
    def __init__(self) -> None:
        self.is_late = False
        self._sockets: list[socket.socket] = []
        self._lock = threading.Lock()

    def watch(self, descriptor: int) -> None:
        """Keep a copy of a socket, since TLS takes over the original, and a closed one's number is used again."""
        with self._lock:
            if self.is_late:
                raise TimeoutError
            self._sockets.append(socket.socket(fileno=os.dup(descriptor)))

    def interrupt(self) -> None:
        with self._lock:
            self.is_late = True
            for each in self._sockets:
                with suppress(OSError):
                    each.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        with self._lock:
            while self._sockets:
                self._sockets.pop().close()


_current: ContextVar[_Call] = ContextVar("call")


@contextmanager
def deadline(seconds: float | None) -> Iterator[None]:
    """Raise `TimeoutError` if the block's requests through an `interruptible` pool outlast this. None is no limit."""
    call = _Call()
    timer = threading.Timer(seconds or threading.TIMEOUT_MAX, call.interrupt)
    timer.daemon = True
    timer.start()
    token = _current.set(call)
    try:
        yield
    finally:
        _current.reset(token)
        timer.cancel()
        call.close()
        if call.is_late:  # An answer that was cut short can look like any other error, or like a whole answer.
            raise TimeoutError from None


def interruptible[T: urllib3.PoolManager](pools: T) -> T:
    """Make a manager's connections obey `deadline`. Each of its requests must then be made under one."""
    pools.pool_classes_by_scheme = {"http": _HttpPool, "https": _HttpsPool}
    return pools


class _HttpConnection(HTTPConnection):
    def _new_conn(self) -> socket.socket:
        sock = super()._new_conn()
        try:
            _current.get().watch(sock.fileno())
        except OSError:
            sock.close()
            raise
        return sock

    def putrequest(self, *arguments: Any, **options: Any) -> None:
        if self.sock:  # It may have been kept alive since an earlier call.
            _current.get().watch(self.sock.fileno())
        super().putrequest(*arguments, **options)


class _HttpsConnection(_HttpConnection, HTTPSConnection):
    pass


class _HttpPool(urllib3.HTTPConnectionPool):
    ConnectionCls = _HttpConnection


class _HttpsPool(urllib3.HTTPSConnectionPool):
    ConnectionCls = _HttpsConnection
