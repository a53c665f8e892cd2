import asyncio
import os
from pathlib import Path

from egressgate.proxy.net import resolver
from egressgate.proxy.net.endpoints import parse_endpoint
from egressgate.proxy.net.resolver import HostsFile


def test_old_answers_are_forgotten_by_the_library_too_and_no_lookup_is_lost(dns, monkeypatch):
    monkeypatch.setattr(resolver, "_MAX_NAMES", 10)
    monkeypatch.setattr(resolver, "_LOOKUPS_PER_CHANNEL", 10)
    dns.ttl = 3600

    async def resolve_many():
        names = resolver.Resolver([parse_endpoint(dns.address)], HostsFile(Path(os.devnull)), 20)
        await names.resolve("first.test")
        answers = await asyncio.gather(*(names.resolve(f"host-{number}.test") for number in range(35)))
        await names.resolve("first.test")
        await names.close()
        return answers

    assert {str(address) for answer in asyncio.run(resolve_many()) for address in answer} == {"127.0.0.1"}
    assert dns.lookups("first.test") == 2
