"""Each call that the proxy makes for itself ends by a deadline, and reads a bounded answer."""

import time
from contextlib import closing
from pathlib import Path

import certifi
import httpx
import pytest
import yaml

from egressgate.proxy.access.secrets import fetching
from egressgate.proxy.access.secrets.fetching import Fetcher, SecretUnavailable
from egressgate.proxy.access.secrets.sources import Aws, OAuth2, Source
from egressgate.proxy.net import client
from egressgate.proxy.net.client import CallFailed, OutboundClient
from tests.lab.apis import JsonHandler
from tests.lab.issuers import Platform, guarded_by
from tests.lab.origins import CA, server_context
from tests.lab.process import rule
from tests.lab.waiting import eventually

pytestmark = pytest.mark.slow

SHORT_DEADLINE = "from egressgate.proxy.net import client; client._TIMEOUT = 2"
OK = b"HTTP/1.1 200 OK\r\n"


def endless(start, piece=b" ", pause=0.1):
    """Return a server's talk: after `start`, more comes sooner than any timeout of one read, for a minute."""

    def talk(sock):
        sock.recv(65536)
        sock.sendall(start)
        end = time.monotonic() + 60
        while time.monotonic() < end:
            sock.sendall(piece)
            time.sleep(pause)

    return talk


def slow_at_first(server):
    usual = server._talk
    server._talk = lambda sock: (endless(OK + b"\r\n") if server.connections == 1 else usual)(sock)
    return server


@pytest.fixture
def calls(tmp_path):
    CA.cert_pem.write_to_path(tmp_path / "ca.pem")
    return OutboundClient(None, [tmp_path / "ca.pem"])


def test_a_secret_is_minted_soon_after_an_answer_that_never_ends(mint, web, with_secrets, sandbox):
    api = web(handler=guarded_by(slow_at_first(mint)), tls=server_context("api.test"))
    allow, secrets = [rule("api.test", api.port, credential={"secret": "api"})], {"api": mint.oauth2()}
    client = sandbox(with_secrets(allow, secrets, {"CLIENT": mint.client_secret}, prelude=SHORT_DEADLINE), api)
    assert ("did not answer within" in client.get("/").json()["detail"], api.requests) == (True, [])
    eventually(lambda: client.get("/").status_code == 200)


def test_a_token_is_exchanged_after_an_answer_that_never_ends_but_not_with_an_absurd_expiry(prepare, cleanup):
    platform, proxy = slow_at_first(cleanup.enter_context(closing(Platform()))), prepare(prelude=SHORT_DEADLINE)
    people = {"issuer": platform.url, "audience": "console", "scopes": {"staff": ["read"]}}
    proxy.settings["issuers"] = proxy.folder / "issuers.yaml"
    proxy.settings["issuers"].write_text(yaml.safe_dump({"issuers": [platform.entry(), people]}))
    proxy.start()

    def trade(token):
        url, headers = f"{proxy.url}/.well-known/egressgate/token", {"Authorization": f"Bearer {token}"}
        return httpx.post(url, headers=headers, trust_env=False, verify=False, timeout=60).status_code

    assert trade(platform.token()) == 502
    eventually(lambda: trade(platform.token()) == 200)
    person = {"aud": "console", "groups": ["staff"], "email": "a@corp.example"}
    assert proxy.call("whoami", platform.token(**person), "GET").status_code == 200
    for expiry in (10**400, 1e300, float("inf"), float("nan"), "9" * 400):
        assert proxy.call("whoami", platform.token(exp=expiry, **person), "GET").status_code == 401
    assert trade(platform.token(actor="\ud800" * 1000)) == 200


@pytest.mark.parametrize(
    ("scheme", "tls", "talk", "why"),
    [
        ("https", False, endless(b"\x16\x03\x03\x40\x00"), "did not answer|cannot be reached"),
        ("https", True, endless(OK + b"X-Slow: "), "did not answer"),
        ("http", False, endless(b"", b"HTTP/1.1 100 Continue\r\n\r\n"), "did not answer"),
        ("http", False, endless(OK + b"\r\n{}"), "did not answer"),
        ("http", False, endless(OK + b"Transfer-Encoding: chunked\r\n\r\n", b"1\r\n \r\n"), "did not answer"),
        ("http", False, endless(OK + b"\r\n{}", b" " * 2**21), "over 1 MiB"),
    ],
    ids=["handshake", "head", "interim", "body", "chunks", "size"],
)
def test_no_part_of_an_answer_can_go_on_for_ever(tcp, calls, monkeypatch, scheme, tls, talk, why):
    monkeypatch.setattr(client, "_TIMEOUT", 10 if "MiB" in why else 0.5)
    server = tcp(talk, tls=server_context("localhost") if tls else None)
    with pytest.raises(CallFailed, match=why):
        calls.json(f"{scheme}://localhost:{server.port}/", dict)
    eventually(lambda: server.finished == server.connections)


@pytest.mark.parametrize(
    ("life", "seconds"),
    [(1e300, 86400), ("inf", 86400), ("60", 60), ("nan", None), (-1, None), (1e-9, None), (10**400, None)],
)
def test_a_tokens_life_is_bounded(calls, monkeypatch, web, life, seconds):
    class Issuing(JsonHandler):
        def do_POST(self):
            b"".join(self.body())
            self.send_json({"access_token": "minted", "expires_in": life})

    url = f"http://127.0.0.1:{web(handler=Issuing).port}"
    monkeypatch.setenv("CLIENT", "plain words")
    fetcher = Fetcher(Source(OAuth2(url, "gate", (), None, False), env="CLIENT"), calls)
    if seconds:
        assert fetcher.fetch()[1] == seconds
    else:
        with pytest.raises(SecretUnavailable):
            fetcher.fetch()


@pytest.mark.parametrize(
    ("talk", "seconds", "why"),
    [(endless(OK + b"\r\n"), 4, "took too long"), (endless(OK + b"\r\n", b" " * 2**20, 0), 20, "too large")],
    ids=["slow", "large"],
)
def test_an_answer_from_sts_cannot_go_on_for_ever(tcp, calls, monkeypatch, tmp_path, talk, seconds, why):
    monkeypatch.setattr(fetching, "_AWS_TIMEOUT", seconds)
    keys = {"AWS_ACCESS_KEY_ID": "plain", "AWS_SECRET_ACCESS_KEY": "words", "AWS_EC2_METADATA_DISABLED": "true"}
    for name, value in (keys | {"HOME": str(tmp_path)}).items():
        monkeypatch.setenv(name, value)
    sts = tcp(talk)
    role = Aws("arn:aws:iam::123456789012:role/agent", sts_url=f"http://127.0.0.1:{sts.port}")
    with pytest.raises(SecretUnavailable, match=why):
        Fetcher(Source(role), calls).fetch()
    eventually(lambda: sts.finished == sts.connections)


@pytest.mark.parametrize(
    ("source", "why"),
    [
        (Source(command=("sh", "-c", "for n in $(seq 600); do echo; sleep 0.1; done")), "took too long"),
        (Source(command=("sh", "-c", "exec >&-; sleep 60")), "took too long"),
        (Source(command=("head", "-c", "100M", "/dev/zero")), "printed over 64 KiB"),
        (Source(file=Path(certifi.where())), "is over 64 KiB"),
    ],
)
def test_a_command_or_a_file_is_bounded(calls, monkeypatch, source, why):
    monkeypatch.setattr(fetching, "FETCH_TIMEOUT", 0.5 if "long" in why else 30)
    with pytest.raises(SecretUnavailable, match=why):
        Fetcher(source, calls).fetch()
