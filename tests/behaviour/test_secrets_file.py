"""The secrets file reloads as the policy does."""

import signal

import yaml

from tests.lab import wire
from tests.lab.origins import server_context
from tests.lab.process import rule
from tests.lab.waiting import eventually


def test_it_is_followed_from_its_first_save_to_its_removal(start, web):
    origin = web(tls=server_context("api.test"))
    proxy = start([rule("api.test", origin.port, credential={"secret": "api"})])
    file = proxy.state / "secrets.yaml"

    def sent():
        before = len(origin.requests)
        with proxy.tls("api.test", origin.port, inspected=True) as sock:
            reply = wire.ask(sock, wire.request("/", "api.test"))
        return origin.requests[-1].headers["Authorization"] if origin.requests[before:] else reply.json["reason"]

    def after(change):
        before = len(proxy.records("secrets"))
        change()
        return eventually(lambda: proxy.records("secrets")[before:])[-1]["action"], sent()

    def saving(**entry):
        return lambda: file.write_text(yaml.safe_dump({"secrets": {"api": entry}}))

    assert sent() == "secret_unavailable"
    assert after(saving(command="echo first")) == ("loaded", "Bearer first")
    assert after(saving(command="echo second")) == ("loaded", "Bearer second")
    assert after(saving(pasted_words="echo third")) == ("rejected", "Bearer second")
    assert "secrets.yaml:3" in proxy.call("policy", method="GET").json()["secrets_error"]
    assert (proxy.metric("egress_secrets_stale"), "pasted" in proxy.log.read_text()) == (1, False)
    eventually(lambda: "SECRETS FILE NOT RELOADED" in proxy.output)
    assert after(saving(command="echo second", hosts=["other.test"])) == ("loaded", "secret_unavailable")
    assert after(saving(command="echo fourth")) == ("loaded", "Bearer fourth")
    assert after(lambda: proxy.process.send_signal(signal.SIGHUP)) == ("loaded", "Bearer fourth")
    assert after(file.unlink) == ("loaded", "secret_unavailable")
    assert proxy.metric("egress_secrets_stale") == 0


def test_a_secret_that_loses_its_host_while_it_is_fetched_is_not_sent(prepare, web):
    origin = web(tls=server_context("api.test"))
    proxy = prepare([rule("api.test", origin.port, credential={"secret": "api"})])
    proxy.settings["secrets"] = file = proxy.folder / "secrets.yaml"
    slow = {"command": ["sh", "-c", "echo words; touch begun; sleep 20"]}
    file.write_text(yaml.safe_dump({"secrets": {"api": slow}}))
    with proxy.start().tls("api.test", origin.port, inspected=True) as sock:
        sock.sendall(wire.request("/", "api.test"))
        eventually((proxy.folder / "begun").exists)
        file.write_text(yaml.safe_dump({"secrets": {"api": slow | {"hosts": ["other.test"]}}}))
        assert "`hosts` do not list api.test" in wire.read_reply(sock).json["detail"]
    assert origin.requests == []
