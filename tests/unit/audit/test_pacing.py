"""Hours of traffic on a clock of the test's own, against a log of 50 MB."""

import asyncio
import heapq
from collections import Counter

import pytest

from egressgate.proxy.audit import shares as sharing
from egressgate.proxy.audit.journal import LogLimiter
from egressgate.proxy.audit.shares import Shares

CAPACITY, HOUR = 50 * 10**6, 3600


def simulate(clients, size=1100, hours=2.5):
    """Each client has a start, and a pause between its requests. Return the fullest hour, and who ever waited."""
    now, reviewed = 0, 0
    shares, line, written, waited = Shares(CAPACITY, lambda: now), bytes(size), Counter(), set()
    due = [(start, name, False) for name, (start, _) in clients.items()]
    heapq.heapify(due)
    while now < hours * HOUR:
        now, name, has_turn = heapq.heappop(due)
        if now >= reviewed + 1:
            reviewed = now
            shares.review()
        if not has_turn and (name, "agent") in shares.exceeded and (wait := shares.book_turn()):
            waited.add(name)
            heapq.heappush(due, (now + wait, name, True))
        else:
            shares.note({"client": name, "agent": "agent"}, line)
            written[int(now // 60)] += size
            heapq.heappush(due, (now + clients[name][1], name, False))
    return max(sum(written[minute - ago] for ago in range(60)) for minute in list(written)), waited


@pytest.mark.parametrize(("starts", "size"), [([0], 1100), ([0], 3000), ([0, 0, 0], 1100), ([0, 3000], 1100)])
def test_floods_leave_the_last_hour_in_the_log_and_slow_only_those_who_cause_them(starts, size):
    noisy = {f"noisy{number}": (start, 0.001) for number, start in enumerate(starts)}
    fullest, waited = simulate(noisy | {f"quiet{number}": (number, 60) for number in range(20)}, size)
    assert (0.5 * CAPACITY < fullest < CAPACITY, waited) == (True, set(noisy))


def test_traffic_that_fits_never_waits():
    fullest, waited = simulate({"steady": (0, 0.12), "quiet": (0, 60)})
    assert (fullest > 0.65 * CAPACITY, waited) == (True, set())


def test_only_so_many_of_a_clients_requests_wait(monkeypatch):
    monkeypatch.setattr(sharing, "_MOST_WAITING", 3)
    monkeypatch.setattr(sharing, "_LONGEST_TURN", 0.01)
    shares = Shares(1000)
    shares.note({"client": "a", "agent": "b"}, bytes(1000))

    async def crowd():
        return await asyncio.gather(*(shares.take_turn(("a", "b"), bool) for _ in range(5)))

    assert [asyncio.run(crowd()) for _ in range(2)] == [[True, True, True, False, False]] * 2


def test_past_its_share_a_clients_refusals_are_summed_once_a_minute():
    limiter, counts = LogLimiter(1000, lambda client: True), []
    refusal = {"client": "a", "agent": "b", "host": "a.test", "verdict": "deny", "reason": "default_deny"}
    written = 0
    for _ in range(60):
        written += sum(not limiter.absorbs("decision", refusal) for _ in range(50))
        counts += [summary["count"] for summary in limiter.tick()]
    assert (written, counts) == (100, [2900])
