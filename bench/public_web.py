"""What a public rule costs when every name is new, and what taints cost a request."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import count, islice
from pathlib import Path

from bench import results
from bench.loads import Loads, Sample, take_turns
from bench.network import CLEARTEXT_PORT, INSPECTED_HOST, INSPECTED_PORT, PUBLIC_DOMAIN
from bench.proxies import BASELINE, OURS, SQUID, Contender, Running
from bench.results import Race
from egressgate.netpolicy.docker.deployment import Deployment

_HOSTS, _WITH_TAINTS = 10_000, 0.95
_POLICY = f"""egress:
  identity: required
  allow:
    - {{host: "*", public: true, ports: [{INSPECTED_PORT}, {CLEARTEXT_PORT}], requests: ["GET /v1/**"]}}
    - {{host: {INSPECTED_HOST}, port: {INSPECTED_PORT}, resolves_to: [127.0.0.1], requests: ["GET /v1/**"], %s}}
"""


def measure(ours: Contender, loads: Loads, folder: Path, rounds: int, seconds: float) -> tuple[list[str], bool]:
    """Return the results, and whether taints cost no more than they may."""
    contenders = [
        replace(ours, policy=_POLICY % "taint: private"),
        replace(ours, name=BASELINE, policy=_POLICY % "purpose: no taint"),
        Contender(SQUID),
    ]
    with ExitStack() as stack:
        tainting, plain, squid = (stack.enter_context(each.running(folder)) for each in contenders)
        for proxy in (tainting, plain):
            asked = {"agent": "bench", "principal": "bench", "address": "127.0.0.1", "ttl": 86400}
            Deployment.find(state_dir=str(folder / proxy.name)).admin.call("POST", "tokens", asked)
        hosts = Race("connections", 16, f"New inspected connections a second, over {_HOSTS:,} hosts")
        ways = {OURS: _to_new_hosts(loads, plain), SQUID: _to_new_hosts(loads, squid)}
        hosts.samples = take_turns("hosts", ways, rounds, seconds)
        requests = Race("requests", 16, "")
        ways = {each.name: partial(loads.measure, "requests", 16, each) for each in (tainting, plain)}
        requests.samples = take_turns("taints", ways, rounds, seconds)
    ratio = requests.speed_up(OURS, over=BASELINE)
    verdict = f"A tainted agent's requests run at {ratio:.2f} of the rate with no taints (at least {_WITH_TAINTS})."
    return [*results.table([hosts]), "", verdict + " **Missed**" * (ratio < _WITH_TAINTS)], ratio >= _WITH_TAINTS


def _to_new_hosts(loads: Loads, proxy: Running) -> Callable[[float], Sample]:
    """No turn repeats a host, so each connection needs a lookup and a certificate."""
    names: Iterator[str] = (f"site-{number}.{PUBLIC_DOMAIN}" for number in count())
    return lambda seconds: loads.measure("connections", 16, proxy, seconds, hosts=list(islice(names, _HOSTS)))
