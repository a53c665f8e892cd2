"""The `audit` commands as an investigator uses them."""

import json
import re
from datetime import datetime

import pytest

from egressgate.proxy.audit.attempts import Entries
from egressgate.proxy.audit.filter import RecordFilter, parse_moment
from egressgate.proxy.audit.log import AuditLog
from tests.lab import fleet
from tests.lab.process import egressgate

NOON = datetime.fromisoformat("2030-01-01T12:00Z").timestamp()
FLOW = {"id": "1", "agent": "research-1", "team": "ml", "principal": "p", "host": "sink.test", "port": 443, "rule": "r"}
ALLOW = FLOW | {"event": "decision", "verdict": "allow", "reason": "allowed"}
CLOSE = FLOW | {"event": "close", "reason": "done", "bytes_up": 5_000_000, "bytes_down": 0, "seconds": 7200}


@pytest.fixture
def log(tmp_path):
    """Writes records, each given with its time of day."""

    def log(*records):
        dated = ({"seq": seq, "time": f"2030-01-01T{at}:00.000Z", **it} for seq, (at, it) in enumerate(records, 1))
        fleet.write(tmp_path / "audit.jsonl", dated)
        return tmp_path / "audit.jsonl"

    return log


def tail(*arguments):
    return [json.loads(line)["seq"] for line in egressgate("audit", "tail", "--json", *arguments).stdout.splitlines()]


def report(*arguments):
    return json.loads(egressgate("audit", "report", "--json", *arguments).stdout)


@pytest.mark.parametrize("progress_at", [None, "12:35", "12:41"], ids=["as released", "within", "just after"])
def test_a_connection_that_outlasts_the_period_is_counted(log, progress_at):
    progress = [(progress_at, FLOW | {"event": "progress", "bytes_up": 5_000_000})] if progress_at else []
    path = log(("12:00", ALLOW), *progress, ("14:00", CLOSE | {"reported_up": 5_000_000 * len(progress)}))
    (row,) = report(path, "--since=2030-01-01T12:30Z", "--until=2030-01-01T12:40:30Z")["uploaders"]
    who = {"agent": "research-1", "team": "ml", "principal": "p"}
    assert row == who | {"target": "sink.test:443", "rule": "r", "bytes_up": 5_000_000}
    assert report(path, "--until=2030-01-01T11:59Z")["uploaders"] == []


def test_an_agent_is_a_pattern_and_a_report_works_by_team(log):
    other = ALLOW | {"id": "2", "agent": "web-1", "team": "web"}
    path = log(("11:00", other), ("12:00", ALLOW), ("12:01", other | {"id": "3"}), ("14:00", CLOSE))
    assert tail(path, "--agent=research-*") == tail(path, "--team=ml") == [2, 4]
    assert egressgate("audit", "tail", path, "--team=mll").stderr == "No record matches.\n"
    assert [row["agent"] for row in report(path, "--agent=research-*")["agents"]] == ["research-1"]
    found = report(path, "--by=team", "--since=2030-01-01T11:30Z")
    assert [(row["team"], row["bytes_up"]) for row in found["destinations"]] == [("ml", 5_000_000), ("web", 0)]
    assert [(row["agent"], row["target"]) for row in found["new_destinations"]] == [("research-1", "sink.test:443")]
    text = egressgate("audit", "report", path, "--team=ml", "--by=day").stdout
    assert ("Top uploaders" in text, "new for an agent" in text, "web-1" in text) == (True, True, False)
    assert not re.findall(r"2030-01-01(?!\S*Z| UTC)", text)


def test_pages_join_up(tmp_path):
    fleet.write(path := tmp_path / "audit.jsonl", fleet.records(300, NOON, NOON + 300), per_file=100)
    newest = tail(path, "--event=close", "-n30")
    assert tail(path, "--event=close", "-n30", f"--cursor={newest[0]}") + newest == tail(path, "--event=close", "-n60")


def test_what_tail_prints_verifies(tmp_path):
    writer, extract = AuditLog(tmp_path / "audit.jsonl", instance="é", max_size=2000, keep=99), tmp_path / "extract"
    for number in range(30):
        writer.append("close", {"agent": f"a{number % 2}", "detail": "naïve \u202e \x7f", "seconds": 1e-07})
    writer.close()
    extract.write_text(egressgate("audit", "tail", "--json", writer.path).stdout)
    assert egressgate("audit", "verify", extract, "--partial").stdout.startswith("OK 20 records, 11 to 30")
    extract.write_text(egressgate("audit", "tail", "--json", writer.path, "--agent=a0").stdout)
    assert "leaves out 14 records" in egressgate("audit", "verify", extract, "--gaps").stdout
    assert egressgate("audit", "verify", extract, "--partial").returncode == 1
    extract.write_text(extract.read_text().replace("a0", "a1", 1))
    assert "record 1 was edited" in egressgate("audit", "verify", extract, "--gaps").stdout


def test_a_time_that_is_shown_can_be_pasted(log):
    path = log(("11:59", ALLOW), ("12:00", ALLOW))
    shown = egressgate("audit", "tail", "-n1", path, TZ="Asia/Tokyo").stdout.split("  ")[0]
    assert (shown, tail(path, "--since", shown)) == ("2030-01-01 12:00:00 UTC", [2])
    for text in ("2030-01-01 21:00:00 +09:00", "2030-01-01 08:30:00 -03:30", "2030-01-01T12:00Z"):
        assert parse_moment(text) == "2030-01-01T12:00:00.000Z"
    assert parse_moment("2030-01-01 UTC") == parse_moment("2030-01 UTC") == "2030-01-01T00:00:00.000Z"


@pytest.mark.parametrize("method", ["CONNECT", "POST"])
def test_an_ask_and_its_answer_are_one_attempt(log, method):
    answer = ALLOW | {"method": method, "approval": "a1"}
    path = log(("12:00", answer | {"verdict": "ask", "reason": "approval_required"}), ("12:01", answer))
    assert [entry.verdict for entry in Entries([path]).attempts(RecordFilter())] == ["allow"]
