"""A refund gives back only what its own request reserved."""

import time

import msgspec
import pytest

from egressgate.proxy.access.store.budgets import Budgets, SharedBudgets, Spending
from egressgate.proxy.access.store.sqlite import SqliteDatabase
from egressgate.proxy.access.store.writer import StoreWriter
from egressgate.proxy.policy.terms import Rate


@pytest.fixture
def clock(monkeypatch):
    now = [1000.0]
    monkeypatch.setattr(time, "time", lambda: now[0])
    return now


@pytest.fixture(params=["own", "shared"])
def budget(request, tmp_path, clock):
    writer = StoreWriter(SqliteDatabase(tmp_path / "store.sqlite", lambda: None))
    budgets = Budgets(writer) if request.param == "own" else SharedBudgets(writer, "replica", writer.save)
    return budgets.of("agent", "rule", "tokens", Rate(10_000, 6))


@pytest.mark.parametrize(("used", "left"), [(0, 3000), (9000, 3000), (9500, 2500)])
def test_a_call_that_outlasts_the_period_gives_back_nothing_of_later_spending(budget, clock, used, left):
    slow = budget.reserve(9000)
    clock[0] += 7
    budget.take(7000)
    slow.settle(used)
    assert budget.left() == left


def test_a_refund_does_not_make_later_spending_expire_early(budget, clock):
    first = budget.reserve(5000)
    clock[0] += 4
    budget.take(5000)
    first.settle(0)
    assert budget.left() == 5000
    clock[0] += 3
    assert budget.left() == 5000


def test_a_refund_frees_no_room_that_a_larger_reservation_needs(budget):
    small, large = budget.reserve(5000), budget.reserve(100_000)
    small.settle(10)
    assert budget.left() == 0
    large.settle(90)
    assert budget.left() == 9900


def test_a_ledger_with_the_largest_amount_that_0_2_0_could_save_can_grow_and_be_saved():
    amount = "9" * 4300
    ledger = msgspec.json.decode(f'{{"seconds":60.0,"slots":[[0.0,{amount}]],"total":{amount}}}', type=Spending)
    ledger.add(1, 0)
    assert 10**15 < msgspec.json.decode(msgspec.json.encode(ledger))["total"] < 2**63
