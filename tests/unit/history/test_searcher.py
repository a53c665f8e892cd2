"""The proxy's side of a query, with a real indexer that is held still."""

import asyncio
import json
import signal

import pytest

from egressgate.proxy.audit.filter import RecordFilter
from egressgate.proxy.audit.index import searcher as searching
from egressgate.proxy.audit.index.queries import Search, Unanswered
from egressgate.proxy.audit.index.searcher import Searcher
from egressgate.proxy.common.workers import Busy
from tests.lab import fleet


@pytest.fixture
def with_stopped_indexer(tmp_path, monkeypatch):
    """Runs a scenario, which gets a way to ask for the newest records, and the indexer's process."""
    monkeypatch.setattr(searching, "_SCAN_ALLOWANCE", 0)
    fleet.write(log := tmp_path / "audit.jsonl", fleet.records(10, 0, 10))

    async def run(scenario):
        async def newest(count):
            answer = await searcher.ask(Search(RecordFilter(), count))
            return [record["seq"] for record in json.loads(f"[{answer.body}]")]

        searcher = Searcher(log, tmp_path / "history")
        try:
            assert await newest(1) == [10]
            (process := searcher._child._process).send_signal(signal.SIGSTOP)
            await scenario(newest, process)
        finally:
            searcher.stop()
            searcher._child._process.wait()

    return lambda scenario: asyncio.run(run(scenario))


def test_an_indexer_that_hangs_is_replaced(with_stopped_indexer, monkeypatch):
    async def scenario(newest, process):
        with monkeypatch.context() as impatient:
            impatient.setattr(searching, "_HUNG_AFTER", 0.05)
            with pytest.raises(Unanswered, match="starting again"):
                await newest(1)
        assert (await newest(2), process.poll()) == ([9, 10], -signal.SIGKILL)

    with_stopped_indexer(scenario)


def test_the_queue_is_bounded_and_nobody_gets_anothers_answer(with_stopped_indexer, monkeypatch):
    monkeypatch.setattr(searching, "_MOST_WAITING", 2)

    async def scenario(newest, process):
        abandoned, *waiting, refused = (asyncio.create_task(newest(count)) for count in (1, 2, 3, 4))
        with pytest.raises(Busy):
            await refused
        abandoned.cancel()
        process.send_signal(signal.SIGCONT)
        assert await asyncio.gather(*waiting) == [[9, 10], [8, 9, 10]]

    with_stopped_indexer(scenario)
