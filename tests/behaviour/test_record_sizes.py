"""The TLS records that a sandbox reads do not show whether its guess begins a secret."""

import secrets
from queue import Queue

import pytest

from tests.lab import wire
from tests.lab.origins import server_context
from tests.lab.process import rule
from tests.lab.waiting import PATIENCE

pytestmark = pytest.mark.also("mitmdump")

HOST, RECORD, RECORDS = "allowed.test", 2**14, 3


def test_a_guess_at_the_end_of_each_record_changes_no_size(prepare, tcp):
    secret, to_send = secrets.token_hex(16), Queue()

    def serve(sock):
        """Each record is sent when the one before has come through, so the proxy reads them one by one."""
        while sock.recv(2**16):
            for _ in range(RECORDS):
                sock.sendall(to_send.get(timeout=PATIENCE))

    origin = tcp(serve, tls=server_context(HOST))
    proxy = prepare([rule(HOST, origin.port, credential={"secret": "key"})])
    (proxy.folder / "secrets.yaml").write_text("secrets: {key: {env: KEY}}")
    proxy.environment["KEY"], proxy.settings["secrets"] = secret, proxy.folder / "secrets.yaml"
    head = b"HTTP/1.1 200 OK\r\nContent-Length: 00000\r\n\r\n"
    head = head.replace(b"00000", b"%d" % (RECORD * RECORDS - len(head)))

    def sizes_for(guess):
        """A read of an SSL socket returns one record. A stall of the test lets a tail go, so take the best of three."""
        pieces = [start + guess.encode().rjust(RECORD - len(start), b".") for start in (head, b"", b"")]
        runs = []
        for _ in range(3):
            sock.sendall(wire.request("/", HOST))
            records = []
            for piece in pieces:
                to_send.put(piece)
                records.append(sock.recv(2**16))
            while sum(map(len, records)) < RECORD * RECORDS:
                records.append(sock.recv(2**16))
            assert b"".join(records) == b"".join(pieces)
            runs.append(tuple(map(len, records)))
        return max(runs, key=runs.count)

    with proxy.start().tls(HOST, origin.port, inspected=True) as sock:
        sizes = {sizes_for(guess) for guess in ("z" * 8, secret[:1], secret[:8], secret[:8] + "z", secret[:-1])}
    assert len(sizes) == 1
