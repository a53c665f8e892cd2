import csv
import json
import os
import pty
import subprocess

from tests.behaviour.review.conftest import sections
from tests.lab import wire
from tests.lab.process import BIN, clean_environment, egressgate, rule

PASSED = {"verdict": "allow", "reason": "allowed"}
CLOSE = {"event": "close", "verdict": "", "reason": "done"}


def test_real_traffic_over_rotated_logs(start, web):
    origin = web()
    allow = [rule(f"{name}.test", origin.port) for name in ("used", "unused")]
    proxy = start(allow, audit_max_size="2KiB", audit_keep=100, audit_refusal_burst=3)
    upload = wire.request(f"http://used.test:{origin.port}/", None, "POST", "Content-Length: 5000", proxy.login("ci-1"))
    for _ in range(4):
        assert proxy.ask(upload + bytes(5000)).status == 200
    for _ in range(30):
        proxy.connect("denied.test:443")
    proxy.stop()
    assert len(list(proxy.state.glob("audit.jsonl.*"))) >= 2
    found = json.loads(egressgate("audit", "report", "--json", "--state-dir", proxy.state, cwd=proxy.folder).stdout)
    ((top,), (refused,), (uploaded,)) = (found[name] for name in ("destinations", "refusals", "uploaders"))
    assert (top["target"], top["passed"], top["bytes_up"] // 5000) == (f"used.test:{origin.port}", 4, 4)
    assert (refused["target"], refused["count"], uploaded["agent"]) == ("denied.test:443", 30, "ci-1")
    assert [row["host"] for row in found["first_seen"]] == ["used.test"]
    assert [row["rule"] for row in found["unused_rules"]] == [f"unused.test:{origin.port}"]
    text = egressgate("audit", "report", proxy.log, "--agent", "ci-1").stdout
    assert ("used.test" in text, "Refusals\nNone.\n" in text, "denied.test" in text) == (True, True, False)


def test_agents_and_periods(log):
    days = {
        1: ("a", "old.test"),
        7: ("a", "old.test"),
        8: ("b", "new.test"),
        9: ("a", "old.test"),
        20: ("a", "late.test"),
    }
    path = log(
        *(PASSED | {"time": f"2030-01-{day:02}T10:00:00.000Z", "agent": a, "host": h} for day, (a, h) in days.items())
    )
    flags = ["--since", "2030-01-05", "--until", "2030-01-15", "--by", "week", "--by", "agent", "--json"]
    found = json.loads(egressgate("audit", "report", path, path, *flags, cwd=path.parent).stdout)
    assert [(row["period"], row["agent"], row["target"], row["passed"]) for row in found["destinations"]] == [
        ("2030-01-07", "a", "old.test:443", 2),
        ("2030-01-07", "b", "new.test:443", 1),
    ]
    assert [row["host"] for row in found["first_seen"]] == ["new.test"]


def test_bad_lines_are_named_and_hostile_text_stays_text(log):
    hostile = {"host": "=cmd|'/c calc'!A0", "port": None, "agent": "\x1b[2J\n[red]"}
    path = log({"host": "a.test"}, '{"seq": 2, "ev', "Jan 1 sshd: hello", {"count": "many"}, "", "[" * 9999, hostile)
    text = egressgate("audit", "report", path, cwd=path.parent)
    assert (text.returncode, "\x1b" in text.stdout, "\\x1b[2J\\n[red]" in text.stdout) == (0, False, True)
    assert text.stderr == f"Skipped 4 torn or foreign lines: {', '.join(f'{path}:{n}' for n in (2, 3, 4, 6))}.\n"
    rows = list(csv.DictReader(egressgate("audit", "report", path, "--csv", cwd=path.parent).stdout.splitlines()))
    assert {row["target"] for row in rows if row["section"] == "refusals"} == {"a.test:443", "'" + hostile["host"]}


def test_a_flood_of_names_does_not_hide_a_large_upload(log):
    noise = [CLOSE | {"host": f"n{number}.test", "bytes_up": 1} for number in range(500)]
    found = sections(log(*noise, CLOSE | {"host": "sink.test", "bytes_up": 10**9}, *noise), top=2)
    assert [row["bytes_up"] for row in found["uploaders"]] == [10**9, 2]


def test_a_terminal_gets_a_progress_bar(log):
    path, (ours, theirs) = log({"host": "a.test"}), pty.openpty()
    command, environment = [BIN / "egressgate", "audit", "report", path], clean_environment(TERM="xterm")
    subprocess.run(command, cwd=path.parent, env=environment, stderr=theirs, stdout=subprocess.DEVNULL, check=True)
    assert b"100%" in os.read(ours, 2**16)
    os.close(ours), os.close(theirs)
