"""Reading what a collector answers.

OTLP says that an answer has the encoding of its request. Real back ends use either one, label it wrongly, or send no
body or a bare "OK". All of those are understood. Anything else comes from something that is no collector.
"""

from contextlib import suppress
from typing import Any, NamedTuple

import msgspec
from google.protobuf import json_format
from google.protobuf.message import DecodeError
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsPartialSuccess, ExportLogsServiceResponse

from egressgate.proxy.net.client import HttpAnswer


class Receipt(NamedTuple):
    rejected: int = 0
    """How many of the records the collector threw away. OTLP forbids sending those again."""
    message: str = ""
    """Why it did, or else a warning."""


def read_receipt(answer: HttpAnswer) -> Receipt | None:
    """Read an answer whose status says success. Return None if it is not a collector's."""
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
