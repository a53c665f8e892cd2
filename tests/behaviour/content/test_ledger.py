"""Whatever clients and origins send, memory stays within the ledger's limits, and a quiet neighbour is served.

Time is told in the neighbour's requests. `python -m bench.neighbours` measures how long they wait.
"""

import random
import ssl
import threading
from base64 import b64encode
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial

import pytest

from tests.behaviour.test_fair_shares import until_still
from tests.lab import heavy
from tests.lab.endpoints import ALPN, Server, connect, endpoint, fetch, inspected, open_streams, request_head, say_hello
from tests.lab.heavy import CODINGS, RULES, Call, Content, MiB, answer_to, as_json, request_to, text
from tests.lab.http2 import Peer
from tests.lab.registries import INDEX, Answer, Npm
from tests.lab.waiting import eventually

pytestmark = pytest.mark.slow

MULTIPLE, FOR_A_CLIENT, FOR_A_CONNECTION = 2, MiB, MiB
"""As docs/content.md states them."""


@pytest.fixture
def crowd(prepare, cleanup):
    return partial(heavy.Crowd, prepare, cleanup)


def stall(crowd, at_least=0):
    """Let the proxy take all that it will, while the neighbour is served."""

    def progress():
        for _ in range(5):
            crowd.ask_quietly()
        return crowd.held

    eventually(lambda: progress() > at_least)
    until_still(progress)


@pytest.mark.parametrize("version", ["1.1", "2"])
@pytest.mark.parametrize("direction", ["up", "down"])
def test_every_rule_and_encoding_stays_within_the_ledger_and_serves_a_neighbour(crowd, version, direction):
    crowd, calls = crowd(version, max_body="8MiB", max_held="32MiB"), []
    # A compressed request is held decoded, and a compressed file as it is.
    bulk = text(7 * MiB) if direction == "up" else b64encode(random.Random(1).randbytes(23 * MiB // 4)).decode()
    for shape in ({"bulk": bulk}, {"parts": 2000}):
        for path in RULES:
            content = (request_to if direction == "up" else answer_to)(path, **shape)
            for each in (content._replace(coding=coding) for coding in CODINGS):
                if direction == "up":
                    calls.append(Call(path, each))
                elif path != "/graphql" or each.coding == "identity":  # That rule asks for no other.
                    calls.append(Call(path, request_to(path), each))
    served = crowd.run(calls, clients=6, meanwhile=partial(stall, crowd, at_least=24 * MiB))
    assert served > 5
    assert crowd.growth < MULTIPLE * 32 * MiB + FOR_A_CLIENT * 6 + FOR_A_CONNECTION * len(calls)
    eventually(lambda: crowd.held == 0)


@pytest.mark.parametrize("version", ["1.1", "2"])
def test_an_ordinary_client_is_not_refused_under_the_default_limits(crowd, version):
    """Together its requests are more than its share, so some of them have to wait."""
    crowd, large = crowd(version), request_to("/v1/messages", text(20 * MiB))._replace(coding="zstd")
    crowd.run([Call("/v1/messages", large)] * 9, meanwhile=partial(stall, crowd, at_least=100 * MiB))
    assert crowd.proxy.records(verdict="deny") == []


def test_twelve_brotli_responses_pass_at_once(crowd):
    crowd = crowd("1.1")
    crowd.run([Call("/mcp", request_to("/mcp"), answer_to("/mcp", parts=2)._replace(coding="br"))] * 12)
    assert crowd.proxy.records(verdict="deny") == []


def test_a_brotli_window_is_counted_before_it_is_filled(crowd):
    crowd = crowd("1.1", max_held="32MiB")
    bomb = as_json({"text": "x" * 17 * MiB})._replace(coding="br")
    crowd.run([Call("/v1/chat/completions", request_to("/v1/chat/completions"), bomb)] * 12, 12, partial(stall, crowd))
    assert crowd.growth < MULTIPLE * 32 * MiB + FOR_A_CONNECTION * 12


def test_a_file_that_is_not_read_is_counted_until_the_client_has_it(crowd):
    crowd = crowd("1.1", max_body="8MiB", max_held="32MiB")
    file = Content(random.Random(1).randbytes(7 * MiB), "application/octet-stream", "gzip")

    def meanwhile():
        stall(crowd, at_least=28 * MiB)
        assert 28 * MiB < crowd.held < 32 * MiB + 8 * MiB + 1.1 * MiB * 30

    crowd.run([Call("/scan", Content(), file)] * 30, 30, meanwhile)
    assert crowd.growth < MULTIPLE * 32 * MiB + (FOR_A_CLIENT + FOR_A_CONNECTION) * 30


def test_the_ids_of_open_calls_are_counted(start, cleanup):
    begun, may_end = [], threading.Event()
    cleanup.callback(may_end.set)

    def keep_open(origin):
        begun.append(origin.until().ended)
        origin.head([(":status", "200"), ("content-type", heavy.EVENTS)])
        may_end.wait()
        origin.end()

    def call(id):
        body = as_json({"jsonrpc": "2.0", "id": id, "method": "ping"}).data
        with closing(connect(origin, "1.1", proxy)) as client:
            return fetch(client, "/mcp", "POST", ("content-type", heavy.JSON), body=body).ended

    origin = cleanup.enter_context(closing(Server("1.1", keep_open)))
    proxy = start([inspected(origin, mcp={})], max_held="16MiB")
    before = proxy.peak_memory()
    with ThreadPoolExecutor(20) as pool:
        replies = pool.map(call, [text(3 * MiB)] * 20)
        eventually(lambda: begun)
        until_still(lambda: proxy.metric("egress_held_bytes"))
        calls, held = len(begun), proxy.metric("egress_held_bytes")
        may_end.set()
    assert (3 * MiB * calls <= held < 16 * MiB, list(replies)) == (True, [True] * 20)
    assert proxy.peak_memory() - before < MULTIPLE * 16 * MiB + FOR_A_CONNECTION * 20


def test_a_refusal_that_repeats_an_id_is_counted_until_the_client_has_it(crowd):
    crowd, id = crowd("1.1"), text(12 * MiB)
    crowd.calls.append(Call("/mcp", as_json({"jsonrpc": "2.0", "id": id, "method": "other"})))
    crowd.send(len(crowd.calls) - 1, client := crowd.connect("127.0.0.2"))
    client.until(lambda: client.got.fields)
    assert crowd.held > len(id)
    assert id.encode() in client.until().body
    eventually(lambda: crowd.held == 0)


@pytest.mark.parametrize("ending", ["unreadable", "refused", "secret", "upload left", "download left"])
def test_a_body_is_freed_when_its_request_fails(crowd, ending):
    """The garbage collector counts objects and not bytes, so a large body must not be left to it."""
    crowd, bulk = crowd("1.1"), text(7 * MiB)
    file = Content(random.Random(1).randbytes(7 * MiB), coding="zstd")
    call = {
        "unreadable": Call("/mcp", Content(as_json(bulk).data + b"}")),
        "refused": Call("/mcp", as_json({"jsonrpc": "2.0", "id": 1, "method": "other", "params": {"text": bulk}})),
        "secret": Call("/redact", as_json([bulk, {"type": "base64", "data": heavy.SECRET}])),
        "upload left": Call("/redact", as_json(bulk)),
        "download left": Call("/scan", Content(), file),
    }[ending]
    crowd.calls.append(call)
    crowd.go.clear()

    def fail(count):
        client = crowd.connect("127.0.0.2")
        crowd.send(len(crowd.calls) - 1, client)
        if ending == "upload left":
            eventually(lambda: crowd.origin.connections == len(RULES) + count)
        else:
            client.until(lambda: client.got.fields)
            assert ("proxy-status" in client.got.headers) == (ending != "download left")
        client.reset()
        eventually(lambda: crowd.held == 0)

    for count in range(1, 11):
        fail(count)
    assert crowd.growth < 7 * len(bulk)


def test_a_million_empty_events_stall_no_neighbour(site):
    proxy, events = site.start(mcp={}), Content(b"\n\n" * 10**6, heavy.EVENTS, "gzip")
    fields, data = events.on_the_wire()
    site.reply, reader = (fields, [data]), site.client()
    reader.begin()
    reader.head(request_head("/mcp"), end=True)
    with ThreadPoolExecutor() as pool:
        reply, served = pool.submit(reader.until), 0
        eventually(lambda: reader.got.fields)
        while not reply.done():
            served += proxy.get("other.test", 80).status == 403
    assert (reply.result().body == events.data, served > 3) == (True, True)


def test_pushes_of_many_refs_stall_no_neighbour(crowd):
    crowd, path = crowd("1.1"), "/app.git/git-receive-pack"
    served = crowd.run([Call(path, heavy.push(19_900))] * 32)
    assert served > 100  # If each were read and judged in one go, it would be about one for every push.


def test_sockets_to_an_origin_count_against_the_client(start, cleanup):
    answer = threading.Event()
    cleanup.callback(answer.set)

    def slowly(origin):
        if origin.got.headers[":path"] == "/slow":
            answer.wait()
        say_hello(origin)

    origin = cleanup.enter_context(closing(Server("1.1", slowly)))
    proxy = start([inspected(origin)], max_client_connections=64)
    with closing(connect(origin, "2", proxy)) as first:
        assert fetch(first).status == 200
        before, peers = proxy.sockets(), [open_streams(proxy, origin) for _ in range(8)]
        streams = [(peer, peer.start("/slow")) for peer in peers for _ in range(32)]
        eventually(lambda: proxy.sockets() - before >= 2 * 8 + 64 // 4)
        until_still(proxy.sockets)
        assert proxy.sockets() - before == 2 * 8 + 64 // 4
        assert fetch(first).status == 200
    answer.set()
    assert {peer.result(id).status for peer, id in streams} == {200}
    for peer in peers:
        peer.sock.close()


# The `packages` rule, which holds pages of an index.


def large_page(npm, name, size):
    """Give a package a page of about this size, whose last version is too new. Return the first one's file."""
    file, count = npm.add(name, "1.0.0"), size // 2**13
    manifest = {"name": name, "scripts": {"test": text(2**13)}}
    versions = {f"1.0.{number}": manifest | {"version": f"1.0.{number}"} for number in range(count)}
    dates = dict.fromkeys(versions, "2020-01-01T00:00:00Z") | {f"1.0.{count - 1}": "2999-01-01T00:00:00Z"}
    npm.overrides[f"/{name}"] = Answer(as_json({"name": name, "versions": versions, "time": dates}).data)
    return file


def ask_registry(crowd, npm, path, address):
    """Return the reply, which is not read until the crowd may go."""
    trust = ssl.create_default_context(cafile=crowd.proxy.ca)
    trust.set_alpn_protocols(ALPN[crowd.version])
    sock = trust.wrap_socket(crowd.proxy.tunnel(INDEX, npm.port, source=address), server_hostname=INDEX)
    sock.settimeout(heavy.LONG_PATIENCE)
    with closing(endpoint(sock, crowd.version)) as client:
        client.begin()
        client.head([(":method", "GET"), (":path", path), (":authority", INDEX)], end=True)
        crowd.go.wait()
        reply = client.until()
    return reply.status, len(reply.body)


@pytest.mark.parametrize("version", [pytest.param("1.1", marks=pytest.mark.long), "2"])
def test_a_registrys_pages_and_look_ups_stay_within_the_ledger_in_every_encoding(crowd, registry, version):
    npm, paths = registry(Npm), []
    for number, coding in enumerate([*CODINGS] * 2):
        file = large_page(npm, f"package-{number}", 7 * MiB)
        page = npm.overrides[f"/{file.name}"]
        page.gzipped, page.headers = CODINGS[coding](page.body), {"Content-Encoding": coding}
        paths += [f"/{file.name}", file.path][:: 1 if number % 2 else -1]
    crowd = crowd(version, npm.rule(min_age="3d"), max_held="32MiB")
    crowd.go.clear()
    with ThreadPoolExecutor(len(paths)) as pool:
        replies = [
            pool.submit(ask_registry, crowd, npm, path, f"127.0.0.{2 + at % 5}") for at, path in enumerate(paths)
        ]
        stall(crowd, at_least=14 * MiB)
        crowd.go.set()
    assert {reply.result()[0] for reply in replies} == {200}
    assert crowd.growth < MULTIPLE * (32 + 15) * MiB + FOR_A_CLIENT * 5 + FOR_A_CONNECTION * len(paths)
    eventually(lambda: crowd.held == 0)


def test_a_page_of_fifty_megabytes_is_read_once_for_all_who_wait_and_stalls_no_neighbour(crowd, registry):
    npm, go = registry(Npm), threading.Event()
    file, read = large_page(npm, "large", 50 * MiB), npm.read
    npm.read = lambda *arguments: go.wait() and read(*arguments)
    # The page fills a client's share, so that client's second request has to wait for its first to end.
    crowd, served = crowd("1.1", npm.rule(min_age="3d"), max_held="384MiB"), 0
    with ThreadPoolExecutor(7) as pool:
        pages = [pool.submit(ask_registry, crowd, npm, "/large", f"127.0.0.{2 + at % 2}") for at in range(3)]
        eventually(lambda: len(crowd.proxy.records(operation="package:large")) == 3)
        files = [pool.submit(ask_registry, crowd, npm, file.path, f"127.0.0.{2 + at}") for at in range(4)]
        go.set()
        while not all(reply.done() for reply in (*pages, *files)):
            crowd.ask_quietly()
            served += 1
    ((status, size),) = {reply.result() for reply in pages}
    assert (status, 49 * MiB < size < len(npm.overrides["/large"].body)) == (200, True)
    assert {reply.result() for reply in files} == {(200, len(file.data))}
    assert ([seen.path for seen in npm.requests].count("/large"), served > 20) == (1, True)
    assert crowd.growth < 3 * 50 * MiB
    eventually(lambda: crowd.held == 0)


def test_downloads_that_wait_for_a_look_up_leave_it_room(start, registry):
    """What is set aside for their responses would be more than the client's whole share."""
    npm = registry(Npm)
    files = [npm.add(f"package-{number}", "1.0.0") for number in range(60)]
    proxy = start([npm.rule(min_age="3d")], max_held="4MiB")
    peer = Peer(proxy.tls(INDEX, npm.port, inspected=True, alpn=["h2"]))
    with closing(peer.sock):
        streams = [peer.start(file.path, headers={":authority": INDEX}) for file in files]
        assert {peer.result(id).status for id in streams} == {200}
