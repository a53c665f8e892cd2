"""How long a quiet client waits while another sends what is hardest to read: `python -m bench.neighbours [ROW]`."""

import multiprocessing
import re
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing
from http import HTTPStatus
from multiprocessing.connection import Connection
from multiprocessing.synchronize import Event
from pathlib import Path
from typing import NamedTuple

from bench.results import row
from tests.lab import heavy, wire
from tests.lab.heavy import EVENTS, RPC, Call, Content, MiB, answer_to, as_json, request_to
from tests.lab.http2 import HOST
from tests.lab.origins import Web
from tests.lab.ports import free_port
from tests.lab.process import Proxy, rule

_CHAT, _MESSAGES, _PUSH = "/v1/chat/completions", "/v1/messages", "/app.git/git-receive-pack"
_PAUSE = 0.002
_QUIET_PORT = free_port()


class Wait(NamedTuple):
    seconds: float
    cpu: float
    """What the proxy spent meanwhile. Other work on the machine does not add to this."""


def _loads() -> Iterator[tuple[str, list[Call]]]:
    listing = request_to("/mcp")
    yield (
        "An MCP server's gzip of a million empty events",
        [Call("/mcp", listing, Content(b"\n\n" * 10**6, EVENTS, "gzip"))],
    )
    tools = as_json({"result": {"tools": [{"name": "read_a"}] * 100_000}}).data.replace(b" ", b"")
    yield "A list of 100,000 tools", [Call("/mcp", listing, Content(tools))]
    yield "32 pushes of 19,900 refs", [Call(_PUSH, heavy.push(19_900))] * 32
    yield "4 GraphQL queries of 45,000 fields", [Call("/graphql", request_to("/graphql", parts=45_000))] * 4
    yield "4 model requests of 100,000 messages", [Call(_MESSAGES, request_to(_MESSAGES, parts=100_000))] * 4
    yield "4 model requests of 30 MiB", [Call(_CHAT, request_to(_CHAT, heavy.text(30 * MiB)))] * 4
    urls = [{"type": "image", "source": {"url": f"https://{HOST}:{_QUIET_PORT}/{each}"}} for each in range(1990)]
    yield "16 model requests of 1,990 URLs", [Call(_MESSAGES, as_json({"model": "small", "messages": urls}))] * 16
    yield "4 model answers of 50,000 events", [Call(_MESSAGES, request_to(_MESSAGES), answer_to("", parts=50_000))] * 4
    yield "4 scanned uploads of 200,000 gRPC messages", [Call("/scan", Content(b"\0\0\0\0\1x" * 200_000, RPC))] * 4
    yield (
        "4 gRPC responses of 200,000 messages",
        [Call("/scan", Content(bytes(5), RPC), Content(bytes(10**6), RPC))] * 4,
    )
    yield "8 brotli responses of 64 MiB", [Call("/scan", Content(), Content(bytes(64 * MiB), coding="br"))] * 8


def main() -> None:
    print(
        row("One client's load", "Requests of the other", "Median wait", "Longest wait", "Longest in CPU time"),
        "|---|--:|--:|--:|--:|",
        sep="\n",
    )
    with tempfile.TemporaryDirectory() as folder, ExitStack() as cleanup:

        def prepare(text: str) -> Proxy:
            proxy = Proxy(Path(folder), hosts_file=Path(folder, "hosts"))
            proxy.policy.write_text(text)
            cleanup.callback(proxy.stop)
            return proxy

        Path(folder, "hosts").write_text(f"127.0.0.1 {HOST}\n")
        crowd = heavy.Crowd(prepare, cleanup, "1.1", rule(HOST, _QUIET_PORT))
        for title, calls in _loads():
            if not re.search(sys.argv[1] if sys.argv[1:] else "", title):
                continue
            waits, cpu = zip(*_waits_during(crowd, calls), strict=True)
            figures = (f"{1000 * each:.1f} ms" for each in (statistics.median(waits), max(waits), max(cpu)))
            print(row(title, f"{len(waits):,}", *figures), flush=True)


def _waits_during(crowd: heavy.Crowd, calls: list[Call]) -> list[Wait]:
    """The neighbour and its origin are another process, so that it waits only for the proxy."""
    processes = multiprocessing.get_context("fork")
    (results, sender), is_over = processes.Pipe(), processes.Event()
    neighbour = processes.Process(target=_keep_asking, args=(crowd, is_over, sender), daemon=True)
    neighbour.start()
    results.recv()
    crowd.run(calls, has_neighbour=False)
    is_over.set()
    waits: list[Wait] = results.recv()
    neighbour.join()
    return waits


def _keep_asking(crowd: heavy.Crowd, is_over: Event, results: Connection) -> None:
    waits: list[Wait] = []
    request = wire.request(f"http://{HOST}:{_QUIET_PORT}/bytes?n=1", f"{HOST}:{_QUIET_PORT}")
    with closing(Web(port=_QUIET_PORT)), crowd.proxy.dial() as sock:
        results.send(None)
        while not (waits and is_over.wait(_PAUSE)):
            started, spent = time.perf_counter(), _cpu_time(crowd.proxy)
            assert wire.ask(sock, request).status == HTTPStatus.OK
            waits.append(Wait(time.perf_counter() - started, _cpu_time(crowd.proxy) - spent))
    results.send(waits)


def _cpu_time(proxy: Proxy) -> float:
    threads = Path(f"/proc/{proxy.process.pid}/task").glob("*/schedstat")
    return sum(int(each.read_text().split()[0]) for each in threads) / 1e9


if __name__ == "__main__":
    main()
