"""The tests' own ports cannot collide."""

import json
import socket
import subprocess
import sys
from contextlib import closing

import pytest

from tests.lab.dns import Dns
from tests.lab.ports import BLOCK, free_port
from tests.lab.process import ROOT

TAKE_ALL = "from tests.lab.ports import *; print([free_port() for _ in range(2 * len(BLOCK))], flush=True); input()"


def test_processes_that_run_together_never_get_the_same_port(cleanup):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    others = [
        cleanup.enter_context(subprocess.Popen([sys.executable, "-c", TAKE_ALL], cwd=ROOT, **pipes)) for _ in "ab"
    ]
    taken = [set(BLOCK), *(set(json.loads(other.stdout.readline())) for other in others)]
    assert len(set.union(*taken)) == sum(map(len, taken))


@pytest.mark.parametrize("kind", [socket.SOCK_STREAM, socket.SOCK_DGRAM], ids=["tcp", "udp"])
def test_a_port_that_is_in_use_on_any_address_is_passed_over(kind):
    with socket.socket(type=kind) as sock:
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        sock.bind(("127.0.0.2", port := free_port()))
        if kind == socket.SOCK_STREAM:
            sock.listen()
        assert port not in {free_port() for _ in BLOCK}
    assert port in {free_port() for _ in BLOCK}


def test_origins_resolvers_and_proxies_take_their_ports_from_the_block(start, tcp):
    proxy = start(dns_listen="127.0.0.1:0")
    with closing(Dns()) as resolver:
        ports = [int(address.rpartition(":")[2]) for address in (proxy.dns, resolver.address)]
    assert {proxy.port, proxy.admin_port, tcp(host="127.0.0.2").port, *ports} <= set(BLOCK)


def test_the_proxy_still_takes_port_0_and_says_what_it_got(start):
    proxy = start(arguments=["--listen=127.0.0.1:0", "--admin=127.0.0.1:0"])
    assert not {proxy.port, proxy.admin_port} & set(BLOCK)
    assert (proxy.connect("other.test:443").status, proxy.admin("/readyz").status_code) == (403, 200)
