"""What the proxy tells a sandbox's own user: its refusals with their routes, and the sum of its traffic."""

import random
import re
import shlex
import ssl
import string
import time

import anthropic
import httpx2
import pytest

from egressgate.cli.foreground import traffic_lines
from egressgate.netpolicy.sandbox.refusals import RefusalLog
from tests.behaviour.content.test_token_budget import MODEL, Metered
from tests.lab import wire
from tests.lab.endpoints import HOST
from tests.lab.origins import server_context
from tests.lab.process import egressgate, policy_text, rule
from tests.lab.waiting import eventually

pytestmark = pytest.mark.also("mitmdump")


def sandbox_of(proxy, agent="job"):
    """Return the login of a new sandbox's token, and the reader of its refusals."""
    issued = proxy.call("tokens", agent=agent, principal="someone", container="box").json()
    where = f"127.0.0.1:{proxy.admin_port}", str(proxy.state / "admin-token")
    return wire.basic(agent, issued["token"]), RefusalLog(*where, agent, "127.0.0.1", 0, {}, issued["id"])


def paste(command, proxy):
    pasted = egressgate(*shlex.split(command)[1:], cwd=proxy.folder)
    assert pasted.returncode == 0, pasted.stderr
    eventually(lambda: proxy.records("policy", action="loaded")[1:])


@pytest.fixture
def began():
    return time.time() - 1


@pytest.mark.parametrize("host", ["api.lab.test", "*.lab.test"])
def test_the_command_of_a_refused_route_allows_it_and_no_other(start, web, began, host):
    origin = web()
    proxy = start([rule(host, origin.port, requests=["GET /open"])])
    login, log = sandbox_of(proxy)
    reply = proxy.get("api.lab.test", origin.port, "/closed?key=hunter2", login)
    for path in ("/**", "/a';id;hunter2"):
        assert "egressgate allow" not in proxy.get("api.lab.test", origin.port, path, login).json["detail"]

    (refusal,) = log.since(began)
    assert (refusal.count, refusal.requests) == (3, ("GET /closed", "GET /**", "GET /a';"))
    assert refusal.command == f"egressgate allow api.lab.test:{origin.port} --request 'GET /closed'"
    assert f"`{refusal.command}`" in reply.json["detail"]
    assert (origin.connections, log.traffic().hosts, re.search("closed|hunter2", proxy.log.read_text())) == (
        0,
        [],
        None,
    )

    paste(refusal.command, proxy)
    for path in ("/closed", "/open", "/other"):
        proxy.get("api.lab.test", origin.port, path, login)
    assert ([each.path for each in origin.requests], log.traffic().hosts) == (["/closed", "/open"], ["api.lab.test"])


def test_a_route_beside_a_model_rule_gets_the_key_that_it_needs(prepare, web, began):
    origin = web(tls=server_context(HOST))
    credential = {"secret": "key", "header": "X-Key", "value": "{secret}"}
    proxy = prepare([rule(HOST, origin.port, model=MODEL, credential=credential)], secrets="secrets.yaml")
    (proxy.folder / "secrets.yaml").write_text("secrets: {key: {env: KEY}}")
    proxy.environment["KEY"] = "the-real-key"
    login, log = sandbox_of(proxy.start())

    def status():
        with proxy.tls(HOST, origin.port, inspected=True, headers=[login]) as sock:
            return wire.ask(sock, wire.request("/api/usage", f"{HOST}:{origin.port}")).status

    assert (status(), origin.connections) == (403, 0)
    (refusal,) = log.since(began)
    assert refusal.command.endswith("--request 'GET /api/usage' --with-credential")
    paste(refusal.command, proxy)
    assert (status(), origin.requests[0].headers["X-Key"]) == (404, "the-real-key")


def test_paths_are_only_for_those_who_start_that_agents_sandboxes(start):
    proxy = start()
    _, log = sandbox_of(proxy)
    for number, (scope, status) in enumerate([("read", 403), ("issue:other", 403), ("issue:job", 200)]):
        bearer = proxy.call("admins", name=f"admin-{number}", scopes=[scope]).json()["token"]
        assert proxy.admin(f"/api/v1/tokens/{log.token_id}/traffic", bearer).status_code == status


def test_an_open_tunnel_counts_as_reached_and_another_sandboxs_does_not(start, web):
    origin = web()
    proxy = start([rule("api.lab.test", origin.port)])
    (login, log), (_, other) = sandbox_of(proxy), sandbox_of(proxy)
    with proxy.tunnel("api.lab.test", origin.port, login) as sock:
        assert wire.ask(sock, wire.request("/", f"api.lab.test:{origin.port}")).status == 200
        assert (log.traffic().hosts, other.traffic().hosts) == (["api.lab.test"], [])


def test_a_quiet_deny_is_recorded_but_not_listed_even_in_a_flood(start, dns, began):
    proxy = start(text=policy_text([], [{"host": "stats.test", "quiet": True}, "loud.test"]), audit_refusal_burst=3)
    login, log = sandbox_of(proxy)
    for host in ["stats.test"] * 50 + ["loud.test"]:
        assert proxy.connect(f"{host}:443", login).outcome == (403, "explicit_deny")
    assert [(each.host, each.count, each.command) for each in log.since(began)] == [("loud.test", 1, None)]
    records = proxy.records(host="stats.test", quiet=True)
    assert (sum(each.get("count", 1) for each in records), len(records) < 50, dns.questions) == (50, True, [])


def test_a_flood_of_paths_is_kept_short(start, began):
    proxy = start([rule("api.lab.test", 80, requests=["GET /open"])])
    login, log = sandbox_of(proxy)
    for number in range(20):
        proxy.get("api.lab.test", 80, f"/{number}/{'a' * 3000}", login)
    (refusal,) = log.since(began)
    assert (refusal.count, len(refusal.requests), refusal.command) == (20, 5, None)
    assert max(map(len, refusal.requests)) < 300


def test_the_summary_has_tokens_without_a_budget_and_what_was_redacted(start, web):
    origin = web(handler=Metered, tls=server_context(HOST))
    proxy = start([rule(HOST, origin.port, model=MODEL, scan="redact")])
    login, log = sandbox_of(proxy)
    through = httpx2.Proxy(proxy.url, headers=[login.split(": ")])
    http = anthropic.DefaultHttpxClient(proxy=through, verify=ssl.create_default_context(cafile=proxy.ca))
    key = "ghp_" + "".join(random.Random(1).choices(string.ascii_letters + string.digits, k=36))
    with anthropic.Anthropic(http_client=http, base_url=f"https://{HOST}:{origin.port}", api_key="none") as client:
        for most, text in [(1000, "hello"), (234, f"my key is {key}")]:
            client.messages.create(model="m", max_tokens=most, messages=[{"role": "user", "content": text}])
    assert list(traffic_lines(log.traffic())) == [
        f"egressgate: reached {HOST}; used 1,234 model tokens; had secrets redacted (github_token)."
    ]
