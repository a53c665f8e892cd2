"""What a filter can do, shown with the one in docs/development.md and a few others."""

import asyncio
import re

import pytest

from egressgate.proxy.http import exchange
from egressgate.proxy.http.filters.base import Filter
from egressgate.proxy.http.messages import Headers, Reply, Response
from egressgate.proxy.net.stream import TICK
from tests.lab.embedded import inspected, run
from tests.lab.process import ROOT

HEAD = b"POST / HTTP/1.1\r\nHost: a.test\r\nContent-Length: %d\r\n\r\n"


@pytest.fixture
def through(embed, monkeypatch):
    """Return a proxy whose requests get only these filters, and a client in a tunnel."""

    async def through(*filters, **more):
        monkeypatch.setattr(exchange, "filters_for", lambda permit, *_: [each(permit) for each in filters])
        proxy = embed(inspected(80, **{"requests": ["* /**"]} | more), max_body=2**20)
        return proxy, await proxy.tunnel()

    return through


@pytest.fixture
def json_only(through):
    (source,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/development.md").read_text(), re.DOTALL)
    exec(source, names := {})
    return run(through(names["JsonOnly"]))


async def test_a_held_request_goes_on_whole_once_it_has_passed(json_only):
    proxy, client = json_only
    await proxy.send(client, HEAD % 7 + b"[1, ")
    assert (proxy.origins, client.heard) == ([], b"")
    await proxy.send(client, b" 2]")
    assert proxy.sent == HEAD % 7 + b"[1,  2]"


@pytest.mark.parametrize(
    ("sent", "status"), [(HEAD % 2 + b"[1", b"400"), (HEAD % 2**30 + b"[", b"413")], ids=["refused", "large"]
)
async def test_the_origin_hears_nothing_of_a_held_request_that_is_refused_or_too_large(json_only, sent, status):
    proxy, client = json_only
    await proxy.send(client, sent)
    assert (proxy.origins, client.heard[:12]) == ([], b"HTTP/1.1 " + status)


async def test_a_client_that_expects_100_gets_it_from_us_when_a_filter_holds_the_head(json_only):
    proxy, client = json_only
    await proxy.send(client, (HEAD % 2).replace(b"Host", b"Expect: 100-continue\r\nHost"))
    assert (proxy.origins, client.heard) == ([], b"HTTP/1.1 100 Continue\r\n\r\n")


def wrapping(wrap):
    """Return a filter that wraps the bodies of both messages."""

    class Wrap(Filter):
        async def request(self, message):
            message.body = wrap(message, message.body)

        response = request

    return Wrap


async def test_a_filter_that_waits_slows_the_client_and_keeps_the_order(through):
    go_on, rest = asyncio.Event(), bytes(range(256)) * 2**13

    async def slow(message, body):
        async for piece in body:
            await go_on.wait()
            yield piece

    proxy, client = await through(wrapping(slow))
    head = HEAD % (3 + len(rest))
    for data in (head, b"one", rest):
        await proxy.send(client, data)
    assert (proxy.sent, len(client.unsent) > len(rest) // 2) == (head, True)
    go_on.set()
    await proxy.until(lambda: proxy.sent == head + b"one" + rest)


async def lagging(message, body):
    """Hold the last three bytes until the sender has paused for two ticks."""
    held, ticks = b"", 0
    message.tick_wanters += 1
    async for piece in body:
        held, ticks = held + piece, 0 if piece else ticks + 1
        cut = len(held) if ticks >= 2 else -3
        ready, held = held[:cut], held[cut:]
        yield ready
    yield held


async def test_a_tick_lets_go_of_what_a_filter_holds_and_stops_nothing_meanwhile(through):
    proxy, client = await through(wrapping(lagging))
    await proxy.send(client, HEAD % 9 + b"one")
    await proxy.send(proxy.origins[0], b"HTTP/1.1 200 OK\r\n\r\ntwo")
    await proxy.until(lambda: (proxy.sent[-3:], client.heard[-3:]) == (b"one", b"two"))


async def test_no_tick_comes_while_a_slow_reader_is_what_the_proxy_waits_for(through):
    seen = []

    async def noting(message, body):
        message.tick_wanters += 1
        async for piece in body:
            seen.append(len(piece))
            yield piece * 2**20

    proxy, client = await through(wrapping(noting))
    await proxy.send(client, HEAD % 0)
    client.is_reading = False
    await proxy.send(proxy.origins[0], b"HTTP/1.1 200 OK\r\n\r\ntwo")
    await asyncio.sleep(4 * TICK)
    assert seen == [3]
    client.is_reading = True
    await proxy.until(lambda: seen[-1] == 0)


async def test_a_filter_can_answer_and_the_connection_goes_on(through):
    class Teapot(Filter):
        async def request(self, request):
            raise Reply(Response(418, Headers(), 3), b"tea")

    proxy, client = await through(Teapot)
    await proxy.send(client, HEAD % 0 + HEAD % 0)
    assert (proxy.origins, client.heard) == ([], b"HTTP/1.1 418 \r\nContent-Length: 3\r\n\r\ntea" * 2)


async def test_a_response_passes_the_filters_in_the_opposite_order(through):
    def marking(mark):
        return wrapping(lambda message, body: (piece + mark async for piece in body))

    proxy, client = await through(marking(b"a"), marking(b"b"))
    await proxy.send(client, b"POST / HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n1\r\nx\r\n")
    await proxy.send(proxy.origins[0], b"HTTP/1.1 200 OK\r\n\r\ny")
    assert (proxy.sent[-5:], client.heard[-3:]) == (b"xab\r\n", b"yba")


async def test_a_request_that_comes_with_the_end_of_one_that_was_answered_early_is_read(through):
    proxy, client = await through()
    await proxy.send(client, HEAD % 2 + b"a")
    await proxy.send(proxy.origins[0], b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n")
    await proxy.send(client, b"b" + HEAD % 1 + b"c")
    assert proxy.origins[0].heard == HEAD % 2 + b"ab" + HEAD % 1 + b"c"
