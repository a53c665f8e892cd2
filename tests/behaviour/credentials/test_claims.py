"""A claim's value in the issuers file matches a token's however YAML spells it."""

from contextlib import closing

import pytest
import yaml

from egressgate import PolicyError
from egressgate.proxy.access.issuers import load_issuers
from tests.behaviour.credentials.test_exchange import trade
from tests.lab import wire
from tests.lab.issuers import Platform


def issuers(folder, written, url="https://login.example"):
    path = folder / "issuers.yaml"
    path.write_text(f"issuers:\n  - {{issuer: '{url}', audience: egressgate, agent: ci, claims: {{it: {written}}}}}\n")
    return path


@pytest.mark.parametrize(("spellings", "met_by", "not_met_by"), [
    ("true|True|TRUE|yes|On|y|!!bool 'True'|[no-such, &a Yes]", [True, "true", [True]], [False, "false", 1, None]),
    ("false|False|FALSE|No|off|N", [False, "false"], [True, "true", 0, "", None]),
    ("65|+65|0x41|0o101|0b100_0001|6_5|!!int '0x41'", [65, "65", 65.0], [66, "650", -65, True]),
    ("65.0|6.5e1|6.5E+1|65.|065|!!float 65.00", [65, 65.0], [53, 65.5, "65"]),
    ("1.10", [1.1, "1.10"], ["1.1", 1]),
    ("-.5", [-0.5], [0.5]),
    ("1|1.0", [1], [True]),
    ("yes", ["yes"], ["no"]),
    ("012345678901", ["012345678901"], ["12345678901"]),
    ("'yes'|!!str yes", ["yes", True], ["true"]),
    ("'0x41'", ["0x41", 65], ["65"]),
    ("'1.5'", ["1.5", 1.5], ["1.50"]),
])  # fmt: skip
def test_each_spelling_matches_its_value_and_no_other(tmp_path, spellings, met_by, not_met_by):
    for written in spellings.split("|"):
        (entry,) = load_issuers(issuers(tmp_path, written))
        assert [value for value in (*met_by, *not_met_by) if not entry.unmet_claim({"it": value})] == met_by, written


@pytest.mark.parametrize("written", ["", "~", "null", "[]"])
def test_a_claim_that_nothing_could_match_does_not_load(tmp_path, written):
    with pytest.raises(PolicyError, match=r"issuers\.yaml:2: the claim `it` has no value"):
        load_issuers(issuers(tmp_path, written))


def test_a_pod_with_a_long_name_gets_a_token_under_all_of_it(start, tmp_path):
    with closing(Platform()) as platform:
        entry = platform.entry(agent="{kubernetes.io/serviceaccount/name}.{kubernetes.io/pod/name}")
        (path := tmp_path / "issuers.yaml").write_text(yaml.safe_dump({"issuers": [entry]}))
        proxy = start(issuers=path)
        for account, pod in (("sandbox", "p" * 57), ("a" * 63, "p" * 63)):
            token = platform.token(**{"kubernetes.io": {"serviceaccount": {"name": account}, "pod": {"name": pod}}})
            given = trade(proxy, token).json()
            proxy.connect("unlisted.test:443", wire.basic(given["agent"], given["token"]))
            assert proxy.record(agent=f"{account}.{pod}")["reason"] == "default_deny"


def test_a_token_with_a_boolean_claim_is_exchanged(start, tmp_path):
    with closing(Platform()) as platform:
        proxy = start(issuers=issuers(tmp_path, "True", platform.url))
        assert [trade(proxy, platform.token(it=value)).is_success for value in (True, False)] == [True, False]
