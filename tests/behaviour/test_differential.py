"""What works directly works inspected: the same seeded exchanges go both ways, and both ends must see the same."""

import os
import random
from contextlib import closing

import pytest

from tests.lab.endpoints import PAIRS
from tests.lab.exchanges import Stage, exchanges
from tests.lab.http2 import HOST
from tests.lab.process import rule

pytestmark = pytest.mark.also("mitmdump", long=True)

SEED = os.environ.get("DIFFERENTIAL_SEED", "0")
ROUNDS = int(os.environ.get("DIFFERENTIAL_ROUNDS", "1"))
OLD_PAIRS = [("1.0", "1.1"), ("1.0", "2"), ("1.1", "1.0"), ("2", "1.0")]


def test_the_direct_leg_delivers_its_script_and_looks_the_same_in_both_versions(cleanup):
    stages = [cleanup.enter_context(closing(Stage(version, version))) for version in ("1.1", "2")]
    for exchange in exchanges(random.Random(SEED), "1.1", "2", ROUNDS):
        first, second = (stage.play(exchange) for stage in stages)
        assert first == second, exchange
        is_cut, sizes = exchange.kind.startswith(("origin", "client")), exchange.response.sizes
        expected = (False, sizes[0], {}) if is_cut else (True, sum(sizes), dict(exchange.response.trailers))
        assert (first["client"]["ended"], first["client"]["size"], first["client"]["trailers"]) == expected, exchange


@pytest.mark.parametrize(("client", "origin"), PAIRS + OLD_PAIRS)
def test_both_ends_see_what_they_would_see_directly(start, cleanup, client, origin):
    """A client cannot reach an origin of the other major version directly, so that leg's origin speaks its own."""
    direct_origin = origin if (client == "2") == (origin == "2") else "2" if client == "2" else "1.1"
    direct, inspected = (cleanup.enter_context(closing(Stage(client, each))) for each in (direct_origin, origin))
    proxy = start([rule(HOST, inspected.origin.port, requests=["* /**"])])
    for exchange in exchanges(random.Random(f"{SEED} {client} {origin}"), client, origin, ROUNDS):
        print(exchange)
        assert inspected.play(exchange, proxy) == direct.play(exchange)
    assert "Traceback" not in proxy.stop_and_read()
