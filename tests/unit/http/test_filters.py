"""What a filter can do, shown with the one in docs/development.md and a few others."""

import re
from types import SimpleNamespace

import pytest
from egressgate.proxy.http.events import CLIENT
from egressgate.proxy.http.http1.client import Http1Client

from egressgate.proxy.http import events
from egressgate.proxy.http.filters.base import Filter, Later, Reply, Wait
from egressgate.proxy.http.messages import Headers, ResponseHead
from egressgate.proxy.policy.decision import Decision
from egressgate.proxy.policy.refused import Refused
from tests.lab.process import ROOT
from tests.lab.session import Driver

ORIGIN = 1
HEAD = b"POST / HTTP/1.1\r\nHost: a.test\r\nContent-Length: %d\r\n\r\n"


def driven(*filters):
    return Driver(Http1Client(4096, may_half_close=True), lambda: filters)


@pytest.fixture
def json_only():
    (source,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/development.md").read_text(), re.DOTALL)
    exec(source, names := {})
    permit = SimpleNamespace(refuse=lambda reason, detail: Refused(Decision.refusal(reason, detail)))
    return driven(names["JsonOnly"](permit))


def test_a_held_request_goes_on_whole_once_it_has_passed(json_only):
    json_only.receive(CLIENT, HEAD % 7 + b"[1, ")
    assert dict(json_only.sent) == {}
    json_only.receive(CLIENT, b" 2]")
    assert json_only.sent[ORIGIN] == HEAD % 7 + b"[1,  2]"


@pytest.mark.parametrize("request_", [HEAD % 2 + b"[1", HEAD % 2**30 + b"[" * (2**20 + 1)], ids=["refused", "large"])
def test_the_origin_hears_nothing_of_a_held_request_that_is_refused_or_too_large(json_only, request_):
    json_only.receive(CLIENT, request_)
    assert (list(json_only.sent), json_only.sent[CLIENT][:12]) == ([CLIENT], b"HTTP/1.1 400")


def test_a_client_that_expects_100_gets_it_from_us_when_a_filter_holds_the_head(json_only):
    json_only.receive(CLIENT, (HEAD % 2).replace(b"Host", b"Expect: 100-continue\r\nHost"))
    assert dict(json_only.sent) == {CLIENT: b"HTTP/1.1 100 Continue\r\n\r\n"}


def test_a_filter_that_waits_slows_the_client_and_keeps_the_order():
    class Slow(Filter):
        def request(self, part):
            if part == b"one":
                yield Wait(None)
            yield part

    driver = driven(Slow())
    for data in (HEAD % 11, b"one", b"two"):
        driver.receive(CLIENT, data)
    assert (driver.sent[ORIGIN], driver.reading[CLIENT]) == (HEAD % 11, False)
    (waiting,) = driver.waits
    driver.tell(events.WaitEnded(waiting.exchange, waiting.pipeline))
    assert (driver.sent[ORIGIN], driver.reading[CLIENT]) == (HEAD % 11 + b"onetwo", True)


class Lagging(Filter):
    """Holds each piece of a body until its timer ends."""

    def request(self, part):
        return (Later(0.05, lambda: (part,)) if isinstance(part, bytes) else part,)

    response = request


def test_a_timer_lets_go_of_what_a_filter_holds_and_stops_nothing_meanwhile():
    driver = driven(Lagging())
    driver.receive(CLIENT, HEAD % 9 + b"one")
    driver.receive(ORIGIN, b"HTTP/1.1 200 OK\r\n\r\ntwo")
    assert (driver.sent[ORIGIN], driver.reading[CLIENT], driver.reading[ORIGIN]) == (HEAD % 9, True, True)
    driver.end_timers()
    assert (driver.sent[ORIGIN][-3:], driver.sent[CLIENT][-3:], driver.timers) == (b"one", b"two", [])


def test_a_timer_starts_afresh_when_a_slow_reader_has_caught_up():
    driver = driven(Lagging())
    driver.receive(CLIENT, HEAD % 0)
    driver.receive(ORIGIN, b"HTTP/1.1 200 OK\r\n\r\ntwo")
    driver.tell(events.CongestionChanged(CLIENT, True))
    driver.end_timers()
    assert driver.timers == []
    driver.tell(events.CongestionChanged(CLIENT, False))
    assert not driver.sent[CLIENT].endswith(b"two")
    driver.end_timers()
    assert driver.sent[CLIENT].endswith(b"two")


def test_a_filter_can_answer_and_the_connection_goes_on():
    class Teapot(Filter):
        def request(self, part):
            raise Reply(ResponseHead(418, Headers(), 3), b"tea")

    driver = driven(Teapot())
    driver.receive(CLIENT, HEAD % 0 + HEAD % 0)
    assert dict(driver.sent) == {CLIENT: b"HTTP/1.1 418 \r\nContent-Length: 3\r\n\r\ntea" * 2}


def test_a_response_passes_the_filters_in_the_opposite_order():
    class Mark(Filter):
        def __init__(self, mark):
            self.mark = mark

        def request(self, part):
            return (part + self.mark if isinstance(part, bytes) else part,)

        response = request

    driver = driven(Mark(b"a"), Mark(b"b"))
    driver.receive(CLIENT, b"POST / HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n1\r\nx\r\n")
    driver.receive(ORIGIN, b"HTTP/1.1 200 OK\r\n\r\ny")
    assert (driver.sent[ORIGIN][-5:], driver.sent[CLIENT][-3:]) == (b"xab\r\n", b"yba")


def test_a_request_that_comes_with_the_end_of_one_that_was_answered_early_is_read():
    driver = driven()
    driver.receive(CLIENT, HEAD % 2 + b"a")
    driver.receive(ORIGIN, b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n")
    driver.receive(CLIENT, b"b" + HEAD % 1 + b"c")
    assert driver.sent[ORIGIN] == HEAD % 2 + b"ab" + HEAD % 1 + b"c"
