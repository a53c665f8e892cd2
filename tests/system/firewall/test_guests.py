"""What a tap device of `net attach` lets through. The test plays two guests, and writes their frames itself."""

import fcntl
import os
import select
import socket
import struct
from ipaddress import IPv4Address

import pytest

from egressgate.netpolicy.firewall.guests import mac_of
from tests.lab.namespaces import sh
from tests.lab.process import egressgate

FLAGS = ("--bridge", "guests", "--proxy", "10.214.0.1:3128")
PROXY, OURS, THEIRS = (IPv4Address(f"10.214.0.{number}") for number in (1, 11, 12))
EVERYONE, EVERY_PROTOCOL = b"\xff" * 6, socket.htons(3)
SET_INTERFACE, PLAIN_TAP = 0x400454CA, 0x1002


def mac(address):
    return bytes.fromhex(mac_of(address).replace(":", ""))


def arp(source=OURS, sender_mac=OURS, sender=OURS):
    body = b"\0\1\x08\0\6\4\0\1" + mac(sender_mac) + sender.packed + bytes(6) + PROXY.packed
    return EVERYONE + mac(source) + b"\x08\x06" + body


def ipv4(source=OURS, sender=OURS, to=EVERYONE, kind=b"\x08\x00"):
    head = struct.pack(">BxH4xBB", 0x45, 20, 64, 253)
    total = sum(struct.unpack(">9H", head + sender.packed + PROXY.packed))
    return to + mac(source) + kind + head + struct.pack(">H", -total % 0xFFFF) + sender.packed + PROXY.packed


def frames(source):
    while select.select([source], [], [], 0.2)[0]:
        yield os.read(source, 2000)


@pytest.fixture
def attach(namespace, tmp_path, cleanup):
    sh("ip link add guests type bridge; ip address add 10.214.0.1/24 dev guests; ip link set guests up")
    return lambda *words: egressgate("net", *words, *FLAGS, cwd=tmp_path)


@pytest.fixture
def taps(attach, cleanup):
    assert attach("install").returncode == 0
    opened = []
    for name, address in (("ours", OURS), ("theirs", THEIRS)):
        assert attach("attach", name, "--address", address).stdout == f"{mac_of(address)}\n"
        cleanup.callback(os.close, tap := os.open("/dev/net/tun", os.O_RDWR))
        fcntl.ioctl(tap, SET_INTERFACE, struct.pack("16sH", name.encode(), PLAIN_TAP))
        opened.append(tap)
    sh("until [ $(bridge link | grep -c forwarding) = 2 ]; do sleep 0.05; done")
    return opened


def test_a_guest_can_send_only_as_itself_and_only_to_the_host(attach, taps, cleanup):
    ours, theirs = taps
    sh("iptables -t mangle -F; ip6tables -t mangle -F")  # The port alone must do it.
    host = cleanup.enter_context(socket.socket(socket.AF_PACKET, socket.SOCK_RAW, EVERY_PROTOCOL))
    host.bind(("guests", 3))
    honest = [arp(), ipv4()]
    forged = [arp(source=THEIRS), arp(sender_mac=THEIRS), arp(sender=THEIRS), arp(sender=PROXY), arp()[:30]]
    forged += [ipv4(source=THEIRS), ipv4(sender=THEIRS), ipv4(kind=b"\x88\xb5"), ipv4(kind=b"\x81\0\0\0\x08\0")]

    def arriving():
        for frame in (*forged, ipv4(to=mac(THEIRS)), *honest):
            os.write(ours, frame)
        return [frame for frame in frames(host.fileno()) if frame in (*forged, *honest)]

    assert arriving() == honest
    assert not [frame for frame in frames(theirs) if frame[6:12] in (mac(OURS), mac(THEIRS))]
    sh("tc qdisc delete dev ours clsact")
    assert len(arriving()) > len(honest) + 4
    assert "the guest on ours can use any address" in attach("status").stdout


def test_a_tap_needs_a_fence_a_new_name_and_a_free_address(attach, request):
    assert "Run `egressgate net install` first" in attach("attach", "ours", "--address", OURS).stderr
    request.getfixturevalue("taps")
    for name, address, words in (
        ("ours", "10.214.0.13", "already"),
        ("new", THEIRS, "theirs"),
        ("new", PROXY, "proxy"),
    ):
        refused = attach("attach", name, "--address", address)
        assert (refused.returncode, words in refused.stderr) == (2, True), refused.stderr
    assert ("new" in sh("ip link"), attach("status").returncode) == (False, 0)
