"""The search of a running proxy's audit log."""

import asyncio

from egressgate.proxy.admin.records import RecordRoutes
from egressgate.proxy.audit.log import AuditLog
from egressgate.proxy.gate.gate import Gate
from egressgate.proxy.history.searcher import Searcher
from egressgate.proxy.server.settings import Settings

INDEX_FOLDER = "history"
"""The index is in the state folder wherever the log is, because no sandbox can read or change that folder."""


class History:
    def __init__(self, settings: Settings, log: AuditLog, gate: Gate) -> None:
        self._searcher = Searcher(log.path, settings.state_dir / INDEX_FOLDER, gate.recorder.write_counts_of)
        self.routes = RecordRoutes(self._searcher, settings.instance_name, has_replicas=gate.store.shared).routes
        self._chore: asyncio.Task[None] | None = None

    def start(self) -> None:
        self._chore = asyncio.create_task(self._searcher.index_when_needed())

    def close(self) -> None:
        if self._chore:
            self._chore.cancel()
        self._searcher.stop()
