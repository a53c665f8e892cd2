"""The ledger by itself: its bound, that nobody waits for good, and that all comes back."""

import asyncio
import random
import threading

import pytest

from egressgate.proxy.common.limits import ConnectionLimits
from egressgate.proxy.gate.ledger import Account, Ledger

MiB = 2**20


def ledger_of(max_held):
    return Ledger(8 * MiB, max_held, ConnectionLimits(1, 1, 1, 1, 1, max_client_connections=8, max_connections=12))


async def turns(count=5):
    for _ in range(count):
        await asyncio.sleep(0)


@pytest.mark.parametrize("seed", range(20))
def test_requests_that_grow_in_any_order_all_finish_within_the_bound(seed):
    chance, ledger, clients, requests, totals = random.Random(seed), ledger_of(16 * MiB), 6, 60, []

    async def request(account):
        try:
            for _ in range(chance.randrange(12)):
                await account.take(size := chance.choice([100, 2**14, 2**16, 2**19, MiB]))
                totals.append(ledger.held)
                await turns(chance.randrange(3))
                account.give_back(size * (chance.random() < 0.2))
        finally:
            account.close()

    async def main():
        tasks = [asyncio.create_task(request(Account(ledger.share_of(each % clients)))) for each in range(requests)]
        for task in chance.sample(tasks, 10):
            await turns(2)
            task.cancel()
        await turns(2000)
        assert all(task.done() for task in tasks)

    asyncio.run(main())
    assert 16 * MiB < max(totals) <= 16 * MiB + 11 * MiB + clients * MiB + requests * 2**15
    assert (ledger.held, ledger.charged, ledger.waiting) == (0, 0, {})


def test_an_idle_stream_that_filled_a_share_holds_up_no_body():
    async def main():
        share = ledger_of(16 * MiB).share_of("client")
        first, second, stream = Account(share), Account(share), Account(share)
        for account, count in ((first, 2 * MiB), (second, 2 * MiB), (stream, 2**17)):
            await account.take(count)
        assert (first.try_to_take(MiB), first.try_to_take(2 * MiB), second.try_to_take(MiB)) == (True, True, False)
        waiting = asyncio.create_task(second.take(MiB))
        await turns()
        first.close()
        await turns()
        assert waiting.done()

    asyncio.run(main())


def test_a_full_ledger_still_has_room_for_small_requests_and_light_clients():
    ledger = ledger_of(16 * MiB)
    heavy, light = ledger.share_of("heavy"), ledger.share_of("light")
    assert Account(heavy).try_to_take(20 * MiB)
    assert [Account(heavy).try_to_take(count) for count in (2**15, 2**16)] == [True, False]
    assert light.take_spare(2**16)
    light.give_back(2**16)
    assert [Account(light).try_to_take(count) for count in (2 * MiB, MiB)] == [False, True]
    assert not light.take_spare(2**16)


def test_what_a_thread_is_reading_stays_counted_after_its_request_has_ended():
    ledger, has_begun, may_end = ledger_of(16 * MiB), threading.Event(), threading.Event()

    async def main():
        account = Account(ledger.share_of("client"))
        await account.take(MiB)
        task = asyncio.create_task(account.run(lambda: has_begun.set() or may_end.wait(20), is_quick=False))
        await asyncio.to_thread(has_begun.wait)
        task.cancel()
        await turns()
        account.close()
        del account, task
        following = asyncio.create_task(Account(ledger.share_of("client")).run(may_end.is_set, is_quick=False))
        assert await Account(ledger.share_of("other")).run(lambda: ledger.held, is_quick=False) == MiB
        may_end.set()
        assert (await following, ledger.held) == (True, 0)

    asyncio.run(main())


def test_sockets_are_limited_for_each_client_and_for_all():
    ledger = ledger_of(MiB)
    first, second = ledger.share_of("first"), ledger.share_of("second")
    assert [share.take_socket() for share in (first, first, first, second, second)] == [True, True, False, True, False]
    first.give_back_socket()
    assert second.take_socket()
