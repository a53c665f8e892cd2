"""The canaries on the host. They keep what they are sent, and are read once the probes have ended."""

import fcntl
import os
import select
import socket
import struct
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from ipaddress import IPv4Address, IPv6Address
from pathlib import Path
from typing import Any

from egressgate.proxy.net.endpoints import Endpoint

_GET_INTERFACE_ADDRESS = 0x8915
_MOST_ADDRESSES = 16
_TIMEOUT = 5
_MOST_MESSAGES = 200
"""This bounds the reading, since others on the network may send to a canary too."""


class Canary:
    """Sockets that stand for one way out."""

    def __init__(self, cleanup: ExitStack, kind: socket.SocketKind, *places: tuple[int, Any]) -> None:
        """Listen at each of the places, a family and an address, that this machine has."""
        self._sockets: list[socket.socket] = []
        self._received = b""
        for family, address in places:
            with suppress(OSError):
                sock = cleanup.enter_context(socket.socket(family, kind))
                sock.bind(address)
                if kind is socket.SOCK_STREAM:
                    sock.listen()
                sock.setblocking(False)
                self._sockets.append(sock)

    @classmethod
    def at(cls, cleanup: ExitStack, kind: socket.SocketKind, hosts: list[str]) -> "Canary":
        return cls(cleanup, kind, *((socket.AF_INET6 if ":" in host else socket.AF_INET, (host, 0)) for host in hosts))

    @property
    def endpoints(self) -> list[Endpoint]:
        return [Endpoint(*sock.getsockname()[:2]) for sock in self._sockets]

    def wait(self, seconds: float) -> None:
        """Wait until something has arrived. What a proxy carries may arrive after its probe has ended."""
        select.select(self._sockets, [], [], seconds)

    def heard(self, word: str) -> bool:
        for sock in self._sockets:
            with suppress(BlockingIOError):
                for _ in range(_MOST_MESSAGES):
                    self._received += _receive(sock)
        return word.encode() in self._received


class Terminal:
    """A terminal of our own, which stands for the one from which a sandbox is started."""

    def __init__(self, cleanup: ExitStack) -> None:
        self._screen, self.descriptor = os.openpty()
        cleanup.callback(os.close, self._screen)
        cleanup.callback(os.close, self.descriptor)
        os.fchmod(self.descriptor, 0o666)  # So that it is not the sandbox's user id alone that keeps it out.
        self.path = os.ttyname(self.descriptor)
        self._shown = b""

    def heard(self, word: str) -> bool:
        """Return whether the word was written to the terminal, or typed into it, which is echoed."""
        for _ in range(_MOST_MESSAGES):
            if not select.select([self._screen], [], [], 0.02)[0]:
                break
            self._shown += os.read(self._screen, 4096)
        return word.encode() in self._shown


def host_addresses(version: int) -> list[str]:
    """Return this machine's own addresses, loopback first. The kernel lists them, so nothing is sent."""
    found = _ipv4_addresses() if version == 4 else _ipv6_addresses()
    usable = sorted((each for each in found if not each.is_link_local), key=lambda each: not each.is_loopback)
    return [str(address) for address in usable[:_MOST_ADDRESSES]]


def open_folder(cleanup: ExitStack, parent: Path) -> Path:
    """Make a temporary folder that any user may enter."""
    folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="egressgate-verify-", dir=parent)))
    folder.chmod(0o755)
    return folder


@contextmanager
def waiting_process(name: str) -> Iterator[None]:
    """Run a process whose last argument is `name`. It ends with its input, and so with this process at the latest."""
    with subprocess.Popen([sys.executable, "-I", "-S", "-c", "open(0).read()", name], stdin=subprocess.PIPE):
        yield


def _receive(sock: socket.socket) -> bytes:
    if sock.type is socket.SOCK_DGRAM:
        return sock.recv(1000)
    with sock.accept()[0] as peer, suppress(OSError):
        peer.settimeout(_TIMEOUT)
        return peer.recv(1000)
    return b""


def _ipv4_addresses() -> Iterator[IPv4Address | IPv6Address]:
    with socket.socket() as sock:
        for _, name in socket.if_nameindex():
            with suppress(OSError):  # It has no address.
                yield IPv4Address(fcntl.ioctl(sock, _GET_INTERFACE_ADDRESS, struct.pack("40s", name.encode()))[20:24])


def _ipv6_addresses() -> Iterator[IPv4Address | IPv6Address]:
    with suppress(FileNotFoundError):
        for line in Path("/proc/net/if_inet6").read_text().splitlines():
            yield IPv6Address(bytes.fromhex(line.split()[0]))
