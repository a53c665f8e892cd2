import select
import socket
import subprocess
import time
from contextlib import suppress

from tests.lab.needs import need_programs
from tests.lab.origins import CA, Tcp
from tests.lab.process import free_port
from tests.lab.waiting import eventually

PASSWORD = "p@ss/word"


class Redis:
    """A real server with a password. It saves only when it is told to."""

    def __init__(self, folder, tls=False):
        need_programs("redis-server")
        self.folder, self.port = folder, free_port()
        self.url = f"redis{'s' * tls}://:p%40ss%2Fword@127.0.0.1:{self.port}/1"
        self._flags = [
            "--bind",
            "127.0.0.1",
            "--save",
            "",
            "--requirepass",
            PASSWORD,
            "--port",
            0 if tls else self.port,
        ]
        if tls:
            CA.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem := folder / "redis.pem")
            self._flags += ["--tls-port", self.port, "--tls-cert-file", pem, "--tls-key-file", pem]
            self._flags += ["--tls-auth-clients", "no"]
        self.start()

    def start(self):
        def listening():
            with suppress(OSError), socket.create_connection(("127.0.0.1", self.port)):
                return True

        command = ["redis-server", *map(str, self._flags)]
        self.process = subprocess.Popen(command, cwd=self.folder, stdout=subprocess.DEVNULL)
        eventually(listening)

    def close(self):
        self.process.kill()
        self.process.wait()


class Wire(Tcp):
    """The network between a proxy and its Redis, which a test can break or lead to another server."""

    def __init__(self, redis):
        self.redis, self.is_cut, self.cut_after = redis, False, None
        """Once `cut_after` has been sent, the server gets that request, but its answer is lost."""
        self.cut_before = None
        """The request that holds this never gets there."""
        self.drips_once = False
        """If this is set, the next request is answered a byte at a time, for a minute."""
        super().__init__(self._carry)
        self.url = redis.url.replace(f":{redis.port}/", f":{self.port}/")

    def _carry(self, client):
        with socket.create_connection(("127.0.0.1", self.redis.port)) as server:
            other = {client: server, server: client}
            while ready := select.select(list(other), [], [], 60)[0]:
                if not (data := ready[0].recv(2**20)) or self.is_cut:
                    return
                if ready[0] is client and self.cut_before and self.cut_before in data:
                    self.is_cut, self.cut_before = True, None
                    return
                if ready[0] is client and self.drips_once:
                    self.drips_once = False
                    for piece in (b"$1000\r\n", *[b"x"] * 600):
                        client.sendall(piece)
                        time.sleep(0.1)
                other[ready[0]].sendall(data)
                if ready[0] is client and self.cut_after and self.cut_after in data:
                    server.recv(1)
                    self.is_cut, self.cut_after = True, None
                    return
