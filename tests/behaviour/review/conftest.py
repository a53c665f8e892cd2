import json

import pytest

from egressgate import load_policy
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
