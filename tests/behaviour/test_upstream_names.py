"""An upstream proxy is not asked for a name that would lead to itself, or to its cloud's metadata service."""

import pytest

from egressgate.proxy.policy.addresses import METADATA_NAMES, AddressKind, classify, well_known_addresses

pytestmark = pytest.mark.also("mitmdump")


def test_the_upstreams_own_loopback_is_refused(start, tcp):
    upstream = tcp()
    proxy = start(["localhost:443", "a.localhost:443"], upstream=f"http://127.0.0.1:{upstream.port}")
    assert {proxy.connect(f"{name}:443").outcome for name in ("localhost", "a.localhost")} == {(403, "private_address")}
    assert upstream.connections == 0


def test_a_metadata_name_is_judged_as_a_metadata_address():
    assert {classify(*well_known_addresses(name)) for name in METADATA_NAMES} == {AddressKind.METADATA}
    assert well_known_addresses("notlocalhost") == ()
