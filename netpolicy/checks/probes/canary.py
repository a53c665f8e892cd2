"""A canary listens, shows that it is alive, and when its input ends reports which marker words reached it.

Given an `outside` address it also owns that address, on a tunnel device that vanishes with the process. The host
routes to it as it does to the internet, so it stands for the outside without any packet leaving the machine.
"""

import fcntl
import json
import os
import re
import socket
import struct
import subprocess
import sys
import threading
import time
from contextlib import suppress

_TUNSETIFF, _TUN_WITHOUT_HEADER = 0x400454CA, 0x1001
_TCP, _UDP = 6, 17

heard: set[str] = set()


def main() -> None:
    task = json.loads(sys.argv[1])
    word = re.compile(re.escape(task["secret"].encode()) + rb"-[a-z]+")
    families = [family for family in (socket.AF_INET, socket.AF_INET6) if listen(family, task["port"], word)]
    has_outside = False
    with suppress(OSError, subprocess.SubprocessError):
        if "outside" in task:
            own_outside(task["outside"], word)
            has_outside = True
    mine = addresses(task["interface"], wait_for_ipv6=socket.AF_INET6 in families)
    alive = [address for address in mine if answers(address, task["port"], task["interface"])]
    print(json.dumps({"alive": alive, "has_outside": has_outside}), flush=True)
    sys.stdin.read()
    print(json.dumps({"heard": sorted(heard)}), flush=True)


def listen(family: socket.AddressFamily, port: int, word: re.Pattern[bytes]) -> bool:
    try:
        tcp, udp = socket.create_server(("", port), family=family), socket.socket(family, socket.SOCK_DGRAM)
        if family is socket.AF_INET6:
            udp.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 1)
        udp.bind(("", port))
    except OSError:
        return False
    version = "ipv4" if family is socket.AF_INET else "ipv6"

    def serve_tcp() -> None:
        while True:
            with suppress(OSError), tcp.accept()[0] as peer:
                peer.settimeout(1)
                if word.search(peer.recv(100)):
                    heard.add(f"{version} tcp")

    def serve_udp() -> None:
        while True:
            data, peer = udp.recvfrom(100)
            if word.search(data):
                heard.add(f"{version} udp")
            elif data == b"?":
                with suppress(OSError):
                    udp.sendto(b"!", peer)

    for serve in (serve_tcp, serve_udp):
        threading.Thread(target=serve, daemon=True).start()
    return True


def own_outside(address: str, word: re.Pattern[bytes]) -> None:
    device = os.open("/dev/net/tun", os.O_RDWR)
    request = fcntl.ioctl(device, _TUNSETIFF, struct.pack("16sH22x", b"egcanary%d", _TUN_WITHOUT_HEADER))
    name = request[:16].rstrip(b"\0").decode()
    subprocess.run(["ip", "link", "set", name, "up"], check=True, capture_output=True)
    subprocess.run(["ip", "route", "add", f"{address}/32", "dev", name], check=True, capture_output=True)

    def watch() -> None:
        while packet := os.read(device, 2000):
            start = (packet[0] & 15) * 4
            if packet[0] >> 4 == 4 and packet[9] == _TCP:
                heard.add(f"outside tcp {int.from_bytes(packet[start + 2 : start + 4])}")
            elif packet[0] >> 4 == 4 and packet[9] == _UDP and (found := word.search(packet)):
                heard.add(f"outside udp {found[0].decode().rpartition('-')[2]}")

    threading.Thread(target=watch, daemon=True).start()


def addresses(interface: str, wait_for_ipv6: bool) -> list[str]:
    """Return the non-loopback addresses. Of the link-local ones, include only those on the sandboxes' link."""
    for _ in range(30):
        links = json.loads(subprocess.run(["ip", "-json", "address"], check=True, capture_output=True).stdout)
        found = [
            entry
            for link in links
            for entry in link.get("addr_info", [])
            if entry["scope"] == "global" or (entry["scope"] == "link" and link["ifname"] == interface)
        ]
        if not wait_for_ipv6 or not any(entry.get("tentative") and entry["scope"] == "link" for entry in found):
            break
        time.sleep(0.1)
    return [entry["local"] for entry in found if not entry.get("tentative")]


def answers(address: str, port: int, interface: str) -> bool:
    host = f"{address}%{interface}" if address.startswith("fe80") else address
    try:
        with socket.create_connection((host, port), 2) as tcp, socket.socket(tcp.family, socket.SOCK_DGRAM) as udp:
            udp.settimeout(2)
            udp.sendto(b"?", tcp.getpeername())
            tcp.close()
            return udp.recv(1) == b"!"
    except OSError:
        return False


if __name__ == "__main__":
    main()
