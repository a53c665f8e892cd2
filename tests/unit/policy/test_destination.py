import socket
from ipaddress import IPv4Address, IPv6Address

import pytest
from hypothesis import given
from hypothesis import strategies as st

from egressgate.proxy.policy.destination import (
    Destination,
    Malformed,
    parse_destination,
    parse_host,
    parse_target,
    recordable_host,
)

label = st.text("abcxyz019-_", min_size=1, max_size=12)
names = st.builds(
    lambda labels, top: ".".join([*labels, top]), st.lists(label, max_size=4), st.sampled_from(["test", "x1"])
)
hostlike = st.text() | st.text("aA0179xXf.:[]%-_ \n\0@/\u00df\u3002\uff11\u00ad\u212a", max_size=16)


@pytest.mark.parametrize(
    ("text", "host"),
    [
        ("API.Example.ORG.", "api.example.org"),
        ("_dmarc.a_b.example", "_dmarc.a_b.example"),
        ("B\u00fccher.example", "xn--bcher-kva.example"),
        ("XN--BCHER-KVA.example", "xn--bcher-kva.example"),
        ("fa\u00df.example", "xn--fa-hia.example"),
        ("my_host.b\u00fccher.example\u3002", "my_host.xn--bcher-kva.example"),
        ("1.2.3.example", "1.2.3.example"),
        ("0x1g", "0x1g"),
        ("192.0.2.1", IPv4Address("192.0.2.1")),
        ("[::FFFF:192.0.2.1]", IPv4Address("192.0.2.1")),
        ("[2001:DB8:0::1]", IPv6Address("2001:db8::1")),
    ],
)
def test_spellings(text, host):
    assert parse_host(text) == host


@pytest.mark.parametrize(
    "text",
    [
        *(
            "",
            ".",
            "a..b",
            ".a",
            "a.b..",
            "a b",
            "a\n",
            "a.org\0.b.org",
            "*.a.org",
            "a%2eorg",
            "a" * 64,
            "a." * 127 + "a",
        ),
        *("2852039166", "0xa9fea9fe", "0251.0376.0251.0376", "169.254.43518", "169.254.169.254.", "1.2.3.04", "a.0x"),
        *("\uff11.2.3.4", "1\u30022.3.4", "1.2.3.256", "a.1", "[1.2.3.4]", "[a.org]", "[fe80::1%eth0]", "[::1", "::g"),
    ],
)
def test_malformed(text):
    with pytest.raises(Malformed):
        parse_host(text)


@given(hostlike)
def test_whatever_parses_has_one_plain_spelling(text):
    try:
        host = parse_host(text)
    except Malformed:
        return
    assert parse_host(str(host)) == host
    assert set(str(host)) <= set("abcdefghijklmnopqrstuvwxyz0123456789-_.:")


@given(
    st.lists(st.sampled_from(["0", "1", "127", "010", "0x7f", "0X1", "65535", "4294967295"]), min_size=1, max_size=4)
)
def test_numbers_are_malformed_or_mean_what_the_c_library_reads(parts):
    text = ".".join(parts)
    try:
        host = parse_host(text)
    except Malformed:
        return
    assert host == IPv4Address(socket.inet_aton(text))


@given(names, st.randoms(), st.booleans())
def test_case_and_a_trailing_dot_change_nothing(name, random, dot):
    spelling = "".join(char.upper() if random.random() < 0.5 else char for char in name) + "." * dot
    assert parse_host(spelling) == name


@given(names, st.characters(categories=["Cc", "Zs", "Zl", "Zp"]), st.integers(0, 60))
def test_a_control_character_or_space_anywhere_is_malformed(name, char, at):
    with pytest.raises(Malformed):
        parse_host(name[:at] + char + name[at:])


@given(st.ip_addresses(v=4))
def test_ipv4_inside_ipv6_is_ipv4(address):
    assert parse_host(f"[::ffff:{address}]") == parse_host(IPv6Address(f"::ffff:{address}").exploded) == address


@given(names | st.ip_addresses().filter(lambda a: not getattr(a, "ipv4_mapped", None)), st.integers(1, 65535))
def test_a_destination_reads_back(host, port):
    assert parse_destination(str(Destination(host, port))) == Destination(host, port)


@given(st.text())
def test_what_is_recorded_of_a_malformed_target_is_short_and_printable(text):
    shown = recordable_host(text * 50)
    assert (shown.isascii(), shown.isprintable(), len(shown) < 260) == (True, True, True)


@pytest.mark.parametrize(
    ("text", "target"),
    [("a.org", "a.org:443"), ("HTTP://A.org?x=1", "a.org:80"), ("https://[::1]:8/x", "[::1]:8"), ("::1", "[::1]:443")],
)
def test_targets_as_people_give_them(text, target):
    assert str(parse_target(text)) == target
