"""Binding a virtual machine's tap device to one address. Its root can forge any frame, so the port checks each.

The check is a classic BPF program on the tap's ingress. It needs no other tool than `tc`, and goes with the device.
"""

import socket
from contextlib import ExitStack
from ipaddress import IPv4Address

import msgspec

from egressgate.netpolicy.firewall import tools
from egressgate.netpolicy.firewall.rules import FirewallSpec
from egressgate.proxy.common.errors import SetupError
from egressgate.proxy.common.messages import Drift, DriftKind

_LOAD_WORD, _LOAD_HALF, _LOAD_LENGTH, _JUMP_IF_EQUAL, _JUMP_IF_AT_LEAST, _RETURN = 0x20, 0x28, 0x80, 0x15, 0x35, 0x06
_HAS_VLAN_TAG = 2**32 - 0x1000 + 48
_SHORTEST = 34
_PASS, _DROP = 0, 2
_IPV4, _ARP = b"\x08\x00", b"\x08\x06"
_ARP_OF_IPV4 = b"\x00\x01\x08\x00\x06\x04"


def mac_of(address: IPv4Address) -> str:
    return f"06:00:{address.packed.hex(':')}"


def attach(fence: FirewallSpec, tap: str, address: IPv4Address, owner: str | None) -> None:
    """Make a tap device whose guest can be only this address, and can talk to no other guest. Then plug it in."""
    mac, bridge = mac_of(address), fence.bridge
    if address == fence.address:
        raise SetupError(f"{address} is the proxy's address. Choose another for the guest.")
    if tap in (name for _, name in socket.if_nameindex()):
        raise SetupError(f"There is an interface named {tap} already. Remove it with `ip link delete {tap}`.")
    for entry in msgspec.json.decode(tools.run("bridge", "-json", "fdb", "show", "br", bridge)):
        if entry["mac"] == mac and entry.get("state") == "static":
            raise SetupError(f"The guest on {entry['ifname']} has {address} already. Choose another address.")
    with ExitStack() as undo:
        tools.run("ip", "tuntap", "add", "dev", tap, "mode", "tap", "user", owner or "0")
        undo.callback(tools.run, "ip", "link", "delete", tap)
        tools.run("tc", "qdisc", "add", "dev", tap, "clsact")
        tools.run("tc", "filter", "add", "dev", tap, "ingress", "bpf", "direct-action", "bytecode", _program(address))
        tools.run("ip", "link", "set", "dev", tap, "master", bridge)
        # A guest hears only what is sent to its own MAC address, and the host's broadcasts.
        tools.run("bridge", "link", "set", "dev", tap, "isolated", "on", "learning", "off", "flood", "off")
        tools.run("bridge", "fdb", "add", mac, "dev", tap, "master", "static", "sticky")
        tools.run("ip", "link", "set", "dev", tap, "up")
        undo.pop_all()


def guest_drift(bridge: str) -> list[Drift]:
    """Return the drift of each tap device that was plugged in with no binding."""
    links = msgspec.json.decode(tools.run("ip", "-json", "link", "show", "type", "tun"))
    taps = (link["ifname"] for link in links if link.get("master") == bridge)
    return [
        Drift(DriftKind.UNBOUND_GUEST, f"the guest on {tap} can use any address: make its tap with `net attach`")
        for tap in taps
        if "bytecode" not in tools.run("tc", "filter", "show", "dev", tap, "ingress")
    ]


def _program(address: IPv4Address) -> str:
    """Pass IPv4 and ARP whose every field for the sender is the guest's own, and drop all else."""
    mac = bytes.fromhex(mac_of(address).replace(":", ""))
    frames = [
        {6: mac, 12: _IPV4, 26: address.packed},
        {6: mac, 12: _ARP, 14: _ARP_OF_IPV4, 22: mac, 28: address.packed},
    ]
    # A load past a frame's end would return 0, which means pass. The kernel keeps a VLAN tag apart from the frame.
    steps = [(_LOAD_LENGTH, 0, 0, 0), (_JUMP_IF_AT_LEAST, 0, 2, _SHORTEST), (_LOAD_WORD, 0, 0, _HAS_VLAN_TAG)]
    steps += [(_JUMP_IF_EQUAL, 1, 0, 0), (_RETURN, 0, 0, _DROP)]
    for fields in frames:
        words = [(at + by, value[by : by + 4]) for at, value in fields.items() for by in range(0, len(value), 4)]
        for number, (offset, word) in enumerate(words):
            to_next_frame = 2 * (len(words) - number) - 1
            steps.append((_LOAD_WORD if len(word) == 4 else _LOAD_HALF, 0, 0, offset))
            steps.append((_JUMP_IF_EQUAL, 0, to_next_frame, int.from_bytes(word)))
        steps.append((_RETURN, 0, 0, _PASS))
    steps.append((_RETURN, 0, 0, _DROP))
    return ",".join([str(len(steps)), *(" ".join(map(str, step)) for step in steps)])
