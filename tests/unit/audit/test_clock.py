"""A clock that jumps hides no record."""

import json
import subprocess
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from egressgate.proxy.audit import files
from egressgate.proxy.audit import reading as tailing
from egressgate.proxy.audit.filter import RecordFilter, parse_moment
from egressgate.proxy.audit.log import AuditLog
from egressgate.proxy.audit.reading import tail_records
from tests.lab.process import BIN, clean_environment, egressgate

HOUR = 3600
REFUSAL = {"verdict": "deny", "reason": "default_deny", "agent": "ci", "port": 443, "method": "CONNECT"}
ONE_BACK = [0] * 10 + [2 * HOUR, 0]


def write_aged(log, ages, name="h", max_size=2**30, pad=0):
    """Write a refusal for each age, as a proxy would whose clock was that many seconds behind."""
    writer, now = AuditLog(log, instance=name, max_size=max_size, keep=1000), time.time()
    with pytest.MonkeyPatch.context() as patch:
        for number, age in enumerate(ages):
            patch.setattr(time, "time_ns", lambda age=age: int((now - age) * 1e9))
            writer.append("decision", REFUSAL | {"host": f"{name}{number}.test", "detail": "x" * pad})
    writer.close()
    return [f"{name}{number}.test" for number, age in enumerate(ages) if age < HOUR]


def hosts(logs, count=None, since="1h"):
    wanted = RecordFilter(since=parse_moment(since) if since else "")
    return [line.record["host"] for line in tail_records(logs, wanted, count, follow=False, on_foreign=pytest.fail)]


def test_every_command_sees_the_records_before_one_that_is_dated_back(log, tmp_path):
    recent = write_aged(log, ONE_BACK, max_size=1000)
    others = write_aged(other := tmp_path / "other.jsonl", [0, 0, 2 * HOUR], "other")

    def run(*arguments):
        return egressgate(*arguments, "--since", "1h", "--json", cwd=tmp_path).stdout

    def shown(*arguments):
        return [json.loads(line)["host"] for line in run("audit", "tail", *arguments).splitlines()]

    assert (len(recent), shown(log, "--lines", 100), shown(log)) == (11, recent, recent)
    assert shown(log, other, "--lines", 100) == recent + others
    assert json.loads(run("audit", "report", log))["records"] == 11
    learned = run("learn", log)
    assert [f"h{number}.test" for number in range(12) if f'"h{number}.test' in learned] == recent


def test_follow_shows_them_and_goes_on_past_another(log, cleanup):
    recent = write_aged(log, ONE_BACK)
    command = [BIN / "egressgate", "audit", "tail", log, "--since=1h", "--lines=100", "--follow", "--json"]
    follower = cleanup.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, env=clean_environment()))
    cleanup.callback(follower.kill)
    assert [json.loads(follower.stdout.readline())["host"] for _ in recent] == recent
    later = write_aged(log, [0, 2 * HOUR, 0], "later")
    assert [json.loads(follower.stdout.readline())["host"] for _ in later] == later


def test_the_admin_api_sees_them(prepare):
    proxy = prepare()
    proxy.state.mkdir(0o700)
    recent = write_aged(proxy.log, ONE_BACK)
    found = proxy.start().admin("/api/v1/records", proxy.token, since="1h", verdict="deny").json()["records"]
    assert [record["host"] for record in found] == recent


@pytest.mark.parametrize("wrong", [2 * HOUR, -2 * HOUR], ids=["back", "ahead"])
def test_one_wrong_date_does_not_change_which_records_of_several_logs_are_last(log, tmp_path, wrong):
    write_aged(log, [90, wrong, 80, 70, 20], "a")
    write_aged(other := tmp_path / "other.jsonl", [60, 50, 40, 10], "b")
    assert hosts([log, other], 5, since=None) == ["b0.test", "b1.test", "b2.test", "a4.test", "b3.test"]


@given(
    runs=st.lists(st.tuples(st.sampled_from([0, 2 * HOUR, -2 * HOUR]), st.integers(1, 9)), max_size=6),
    block=st.integers(200, 2000),
    count=st.none() | st.integers(0, 40),
)
def test_passing_over_blocks_loses_nothing_wherever_their_edges_fall(tmp_path_factory, runs, block, count):
    log = tmp_path_factory.mktemp("log") / "audit.jsonl"
    recent = write_aged(log, [age for age, length in runs for _ in range(length)], max_size=8000)
    with pytest.MonkeyPatch.context() as patch:
        for name, value in {"_BLOCK": block, "_FINGERPRINT": 200, "MAX_LINE": 500, "_newest": {}}.items():
            patch.setattr(files, name, value)
        expected = recent if count is None else recent[::-1][:count][::-1]
        assert hosts([log], count) == hosts([log], count) == expected


def test_old_records_are_not_parsed_and_are_searched_only_once(log, monkeypatch):
    recent = write_aged(log, [0] + [2 * HOUR] * 20_000 + [0], pad=1000)
    parsed, read = [], []
    parse, read_block = tailing.parse_record, files._read_block
    monkeypatch.setattr(tailing, "parse_record", lambda line: parsed.append(line) or parse(line))
    assert (hosts([log], 1000), len(parsed) < 2000) == (recent, True)
    monkeypatch.setattr(files, "_read_block", lambda *place: read.append(place) or read_block(*place))
    assert (hosts([log], 1000), len(read) <= 4) == (recent, True)
    log.unlink()
    assert write_aged(log, [0] * 3000, pad=1000) == hosts([log])  # What was remembered is not taken for this file's.
