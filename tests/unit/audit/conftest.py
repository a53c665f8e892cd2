import pytest

from egressgate.proxy.audit.log import AuditLog


@pytest.fixture
def log(tmp_path):
    return tmp_path / "audit.jsonl"


@pytest.fixture
def write(log):
    """One run of a proxy that writes `count` records."""

    def write(count, max_size=2**30, keep=1000, key=None, **fields):
        writer = AuditLog(log, instance="test", max_size=max_size, keep=keep, key=key)
        for number in range(count):
            writer.append("decision", {"verdict": "deny", "host": f"host-{number}.test", **fields})
        writer.close()

    return write
