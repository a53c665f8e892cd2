"""Connecting to vetted addresses. It takes no names, so nothing can be resolved a second time."""

import errno
import itertools
import os
import socket
import time
from collections.abc import Sequence
from ipaddress import IPv4Address

from egressgate.proxy.net.poller import BareSocket, Watch, poller
from egressgate.proxy.policy.destination import Address, format_address

_HEAD_START = 0.25
"""How long one address has before the next is tried beside it (RFC 8305)."""
_MOST_TRIED = 8
_NONBLOCKING_STREAM = int(socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
_UNDER_WAY = (errno.EINPROGRESS, errno.EALREADY)


async def connect(
    addresses: Sequence[Address], port: int, timeout: float, *, we_speak_first: bool = False
) -> tuple[socket.socket, str]:
    """A connection to the first address that answers, and that address. Raises `TimeoutError` or another `OSError`."""
    untried, deadline = _in_turn(addresses), time.monotonic() + timeout
    under_way: dict[socket.socket, Watch] = {}
    failure = OSError()
    try:
        while untried or under_way:
            if untried:
                try:
                    sock = _start(untried.pop(0), port, we_speak_first)
                except OSError as error:
                    failure = error
                    continue
                if peer := _peer_of(sock):  # A near origin has answered already.
                    return sock, peer
                under_way[sock] = Watch(sock.fileno())
            news = poller().signal(min(deadline, time.monotonic() + _HEAD_START) if untried else deadline)
            for watch in under_way.values():
                watch.when_writable(news)
            if not await news and time.monotonic() >= deadline:
                raise TimeoutError
            for sock in list(under_way):
                if peer := _peer_of(sock):
                    under_way.pop(sock).stop()
                    return sock, peer
                if code := sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
                    under_way.pop(sock).stop()
                    sock.close()
                    failure = OSError(code, os.strerror(code))
        raise failure
    finally:
        for sock, watch in under_way.items():
            watch.stop()
            sock.close()


def why_not(error: OSError) -> str:
    if isinstance(error, TimeoutError):
        return "it did not answer in time"
    return os.strerror(error.errno).lower() if error.errno else "none of its addresses answered"


def family_of(address: Address) -> socket.AddressFamily:
    return socket.AF_INET if isinstance(address, IPv4Address) else socket.AF_INET6


def _in_turn(addresses: Sequence[Address]) -> list[Address]:
    """A few of each family, so that a long answer neither costs many sockets nor hides the family that works."""
    if len(addresses) == 1:
        return [addresses[0]]
    versions = dict.fromkeys(address.version for address in addresses)
    families = [[each for each in addresses if each.version == version][:_MOST_TRIED] for version in versions]
    return [address for turn in itertools.zip_longest(*families) for address in turn if address]


def _start(address: Address, port: int, we_speak_first: bool) -> socket.socket:
    sock = BareSocket(family_of(address), _NONBLOCKING_STREAM, 0)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    if we_speak_first:  # The handshake's last packet then goes with our first bytes.
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, 0)
    if (code := sock.connect_ex((format_address(address), port))) and code not in _UNDER_WAY:
        sock.close()
        raise OSError(code, os.strerror(code))
    return sock


def _peer_of(sock: socket.socket) -> str | None:
    try:
        return str(sock.getpeername()[0])
    except OSError:
        return None
