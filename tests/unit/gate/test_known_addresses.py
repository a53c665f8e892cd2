"""A name that needs no lookup has its addresses judged just as one that had to wait for them."""

import asyncio

import pytest

from egressgate.proxy.access.store.halts import Halt
from egressgate.proxy.policy.policy import Policy
from egressgate.proxy.policy.restrictions import Halted
from tests.lab import wire
from tests.lab.embedded import HOST


@pytest.mark.parametrize("must_wait", [False, True])
@pytest.mark.parametrize(
    ("listed", "reason"), [("10.0.0.1", "private_address"), ("127.0.0.1", "explicit_deny"), ("127.0.0.1", "halted")]
)
async def test_an_address_stops_the_tunnel_of_a_name_that_is_allowed(embed, monkeypatch, must_wait, listed, reason):
    proxy = embed({"host": HOST, "port": 443, "resolves_to": [listed]})
    gate, address = proxy.gate, Halted(host="127.0.0.1")
    if reason == "halted":
        gate.store.halts.begin(address, Halt("admin", 0))
    elif reason == "explicit_deny":
        gate.enforce(Policy(gate.policy.allows, [address.as_deny()]))
    if must_wait:
        addresses = gate.services.resolver.at_hand(HOST)
        monkeypatch.setattr(gate.services.resolver, "at_hand", lambda name: ())
        monkeypatch.setattr(gate.services.resolver, "resolve", lambda name: asyncio.sleep(0, addresses))
    await proxy.send(proxy.connect(), wire.request(f"{HOST}:443", None, "CONNECT"))
    assert proxy.story == [f"deny {reason}"]
    assert proxy.origins == []
