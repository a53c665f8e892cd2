"""A collector of OTLP logs over HTTP, which decodes with the official protobufs and refuses what they cannot read.

collector = cleanup.enter_context(closing(Collector()))
proxy = prepare(...)
proxy.environment = collector.environment
proxy.start()
eventually(lambda: collector.events(class_name="Network Activity"))
"""

import gzip
import json
import threading
from dataclasses import dataclass

from google.protobuf import json_format
from google.protobuf.message import DecodeError
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest, ExportLogsServiceResponse

from tests.lab.origins import Handler, Web

PROTOBUF, JSON = "application/x-protobuf", "application/json"


@dataclass
class Log:
    """One log record, with its values as Python's own."""

    resource: dict
    attributes: dict
    body: dict
    message: object


@dataclass
class Answer:
    status: int = 200
    retry_after: str | None = None
    rejected: int = 0
    """How many records a partial success says were rejected."""
    message: str = ""
    """What a partial success says."""
    page: tuple[str, bytes] | None = None
    """A media type and a body to send in place of OTLP's. The records are then not accepted."""


def decode(body, content_type):
    """Return the log records in the body of a request."""
    request = ExportLogsServiceRequest()
    if content_type == PROTOBUF:
        request.ParseFromString(body)
        size = request.ByteSize()
        request.DiscardUnknownFields()
        assert request.ByteSize() == size, "It has fields that the protobufs do not know."
    else:
        assert content_type == JSON
        json_format.Parse(body, request)
        # The parser also takes snake_case, names of enums and bare 64-bit numbers, which OTLP does not send.
        assert json_format.MessageToDict(request, use_integers_for_enums=True) == json.loads(body)
    return [
        Log(_pairs(of_resource.resource.attributes), _pairs(record.attributes), _value(record.body), record)
        for of_resource in request.resource_logs
        for of_scope in of_resource.scope_logs
        for record in of_scope.log_records
    ]


def _pairs(pairs):
    return {pair.key: _value(pair.value) for pair in pairs}


def _value(value):
    match value.WhichOneof("value"):
        case "kvlist_value":
            return _pairs(value.kvlist_value.values)
        case "array_value":
            return [_value(each) for each in value.array_value.values]
        case kind:
            return kind and getattr(value, kind)


class Collector(Web):
    """`logs` holds what it accepted, and `requests` the head of every request.

    Set `answer` to a function that is given a request's records and returns an `Answer`. Clear `awake` to make it hang.
    """

    def __init__(self, **options):
        self.logs, self.faults = [], []
        self.answer = lambda logs: Answer()
        self.awake = threading.Event()
        self.awake.set()
        super().__init__(handler=_Receiver, **options)
        self.url = f"{'https' if options.get('tls') else 'http'}://127.0.0.1:{self.port}"
        self.environment = {"OTEL_EXPORTER_OTLP_ENDPOINT": self.url, "OTEL_LOGS_EXPORTER": "otlp"}

    def events(self, **fields):
        """Return the OCSF events that it accepted and that have these top-level values."""
        assert not self.faults
        return [log.body for log in list(self.logs) if fields.items() <= log.body.items()]

    def close(self):
        self.answer = lambda logs: Answer(503)  # For the connections that stay open.
        self.awake.set()
        super().close()


class _Receiver(Handler):
    def do_POST(self):
        collector, content_type, body = self.server, self.headers["Content-Type"], b"".join(self.body())
        collector.awake.wait(120)
        try:
            logs = decode(gzip.decompress(body) if self.headers["Content-Encoding"] == "gzip" else body, content_type)
        except (AssertionError, DecodeError, json_format.ParseError, OSError) as fault:
            collector.faults.append(fault)
            return self.answer(b"", 400)
        answer, response = collector.answer(logs), ExportLogsServiceResponse()
        if answer.page:
            return self.answer(answer.page[1], answer.status, **{"Content-Type": answer.page[0]})
        if answer.message:
            response.partial_success.error_message = answer.message
        if answer.status == 200:
            collector.logs += logs[answer.rejected :]
        if answer.rejected:
            response.partial_success.rejected_log_records = answer.rejected
        text = json_format.MessageToJson(response).encode() if content_type == JSON else response.SerializeToString()
        headers = {"Content-Type": content_type} | ({"Retry-After": answer.retry_after} if answer.retry_after else {})
        return self.answer(text, answer.status, **headers)
