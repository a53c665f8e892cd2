"""The two places that records are exported to: a collector, and a file of OCSF events."""

import gzip
import os
import re
from collections.abc import Sequence
from itertools import count
from pathlib import Path

import msgspec

from egressgate.proxy.audit.chain import Record
from egressgate.proxy.audit.disk import sync
from egressgate.proxy.common.text import printable
from egressgate.proxy.export.ocsf import to_ocsf
from egressgate.proxy.export.otlp import Encoder
from egressgate.proxy.export.otlp_answers import Receipt, read_reason, read_receipt
from egressgate.proxy.export.targets import ToCollector, ToFile
from egressgate.proxy.net.client import CallFailed, HttpAnswer, HttpClient
from egressgate.proxy.policy.targets import parse_url

_RETRYABLE = (429, 502, 503, 504)
_MAX_REASON = 500
_MAY_BE_SECRET = re.compile(r"[\w.+~-]{7,}")
_HINTS = {
    **dict.fromkeys((401, 403), " (check OTEL_EXPORTER_OTLP_HEADERS)"),
    **dict.fromkeys((404, 405), " (check the path of the endpoint)"),
    415: " (check OTEL_EXPORTER_OTLP_PROTOCOL)",
}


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
