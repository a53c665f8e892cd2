"""The process that follows the audit log and delivers its records, so that the proxy never waits for a collector.

The saved position passes a record only once that record has been delivered, or the collector has been told that it
is lost. So a record may arrive twice, but none goes missing in silence.
"""

import gzip
import hashlib
import os
import re
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from itertools import count, islice
from pathlib import Path

import msgspec

from egressgate.proxy.audit.chain import Record
from egressgate.proxy.audit.disk import sync
from egressgate.proxy.audit.export.jobs import (
    REJECTED,
    ROTATED,
    ExportReport,
    Failed,
    Job,
    Lost,
    Reached,
    ToCollector,
    ToFile,
)
from egressgate.proxy.audit.export.ocsf import LOSS, to_ocsf
from egressgate.proxy.audit.export.otlp import Encoder, Receipt, read_reason, read_receipt
from egressgate.proxy.audit.reading import Batch, Cursor, Position
from egressgate.proxy.common.child import Parent
from egressgate.proxy.common.errors import SetupError
from egressgate.proxy.common.rates import RateLimit, backoff
from egressgate.proxy.common.state import write_public
from egressgate.proxy.common.text import plural, printable
from egressgate.proxy.common.units import format_time
from egressgate.proxy.net.client import CallFailed, HttpAnswer, HttpClient
from egressgate.proxy.policy.destination import parse_url

_RETRYABLE = (429, 502, 503, 504)
_MAX_REASON = 500
_MAY_BE_SECRET = re.compile(r"[\w.+~-]{7,}")
_HINTS = {
    **dict.fromkeys((401, 403), " (check OTEL_EXPORTER_OTLP_HEADERS)"),
    **dict.fromkeys((404, 405), " (check the path of the endpoint)"),
    415: " (check OTEL_EXPORTER_OTLP_PROTOCOL)",
}

_BATCH = 512
_POLL = 0.5
_WARN_EVERY = 60
_RETRIES_OF_A_SUSPECT = 2


class Unavailable(Exception):
    """Nothing can be delivered just now, whatever the records are."""

    def __init__(self, why: str, retry_after: float = 0) -> None:
        super().__init__(why)
        self.retry_after = retry_after


class Rejected(Unavailable):
    """The collector refused the request. The fault may lie with one of the records, or with the set-up."""

    def __init__(self, why: str, status: int) -> None:
        super().__init__(why)
        self.may_pass = status >= 500 or status == 408


class CollectorSink:
    def __init__(self, target: ToCollector) -> None:
        self._gzip = target.otlp.gzip
        self._client = HttpClient(target.route)
        self._encoder = Encoder(target.otlp.resource, as_json=target.otlp.as_json)
        self._headers = target.otlp.headers | {"content-type": self._encoder.content_type}
        self._headers |= {"content-encoding": "gzip"} if self._gzip else {}
        self._name = f"the collector at {parse_url(target.route.url).destination}"
        sent = " ".join((*target.otlp.headers.values(), target.route.url.split("/", 3)[-1].removesuffix("v1/logs")))
        self._secrets = sorted(_MAY_BE_SECRET.findall(sent), key=len, reverse=True)

    def send(self, records: Sequence[Record]) -> Receipt:
        body = self._encoder.request(records)
        try:
            answer = self._client.request("POST", gzip.compress(body, 1) if self._gzip else body, self._headers)
        except CallFailed as failure:
            raise Unavailable(f"{self._name} {failure}") from None
        if answer.ok and answer.is_whole and (receipt := read_receipt(answer)):
            return Receipt(min(receipt.rejected, len(records)), self._quote(receipt.message))
        why = f"{self._name} answered {answer.status}{_hint(answer)}"
        if reason := self._quote(read_reason(answer)):
            why += f", and said {reason}"
        if answer.ok or answer.status in _RETRYABLE:
            raise Unavailable(why, answer.retry_after)
        raise Rejected(why, answer.status)

    def _quote(self, words: str) -> str:
        """Make the collector's words fit for a log. It may repeat a key that it refuses, so that is left out."""
        for secret in self._secrets:
            words = words.replace(secret, "[hidden]")
        return words and f'"{printable(words, _MAX_REASON)}"'


def _hint(answer: HttpAnswer) -> str:
    if not answer.ok:
        return _HINTS.get(answer.status, "")
    what = "a web page" if answer.is_web_page else "a body that is no OTLP response"
    return f" with {what} (check the endpoint, and whether a sign-in page stands before it)"


class FileSink:
    """The file is opened anew for each batch, so another program may rotate or delete it at any time."""

    def __init__(self, target: ToFile) -> None:
        self._target, self._path = target, Path(target.path)

    def send(self, records: Sequence[Record]) -> Receipt:
        lines = msgspec.json.Encoder().encode_lines(map(to_ocsf, records))
        try:
            if self._path.is_file() and self._path.stat().st_size >= self._target.max_size:
                self._rotate()
            with self._target.open() as file:
                size = file.tell()
                is_torn = size and os.pread(file.fileno(), 1, size - 1) != b"\n"  # By a crash or a full disk.
                file.write(b"\n" + lines if is_torn else lines)
                file.flush()
                os.fsync(file.fileno())
            if not size:
                sync(self._path.parent)
        except OSError as error:
            raise Unavailable(f"{self._path} cannot be written ({error.strerror})") from None
        return Receipt()

    def _rotate(self) -> None:
        """Rename the file to PATH.1, and each older one to the next number, up to the number that is kept.

        It stops at the first number that is free, so repeating a rotation that failed half way deletes nothing more.
        """

        def older(number: int) -> Path:
            return Path(f"{self._path}.{number}") if number else self._path

        free = next(number for number in count(1) if not older(number).exists())
        for number in reversed(range(free)):
            if number < self._target.keep:
                older(number).replace(older(number + 1))
            else:
                older(number).unlink()


class Exporter:
    def __init__(self, job: Job, parent: Parent) -> None:
        self._parent = parent
        self._instance = job.instance
        self._sink = FileSink(job.target) if isinstance(job.target, ToFile) else CollectorSink(job.target)
        self._position_file = Path(job.position_file)
        self._position = job.saved_position()
        self._cursor = Cursor(Path(job.log), self._position)
        self._is_saving = True
        self._is_finishing = False
        self._warnings = RateLimit(1, _WARN_EVERY)

    def run(self) -> None:
        self._report(Reached(self._cursor.position.seq, 0))
        while True:
            if not (batch := self._persist(self._read)).records:
                self._wait(_POLL)
                continue
            first = batch.records[0]
            if batch.replaced:
                print("The audit log was replaced by another. Export goes on from the oldest record of the new one.")
            if batch.replaced or not self._position:  # Save the start, so that a gap shows even if nothing is sent.
                self._advance(Position(first["seq"] - 1, str(first.get("prev"))), sent=0)
            elif first["seq"] > self._position.seq + 1:
                self._tell_of_gap(self._position.seq + 1, first)
            self._advance(batch.position, sent=self._deliver(batch.records))
            if len(batch.records) < _BATCH:  # Let more records gather, so that a busy proxy sends few requests.
                self._wait(_POLL / 5)

    def _read(self) -> Batch:
        try:
            return self._cursor.read(_BATCH)
        except (SetupError, OSError) as error:
            raise Unavailable(f"the audit log cannot be read ({str(error).rstrip('.')})") from None

    def _tell_of_gap(self, first: int, following: Record) -> None:
        count, last = following["seq"] - first, following["seq"] - 1
        detail = f"{plural(count, 'record')}, {first} to {last}, left the audit log before export reached them."
        self._report(Lost(ROTATED, count))
        print(f"Rotation overtook export: {detail} Raise --audit-keep or --audit-max-size to outlast such an outage.")
        self._persist(lambda: self._sink.send([self._notice(ROTATED, following, first, last, detail)]))

    def _deliver(self, records: Sequence[Record]) -> int:
        """Return how many of the records arrived. A batch that is rejected is halved, to find the record at fault."""
        if len(records) == 1:
            return self._persist(partial(self._send_or_give_up, records[0]))
        with suppress(Rejected):
            return self._persist(partial(self._send, records), unless=Rejected)
        middle = len(records) // 2
        return self._deliver(records[:middle]) + self._deliver(records[middle:])

    def _send_or_give_up(self, record: Record) -> int:
        """Give up a rejected record only if the collector takes the notice that says so.

        If it rejects the notice too, the fault is in the set-up, such as a wrong token, and the record must wait.
        """
        for pause in (*islice(backoff(), _RETRIES_OF_A_SUSPECT), None):
            try:
                return self._send([record])
            except Rejected as rejection:
                detail = f"Record {record['seq']} was rejected: {rejection}."
                if not (pause and rejection.may_pass):
                    break
                self._wait(pause)
        self._sink.send([self._notice(REJECTED, record, record["seq"], record["seq"], detail)])
        with suppress(Rejected):  # The collector may have been mended just before the notice came.
            return self._send([record])
        self._report(Lost(REJECTED, 1))
        print(f"{detail} The audit log still has it.")
        return 0

    def _send(self, records: Sequence[Record]) -> int:
        thrown_away, message = self._sink.send(records)
        if thrown_away:
            self._report(Lost(REJECTED, thrown_away))
            span = f"{records[0]['seq']} to {records[-1]['seq']}"
            print(f"The collector rejected {thrown_away:,} of the records {span}, and said {message or 'nothing'}.")
        elif message and self._warnings.allows():
            print(f"The collector took the records, and said {message}.")
        return len(records) - thrown_away

    def _notice(self, cause: str, about: Record, first: int, last: int, detail: str) -> Record:
        """Return a record that tells of a loss. Like any other, it has the same id each time that it is sent."""
        id = hashlib.sha256(f"{cause} {first} {Position.of(about).seal}".encode()).hexdigest()
        record = {"instance": self._instance, "time": format_time(time.time()), "seq": first, "event": LOSS}
        return record | {"reason": cause, "count": last - first + 1, "detail": detail, "hash": id}

    def _persist[T](self, attempt: Callable[[], T], unless: type[Exception] | tuple[()] = ()) -> T:
        """Try until it works, however long that takes. The records wait in the log meanwhile."""
        waits = backoff()
        while True:
            try:
                return attempt()
            except Unavailable as failure:
                if isinstance(failure, unless):
                    raise
                self._report(Failed(str(failure)))
                self._wait(max(next(waits), failure.retry_after), even_when_finishing=True)

    def _wait(self, seconds: float, *, even_when_finishing: bool = False) -> None:
        if self._is_finishing and not even_when_finishing:
            seconds = _POLL / 50
        self._is_finishing |= self._parent.receive(seconds) is not None

    def _advance(self, position: Position, sent: int) -> None:
        """A position that cannot be saved stops nothing. It only means that a restart would send records again."""
        self._position = position
        was_saving, self._is_saving = self._is_saving, False
        try:
            write_public(self._position_file, msgspec.json.encode(position))
            self._is_saving = True
        except SetupError as error:
            if was_saving:
                print(f"{error} Until then, a restart exports some records again.")
        self._report(Reached(position.seq, sent))

    def _report(self, report: ExportReport) -> None:
        self._parent.send(msgspec.json.encode(report))


def main() -> None:
    parent = Parent()
    sys.stdout = sys.stderr  # Both lead to the proxy's log, but only this one holds no line back.
    Exporter(msgspec.json.decode(parent.receive() or b"", type=Job), parent).run()


if __name__ == "__main__":
    main()
