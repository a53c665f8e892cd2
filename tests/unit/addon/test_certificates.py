"""The contexts for inspected hosts: how many are kept, for how long, and that making them holds nobody up."""

import asyncio
import ssl
import threading
import time
from contextlib import suppress

import pytest

from egressgate.proxy.addon import ca
from egressgate.proxy.common.state import StateDir
from egressgate.proxy.http import tls


class Signer:
    def __init__(self, folder):
        (state := StateDir(folder)).create()
        self._authority, self.signed, self.may_sign = ca.ensure_authority(state), [], threading.Event()
        self.tls = tls.Tls(self._leaf_for, state.ca_certificate)
        self.may_sign.set()

    def _leaf_for(self, host):
        assert self.may_sign.wait(10)
        self.signed.append(host)
        return self._authority.leaf_for(host)

    def ask(self, *hosts):
        async def ask():
            return await asyncio.gather(*map(self.tls.client_context, hosts))

        return asyncio.run(ask())


@pytest.fixture
def signer(tmp_path):
    return Signer(tmp_path / "state")


def test_clients_that_come_together_share_one_certificate(signer):
    assert (len(set(signer.ask(*["a.test"] * 20))), signer.signed) == (1, ["a.test"])


def test_only_the_newest_are_kept(signer, monkeypatch):
    monkeypatch.setattr(tls, "MOST_CONTEXTS", 2)
    for host in "abcbca":
        signer.ask(f"{host}.test")
    assert signer.signed == ["a.test", "b.test", "c.test", "a.test"]


def test_each_is_made_again_the_next_day(signer, monkeypatch):
    signer.ask("a.test")
    tomorrow = time.time() + 86400
    monkeypatch.setattr(time, "time", lambda: tomorrow)
    signer.ask("a.test")
    assert signer.signed == ["a.test"] * 2


@pytest.mark.parametrize(("version", "made"), [(ssl.TLSVersion.TLSv1_2, 3), (ssl.TLSVersion.TLSv1_3, 1)])
def test_sessions_do_not_pile_up_in_one(signer, monkeypatch, version, made):
    monkeypatch.setattr(tls, "_MOST_SESSIONS", 4)
    theirs = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    theirs.check_hostname, theirs.verify_mode, theirs.maximum_version = False, ssl.CERT_NONE, version
    for _ in range(10):
        (ours,), up, down = signer.ask("a.test"), ssl.MemoryBIO(), ssl.MemoryBIO()
        client, server = theirs.wrap_bio(down, up), ours.wrap_bio(up, down, server_side=True)
        for step in [client.do_handshake, server.do_handshake] * 2 + [server.unwrap]:
            with suppress(ssl.SSLWantReadError):
                step()
        assert ours.session_stats()["number"] <= 4
    assert len(signer.signed) == made


def test_a_failure_is_not_kept(signer, monkeypatch):
    with monkeypatch.context() as broken:
        broken.setattr(tls.os, "pipe", lambda: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            signer.ask("a.test")
    assert signer.ask("a.test") == signer.ask("a.test")


def test_a_known_host_and_the_origins_do_not_wait_for_a_burst_of_new_hosts(signer):
    async def scenario():
        known = await signer.tls.client_context("known.test")
        signer.may_sign.clear()
        burst = asyncio.gather(*(signer.tls.client_context(f"{number}.test") for number in range(20)))
        await asyncio.sleep(0)
        assert await signer.tls.client_context("known.test") is known
        assert (await signer.tls.origin_context("known.test", [tls.HTTP1])).check_hostname
        assert signer.signed == ["known.test"]
        signer.may_sign.set()
        assert len(set(await burst)) == 20

    asyncio.run(scenario())
