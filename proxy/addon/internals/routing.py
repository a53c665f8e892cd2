"""The layer between a client and its origins, with a fixed stack for each origin. This file's is for HTTP/1."""

from collections.abc import Callable

from mitmproxy.connection import Connection, Server
from mitmproxy.proxy import commands, events
from mitmproxy.proxy.context import Context
from mitmproxy.proxy.layer import CommandGenerator, Layer
from mitmproxy.proxy.layers import http

from egressgate.proxy.addon.internals.layers import ClientSide, OriginSide, ReadHead
from egressgate.proxy.addon.internals.owner import LastWords, Owner
from egressgate.proxy.addon.internals.tls import OriginTls
from egressgate.proxy.gate.refusal import http_response

_MAX_RESPONSE_HEAD = 2**20


class Router[Side: http.HttpConnection](http.HttpLayer):
    alpn: bytes

    def __init__(self, context: Context, owner: Owner) -> None:
        in_tunnel = context.server.address is not None
        super().__init__(context, http.HTTPMode.transparent if in_tunnel else http.HTTPMode.regular)
        self.owner = owner
        self.origins: dict[Connection, Side] = {}

    @property
    def idle(self) -> bool:
        """Whether no request is under way."""
        raise NotImplementedError

    @property
    def awaits_head(self) -> bool:
        """Whether the client's next bytes must become a request's head."""
        return False

    def wants_more_from(self, peer: Connection) -> bool:
        """False while its bytes would only be queued."""
        raise NotImplementedError

    def open_side(self, context: Context) -> Side:
        raise NotImplementedError

    def takes_requests(self, origin: Connection) -> bool:
        return origin.connected

    def forget(self, origin: Connection) -> None:
        self.connections.pop(origin, None)
        self.origins.pop(origin, None)

    def get_connection(self, event: http.GetHttpConnection, *, reuse: bool = True) -> CommandGenerator[None]:
        for origin in filter(event.connection_spec_matches, self.connections):
            if origin in self.waiting_for_establishment:
                self.waiting_for_establishment[origin].append(event)
                return
            if self.takes_requests(origin):
                found = http.GetHttpConnectionCompleted(event, (origin, None))
                yield from self.event_to_child(self.command_sources.pop(event), found)
                return
        context = self.context.fork()
        # With `sni` set, the origin's certificate is checked against the name that was judged.
        context.server = Server(address=event.address, via=event.via, sni=event.address[0], alpn_offers=[self.alpn])
        tls = OriginTls(context) if event.tls else None
        stack: Layer = _Dialling(context, self._open_side)
        if tls:
            tls.child_layer, stack = stack, tls
        self.connections[context.server] = stack
        self.waiting_for_establishment[context.server].append(event)
        yield from self.event_to_child(stack, events.Start())

    def _open_side(self, context: Context) -> Side:
        side = self.origins[context.server] = self.open_side(context)
        return side


class _Dialling(Layer):
    def __init__(self, context: Context, open_side: Callable[[Context], Layer]) -> None:
        super().__init__(context)
        self._open_side = open_side
        self._side: Layer | None = None

    def _handle_event(self, event: events.Event) -> CommandGenerator[None]:
        if self._side:
            yield from self._side.handle_event(event)
        elif isinstance(event, events.Start):
            error = yield commands.OpenConnection(self.context.server)
            if not error:
                self._side = self._open_side(self.context)
                yield from self._side.handle_event(event)
            yield http.RegisterHttpConnection(self.context.server, error)


class Http1(Router[OriginSide]):
    alpn = b"http/1.1"

    def __init__(self, context: Context, owner: Owner, read_head: ReadHead, max_head: int) -> None:
        super().__init__(context, owner)
        self._client = self.connections[context.client] = ClientSide(context.fork(), owner, read_head, max_head)

    @property
    def idle(self) -> bool:
        return self._client.between_requests

    @property
    def awaits_head(self) -> bool:
        return self.idle

    def wants_more_from(self, peer: Connection) -> bool:
        waits = self.command_sources  # For a hook, or for a connection.
        if peer is self.context.client:
            return not (waits or self._client.overfull)
        if peer in self.origins and len(self.origins[peer].buf) > _MAX_RESPONSE_HEAD:
            self.owner.origin_broke()
        return not any(isinstance(command, commands.StartHook) for command in waits)

    def open_side(self, context: Context) -> OriginSide:
        return OriginSide(context)

    def _handle_event(self, event: events.Event) -> CommandGenerator[None]:
        if isinstance(event, LastWords):
            yield from self._client.say(http_response(event.decision))
        else:
            yield from super()._handle_event(event)
