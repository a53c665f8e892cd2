import json
import subprocess
from contextlib import closing

import pytest

from egressgate.proxy.audit.log import AuditLog
from tests.lab.process import BIN, clean_environment, egressgate, policy_text, rule


@pytest.fixture
def writer(tmp_path):
    with closing(AuditLog(tmp_path / ".egressgate/audit.jsonl", instance="test", max_size=2000, keep=1000)) as writer:
        yield writer


def seqs(result):
    return [json.loads(line)["seq"] for line in result.stdout.splitlines()]


def test_tail_reads_like_a_story(start, web, tmp_path):
    origin = web()
    proxy = start([rule("allowed.test", origin.port, id="docs", purpose="reading")], audit_log=tmp_path / "elsewhere")
    proxy.connect("denied.test:443")
    proxy.get("allowed.test", origin.port)
    proxy.stop()
    lines = [line.split()[3:] for line in egressgate("audit", "tail", "--state-dir", proxy.state).stdout.splitlines()]
    assert lines[0][:2] == ["policy", "loaded"]
    assert lines[1] == ["deny", "127.0.0.1", "denied.test:443", "default_deny"]
    assert lines[2] == ["allow", "127.0.0.1", "GET", f"allowed.test:{origin.port}", "rule", "docs", "(reading)"]
    assert lines[3][:4] == ["request", "127.0.0.1", "GET", f"allowed.test:{origin.port}"]
    assert lines[4][:3] == ["close", "127.0.0.1", f"allowed.test:{origin.port}"]


def test_tail_filters_across_rotated_files(writer, tmp_path):
    for seq in range(1, 61):
        reason = "expired" if seq % 20 == 0 else "default_deny"
        writer.append("decision", {"verdict": "deny", "reason": reason, "agent": "ci" if seq == 2 else "anonymous"})

    def tail(*arguments):
        return egressgate("audit", "tail", "--json", *arguments, cwd=tmp_path)

    assert seqs(tail()) == list(range(41, 61))
    assert seqs(tail("--reason", "expired")) == [20, 40, 60]
    assert seqs(tail("--agent", "ci")) == [2]
    assert seqs(tail("--since", "1h")) == list(range(1, 61))
    assert seqs(tail("--since", "2999-01-01")) == seqs(tail("--verdict", "allow")) == []
    assert [tail("--since", "yesterday").returncode, tail("--reason", "expird").returncode] == [2, 2]


def test_tail_follows_through_rotations(writer, tmp_path):
    writer.append("policy", {})
    command = [BIN / "egressgate", "audit", "tail", "--follow", "--json"]
    with subprocess.Popen(command, cwd=tmp_path, env=clean_environment(), stdout=subprocess.PIPE) as follower:
        try:
            assert json.loads(follower.stdout.readline())["seq"] == 1
            for _ in range(100):
                writer.append("policy", {})
            assert [json.loads(follower.stdout.readline())["seq"] for _ in range(100)] == list(range(2, 102))
        finally:
            follower.terminate()


def test_tail_keeps_hostile_text_and_foreign_lines_harmless(writer, tmp_path):
    writer.append("decision", {"verdict": "deny", "host": "\x1b[2J[bold]x[/bold]\n\u202e", "port": [], "count": None})
    writer.append("close", {"bytes_up": "many"})
    with writer.path.open("a") as file:
        file.write("[1]\nnonsense\n")
    for colour in ({}, {"FORCE_COLOR": 1, "TERM": "xterm"}):
        result = egressgate("audit", "tail", cwd=tmp_path, **colour)
        assert (result.returncode, result.stdout.count("\n")) == (0, 2)
        assert r"\x1b[2J[bold]x[/bold]\n\u202e" in result.stdout
        assert "Skipped 2 lines" in result.stderr


def test_verify_exits_by_its_answer(start, tmp_path):
    key = tmp_path / "key"
    key.write_text("0123456789abcdef0123\n")
    proxy = start(audit_key_file=key)
    proxy.connect("denied.test:443")
    proxy.stop()
    assert egressgate("audit", "verify", proxy.log, "--audit-key-file", key).returncode == 0
    assert egressgate("audit", "verify", proxy.log).returncode == 2
    assert egressgate("audit", "verify", tmp_path / "none").returncode == 2
    proxy.log.write_text(proxy.log.read_text().replace("denied.test", "other.test"))
    result = egressgate("audit", "verify", proxy.log, EGRESSGATE_AUDIT_KEY_FILE=key)
    assert (result.returncode, result.stdout) == (1, f"BROKEN {proxy.log}:2: record 2 was edited.\n")
    report = json.loads(egressgate("audit", "verify", proxy.log, "--json", "--audit-key-file", key).stdout)
    assert (report["ok"], report["fault"]["seq"]) == (False, 2)


def test_report_needs_no_teams_file_to_load_and_takes_the_proxys_limits(writer, tmp_path):
    team = {"name": "ml", "agents": ["ml-*"], "file": "missing.yaml"}
    (tmp_path / "egress.yaml").write_text(policy_text(["unused.test"], teams=[team]))
    assert "unused.test" in egressgate("audit", "report", writer.path, cwd=tmp_path).stdout
    limited = egressgate("audit", "report", writer.path, cwd=tmp_path, EGRESSGATE_MAX_POLICY_SIZE=9)
    assert "--max-policy-size" in limited.stderr
