"""What belongs to one connection: its opening, the headers that it names, and the reuse of an origin's."""

import asyncio
from itertools import pairwise

import pytest
from h2.connection import H2Connection

from egressgate.proxy.http.http1.messages import Chunked
from tests.lab import wire
from tests.lab.embedded import HOST, inspected

GET = wire.request("/", HOST)
OK = b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nhi"
RULES = {"dialled at once": {}, "with request rules": {"requests": ["GET /**"]}}


async def opened(proxy, how_far):
    client = await (proxy.tunnel(443) if how_far == "CONNECT" else proxy.tls(how_far.removesuffix(" settings")))
    if how_far == "h2 settings":
        (h2 := H2Connection()).initiate_connection()
        await proxy.send(client, h2.data_to_send())
    return client


@pytest.mark.parametrize("how_far", ["CONNECT", "http/1.1", "h2", "h2 settings"])
@pytest.mark.parametrize("rule", RULES)
async def test_a_connection_that_is_opened_ahead_of_need_may_be_closed_unused(embed, rule, how_far):
    proxy = embed(inspected(**RULES[rule]))
    await opened(proxy, how_far)
    await proxy.hang_up()
    assert (proxy.story, proxy.sent) == (["allow allowed", "close done"], b"")


@pytest.mark.parametrize("rule", RULES)
async def test_one_that_is_left_unused_is_closed_quietly(embed, rule):
    proxy = embed(inspected(**RULES[rule]), head_timeout=1)
    clients = [await opened(proxy, how_far) for how_far in ("CONNECT", "http/1.1", "h2")]
    await proxy.until(lambda: all(client.has_ended for client in clients))
    await proxy.hang_up()
    assert ({*proxy.story}, proxy.sent) == ({"allow allowed", "close done"}, b"")
    assert not any(b"HTTP/1.1" in client.heard for client in clients)


NAMED = {
    "framing and host": ("content-length, host", None, []),
    "a header": ("X-Hop", None, ["x-hop"]),
    "with an option": ("x-hop ,close,\tX-Other", "close", ["x-hop", "x-other"]),
    "on two lines": ("keep-alive\r\nConnection: x-other, Content-Length", "keep-alive", ["x-other"]),
    "what a body is read by": ("content-encoding, transfer-encoding, x-absent", None, []),
    "itself": ("connection", None, []),
}
HEADERS = {"host": HOST, "x-hop": "1", "x-other": "2", "content-encoding": "identity", "content-length": "2"}


def message(first_line, connection):
    lines = [first_line, *(f"{name}: {value}" for name, value in HEADERS.items()), f"Connection: {connection}"]
    return "\r\n".join([*lines, "", "{}"]).encode()


def headers_and_body(data):
    head, _, body = data.partition(b"\r\n\r\n")
    return dict(line.split(": ", 1) for line in head.decode().lower().split("\r\n")[1:]), body


@pytest.mark.parametrize("case", NAMED)
@pytest.mark.parametrize("direction", ["request", "response"])
async def test_the_headers_that_connection_names_are_dropped_but_never_the_framing_or_the_host(embed, direction, case):
    named, left, dropped = NAMED[case]
    proxy = embed(inspected(80))
    client = await proxy.tunnel()
    await proxy.send(client, message("POST / HTTP/1.1", named) if direction == "request" else GET)
    if direction == "response":
        await proxy.send(proxy.origins[0], message("HTTP/1.1 200 OK", named))
    kept = {name: value for name, value in HEADERS.items() if name not in dropped}
    got = headers_and_body(proxy.sent if direction == "request" else client.heard)
    assert got == (kept | ({"connection": left} if left else {}), b"{}")


@pytest.mark.parametrize("direction", ["request", "response"])
async def test_so_are_the_trailers_that_it_names(embed, direction):
    rest = b"\r\nConnection: x-hop\r\nTransfer-Encoding: chunked\r\n\r\n1\r\na\r\n0\r\nX-Hop: 1\r\nX-Other: 2\r\n\r\n"
    proxy = embed(inspected(80))
    client = await proxy.tunnel()
    await proxy.send(client, f"POST / HTTP/1.1\r\nHost: {HOST}".encode() + rest if direction == "request" else GET)
    if direction == "response":
        await proxy.send(proxy.origins[0], b"HTTP/1.1 200 OK" + rest)
    assert (proxy.sent if direction == "request" else client.heard).endswith(b"a\r\n0\r\nX-Other: 2\r\n\r\n")


async def test_they_are_dropped_too_when_it_was_the_proxy_that_asked_to_close(embed):
    proxy = embed(inspected(80))
    client = await proxy.tunnel()
    await proxy.send(client, wire.request("/", HOST, "DELETE", "Content-Length: 2") + b"{}")
    assert headers_and_body(proxy.sent)[0]["connection"] == "close"
    await proxy.send(proxy.origins[0], message("HTTP/1.1 200 OK", "close, X-Hop"))
    assert (set(headers_and_body(client.heard)[0]), client.has_ended) == (HEADERS.keys() - {"x-hop"}, False)


@pytest.mark.parametrize(
    ("start", "piece", "end"), [(b"1;", b"a", b"\r\nb\r\n0\r\n\r\n"), (b"0\r\n", b"a:\r\n", b"\r\n")]
)
def test_a_size_line_or_trailers_that_come_byte_by_byte_are_not_read_again_each_time(start, piece, end):
    """If they were, this would take hours."""
    reader = Chunked(2**20, strict=True)
    results = [reader.read(bytes([byte])) for byte in start + piece * (500_000 // len(piece)) + end]
    assert [trailers is not None for _, trailers, _ in results] == [False] * (len(results) - 1) + [True]


async def test_connection_cannot_take_off_a_secret_or_hide_its_echo(embed):
    secret = "the-value-of-the-secret"
    proxy = embed(inspected(credential={"secret": "key", "header": "X-Key"}), secret=secret)
    client = await proxy.tls()
    await proxy.send(client, wire.request("/", HOST, "GET", "Connection: x-key"))
    await proxy.until(lambda: proxy.sent)
    assert headers_and_body(proxy.sent)[0] == {"host": HOST, "x-key": secret}
    echo = f"HTTP/1.1 200 OK\r\nConnection: transfer-encoding, {secret}\r\nTransfer-Encoding: chunked\r\n\r\n"
    await proxy.send(proxy.origins[0], f"{echo}{len(secret):x}\r\n{secret}\r\n0\r\n\r\n".encode())
    assert (secret.encode() in client.heard, client.heard.endswith(b"*\r\n0\r\n\r\n")) == (False, True)


@pytest.mark.parametrize(
    ("first", "answer", "later", "connections"),
    [
        (GET, OK, b"", 1),
        (GET, OK + OK, b"", 2),
        (GET, OK, OK, 2),
        (GET, OK, b"\r\n", 2),
        (GET, b"HTTP/1.1 204 No Content\r\n\r\nhi", b"", 2),
        (GET, b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n" + OK, b"", 2),
        (wire.request("/", HOST, "HEAD"), OK, b"", 2),
        (wire.request("/", HOST, "POST", "Content-Length: 5") + b"GET /", OK, b"", 2),
    ],
    ids=["clean", "two answers", "a late one", "a late line", "204", "chunked", "HEAD", "a body like a request"],
)
async def test_an_origin_is_used_again_only_after_an_exact_exchange(embed, first, answer, later, connections):
    proxy = embed(inspected(80))
    client = await proxy.tunnel()
    await proxy.send(client, first)
    await proxy.send(proxy.origins[0], answer)
    await proxy.send(proxy.origins[0], later)
    assert client.take().count(b"HTTP/1.1") == 1
    await proxy.send(client, wire.request("/second", HOST))
    assert (len(proxy.origins), b"/second" in proxy.origins[-1].heard, client.heard) == (connections, True, b"")


async def largest_step(count):
    """Return by how much a count grows in one turn of the event loop, at the most."""
    counts = []
    for _ in range(20):
        counts.append(count())
        await asyncio.sleep(0)
    return max(after - before for before, after in pairwise(counts))


async def test_others_have_turns_while_one_client_is_challenged_again_and_again(embed):
    proxy = embed(inspected(80))
    client, asked = proxy.connect(), wire.request(f"http://{HOST}/", None, "GET", wire.basic("a", "b"))
    await proxy.send(client, asked)
    client.send(asked * 1000)
    assert 0 < await largest_step(lambda: len(proxy.records(reason="bad_token"))) < 150


async def test_and_while_an_origin_repeats_an_interim_response(embed):
    proxy, hint = embed(inspected(80)), b"HTTP/1.1 103 \r\n\r\n"
    await proxy.send(await proxy.tunnel(), GET.replace(b"1.1", b"1.0"))  # It gets none, so it never lags.
    ((permit,),) = (connection.requests for connection in proxy.gate.connections)
    proxy.origins[0].send(hint * 8000)
    assert 0 < await largest_step(lambda: permit.bytes_down // len(hint)) < 4000
