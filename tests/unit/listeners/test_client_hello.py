import pytest
from hypothesis import given
from hypothesis import strategies as st
from mitmproxy.proxy.layers.tls import parse_client_hello

from egressgate.proxy.listeners.preface import HelloReader
from egressgate.proxy.policy.destination import Malformed
from tests.lab.wire import client_hello, in_records


def sized(width, data):
    return len(data).to_bytes(width) + data


def sni(*names, kind=b"\0"):
    return b"\0\0" + sized(2, sized(2, b"".join(kind + sized(2, name) for name in names)))


def hello(*extensions, session=b"", after=b""):
    body = b"\3\3" + bytes(32) + sized(1, session) + sized(2, b"\x13\x01") + sized(1, b"\0")
    return b"\1" + sized(3, body + (sized(2, b"".join(extensions)) if extensions else b"") + after)


def read(data):
    reader = HelloReader()
    return reader.server_name if reader.complete(data) else "incomplete"


names = st.from_regex(r"[a-z]{1,20}(\.[a-z]{1,20}){0,3}", fullmatch=True)
others = st.lists(
    st.builds(lambda kind, data: kind.to_bytes(2) + sized(2, data), st.integers(100, 65535), st.binary()), max_size=5
)


@given(st.none() | names, st.integers(1, 600), st.integers(1, 300))
def test_a_real_hello_is_read_however_it_is_cut(name, record_size, packet_size):
    data, reader = in_records(client_hello(name)[5:], record_size), HelloReader()
    assert not any(reader.complete(data[:end]) for end in range(0, len(data), packet_size))
    assert reader.complete(data + b"\x17\x03\x03early data")
    assert reader.server_name == name


@given(names, others, others, st.binary(max_size=32))
def test_the_name_is_found_among_any_extensions_and_not_inside_them(name, before, after, session):
    decoy = b"\xfe\x0d" + sized(2, sni(b"decoy.test"))
    assert read(in_records(hello(*before, decoy, sni(name.encode()), *after, session=session), 2**14)) == name
    assert read(in_records(hello(*before, decoy, *after), 2**14)) is None


@given(st.lists(st.tuples(st.integers(0, 90), st.integers(0, 255)), min_size=1, max_size=3))
def test_a_damaged_hello_is_refused_or_read_as_another_parser_reads_it(edits):
    data = bytearray(in_records(hello(b"\x00\x17\0\0", sni(b"allowed.test"), b"\x00\x15" + sized(2, bytes(16))), 2**14))
    for at, value in edits:
        data[at] = value
    try:
        name = read(data)
    except Malformed:
        return
    if name == "allowed.test":
        data[2] = 1  # The other parser minds the record's minor version, which RFC 8446 says to ignore.
        assert parse_client_hello(bytes(data)).sni == name


@pytest.mark.parametrize(
    "data",
    [
        in_records(hello(sni(b"a.test"), sni(b"b.test")), 999),
        in_records(hello(sni(b"a.test", b"b.test")), 999),
        in_records(hello(sni(b"a.test", kind=b"\1")), 999),
        in_records(hello(sni()), 999),
        in_records(hello(b"\0\0\0\0"), 999),
        in_records(hello(sni(b"a.test"), after=sized(2, sni(b"b.test"))), 999),
        in_records(hello(sni(b"a.test")) + hello(sni(b"b.test")), 999),
        in_records(hello(sni(b"a.test")[:-1]), 999),
        in_records(b"\1\0\0\0", 999),
        in_records(hello(sni(b"a.test"))[:9], 999) + b"\x17\x03\x03\x00\x01x",
        b"\x16\x03\x01\x00\x00",
        b"\x16\x03\x01\x40\x01",
    ],
)
def test_what_an_origin_could_read_another_way_is_malformed(data):
    with pytest.raises(Malformed):
        read(data)
