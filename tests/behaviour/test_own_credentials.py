"""Where a rule adds a credential, the sandbox's own do not reach the origin."""

from contextlib import closing

from tests.behaviour.test_requests import INSPECTED, SECRET, fetch, with_secrets
from tests.lab import http2, wire

SOURCES = {"key": {"env": "THE_KEY"}}
API_KEY = {"secret": "key", "header": "X-Api-Key"}
OWN = {"authorization": "Bearer own", "cookie": "session=own", "x_api_key": "own", "private-token": "own"}
OWN_LINES = [f"{name.title()}: {value}" for name, value in OWN.items()] * 2
SENT, LEFT = "/up?a=%7e+b&Access%5FToken=own&c=1;key=own&key=own&d", "/up?a=%7e+b&c=1&d"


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
        fetch(proxy, origin, f"/?sig={value}&key=own", "GET", f"Authorization: Bearer {value}", "Cookie: own")
    assert [(seen.path, seen.headers.get_all("Authorization"), seen.headers["Cookie"]) for seen in origin.requests] == [
        ("/?sig=own", ["Bearer own"], None),
        ("/", [f"Bearer {SECRET}"], None),
    ]
    assert [record.get("credential") for record in proxy.records(method="GET")] == [None, "key"]


def test_a_rule_that_adds_no_credential_removes_none(start, web):
    origin = web(tls=INSPECTED.tls)
    fetch(start([INSPECTED.rule(origin)]), origin, SENT, "GET", *OWN_LINES)
    (seen,) = origin.requests
    assert (seen.path, {name: seen.headers[name] for name in OWN}) == (SENT, OWN)
