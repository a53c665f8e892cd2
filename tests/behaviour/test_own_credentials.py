"""Where a rule adds a credential, the sandbox's own do not reach the origin."""

import base64
from contextlib import closing, suppress
from urllib.parse import quote

import pytest

from egressgate.proxy.http.origins import MOST_CONNECTIONS
from egressgate.proxy.policy.terms import PLACEHOLDER
from tests.behaviour.test_requests import INSPECTED, SECRET, fetch, with_secrets
from tests.lab import http2, wire
from tests.lab.process import egressgate, policy_text
from tests.lab.waiting import eventually

pytestmark = pytest.mark.also("mitmdump")

SOURCES = {"key": {"env": "THE_KEY"}}
API_KEY = {"secret": "key", "header": "X-Api-Key"}
OWN = {"authorization": "Bearer own", "cookie": "session=own", "x_api_key": "own", "private-token": "own"}
OWN_LINES = [f"{name.title()}: {value}" for name, value in OWN.items()] * 2
SENT = f"/up?a=%7e+b&Access%5FToken={PLACEHOLDER}&c=1;key={PLACEHOLDER}&key={PLACEHOLDER}&d"
LEFT = "/up?a=%7e+b&c=1&d"


def test_over_http1_they_leave_in_no_header_query_or_trailer(prepare, tcp):
    heard = []

    def talk(sock):
        heard.extend([wire.read_head(sock), wire.read_head(sock)])
        sock.sendall(b"HTTP/1.1 204 No Content\r\n\r\n")

    origin = tcp(talk, tls=INSPECTED.tls)
    proxy = with_secrets(prepare, [INSPECTED.rule(origin, credential=API_KEY)], SOURCES)
    framing = ("X-Note: caf\udce9", "Transfer-Encoding: chunked")
    body = "\r\n".join(["2", "hi", "0", *OWN_LINES, "X-Sum: 7", "", ""]).encode()
    with INSPECTED.open(proxy, origin) as sock:
        assert wire.ask(sock, INSPECTED.request(origin, SENT, "POST", *OWN_LINES, *framing) + body).status == 204
    head = INSPECTED.request(origin, LEFT, "POST", *framing, f"X-Api-Key: {SECRET}")
    assert heard == [head, b"2\r\nhi\r\n0\r\nX-Sum: 7\r\n\r\n"]


def test_a_placeholder_does_not_leave_under_a_rule_that_adds_nothing(start, tcp):
    heard = []

    def talk(sock):
        heard.extend([wire.read_head(sock), wire.read_head(sock)])
        sock.sendall(b"HTTP/1.1 204 No Content\r\n\r\n")

    origin = tcp(talk, tls=INSPECTED.tls)
    proxy = start([INSPECTED.rule(origin)])
    basic = base64.b64encode(f"git:{PLACEHOLDER}".encode()).decode()
    dummies = [f"Authorization: token {PLACEHOLDER}", f"Authorization: Basic {basic}", f"X-Pin: {PLACEHOLDER}"]
    kept = ["Cookie: session=own", "User-Agent: egressgate", "Transfer-Encoding: chunked"]
    offer = f"Sec-WebSocket-Protocol: chat, key.{PLACEHOLDER}"
    body = "\r\n".join(["0", *dummies, "X-Sum: 7", "", ""]).encode()
    with INSPECTED.open(proxy, origin) as sock:
        assert wire.ask(sock, INSPECTED.request(origin, SENT, "POST", *dummies, offer, *kept) + body).status == 204
    head = INSPECTED.request(origin, LEFT, "POST", "Sec-WebSocket-Protocol: chat", *kept)
    assert heard == [head, b"0\r\nX-Sum: 7\r\n\r\n"]


def test_over_http2_neither(prepare):
    with closing(http2.Origin()) as origin:
        proxy = with_secrets(prepare, [INSPECTED.rule(origin, credential=API_KEY)], SOURCES)
        with proxy.tls(http2.HOST, origin.port, inspected=True, alpn=["h2"]) as sock:
            peer = http2.Peer(sock)
            for trailers in (OWN | {"x-sum": "7"}, OWN):
                peer.send(id := peer.start(SENT, "POST", end=False, headers=OWN), b"hi")
                peer.head(id, trailers, end=True)
                assert peer.result(id).body == b"hi"
    head = {":method": "POST", ":scheme": "https", ":authority": http2.HOST, ":path": LEFT, "x-api-key": SECRET}
    assert [(seen.headers, seen.trailers) for seen in origin.requests] == [(head, {"x-sum": "7"}), (head, {})]


def test_nor_in_a_websocket_upgrade(prepare, tcp):
    heard, upgrade = [], ("Connection: Upgrade", "Upgrade: websocket", "Sec-WebSocket-Key: nonce")

    def talk(sock):
        heard.append(wire.read_head(sock))
        sock.sendall(b"HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n")
        sock.sendall(sock.recv(1))

    origin = tcp(talk, tls=INSPECTED.tls)
    proxy = with_secrets(prepare, [INSPECTED.rule(origin, credential=API_KEY)], SOURCES)
    offer = "Sec-WebSocket-Protocol: realtime, openai-insecure-api-key.own"
    with INSPECTED.open(proxy, origin) as sock:
        assert wire.ask(sock, INSPECTED.request(origin, SENT, "GET", *upgrade, offer, *OWN_LINES)).status == 101
        assert wire.echoes(sock)
    added = ("sec-websocket-protocol: realtime", f"X-Api-Key: {SECRET}")
    assert heard == [INSPECTED.request(origin, LEFT, "GET", *upgrade, *added)]


def test_naming_the_header_in_connection_does_not_take_the_secret_off_again(prepare, web):
    origin = web(tls=INSPECTED.tls)
    proxy = with_secrets(prepare, [INSPECTED.rule(origin, credential=API_KEY)], SOURCES)
    for named in ("X-API-Key", "keep-alive, x-api-key"):
        fetch(proxy, origin, "/", "GET", f"Connection: {named}")
    assert [(seen.headers["Connection"], seen.headers["X-Api-Key"]) for seen in origin.requests] == [
        (None, SECRET),
        ("keep-alive", SECRET),
    ]


def test_keep_lets_an_own_value_through_and_the_placeholder_still_gets_the_secret(prepare, web):
    origin = web(tls=INSPECTED.tls)
    credential = {"secret": "key", "placeholder": "API_KEY", "keep": ["Authorization", "sig"]}
    proxy = with_secrets(prepare, [INSPECTED.rule(origin, credential=credential)], SOURCES)
    dummy = proxy.admin("/api/v1/sandbox", proxy.token).json()["placeholders"]["API_KEY"]
    for value in ("own", dummy):
        fetch(proxy, origin, f"/?sig={value}&key={dummy}", "GET", f"Authorization: Bearer {value}", "Cookie: own")
    assert [(seen.path, seen.headers.get_all("Authorization"), seen.headers["Cookie"]) for seen in origin.requests] == [
        ("/?sig=own", ["Bearer own"], None),
        ("/", [f"Bearer {SECRET}"], None),
    ]
    assert [record.get("credential") for record in proxy.records(method="GET")] == [None, "key"]


def test_a_parameter_with_a_credentials_name_is_refused_and_the_refusal_names_keep(prepare, web, dns):
    origin = web(tls=INSPECTED.tls)
    credential = {"secret": "key", "query": "api_key"}
    proxy = with_secrets(prepare, [INSPECTED.rule(origin, credential=credential, requests=["* /**"])], SOURCES)
    queries = {
        "key=reports/q3": "key",
        "a=1;token=page-2": "token",
        "%6Bey[]=1": "key",
        "X-Amz-Signature=1": "X-Amz-Signature",
    }
    for query, name in queries.items():
        reply = fetch(proxy, origin, f"/?{query}")
        assert (reply.outcome, f"`keep: [{name}]`" in reply.json["detail"]) == ((403, "unsafe_for_credential"), True)
    assert (origin.connections, dns.questions) == (0, [])
    explained = egressgate("explain", f"https://allowed.test:{origin.port}/?key=1", "--policy", proxy.policy)
    assert (explained.returncode, "unsafe_for_credential" in explained.stdout) == (1, True)

    assert fetch(proxy, origin, f"/?api_key=own&token={PLACEHOLDER}&monkey=1").status == 200
    proxy.reload(policy_text([INSPECTED.rule(origin, credential=credential | {"keep": list(queries.values())})]))
    for query in queries:
        assert fetch(proxy, origin, f"/?{query}").status == 200
    added = f"&api_key={quote(SECRET, safe='')}"
    assert [seen.path for seen in origin.requests] == [f"/?{query}{added}" for query in ("monkey=1", *queries)]
    assert "reports/q3" not in proxy.stop_and_read()


def test_no_spelling_of_trace_goes_with_a_secret(prepare, web):
    origin = web(tls=INSPECTED.tls)
    proxy = with_secrets(prepare, [INSPECTED.rule(origin, credential=API_KEY)], SOURCES)
    for path, method, header in (
        ("/", "trace", "X: y"),
        ("/", "POST", "X-HTTP-Method-Override: TRACE"),
        ("/", "GET", "x_http_method: track"),
        ("/", "POST", 'X-Method-Override: GET, "Trace"'),
        ("/?_method=%54RACE", "POST", "X: y"),
    ):
        assert fetch(proxy, origin, path, method, header).outcome == (403, "unsafe_for_credential"), header
    assert origin.requests == []
    assert fetch(proxy, origin, "/?q=TRACE", "POST", "X-HTTP-Method-Override: PATCH", "X-Log: trace").status == 200


def test_a_late_second_response_never_reaches_a_request_that_is_redacted_otherwise(prepare, tcp):
    def talk(sock):
        """Answer a request that has the secret twice, the second time when the next request has come."""
        late = b""
        while True:
            head = wire.read_head(sock)
            sock.sendall(late or b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok")
            late = b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%s" % (len(head), head) if b"X-Api" in head else b""

    def serve(sock):
        with suppress(AssertionError):
            talk(sock)

    origin = tcp(serve, tls=INSPECTED.tls)
    rules = [
        INSPECTED.rule(origin, id="first", requests=["GET /first"], credential=API_KEY),
        INSPECTED.rule(origin, id="second", requests=["GET /second"], credential={"secret": "other"}),
        INSPECTED.rule(origin, id="open", requests=["GET /open"]),
    ]
    proxy = with_secrets(prepare, rules, SOURCES | {"other": {"command": ["echo", "another-value"]}})
    with INSPECTED.open(proxy, origin) as sock:
        paths = ("/first", "/open", "/second", "/open", "/first")
        *fresh, late = [wire.ask(sock, INSPECTED.request(origin, path)).body for path in paths]
    assert (fresh, b"REDACTED" in late, origin.connections) == ([b"ok"] * 4, True, 3)


def test_connections_that_were_used_with_other_secrets_make_way(prepare, tcp):
    def talk(sock):
        while sock.recv(2**16):
            sock.sendall(b"HTTP/1.1 204 No Content\r\n\r\n")

    origin, numbers = tcp(talk, tls=INSPECTED.tls), range(MOST_CONNECTIONS + 2)
    rules = [
        INSPECTED.rule(origin, id=f"r{n}", requests=[f"GET /{n}"], credential={"secret": "key", "header": f"X-{n}"})
        for n in numbers
    ]
    with INSPECTED.open(with_secrets(prepare, rules, SOURCES), origin) as sock:
        assert {wire.ask(sock, INSPECTED.request(origin, f"/{number}")).status for number in numbers} == {204}
        assert origin.connections == len(numbers)
        eventually(lambda: origin.finished == 2)


def test_a_rule_that_adds_no_credential_removes_none(start, web):
    origin = web(tls=INSPECTED.tls)
    fetch(start([INSPECTED.rule(origin)]), origin, "/?key=own", "GET", *OWN_LINES)
    (seen,) = origin.requests
    assert (seen.path, {name: seen.headers[name] for name in OWN}) == ("/?key=own", OWN)
