"""When the journal writes what it is given."""

import asyncio
from contextlib import closing

import pytest

from egressgate.proxy.audit.journal import Journal
from egressgate.proxy.audit.log import AuditLog
from egressgate.proxy.telemetry.metrics import Metrics


@pytest.fixture
def journal(log):
    with closing(AuditLog(log, instance="test", max_size=2**20, keep=1)) as writer:
        yield Journal(writer, Metrics())


def written(journal):
    return journal.path.read_text().count("\n")


async def close_several(journal, count):
    for _ in range(count):
        journal.write_soon("close", {})
    await asyncio.sleep(0)
    return written(journal)


def test_a_quiet_journal_writes_in_the_next_turn(journal):
    async def run():
        return [await close_several(journal, 1) for _ in range(3)]

    assert asyncio.run(run()) == [1, 2, 3]


def test_in_a_busy_journal_a_close_waits_for_the_next_decision(journal, monkeypatch):
    async def run():
        assert [await close_several(journal, 10), await close_several(journal, 10)] == [10, 10]
        batch = journal.write_next("decision", {})
        await asyncio.sleep(0)
        assert (batch.written, written(journal)) == (True, 21)

    monkeypatch.setattr("egressgate.proxy.audit.journal._LINGER", 3600)
    asyncio.run(run())


def test_it_is_written_even_if_no_decision_comes(journal):
    async def run():
        await close_several(journal, 10)
        await close_several(journal, 1)
        await asyncio.sleep(0.01)

    asyncio.run(run())
    assert written(journal) == 11
