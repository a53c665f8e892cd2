"""A registry's pages stay within the ledger's limits, and a quiet neighbour is served while they are read."""

import ssl
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial

import pytest

from tests.behaviour.content.test_ledger import FOR_A_CLIENT, FOR_A_CONNECTION, MULTIPLE, stall
from tests.lab import heavy
from tests.lab.endpoints import ALPN, endpoint
from tests.lab.heavy import CODINGS, MiB, as_json, text
from tests.lab.http2 import Peer
from tests.lab.registries import INDEX, Answer, Npm
from tests.lab.waiting import eventually


@pytest.fixture
def crowd(prepare, cleanup):
    return partial(heavy.Crowd, prepare, cleanup)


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
    crowd, served = crowd("1.1", npm.rule(min_age="3d")), 0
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
