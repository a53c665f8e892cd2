"""The proxy's side of an export. It starts the exporter's process, and turns its reports into metrics and log lines."""

import asyncio
import logging
from contextlib import suppress
from pathlib import Path

import msgspec
from prometheus_client import CollectorRegistry, Counter, Gauge

from egressgate.proxy.audit.chain import Record
from egressgate.proxy.audit.export.jobs import FINISH, REJECTED, ROTATED, ExportReport, Failed, Job, Lost, Reached
from egressgate.proxy.audit.reading import Position, end_of
from egressgate.proxy.common.child import Child
from egressgate.proxy.common.text import plural

logger = logging.getLogger(__name__)


class ExportMetrics:
    def __init__(self, registry: CollectorRegistry) -> None:
        def metric[T: (Counter, Gauge)](kind: type[T], name: str, help: str, *labels: str) -> T:
            return kind(f"egress_export_{name}", help, ("sink", *labels), registry=registry)

        self.ok = metric(Gauge, "ok", "0 while export fails, or cannot start with the settings that it was given.")
        self.lag = metric(Gauge, "lag_records", "Records in the audit log that wait to be exported.")
        self.sent = metric(Counter, "records_total", "Records that were exported.")
        self.lost = metric(Counter, "lost_records_total", "Records that will never be exported.", "cause")


class Supervisor:
    def __init__(self, sink: str, job: Job, metrics: ExportMetrics) -> None:
        self._sink, self._metrics = sink, metrics
        self._newest = end_of(Path(job.log)).seq
        self._reached = (job.saved_position() or Position()).seq
        self._problem: str | None = None
        self._settled = asyncio.Event()
        """Set when the exporter has caught up or has failed. At shutdown, either one ends the wait for it."""
        self._child = Child(
            f"the {sink} exporter",
            "egressgate.proxy.audit.export.exporter",
            on_message=self._hear,
            on_exit=self._died,
            greeting=msgspec.json.encode(job),
        )
        metrics.ok.labels(sink).set_function(lambda: self._problem is None)
        metrics.lag.labels(sink).set_function(lambda: self.lag)
        metrics.sent.labels(sink)
        for cause in (ROTATED, REJECTED):  # A series that first appears at 1 shows no increase.
            metrics.lost.labels(sink, cause)

    @property
    def lag(self) -> int:
        return max(0, self._newest - self._reached)

    def note_record(self, record: Record, line: bytes) -> None:
        self._newest = record["seq"]

    def start(self) -> None:
        self._child.start()

    async def close(self, timeout: float) -> None:
        """Give the exporter this long to deliver the last records. The next start sends whatever is left."""
        self._settled.clear()
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout if self.lag else 0):
                await self._child.send(FINISH)
                await self._settled.wait()
        self._child.stop()
        if self.lag:
            logger.warning("Export (%s) sends its last %s at the next start.", self._sink, plural(self.lag, "record"))

    def _hear(self, message: bytes) -> None:
        match msgspec.json.decode(message, type=ExportReport):
            case Reached(seq, sent):
                self._reached = seq
                self._metrics.sent.labels(self._sink).inc(sent)
                if self._problem:
                    logger.info("Export (%s) goes on.", self._sink)
                self._problem = None
                if not self.lag:
                    self._settled.set()
            case Lost(cause, count):
                self._metrics.lost.labels(self._sink, cause).inc(count)
            case Failed(why):
                if why != self._problem:
                    logger.warning("Export (%s) waits, because %s. The records stay in the audit log.", self._sink, why)
                self._problem = why
                self._settled.set()

    def _died(self) -> None:
        self._problem = "its process ended"
