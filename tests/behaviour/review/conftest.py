import json
import sys
import time
from subprocess import CompletedProcess

import pytest
import yaml

from egressgate import EgressError, load_policy
from egressgate.cli import app
from egressgate.cli.report import sum_up
from egressgate.proxy.audit.attempts import Entries
from egressgate.proxy.audit.filter import parse_filter
from egressgate.proxy.audit.index.tables import temporary_index
from egressgate.review.imports.formats import import_file
from tests.lab.process import policy_text

NOW = 1_900_000_000  # 2030-03-17


@pytest.fixture
def policy(tmp_path):
    def policy(allow=(), deny=(), name="egress.yaml", **more):
        (tmp_path / name).write_text(policy_text(allow, deny, **more))
        return load_policy(tmp_path / name)

    return policy


@pytest.fixture
def log(tmp_path):
    """Writes records, each a refusal unless it says otherwise. Text goes in as it is."""

    def log(*records, name="audit.jsonl"):
        usual = {"v": 1, "seq": 1, "time": "2030-01-01T00:00:00.000Z", "event": "decision", "agent": "anonymous"}
        usual |= {"verdict": "deny", "reason": "default_deny", "rule": None, "port": 443, "method": "CONNECT"}
        lines = (each if isinstance(each, str) else json.dumps(usual | each) for each in records)
        (tmp_path / name).write_text("".join(f"{line}\n" for line in lines))
        return tmp_path / name

    return log


@pytest.fixture
def company(tmp_path, policy):
    """Writes a policy with teams. Each has the agents NAME-* unless it says otherwise, and a file in teams/."""

    def company(teams, allow=(), deny=(), **more):
        (tmp_path / "teams").mkdir(exist_ok=True)
        entries = []
        for name, team in teams.items():
            own = {key: team[key] for key in ("allow", "deny_explicit", "tests") if key in team}
            (tmp_path / f"teams/{name}.yaml").write_text(yaml.safe_dump({"allow": []} | own))
            entry = {"name": name, "agents": [f"{name}-*"], "file": f"teams/{name}.yaml", "owner": f"#{name}"}
            entries.append(entry | {key: value for key, value in team.items() if key not in own})
        return policy(allow, deny, teams=entries, **more)

    return company


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs a command in this process, in the test's folder. A new process for each would take most of the time."""
    monkeypatch.chdir(tmp_path)

    def run(*words):
        capsys.readouterr()
        try:
            status = app(list(map(str, words)), standalone_mode=False) or 0
        except EgressError as error:
            print(error, file=sys.stderr)
            status = 2
        return CompletedProcess(words, int(status), *capsys.readouterr())

    return run


@pytest.fixture
def imported(tmp_path):
    """Returns what the draft allows of some targets, by agent; and the draft's text."""

    def imported(text, **options):
        (tmp_path / "foreign").write_text(text if isinstance(text, str) else json.dumps(text))
        (tmp_path / "draft.yaml").write_text(draft := str(import_file(tmp_path / "foreign", **options)))
        policy = load_policy(tmp_path / "draft.yaml")
        assert "hunter2" not in draft

        def allowed(targets, agent=None):
            return " ".join(each for each in targets.split() if policy.explain(each, time.time(), agent=agent).passes)

        return allowed, draft

    return imported


def sections(path, since=None, until=None, policy=None, top=10):
    """The sections of a report on a log."""
    with temporary_index(Entries([path])) as index:
        return sum_up(index, parse_filter({"since": since, "until": until}), (), top, policy)[1]
