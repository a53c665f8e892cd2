"""The side that faces the sandbox."""

from collections.abc import Callable

import h2.events
from h2.errors import ErrorCodes
from h2.exceptions import DenialOfServiceError, H2Error
from mitmproxy.http import Headers
from mitmproxy.proxy import events
from mitmproxy.proxy.context import Context
from mitmproxy.proxy.layer import CommandGenerator
from mitmproxy.proxy.layers import http

from egressgate.proxy.addon.heads import fields_of, read_h2_request, refusal_in_h2
from egressgate.proxy.addon.internals.http2.side import Reset, Side, Stream
from egressgate.proxy.addon.internals.layers import ORIGINS_FAULT
from egressgate.proxy.addon.internals.owner import Owner
from egressgate.proxy.policy.decision import Decision
from egressgate.proxy.policy.destination import Malformed


class ClientSide(Side):
    def __init__(self, context: Context, owner: Owner, max_head: int, has_room: Callable[[], bool]) -> None:
        super().__init__(context, context.client, max_head)
        self._owner = owner
        self._has_room = has_room
        self._grpc: set[int] = set()

    def refuse(self, number: int, decision: Decision) -> None:
        if (stream := self.streams.get(number)) is None or stream.complete:
            return
        if stream.answered:
            self.drop(number, ErrorCodes.INTERNAL_ERROR)
        else:
            head, body = refusal_in_h2(decision, grpc=number in self._grpc)
            stream.heads.append(head)
            stream.data += body
            stream.answered = stream.complete = True

    def drop(self, number: int, code: int = ErrorCodes.CANCEL) -> None:
        self._grpc.discard(number)
        super().drop(number, code)

    def _wrote(self, number: int, stream: Stream) -> None:
        if stream.sent:  # The answer is whole, so the rest of the request is not wanted (RFC 9113 section 8.1).
            self.drop(number, ErrorCodes.NO_ERROR)

    def _handle_event(self, event: events.Event) -> CommandGenerator[None]:
        match event:
            case events.DataReceived(data=data) if not self.closed:
                yield from self._receive(data)
            case events.ConnectionClosed():
                yield from self.close()
            case http.ResponseHeaders(stream_id=number, response=response):
                if (stream := self.streams.get(number)) and not stream.complete:
                    stream.heads.append(fields_of(response))
                    stream.answered, stream.complete = response.status_code >= 200, event.end_stream
            case http.ResponseProtocolError(stream_id=number, code=code) if code in ORIGINS_FAULT:
                self.refuse(number, self._owner.origin_fault())
            case http.ResponseProtocolError(stream_id=number):
                if (stream := self.streams.get(number)) and not stream.complete:
                    self.drop(number, event.h2_code if isinstance(event, Reset) else ErrorCodes.CANCEL)
            case http.HttpEvent():
                self._queue(event)

    def _receive(self, data: bytes) -> CommandGenerator[None]:
        try:
            happenings = self._h2.receive_data(data)
        except (H2Error, ValueError, IndexError) as error:
            self.closed = True
            if isinstance(error, DenialOfServiceError):
                self._owner.head_too_large()
            else:
                self._owner.head_malformed(Malformed("this is not valid HTTP/2"))
            return
        try:
            for happening in happenings:
                yield from self._take(happening)
        except Malformed as error:
            self._owner.head_malformed(error)

    def _take(self, event: h2.events.Event) -> CommandGenerator[None]:
        match event:
            case h2.events.RemoteSettingsChanged():
                self._owner.head_received()
            case h2.events.RequestReceived(stream_id=number):
                self.streams[number] = Stream(number)
                if not self._has_room():
                    self.drop(number, ErrorCodes.REFUSED_STREAM)
                    return
                request = read_h2_request(event.headers, has_body=not event.stream_ended)
                if request.headers.get("content-type", "").startswith("application/grpc"):
                    self._grpc.add(number)
                yield http.ReceiveHttp(http.RequestHeaders(number, request, bool(event.stream_ended)))
            case h2.events.DataReceived(stream_id=number, data=data):
                self._owed[number, number] += event.flow_controlled_length
                if data:
                    yield http.ReceiveHttp(http.RequestData(number, data))
            case h2.events.TrailersReceived(stream_id=number):
                yield http.ReceiveHttp(http.RequestTrailers(number, Headers(event.headers)))
            case h2.events.StreamEnded(stream_id=number):
                yield http.ReceiveHttp(http.RequestEndOfMessage(number))
            case h2.events.StreamReset(stream_id=number):
                self.drop(number)
