"""A Redis that loses answers, answers slowly, holds a damaged entry or comes back old opens nothing."""

import signal
import time

import pytest
import redis as client

from tests.lab.waiting import eventually


def listed(proxy, route):
    return proxy.call(route, method="GET").json()[route]


@pytest.mark.parametrize(
    ("route", "body", "sent"),
    [
        ("halts/lift", {"agent": "halted"}, b"halt halted"),
        ("tokens", {"agent": "new", "principal": "the-bearer"}, b"the-bearer"),
        ("admins", {"name": "the-admin", "scopes": ["all"]}, b"the-admin"),
    ],
)
def test_an_opening_that_was_refused_for_a_lost_answer_acts_nowhere(start, redis, network, route, body, sent):
    proxy = start(store=network.url)
    proxy.call("halts", agent="halted")
    network.cut_after = sent
    assert proxy.call(route, **body).json()["error"].endswith("This was not done.")
    proxy.stop(signal.SIGKILL)
    other = start(store=redis.url)
    assert [len(listed(other, each)) for each in ("halts", "tokens", "admins")] == [1, 0, 0]


@pytest.mark.parametrize("lost", ["cut_before", "cut_after"])
def test_an_opening_that_others_may_have_seen_is_completed_and_yields_to_a_later_halt(start, redis, network, lost):
    proxy, other = start(store=network.url), start(store=redis.url)
    for agent in ("lifted", "again"):
        proxy.call("halts", agent=agent)
        setattr(network, lost, f"\r\nhalt {agent}\r\n".encode())  # Only the second of its two writes has this.
        assert proxy.call("halts/lift", agent=agent).status_code == 200
        assert (network.is_cut, proxy.admin("/readyz").status_code) == (True, 503)
        if agent == "again":
            other.call("halts", agent=agent)
        network.is_cut = False
        eventually(lambda: proxy.admin("/readyz").status_code == 200)
    assert [[halt["agent"] for halt in listed(each, "halts")] for each in (proxy, other)] == [["again"]] * 2


def test_a_proxy_that_switches_to_redis_takes_its_halts_along_once(start, redis, allow, outcome):
    proxy = start(allow)
    proxy.call("halts")
    proxy.stop()
    proxy.settings["store"] = redis.url
    assert (outcome(proxy.start()), outcome(start(allow, store=redis.url))) == ("halted", "halted")
    proxy.call("halts/lift")
    proxy.stop()
    assert outcome(proxy.start()) == "allowed"


def test_readiness_fails_for_an_unsaved_halt_and_not_for_an_outage_alone(start, network):
    proxy = start(store=network.url)
    network.is_cut = True
    eventually(lambda: not proxy.metric("egress_store_ok"))
    assert proxy.admin("/readyz").status_code == 200
    assert (proxy.call("halts").status_code, proxy.admin("/readyz").status_code) == (503, 503)
    network.is_cut = False
    eventually(lambda: proxy.admin("/readyz").status_code == 200)


def test_an_answer_that_never_ends_is_given_up(start, network):
    proxy = start(store=network.url)
    network.drips_once = True
    eventually(lambda: not proxy.metric("egress_store_ok"))
    eventually(lambda: proxy.metric("egress_store_ok"))
    assert proxy.call("halts").status_code == 200


def test_an_answer_that_is_too_large_is_given_up(start, redis):
    proxy = start(store=redis.url, prelude="from egressgate.proxy.access.store import redis; redis._MAX_ANSWER = 2**20")
    with client.from_url(redis.url).pipeline() as both:
        both.hset("{egressgate}:entries", "a b", "1 " + "x" * 2**21).zadd("{egressgate}:changes", {"a b": 99}).execute()
    eventually(lambda: "too large" in proxy.output)


def test_a_damaged_entry_does_not_keep_a_later_halt_from_a_replica(start, redis, allow, outcome):
    proxy, server = start(allow, store=redis.url), client.from_url(redis.url)
    with server.pipeline() as both:
        for at, (name, text) in enumerate({"token damaged": "{", "halt *": '{"actor":"a","since":1.0}'}.items()):
            both.hset("{egressgate}:entries", name, f"1 {text}").zadd("{egressgate}:changes", {name: 1000 + at})
        both.execute()
    eventually(lambda: outcome(proxy) == "halted")


def test_a_snapshot_older_than_the_deletions_brings_no_token_back(start, redis, allow, outcome):
    short_memory = "from egressgate.proxy.access.store import redis; redis._DELETIONS_KEPT = 2"
    proxy = start(allow, store=redis.url, prelude=short_memory)
    admin = proxy.call("admins", name="leaver", scopes=["all"]).json()["token"]
    kept, released, revoked = map(proxy.login, ("kept", "released", "revoked"))
    client.from_url(redis.url).save()
    proxy.call("admins/leaver", method="DELETE")
    time.sleep(2.5)  # The replica forgets this deletion before the outage, and the next one during it.
    proxy.call("tokens/revoke", agent="released", release=True)
    proxy.call("tokens/revoke", agent="revoked")
    redis.close()
    eventually(lambda: not proxy.metric("egress_store_ok"))
    time.sleep(2)  # It is now also too long since the replica was in touch for it to write everything back.
    redis.start()
    eventually(lambda: proxy.metric("egress_store_ok") and listed(proxy, "tokens"))
    for each in (proxy, start(allow, store=redis.url)):
        assert [outcome(each, login) for login in (kept, released, revoked)] == ["allowed", "bad_token", "bad_token"]
        assert each.call("whoami", admin, "GET").status_code == 401
