"""The webhook, from a real proxy."""

import base64
import os
import signal
from contextlib import closing

import dns.message
import dns.query
import pytest
from standardwebhooks import Webhook, WebhookVerificationError

from tests.behaviour.test_upstream import BASIC, LOGIN, corporate
from tests.lab import wire
from tests.lab.hook import Hook
from tests.lab.keys import fake_key
from tests.lab.origins import server_context
from tests.lab.process import policy_text, rule
from tests.lab.waiting import eventually

MOCK_METADATA = "metadata.test"
WITH_MOCK_METADATA = f"import egressgate.proxy.telemetry.metrics as m; m.METADATA_NAMES = {{{MOCK_METADATA!r}}}"


@pytest.fixture
def hook(cleanup):
    return lambda *answers, **options: cleanup.enter_context(closing(Hook(*answers, **options)))


def ask(proxy, cleanup, host, *headers):
    cleanup.enter_context(proxy.dial()).sendall(wire.request(f"{host}:443", None, "CONNECT", *headers))


def new_key():
    return "whsec_" + base64.b64encode(os.urandom(32)).decode()


def test_each_kind_of_event_is_announced_with_its_team_and_a_signature(prepare, hook, web, cleanup):
    receiver, for_approvals, origin, secret = hook(), hook(), web(), fake_key("github_token")
    teams = [{"name": "ml", "agents": ["ml-*"], "file": "ml.yaml"}]
    rules = [rule("scanned.test", origin.port, scan="secrets"), rule("deploy.test", 443, approval="required")]
    proxy = prepare(
        text=policy_text(rules, teams=teams),
        webhook=receiver.url,
        approval_webhook=for_approvals.url,
        prelude=WITH_MOCK_METADATA,
        audit_refusal_burst=2,
    )
    (proxy.folder / "ml.yaml").write_text("allow: []")
    login = proxy.start().login("ml-1")
    for number in range(60):  # From here on, the log has only sums of such refusals.
        proxy.connect(f"denied-{number}.test:443", login)
    assert proxy.connect(f"{MOCK_METADATA}:80", login).status == 403
    assert proxy.get("scanned.test", origin.port, f"/?key={secret}", login).status == 403
    ask(proxy, cleanup, "deploy.test", login)
    (entry,) = proxy.waiting()
    proxy.call("halts", agent="ml-2*")
    proxy.call("halts/lift", agent="ml-2*")
    eventually(lambda: len(receiver.taken()) == 5 and for_approvals.taken())

    assert {body["event"]: body["text"] for body in receiver.taken()} == {
        "metadata.attempted": "`ml-1` of team `ml` tried to reach a cloud metadata service at `metadata.test:80`. "
        "It was refused.",
        "secret.detected": "`ml-1` of team `ml` put a secret (`github_token`) in a request to "
        f"`scanned.test:{origin.port}`. It was refused.",
        "approval.requested": "`ml-1` of team `ml` asks for `deploy.test:443`. "
        f"To allow it: `egressgate approvals approve {entry['id']}`",
        "halt.halted": "`admin` halted `ml-2*` of team `ml`.",
        "halt.lifted": "`admin` lifted the halt of `ml-2*` of team `ml`.",
    }
    assert [body["approval"]["id"] for body in for_approvals.taken()] == [entry["id"]]
    assert receiver.taken("secret")[0]["data"]["principal"] == "someone@corp.example"
    key_file = proxy.state / "webhook.key"
    assert key_file.stat().st_mode & 0o077 == 0
    for each in receiver.tries + for_approvals.tries:
        assert Webhook(key_file.read_text().strip()).verify(each.raw, each.headers) == each.body
        assert secret.encode() not in each.raw
        with pytest.raises(WebhookVerificationError):
            Webhook(new_key()).verify(each.raw, each.headers)
    assert len({each.headers["webhook-id"] for each in receiver.tries}) == 5


def test_a_lookup_of_a_metadata_name_is_announced_under_stock_mitmproxy_too(start, hook):
    receiver = hook()
    proxy = start(flavour="mitmdump", webhook=receiver.url, dns_listen="127.0.0.1:0", prelude=WITH_MOCK_METADATA)
    dns.query.udp(dns.message.make_query(MOCK_METADATA, "A"), "127.0.0.1", 20, int(proxy.dns.rpartition(":")[2]))
    (body,) = eventually(receiver.taken)
    assert body["text"] == "`anonymous` tried to reach a cloud metadata service at `metadata.test`. It was refused."


def test_a_retry_waits_as_it_is_told_and_keeps_its_id(start, hook, tmp_path, cleanup):
    receiver, keys = hook((429, {"Retry-After": "2"})), [new_key(), new_key()]
    (tmp_path / "keys").write_text("\r\n".join(keys), "utf-8-sig")
    proxy = start(
        text=policy_text(default="ask"), webhook=receiver.url, webhook_events="halt", webhook_key_file=tmp_path / "keys"
    )
    ask(proxy, cleanup, "a.test")
    proxy.waiting()
    proxy.call("halts")
    assert [body["text"] for body in eventually(receiver.taken)] == ["`admin` halted every agent."]
    first, second = receiver.tries
    assert second.at - first.at >= 2
    assert (first.raw, first.headers["webhook-id"]) == (second.raw, second.headers["webhook-id"])
    assert first.headers["webhook-timestamp"] < second.headers["webhook-timestamp"]
    assert [Webhook(key).verify(second.raw, second.headers) for key in keys] == [second.body] * 2
    assert (proxy.metric("egress_drops_total", kind="webhook"), "hunter2" in proxy.output) == (0, False)


def test_a_flood_of_findings_neither_fills_the_channel_nor_holds_up_the_rest(start, hook, web, cleanup):
    receiver, origin, path = hook(), web(), f"/{fake_key('npm_token')}"
    receiver.holds = lambda body: body["event"] == "secret.detected"
    proxy = start(
        text=policy_text([rule("scanned.test", origin.port, scan="secrets")], default="ask"), webhook=receiver.url
    )
    noisy, quiet = proxy.login("noisy"), proxy.login("quiet")
    for login in [noisy] * 50 + [quiet]:
        assert proxy.get("scanned.test", origin.port, path, login).status == 403
    ask(proxy, cleanup, "a.test", quiet)
    proxy.call("halts", agent="noisy")
    eventually(lambda: receiver.taken("approval") and receiver.taken("halt"))
    assert receiver.taken("secret") == []

    receiver.release.set()
    eventually(lambda: len(receiver.taken("secret")) == 4)
    findings = receiver.taken("secret")
    assert [(body["data"]["agent"], body["skipped"]) for body in findings] == [("noisy", 0)] * 3 + [("quiet", 47)]
    assert findings[-1]["text"].endswith("47 others went only to the audit log.")
    assert proxy.metric("egress_drops_total", kind="webhook_repeat") == 47
    eventually(lambda: "would have flooded the webhook" in proxy.output)


def test_a_receiver_that_hangs_does_not_hold_up_a_shutdown(start, hook):
    receiver = hook()
    receiver.holds = lambda body: True
    proxy = start(webhook=receiver.url)
    proxy.call("halts")
    assert proxy.stop(signal.SIGTERM) == 0
    assert "Dropped 1 announcements, which the webhook did not take" in proxy.output


def test_only_the_new_flag_goes_through_the_upstream(start, hook, tcp, cleanup):
    heads, receiver, direct = [], hook(tls=server_context("hook.test")), hook()
    proxy = start(
        text=policy_text(default="ask"),
        webhook=f"https://hook.test:{receiver.port}/",
        approval_webhook=direct.url,
        upstream=f"http://{LOGIN}127.0.0.1:{tcp(corporate(heads)).port}",
    )
    ask(proxy, cleanup, "a.test")
    eventually(lambda: receiver.taken() and direct.taken())
    (head,) = heads
    assert (head.split()[:2], BASIC in head) == ([b"CONNECT", b"hook.test:%d" % receiver.port], True)
