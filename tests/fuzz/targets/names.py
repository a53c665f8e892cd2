"""Hosts, and all that is made of them."""

import re
import socket
from ipaddress import ip_address

from egressgate.proxy.net.resolver import HostsFile
from egressgate.proxy.policy.destination import Malformed, decode, parse_destination, parse_host
from egressgate.proxy.policy.patterns import covers, only_host, parse_pattern
from tests.fuzz.target import on_disk, taken, target

WORDS = ". * : :: [ ] / @ % 0x xn-- ::ffff: 127.0.0.1 :443 /8 /128 \u3002 \uff11 \u00df \u200d \u00ad \u212a"


@target("Example.ORG.", "b\u00fccher.test", "_a.b-c.test", "192.0.2.1", "[2001:db8::1]", "::ffff:10.0.0.1", words=WORDS)
def host(data):
    if (parsed := taken(parse_host, decode(data), refusal=Malformed)) is None:
        return False
    assert parse_host(str(parsed)) == parsed
    if isinstance(parsed, str):
        assert re.fullmatch(r"[a-z0-9_.-]{1,253}", parsed)
        assert taken(socket.inet_aton, parsed, refusal=OSError) is None, "libc reads this name as an address"
    else:
        assert ip_address(socket.inet_pton(socket.AF_INET6 if parsed.version == 6 else socket.AF_INET, str(parsed)))
        assert not getattr(parsed, "ipv4_mapped", None)
    return True


@target("example.org:443", "192.0.2.1:65535", "[2001:db8::1]:80", "B\u00fccher.test.:1", words=WORDS)
def authority(data):
    try:
        destination = parse_destination(decode(data))
    except Malformed as error:
        recordable = error.host
    else:
        assert parse_destination(str(destination)) == destination
        assert 1 <= destination.port <= 65535
        assert data.endswith(b":%d" % destination.port)
        return True
    assert re.fullmatch(r"[ -~]{0,258}", recordable)
    assert not set("@/?#") & set(recordable), "a password or a query could be recorded"
    return False


@target("*", "*.example.org", ".example.org", "a.test", "10.20.0.0/16", "::ffff:10.0.0.0/104", "fc00::/7", words=WORDS)
def pattern(data):
    if (parsed := taken(parse_pattern, decode(data), refusal=Malformed)) is None:
        return False
    assert parse_pattern(str(parsed)) == parsed
    assert covers(parsed, parsed)
    if (only := only_host(parsed)) is not None:
        assert parse_host(str(only)) == only
    return True


@target(
    "127.0.0.1 localhost a.test # b.test\n::1\ta.test\r\n",
    "\ufeff192.0.2.1 A.Test.\n#192.0.2.2 a.test\n",
    words=WORDS + " # a.test \n192.0.2.3 \u2028",
)
def hosts_file(data):
    with on_disk(data) as whole, on_disk(re.sub(rb"#[^\r\n]*", b"#", data)) as without_comments:
        addresses = HostsFile(whole).get("a.test")
        assert addresses == HostsFile(without_comments).get("a.test"), "a comment changed the answer"
    assert len(set(addresses)) == len(addresses)
    return addresses
