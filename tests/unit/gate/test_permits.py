"""Each state of a permit with each way to end, and what a cancellation or a reload does at each wait.

However a request ends, it has one decision on record, and a closing record only if that decision was an allow.
"""

import asyncio

import pytest
from h2.connection import H2Connection

from egressgate.proxy.access.approvals import GrantScope
from egressgate.proxy.access.store.budgets import Budget
from egressgate.proxy.gate.permit import State
from egressgate.proxy.http.filters.protocols import McpFilter
from egressgate.proxy.policy.decision import Reason
from tests.lab import wire
from tests.lab.embedded import CLIENT, HOST, inspected

SECRET = "the-value-of-the-secret"
GET, OK = wire.request("/", HOST), b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nhi"
CALL = b'{"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": "read"}}'
POST = wire.request("/", HOST, "POST", "Content-Type: application/json", f"Content-Length: {len(CALL)}")
ROUTES, MCP = {"requests": ["* /**"]}, {"mcp": {"tools": ["read"]}, "requests": ["* /**"]}


def connection_of(proxy):
    (connection,) = proxy.gate.connections
    return connection


async def ended(proxy):
    """Return the story after the tunnel's own allow."""
    await proxy.hang_up()
    assert proxy.story[0] == "allow allowed"
    return proxy.story[1:]


# Each state, with each way to end.

ENDINGS = {
    "reset": lambda proxy, client: client.close(),
    "revoked": lambda proxy, client: proxy.reload([]),
    "idle_timeout": lambda proxy, client: proxy.gate.connections.cut_idle(-1),
    "shutdown": lambda proxy, client: connection_of(proxy).cut(Reason.SHUTDOWN),
}


@pytest.mark.parametrize("reason", ENDINGS)
@pytest.mark.parametrize(
    ("rule", "sent", "state", "story"),
    [
        ({}, b"", State.ALLOWED, []),
        (ROUTES, b"", State.AWAITING_REQUEST, []),
        (MCP, POST + CALL[:9], State.AWAITING_CONTENT, ["deny {}"]),
        (ROUTES, GET, State.ALLOWED, ["allow allowed", "request {}"]),
        (MCP, POST + CALL, State.ALLOWED, ["allow allowed", "request {}"]),
    ],
    ids=["a tunnel", "a tunnel that awaits requests", "awaiting content", "a request", "with its content"],
)
async def test_however_a_permit_is_ended_it_is_on_record_once(embed, rule, sent, state, story, reason):
    proxy = embed(inspected(**rule))
    client = await proxy.tls()
    await proxy.send(client, sent)
    assert (connection_of(proxy).permits[0].state, bool(proxy.origins)) == (state, state is State.ALLOWED)
    ENDINGS[reason](proxy, client)
    await proxy.settle()
    close = "close done" if reason == "reset" else f"close {reason}"
    assert await ended(proxy) == [*(each.format(reason) for each in story), close]


@pytest.mark.parametrize(
    ("answer", "reason", "status"), [(OK, "done", 200), (OK[:-1], "origin_error", 200), (b"no", "origin_error", 502)]
)
async def test_the_closing_record_says_how_the_origin_answered(embed, answer, reason, status):
    proxy = embed(inspected(80, **ROUTES))
    await proxy.send(await proxy.tunnel(), GET)
    await proxy.send(proxy.origins[0], answer)
    proxy.origins[0].close()
    await proxy.settle()
    assert await ended(proxy) == ["allow allowed", f"request {reason}", f"close {reason}"]
    (request,), (close,) = proxy.records("request"), proxy.records("close")
    assert (request["status"], request["bytes_up"], close["bytes_up"]) == (status, len(GET), len(GET))


@pytest.mark.parametrize(
    ("rule", "sent"),
    [({"requests": ["PUT /"]}, GET), (MCP, POST + CALL.replace(b"read", b"send")), (MCP, POST + CALL[::-1])],
    ids=["its head", "its content", "unreadable"],
)
async def test_a_request_that_was_never_allowed_has_only_its_refusal(embed, rule, sent):
    proxy = embed(inspected(80, **rule))
    await proxy.send(await proxy.tunnel(), sent)
    refusal, close = await ended(proxy)
    assert (refusal[:5], close, proxy.origins) == ("deny ", refusal.replace("deny", "close"), [])


async def test_a_request_that_is_refused_after_its_allow_has_all_three_records(embed):
    proxy = embed(inspected(80, **ROUTES, limits={"upload": "10B/hour"}))
    await proxy.send(await proxy.tunnel(), GET)
    story = ["allow allowed", "deny upload_limit", "request upload_limit", "close upload_limit"]
    assert (await ended(proxy), proxy.sent) == (story, b"")


@pytest.mark.parametrize(("rule", "sent"), [(ROUTES, GET), (MCP, POST + CALL)], ids=["a request", "with its content"])
async def test_an_allow_that_cannot_be_recorded_is_a_refusal(embed, monkeypatch, rule, sent):
    def fail(log, entries):
        raise OSError(28, "No space left on device")

    proxy = embed(inspected(80, **rule))
    client = await proxy.tunnel()
    with monkeypatch.context() as patch:
        patch.setattr(type(proxy.log), "extend", fail)
        await proxy.send(client, sent)
    assert proxy.gate.recorder.recover()
    assert (await ended(proxy), proxy.origins) == (["deny audit_failed", "close audit_failed"], [])
    assert b"(audit_failed)" in client.heard


async def test_a_content_filter_that_never_asks_the_gate_sends_nothing(embed, monkeypatch):
    proxy = embed(inspected(80, **MCP))
    client = await proxy.tunnel()
    await proxy.send(client, POST + CALL)
    await proxy.send(proxy.origins[0], OK)
    monkeypatch.setattr(McpFilter, "judge", lambda self, request: asyncio.sleep(0))
    await proxy.send(client, POST + CALL)
    assert (proxy.sent.count(CALL), (await ended(proxy))[2]) == (1, "deny internal_error")


# Each wait.

WAITS = {
    "turn": {},
    "approval": {"approval": "required"},
    "resolver": {},
    "secret": {"credential": {"secret": "key"}},
    "known secrets": {"scan": "secrets"},
    "budget": {"limits": {"requests": "9/hour"}},
    "record": {},
    "dial": {},
}
AFTER_THE_ALLOW = ("record", "dial")


class Waiting:
    """An HTTP/2 request, during one of whose waits something happens. HTTP/2 lets a client withdraw only that."""

    def __init__(self, embed, monkeypatch, wait, has_content):
        self.rule = WAITS[wait] | (MCP if has_content else ROUTES)
        self.proxy, self._monkeypatch, self._wait = embed(inspected(**self.rule), secret=SECRET), monkeypatch, wait

    async def run(self, happen):
        proxy, h2, has_happened = self.proxy, H2Connection(), asyncio.Event()
        client = await proxy.tls("h2")
        self._arrange(lambda task: (happen(task), has_happened.set()))
        h2.initiate_connection()
        head = {":method": "POST", ":scheme": "https", ":authority": HOST, ":path": "/"}
        h2.send_headers(1, [*head.items(), ("content-type", "application/json")])
        h2.send_data(1, CALL, end_stream=True)
        client.send(h2.data_to_send())
        await proxy.until(has_happened.is_set)
        await proxy.settle()

    def _arrange(self, happen):
        gate, services = self.proxy.gate, self.proxy.gate.services
        owner, name = {
            "turn": (gate.recorder.shares, "take_turn"),
            "approval": (asyncio, "wait_for"),
            "resolver": (services.resolver, "resolve"),
            "secret": (services.secrets, "secret"),
            "known secrets": (services.known_secrets, "refresh"),
            "budget": (Budget, "reported"),
            "record": (gate.recorder, "allowed"),
            "dial": (gate, "dial"),
        }[self._wait]
        real = getattr(owner, name)
        if self._wait == "turn":
            gate.recorder.shares.exceeded.add((CLIENT, connection_of(self.proxy).agent))
        elif self._wait == "resolver":
            self._monkeypatch.setattr(services.resolver, "at_hand", lambda name: ())
        elif self._wait == "budget":
            self._monkeypatch.setattr(Budget, "must_report", True)

        async def wait(*arguments):
            self._monkeypatch.undo()
            asyncio.get_running_loop().call_soon(happen, asyncio.current_task())
            if self._wait not in ("approval", "record"):  # Those two always wait.
                await asyncio.sleep(0)
            return await real(*arguments)

        self._monkeypatch.setattr(owner, name, wait)


@pytest.fixture(params=[False, True], ids=["head", "content"])
def waiting(request, embed, monkeypatch, wait):
    return lambda: Waiting(embed, monkeypatch, wait, request.param)


@pytest.mark.parametrize("wait", WAITS)
async def test_a_request_that_is_cancelled_in_a_wait_is_on_record_at_once(waiting, wait):
    await (case := waiting()).run(lambda task: task.cancel())
    proxy, story = case.proxy, ["allow allowed", "request reset"] if wait in AFTER_THE_ALLOW else ["deny reset"]
    if wait == "approval":
        story.insert(0, "ask approval_required")
    assert (proxy.story[1:], proxy.origins, connection_of(proxy).requests) == (story, [], set())
    assert await ended(proxy) == [*story, "close done"]


@pytest.mark.parametrize("wait", WAITS)
async def test_a_reload_in_a_wait_that_takes_the_rule_away_stops_the_request(waiting, wait):
    case = waiting()
    proxy = case.proxy
    await case.run(lambda task: proxy.reload([inspected(requests=["GET /other"])]))
    story = [each for each in await ended(proxy) if not each.startswith(("ask", "close"))]
    expected = ["allow", "request"] if wait in AFTER_THE_ALLOW else ["deny"]
    assert ([each.split()[0] for each in story], proxy.origins) == (expected, [])


@pytest.mark.parametrize("wait", WAITS)
async def test_a_reload_in_a_wait_that_keeps_the_rule_lets_the_request_go_on(waiting, wait):
    case = waiting()
    proxy, approvals = case.proxy, case.proxy.gate.services.approvals
    await case.run(lambda task: proxy.reload([inspected(**case.rule), inspected(host="b.test")]))
    for entry in approvals.pending():
        await approvals.approve(entry, approvals.grant_for(entry, None), GrantScope.REQUEST)
    await proxy.until(lambda: CALL in proxy.sent)
    assert (proxy.sent.count(b"POST / "), SECRET.encode() in proxy.sent) == (1, wait == "secret")
    assert [each.split()[0] for each in await ended(proxy) if not each.startswith("ask")] == [
        "allow",
        "request",
        "close",
    ]


@pytest.mark.parametrize("wait", ["resolver", "secret"])
async def test_a_secret_that_a_reload_in_a_wait_has_taken_from_the_rule_is_not_added(embed, monkeypatch, wait):
    case = Waiting(embed, monkeypatch, wait, has_content=False)
    case.proxy.reload([inspected(**ROUTES, **WAITS["secret"])])
    await case.run(lambda task: case.proxy.reload([inspected(**ROUTES)]))
    await case.proxy.until(lambda: CALL in case.proxy.sent)
    assert (SECRET.encode() in case.proxy.sent, case.proxy.records(credential="key")) == (False, [])


async def test_nor_is_it_fetched(embed, monkeypatch):
    case = Waiting(embed, monkeypatch, "resolver", has_content=False)
    case.proxy.reload([inspected(**ROUTES, credential={"secret": "withdrawn"})])
    await case.run(lambda task: case.proxy.reload([inspected(**ROUTES)]))
    assert case.proxy.story == ["allow allowed"] * 2


async def test_a_call_of_a_model_that_is_cancelled_while_it_is_recorded_spends_no_tokens(embed, monkeypatch):
    rule = inspected(model={"api": "anthropic", "models": ["small"]}, limits={"tokens": "5000/hour"})
    proxy, call = embed(rule), b'{"model": "small", "max_tokens": 1000, "messages": []}'
    client, recorder = await proxy.tls(), proxy.gate.recorder
    allowed, reserved = recorder.allowed, []

    def leave_meanwhile(*arguments):
        reserved.extend(permit.tokens for permit in connection_of(proxy).requests)
        asyncio.current_task().cancel()
        return allowed(*arguments)

    monkeypatch.setattr(recorder, "allowed", leave_meanwhile)
    head = wire.request("/v1/messages", HOST, "POST", "Content-Type: application/json", f"Content-Length: {len(call)}")
    await proxy.send(client, head + call)
    (reservation,) = reserved
    assert (reservation.amount >= 1000, reservation.budget.left(), proxy.origins) == (True, 5000, [])
