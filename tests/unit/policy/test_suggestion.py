import pytest

from egressgate.proxy.policy.load.loader import load_policy
from egressgate.proxy.policy.suggestion import suggestion


def refusal(host, port=443, reason="default_deny", **more):
    return {"host": host, "port": port, "reason": reason, **more}


@pytest.mark.parametrize(
    ("record", "target"),
    [
        (refusal("cdn.example", 8443), "cdn.example:8443"),
        (refusal("2001:db8::1"), "[2001:db8::1]:443"),
        (refusal("null", None, "direct_dns", cause="default_deny"), "null:443"),
        (refusal("db.example", 5432, "private_address", address="10.0.0.7"), "db.example:5432"),
    ],
)
def test_the_entry_allows_what_was_refused(tmp_path, record, target):
    (path := tmp_path / "egress.yaml").write_text(f"egress:\n  default: deny\n  allow:\n    - {suggestion(record)}\n")
    addresses = [record["address"]] if "address" in record else []
    assert load_policy(path).explain(target, 0, addresses).passes


@pytest.mark.parametrize(
    "record",
    [
        refusal("evil.example", reason="explicit_deny"),
        refusal("evil.example", None, "direct_dns", cause="explicit_deny"),
        refusal("169.254.169.254"),
        refusal("metadata.google.internal", 80),
        refusal("a.example", reason="metadata_address", address="169.254.169.254"),
        refusal("a.example", reason="private_address", address="169.254.169.254"),
        refusal("a.example", reason="private_address"),
        refusal("a.example", reason="malformed"),
        refusal("*.example", None, "direct_dns", cause="default_deny"),
        refusal(".corp.example"),
        refusal('a.example"\n- "b.example'),
        refusal(""),
    ],
)
def test_some_refusals_get_none(record):
    assert suggestion(record) is None
