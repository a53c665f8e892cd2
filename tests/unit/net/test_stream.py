"""What `Stream` does that the event loop's transports do not, on real TCP connections."""

import asyncio
import socket
from types import SimpleNamespace

import pytest

from egressgate.proxy.net import stream
from egressgate.proxy.net.stream import TICK, Ending, Stream
from tests.lab.embedded import HOST, client_context
from tests.lab.origins import server_context

BIG = bytes(range(256)) * 2**15


@pytest.fixture(scope="module")
def context():
    return server_context(HOST)


@pytest.fixture
def pair(cleanup, context):
    async def pair(tls=False):
        with socket.create_server(("127.0.0.1", 0)) as listener:
            sockets = socket.create_connection(listener.getsockname()), listener.accept()[0]
        for sock in sockets:
            sock.setblocking(False)
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 2**16)
        ours, peer = (Stream(sock, SimpleNamespace()) for sock in sockets)
        cleanup.callback(ours.close)
        cleanup.callback(peer.close)
        if tls:
            await asyncio.gather(ours.start_tls(client_context(), HOST), peer.start_tls(context))
        return ours, peer

    return pair


either_way = pytest.mark.parametrize("tls", [False, True], ids=["plain", "TLS"])


async def read(end, size=None):
    """Read so many bytes, or to the end."""
    data = bytearray(end.take())
    while not end.ending and (size is None or len(data) < size):
        await end.more().wait()
        data += end.take()
    return data


@either_way
async def test_an_early_answer_is_read_after_a_write_has_failed(pair, tls):
    ours, peer = await pair(tls)
    ours.flush(BIG)
    peer.flush(b"too large")
    peer.close(reset=True)
    await ours.drain()
    assert (ours.is_deaf, await read(ours), ours.ending) == (True, b"too large", Ending.RESET)


@pytest.mark.parametrize(
    ("tls", "how", "ending"),
    [
        (True, "goodbye", Ending.CLEAN),
        (True, "close", Ending.TRUNCATED),
        (True, "reset", Ending.RESET),
        (True, "garbage", Ending.RESET),
        (False, "close", Ending.CLEAN),
        (False, "reset", Ending.RESET),
    ],
)
async def test_it_tells_how_the_peer_ended(pair, tls, how, ending):
    ours, peer = await pair(tls)
    heard = []
    ours.on_end = lambda: heard.append(ours.ending)
    ours.flush(b"first")
    assert await read(peer, 5) == b"first"
    peer.flush(b"last")
    if how == "goodbye":
        peer.say_goodbye()
    elif how == "garbage":
        peer.socket.send(b"\x17\x03\x03\x00\x20" + bytes(32))
    peer.close(reset=how == "reset")
    assert (await read(ours), heard[0], bool(ours.tls_error)) == (b"last", ending, how == "garbage")


@either_way
async def test_a_peer_that_sends_no_more_can_still_be_answered(pair, tls):
    ours, peer = await pair(tls)
    peer.flush(b"question")
    peer.socket.shutdown(socket.SHUT_WR)
    assert await read(ours) == b"question"
    ours.flush(BIG)
    assert (await read(peer, len(BIG)) == BIG, ours.is_deaf) == (True, False)


@either_way
async def test_it_reads_only_a_little_ahead_and_so_slows_its_peer(pair, tls):
    ours, peer = await pair(tls)
    ours.more()
    peer.flush(BIG)
    drained = asyncio.ensure_future(peer.drain())
    await asyncio.sleep(TICK)
    assert (len(ours.unread) <= 2**16, drained.done()) == (True, False)
    assert await read(ours, len(BIG)) == BIG
    await drained


async def test_a_client_hello_that_was_read_already_is_taken(pair, context):
    ours, peer = await pair()
    handshake = asyncio.ensure_future(peer.start_tls(client_context(), HOST))
    ours.unread = bytes(await read(ours, 1))
    await asyncio.gather(ours.start_tls(context), handshake)
    peer.flush(b"hello")
    assert await read(ours, 5) == b"hello"


async def test_the_writes_of_one_turn_go_in_one_record(pair):
    ours, peer = await pair(tls=True)
    peer.tls = None  # It reads the records as they are.
    for piece in (b"a", b"b", b"c"):
        ours.write(piece)
    record = await read(peer, 5)
    assert len(record) == 5 + int.from_bytes(record[3:5]) == 5 + 3 + 17


async def test_closing_wakes_the_reader_and_the_writer(pair):
    ours, _ = await pair()
    ours.flush(BIG)
    waits = asyncio.gather(read(ours), ours.drain())
    await asyncio.sleep(0)
    ours.close()
    assert (await waits, ours.ending) == ([b"", None], Ending.RESET)


async def test_only_time_that_is_spent_waiting_brings_a_tick(pair, monkeypatch):
    ours, _ = await pair()

    async def wait(start, end):
        monkeypatch.setattr(stream, "monotonic", iter((start * TICK, end * TICK)).__next__)
        asyncio.get_running_loop().call_soon(ours.arrival.wake)
        return await ours.arrival.wait_for_tick()

    assert [await wait(0, 0.5), await wait(100, 100.25), await wait(200, 200.25)] == [False, False, True]
    assert [await wait(300, 400), await wait(400, 400.5)] == [True, False], "a long wait is only one tick"


async def test_a_peer_that_trickles_cannot_put_off_a_tick(pair):
    ours, peer = await pair()
    for _ in range(8):
        asyncio.get_running_loop().call_later(TICK / 4, peer.flush, b".")
        if await ours.more().wait_for_tick():
            return
    pytest.fail("There was no tick.")
