"""The ports for clients that know no proxy: 443 and 80, and those that the policy's rules `listen` on."""

from collections.abc import Iterable, Mapping
from contextlib import ExitStack

from egressgate.proxy.gate.gate import Gate
from egressgate.proxy.listeners.acceptor import Acceptor, Conversation
from egressgate.proxy.listeners.transparent import HTTP_PORT, TLS_PORT, TransparentListener
from egressgate.proxy.net.endpoints import Endpoint
from egressgate.proxy.net.ports import bind
from egressgate.proxy.policy.destination import Address
from egressgate.proxy.policy.policy import Policy


class TransparentPorts:
    def __init__(self, gate: Gate, direct: TransparentListener) -> None:
        self._gate = gate
        self._direct = direct
        self._open: dict[int, Acceptor] = {}
        self._host = ""
        self.address: Address | None = None
        """Where ports 443 and 80 are open, if they are."""

    @property
    def endpoints(self) -> list[Endpoint]:
        return [Endpoint(self._host, port) for port in sorted(self._open)]

    def open_web(self, address: Address) -> None:
        self._host = str(address)
        self._open_all({TLS_PORT: self._direct.tls, HTTP_PORT: self._direct.http}, "--direct")
        self.address = address

    def open_forwards(self, host: str) -> None:
        """On `host`, unless the web ports are open: then beside them, where the DNS stub sends clients."""
        self._host = str(self.address or host)
        self.follow(self._gate.policy)

    def follow(self, policy: Policy) -> None:
        if not self._gate.connections.draining:
            new = dict.fromkeys(policy.forwards.keys() - self._open.keys(), self._direct.forwarded)
            self._open_all(new, "the rule's `listen`")
            self._close(self._open.keys() - policy.forwards.keys() - {TLS_PORT, HTTP_PORT})

    def close(self) -> None:
        self._close(list(self._open))

    def _open_all(self, doors: Mapping[int, Conversation], setting: str) -> None:
        """All of them, or none."""
        with ExitStack() as on_failure:
            sockets = {port: on_failure.enter_context(bind(Endpoint(self._host, port), setting)) for port in doors}
            on_failure.pop_all()
        for port, listener in sockets.items():
            self._gate.services.local_addresses.listening_on(Endpoint(self._host, port))
            self._open[port] = Acceptor(self._gate, doors[port])
            self._open[port].listen(listener)

    def _close(self, ports: Iterable[int]) -> None:
        for port in ports:
            self._open.pop(port).close()
            self._gate.services.local_addresses.no_longer_on(Endpoint(self._host, port))
