"""Networks whose DNS is not the internet's."""

import pytest

from tests.lab import wire
from tests.lab.origins import echo
from tests.lab.process import egressgate

FAKE = "198.18.0.7"


def test_one_setting_serves_a_vpn_that_puts_every_name_in_its_own_range(namespace, start, tcp, dns):
    namespace(f"{FAKE}/32")
    origin = tcp(echo, host=FAKE)
    dns.answers = {"api.test": [FAKE], "inside.test": ["10.0.0.1"], "mixed.test": [FAKE, "127.0.0.1"]}
    allow = [{"host": host, "port": origin.port, "protocol": "tcp"} for host in dns.answers]
    assert "--fake-ip-range 198.18.0.0/15" in start(allow).connect(f"api.test:{origin.port}").json["detail"]
    proxy = start(allow, fake_ip_range="198.18.0.0/15")
    reasons = [proxy.connect(f"{host}:{origin.port}").json["reason"] for host in ("inside.test", "mixed.test", FAKE)]
    assert (reasons, origin.connections) == (["private_address", "private_address", "default_deny"], 0)
    with proxy.tunnel("api.test", origin.port) as sock:
        assert wire.echoes(sock)
    asking = start(text="egress: {default: ask}", fake_ip_range="198.18.0.0/15")
    assert asking.connect(f"{FAKE}:{origin.port}").outcome == (403, "private_address")


@pytest.mark.parametrize("other", ["10.0.0.0/8", "198.16.0.0/14", "fc00::/18"])
def test_that_setting_takes_no_other_range(other, tmp_path):
    result = egressgate("serve", "--fake-ip-range", other, cwd=tmp_path)
    assert (result.returncode, "198.18.0.0/15 or a part of it" in result.stderr) == (2, True)


@pytest.mark.parametrize("name", ["database", "database.team", "database.team.svc"])
def test_a_name_that_only_a_search_list_completes_is_refused_with_that_advice(start, dns, name):
    dns.answers[name] = "NXDOMAIN"
    reply = start([name]).connect(f"{name}:443")
    assert (reply.outcome, "Write the whole name" in reply.json["detail"]) == ((502, "dns_failed"), True)
    assert dns.names == {name}
