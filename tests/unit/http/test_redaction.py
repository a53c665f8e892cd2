"""When a held tail goes on, and what becomes of frames, compressed messages and ranges, under a credential."""

import gzip
import io
import re
import zlib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from egressgate.proxy.http.http1.messages import response_head as written
from egressgate.proxy.http.messages import Response
from tests.lab.filters import (
    END,
    LONG_PAUSE,
    PAUSE,
    TICK,
    End,
    Filtered,
    asking,
    body_of,
    cut,
    frame,
    head_of,
    response_head,
    rpc_message,
    upload_head,
)

SECRET = "a-value/of+the-rule="
ECHO, MASK = SECRET.encode(), b"REDACTED".ljust(len(SECRET), b"*")
GRPC = {"content_type": "application/grpc"}
SWITCH = response_head(101, upgrade="websocket")
UNREADABLE = "content_unreadable"


def respond(*parts, method="GET", **headers):
    return asking(SECRET, method, **headers)[0].response(*parts)


def passes_unchanged(filtered, head):
    ((passed,),) = filtered.response(head)
    return (passed.status, passed.length, written(passed)) == (head.status, head.length, written(head))


def test_every_head_and_the_trailers_are_redacted():
    early = Response(103, response_head(link=f"</?k={SECRET.replace('+', '%2b')}>").headers, 0, False)
    final = response_head(**{SECRET.title(): "1"})
    (early,), (final,), (end,) = respond(early, final, End([("grpc-message", SECRET.replace("=", "&#61;"))]))
    assert (early.headers.get("link"), final.headers.get("redacted")) == ("</?k=REDACTED>", "1")
    assert (SECRET.lower() in final.headers, end.trailers) == (False, [("grpc-message", "REDACTED")])


def test_a_line_goes_on_at_once_and_the_rest_after_a_pause():
    assert respond(response_head(), b"data: 1\n\ndata: a", *PAUSE)[1:] == [[b"data: 1\n\n"], [], [], [b"data: a"]]


def test_the_search_goes_on_across_a_release():
    assert body_of(respond(response_head(), ECHO[:3], *PAUSE, ECHO[3:], END)) == ECHO[:3] + MASK[3:]


@pytest.mark.parametrize(("length", "before"), [(9999, b""), (None, b"." * 2**14)], ids=["sized", "after a burst"])
def test_a_pause_that_may_be_the_networks_has_to_be_long(length, before):
    head, start = response_head(length=length), before + ECHO[:-1]
    assert body_of(respond(head, start, *[TICK] * 20, ECHO[-1:], END)) == before + MASK
    assert body_of(respond(head, start, *LONG_PAUSE)) == start


def test_text_that_never_pauses_lags_by_a_word_and_a_secret_in_it_is_masked():
    tokens = [b"one ", b"two ", *cut(ECHO, 1), *[b" three"] * 5]
    writes = respond(response_head(), *(part for token in tokens for part in (token, TICK)))
    assert (body_of(writes[:9]), body_of(writes)) == (b"one two ", b"one two " + MASK + b" three" * 3)
    assert body_of(respond(response_head(), *[b".", TICK] * 40)) == b"." * 15


@settings(max_examples=60)
@given(st.integers(1, len(ECHO) - 1), st.integers(1, 60))
def test_websocket_frames_stay_as_they_were_but_for_the_secret(split, size):
    def frames(text):
        fragments = frame(b"x" * 200 + text[:split], final=False) + frame(text, 9) + frame(text[split:], 0)
        return frame(b"") + fragments + frame(text, 2) + frame(b"\x03\xe8" + text, 8)

    assert body_of(respond(SWITCH, *cut(frames(ECHO), size), upgrade="websocket")) == frames(MASK)


def test_a_pause_releases_a_whole_fragment_and_its_ping_but_never_half_a_frame_or_message():
    whole = frame(b"first", final=False) + frame(b"", 9)
    writes = respond(SWITCH, whole + frame(ECHO, 0)[:-1], *LONG_PAUSE, upgrade="websocket")
    assert body_of(writes) == whole + frame(ECHO, 0)[:2]
    message = rpc_message(ECHO)
    writes = respond(response_head(**GRPC), message[:-1], *LONG_PAUSE, message[-1:], method="POST", **GRPC)
    assert body_of(writes) == rpc_message(MASK)


def test_a_stored_file_cannot_pose_as_grpc():
    assert body_of(respond(response_head(**GRPC), rpc_message(ECHO[:-1]), ECHO[-1:], END))[5:] == MASK


def test_a_websocket_that_is_compressed_unasked_is_refused():
    agreed = response_head(101, upgrade="websocket", sec_websocket_extensions="permessage-deflate")
    assert respond(agreed, upgrade="websocket") == [[UNREADABLE]]
    assert respond(SWITCH, frame(zlib.compress(ECHO), 0x41), upgrade="websocket")[1] == [UNREADABLE]


@pytest.mark.parametrize("size", [1, 7, 999])
@pytest.mark.parametrize(
    "headers",
    [
        {"content_type": "application/grpc-web+proto", "grpc_encoding": "gzip"},
        {"content_type": "application/connect+json", "connect_content_encoding": "GZIP"},
    ],
)
def test_compressed_messages_are_decoded_and_keep_their_other_flags(headers, size):
    body = rpc_message(gzip.compress(ECHO), 1) + rpc_message(ECHO) + rpc_message(gzip.compress(ECHO), 0x81)
    writes = respond(response_head(length=len(body), **headers), *cut(body, size), END, method="POST", **GRPC)
    assert (writes[0][0].length, body_of(writes)) == (None, rpc_message(MASK) * 2 + rpc_message(MASK, 0x80))


@pytest.mark.parametrize(
    ("headers", "message", "reason"),
    [
        ({"grpc_encoding": "snappy"}, b"", UNREADABLE),
        ({}, gzip.compress(ECHO), UNREADABLE),
        ({"grpc_encoding": "gzip"}, gzip.compress(ECHO)[:-9], UNREADABLE),
        ({"grpc_encoding": "gzip", "content_type": "application/grpc-web-text"}, b"", UNREADABLE),
        ({"grpc_encoding": "gzip"}, gzip.compress(bytes(2**23)), "body_too_large"),
    ],
    ids=["unknown", "unnamed", "cut", "base64", "large"],
)
def test_a_message_that_cannot_be_decoded_is_refused(headers, message, reason):
    writes = respond(response_head(**GRPC | headers), rpc_message(message, 1), END, method="POST", **GRPC)
    assert (writes[-1][-1], body_of(writes)) == (reason, b"")


def test_only_what_can_be_read_is_offered():
    _, sent = asking(SECRET, "HEAD", accept_encoding="gzip", grpc_accept_encoding="snappy, gzip")
    assert [sent.headers.get(name) for name in ("accept-encoding", "grpc-accept-encoding")] == ["identity", "gzip"]


def test_under_a_scan_a_message_goes_on_at_its_end_and_other_bytes_after_a_pause():
    message = rpc_message(b"ends in ghp_")
    assert body_of(Filtered(SECRET, scans=True).request(upload_head(**GRPC), message)) == message
    assert Filtered(SECRET, scans=True).request(upload_head(), b"hello", *PAUSE)[1:] == [[], [], [], [b"hello"]]


def test_under_a_scan_the_origin_gets_nothing_of_a_secret_that_comes_in_pieces():
    writes = Filtered(SECRET, scans=True).request(upload_head(), *cut(ECHO, 1))
    assert (body_of(writes), writes[-1]) == (b"", ["secret_detected"])


def gzip_named(name):
    with gzip.GzipFile(name, "wb", fileobj=(file := io.BytesIO())) as packing:
        packing.write(b"clean")
    return file.getvalue()


@pytest.mark.parametrize(
    ("headers", "body"),
    [
        ({"content_encoding": "gzip"}, gzip_named(ECHO.hex())),
        ({"content_encoding": "zstd"}, b"\x50\x2a\x4d\x18" + len(ECHO).to_bytes(4, "little") + ECHO),
        (GRPC | {"grpc_encoding": "deflate"}, rpc_message(zlib.compress(ECHO * 9), 1)),
    ],
    ids=["a gzip header", "a frame that zstd skips", "a compressed message"],
)
def test_the_scan_sees_a_secret_wherever_compression_puts_it(headers, body):
    writes = Filtered(SECRET, scans=True).request(upload_head(**headers), *cut(body, 5), END)
    assert (body_of(writes), writes[-1][-1]) == (b"", "secret_detected")


def test_a_secret_in_the_header_of_a_clean_gzip_response_is_masked():
    packed = gzip_named(ECHO.hex())
    body = body_of(respond(response_head(length=len(packed), content_encoding="gzip"), packed, END))
    assert (ECHO.hex().encode() in body, gzip.decompress(body)) == (False, b"clean")


STORED = b"." * 3000 + ECHO + b"," * 3000


def read_range(asked, most=2**20, name="range"):
    """Ask an origin that serves `STORED`, with at most so many bytes in an answer."""
    filtered, sent = asking(SECRET, **{name: asked})
    first, last = re.fullmatch(r"bytes=(\d*)-(\d*)", sent.headers.get(name.replace("_", "-"))).groups()
    start = int(first) if first else max(len(STORED) - int(last), 0)
    body = STORED[start : int(last) + 1 if first and last else None][:most]
    given = f"bytes {start}-{start + len(body) - 1}/{len(STORED)}"
    head = response_head(206, len(body), content_range=given, x_amz_checksum_crc32="1", etag="2")
    writes = filtered.response(head, *cut(body, 700), END)
    return writes[0][0], body_of(writes)


@settings(max_examples=100)
@given(st.integers(2990, 3030) | st.integers(0, len(STORED) - 1), st.integers(0, 30) | st.integers(0, 7000))
def test_a_range_is_that_of_the_redacted_file(first, more):
    whole, total = STORED.replace(ECHO, MASK), len(STORED)
    for asked in (f"{first}-{first + more}", f"{first}-", f"-{total - first}", f"{first}-{2**63 - 1}"):
        end = min(first + more + 1, total) if asked == f"{first}-{first + more}" else total
        head, body = read_range(f"bytes={asked}", name="x_ms_range" if more % 2 else "range")
        assert (body, head.length, head.headers.get("etag")) == (whole[first:end], end - first, "2")
        assert head.headers.get("content-range") == f"bytes {first}-{end - 1}/{total}"
        assert ("x-amz-checksum-crc32" in head.headers) == (len(body) == total)


def test_a_range_just_past_the_end_cannot_be_satisfied():
    head, body = read_range(f"bytes={len(STORED)}-")
    assert (head.status, head.headers.get("content-range"), body) == (416, f"bytes */{len(STORED)}", b"")


def test_an_origin_that_sends_less_than_was_asked_cannot_be_made_to_cut_the_secret():
    head, body = read_range("bytes=1534-", most=2500)
    assert (head.headers.get("content-range"), set(body)) == (f"bytes 1534-1985/{len(STORED)}", {ord(".")})


@pytest.mark.parametrize("asked", ["bytes=0-4,5-9", "bytes = 0-4", "bytes=9-1", f"bytes=0-{'9' * 5000}"])
def test_any_other_range_of_bytes_asks_for_the_whole(asked):
    assert "range" not in asking(SECRET, range=asked)[1].headers


def test_a_part_of_a_file_that_was_not_widened_is_refused_but_pages_and_s3s_parts_pass():
    part = response_head(206, 5, content_range="bytes 0-4/99")
    assert respond(part, request_range="bytes=0-4") == respond(part, method="PUT", range="bytes=0-4") == [[UNREADABLE]]
    assert respond(response_head(206, content_type="multipart/byteranges; boundary=b")) == [[UNREADABLE]]
    assert passes_unchanged(asking(SECRET, target="/file?partNumber=1")[0], part)
    (filtered, sent), page = asking(SECRET, range="items=0-4"), response_head(206, content_range="items 0-4/99")
    assert (sent.headers.get("range"), passes_unchanged(filtered, page)) == ("items=0-4", True)


def test_an_upload_keeps_its_range_and_an_answer_that_only_mentions_one_passes():
    filtered, head = Filtered(SECRET), upload_head(5, range="bytes=0-4")
    assert filtered.request(head, b"12345", END)[1][0].headers.get("range") == "bytes=0-4"
    taken = response_head(length=2, content_range="bytes 0-4/99")
    assert passes_unchanged(filtered, taken)
    unsatisfied = head_of(respond(response_head(416, content_range="bytes */9", content_encoding="gzip")))
    assert (unsatisfied.status, unsatisfied.headers.get("content-range")) == (416, "bytes */9")


@pytest.mark.parametrize("is_sized", [False, True])
def test_a_compressed_range_is_redacted_if_it_is_the_whole_file_and_is_otherwise_refused(is_sized):
    def read(packed, total):
        given = {"content_range": f"bytes 0-{len(packed) - 1}/{total}", "content_encoding": "gzip"}
        return respond(response_head(206, len(packed) if is_sized else None, **given), packed, END, range="bytes=0-")

    packed = gzip.compress(ECHO)
    writes = read(packed, len(packed))
    head = head_of(writes)
    assert (head.status, "content-range" in head.headers, body_of(writes)) == (200, False, MASK)
    assert read(packed[:-12], len(packed)) == [[UNREADABLE]]


def test_a_compressed_body_that_stops_short_is_refused():
    packed = gzip.compress(ECHO, 0)[:-9]
    assert respond(response_head(length=len(packed), content_encoding="gzip"), packed, END)[-1] == [UNREADABLE]
