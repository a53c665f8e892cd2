import ipaddress
import socket
import threading

from dnslib import AAAA, QTYPE, RCODE, RR, A, DNSRecord

from tests.lab.ports import free_port


class Dns:
    """A resolver that remembers every question. Names that it was not told about are at 127.0.0.1."""

    def __init__(self, host="127.0.0.1", port=0):
        self.answers = {}
        """name -> a list of addresses, "NXDOMAIN", "SERVFAIL" or "silence"."""
        self.ttl = 60
        self.questions = []
        self._socket = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
        self._socket.bind((host, port or free_port()))
        self._socket.settimeout(0.1)
        self.address = f"{host}:{self._socket.getsockname()[1]}"
        self._open = True
        threading.Thread(target=self._serve, daemon=True).start()

    @property
    def names(self):
        return {name for name, _ in self.questions}

    def lookups(self, name):
        return self.questions.count((name, "A"))

    def close(self):
        self._open = False

    def _serve(self):
        with self._socket:
            while self._open:
                try:
                    data, peer = self._socket.recvfrom(4096)
                except TimeoutError:
                    continue
                if reply := self._reply(DNSRecord.parse(data)):
                    self._socket.sendto(reply.pack(), peer)

    def _reply(self, query):
        name, kind = str(query.q.qname).lower().removesuffix("."), QTYPE[query.q.qtype]
        self.questions.append((name, kind))
        answer, reply = self.answers.get(name, ["127.0.0.1"]), query.reply()
        if answer == "silence":
            return None
        if isinstance(answer, str):
            reply.header.rcode = getattr(RCODE, answer)
            return reply
        for address in answer:
            if kind == ("A" if ipaddress.ip_address(address).version == 4 else "AAAA"):
                data = A(address) if kind == "A" else AAAA(tuple(ipaddress.ip_address(address).packed))
                reply.add_answer(RR(query.q.qname, query.q.qtype, rdata=data, ttl=self.ttl))
        return reply
