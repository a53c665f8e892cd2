"""The sandboxes' resolver. An allowed name is at the proxy's own address, and no other name exists.

It has no upstream, so a query cannot carry data out. Every query is recorded.
"""

import asyncio
import socket
from contextlib import suppress

import dns.exception
import dns.flags
import dns.message
import dns.opcode
import dns.rcode
import dns.rdataclass
import dns.rdatatype
import dns.rrset

from egressgate.proxy.gate.connection import Connection, client_address
from egressgate.proxy.gate.gate import Gate, admit_query, refuse_query
from egressgate.proxy.listeners.client import Client
from egressgate.proxy.listeners.preface import ClientClosed, PrefaceReader
from egressgate.proxy.listeners.transparent import HTTP_PORT, TLS_PORT
from egressgate.proxy.policy.destination import Address

_HEADER = 12
_MAX_QUERY = 1232
_BATCH = 16
_TTL = 60


class DnsStub:
    def __init__(self, gate: Gate, address: Address | None = None) -> None:
        """With no `address` at which direct clients are taken, no name exists."""
        self._gate = gate
        self._address = address

    def listen(self, udp: socket.socket) -> None:
        udp.setblocking(False)
        asyncio.get_running_loop().add_reader(udp, self._read_datagrams, udp)

    async def over_tcp(self, connection: Connection, client: Client) -> None:
        """One query to a connection, which resolvers accept."""
        client.refusal_format = None
        with suppress(ClientClosed):
            preface = PrefaceReader(self._gate, connection, client)
            await preface.until_head(lambda data: len(data) >= 2 + min(int.from_bytes(data[:2]), _MAX_QUERY))
            size = min(int.from_bytes(client.received[:2]), _MAX_QUERY)
            if answer := self._answer(connection.client, client.take()[2 : 2 + size]):
                await client.send(len(answer).to_bytes(2) + answer)

    def _read_datagrams(self, udp: socket.socket) -> None:
        with suppress(OSError):
            for _ in range(_BATCH):  # Bounded, so that a flood leaves the loop time for other clients.
                query, peer = udp.recvfrom(_MAX_QUERY)
                if answer := self._answer(client_address(peer[0]), query):
                    udp.sendto(answer, peer)

    def _answer(self, client: str, wire: bytes) -> bytes | None:
        try:
            query = dns.message.from_wire(wire, question_only=True, ignore_trailing=True)
            if query.flags & dns.flags.QR or query.opcode() != dns.opcode.QUERY or len(query.question) != 1:
                raise dns.exception.FormError
        except (dns.exception.DNSException, ValueError):
            refuse_query(self._gate, client, None, None)
            # Never answer an answer: two servers could keep each other busy for ever.
            return None if len(wire) < _HEADER or wire[2] & 0x80 else _format_error(wire)
        question = query.question[0]
        name = question.name.to_text(omit_final_dot=True).lower()
        kind, response = (
            dns.rdatatype.to_text(question.rdtype),
            dns.message.make_response(query, recursion_available=True),
        )
        if self._address is None or question.rdclass != dns.rdataclass.IN:
            refuse_query(self._gate, client, name, kind)
            response.set_rcode(dns.rcode.NXDOMAIN)
        elif not admit_query(self._gate, client, name, kind, (TLS_PORT, HTTP_PORT)):
            response.set_rcode(dns.rcode.NXDOMAIN)
        elif kind == ("A" if self._address.version == 4 else "AAAA"):  # Of any other kind, the name has no record.
            response.answer.append(dns.rrset.from_text(question.name, _TTL, "IN", kind, str(self._address)))
        return response.to_wire()


def _format_error(query: bytes) -> bytes:
    return query[:2] + (dns.flags.QR | dns.rcode.FORMERR).to_bytes(2) + bytes(_HEADER - 4)
