"""The ids that agents were given stay bounded, and what is in use stays longest."""

import asyncio
import time

import pytest

from egressgate.proxy.access.store import store
from egressgate.proxy.access.store.sqlite import SqliteDatabase
from egressgate.proxy.access.store.store import KEPT_FOR, GivenIds
from egressgate.proxy.access.store.writer import StoreWriter


@pytest.fixture
def ids(tmp_path, monkeypatch):
    monkeypatch.setattr(store, "MOST_FOR_AN_AGENT", 100)
    monkeypatch.setattr(store, "MOST", 150)
    return GivenIds(StoreWriter(SqliteDatabase(tmp_path / "store.sqlite", lambda: None)))


def kept(ids, agent):
    return [number for number in range(1000) if ids.use(agent, "a.test:443", str(number))]


def test_a_flood_pushes_out_only_the_oldest_ids_of_those_who_have_most(ids):
    ids.add("quiet", "a.test:443", map(str, range(10)))
    ids.add("busy", "a.test:443", map(str, range(1000)))
    assert 90 < len(busy := kept(ids, "busy")) <= 100
    assert busy == list(range(1000 - len(busy), 1000))
    ids.add("also-busy", "a.test:443", map(str, range(1000)))
    assert len(kept(ids, "quiet")) == 10
    assert 120 < len(kept(ids, "busy")) + len(kept(ids, "also-busy")) <= 140


def test_an_id_that_is_used_is_kept_and_one_that_is_not_expires(ids, monkeypatch):
    ids.add("agent", "a.test:443", ["1", "2"])
    later = time.time() + KEPT_FOR - 10
    monkeypatch.setattr(time, "time", lambda: later)
    assert ids.use("agent", "a.test:443", "2")
    asyncio.run(ids.sweep(later + 20))
    assert kept(ids, "agent") == [2]
