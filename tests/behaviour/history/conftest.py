import time
from contextlib import suppress
from pathlib import Path

import pytest

from tests.lab import fleet
from tests.lab.waiting import eventually


@pytest.fixture
def with_past(prepare):
    """Starts a proxy whose log already has a day of a fleet's records."""

    def with_past(*args, records=600, **options):
        proxy = prepare(*args, **options)
        proxy.state.mkdir(0o700)
        fleet.write(proxy.log, fleet.records(records, time.time() - 86400, time.time() - 60, teams=3))
        return proxy.start()

    return with_past


@pytest.fixture
def summary():
    """Asks until the whole log is indexed, which a busy machine may not manage within one query."""

    def summary(proxy, token=None, **filters):
        def complete():
            reply = proxy.admin("/api/v1/records/summary", token or proxy.token, **filters)
            assert reply.status_code in (200, 503), reply.text
            return reply.status_code == 200 and reply.json()["covers"]["complete"] and reply.json()

        return eventually(complete, 60)

    return summary


@pytest.fixture
def indexer():
    """Finds the id of a proxy's indexer, if it has one."""

    def indexer(proxy):
        with suppress(FileNotFoundError, ProcessLookupError):
            for children in Path(f"/proc/{proxy.process.pid}/task").glob("*/children"):
                for pid in children.read_text().split():
                    if b"audit.index" in Path(f"/proc/{pid}/cmdline").read_bytes():
                        return int(pid)
        return None

    return indexer
