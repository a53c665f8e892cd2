"""HTTP/2 frame by frame: which faults end a stream, which the connection, and what a peer can make us keep."""

import gc
import threading
from collections import defaultdict

import hpack
import pytest
from h2.errors import ErrorCodes
from hyperframe.frame import (
    ContinuationFrame,
    DataFrame,
    Frame,
    GoAwayFrame,
    HeadersFrame,
    PingFrame,
    PushPromiseFrame,
    RstStreamFrame,
    SettingsFrame,
    WindowUpdateFrame,
)

from egressgate.proxy.net.stream import Stream
from tests.lab import embedded
from tests.lab.embedded import HOST, inspected
from tests.lab.origins import server_context

PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
GET = [(":method", "GET"), (":scheme", "https"), (":authority", HOST), (":path", "/")]
POST = [(":method", "POST"), *GET[1:]]
OK = [(":status", "200")]
PING = PingFrame(0, b"12345678").serialize()
PROTOCOL, FLOW, CLOSED, SIZE = "PROTOCOL_ERROR", "FLOW_CONTROL_ERROR", "STREAM_CLOSED", "FRAME_SIZE_ERROR"


def raw(type, id, payload=b"", flags=0):
    return len(payload).to_bytes(3) + bytes([type, flags]) + id.to_bytes(4) + payload


def block_frames(id, block, end=False):
    pieces = [block[start : start + 2**14] for start in range(0, len(block), 2**14)]
    frames = [HeadersFrame(id, pieces[0], flags=["END_STREAM"] * end), *(ContinuationFrame(id, e) for e in pieces[1:])]
    frames[-1].flags.add("END_HEADERS")
    return b"".join(frame.serialize() for frame in frames)


def head(id, fields, end=False):
    """These use no table, so they can be sent in any order."""
    return block_frames(id, hpack.Encoder().encode([(*field, True) for field in fields], huffman=False), end)


def data(id, body=b"x", end=False):
    return DataFrame(id, body, flags=["END_STREAM"] * end).serialize()


def window(id, more):
    return raw(WindowUpdateFrame.type, id, more.to_bytes(4))


def reset(id, code=ErrorCodes.CANCEL):
    return RstStreamFrame(id, code).serialize()


def settings(**values):
    return SettingsFrame(0, {getattr(SettingsFrame, name.upper()): value for name, value in values.items()}).serialize()


def heard(end):
    """Return what has come on each stream: heads as dicts, bodies as bytes, "end", and the names of error codes."""
    rest, streams, block = memoryview(end.heard.removeprefix(PREFACE)), defaultdict(list), b""
    decoder = hpack.Decoder(2**20)
    while rest:
        frame, size = Frame.parse_frame_header(rest[:9])
        assert size <= 2**14
        frame.parse_body(rest[9 : 9 + size])
        rest, seen = rest[9 + size :], streams[frame.stream_id]
        if isinstance(frame, HeadersFrame | ContinuationFrame):
            block += frame.data
            if "END_HEADERS" in frame.flags:
                seen.append(dict(decoder.decode(block)))
                block = b""
        elif isinstance(frame, DataFrame) and frame.data:
            seen.append(frame.data)
        elif isinstance(frame, RstStreamFrame | GoAwayFrame):
            seen.append(ErrorCodes(frame.error_code).name)
        seen += ["end"] * ("END_STREAM" in frame.flags)
    return streams


def outcome(end, id):
    """Return the status of a stream's response, or the code of its reset."""
    first = heard(end)[id][0]
    return first[":status"] if isinstance(first, dict) else first


@pytest.fixture
def http2_origins(monkeypatch):
    context = server_context(HOST, alpn=["h2"])
    monkeypatch.setattr(embedded, "_origin_context", lambda: context)


async def connect(proxy, **values):
    client = await proxy.tls("h2")
    await proxy.send(client, PREFACE + settings(**values))
    return client


async def begin(proxy, first=None, **values):
    """Return a client and its origin, which has been sent stream 1."""
    client = await connect(proxy, **values)
    await proxy.send(client, first or head(1, POST))
    await proxy.until(lambda: proxy.origins and proxy.origins[-1].heard)
    origin = proxy.origins[-1]
    if origin.heard.startswith(PREFACE):
        await proxy.send(origin, settings())
    return client, origin


async def assert_stream_1_goes_on(proxy, client, origin):
    await proxy.send(client, data(1, b"up", end=True))
    await proxy.send(origin, head(1, OK) + data(1, b"down", end=True))
    assert (heard(origin)[1][1:], heard(client)[1]) == ([b"up", "end"], [{":status": "200"}, b"down", "end"])
    assert (heard(client)[0], heard(origin)[0]) == ([], [])


def changed(name, value):
    return [(each, value if each == name else usual) for each, usual in GET]


MALFORMED_HEADS = {
    **{f"no {name}": [field for field in GET if field[0] != name] for name, _ in GET},
    **{f"two of {name}": [(name, value), *GET] for name, value in GET},
    **{f"an empty {name}": changed(name, "") for name, _ in GET},
    **{name: [*GET, (name, "x")] for name in ("connection", "keep-alive", "proxy-connection", "upgrade", "te")},
    **{f"the name {name!r}": [*GET, (name, "x")] for name in ("", "Upper", "a b", "a:b", "a\r\nb", "é", "a\0")},
    **{f"the value {value!r}": [*GET, ("x", value)] for value in ("a\0", "a\rb", "a\nb: c", " a", "a\t")},
    **{f"the length {value!r}": [*GET, ("content-length", value)] for value in ("5", "x", "-1", "", "0, 1")},
    "chunks": [*GET, ("transfer-encoding", "chunked")],
    "a late pseudo-header": [*GET[:3], ("x", "y"), GET[3]],
    "an unknown pseudo-header": [(":protocol", "websocket"), *GET],
    "a status": [(":status", "103"), *GET],
    "another Host": [*GET, ("host", "b.test")],
    "two of Host": [*GET, ("host", HOST), ("host", HOST)],
    "a line in the path": changed(":path", "/ HTTP/1.1\r\nx: y"),
    "a star": changed(":path", "*"),
    "CONNECT": [(":method", "CONNECT"), (":authority", f"{HOST}:443")],
}


async def test_a_malformed_head_fails_only_its_stream_and_reaches_no_origin(embed, http2_origins):
    proxy = embed(inspected())
    client, origin = await begin(proxy)
    ids = dict(zip(MALFORMED_HEADS, range(3, 1000, 2), strict=False))
    await proxy.send(client, b"".join(head(id, MALFORMED_HEADS[case], end=True) for case, id in ids.items()))
    assert {case: outcome(client, id) for case, id in ids.items()} == dict.fromkeys(ids, "400")
    assert (set(heard(origin)), proxy.story.count("deny malformed")) == ({0, 1}, len(ids))
    await assert_stream_1_goes_on(proxy, client, origin)


@pytest.mark.parametrize(
    "fields", [[*GET, ("host", "")], changed(":authority", f"x@{HOST}"), changed(":authority", f"\uff41{HOST[1:]}")]
)
async def test_an_authority_that_an_origin_could_read_as_another_is_refused(embed, fields):
    proxy = embed(inspected())
    client = await connect(proxy)
    await proxy.send(client, head(1, fields, end=True))
    assert (outcome(client, 1) in ("400", "403"), proxy.sent) == (True, b"")


OF_TWO = head(3, [*POST, ("content-length", "2")])
BAD_REQUEST_STREAMS = {
    "a longer body": (OF_TWO, data(3, b"abc", end=True), "400"),
    "a shorter body": (OF_TWO, data(3, end=True), "400"),
    "a shorter body and trailers": (OF_TWO, data(3) + head(3, [("x", "y")], end=True), "400"),
    "trailers that do not end it": (head(3, POST), head(3, [("x", "y")]) + data(3, end=True), "400"),
    "a pseudo-header in trailers": (head(3, POST), head(3, [(":path", "/")], end=True), "400"),
    "a line in trailers": (head(3, POST), head(3, [("x", "a\r\nb: c")], end=True), "400"),
    "a control in trailers": (head(3, POST), head(3, [("x", "a\x0bb: c")], end=True), "400"),
    "data after its end": (b"", head(3, GET, end=True) + data(3), CLOSED),
    "a head after its end": (b"", head(3, GET, end=True) + head(3, GET, end=True), CLOSED),
    "no window": (head(3, POST), window(3, 0), PROTOCOL),
    "too much window": (head(3, POST), window(3, 2**31 - 1), FLOW),
    "a short priority": (head(3, POST), raw(2, 3, b"1234"), SIZE),
}


@pytest.mark.parametrize("case", BAD_REQUEST_STREAMS)
async def test_a_fault_in_a_requests_frames_fails_only_its_stream(embed, http2_origins, case):
    first, then, expected = BAD_REQUEST_STREAMS[case]
    proxy = embed(inspected())
    client, origin = await begin(proxy)
    await proxy.send(client, first)
    await proxy.send(client, then)
    await proxy.send(client, data(3) + head(3, GET) + window(3, 1) + reset(3))  # As if these were on their way.
    assert outcome(client, 3) == expected
    assert heard(origin)[3][1:] == ["CANCEL"] or not heard(origin)[3]
    await assert_stream_1_goes_on(proxy, client, origin)


async def test_a_stream_that_overruns_its_window_is_reset(embed, http2_origins):
    proxy = embed(inspected())
    client, origin = await begin(proxy)
    await proxy.send(client, head(3, POST))
    await proxy.send(client, data(3, bytes(2**14)) * 45)  # The origin grants nothing, so this is past any window.
    assert outcome(client, 3) == FLOW
    await proxy.send(origin, window(0, 100))
    await assert_stream_1_goes_on(proxy, client, origin)


async def test_a_stream_beyond_the_limit_is_refused_alone(embed, http2_origins):
    proxy = embed(inspected())
    client, origin = await begin(proxy)
    await proxy.send(client, b"".join(head(id, POST) for id in range(3, 203, 2)))
    assert {id: seen for id, seen in heard(client).items() if seen} == {201: ["REFUSED_STREAM"]}
    await proxy.send(client, reset(3) + head(203, POST))
    assert not heard(client)[203]
    await assert_stream_1_goes_on(proxy, client, origin)


async def test_long_heads_count_against_the_ledger_but_a_connection_always_gets_one(embed, http2_origins):
    proxy, encoder, long = embed(inspected(), max_held=2**22, max_body=2**20), hpack.Encoder(), [("x", "y" * 3000)] * 20
    client, origin = await begin(proxy)
    ids = range(3, 100, 2)
    await proxy.send(client, b"".join(block_frames(id, encoder.encode(POST + long, huffman=False)) for id in ids))
    refused = [id for id, seen in heard(client).items() if seen == ["REFUSED_STREAM"]]
    assert 0 < len(ids) - len(refused) < 2**22 / 240_000
    other = await connect(proxy)
    await proxy.send(other, block_frames(1, hpack.Encoder().encode(GET[1:] + long, huffman=False), end=True))
    assert outcome(other, 1) == "400"
    await assert_stream_1_goes_on(proxy, client, origin)


BAD_RESPONSES = {
    "no status": head(3, [("x", "y")], end=True),
    "101": head(3, [(":status", "101")]),
    "an interim one that ends it": head(3, [(":status", "103")], end=True),
    "a request's pseudo-header": head(3, [*OK, (":path", "/")], end=True),
    "a header about the connection": head(3, [*OK, ("connection", "close")], end=True),
    "a length that is no number": head(3, [*OK, ("content-length", "x")]),
    "two lengths": head(3, [*OK, ("content-length", "1"), ("content-length", "2")]),
    "no body for its length": head(3, [*OK, ("content-length", "1")], end=True),
    "data before the head": data(3) + head(3, OK, end=True),
    "a shorter body": head(3, [*OK, ("content-length", "2")]) + data(3, end=True),
    "two final heads": head(3, OK) + head(3, OK, end=True),
    "trailers that do not end it": head(3, OK) + head(3, [("x", "y")]) + data(3, end=True),
}


@pytest.mark.parametrize("case", BAD_RESPONSES)
async def test_a_malformed_response_fails_only_its_stream(embed, http2_origins, case):
    proxy = embed(inspected())
    client, origin = await begin(proxy)
    await proxy.send(client, head(3, GET, end=True))
    await proxy.send(origin, BAD_RESPONSES[case])
    assert outcome(client, 3) == "502" or heard(client)[3] == [heard(client)[3][0], "INTERNAL_ERROR"]
    assert proxy.story[-1] == "request origin_error"
    await assert_stream_1_goes_on(proxy, client, origin)


UNFINISHED = raw(HeadersFrame.type, 3, b"\x82")
BAD_CONNECTIONS = {
    "data on stream 0": (raw(0, 0, b"x"), PROTOCOL),
    "data on an idle stream": (data(5), PROTOCOL),
    "a reset of an idle stream": (reset(5), PROTOCOL),
    "an even stream": (head(2, GET, end=True), PROTOCOL),
    "more padding than frame": (raw(0, 1, b"\x05ab", flags=8), PROTOCOL),
    "a frame that is too long": (data(1, bytes(2**14 + 1))[:9], SIZE),
    "a continuation of nothing": (raw(9, 1, b"\x82", flags=4), PROTOCOL),
    "a frame inside a block": (UNFINISHED + PING, PROTOCOL),
    "another stream's continuation": (UNFINISHED + raw(9, 1, b"\x82", flags=4), PROTOCOL),
    "endless empty continuations": (UNFINISHED + raw(9, 3) * 8000, "ENHANCE_YOUR_CALM"),
    "a block that unpacks to too much": (
        block_frames(3, hpack.Encoder().encode([("x", "y" * 4000)] * 20, huffman=False)),
        "ENHANCE_YOUR_CALM",
    ),
    "a block that is cut": (block_frames(3, b"\x40\x01a"), "COMPRESSION_ERROR"),
    "a push": (PushPromiseFrame(1, 2, b"\x82", flags=["END_HEADERS"]).serialize(), PROTOCOL),
    "no window": (window(0, 0), PROTOCOL),
    "too much window": (window(0, 2**31 - 1), FLOW),
    "too much first window": (settings(initial_window_size=2**31), FLOW),
    "tiny frames": (settings(max_frame_size=1), PROTOCOL),
}


@pytest.mark.parametrize("case", BAD_CONNECTIONS)
async def test_a_fault_of_the_connection_ends_it_and_cuts_its_requests(embed, http2_origins, case):
    frames, code = BAD_CONNECTIONS[case]
    proxy = embed(inspected())
    client, origin = await begin(proxy)
    await proxy.send(client, frames)
    await proxy.until(lambda: client.has_ended)
    assert (heard(client)[0], heard(origin)[1][1:], set(heard(origin))) == ([code], ["CANCEL"], {0, 1})
    assert ("deny head_too_large" if "CALM" in code else "deny malformed") in proxy.story


async def test_padding_priorities_and_unknown_frames_change_nothing_however_they_are_cut(embed, http2_origins):
    proxy = embed(inspected())
    client, origin = await begin(proxy)
    block = hpack.Encoder().encode(POST)
    frames = [
        raw(2, 7, bytes(5)),
        raw(0x55, 9, b"?"),
        raw(1, 3, b"\x02" + bytes(5) + block[:4] + bytes(2), flags=0x28),
        raw(9, 3, block[4:], flags=4),
        raw(0, 3, b"\x03body" + bytes(3), flags=9),
        PING,
    ]
    for byte in b"".join(frames):
        await proxy.send(client, bytes([byte]))
    assert heard(origin)[3] == [dict(POST), b"body", "end"]
    assert client.heard.endswith(PingFrame(0, b"12345678", flags=["ACK"]).serialize())


async def test_a_response_keeps_within_a_window_that_the_settings_change(embed, http2_origins):
    proxy = embed(inspected())
    client, origin = await begin(proxy, head(1, GET, end=True), initial_window_size=3)
    await proxy.send(origin, head(1, OK) + data(1, b"abcdefgh", end=True))
    await proxy.send(client, settings(initial_window_size=1) + window(1, 2))
    assert heard(client)[1][1:] == [b"abc"]
    await proxy.send(client, settings(initial_window_size=3))
    await proxy.send(client, window(1, 3))
    assert heard(client)[1][1:] == [b"abc", b"de", b"fgh", "end"]


@pytest.mark.parametrize("who", ["client resets", "origin resets", "origin leaves", "origin goes away"])
async def test_an_upload_that_waits_for_window_ends_with_its_stream(embed, http2_origins, who):
    proxy = embed(inspected())
    client, origin = await begin(proxy)
    await proxy.send(origin, settings(initial_window_size=0))
    await proxy.send(client, data(1))
    assert (heard(origin)[1][1:], proxy.records("request")) == ([], [])
    if who == "origin leaves":
        origin.close()
    else:
        (client if "client" in who else origin).send(GoAwayFrame(0).serialize() if "away" in who else reset(1))
    await proxy.settle()
    assert proxy.story[-1] == ("request reset" if "client" in who else "request origin_error")
    assert proxy.gate.services.ledger.held == 0


@pytest.mark.parametrize(
    "sent", [PREFACE[:9], PREFACE + settings() + UNFINISHED[:5], PREFACE + settings() + UNFINISHED]
)
async def test_an_unfinished_head_is_timed_out(embed, sent):
    proxy = embed(inspected(), head_timeout=0.3)
    client = await proxy.tls("h2")
    await proxy.send(client, sent)
    await proxy.until(lambda: client.has_ended or (sent.endswith(UNFINISHED) and client.send(raw(9, 3))))
    assert "deny head_timeout" in proxy.story


async def test_an_unused_connection_is_not_held_to_the_heads_timeout_and_closes_quietly(embed):
    proxy = embed(inspected(), head_timeout=0.3)
    unused, silent = await connect(proxy), await proxy.tls("h2")
    await proxy.until(lambda: silent.has_ended)
    assert (heard(silent)[0], unused.has_ended) == (["NO_ERROR"], False)
    await proxy.hang_up()
    assert set(proxy.story) == {"allow allowed", "close done"}


async def test_long_heads_are_never_huffman_coded_and_are_decoded_off_the_loop(embed, http2_origins, monkeypatch):
    def coded(id, fields, size):
        """Eight of the letter a take five bytes. The library's own coder would take seconds over them."""
        length = hpack.hpack.encode_integer(size // 8 * 5, 7)
        length[0] |= 0x80
        value = bytes(length) + b"\x18\xc6\x31\x8c\x63" * (size // 8)
        return block_frames(id, hpack.Encoder().encode(fields) + b"\0\1x" + value, end=True)

    def decode(decoder, block, raw=False, decode=hpack.Decoder.decode):
        on_the_loop.append(len(block) * (raw and threading.current_thread() is threading.main_thread()))
        return decode(decoder, block, raw)

    on_the_loop, proxy = [], embed(inspected())
    monkeypatch.setattr(hpack.Decoder, "decode", decode)
    client, origin = await begin(proxy, coded(1, GET, 60_000))
    await proxy.send(origin, coded(1, OK, 250_000))
    await proxy.until(lambda: proxy.records("request"))
    assert (b"a" * 2**14 in origin.heard, b"a" * 2**14 in client.heard, on_the_loop) == (True, True, [0, 0])
    assert (dict(GET, x="a" * 60_000) in heard(origin)[1], dict(OK, x="a" * 250_000) in heard(client)[1]) == (
        True,
        True,
    )


@pytest.mark.parametrize("version", ["1.1", "2"])
async def test_an_origin_that_repeats_103_is_slowed_by_a_client_that_does_not_read(embed, request, version):
    if version == "2":
        request.getfixturevalue("http2_origins")
    proxy, link, count = embed(inspected()), "x" * 4000, 1000
    client, origin = await begin(proxy, head(1, GET, end=True))
    hints, last = head(1, [(":status", "103"), ("link", link)]), head(1, [(":status", "204")], end=True)
    if version == "1.1":
        hints, last = f"HTTP/1.1 103 Hints\r\nLink: {link}\r\n\r\n".encode(), b"HTTP/1.1 204 No Content\r\n\r\n"
    client.is_reading = False
    await proxy.send(origin, hints * count + last)
    for _ in range(20):
        await proxy.settle()
    assert len(origin.unsent) > len(hints) * count / 2
    client.is_reading = True
    await proxy.until(lambda: proxy.records("request"))
    assert heard(client)[1] == [{":status": "103", "link": link}] * count + [{":status": "204"}, "end"]


async def test_a_client_that_reads_no_answers_is_not_read(embed):
    proxy = embed(inspected())
    client = await connect(proxy)
    client.is_reading = False
    client.send(PING * 200_000)
    left = None
    while left != (left := len(client.unsent)):
        for _ in range(20):
            await proxy.settle()
    assert left > len(PING) * 50_000


async def test_nothing_keeps_a_closed_connections_buffers_for_the_collector(embed, http2_origins):
    def streams():
        return {id(each) for each in gc.get_objects() if isinstance(each, Stream)}

    proxy = embed(inspected(requests=["GET,POST /"]))
    gc.disable()
    try:
        before = streams()
        client, origin = await begin(proxy)
        await proxy.send(client, head(3, [*POST[:3], (":path", "/refused")]) + head(5, GET[1:]))
        await proxy.send(client, b"".join(head(id, POST) for id in (7, 9, 11, 13)))
        await proxy.send(origin, head(3, OK) + data(3) + head(5, OK))
        await proxy.send(origin, reset(3) + reset(7))
        await proxy.send(client, reset(9) + head(13, [("x", "y")]))
        await proxy.hang_up()
        assert streams() <= before
    finally:
        gc.enable()
