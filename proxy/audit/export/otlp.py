"""Audit records as OTLP logs, in protobuf or in JSON. The body of each log record is its OCSF event.

One tree of plain values serves both encodings, since the library takes eight times as long to turn protobuf into JSON.
"""

import time
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import msgspec
from google.protobuf import json_format
from google.protobuf.message import DecodeError
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import (
    ExportLogsPartialSuccess,
    ExportLogsServiceRequest,
    ExportLogsServiceResponse,
)

from egressgate.proxy.audit.chain import Record
from egressgate.proxy.audit.export.ocsf import Severity, to_ocsf
from egressgate.proxy.common.version import __version__
from egressgate.proxy.net.client import HttpAnswer

type _Tree = dict[str, Any]

_SEVERITIES = {
    Severity.INFORMATIONAL: (9, "INFO"),
    Severity.LOW: (13, "WARN"),
    Severity.MEDIUM: (14, "WARN2"),
    Severity.HIGH: (17, "ERROR"),
}
_ATTRIBUTES = {
    **{field: f"egressgate.{field}" for field in ("agent", "principal", "team", "rule", "verdict", "reason")},
    "client": "client.address",
    "host": "server.address",
    "port": "server.port",
}
"""The fields of a record that are also attributes, by which a collector can route and a back end can index."""
_DEEPEST = 8
"""Decoders refuse what is nested too deeply, so anything below this is sent as JSON text."""
_INT64 = range(-(2**63), 2**63)


class _Spelling(dict[str, str]):
    """The protobufs' names for fields, which JSON writes in lowerCamelCase."""

    def __init__(self, as_json: bool) -> None:
        self._as_json = as_json

    def __missing__(self, name: str) -> str:
        first, *others = name.split("_")
        self[name] = first + "".join(map(str.title, others)) if self._as_json else name
        return self[name]


class Encoder:
    def __init__(self, resource: Mapping[str, str], *, as_json: bool) -> None:
        """`resource` adds to the attributes that describe the proxy, or replaces them."""
        self.content_type = "application/json" if as_json else "application/x-protobuf"
        self._resource = resource
        self._as_json = as_json
        self._name = _Spelling(as_json)
        self._int64 = str if as_json else int

    def request(self, records: Iterable[Record]) -> bytes:
        """Return an `ExportLogsServiceRequest`, with a resource for each proxy that wrote any of the records."""
        by_instance, now = defaultdict(list), time.time_ns()
        for record in records:
            by_instance[str(record.get("instance", ""))].append(self._log_record(record, now))
        tree: _Tree = {self._name["resource_logs"]: [self._resource_logs(*item) for item in by_instance.items()]}
        return msgspec.json.encode(tree) if self._as_json else ExportLogsServiceRequest(**tree).SerializeToString()

    def _resource_logs(self, instance: str, log_records: list[_Tree]) -> _Tree:
        ours = {"service.name": "egressgate", "service.version": __version__, "service.instance.id": instance}
        scope = {"name": "egressgate", "version": __version__}
        return {
            "resource": {"attributes": self._pairs({**ours, **self._resource})},
            self._name["scope_logs"]: [{"scope": scope, self._name["log_records"]: log_records}],
        }

    def _log_record(self, record: Record, now: int) -> _Tree:
        name, event = self._name, to_ocsf(record)
        attributes = {attribute: record[field] for field, attribute in _ATTRIBUTES.items() if record.get(field)}
        severity_number, severity_text = _SEVERITIES[event["severity_id"]]
        nanoseconds = event["time"] * 10**6
        return {
            name["time_unix_nano"]: self._int64(nanoseconds if 0 < nanoseconds < 2**64 else now),
            name["observed_time_unix_nano"]: self._int64(now),
            name["severity_number"]: severity_number,
            name["severity_text"]: severity_text,
            name["event_name"]: f"egressgate.{record['event']}",
            "attributes": self._pairs({"log.record.uid": event["metadata"]["uid"], **attributes}),
            "body": self._value(event),
        }

    def _pairs(self, values: Mapping[str, object], depth: int = 0) -> list[_Tree]:
        return [{"key": key, "value": self._value(value, depth)} for key, value in values.items()]

    def _value(self, value: object, depth: int = 0) -> _Tree:
        name = self._name
        if isinstance(value, str):
            return {name["string_value"]: value}
        if isinstance(value, bool):
            return {name["bool_value"]: value}
        if isinstance(value, int) and value in _INT64:
            return {name["int_value"]: self._int64(value)}
        if isinstance(value, dict) and depth < _DEEPEST:
            return {name["kvlist_value"]: _listing(self._pairs(value, depth + 1))}
        if isinstance(value, list | tuple) and depth < _DEEPEST:
            return {name["array_value"]: _listing([self._value(each, depth + 1) for each in value])}
        if isinstance(value, float):
            return {name["double_value"]: value}
        return {} if value is None else {name["string_value"]: msgspec.json.encode(value).decode()}


def _listing(values: list[_Tree]) -> _Tree:
    return {"values": values} if values else {}


class Receipt(NamedTuple):
    rejected: int = 0
    """How many of the records the collector threw away. OTLP forbids sending those again."""
    message: str = ""
    """Why it did, or else a warning."""


def read_receipt(answer: HttpAnswer) -> Receipt | None:
    """Read an answer whose status says success. Return None if it is not a collector's.

    OTLP says that an answer has the encoding of its request. Real back ends use either one, label it wrongly, or send
    no body or a bare "OK". All of those are understood. Anything else comes from something that is no collector.
    """
    if answer.is_web_page:
        return None
    if answer.body.strip() in (b"", b"OK", b'"OK"'):
        return Receipt()
    response = ExportLogsServiceResponse()
    try:
        if (fields := _json_object(answer.body)) is not None:
            json_format.ParseDict(fields, response, ignore_unknown_fields=True)
            is_receipt = not fields.get("error")
        else:  # Short text can pass for protobuf with unknown fields.
            response.ParseFromString(answer.body)
            is_receipt = response.HasField("partial_success") or "protobuf" in answer.media_type
    except (DecodeError, json_format.ParseError):
        return None
    partial = response.partial_success
    return Receipt(max(partial.rejected_log_records, 0), partial.error_message) if is_receipt else None


def read_reason(answer: HttpAnswer) -> str:
    """Return the collector's own words for a failure, if it gave any. They may hold any character."""
    if (fields := _json_object(answer.body)) is not None:
        return str(fields.get("message") or fields.get("error") or "")
    if answer.media_type == "text/plain":
        return answer.body.decode(errors="replace").strip()
    with suppress(DecodeError):
        # The body is a google.rpc.Status, whose code and message have the numbers and wire types of this one's fields.
        return str(ExportLogsPartialSuccess.FromString(answer.body).error_message)
    return ""


def _json_object(body: bytes) -> dict[str, Any] | None:
    try:
        return msgspec.json.decode(body, type=dict[str, Any])
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return None
