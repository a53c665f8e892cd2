"""A public web, on addresses that exist only in the test's own namespace, beside a wiki that taints."""

from types import SimpleNamespace

import pytest

from tests.lab.origins import echo, server_context
from tests.lab.process import rule

PUBLIC = "203.0.114.1"
NAMES = ("news.test", "drop.test")
READ = {"id": "web", "host": "*", "public": True, "ports": [80, 443], "requests": ["GET,HEAD /**"]}
TUNNEL = {"id": "raw", "host": "*", "public": True, "port": 7000}


@pytest.fixture
def world(namespace, dns, web, tcp):
    namespace(PUBLIC)
    dns.answers |= dict.fromkeys(NAMES, (PUBLIC,))
    wiki, model = web(), web()
    return SimpleNamespace(
        plain=web(host=PUBLIC, port=80),
        secure=web(host=PUBLIC, port=443, tls=server_context(*NAMES)),
        echo=tcp(echo, host=PUBLIC, port=7000),
        wiki=wiki,
        model=model,
        allow=[
            READ,
            TUNNEL,
            rule("wiki.test", wiki.port, id="wiki", taint="private"),
            rule("model.test", model.port, tolerates=["private"]),
        ],
        read_wiki=lambda proxy, login: proxy.get("wiki.test", wiki.port, "/", login),
    )


def outcome(reply):
    return "allowed" if reply.status == 200 else reply.json["reason"]


def browse(proxy, *login, host="news.test"):
    return outcome(proxy.get(host, 80, "/", *login))
