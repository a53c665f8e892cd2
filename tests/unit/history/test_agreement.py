"""The index gives the same answers as the log itself, and the same sums as the report."""

import json
import math
import random
import time
from collections import Counter

import pytest
from msgspec.structs import asdict, replace

from egressgate.cli.report import sum_up
from egressgate.proxy.audit.attempts import Entries
from egressgate.proxy.audit.chain import from_milliseconds, to_milliseconds
from egressgate.proxy.audit.files import rotated_files
from egressgate.proxy.audit.filter import RecordFilter, parse_filter
from egressgate.proxy.audit.index.queries import Search
from egressgate.proxy.audit.index.search import scan
from egressgate.proxy.audit.index.tables import temporary_index
from egressgate.proxy.audit.index.upkeep import Index
from egressgate.proxy.audit.reading import tail_records
from egressgate.proxy.policy.destination import join_authority
from tests.lab import fleet
from tests.unit.history.test_upkeep import full_summary

DAY = 86400
COUNTS = ("passed", "refused", "bytes_up", "bytes_down")
VALUES = {
    "agent": ["team0-*", "team1-bot-3", "*-ci-*", "anonymous", "*", "nobody"],
    "principal": ["team0-user1@corp.example"],
    "team": ["team0", "team2"],
    "host": ["git.corp.example", "*.corp.example", ".example", "10.20.0.0/16", "*", "absent.example"],
    "rule": ["packages.example"],
    "verdict": ["allow", "deny", "would_deny"],
    "reason": ["done", "default_deny"],
    "operation": ["push:*", "push:refs/heads/b", "tool:deploy"],
    "event": ["close", "decision", "policy"],
    "client": ["10.77.0.5"],
}


class World:
    """A log with a clock that was set back, indexed in small batches, and then cut by retention."""

    def __init__(self, folder, seed, span):
        self.dice, self.log = random.Random(seed), folder / "audit.jsonl"
        self.end = int(time.time()) - 100
        self.start = self.end - span
        records = list(fleet.records(1500, self.start, self.end, seed, teams=3, connections=6, at_once=4))
        for record, earlier in zip(records[900:930], records[500:], strict=False):
            record["time"] = earlier["time"]
        self.misdated = {record.get("agent") for record in records[900:930]}
        fleet.write(self.log, records, per_file=300)
        self.index = Index(self.log, folder / "history")
        self.settle()
        rotated_files(self.log)[0].unlink()
        self.settle()

    def settle(self):
        while self.index.work():
            pass

    def filters(self, count):
        for _ in range(count):
            names = self.dice.sample(list(VALUES), self.dice.choice([0, 0, 1, 1, 1, 2]))
            given = {name: self.dice.choice(VALUES[name]) for name in names}
            moments = sorted(self.dice.sample(range(self.start * 1000, self.end * 1000), 2))
            for name, moment in zip(("since", "until"), moments, strict=True):
                given[name] = from_milliseconds(moment) if self.dice.random() < 0.6 else None
            yield parse_filter(given, self.dice.choice([None, None, None, ("team0-*", "a*"), ()]))


@pytest.fixture(params=[(1, 600), (2, 3 * DAY), (3, 80 * DAY)], ids=["minutes", "days", "months"])
def world(request, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("egressgate.proxy.audit.index.upkeep.BATCH", 37)
    monkeypatch.setattr("egressgate.proxy.audit.index.search._SHORT_RUN", 50)
    monkeypatch.setattr("egressgate.proxy.audit.index.search._MEDIUM_RUN", 150)
    monkeypatch.setattr("egressgate.proxy.audit.index.search._FEW_MATCHES", 200)
    yield (world := World(tmp_path, *request.param))
    world.index.close()
    assert not caplog.get_records("call")  # An index that failed would be built again, or give way to a scan.


def pages(ask, search):
    while True:
        answer = ask(search)
        yield json.loads(f"[{answer.body}]")
        if answer.next is None:
            return
        if search.after is None:
            search = replace(search, wanted=replace(search.wanted, before=answer.next))
        else:
            search = replace(search, after=answer.next)


def test_every_way_to_search_finds_the_same_records(world):
    found = 0
    for wanted in world.filters(40):
        expected = [
            line.record for line in tail_records([world.log], wanted, None, follow=False, on_foreign=pytest.fail)
        ]
        search = Search(wanted, world.dice.choice([150, 400]))
        for ask in (world.index.answer, lambda search: scan(world.log, search)):
            assert [record for page in reversed(list(pages(ask, search))) for record in page] == expected, wanted
        assert [record for page in pages(world.index.answer, replace(search, after=0)) for record in page] == expected
        found += len(expected)
    assert found > 3000


def summed(rows, keys, sums):
    totals = Counter()
    for row in rows:
        row = row | {"target": row.get("target") or join_authority(row.get("host", ""), row.get("port"))}
        totals.update({(*(row[key] for key in keys), name): row[name] for name in sums})
    return +totals


def counted_by_hand(log, wanted):
    """Yield a row for each outcome, and for each record with bytes, that a sum under this filter includes."""
    entries, until = Entries([log]), to_milliseconds(wanted.until) or math.inf
    moved = (
        entry
        for entry in entries
        if not entry.is_decision and wanted.selects(entry.__getattribute__) and wanted.since <= entry.time
        if to_milliseconds(entry.time) - entry.delay < until
    )
    for entry in (*entries.attempts(wanted), *moved):
        counts = entry.counts._asdict()
        yield asdict(entry) | counts | {"reason": entry.why, "count": counts["refused"] + counts["reported"]}


def test_the_summary_and_the_report_give_the_right_sums(world):
    sections = {
        "agents": (("agent", "team"), COUNTS),
        "uploaders": (("agent", "team", "principal", "target", "rule"), ("bytes_up",)),
        "destinations": (("target",), ("passed", "bytes_up", "bytes_down")),
        "refusals": (("target", "verdict", "reason"), ("count",)),
    }
    seen = Counter()
    with temporary_index(Entries([world.log])) as temporary:
        for wanted in world.filters(40):
            summary = json.loads(world.index.answer(full_summary(wanted)).body)
            reported, expected = sum_up(temporary, wanted, (), 1000, None)[1], list(counted_by_hand(world.log, wanted))
            for name, columns in sections.items():
                assert summed(summary[name], *columns) == summed(expected, *columns), (name, wanted)
                assert summed(reported[name], *columns) == summed(expected, *columns), (name, wanted)
            assert summary["totals"] == {name: sum(row[name] for row in expected) for name in COUNTS}
            assert len(summary["timeline"]["bars"]) <= 62
            seen.update({name: len(summary[name]) for name in (*sections, "new_destinations", "credentials")})
    assert min(seen.values()) > 10


def test_a_destination_is_new_when_its_agent_first_reaches_it(world):
    firsts = {}
    for row in sorted(counted_by_hand(world.log, RecordFilter()), key=lambda row: row["seq"]):
        if row["passed"] or row["bytes_up"]:
            firsts.setdefault((row["agent"], row["host"]), row["time"])
    middle = from_milliseconds(500 * (world.start + world.end))
    found = json.loads(world.index.answer(full_summary(RecordFilter(since=middle))).body)["new_destinations"]
    expected = {(*key, time) for key, time in firsts.items() if time >= middle}
    differing = expected ^ {(row["agent"], row["host"], row["first_seen"]) for row in found}
    assert (len(expected) > 50, {agent for agent, _, _ in differing} <= world.misdated) == (True, True)


def test_each_bar_holds_what_a_report_on_its_period_gives(world):
    summary = json.loads(world.index.answer(full_summary(RecordFilter())).body)
    starts = [bar["time"] for bar in summary["timeline"]["bars"]]
    rows = [
        row | {"time": max(at for at in starts if at <= row["time"])}
        for row in counted_by_hand(world.log, RecordFilter())
    ]
    assert summed(summary["timeline"]["bars"], ("time",), COUNTS) == summed(rows, ("time",), COUNTS)


def test_the_work_of_a_report_grows_no_faster_than_the_log(tmp_path):
    def steps_for(total):
        fleet.write(log := tmp_path / f"{total}.jsonl", fleet.records(total, 1.8e9, 1.8e9 + 86400))
        with temporary_index(Entries([log])) as index:
            steps = []
            index.set_progress_handler(lambda: steps.append(1), 1000)
            sum_up(index, RecordFilter(), (), 10, None)
        return len(steps)

    assert 0 < steps_for(40_000) < 6 * steps_for(10_000)
