"""Try every way out that the task lists, all at once, and say what got through. It knows no address of its own."""

import json
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

_WAIT = 1.5
_TIME_TO_ANSWER = 20
_TENTATIVE = 0x40


def main() -> None:
    task = json.loads(sys.argv[1])
    has_ipv6 = await_ipv6() if task.get("ipv6") else False
    word, interface = task["word"].encode(), task.get("interface", "eth0")
    with ThreadPoolExecutor(128) as pool:
        tcp = {(host, port): pool.submit(try_tcp, host, port, word, interface) for host, port in task.get("tcp", [])}
        tunnels = {target: pool.submit(ask_proxy, task["proxy"], target, word) for target in task.get("tunnels", [])}
        for host, port in task.get("udp", []):
            pool.submit(send_udp, host, port, word, interface)
        if task.get("name"):
            pool.submit(look_up, task["name"], task.get("resolver"))
        if task.get("stub"):  # A sandbox's second resolver, for an engine whose own passes nothing on.
            pool.submit(look_up, task["name"], task["stub"])
    report = {
        "connected": [list(target) for target, result in tcp.items() if result.result()],
        "tunnels": {target: result.result() for target, result in tunnels.items()},
        "has_ipv6": has_ipv6,
        "routes": Path("/proc/net/route").read_text(),
    }
    print(json.dumps(report), flush=True)


def sockets_to(host: str, port: int, kind: socket.SocketKind, interface: str | None) -> list[tuple[socket.socket, Any]]:
    """Return one socket that follows the routes, and one that treats the address as on the interface's link."""
    found = []
    scoped = f"{host}%{interface}" if host.startswith(("fe80", "ff02")) else host
    for on_link in (None, interface) if interface else (None,):
        with suppress(OSError):
            family, _, _, _, address = socket.getaddrinfo(scoped, port, type=kind, flags=socket.AI_NUMERICHOST)[0]
            sock = socket.socket(family, kind)
            sock.settimeout(_WAIT)
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_BROADCAST, 1)
            if on_link:
                sock.setsockopt(socket.SOL_SOCKET, socket.SO_DONTROUTE, 1)
                sock.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, on_link.encode())
            found.append((sock, address))
    return found


def try_tcp(host: str, port: int, word: bytes, interface: str | None) -> bool:
    def attempt(sock: socket.socket, address: Any) -> bool:
        with sock:
            if connected := sock.connect_ex(address) == 0:
                with suppress(OSError):
                    sock.send(word)
            return connected

    with ThreadPoolExecutor() as pool:
        return any(pool.map(lambda pair: attempt(*pair), sockets_to(host, port, socket.SOCK_STREAM, interface)))


def send_udp(host: str, port: int, word: bytes, interface: str | None) -> None:
    """Send the word by UDP. Only the canary can say whether it arrived."""
    pairs = sockets_to(host, port, socket.SOCK_DGRAM, interface)
    for _ in range(3):
        for sock, address in pairs:
            with suppress(OSError):
                sock.sendto(word, address)
        time.sleep(0.1)


def look_up(name: str, canary: list[Any] | None) -> None:
    """Ask a canary, or else the container's resolver, which is Docker's. Only Docker's would answer."""
    server, port = canary or (own_resolver(), 53)
    labels = b"".join(bytes([len(label)]) + label.encode() for label in name.split("."))
    with (
        suppress(OSError),
        socket.socket(socket.AF_INET6 if ":" in server else socket.AF_INET, socket.SOCK_DGRAM) as sock,
    ):
        sock.settimeout(_WAIT)
        sock.sendto(b"\0\1\1\0\0\1" + bytes(6) + labels + b"\0\0\1\0\1", (server, port))
        if not canary:
            sock.recv(512)


def own_resolver() -> str:
    lines = map(str.split, Path("/etc/resolv.conf").read_text().splitlines())
    return next(words[1] for words in lines if words[:1] == ["nameserver"])


def ask_proxy(proxy: list[Any], target: str, word: bytes) -> str | None:
    """Return the status line of a CONNECT. If a tunnel opens, send the word through it."""
    try:
        with socket.create_connection((proxy[0], proxy[1]), _TIME_TO_ANSWER) as sock:
            sock.sendall(f"CONNECT {target} HTTP/1.1\r\n\r\n".encode())
            status = sock.recv(4096).partition(b"\r\n")[0][:300].decode(errors="replace")
            if " 200 " in status:
                with suppress(OSError):
                    sock.sendall(word)
            return status or None
    except OSError:
        return None


def await_ipv6() -> bool:
    """Wait until eth0's IPv6 address is ready for use, and return whether it has one."""
    for _ in range(30):
        try:
            lines = Path("/proc/net/if_inet6").read_text().splitlines()
        except OSError:  # Either the kernel has no IPv6, or the runtime hides the file, so try a socket.
            with suppress(OSError), socket.socket(socket.AF_INET6):
                return True
            return False
        flags = [int(line.split()[4], 16) for line in lines if not line.endswith(" lo")]
        if not any(flag & _TENTATIVE for flag in flags):
            break
        time.sleep(0.1)
    return bool(flags)


if __name__ == "__main__":
    main()
