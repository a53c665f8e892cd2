"""The proxy's listener without sockets: a client sends given bytes, and a gate only records the request."""

from contextlib import suppress
from types import SimpleNamespace

from egressgate.proxy.http.refusals import http_response
from egressgate.proxy.listeners.client import Client
from egressgate.proxy.listeners.proxy_port import ProxyListener
from egressgate.proxy.policy.decision import Decision, Reason, Refused
from egressgate.proxy.server.settings import Settings


class ScriptedClient(Client):
    def __init__(self, data, packet_size):
        self.received, self.refusal_format = bytearray(), http_response
        self.unsent, self._packet_size = bytearray(data), packet_size

    async def read_more(self, deadline=None, *, soon=True):
        packet = self.unsent[: self._packet_size]
        del self.unsent[: self._packet_size]
        self.received += packet
        return bool(packet)

    async def send(self, data):
        pass


class RefusingGate:
    limits = Settings(max_head=2048)
    asked = None

    async def admit_tunnel(self, connection, request):
        self.asked = request
        raise Refused(Decision.refusal(Reason.DEFAULT_DENY, "", request.destination))

    def refuse(self, connection, why, destination=None):
        return Refused(why if isinstance(why, Decision) else Decision.refusal(*why, destination))


class _TunnelsOnly(ProxyListener):
    async def _serve_request(self, preface, connection, client):
        pass


def ask_for_tunnel(data, packet_size):
    """Return the request that reached the gate and the bytes left for its tunnel, or None."""
    gate, client = RefusingGate(), ScriptedClient(data, packet_size)
    try:
        with suppress(StopIteration):  # Nothing in it waits, so one step runs it to its end.
            _TunnelsOnly(gate, None, None)(SimpleNamespace(via=None), client).send(None)
    except Refused as refused:
        _check_refusal(client, refused.decision)
    return gate.asked and (gate.asked, bytes(client.received + client.unsent))


def _check_refusal(client, decision):
    assert client.refusal_format(decision)
    assert http_response(decision).partition(b"\r\n\r\n")[0].count(b"\n") == 6, "a header was injected"
