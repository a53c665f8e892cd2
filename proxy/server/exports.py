"""What a running proxy tells other systems: the webhooks, and the exports of its audit log."""

import asyncio
import logging
import os
import time
from collections.abc import Iterator
from functools import cached_property

from egressgate.proxy.access.approvals import Pending
from egressgate.proxy.audit.chain import Record
from egressgate.proxy.audit.export.jobs import Job, ToCollector, ToFile, to_collector, to_file
from egressgate.proxy.audit.export.options import OtelVariables, Otlp, Topic
from egressgate.proxy.audit.export.supervisor import ExportMetrics, Supervisor
from egressgate.proxy.audit.export.webhook import Announcer, Webhook, new_key, read_keys
from egressgate.proxy.audit.log import AuditLog
from egressgate.proxy.common.errors import SetupError
from egressgate.proxy.common.state import ensure_secret
from egressgate.proxy.gate.gate import Gate
from egressgate.proxy.net.client import HttpRoute, OutboundClient
from egressgate.proxy.policy.destination import parse_url
from egressgate.proxy.server.settings import Settings
from egressgate.proxy.telemetry.drops import Dropped

logger = logging.getLogger(__name__)

_LAST_MESSAGES, _LAST_RECORDS = 1, 3
"""Seconds that a shutdown waits for each. With the default drain, they fit in a container's 30 s of grace."""


class Exports:
    """What is not set up costs nothing: it has no process, no thread and no listener."""

    def __init__(self, settings: Settings, log: AuditLog, gate: Gate, outbound: OutboundClient) -> None:
        self._settings, self._log, self._gate, self._outbound = settings, log, gate, outbound
        self._metrics = ExportMetrics(gate.metrics.registry)
        self._webhooks = list(self._make_webhooks())
        if self._webhooks:
            self._announce_events()
        self._supervisors = [self._supervise(sink, target) for sink, target in self._targets()]

    def start(self) -> None:
        for supervisor in self._supervisors:
            supervisor.start()

    def close(self) -> None:
        """Wait briefly for the webhooks' last messages, and count the rest as dropped."""
        deadline = time.monotonic() + _LAST_MESSAGES
        for webhook in self._webhooks:
            webhook.close(deadline)

    async def flush(self) -> None:
        """Export the last records, once the log is complete, and end the exporters."""
        await asyncio.gather(*(supervisor.close(_LAST_RECORDS) for supervisor in self._supervisors))

    def _make_webhooks(self) -> Iterator[Webhook]:
        settings, on_drop = self._settings, self._gate.metrics.drops.counter(Dropped.WEBHOOK)
        if settings.webhook_events and not settings.webhook:
            raise SetupError("--webhook-events needs --webhook. The --approval-webhook carries only approvals.")
        if settings.webhook:
            route = self._outbound.route_to(settings.webhook)
            yield Webhook(route, settings.webhook_events or Topic, self._webhook_keys, on_drop)
        if settings.approval_webhook:  # Set-ups rely on its going direct, and on its trusting the system's CAs.
            yield Webhook(HttpRoute(settings.approval_webhook), [Topic.APPROVAL], self._webhook_keys, on_drop)

    @cached_property
    def _webhook_keys(self) -> list[bytes]:
        if not (path := self._settings.webhook_key_file):
            ensure_secret(path := self._settings.state_dir / "webhook.key", new_key)
        return read_keys(path)

    def _announce_events(self) -> None:
        recorder, on_repeat = self._gate.recorder, self._gate.metrics.drops.counter(Dropped.WEBHOOK_REPEAT)
        announcer = Announcer(self._webhooks, self._settings.instance_name, on_repeat)

        def hear_approval(entry: Pending, action: str) -> None:
            if action == "requested":
                announcer.approval(recorder.for_the_record(entry.to_dict()))

        def hear_record(record: Record, line: bytes) -> None:
            if record["event"] == "halt":
                announcer.halt(record)

        self._gate.services.approvals.listeners.append(hear_approval)
        if self._settings.webhook:
            self._log.listeners.append(hear_record)
            recorder.refusal_listeners.append(announcer.refusal)  # The log may have only a count of a flood.

    def _targets(self) -> Iterator[tuple[str, ToCollector | ToFile]]:
        if path := self._settings.ocsf_file:
            yield "ocsf_file", to_file(path, self._settings.audit_max_size, self._settings.audit_keep, self._log.path)
            logger.info("Export    %s (the audit log, as OCSF)", path)
        variables = OtelVariables(os.environ)
        if self._settings.otlp == "auto" and variables.is_only_general:
            logger.info("OTEL_EXPORTER_OTLP_ENDPOINT is set, but the audit log is sent there only with --otlp on.")
        try:
            if otlp := variables.wanted(self._settings.otlp):
                yield "otlp", self._to_collector(otlp)
        except SetupError as error:
            if self._settings.otlp == "on":
                raise
            # The variables may be meant for other programs, so they stop nothing.
            logger.error("The audit log is not exported. %s To ignore OTEL_* variables, give --otlp off.", error)
            self._metrics.ok.labels("otlp").set(0)

    def _to_collector(self, otlp: Otlp) -> ToCollector:
        target = to_collector(otlp, self._outbound.route_to(otlp.url))
        logger.info("Export    %s (the audit log, over OTLP)", parse_url(otlp.url).destination)
        return target

    def _supervise(self, sink: str, target: ToCollector | ToFile) -> Supervisor:
        position_file = self._settings.state_dir.absolute() / f"export-{sink}.json"
        job = Job(str(self._log.path.absolute()), self._settings.instance_name, str(position_file), target)
        supervisor = Supervisor(sink, job, self._metrics)
        self._log.listeners.append(supervisor.note_record)
        return supervisor
