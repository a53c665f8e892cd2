"""The index follows the log, and is built again whenever it cannot be trusted."""

import json
import random
import shutil
import sqlite3
import time
from contextlib import closing

import pytest

from egressgate.proxy.admin.records import RANKINGS
from egressgate.proxy.audit.files import rotated_files
from egressgate.proxy.audit.filter import parse_filter
from egressgate.proxy.audit.index import upkeep
from egressgate.proxy.audit.index import upkeep as indexing
from egressgate.proxy.audit.index.queries import USE, Search, Summarise, Unanswered
from egressgate.proxy.audit.index.search import scan
from egressgate.proxy.audit.index.upkeep import Index
from egressgate.proxy.audit.log import AuditLog
from tests.lab import fleet
from tests.lab.waiting import eventually

TABLE_LEAF = 13
TIMELESS = dict.fromkeys(("since", "until", "timeline"))
TUNNEL = {"verdict": "allow", "reason": "allowed", "agent": "a", "host": "a.test", "port": 443, "id": "1"}


@pytest.fixture
def log(tmp_path):
    fleet.write(log := tmp_path / "audit.jsonl", fleet.records(900, time.time() - 9000, time.time()), per_file=300)
    return log


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "history"


@pytest.fixture
def index(tmp_path, folder, monkeypatch):
    monkeypatch.setattr(indexing, "_CATCH_UP", 600)
    with closing(Index(tmp_path / "audit.jsonl", folder)) as index:
        yield index


@pytest.fixture
def audit(tmp_path):
    with closing(AuditLog(tmp_path / "audit.jsonl", instance="test", max_size=2**20, keep=2)) as audit:
        yield audit


def full_summary(wanted):
    return Summarise(wanted, 1000, RANKINGS, USE, with_new_destinations=True)


def summary(index, **filters):
    return json.loads(index.answer(full_summary(parse_filter(filters))).body)


def seqs(index, after=0, **filters):
    """With `after`, only the index can answer."""
    answer = index.answer(Search(parse_filter(filters), 1000, after=after))
    return [record["seq"] for record in json.loads(f"[{answer.body}]")]


def overwrite_pages(path):
    data = path.read_bytes()
    path.write_bytes(data[:4096] + random.Random(0).randbytes(len(data) - 4096))


def other_version(path):
    with closing(sqlite3.connect(path)) as connection:
        connection.execute("PRAGMA user_version = 999")


DAMAGE = {
    "deleted": lambda path: path.unlink(),
    "folder deleted": lambda path: shutil.rmtree(path.parent),
    "emptied": lambda path: path.write_bytes(b""),
    "cut short": lambda path: path.write_bytes(path.read_bytes()[:9000]),
    "no database": lambda path: path.write_text("nonsense\n" * 1000),
    "pages overwritten": overwrite_pages,
    "another version": other_version,
}


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_a_damaged_index_is_built_again_within_the_query(log, index, folder, damage):
    totals = summary(index)["totals"]
    index.close()
    damage(folder / "index.sqlite")
    assert (summary(index)["totals"], seqs(index)) == (totals, list(range(1, 901)))


def answers(index):
    return (
        seqs(index),
        seqs(index, after=None, verdict="deny"),
        summary(index, since="1d", until="2100-01-01") | TIMELESS,
    )


def overwrite(path, offset, data):
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(data)


@pytest.mark.parametrize("is_open", [False, True], ids=["at rest", "in use"])
def test_no_damage_to_any_page_changes_an_answer(log, index, folder, monkeypatch, is_open):
    monkeypatch.setattr(indexing, "_RETRY_AFTER", 0)
    expected, chance = answers(index), random.Random(1)
    index.close()
    path = folder / "index.sqlite"
    for page in range(0, path.stat().st_size, 3 * 4096):
        index.close()
        if is_open:
            index.work()
        overwrite(path, *chance.choice([(page + 512 * chance.randrange(8), bytes(512)), (page + 4095, b"\x7f")]))
        assert answers(index) == expected, page


def test_no_zeroed_sector_of_a_leaf_shortens_an_export(log, index, folder, monkeypatch):
    monkeypatch.setattr(indexing, "_RETRY_AFTER", 0)
    everything, path = seqs(index), folder / "index.sqlite"
    for sector in range(-32, 0):  # The last pages are mostly leaves of `records`, and SQLite notices only some damage.
        index.close()
        data = path.read_bytes()
        leaves = [at for at in range(4096, len(data), 4096) if data[at] == TABLE_LEAF]
        overwrite(path, leaves[sector // 8] + sector % 8 * 512, bytes(512))
        assert seqs(index) == everything, sector


def test_damage_to_the_write_ahead_log_changes_no_answer(log, index, folder):
    expected, wal = answers(index), folder / "index.sqlite-wal"
    index._open[0].connection.execute("PRAGMA shrink_memory")  # As if the index were larger than the cache.
    overwrite(wal, 0, wal.read_bytes().replace(b"team0", b"teamX"))
    assert answers(index) == expected


def test_damage_that_leaves_no_trace_in_the_files_times_is_found_too(log, index, folder, monkeypatch):
    monkeypatch.setattr(upkeep, "stamp", lambda path: None)
    monkeypatch.setattr(upkeep, "_TRUSTED_FOR", 0)
    expected = answers(index)
    index.close()
    index.work()
    path = folder / "index.sqlite"
    path.write_bytes(path.read_bytes().replace(b"team0", b"teamX"))
    index._open[0].connection.execute("PRAGMA shrink_memory")
    eventually(lambda: index._open[0].is_check_due)
    assert answers(index) == expected


def test_a_sound_index_outlasts_checkpoints_and_a_kill(log, index, folder, monkeypatch, caplog):
    monkeypatch.setattr(upkeep, "_LEAST_CHECKPOINT", 100_000)
    monkeypatch.setattr("egressgate.proxy.audit.index.upkeep.BATCH", 100)
    while index.work():
        pass
    assert (folder / "index.sqlite").stat().st_size > (folder / "index.sqlite-wal").stat().st_size
    shutil.copytree(folder, left := folder.with_name("as a kill leaves it"))
    with closing(Index(log, left)) as again:
        assert (again.work(), seqs(again), caplog.records) == (False, list(range(1, 901)), [])


def test_a_damaged_index_never_shows_another_agents_record(log, index, folder, monkeypatch):
    monkeypatch.setattr(upkeep.IndexFiles, "_digest", lambda self: b"as if the checksum had been forged too")
    own = seqs(index, team="team0")
    index.close()
    with closing(sqlite3.connect(folder / "index.sqlite")) as connection, connection:
        connection.execute("UPDATE flows SET team = 'team0'")
    assert (seqs(index, team="team0"), 0 < len(own) < 900) == (own, True)


def test_retention_takes_records_out_of_the_file_too(log, index, folder):
    agents = {row["agent"] for row in summary(index)["agents"]}
    index.close()
    size = (folder / "index.sqlite").stat().st_size
    for path in rotated_files(log):
        path.unlink()
    assert seqs(index) == list(range(601, 901))
    index.close()
    gone = [agent for agent in agents if agent not in log.read_text()]
    with closing(sqlite3.connect(folder / "index.sqlite")) as connection:
        kept = "\n".join(connection.iterdump())
    assert (len(gone) > 0, [agent for agent in gone if agent in kept]) == (True, [])
    assert (folder / "index.sqlite").stat().st_size < size


def test_older_files_that_are_put_back_are_taken_in(log, index, tmp_path):
    oldest = rotated_files(log)[0]
    oldest.rename(tmp_path / "aside")
    assert seqs(index)[0] == 301
    (tmp_path / "aside").rename(oldest)
    assert seqs(index) == list(range(1, 901))


@pytest.mark.parametrize("length", [100, 900, 1000])
def test_another_log_in_its_place_is_indexed_afresh(log, index, length):
    seqs(index)
    for path in rotated_files(log):
        path.unlink()
    records = fleet.write(log, fleet.records(length, time.time() - 50, time.time(), seed=1))
    assert seqs(index, verdict="deny") == [record["seq"] for record in records if record.get("verdict") == "deny"]
    assert seqs(index) == list(range(1, length + 1))


def test_the_index_gives_its_room_to_the_log(log, index, folder, monkeypatch):
    everything = seqs(index)
    monkeypatch.setattr(indexing, "RESERVE", shutil.disk_usage(folder).total)
    assert (seqs(index, after=None), folder.exists()) == (everything, False)
    with pytest.raises(Unanswered, match="its disk has less than"):
        summary(index)


def test_an_index_that_is_behind_says_so_and_searches_miss_nothing(log, index, monkeypatch):
    monkeypatch.setattr(indexing, "_CATCH_UP", -1)
    monkeypatch.setattr("egressgate.proxy.audit.index.upkeep.BATCH", 10)
    assert not index.answer(Summarise(parse_filter({}), 10)).complete
    assert seqs(index, after=None) == list(range(1, 901))
    with pytest.raises(Unanswered, match="still being built"):
        seqs(index)


def test_a_scan_that_runs_out_of_time_says_where_to_go_on(log, monkeypatch):
    monkeypatch.setattr("egressgate.proxy.audit.index.search.TIME_LIMIT", -1)
    answer = scan(log, Search(parse_filter({"agent": "nobody"}), 10))
    assert (answer.body, answer.complete, answer.next) == ("", False, 900)


def test_a_query_that_takes_too_long_is_stopped_and_the_index_kept(log, index, monkeypatch, caplog):
    with monkeypatch.context() as hurried:
        hurried.setattr(indexing, "TIME_LIMIT", -1)
        hurried.setattr(indexing, "_STEPS_BETWEEN_CHECKS", 100)
        with pytest.raises(Unanswered, match="shorter period"):
            summary(index)
    assert (summary(index)["totals"]["passed"] > 0, caplog.records) == (True, [])


def test_a_tunnel_stops_counting_when_its_request_comes_after_a_restart(audit, index):
    audit.append("decision", TUNNEL)
    assert summary(index)["totals"]["passed"] == 1
    index.close()
    audit.extend([("decision", TUNNEL | {"method": "GET", "credential": "one, two"})] * 2)
    found = summary(index)
    assert (found["totals"]["passed"], len(found["new_destinations"])) == (2, 1)
    assert {row["credential"]: row["passed"] for row in found["credentials"]} == {"one": 2, "two": 2}


def test_a_record_with_a_wrong_type_is_found_but_not_counted(audit, index):
    audit.append("decision", TUNNEL | {"port": "https", "client": ["x"]})
    audit.append("close", TUNNEL | {"bytes_up": 2**70})
    assert (seqs(index, agent="a"), sum(summary(index)["totals"].values())) == ([1, 2], 0)
