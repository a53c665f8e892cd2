"""Following the advice on a refusal, word for word, gives a policy that loads and allows what was refused."""

import re

import pytest
import yaml

from egressgate.netpolicy.sandbox.refusals import summarise
from tests.lab.process import policy_text

NAME = "mirror.lab.test"
ADDRESSES = ["127.0.0.1", "127.0.0.2"]


def followed(advice, rules):
    """The rules after the change that the advice gives. It must point at the last of them."""
    if replacement := re.search(r"replace rule .* with: (.*)", advice):
        return [*rules[:-1], yaml.safe_load(replacement[1])]
    return [*rules[:-1], rules[-1] | yaml.safe_load(re.search(r"to have: (.*)", advice)[1])]


def test_a_private_address_changes_the_rule_that_the_host_has(start, web, dns):
    origin = web()
    port, dns.answers[NAME] = origin.port, ADDRESSES
    proxy = start()
    for rule, kept in [
        (f"{NAME}:{port}", []),
        (f"*.lab.test:{port}", []),
        ({"host": NAME, "ports": [443, port], "id": "mirror"}, []),
        ({"host": ".lab.test", "port": port, "requests": ["GET /**"]}, []),
        ({"host": NAME, "port": port, "resolves_to": ["10.20.0.0/16", "127.0.0.1"]}, ["10.20.0.0/16", "127.0.0.1"]),
    ]:
        rules, before = ["other.test", rule], origin.connections
        proxy.reload(yaml.safe_dump({"egress": {"allow": rules}}, sort_keys=False, default_flow_style=False))
        reply = proxy.get(NAME, port)
        assert (reply.outcome, origin.connections) == ((403, "private_address"), before)
        assert not re.search(r"egress\.yaml|10\.20", reply.json["detail"])  # The sandbox is told neither.

        (refusal,) = summarise(proxy.records(reason="private_address")[-1:])
        (shown,) = proxy.admin("/api/v1/refused", proxy.token).json()["refused"]
        assert (refusal.suggestion, shown["suggestion"], shown["detail"]) == (None, None, refusal.detail)
        assert re.search(rf"rule {re.escape(reply.json['rule'])} at \S*egress.yaml:4 ", refusal.detail)
        assert ("for any name that" in refusal.detail) == (NAME not in str(rule))

        changed = followed(refusal.detail, rules)
        assert {text.removesuffix("/32") for text in changed[-1]["resolves_to"]} == {*kept, *ADDRESSES}
        proxy.reload(policy_text(changed))
        assert proxy.get(NAME, port).body == b"hello"


@pytest.mark.parametrize("host", [NAME, "127.0.0.1"])
def test_a_private_address_with_no_rule_gets_a_new_one(start, web, dns, host):
    origin = web()
    dns.answers[NAME] = ADDRESSES
    proxy = start(text=policy_text(**({"mode": "report"} if host == NAME else {"default": "ask"})))
    assert proxy.get(host, origin.port).outcome == (403, "private_address")
    (refusal,) = summarise(proxy.records(reason="private_address"))
    proxy.reload(f"egress:\n  allow:\n    - {refusal.suggestion}\n")
    assert proxy.get(host, origin.port).body == b"hello"
